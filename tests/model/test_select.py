"""The choice of kernels for a card, and the check before their first use."""

import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from headrace.engine import OptionError
from headrace.model.backends import select
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.kernels import Kernels
from headrace.model.weights.formats import WeightFormat

REFERENCE = parse_config(REFERENCE_SETTINGS)


@pytest.mark.parametrize("name", select.KERNELS)
def test_the_first_use_check_passes(pallas, name):
    assert select.check(name, REFERENCE, interpret=pallas.interpret, hopper=pallas.hopper) is None


def test_the_first_use_check_catches_a_wrong_or_crashing_kernel(monkeypatch):
    def example(result):
        kernel = select.KERNELS["delta_step"]._replace(example=lambda _, k: [result() if k.pallas else np.ones(2)])
        monkeypatch.setitem(select.KERNELS, "delta_step", kernel)
        return select.check("delta_step", REFERENCE)

    assert "differ" in example(lambda: np.array([1, 1.1]))
    assert "differ" in example(lambda: np.array([1, np.nan]))
    assert "ZeroDivisionError" in example(lambda: 1 / 0)


def card(capability):
    client = types.SimpleNamespace(platform_version="1")
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=capability, client=client)


def test_selection(monkeypatch, caplog, tmp_path):
    checked = []
    monkeypatch.setattr(select, "check", lambda name, *_, **__: checked.append(name))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    cpu, everything = jax.devices("cpu")[0], frozenset(select.KERNELS)

    def choose(choice, target, dtype=jnp.bfloat16):
        return select.select_kernels(choice, target, REFERENCE, WeightFormat(dtype, int4=True), tmp_path)

    with caplog.at_level(logging.WARNING):
        assert choose("auto", card("9.0")) == choose("pallas", card("9.0")) == Kernels(True, everything)
        assert checked == list(select.KERNELS)  # each once
        assert (choose("xla", card("9.0")), choose("auto", cpu)) == (Kernels(gpu=True), Kernels())
        assert choose("pallas", card("8.6")) == Kernels(True, everything, hopper=False)
        assert not caplog.records
        assert not choose("auto", card("7.5")).pallas
        assert (len(caplog.records), len(checked)) == (1, 2 * len(everything))
    for target in (cpu, card("7.5")):
        with pytest.raises(OptionError, match="Hopper"):
            choose("pallas", target)
    with pytest.raises(OptionError, match="bfloat16"):
        choose("pallas", card("9.0"), jnp.float32)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(OptionError, match="need JAX"):
        choose("pallas", card("9.0"))
