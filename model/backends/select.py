"""Chooses the back end for a model on a device, from the engine's options."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ..backend import Backend
from ..config import ModelConfig
from ..errors import OptionError
from ..weights.formats import WeightFormat
from ..weights.params import HEAD
from . import cards
from .xla import Xla

log = logging.getLogger("headrace")


class Wishes(NamedTuple):
    """The engine's options of these names."""

    kernels: str = "auto"
    dtype: str = "auto"
    num_threads: int | None = None
    int8_head: bool | None = None
    int8_activations: bool | None = None

    def native_only(self) -> list[str]:
        """The options that are set, and that only native kernels can honour."""
        return [name for name in ("num_threads", "int8_head", "int8_activations") if getattr(self, name)]


class Host(NamedTuple):
    cores: int  # that this process may keep busy
    devices: int  # that the engine runs on
    folder: Path  # for verdicts and machine code


def select_backend(wishes: Wishes, device: Any, config: ModelConfig, form: WeightFormat, host: Host) -> Backend:
    """A kernel that can't run is an error if its back end was asked for, and else one warning."""
    gpu = device.platform != "cpu"
    if not gpu and wishes.kernels in ("auto", "native"):
        return _native(wishes, form, host)
    if wishes.kernels == "native":
        raise OptionError(f"kernels='native' needs a CPU, and this is {device.device_kind}; use kernels='auto'")
    if options := wishes.native_only():
        where = device.device_kind if gpu else f"kernels={wishes.kernels!r}"
        raise OptionError(f"{options[0]} applies to the CPU's native kernels, not to {where}; leave it unset")
    if wishes.kernels == "xla":
        return Xla(gpu=gpu)
    return cards.select(wishes.kernels, device, config, form, host.folder)


def _native(wishes: Wishes, form: WeightFormat, host: Host) -> Backend:
    if wishes.int8_head and form.own_head:
        raise OptionError("int8_head rounds a dense head, and this one is in 4 bits; leave it unset")
    if wishes.int8_activations and not form.any_int4:
        raise OptionError("int8_activations applies to int4 weights; set quantization='int4' too")
    if problem := _native_obstacle(host.folder):
        if wishes.kernels == "native" or wishes.native_only():
            asked = "kernels='native'" if wishes.kernels == "native" else wishes.native_only()[0]
            raise OptionError(
                f"{asked} is not possible here, as the native kernels can't run: {problem}; leave it unset"
            )
        log.warning("Using much slower XLA code, as the native kernels can't run: %s", problem)
        return Xla()

    from ..kernels.native import isa
    from .native import Cpu, Native

    threads = max((wishes.num_threads or host.cores) // host.devices, 1)
    folder = host.folder if jax.config.values["jax_enable_compilation_cache"] else None
    may_round = form.any_int4 and wishes.dtype != "float32"
    may_round_head = may_round and not form.own_head and not form.keeps_dense(HEAD)
    return Native(
        cpu=Cpu(isa.choose(), threads, host.devices, folder=folder),
        bfloat16=wishes.dtype == "bfloat16",
        int8_activations=may_round if wishes.int8_activations is None else wishes.int8_activations,
        int8_head=may_round_head if wishes.int8_head is None else wishes.int8_head,
    )


def _native_obstacle(folder: Path) -> str | None:
    try:
        from . import first_use  # only here is llvmlite imported
    except (ImportError, OSError) as error:
        return f"llvmlite can't be loaded ({error})"
    return first_use.check_once(folder)
