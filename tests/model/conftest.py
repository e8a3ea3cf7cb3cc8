import dataclasses

import jax
import pytest
from headrace.model.backends import select
from headrace.model.kernels import Kernels


@pytest.fixture
def pallas():
    """Runs on the GPU if there is one, and else in the interpreter, which raises an error on a race."""
    device = jax.devices()[0]
    if select._platform_obstacle(device) is None:
        return Kernels(True, frozenset(select.KERNELS), hopper=select._is_hopper(device))
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    return Kernels(True, frozenset(select.KERNELS), interpret=True)


@pytest.fixture
def ampere(pallas):
    if pallas.hopper and not pallas.interpret:
        pytest.skip("Mosaic gives a Hopper card only Hopper's copies")
    return dataclasses.replace(pallas, hopper=False)


@pytest.fixture(params=["cpu", "gpu", "pallas"])
def kernels(request):
    return request.getfixturevalue("pallas") if request.param == "pallas" else Kernels(gpu=request.param == "gpu")
