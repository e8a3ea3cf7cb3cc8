"""`headrace quantize`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params, saving
from headrace.checkpoints.quantize import rounding, tuning
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.quantize import calibration
from headrace.model.weights.int4 import Int4Weight
from headrace.model.weights.matrices import to_dense
from headrace.scripts.main import main
from oracle import Oracle
from rounded import represented

pytestmark = pytest.mark.slow

TUNED = ["--num_samples=64", "--steps=20"]


def letters(seed, count):
    return "".join(np.random.default_rng(seed).choice(list("etaoin shrd"), count))


@pytest.fixture
def quantize(checkpoint, tmp_path, capsys):
    (tmp_path / "learn.txt").write_text(letters(0, 4096))
    (tmp_path / "test.txt").write_text(letters(1, 256))

    def run(family, output, *flags, code=0):
        common = [f"--model={checkpoint(family)}", f"--output={tmp_path / output}", "--sequence_length=32"]
        assert main(["quantize", *common, "--output_format=json", *(f.format(tmp_path) for f in flags)]) == code
        captured = capsys.readouterr()
        return captured.err if code else json.loads(captured.out)

    return run


FILES = ["--calibration={}/learn.txt", "--evaluation={}/test.txt"]


@pytest.mark.parametrize(
    ("family", "more"),
    [("qwen3_5", []), ("qwen2", ["--quantize_head", "--keep_dense=k_proj"]), ("qwen3_moe", []), ("gemma4", [])],
)
def test_tuning_beats_rounding_and_the_report_is_true(quantize, checkpoint, tmp_path, family, more):
    nearest, tuned = (
        quantize(family, "rtn", "--method=rtn", FILES[1], *more),
        quantize(family, "tuned", *TUNED, *FILES, *more),
    )
    assert tuned["kl"] < 0.6 * nearest["kl"]
    assert nearest["bytes"] < tuned["bytes"] < 1.06 * nearest["bytes"]  # by the input scales
    assert tuned["original_bytes"] == sum(w.nbytes for w in tiny.load(checkpoint(family)).values())

    saved = dict(saving.tensors_of(load_params(tmp_path / "tuned")))
    assert ("lm_head.weight" in saved, isinstance(saved["layers.1.self_attn.k_proj.weight"], tuple)) == (
        family != "gemma4",
        not more,
    )
    assert_true_report(tuned, checkpoint(family), tmp_path / "tuned")


def test_a_stated_size_goes_to_the_matrices_that_matter(tmp_path, quantize):
    """The second layer's MLP adds next to nothing to the stream."""
    folder = tiny.write(tmp_path / "model", "qwen2")
    tensors = tiny.load(folder)
    tensors["model.layers.1.mlp.down_proj.weight"] *= 1e-3
    tiny.save(folder, tensors)
    flags = f"--model={folder}", *TUNED, *FILES
    assert "max_gb must be at least 0.001" in quantize("qwen2", "small", *flags, "--max_gb=0.00001", code=2)
    plain, wider = quantize("qwen2", "plain", *flags), quantize("qwen2", "wider", *flags, "--max_gb=0.000078")
    assert 74_000 < wider["bytes"] <= 78_000
    assert wider["kl"] < 0.3 * plain["kl"]
    first, second = load_params(tmp_path / "wider").layers
    assert first.gate_up.weight.coding.bits > 4
    assert isinstance(second.gate_up.weight, Int4Weight)
    assert_true_report(wider, folder, tmp_path / "wider")
    parity.check(
        tiny.engine(tmp_path / "wider"), Oracle(folder, represented(load_params(tmp_path / "wider"))), [[1, 2]]
    )


def test_scales_alone_export_as_int4(quantize, checkpoint, tmp_path):
    quantize("qwen3_5", "scaled", *TUNED, *FILES, "--rounding=scaled")
    assert main(["convert", str(tmp_path / "scaled"), f"--output={tmp_path / 'hf'}", "--format=safetensors"]) == 0
    exported = load_params(tmp_path / "hf")
    assert isinstance(exported.layers[0].down.weight, Int4Weight)
    ours, theirs = (Oracle(checkpoint("qwen3_5"), represented(p)) for p in (load_params(tmp_path / "scaled"), exported))
    np.testing.assert_allclose(theirs([1, 2, 3]), ours([1, 2, 3]), atol=1e-4)


