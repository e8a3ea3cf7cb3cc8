"""Fixed inputs, for the checks before a kernel's first use."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike

from ..cache import GPU_BLOCK_SIZE, NO_SLOT, Batch, Blocks, Runs


def example_batch(prompts: bool = True) -> tuple[Batch, np.ndarray]:
    """A step with a GPU's blocks, and its table of 5 slots into 12 pages.

    Slots 3 and 1 decode beside one that has stopped. With `prompts`, slot 0 begins a prompt and leaves a snapshot in
    slot 4, from which slot 2 goes on, and the last rows are padding.
    """
    table = np.array([[7, 2, 0, 0, 0], [1, 0, 0, 0, 0], [7, 9, 0, 0, 0], [3, 11, 4, 10, 6], [0] * 5], np.int32)
    slots = np.array([3, NO_SLOT, 1] + [0] * 69 + [2] * 2 + [NO_SLOT] * 6, np.int32)
    positions = np.array([260, 0, 63, *range(69), 64, 65] + [0] * 6, np.int32)
    fields: Any = np.array([[3, 67, 72, 0], [64, 5, 2, 0], [NO_SLOT, 0, 4, 0], [4, NO_SLOT, NO_SLOT, 0]], np.int32)
    pages = table[slots, positions // GPU_BLOCK_SIZE]
    rows: Any = np.array([slots * 0, positions, slots, pages])[:, : None if prompts else 3]
    three: Any = np.int32(3)
    return Batch(rows[0], rows[1], rows[2], rows[3], three, Blocks(three, *fields) if prompts else None), table


def example_runs() -> tuple[Batch, np.ndarray]:
    """A step that checks drafts, for the same table: runs of 4 and 2 rows, round one that has stopped."""
    _, table = example_batch()
    slots = np.array([3] * 4 + [4] * 2 + [NO_SLOT] * 6, np.int32)
    positions = np.array([254, 255, 256, 257, 9, 10] + [0] * 6, np.int32)
    rows: Any = np.array([slots * 0, positions, slots, table[slots, positions // GPU_BLOCK_SIZE]])
    fields: Any = np.array([[3, NO_SLOT, 4], [0, 4, 4], [4, 0, 2]], np.int32)
    six: Any = np.int32(6)
    return Batch(rows[0], rows[1], rows[2], rows[3], six, runs=Runs(fields[0], fields[1], fields[2], width=4)), table


def normal(*shape: int, dtype: DTypeLike = np.float32) -> Any:
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)
