"""A card's tuning.json."""

import json
import logging
import types

import pytest
from headrace.engine import LLM, OptionError
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.device import cache_folder, hardware, tunings
from headrace.model.kernels.pallas.tuning import Tuning

CARD = "NVIDIA H100 80GB HBM3"
ENTRY = {
    "product": {"outputs": 2560, "inputs": 4096, "group_size": 128, "gated": False, "rows": 8},
    "tiling": {"rows": 8, "splits": 4, "warpgroups": 2, "stages": 2},
}
VERSION_1 = {"format_version": 1, "card": CARD, "loops": "graph", "most_kernel_rows": 128, "products": [ENTRY]}


def with_tiling(**changes):
    return {"products": [ENTRY | {"tiling": ENTRY["tiling"] | changes}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tmp_path, encoding):
    (tmp_path / "t.json").write_text(json.dumps(VERSION_1, indent=1), encoding, newline="\r\n")
    tuning = tunings.read(tmp_path / "t.json", CARD)
    assert json.loads(tuning.model_dump_json(exclude_unset=True)) == VERSION_1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        (" " * (1 << 21), "over the limit of 1 MiB"),
        ({"format_version": 2}, "format_version=2"),
        ({"card": "NVIDIA L4"}, "is for NVIDIA L4"),
        ({"loop": "host"}, "loop='host': extra"),
        ({"most_kernel_rows": 513}, "most_kernel_rows=513"),
        ({"attention_blocks": True}, "attention_blocks=True"),
        (with_tiling(splits=3), "must divide the 16 tiles"),
        (with_tiling(stages=3), "at most the 2 tiles"),
        ({"products": [ENTRY | {"product": ENTRY["product"] | {"gated": True}}]}, "splits must be 1"),
        ({"products": [ENTRY, *with_tiling(splits=2)["products"]]}, "has two tilings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "t.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(OptionError, match=f"t.json .*{message}"):
        tunings.read(tmp_path / "t.json", CARD)


def test_the_engine_finds_its_cards_tuning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hardware, "select_backend", lambda wishes, *_: wishes.tuning)
    monkeypatch.setattr(hardware.jax, "default_device", lambda _: hardware.contextlib.nullcontext())

    def found(kind=CARD, **options):
        card = types.SimpleNamespace(platform="gpu", device_kind=kind)
        return hardware.choose_backend(EngineOptions(**options), [card], None, None)

    assert found() is None
    path = tunings.install(Tuning(**VERSION_1), CARD, cache_folder.location())
    assert (found(), found("NVIDIA L4"), found(kernels="xla")) == (Tuning(**VERSION_1), None, None)
    (tmp_path / "own.json").write_text("{}")
    assert found(tuning=tmp_path / "own.json") == Tuning()
    path.write_text("{")
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        assert found() is None
    assert [str(path) in message for message in caplog.messages] == [True]


def test_a_missing_file_is_an_error(checkpoint, tmp_path):
    with pytest.raises(OptionError, match="can't be read: No such file"):
        LLM(checkpoint("llama"), tuning=tmp_path / "none.json")
