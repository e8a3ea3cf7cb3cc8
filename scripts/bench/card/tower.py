"""Holds the vision tower on the card, in bfloat16, against XLA's float32 on the host."""

import functools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from ....engine.device import hardware
from ....engine.device.tower_plan import TowerForm
from ....engine.device.tower_weights import random_tensor
from ....engine.images.processors import Piece, make_processor
from ....model import vision
from ....model.backend import Backend
from ....model.backends.pallas import Pallas
from ....model.backends.xla import Xla
from ....model.config import ModelConfig
from ....model.config.vision import VisionConfig, parse_vision
from .loads import Loads

MOST_ERROR = 0.03  # relative. Rounding to bfloat16 makes 0.007 on a CPU


def agrees(result: dict[str, float]) -> bool:
    return result["tower_error"] <= MOST_ERROR


def compare(model: ModelConfig, loads: Loads) -> dict[str, float]:
    config = parse_vision("qwen3_5", {"vision_config": loads.tower}, model)
    processor = make_processor(config, {"patch_size": config.patch}, most_pixels=math.prod(loads.image))
    width, height = loads.image
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    (piece,) = processor.pieces(image, processor.cutting(image.size))
    rows, seconds = _encode(config, piece, hardware.open_device(None), Pallas(kernels=()), jnp.bfloat16, runs=4)
    expected, _ = _encode(config, piece, jax.devices("cpu")[0], Xla(), jnp.float32, runs=1)
    error = float(np.linalg.norm(rows - expected) / np.linalg.norm(expected))
    return {"tower_error": error if np.isfinite(error) else 1.0, "patches": len(piece.pixels), "ms": 1e3 * seconds}


def _encode(
    config: VisionConfig, piece: Piece, device: jax.Device, backend: Backend, dtype: DTypeLike, runs: int
) -> tuple[np.ndarray, float]:
    """Padded as an engine would. Returns the rows, and the best time."""
    form = TowerForm(config, backend, dtype)
    count = len(piece.pixels)
    encode = jax.jit(functools.partial(vision.encode, config=config, backend=backend))
    times = []
    with jax.default_device(device):
        tower = form.build(lambda name, shape: jnp.asarray(random_tensor(name, shape)))
        pixels, places, in_table = (jnp.pad(array, ((0, form.bucket(count) - count), (0, 0))) for array in piece)
        for _ in range(runs):
            start = time.perf_counter()
            rows = encode(tower, pixels, vision.Patches(places, in_table, jnp.int32(count))).block_until_ready()
            times.append(time.perf_counter() - start)
    return np.asarray(rows)[: count // config.merge**2], min(times)