def assert_true_report(tuned, original, output):
    weights = represented(load_params(output))
    ids = np.frombuffer(letters(1, 256).encode(), np.uint8).reshape(8, 32)
    p, q = (np.array([o(row)[:-1] for row in ids]) for o in (Oracle(original), Oracle(original, weights)))
    perplexity = lambda logprobs: np.exp(-np.take_along_axis(logprobs, ids[:, 1:, None], -1).mean())  # noqa: E731
    expected = {
        "kl": (np.exp(p) * (p - q)).sum(-1).mean(),
        "top_token_agreement": (p.argmax(-1) == q.argmax(-1)).mean(),
    }
    expected |= {"original_perplexity": perplexity(p), "perplexity": perplexity(q), "tokens": 248}
    assert {key: tuned[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_a_stopped_run_resumes_to_the_same_weights(quantize, tmp_path, monkeypatch):
    quantize("qwen3_5", "whole", *TUNED, *FILES)
    tune, calls = tuning.tune, []

    def stopping(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return tune(*arguments)

    monkeypatch.setattr(tuning, "tune", stopping)
    quantize("qwen3_5", "resumed", *TUNED, *FILES, code=130)
    assert not (tmp_path / "resumed").exists()
    assert "another seed" in quantize("qwen3_5", "resumed", *TUNED, *FILES, "--seed=1", code=2)
    damaged = tmp_path / ".resumed.quantizing" / "layer-1.npz"
    damaged.write_bytes(damaged.read_bytes()[:999])
    quantize("qwen3_5", "resumed", *TUNED, *FILES)
    assert len(calls) == 5
    jax.tree.map(np.testing.assert_array_equal, load_params(tmp_path / "resumed"), load_params(tmp_path / "whole"))
    assert not list(tmp_path.glob(".*"))


def test_with_no_file_the_model_writes_its_own_text(quantize):
    assert quantize("qwen2", "own", *TUNED)["tokens"] == 64 * 31


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--calibration={}/none.txt"], "can't read"),
        (["--calibration={}/test.txt", "--sequence_length=200"], "has 256 tokens, and needs 400"),
        (["--method=rtn", "--steps=5"], "tunes nothing"),
        (["--method=rtn", "--rounding=rotated"], "needs calibration"),
        (["--group_size=128"], "does not divide"),
        (["--keep_dense=nothing"], "names no module"),
        (["--output={}"], "no headrace checkpoint"),
    ],
)
def test_bad_input(quantize, tmp_path, flags, message):
    assert message in quantize("qwen2", "out", *flags, code=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["learn.txt", "test.txt"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "ab\r\n\r\ncd\r\n\r\n".encode("utf-16")),
        ("a.jsonl", b'{"text": "ab"}\n\n{"Prompt": "cd", "id": 1}'),
        ("a.csv", b"id;Text\n1;ab\n2;cd\n"),
    ],
)
def test_forms_of_calibration_text(checkpoint, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    ids = calibration.read_sequences(open_model(checkpoint("qwen2"), EngineOptions()), str(tmp_path / name), 9, 4, 1)
    assert ids.tolist() == [list(b"ab\n\n"), list(b"cd\n\n")]


def test_compensation_survives_dead_inputs_and_empty_groups():
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(8, 64)).astype("f"), (rng.normal(size=(999, 8)) @ rng.normal(size=(8, 64))).astype("f")
    weight[0], x[:, :3] = 0, 0
    groups = jnp.asarray(weight).reshape(8, 2, 32)
    nearest, compensated = (
        to_dense(d.finish()) for d in (rounding.nearest(groups), rounding.compensated(groups, x.T @ x))
    )
    assert np.square(x @ (compensated - weight).T).sum() < 0.5 * np.square(x @ (nearest - weight).T).sum()
    assert not np.asarray(compensated[0]).any()
    assert np.isfinite(to_dense(rounding.compensated(groups, np.zeros((64, 64), "f")).finish())).all()
