"""The device that the engine runs on: its defaults, the memory that it offers, and its kernels."""

import contextlib
import ctypes
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
from jax._src import xla_bridge  # JAX has no public way to ask whether it has started
from jax.extend.backend import get_default_device

from ...model.backend import Backend
from ...model.backends.select import select_backend
from ...model.backends.wishes import Host, Wishes
from ...model.base.errors import HeadraceError, NotEnoughMemoryError
from ...model.config import ModelConfig
from ...model.weights.formats import WeightFormat
from ..common.engine_options import EngineOptions
from . import cache_folder, cgroups, tunings
from .cores import kernel_threads

log = logging.getLogger("headrace")

_GPU_SHARE = 0.9
_CPU_SHARE = 0.8
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_FRACTION = 0.75  # of a GPU, which JAX takes at start unless one of those variables is set


class DeviceDefaults(NamedTuple):
    decode_steps: int  # in one call
    max_num_seqs: int
    max_num_batched_tokens: int


GPU_DEFAULTS = DeviceDefaults(decode_steps=8, max_num_seqs=256, max_num_batched_tokens=8192)
CPU_DEFAULTS = DeviceDefaults(decode_steps=4, max_num_seqs=64, max_num_batched_tokens=512)


def defaults(gpu: bool) -> DeviceDefaults:
    return GPU_DEFAULTS if gpu else CPU_DEFAULTS


class Memory(NamedTuple):
    free: int  # bytes that the device could give now
    allowed: int  # the part of that which the engine may plan to use


def open_device(share: float | None) -> jax.Device:
    """Starts JAX if need be. `share` is `gpu_memory_utilization`.

    JAX takes its share of a GPU with the first array. None is made before the kernels' checks, which need the room.
    """
    has_driver = os.path.exists("/proc/driver/nvidia/version") or os.path.exists("/dev/dxg")
    if has_driver and not xla_bridge.backends_are_initialized() and not _fraction_from_environment():
        os.environ[_FRACTION_VARIABLES[1]] = str(share or _GPU_SHARE)
    try:
        device = get_default_device()
    except RuntimeError as error:
        raise HeadraceError(f"JAX could not start: {error}") from None
    if has_driver and device.platform == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        log.warning(
            "This machine has an NVIDIA driver, but JAX can't use it, so headrace runs on the CPU. "
            "Install JAX's CUDA build: pip install 'jax[cuda12]' (or 'jax[cuda13]' with driver 580 or newer)"
        )
    return device


def measure_memory(devices: Sequence[jax.Device], share: float | None) -> Memory:
    """What each of the devices can offer."""
    if devices[0].platform == "cpu":
        free = min([psutil.virtual_memory().available, *cgroups.memory_rooms()]) // len(devices)
        return Memory(free, int(free * (share or _CPU_SHARE)))
    return min((_gpu_memory(device, share) for device in devices), key=lambda memory: memory.allowed)


def _gpu_memory(device: jax.Device, share: float | None) -> Memory:
    stats = device.memory_stats()
    if not stats or "bytes_limit" not in stats:
        raise HeadraceError("JAX's allocator does not report the device's memory; unset XLA_PYTHON_CLIENT_ALLOCATOR")
    pool = stats["bytes_limit"]
    fraction = _fraction_from_environment() or _JAX_FRACTION
    if share and share > fraction:
        log.warning(
            "JAX has already taken %.2f of the GPU, which caps gpu_memory_utilization=%s; set %s before it starts",
            *(fraction, share, _FRACTION_VARIABLES[1]),
        )
    free = pool - stats["bytes_in_use"]
    return Memory(free, min(free, int(pool / fraction * (share or _GPU_SHARE))))


def _fraction_from_environment() -> float | None:
    return next((float(os.environ[name]) for name in _FRACTION_VARIABLES if os.environ.get(name)), None)


@contextlib.contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise NotEnoughMemoryError(
            "the device ran out of memory; free some, or lower gpu_memory_utilization, kv_cache_memory_bytes or "
            "max_num_batched_tokens"
        ) from error


def trim_heap() -> None:
    """Loading and compiling leave hundreds of megabytes free in glibc's heap, which it would keep from the system."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def choose_backend(
    options: EngineOptions, devices: Sequence[jax.Device], config: ModelConfig, form: WeightFormat, tp_size: int = 1
) -> Backend:
    device = devices[0]
    tuning = None
    if options.tuning:
        tuning = tunings.read(Path(options.tuning), device.device_kind)
    elif device.platform != "cpu" and options.kernels != "xla":
        tuning = tunings.installed(device.device_kind, cache_folder.location())
    wishes = Wishes(**options.model_dump(include=set(Wishes._fields)))._replace(tuning=tuning)
    host = Host(kernel_threads(), len(devices), cache_folder.location() / cache_folder.KERNELS, tp_size)
    with jax.default_device(device):
        return select_backend(wishes, device, config, form, host)
