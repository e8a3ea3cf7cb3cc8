"""The choice of kernels for a card, and the check before their first use."""

import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from headrace.engine import OptionError
from headrace.model.backends import cards
from headrace.model.backends.pallas import Pallas
from headrace.model.backends.select import Host, Wishes, select_backend
from headrace.model.backends.xla import Xla
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.kernels.pallas import Card
from headrace.model.weights.formats import WeightFormat

REFERENCE = parse_config(REFERENCE_SETTINGS)


@pytest.mark.parametrize("name", cards.KERNELS)
def test_the_first_use_check_passes(pallas, name):
    assert cards.check(name, REFERENCE, pallas.card) is None


def test_the_first_use_check_catches_a_wrong_or_crashing_kernel(monkeypatch):
    def example(result):
        kernel = cards.KERNELS["delta_step"]._replace(
            example=lambda _, k: [result() if isinstance(k, Pallas) else np.ones(2)]
        )
        monkeypatch.setitem(cards.KERNELS, "delta_step", kernel)
        return cards.check("delta_step", REFERENCE, Card())

    assert "differ" in example(lambda: np.array([1, 1.1]))
    assert "differ" in example(lambda: np.array([1, np.nan]))
    assert "ZeroDivisionError" in example(lambda: 1 / 0)


def card(capability):
    client = types.SimpleNamespace(platform_version="1")
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=capability, client=client)


def test_selection(monkeypatch, caplog, tmp_path):
    checked = []
    monkeypatch.setattr(cards, "check", lambda name, *_, **__: checked.append(name))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    cpu, everything = jax.devices("cpu")[0], tuple(cards.KERNELS)

    def choose(choice, target, dtype=jnp.bfloat16):
        return select_backend(Wishes(choice), target, REFERENCE, WeightFormat(dtype, int4=True), Host(1, 1, tmp_path))

    with caplog.at_level(logging.WARNING):
        assert choose("auto", card("9.0")) == choose("pallas", card("9.0")) == Pallas(kernels=everything)
        assert checked == list(cards.KERNELS)  # each once
        assert (choose("xla", card("9.0")), choose("xla", cpu)) == (Xla(gpu=True), Xla())
        assert choose("pallas", card("8.6")) == Pallas(kernels=everything, card=Card(hopper=False))
        assert not caplog.records
        assert choose("auto", card("7.5")) == Xla(gpu=True)
        assert (len(caplog.records), len(checked)) == (1, 2 * len(everything))
    for target in (cpu, card("7.5")):
        with pytest.raises(OptionError, match="Hopper"):
            choose("pallas", target)
    with pytest.raises(OptionError, match="needs a CPU"):
        choose("native", card("9.0"))
    with pytest.raises(OptionError, match="bfloat16"):
        choose("pallas", card("9.0"), jnp.float32)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(OptionError, match="need JAX"):
        choose("pallas", card("9.0"))
