"""A batch as the mixers' kernels see it: runs of consecutive tokens of one sequence.

A decoding row is a run of one token, or of that and its drafts, and a prompt's block is a longer one. All go through
the same code, because a token must get the same bits in each: a preempted sequence computes as a prompt what it had
decoded.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...cache import NO_SLOT, Batch, live_rows
from .buffers import Buffer
from .code import Code
from .values import Value, maximum


class Run(NamedTuple):
    start: Value  # its first row
    length: Value  # 0 for a row that has stopped, or a block that is not in use
    slot: Value
    source: Value  # as in `Blocks`
    copy: Value

    @staticmethod
    def read(runs: Buffer, index: Value) -> "Run":
        return Run(*(runs[index, field] for field in range(len(Run._fields))))


def runs_of(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """int32 [most runs, fields of `Run`], with the decoding rows first, and int32 [2]: those rows, and all runs."""
    if (runs := batch.runs) is not None:
        fields = [runs.starts, runs.lengths, runs.slots, runs.slots, jnp.full_like(runs.slots, NO_SLOT)]
        return jnp.stack(fields, axis=1), jnp.full(2, live_rows(runs.slots))
    index = jnp.arange(len(batch.slots), dtype=jnp.int32)
    fields = [index, jnp.ones_like(index), batch.slots, jnp.full_like(index, NO_SLOT)]  # if every row were decoding
    count = batch.decodes
    if (blocks := batch.blocks) is not None:
        block = index - batch.decodes
        of_blocks = jnp.stack([blocks.starts, blocks.lengths, blocks.sources, blocks.copies])
        fields = list(jnp.where(block < 0, jnp.stack(fields), of_blocks.at[:, block].get(mode="clip")))
        count = count + blocks.count
    start, length, source, copy = fields
    slot = jnp.asarray(batch.slots)[start]
    length = jnp.where(slot == NO_SLOT, 0, length)
    return jnp.stack([start, length, slot, source, copy], axis=1), jnp.stack([batch.decodes, count])


def find_chains(k: Code, runs: Buffer, counts: Buffer, chains: Buffer) -> None:
    """Cuts the runs into chains, which may run side by side as none writes a slot's state that another uses.

    A prompt's blocks are in one chain, with any prompt that starts from its snapshot. `chains` gets their number, each
    one's first run, and the end of the last.
    """
    count = k.variable(0)
    end = k.variable(0)  # of the chain so far
    for index in k.range(counts[1]):
        with k.when(index >= end):
            chains[1 + count] = index
            count.set(count + 1)
        end.set(maximum(end.get(), index + 1))
        with k.when(index >= counts[0]):  # a decoding row has only its own slot
            run = Run.read(runs, index)
            for later in k.range(end.get(), counts[1]):
                other = Run.read(runs, later)
                with k.when(_writes_for(run, other) | _writes_for(other, run)):
                    end.set(later + 1)
    chains[0] = count
    chains[1 + count] = counts[1]


def _writes_for(run: Run, other: Run) -> Value:
    def uses(slot: Value) -> Value:
        return (slot.equals(other.slot) | slot.equals(other.source) | slot.equals(other.copy)) & ~slot.equals(NO_SLOT)

    return uses(run.slot) | uses(run.copy)
