"""A CPU's limits as native kernels reach them, which is beyond what XLA does."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...model.backends.native import Native
from ...model.kernels.native import ffi, memory
from ...model.kernels.native.buffers import Buffer, Lanes
from ...model.kernels.native.code import Kernel
from ...model.kernels.native.values import LANES
from ...model.weights import building, coded
from ...model.weights.formats import Packing, WeightFormat

Trial = tuple[float, Callable[[], Any]]  # an amount of work, and what does it

_RUN = 1 << 16  # floats in one turn of a read


def reads(backend: Native) -> Iterator[Trial]:
    """Bytes, in several ways: which is fastest depends on the processor."""
    pages = memory.zeros(2048, 4 * _RUN).view(np.float32)
    pages[:] = 1
    data = jax.device_put(pages)
    for streams, ahead in ((1, 0), (1, 1024), (4, 0), (4, 512), (8, 256)):
        outputs = [ffi.floats(len(data), LANES)]
        read = functools.partial(ffi.call, _read, backend.cpu, outputs=outputs, streams=streams, ahead=ahead)
        yield data.nbytes, functools.partial(jax.jit(read), [data])


def _read(k: Kernel, data: Buffer, out: Buffer, *, streams: int, ahead: int) -> None:
    """A thread reads so many places at once, and prefetches so many floats ahead of each."""
    data = data.view(streams, data.shape[0] // streams, _RUN)
    for turn in k.parallel(data.shape[1]):
        (totals,) = k.sums(1, streams)
        for lanes in k.vectors(_RUN):
            for stream, total in enumerate(totals):
                if ahead:
                    data.prefetch(stream, turn, lanes.start + ahead)
                total.set(total + data[stream, turn, lanes])
        for stream, total in enumerate(totals):
            out[turn * streams + stream, Lanes(0)] = total


def product(backend: Native, form: WeightFormat) -> Trial:
    """Operations, in the engine's own arithmetic, on a matrix that the caches hold."""
    side = 1024
    rows = 1536
    weight = jnp.ones((side, side), form.dtype)
    packing = Packing(128) if form.any_int4 else coded.symmetric(8, 128)
    matrix = backend.lay_out(building.rounded(weight, packing, form.dtype) if form.any_packed else weight, form, False)
    multiply = jax.jit(functools.partial(backend.partial_sums, dtype=jnp.float32))
    return 2 * rows * side**2, functools.partial(multiply, jnp.ones((rows, side)), matrix)
