"""Checks Pallas kernels against XLA on a card, each example in a child process.

A kernel can hang, abort or spoil its process's CUDA context, and none of those is an exception that could be caught.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..backend import Backend
from ..base import child
from . import verdicts
from .card_examples import Example
from .pallas import Pallas
from .verdicts import Verdict
from .xla import Xla

log = logging.getLogger("headrace")

DEADLINE = 240  # seconds for one example, with its compiling
_HANG = 90  # seconds for running it, once it is compiled
_TOLERANCE = 5e-3  # a bfloat16 rounding is 2e-3
_MOST_AT_ONCE = 8
_MEMORY_FRACTION = 0.9
_FEWEST_LAYERS = 4  # so no example's pool takes more than a quarter of the card
# A child takes memory only as it needs it. JAX refuses to start if both names of the fraction have a value.
SHARING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": str(_MEMORY_FRACTION),
    "XLA_CLIENT_MEM_FRACTION": "",
}


class Check(NamedTuple):
    kernel: str
    case: str
    example: Example
    backend: Pallas
    layers: int = 0  # that share the card's memory for their pools. 0 if the example has no pool

    @property
    def name(self) -> str:
        return f"{self.kernel}: {self.case}"


class Site(NamedTuple):
    """The card that checks run on."""

    kind: str
    versions: str  # of CUDA
    ordinal: int | None  # among those that this process may see. None for the interpreter

    @staticmethod
    def of(device: jax.Device) -> "Site":
        ordinal = None if device.platform == "cpu" else device.local_hardware_id
        return Site(device.device_kind, device.client.platform_version, ordinal)


def place(check: Check, site: Site, folder: Path) -> Path:
    """Of its verdict."""
    facts = check.case, _described(check.example), check.backend, site.kind, site.versions
    return verdicts.place(check.kernel, facts, folder)


def _described(part: object) -> object:
    """An example, without the addresses that a function's `repr` has."""
    if isinstance(part, functools.partial):
        return _described([part.func, *part.args]), part.keywords
    if isinstance(part, list):
        return [_described(each) for each in part]
    return getattr(part, "__name__", part)


def job(check: Check, site: Site) -> child.Task:
    hang = 0 if check.backend.card.interpret else _HANG
    return child.Task(check.name, functools.partial(run, check, site.ordinal, hang), DEADLINE, SHARING)


def verdict_of(ending: child.Ending) -> Verdict:
    """`run` itself reports a kernel's exception. Any other came before the kernel ran."""
    if ending.how == "returned":
        return ending.value
    return Verdict(ending.problem, lasting=ending.how in ("crashed", "hung"))


def children_at_once(cores: int) -> int:
    return min(cores, _MOST_AT_ONCE)


def rounds(checks: Sequence[Check], at_once: int) -> list[tuple[list[Check], int]]:
    """The checks that may run side by side, and how many of them. One with a pool may hold three copies of it."""
    plain = [check for check in checks if not check.layers]
    pooled = [check for check in checks if check.layers]
    fitting = min((max(check.layers, _FEWEST_LAYERS) // 3 for check in pooled), default=at_once)
    return [(plain, at_once), (pooled, min(at_once, fitting))]


def problems(checks: Sequence[Check], site: Site, folder: Path, cores: int) -> dict[str, str]:
    """What is wrong with each kernel that fails a check. A check with a verdict in `folder` is not made again."""
    places = {check.name: place(check, site, folder) for check in checks}
    found = {check.name: verdicts.recall(places[check.name]) for check in checks}

    def failed(check: Check) -> bool:
        verdict = found[check.name]
        return bool(verdict and verdict.problem and verdict.lasting)

    def undecided(among: Sequence[Check]) -> Iterator[child.Task]:
        for check in among:
            verdict = found[check.name]
            condemned = any(other.kernel == check.kernel and failed(other) for other in checks)
            if not condemned and not (verdict and verdict.lasting):
                yield job(check, site)

    if any(undecided(checks)):
        log.info("Checking the kernels on this card, which is needed only once")
    # Children may run out of memory or time side by side, so each that comes to no verdict gets one more try alone.
    for among, most in rounds(checks, children_at_once(cores)):
        for at_once in dict.fromkeys((most, 1)):
            with contextlib.closing(child.run_all(undecided(among), at_once)) as endings:
                for ended, ending in endings:
                    found[ended.name] = verdict = verdict_of(ending)
                    verdicts.keep(places[ended.name], verdict)

    reasons = {}
    for check in sorted(checks, key=failed):
        if (last := found[check.name]) and last.problem:
            again = f"delete {places[check.name]} to try again" if last.lasting else "the next start tries again"
            reasons[check.kernel] = f"its check with {check.case} {last.problem} ({again})"
    return reasons


def run(check: Check, ordinal: int | None = None, hang: int = 0) -> Verdict:
    """In this process, which must not have started JAX if `ordinal` is given. A run of `hang` seconds ends it."""
    if ordinal is not None:
        jax.config.update("jax_cuda_visible_devices", str(ordinal))
        if jax.default_backend() == "cpu":
            raise RuntimeError("a second process can't open the card")
    expected = _compiled(check.example, Xla(gpu=True, loops="no_graphs"), 0)()
    pool_bytes = _pool_bytes(check.layers)
    try:
        example = _compiled(check.example, check.backend, pool_bytes)
        with child.at_most(hang):
            first, *others = (example() for _ in range(1 if check.backend.card.interpret else 3))
    except Exception as error:  # a new JAX or driver can fail in any way
        if child.out_of_memory(error):
            raise
        return Verdict(child.describe(error))
    verdict = verdicts.compare(first, expected, _TOLERANCE)
    repeats = all(np.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    return verdict if verdict.problem or repeats else verdict._replace(problem="gave other results when it ran again")


def compiler_options(backend: Backend) -> dict[str, int | str]:
    return backend.compiler_options | {
        "xla_gpu_autotune_level": 0,  # it would only take time
        "xla_gpu_enable_triton_gemm": False,  # an engine's autotuner may choose cuBLAS
        "xla_allow_excess_precision": False,  # the reference would skip roundings that a kernel makes
    }


def _compiled(example: Example, backend: Backend, pool_bytes: int) -> Callable[[], list[np.ndarray]]:
    function, inputs = example(backend, pool_bytes)
    program = jax.jit(function).lower(*inputs).compile(compiler_options(backend))
    inputs = jax.device_put(inputs)
    return lambda: jax.device_get(program(*inputs))


def _pool_bytes(layers: int) -> int:
    """More than one of so many layers could get on this card, or as much of that as is free."""
    stats = jax.local_devices()[0].memory_stats()
    if not layers:
        return 0
    if not stats or "bytes_limit" not in stats:  # the interpreter's
        return 1 << 21
    size = int(stats["bytes_limit"] / _MEMORY_FRACTION) // max(layers, _FEWEST_LAYERS)
    while size > 1 << 20:
        try:
            jnp.zeros((size * 5 // 4 // 1024, 1024), jnp.uint8).block_until_ready()
            break
        except jax.errors.JaxRuntimeError as error:
            if not child.out_of_memory(error):
                raise
            size //= 2
    return size
