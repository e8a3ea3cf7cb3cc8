"""Decides which Pallas kernels a model runs on a card: those that suit its sizes, and pass their checks there."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..backend import Backend
from ..base.errors import OptionError
from ..config import ModelConfig
from ..kernels.pallas import Card
from ..kernels.pallas.tuning import Tuning
from ..weights import parallel
from ..weights.building import abstract_params
from ..weights.formats import WeightFormat
from ..weights.params import Params
from . import card_checks, card_examples
from .card_checks import Check, Site
from .pallas import Pallas, takes_heads
from .wishes import Host, Wishes
from .xla import Xla

log = logging.getLogger("headrace")

INTERPRET = "HEADRACE_INTERPRET"  # where this variable is 1, kernels="pallas" runs on a CPU, in the interpreter
LOOPS = "CUDA graphs"  # checked like a kernel
# By the first number of a card's compute capability: Ampere and Ada, Hopper, and three kinds of Blackwell.
# On the last, which has RTX 50, an older JAX's TMA copies call into the driver, and that takes gigabytes of the card.
_OLDEST_JAX = dict.fromkeys(("8", "9", "10", "11"), (0, 11, 2)) | {"12": (0, 12, 1)}


class KernelEntry(NamedTuple):
    mixer: str | None  # that it serves, if it keeps a pool
    obstacle: Callable[[ModelConfig], str | None]  # the sizes that it needs, unless the model has them
    examples: Callable[[Params, Card], card_examples.Named]
    tuned_by: tuple[str, ...] = ()  # fields of `Tuning`. A change to another leaves its verdicts standing


_HEAD_SIZES = "a head size of 64, 128 or 256"


def _attention_obstacle(config: ModelConfig) -> str | None:
    return None if any(map(takes_heads, config.attentions)) else _HEAD_SIZES


def _experts_obstacle(config: ModelConfig) -> str | None:
    assert config.experts is not None
    fits = config.hidden_size % 64 == 0 and config.experts.width % 64 == 0
    return None if fits else "a hidden size, and experts' widths on each card, that are multiples of 64"


def _norm_obstacle(config: ModelConfig) -> str | None:
    """A thread has registers for 64 values of a row. Unless the row is a multiple of 128, four threads hold each."""
    size = config.hidden_size
    fits = size % 64 == 0 and size <= (2048 if size % 128 else 8192)
    return None if fits else "a hidden size that is a multiple of 128 up to 8,192, or of 64 up to 2,048"


def _delta_obstacle(config: ModelConfig) -> str | None:
    d = config.deltanet
    assert d is not None
    if not {d.key_dim, d.value_dim} <= {64, 128}:
        return "head sizes of 64 or 128"
    return _norm_obstacle(config)  # its gates read a row too


KERNELS = {
    "int4_matmul": KernelEntry(None, lambda config: None, card_examples.products, ("most_kernel_rows", "products")),
    "add_norm": KernelEntry(None, _norm_obstacle, card_examples.add_norm),
    "delta_step": KernelEntry("deltanet", _delta_obstacle, card_examples.delta_step, ("most_spread_delta_rows",)),
    "delta_scan": KernelEntry("deltanet", _delta_obstacle, card_examples.delta_scan),
    "attention": KernelEntry(
        "attention", _attention_obstacle, card_examples.attention, ("attention_blocks", "most_attention_splits")
    ),
    "experts": KernelEntry(None, _experts_obstacle, card_examples.experts),
}


def platform_obstacle(device: jax.Device) -> str | None:
    if _interprets(device):
        return None if jax.__version_info__ >= (0, 12) else f"the interpreter needs JAX 0.12, not {jax.__version__}"
    oldest = _OLDEST_JAX.get(getattr(device, "compute_capability", "").split(".")[0])
    if oldest is None:
        return f"the kernels need an Ampere, Ada, Hopper or Blackwell GPU, and this is {device.device_kind}"
    if jax.__version_info__[:3] < oldest:
        version = ".".join(map(str, oldest))
        return f"this card's kernels need JAX {version} and so Python 3.12 or newer, and this is JAX {jax.__version__}"
    return None


def _interprets(device: jax.Device) -> bool:
    return device.platform == "cpu" and os.environ.get(INTERPRET) == "1"


def describe(device: jax.Device, tuning: Tuning | None = None) -> Card:
    """A device that has no `platform_obstacle`."""
    if _interprets(device):
        return Card(tuning=tuning or Tuning(), interpret=True)
    generation = int(device.compute_capability.split(".")[0])
    return Card(
        tma=generation >= 9,
        wgmma=generation == 9,
        multiprocessors=device.core_count,
        shared_memory=device.shared_memory_per_block_optin,
        tuning=tuning or Tuning(),
    )


def obstacles(config: ModelConfig, form: WeightFormat, int8_head: bool) -> dict[str, str | None]:
    """Each kernel that the model has a use for, and why it can't have it, if so."""
    used = {"int4_matmul": form.any_int4 or int8_head, "experts": config.experts is not None}
    found = {}
    for name, kernel in KERNELS.items():
        if kernel.mixer not in (None, *config.mixers) or not used.get(name, True):
            continue
        need = "dtype bfloat16" if form.dtype != jnp.bfloat16 else kernel.obstacle(config)
        found[name] = need and f"it needs {need}"
    return found


