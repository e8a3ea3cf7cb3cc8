"""Decides which Pallas kernels a model runs on a device, and checks each against its reference before trusting it."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import int4
from ..cache import NO_SLOT, Batch, Blocks, RecurrentState
from ..config import ModelConfig
from ..errors import OptionError
from ..formats import WeightFormat
from . import Kernels, attention, deltanet
from .linear import matmul

log = logging.getLogger("headrace")

_OLDEST_JAX = (0, 11, 2)


class Kernel(NamedTuple):
    wanted: Callable[[ModelConfig, WeightFormat], bool]  # the model has this operation
    obstacle: Callable[[ModelConfig, WeightFormat], str | None]  # why the kernel can't run it
    example: Callable[[ModelConfig, Kernels], Any]  # runs the operation on fixed inputs
    needs_hopper: bool = False


def _int4_example(config: ModelConfig, kernels: Kernels) -> list[jax.Array]:
    rng, results = np.random.default_rng(0), []
    for rows, group in ((3, 128), (136, 32)):
        weight = int4.quantize(jnp.asarray(rng.normal(size=(128, 1280)), jnp.bfloat16), group)
        x = jnp.asarray(rng.normal(size=(rows, 1280)), jnp.bfloat16)
        results.append(jax.jit(matmul, static_argnums=2)(x, weight, kernels))
    return results


def _delta_example(config: ModelConfig, kernels: Kernels) -> tuple[jax.Array, jax.Array]:
    d, rng = config.deltanet, np.random.default_rng(0)
    assert d is not None
    shapes = ((d.value_dim, d.key_dim), (d.key_dim,), (d.key_dim,), (d.value_dim,), (), ())
    pool, *inputs = (rng.normal(size=(3, 2, *shape)).astype(np.float32) for shape in shapes)
    slots = np.array([2, NO_SLOT, 0], np.int32)
    return jax.jit(deltanet.delta_step, static_argnums=7)(pool, slots, *inputs, kernels)


def example_batch() -> tuple[Batch, np.ndarray]:
    """A step with blocks of 64, and its table of 5 slots into 12 pages.

    Slots 3 and 1 decode beside one that has stopped. Slot 0 begins a prompt and leaves a snapshot in slot 4, from which
    slot 2 goes on. The last rows are padding.
    """
    table = np.array([[7, 2, 0, 0, 0], [1, 0, 0, 0, 0], [7, 9, 0, 0, 0], [3, 11, 4, 10, 6], [0] * 5], np.int32)
    slots = np.array([3, NO_SLOT, 1] + [0] * 69 + [2] * 2 + [NO_SLOT] * 6, np.int32)
    positions = np.array([260, 0, 63, *range(69), 64, 65] + [0] * 6, np.int32)
    fields: Any = [3, 67, 72, 0], [64, 5, 2, 0], [NO_SLOT, 0, 4, 0], [4, NO_SLOT, NO_SLOT, 0]
    rows: Any = jnp.array([slots * 0, positions, slots, table[slots, positions // 64]])
    return Batch(rows[0], rows[1], rows[2], rows[3], jnp.int32(3), Blocks(jnp.int32(3), *jnp.array(fields))), table


def _attention_example(config: ModelConfig, kernels: Kernels) -> list[jax.Array]:
    a, rng, (batch, table) = config.attention, np.random.default_rng(0), example_batch()
    shapes = (len(batch.slots), 2 * a.heads // a.kv_heads, a.head_dim), (12, 64, 2, 2, a.head_dim)
    q, pool = (jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes)
    out = jax.jit(attention.attend, static_argnums=4)(q, pool, table, batch, kernels)
    return [out[:3], out[3:]]


def _scan_example(config: ModelConfig, kernels: Kernels) -> list[jax.Array]:
    assert config.deltanet is not None
    d, rng = dataclasses.replace(config.deltanet, key_heads=1, value_heads=2), np.random.default_rng(0)
    batch, _ = example_batch()
    shapes = (5, 2, d.value_dim, d.key_dim), (5, d.conv_taps - 1, d.conv_width), (len(batch.slots), d.conv_width)
    state, window, qkv, taps = (jnp.asarray(rng.normal(size=s)) for s in (*shapes, (d.conv_taps, d.conv_width)))
    gates = rng.uniform(size=(len(qkv), 2)).astype(np.float32)
    mix = jax.jit(deltanet.mix, static_argnums=(6, 7, 8))
    return jax.tree.leaves(mix(RecurrentState(state, window), qkv, -gates, gates, taps, batch, d, kernels, 64))


def _attention_obstacle(config: ModelConfig, form: WeightFormat) -> str | None:
    a = config.attention
    fits = a.head_dim in (64, 128, 256) and a.heads <= 64 * a.kv_heads and form.dtype == jnp.bfloat16
    return None if fits else "it needs dtype bfloat16 and a head size of 64, 128 or 256"


def _delta_obstacle(config: ModelConfig, form: WeightFormat) -> str | None:
    d = config.deltanet
    assert d is not None
    return None if d.value_dim % 64 == 0 and d.key_dim in (64, 128) else "it needs head sizes of 64 or 128"


KERNELS = {
    "int4_matmul": Kernel(
        wanted=lambda config, form: form.any_int4,
        obstacle=lambda config, form: None if form.dtype == jnp.bfloat16 else "it needs dtype bfloat16",
        example=_int4_example,
    ),
    "delta_step": Kernel(
        wanted=lambda config, form: config.deltanet is not None, obstacle=_delta_obstacle, example=_delta_example
    ),
    "delta_scan": Kernel(
        wanted=lambda config, form: config.deltanet is not None, obstacle=_delta_obstacle, example=_scan_example
    ),
    "attention": Kernel(
        wanted=lambda config, form: "attention" in config.mixers,
        obstacle=_attention_obstacle,
        example=_attention_example,
        needs_hopper=True,
    ),
}


def select_kernels(choice: str, device: Any, config: ModelConfig, form: WeightFormat, verdicts: Path) -> Kernels:
    """`choice` is the `kernels` option. A kernel that can't run is an error under "pallas", else one warning."""
    gpu = device.platform != "cpu"
    if choice == "xla" or (choice == "auto" and not gpu):
        return Kernels(gpu)
    platform, hopper = _platform_obstacle(device), _is_hopper(device)
    obstacles = {
        name: platform
        or ("it needs a Hopper GPU" if kernel.needs_hopper and not hopper else None)
        or kernel.obstacle(config, form)
        or check_once(name, config, device, verdicts)
        for name, kernel in KERNELS.items()
        if kernel.wanted(config, form)
    }
    problems = "; ".join(f"{name} can't run: {why}" for name, why in obstacles.items() if why)
    if choice == "pallas" and (platform or problems):
        raise OptionError(f"kernels='pallas' is not possible here ({platform or problems}); use kernels='auto'")
    if problems:
        log.warning("Using slower XLA code where a Pallas kernel is missing (%s)", problems)
    return Kernels(gpu, frozenset(name for name, why in obstacles.items() if not why), hopper=hopper)


