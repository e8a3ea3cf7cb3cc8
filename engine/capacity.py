"""Settles the context length, the number of sequences and the size of the cache, from the options and the memory."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ..model.backend import Backend
from ..model.cache import make_cache
from ..model.config import ModelConfig
from ..model.errors import CheckpointError, NotEnoughMemoryError, OptionError
from ..model.weights.formats import Packing, WeightFormat, abstract_params, check_split
from ..model.weights.params import Params, size_in_bytes, specs
from ..sched import Limits
from .device import Defaults, Memory
from .options import EngineOptions

log = logging.getLogger("headrace")

_TYPICAL_TOKENS = 512  # of one sequence: what the split between pages and recurrent state is made for
_UNCHUNKED_TOKENS = 8192  # the default budget, and so the default context, with chunked prefill off


@dataclass(frozen=True)
class Capacity:
    limits: Limits
    max_len: int
    weight_bytes: int
    page_bytes: int
    slot_bytes: int  # of recurrent state
    streamed_bytes: int  # of the weights, which every step reads: the layers' and the head's

    def decode_bytes(self, contexts: list[int]) -> int:
        """The least that one decode step moves, for rows with these context lengths. State is read and written."""
        cached = sum(contexts) * self.page_bytes // self.limits.block_size
        return self.streamed_bytes + cached + 2 * len(contexts) * self.slot_bytes

    def __str__(self) -> str:
        limits = self.limits
        state = f" + {human(limits.all_slots * self.slot_bytes)} recurrent state" if self.slot_bytes else ""
        return (
            f"{human(self.weight_bytes)} weights + {human(limits.pages * self.page_bytes)} KV cache{state}; "
            f"{limits.pages * limits.block_size:,} cached tokens, max_model_len={self.max_len}, "
            f"max_num_seqs={limits.slots}, max_num_batched_tokens={limits.token_budget}"
        )


def human(size: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if size >= s), ("bytes", 1))
    return f"{max(size, 0) / scale:.3g} {unit}" if size < 1e12 else f"{size / scale:,.0f} {unit}"


def choose_format(
    config: ModelConfig,
    options: EngineOptions,
    gpu: bool,
    memory: Memory,
    stored: Mapping[str, Packing],
    parts: int = 1,
) -> WeightFormat:
    rounding = options.quantization == "int4", options.group_size, options.quantize_head, tuple(options.keep_dense)
    half, wide = (WeightFormat(dtype, *rounding, stored) for dtype in (jnp.bfloat16, jnp.float32))
    wide.check(config)
    check_split(config, wide, parts)
    if options.dtype != "auto":
        return wide if options.dtype == "float32" else half
    return half if gpu or size_in_bytes(abstract_params(config, wide, parts)) > memory.allowed // 2 else wide


def context_limit(config: ModelConfig, options: EngineOptions) -> int:
    """The context before memory has its say."""
    length = options.max_model_len or config.max_positions
    if length > config.max_positions:
        raise OptionError(f"max_model_len={length} is above this model's {config.max_positions} positions; lower it")
    if not options.enable_chunked_prefill:
        budget = options.max_num_batched_tokens
        if budget and options.max_model_len and budget < length:
            raise OptionError(
                f"with chunked prefill off, max_model_len={length} must fit max_num_batched_tokens={budget}; "
                "change either, or turn chunking on"
            )
        length = options.max_model_len or min(length, budget or _UNCHUNKED_TOKENS)
    if config.sliding_window and config.sliding_window < length:
        raise CheckpointError(
            f"sliding_window={config.sliding_window} is shorter than the context of {length}, and sliding-window "
            f"attention is not implemented; set max_model_len={config.sliding_window} or less, where it has no effect"
        )
    return length


def plan_capacity(
    config: ModelConfig,
    form: WeightFormat,
    backend: Backend,
    options: EngineOptions,
    defaults: Defaults,
    memory: Memory,
    parts: int = 1,
) -> Capacity:
    """Every size is that on one of the `parts` devices."""
    capacity = _plan(config, form, backend, options, defaults, memory, parts)
    if capacity.max_len < config.max_positions and not options.max_model_len:
        cut = capacity.max_len < context_limit(config, options)
        why = "the longest that fits in memory" if cut else "the most that one unchunked step holds"
        log.warning("max_model_len is %d, %s; the model's own is %d", capacity.max_len, why, config.max_positions)
    if options.max_num_seqs and capacity.limits.slots < options.max_num_seqs:
        log.warning("max_num_seqs is %d, not %d: the cache holds no more", capacity.limits.slots, options.max_num_seqs)
    return capacity


def holds_context(
    config: ModelConfig,
    form: WeightFormat,
    backend: Backend,
    options: EngineOptions,
    defaults: Defaults,
    memory: Memory,
    parts: int,
) -> bool:
    """Whether memory leaves the context whole."""
    try:
        return _plan(config, form, backend, options, defaults, memory, parts).max_len == context_limit(config, options)
    except NotEnoughMemoryError:
        return False


def _plan(
    config: ModelConfig,
    form: WeightFormat,
    backend: Backend,
    options: EngineOptions,
    defaults: Defaults,
    memory: Memory,
    parts: int,
) -> Capacity:
    block, length = defaults.block_size, context_limit(config, options)
    slots, budget = _step_limits(options, defaults, length)
    params = abstract_params(config, form, parts, backend.lay_out)
    weights = size_in_bytes(params)
    if form.narrow:  # a swap may widen them
        weights = size_in_bytes(abstract_params(config, replace(form, narrow=False), parts, backend.lay_out))
    page, slot = _unit_sizes(params.config, backend.cache_dtype(form.dtype), block)
    running = slots
    slots += max(slots // 8, 2) if slot else 0  # for snapshots
    overhead = weights + working_bytes(config, form, backend, slots, budget)

    def cost(slots: int, tokens: int) -> int:
        return slots * slot + -(-tokens // block) * page

    least = cost(1, options.max_model_len or 2)
    if size := options.kv_cache_memory_bytes:
        if size < least:
            raise NotEnoughMemoryError(
                f"kv_cache_memory_bytes={size} can't hold one sequence, which needs {least} bytes; raise it"
                + (" or lower max_model_len" if options.max_model_len else "")
            )
        needed, available = overhead + size, memory.free
    else:
        size = memory.allowed - overhead
        if not backend.gpu:
            # The pool's shape is part of each program, so free memory that wobbles would miss the compile cache.
            size = max(_round_down(size), min(size, least))
            if not options.gpu_memory_utilization:  # the host's memory has other users, and zeroing it takes time
                size = min(size, cost(slots, max(length, slots * _TYPICAL_TOKENS)))
        needed, available = overhead + least, memory.allowed
    if needed > available:
        fixes = [] if form.any_int4 else ["quantization='int4'"]
        fixes += ["dtype='bfloat16'"] if backend.cache_dtype(form.dtype) == jnp.float32 else []
        names = ("kv_cache_memory_bytes", "max_model_len", "max_num_seqs", "max_num_batched_tokens")
        fixes += [f"a lower {name}" for name in names if getattr(options, name)]
        fixes += ["a higher gpu_memory_utilization"] if needed <= memory.free else []
        raise NotEnoughMemoryError(
            f"not enough memory: {human(weights)} of weights, {human(needed - overhead)} of cache and "
            f"{human(overhead - weights)} to work in, with {human(available)} available; "
            f"try {', '.join([*fixes, 'or a smaller model'])}"
        )

    if slot:
        # Each slot gets the pages of a typical sequence, but slots that are small may take a fixed share. A long
        # context cuts into that share only if it was asked for, as it could leave room for one sequence at a time.
        share = size // (2 if options.max_num_seqs else 4) // slot
        beside_context = max((size - cost(0, length)) // slot, 0 if options.max_model_len else share)
        slots = max(min(slots, max(size // cost(1, min(length, _TYPICAL_TOKENS)), share), beside_context), 1)
    slots, spare = min(running, slots - slots // 16 * bool(slot)), max(slots - running, slots // 16 * bool(slot))
    # Pages beyond what the running sequences can hold keep prefixes.
    pages = slots * -(-length // block) * (4 if backend.gpu or options.kv_cache_memory_bytes else 1)
    pages = min(pages, (size - (slots + spare) * slot) // page) if page else pages
    slots, fitted = min(slots, pages), min(length, pages * block)
    budget = min(budget, slots * -(-fitted // block) * block + block)  # no step could be larger
    steps = min(defaults.decode_steps, block)
    limits = Limits(slots, pages, block, budget, options.enable_chunked_prefill, steps, bool(slot), spare)
    return Capacity(limits, fitted, size_in_bytes(params), page, slot, _streamed_bytes(params, backend))


def _streamed_bytes(params: Params, backend: Backend) -> int:
    head = backend.streamed(params.embedding if params.head is None else params.head)
    return size_in_bytes((params.layers, params.norm, head))


def _step_limits(options: EngineOptions, defaults: Defaults, length: int) -> tuple[int, int]:
    """The sequences and the tokens of a step. Each gives way to the other if only that one was set."""
    slots, budget = options.max_num_seqs or defaults.max_num_seqs, options.max_num_batched_tokens
    spare = defaults.block_size - 1 if options.enable_chunked_prefill else 0  # one row may be a whole block
    if budget is None:
        return slots, max(
            defaults.max_num_batched_tokens, slots + spare, 0 if options.enable_chunked_prefill else length
        )
    if budget < (least := max((options.max_num_seqs or 1) + spare, 2)):
        raise OptionError(
            f"max_num_batched_tokens={budget} leaves no room for a prompt's block beside the decoding rows; "
            f"raise it to {least}" + (" or lower max_num_seqs" if (options.max_num_seqs or 1) > 1 else "")
        )
    return min(slots, budget - spare), budget


def _unit_sizes(config: ModelConfig, dtype: Any, block: int) -> tuple[int, int]:
    """The bytes of one page and of one slot, over all layers."""

    def size(pages: int, slots: int) -> int:
        shape = {"pages": pages, "slots": slots, "block_size": block, "max_len": 0}
        return size_in_bytes(jax.eval_shape(lambda: make_cache(config, dtype, **shape, on_cpu=False)))

    return size(1, 0), size(0, 1)


def working_bytes(config: ModelConfig, form: WeightFormat, backend: Backend, slots: int, tokens: int) -> int:
    """An upper estimate of the sampler's state and a step's scratch memory. Tests hold it against XLA's own count."""
    projections = [spec.shape for spec in specs(config) if spec.kind == "projection"]
    activations = tokens * (3 * max(out for out, _ in projections) + 8 * config.hidden_size)
    sampling = max(slots * 8, slots * 2 + 3 * backend.head_rows.scored) * config.vocab_size
    return 4 * (activations + sampling + backend.scratch_floats(config, form, slots, tokens))


def _round_down(size: int) -> int:
    """Keeps the leading three bits."""
    shift = max(size.bit_length() - 3, 0)
    return size >> shift << shift
