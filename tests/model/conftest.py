import os
from pathlib import Path

import emulator
import jax
import pytest
from headrace.model.backends import cards
from headrace.model.backends.native import Cpu, Native
from headrace.model.backends.pallas import Pallas
from headrace.model.backends.xla import Xla
from headrace.model.kernels.native import ffi, isa
from headrace.model.kernels.pallas import Card

INSTRUCTION_SETS = {each.name: each for each in isa.instruction_sets() if isa.can_run(each)}
EMULATED = {each.name: each for each in isa.instruction_sets() if each.name == os.environ.get("HEADRACE_TEST_ARM")}


@pytest.fixture
def pallas():
    """Runs on the GPU if there is one, and else in the interpreter, which raises an error on a race."""
    device = jax.devices()[0]
    if cards.platform_obstacle(device) is None:
        return Pallas(kernels=tuple(cards.KERNELS), card=cards.describe(device))
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    return Pallas(kernels=tuple(cards.KERNELS), card=Card(interpret=True))


@pytest.fixture(params=["Ampere", "Blackwell"])
def with_mma(pallas, request):
    """The cards that lack `wgmma`, with the least shared memory that any has."""
    tma = request.param == "Blackwell"
    if pallas.card.tma != tma and not pallas.card.interpret:
        pytest.skip("Mosaic gives a card only its own kind of copies")
    return Pallas(kernels=pallas.kernels, card=pallas.card._replace(tma=tma, wgmma=False, shared_memory=101_376))


def _make(request):
    """Native kernels are compiled with every access held against its buffer's bounds."""
    if request.param == "pallas":
        yield request.getfixturevalue("pallas")
    elif request.param in EMULATED:
        emulator.install(request.getfixturevalue("monkeypatch"))
        yield Native(cpu=Cpu(EMULATED[request.param], threads=3, checked=True))
    elif request.param not in INSTRUCTION_SETS:
        yield Xla(gpu=request.param == "gpu")
    else:
        folder = Path(__file__).parents[2] / "build" / "machine-code"
        with jax.default_device(jax.devices("cpu")[0]):
            yield Native(cpu=Cpu(INSTRUCTION_SETS[request.param], threads=3, checked=True, folder=folder))
        assert not ffi.strayed(), "a kernel went outside its buffers"


# `make test` has the instruction set that an engine would choose, and `make test-slow` the others.
_NATIVE = [pytest.param(name, marks=() if name == isa.choose().name else pytest.mark.slow) for name in INSTRUCTION_SETS]
_NATIVE += EMULATED.keys() - INSTRUCTION_SETS.keys()  # `make test-arm`
backend = pytest.fixture(_make, name="backend", params=["cpu", "gpu", "pallas", *_NATIVE])
any_size = pytest.fixture(_make, name="any_size", params=["cpu", *_NATIVE])  # Pallas takes only some sizes
native = pytest.fixture(_make, name="native", params=_NATIVE)