def _is_hopper(device: Any) -> bool:
    return getattr(device, "compute_capability", None) == "9.0"


def _platform_obstacle(device: Any) -> str | None:
    if getattr(device, "compute_capability", None) not in ("8.0", "8.6", "8.9", "9.0"):
        return f"the kernels need an Ampere, Ada or Hopper GPU, and this is {device.device_kind}"
    if jax.__version_info__[:3] < _OLDEST_JAX:
        return f"the kernels need JAX 0.11.2 and so Python 3.12 or newer, and this is JAX {jax.__version__}"
    return None


def check_once(name: str, config: ModelConfig, device: Any, verdicts: Path) -> str | None:
    """A pass is kept as an empty file, named for all that it depends on. A failure may not last, and isn't kept."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = jax.__version__, jax.lib.__version__, device.client.platform_version
    facts = code, versions, device.device_kind, config.attention, config.deltanet
    passed = verdicts / f"{name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
    if os.path.exists(passed):
        return None
    if not (problem := check(name, config, hopper=_is_hopper(device))):
        with contextlib.suppress(OSError):
            verdicts.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return problem


def check(name: str, config: ModelConfig, *, interpret: bool = False, hopper: bool = True) -> str | None:
    """Runs a kernel and its reference on the default device. Returns what went wrong, if anything."""
    example = KERNELS[name].example
    try:
        results = jax.device_get(example(config, Kernels(True, frozenset([name]), interpret, hopper)))
    except Exception as error:  # a new JAX or driver can fail in any way
        return f"it failed with {type(error).__name__}: {str(error).strip().splitlines()[:1]}"
    for got, expected in zip(results, jax.device_get(example(config, Kernels(True))), strict=True):
        if not np.linalg.norm(got - expected) <= 5e-3 * np.linalg.norm(expected):  # a rounding to bfloat16 is 2e-3
            return "its results differ from the reference's"
    return None