def checks(backend: Pallas, config: ModelConfig, form: WeightFormat, tp_size: int = 1) -> list[Check]:
    """For each of the back end's kernels, alone and outside CUDA graphs, and then for its loops."""
    params = abstract_params(config, form, tp_size, backend.lay_out)
    card = backend.card
    listed = []
    for name in backend.kernels:
        alone = Pallas(kernels=(name,), card=_tuned_for([name], card), loops="no_graphs")
        kernel = KERNELS[name]
        layers = config.mixers.count(kernel.mixer)
        listed += [Check(name, case, example, alone, layers) for case, example in kernel.examples(params, card)]
    return listed + loop_checks(backend, config, form, tp_size)


def loop_checks(backend: Pallas, config: ModelConfig, form: WeightFormat, tp_size: int = 1) -> list[Check]:
    """The kernels of a decode step, inside its CUDA graphs. The interpreter has time for only the smallest."""
    if backend.loops == "no_graphs":
        return []
    kernels = tuple(name for name in backend.kernels if name == "add_norm" or not backend.card.interpret)
    inside = Pallas(kernels=kernels, card=_tuned_for(kernels, backend.card), loops=backend.loops)
    example = card_examples.loops(abstract_params(config, form, tp_size), inside.card, kernels)
    weights = "int4" if form.any_int4 else "dense"
    return [Check(LOOPS, f"loops={backend.loops!r} and {weights} weights", example, inside)]


def _tuned_for(kernels: Iterable[str], card: Card) -> Card:
    fields = {field: getattr(card.tuning, field) for name in kernels for field in KERNELS[name].tuned_by}
    return card._replace(tuning=Tuning(**fields))


def select(wishes: Wishes, device: jax.Device, config: ModelConfig, form: WeightFormat, host: Host) -> Backend:
    """A kernel that can't run is an error under kernels="pallas", and else one warning."""
    tuning = wishes.tuning or Tuning()
    wanted = wishes.rounds_head(form, config) and (wishes.int8_head or tuning.int8_head)
    int8_head = wanted and bool(min(tuning.most_int8_head_rows, tuning.most_kernel_rows))
    reasons = obstacles(parallel.config_on_each(config, host.tp_size), form, int8_head)
    for name in wishes.disabled_kernels:
        reasons.pop(name, None)

    backend: Backend = Xla(gpu=True)
    graphs = None
    if platform := platform_obstacle(device):
        reasons = dict.fromkeys(reasons, platform)
    elif suitable := [name for name, why in reasons.items() if not why]:
        hoped = Pallas(kernels=(), card=describe(device, tuning), loops=tuning.loops, int8_head=int8_head)
        hoped = _with_kernels(hoped, suitable)
        check = functools.partial(card_checks.problems, site=Site.of(device), folder=host.folder, cores=host.cores)
        failures = check(checks(hoped, config, form, host.tp_size))
        graphs = failures.pop(LOOPS, None)
        reasons |= failures
        passed = _with_kernels(hoped, (name for name in suitable if name not in failures))
        if graphs and failures:  # those kernels were in the loop
            graphs = check(loop_checks(passed, config, form, host.tp_size)).get(LOOPS)
        if passed.kernels:
            backend = passed
        if graphs:
            backend = dataclasses.replace(backend, loops="no_graphs")

    unsuited = [a.head_dim for a in config.attentions if not takes_heads(a)]
    if unsuited and reasons.get("attention", "disabled") is None:
        reasons[f"attention with heads of {unsuited[0]}"] = f"it needs {_HEAD_SIZES}"
    problems = platform or "; ".join(f"{name} can't run: {why}" for name, why in reasons.items() if why)
    if wishes.kernels == "pallas" and problems:
        raise OptionError(f"kernels='pallas' is not possible here ({problems}); use kernels='auto'")
    if wishes.int8_head and not backend.rounding["int8_head"]:
        why = reasons.get("int4_matmul") or "disabled_kernels or the tuning turns that off"
        raise OptionError(f"int8_head needs the int4_matmul kernel, and {why}; leave it unset")
    if problems:
        log.warning("Using slower XLA code where a Pallas kernel is missing (%s)", problems)
    if graphs:
        log.warning("Running without CUDA graphs, which is slower: their %s", graphs.removeprefix("its "))
    return backend


def _with_kernels(backend: Pallas, names: Iterable[str]) -> Pallas:
    kernels = tuple(names)
    return dataclasses.replace(backend, kernels=kernels, int8_head=backend.int8_head and "int4_matmul" in kernels)
