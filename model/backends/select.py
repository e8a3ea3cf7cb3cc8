"""Chooses the back end for a model on a device, from the engine's options."""

import logging
from pathlib import Path

import jax

from ..backend import Backend
from ..base.errors import OptionError
from ..config import ModelConfig
from ..weights.formats import WeightFormat
from . import cards
from .wishes import Host, Wishes
from .xla import Xla

log = logging.getLogger("headrace")


def select_backend(wishes: Wishes, device: jax.Device, config: ModelConfig, form: WeightFormat, host: Host) -> Backend:
    """A kernel that can't run is an error if its back end was asked for, and else one warning."""
    gpu = device.platform != "cpu"
    native = not gpu and wishes.kernels in ("auto", "native")
    if gpu and wishes.kernels == "native":
        raise OptionError(f"kernels='native' needs a CPU, and this is {device.device_kind}; use kernels='auto'")
    where = device.device_kind if wishes.kernels == "auto" else f"kernels={wishes.kernels!r}"
    for names, owner, applies in (
        (("num_threads", "int8_activations"), "the CPU's native kernels", native),
        (("disabled_kernels", "tuning"), "a GPU's Pallas kernels", not native and wishes.kernels != "xla"),
        (("int8_head",), "native and Pallas kernels", wishes.kernels != "xla"),
    ):
        if not applies and (options := wishes.among(*names)):
            raise OptionError(f"{options[0]} applies to {owner}, not to {where}; leave it unset")
    if wishes.int8_head and form.packed_head(config):
        raise OptionError("int8_head rounds a dense head, and this one is rounded already; leave it unset")
    if native:
        return _native(wishes, config, form, host)
    if wishes.kernels == "xla":
        return Xla(gpu=gpu)
    return cards.select(wishes, device, config, form, host)


def _native(wishes: Wishes, config: ModelConfig, form: WeightFormat, host: Host) -> Backend:
    if wishes.int8_activations and not form.any_packed:
        raise OptionError("int8_activations applies to rounded weights; set quantization='int4' too")
    if problem := _native_obstacle(host.folder):
        options = wishes.among("num_threads", "int8_head", "int8_activations")
        if wishes.kernels == "native" or options:
            asked = "kernels='native'" if wishes.kernels == "native" else options[0]
            raise OptionError(
                f"{asked} is not possible here, as the native kernels can't run: {problem}; leave it unset"
            )
        log.warning("Using much slower XLA code, as the native kernels can't run: %s", problem)
        return Xla()

    from ..kernels.native import isa
    from .native import Cpu, Native

    threads = max((wishes.num_threads or host.cores) // host.devices, 1)
    folder = host.folder if jax.config.values["jax_enable_compilation_cache"] else None
    return Native(
        cpu=Cpu(isa.choose(), threads, host.devices, folder=folder),
        bfloat16=wishes.dtype == "bfloat16",
        int8_activations=wishes.may_round(form) if wishes.int8_activations is None else wishes.int8_activations,
        int8_head=wishes.rounds_head(form, config),
    )


def _native_obstacle(folder: Path) -> str | None:
    try:
        from . import first_use  # only here is llvmlite imported
    except (ImportError, OSError) as error:
        return f"llvmlite can't be loaded ({error})"
    return first_use.check_once(folder)
