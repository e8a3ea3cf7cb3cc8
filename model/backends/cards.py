"""Decides which Pallas kernels a model runs on a device, and checks each against its reference before trusting it."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..backend import Backend
from ..config import ModelConfig
from ..errors import OptionError
from ..kernels.pallas import Card
from ..weights.formats import WeightFormat
from . import examples
from .pallas import Pallas
from .verdicts import check_once, compare
from .xla import Xla

log = logging.getLogger("headrace")

_OLDEST_JAX = (0, 11, 2)


class Kernel(NamedTuple):
    wanted: Callable[[ModelConfig, WeightFormat], bool]  # the model has this operation
    obstacle: Callable[[ModelConfig, WeightFormat], str | None]  # why the kernel can't run it
    example: Callable[[ModelConfig, Backend], Any]  # runs the operation on fixed inputs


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


def select(choice: str, device: Any, config: ModelConfig, form: WeightFormat, verdicts: Path) -> Backend:
    """`choice` is the `kernels` option. A kernel that can't run is an error under "pallas", else one warning."""
    platform = _platform_obstacle(device)
    obstacles = {
        name: platform or kernel.obstacle(config, form) or _check_once(name, config, device, verdicts)
        for name, kernel in KERNELS.items()
        if kernel.wanted(config, form)
    }
    problems = "; ".join(f"{name} can't run: {why}" for name, why in obstacles.items() if why)
    if choice == "pallas" and (platform or problems):
        raise OptionError(f"kernels='pallas' is not possible here ({platform or problems}); use kernels='auto'")
    if problems:
        log.warning("Using slower XLA code where a Pallas kernel is missing (%s)", problems)
    kernels = tuple(name for name, why in obstacles.items() if not why)
    return Pallas(kernels=kernels, card=Card(_is_hopper(device))) if kernels else Xla(gpu=True)


def _is_hopper(device: Any) -> bool:
    return getattr(device, "compute_capability", None) == "9.0"


def _platform_obstacle(device: Any) -> str | None:
    if getattr(device, "compute_capability", None) not in ("8.0", "8.6", "8.9", "9.0"):
        return f"the kernels need an Ampere, Ada or Hopper GPU, and this is {device.device_kind}"
    if jax.__version_info__[:3] < _OLDEST_JAX:
        return f"the kernels need JAX 0.11.2 and so Python 3.12 or newer, and this is JAX {jax.__version__}"
    return None


def _check_once(name: str, config: ModelConfig, device: Any, verdicts: Path) -> str | None:
    facts = device.client.platform_version, device.device_kind, config
    run = functools.partial(check, name, config, Card(_is_hopper(device)))
    return check_once(name, facts, run, verdicts)


def check(name: str, config: ModelConfig, card: Card) -> str | None:
    """Runs a kernel and its reference on the default device. Returns what went wrong, if anything."""
    example = functools.partial(KERNELS[name].example, config)
    return compare(example, Pallas(kernels=(name,), card=card), Xla(gpu=True), 5e-3)  # a bfloat16 rounding is 2e-3
