"""Decides which Pallas kernels a model runs on a device, and checks each against its reference before trusting it."""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..config import ModelConfig
from ..errors import OptionError
from ..kernels import Kernels
from ..sources import SOURCES
from ..weights.formats import WeightFormat
from . import examples

log = logging.getLogger("headrace")

_OLDEST_JAX = (0, 11, 2)


class Kernel(NamedTuple):
    wanted: Callable[[ModelConfig, WeightFormat], bool]  # the model has this operation
    obstacle: Callable[[ModelConfig, WeightFormat], str | None]  # why the kernel can't run it
    example: Callable[[ModelConfig, Kernels], Any]  # runs the operation on fixed inputs


def _needs(form: WeightFormat, sizes_fit: bool = True, sizes: str = "") -> str | None:
    return "it needs dtype bfloat16" if form.dtype != jnp.bfloat16 else None if sizes_fit else f"it needs {sizes}"


def _attention_obstacle(config: ModelConfig, form: WeightFormat) -> str | None:
    a = config.attention
    return _needs(form, a.head_dim in (64, 128, 256) and a.heads <= 64 * a.kv_heads, "a head size of 64, 128 or 256")


def _norm_obstacle(config: ModelConfig, form: WeightFormat) -> str | None:
    """A thread has registers for 64 values of a row. Unless the row is a multiple of 128, four threads hold each."""
    size = config.hidden_size
    fits = size % 64 == 0 and size <= (2048 if size % 128 else 8192)
    return _needs(form, fits, "a hidden size that is a multiple of 128 up to 8,192, or of 64 up to 2,048")


def _delta_obstacle(config: ModelConfig, form: WeightFormat) -> str | None:
    d = config.deltanet
    assert d is not None
    fits = {d.key_dim, d.value_dim} <= {64, 128}
    return _needs(form, fits, "head sizes of 64 or 128") or _norm_obstacle(config, form)  # its gates read a row too


def _has_deltanet(config: ModelConfig, form: WeightFormat) -> bool:
    return "deltanet" in config.mixers


KERNELS = {
    "int4_matmul": Kernel(lambda config, form: form.any_int4, lambda config, form: _needs(form), examples.products),
    "add_norm": Kernel(lambda config, form: True, _norm_obstacle, examples.add_norm),
    "delta_step": Kernel(_has_deltanet, _delta_obstacle, functools.partial(examples.deltanet_step, prompts=False)),
    "delta_scan": Kernel(_has_deltanet, _delta_obstacle, functools.partial(examples.deltanet_step, prompts=True)),
    "attention": Kernel(
        lambda config, form: "attention" in config.mixers, _attention_obstacle, examples.attention_steps
    ),
}


def select_kernels(choice: str, device: Any, config: ModelConfig, form: WeightFormat, verdicts: Path) -> Kernels:
    """`choice` is the `kernels` option. A kernel that can't run is an error under "pallas", else one warning."""
    gpu = device.platform != "cpu"
    if choice == "xla" or (choice == "auto" and not gpu):
        return Kernels(gpu)
    platform, hopper = _platform_obstacle(device), _is_hopper(device)
    obstacles = {
        name: platform or kernel.obstacle(config, form) or check_once(name, config, device, verdicts)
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
    versions = jax.__version__, jax.lib.__version__, device.client.platform_version
    facts = SOURCES, versions, device.device_kind, config
    passed = verdicts / f"{name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
    if os.path.exists(passed):
        return None
    log.info("Checking the %s kernel on this card, which is needed only once", name)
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
        difference = np.linalg.norm(got.astype(float) - expected.astype(float))
        if not difference <= 5e-3 * np.linalg.norm(expected.astype(float)):  # a rounding to bfloat16 is 2e-3
            return "its results differ from the reference's"
    return None
