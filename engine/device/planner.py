"""Settles the context length, the number of sequences and the size of the cache, from the options and the memory."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ...model.backend import Backend
from ...model.base.errors import CheckpointError, NotEnoughMemoryError, OptionError
from ...model.cache import PagedCache
from ...model.config import ExpertsConfig, ModelConfig
from ...model.weights.adapters import make_adapters
from ...model.weights.formats import Packing, WeightFormat, abstract_params, check_split
from ...model.weights.params import Params, size_in_bytes
from ...model.weights.specs import specs
from ...sched import Limits
from ...sched.windows import blocks_behind
from ..common.engine_options import MAX_LOGPROBS, USUAL_LORA_RANK, EngineOptions
from . import hardware
from .hardware import Memory
from .speculation.draft_model import DraftModel
from .speculation.lengths import Drafting, new_cache

log = logging.getLogger("headrace")

_TYPICAL_TOKENS = 512  # of one sequence: what the split between pages and recurrent state is made for
_UNCHUNKED_TOKENS = 8192  # the default budget, and so the default context, with chunked prefill off
_KEPT_BYTES = 750_000_000  # that old prefixes and snapshots may add to what a CPU's running sequences have needed


@dataclass(frozen=True)
class Capacity:
    limits: Limits
    max_len: int
    weight_bytes: int
    page_bytes: int
    window_page_bytes: int  # of sliding layers that have pages of their own
    slot_bytes: int  # of recurrent state
    # What a plain step reads, which leaves out records and a drafter's share:
    streamed_bytes: int  # of the weights, for one token: the layers' and the head's
    token_bytes: int  # for each token of context
    window_token_bytes: int  # and for each within the window
    state_bytes: int  # for each sequence
    experts: ExpertsConfig | None
    expert_bytes: int  # of all the routed experts
    most_logprobs: int = MAX_LOGPROBS
    adapter_rank: int = 0

    @property
    def kv_bytes(self) -> int:
        return self.limits.pages * self.page_bytes + self.limits.window_pages * self.window_page_bytes

    @property
    def pool_bytes(self) -> int:
        return self.kv_bytes + self.limits.all_slots * self.slot_bytes

    def cache_bytes(self, contexts: list[int]) -> int:
        """The keys, values and recurrent state of sequences with these context lengths."""
        in_window = sum(min(length, self.limits.window or 0) for length in contexts)
        return sum(contexts) * self.token_bytes + in_window * self.window_token_bytes + len(contexts) * self.state_bytes

    def cache_traffic(self, contexts: list[int]) -> int:
        """A decode step of such sequences reads all that, and writes the state too."""
        return self.cache_bytes(contexts) + len(contexts) * self.state_bytes

    def weights_read(self, tokens: int) -> int:
        """By a step of so many. Beyond one token, it takes a mixture's routing to be even."""
        more = self.experts.share_read(tokens) - self.experts.share_read(1) if self.experts else 0
        return self.streamed_bytes + round(more * self.expert_bytes)

    def decode_bytes(self, contexts: list[int]) -> int:
        """The least that one decode step of such sequences moves."""
        return self.weights_read(len(contexts)) + self.cache_traffic(contexts)

    def __str__(self) -> str:
        limits = self.limits
        state = f" + {human(limits.all_slots * self.slot_bytes)} recurrent state" if self.slot_bytes else ""
        tokens = f"{limits.pages * limits.block_size:,} cached tokens"
        if limits.window:
            tokens += f" ({limits.window_pages * limits.block_size:,} in sliding layers)"
        return (
            f"{human(self.weight_bytes)} weights + {human(self.kv_bytes)} KV cache{state}; "
            f"{tokens}, max_model_len={self.max_len}, "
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
    tp_size: int = 1,
) -> WeightFormat:
    wide = WeightFormat(
        jnp.float32,
        int4=options.quantization == "int4",
        group_size=options.group_size,
        int4_head=options.quantize_head,
        keep_dense=tuple(options.keep_dense),
        stored=stored,
    )
    wide.check(config)
    check_split(config, wide, tp_size)
    half = replace(wide, dtype=jnp.bfloat16)
    if options.dtype != "auto":
        return wide if options.dtype == "float32" else half
    if gpu:
        return half
    fits = size_in_bytes(abstract_params(config, wide, tp_size)) <= memory.allowed // 2
    return wide if fits else half


def context_limit(config: ModelConfig, options: EngineOptions) -> int:
    """The context before memory has its say."""
    length = options.max_model_len or config.default_context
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
    if config.dual_chunk_from and config.dual_chunk_from < length:
        if options.max_model_len:
            raise CheckpointError(
                f"dual_chunk_attention_config is not implemented, and would change a context of {length}; "
                f"set max_model_len={config.dual_chunk_from} or less, where it has no effect"
            )
        length = config.dual_chunk_from
    return length


class Planner:
    """Shares one device's memory out among the weights, a step's scratch memory, the slots and the pages."""

    def __init__(
        self,
        config: ModelConfig,
        form: WeightFormat,
        backend: Backend,
        options: EngineOptions,
        memory: Memory,
        tp_size: int = 1,
        drafting: Drafting | None = None,
    ) -> None:
        self._drafting = drafting
        self._config = config
        self._form = form
        self._backend = backend
        self._options = options
        self._memory = memory
        self._block_size = backend.block_size
        self._context = context_limit(config, options)
        self._params = abstract_params(config, form, tp_size, backend.lay_out)
        self._widest_weights = size_in_bytes(self._params)
        if form.narrow:  # a swap may widen them
            widened = abstract_params(config, replace(form, narrow=False), tp_size, backend.lay_out)
            self._widest_weights = size_in_bytes(widened)
        self._draft_bytes = size_in_bytes(drafting.weights) if drafting else 0
        self._adapters = options.max_loras if options.enable_lora else 0
        self._adapter_rank = options.max_lora_rank or USUAL_LORA_RANK
        self._widest_weights += self._draft_bytes + self._adapter_bytes()
        asked = config.vocab_size if options.max_logprobs == -1 else min(options.max_logprobs, config.vocab_size)
        self._most_logprobs = max(asked, MAX_LOGPROBS)
        self._wanted_slots, self._token_budget = self._step_limits()
        self._most_drafts = drafting.most_drafts(self._wanted_slots, self._token_budget) if drafting else {}
        window = config.sliding_window
        # Sliding layers get pages of their own, unless a window is about the whole context.
        self._behind = blocks_behind(window, self._block_size) if window else 0
        frees = window and options.enable_chunked_prefill and self._behind + 2 < self._pages_for(self._context)
        self._window = window if frees else None
        self._page_bytes = size_in_bytes(self._cache(pages=1, slots=0))
        self._window_page_bytes = size_in_bytes(self._cache(pages=0, slots=0, window_pages=1))
        # A slot's counters and vectors are left to the scratch memory, so this is 0 with no recurrent state.
        pools = jax.tree.leaves(self._cache(pages=0, slots=1))
        self._slot_bytes = size_in_bytes([pool for pool in pools if pool.ndim > 2])

    def plan(self) -> Capacity:
        """Warns where it gives less than the model or the options ask for."""
        capacity = self._plan()
        options = self._options
        own_context = self._config.default_context
        if capacity.max_len < own_context and not options.max_model_len:
            cut = capacity.max_len < self._context
            why = "the longest that fits in memory" if cut else "the most that one unchunked step holds"
            log.warning("max_model_len is %d, %s; the model's own is %d", capacity.max_len, why, own_context)
        slots = capacity.limits.slots
        if options.max_num_seqs and slots < options.max_num_seqs:
            log.warning("max_num_seqs is %d, not %d: the cache holds no more", slots, options.max_num_seqs)
        return capacity

    def holds_context(self) -> bool:
        """Whether memory leaves the context whole."""
        try:
            return self._plan().max_len == self._context
        except NotEnoughMemoryError:
            return False

    def _plan(self) -> Capacity:
        block_size = self._block_size
        recurrent = "deltanet" in self._config.mixers
        wanted = self._wanted_slots
        token_budget = self._token_budget
        all_slots = wanted
        if recurrent:
            all_slots += max(wanted // 8, 2)  # for snapshots
        size = self._cache_size(all_slots, token_budget)

        spare_slots = 0
        if self._slot_bytes:
            all_slots = self._slots_within(size, all_slots)
        if recurrent:
            spare_slots = max(all_slots - wanted, all_slots // 16)  # a small cache still keeps some for snapshots
        slots = all_slots - spare_slots
        size -= all_slots * self._slot_bytes
        window_pages = self._window_pages_within(size, slots) if self._window else 0
        pages = self._pages_within(size - window_pages * self._window_page_bytes, slots)
        if self._window and window_pages < self._behind + 2:  # no window fits, so the context must end within them
            pages = min(pages, window_pages)
        slots = min(slots, pages, window_pages or pages)
        max_len = min(self._context, pages * block_size)
        largest_step = (slots * self._pages_for(max_len) + 1) * block_size
        plain = functools.partial(self._cache, plain=True)
        limits = Limits(
            slots=slots,
            pages=pages,
            block_size=block_size,
            token_budget=min(token_budget, largest_step),
            chunked_prefill=self._options.enable_chunked_prefill,
            decode_steps=min(hardware.defaults(self._backend.gpu).decode_steps, block_size),
            recurrent=recurrent,
            spare_slots=spare_slots,
            window=self._window,
            window_pages=window_pages,
            adapters=self._adapters,
        )
        if self._shares_the_host:
            limits = self._with_reuse_bounded(limits)
        return Capacity(
            limits=limits,
            max_len=max_len,
            weight_bytes=size_in_bytes(self._params) + self._draft_bytes + self._adapter_bytes(),
            page_bytes=self._page_bytes,
            window_page_bytes=self._window_page_bytes,
            slot_bytes=self._slot_bytes,
            streamed_bytes=streamed_bytes(self._params, self._backend),
            token_bytes=size_in_bytes(plain(pages=1, slots=0)) // block_size,
            window_token_bytes=self._window_page_bytes // block_size,
            state_bytes=size_in_bytes(plain(pages=0, slots=1)),
            experts=self._config.experts,
            expert_bytes=_expert_bytes(self._params),
            most_logprobs=self._most_logprobs,
            adapter_rank=self._adapter_rank,
        )

    @property
    def _shares_the_host(self) -> bool:
        """Whether the cache lies in memory that has other users, and no option says how much of it to take."""
        options = self._options
        return not (self._backend.gpu or options.gpu_memory_utilization or options.kv_cache_memory_bytes)

    def _with_reuse_bounded(self, limits: Limits) -> Limits:
        """Snapshots get half, and at least the two that a conversation needs."""
        snapshots = max(_KEPT_BYTES // 2 // self._slot_bytes, 2) if self._slot_bytes else 0
        left = max(_KEPT_BYTES - snapshots * self._slot_bytes, 0)
        page_bytes = self._page_bytes + self._window_page_bytes
        return replace(limits, kept_pages=left // page_bytes if page_bytes else None, kept_snapshots=snapshots or None)

    def _adapter_bytes(self) -> int:
        """Of the table, and of one more adapter on its way there."""
        if not self._adapters:
            return 0
        sizes = {"places": self._adapters + 1, "rank": self._adapter_rank, "slots": 0}
        return size_in_bytes(jax.eval_shape(lambda: make_adapters(self._params.config, self._params.dtype, **sizes)))

    def _logprobs_scratch(self, slots: int, token_budget: int) -> int:
        """Ids and values, for each token of the two calls in flight. The usual few are in `working_bytes`."""
        tokens = max(token_budget + slots, slots * hardware.defaults(self._backend.gpu).decode_steps)
        return 2 * 8 * tokens * (self._most_logprobs - MAX_LOGPROBS)

    def _step_limits(self) -> tuple[int, int]:
        """The sequences and the tokens of a step. If only one of the two was set, the other gives way."""
        options = self._options
        defaults = hardware.defaults(self._backend.gpu)
        slots = options.max_num_seqs or defaults.max_num_seqs
        budget = options.max_num_batched_tokens
        extra = self._block_size - 1 if options.enable_chunked_prefill else 0  # one row may be a whole block
        if budget is None:
            whole_prompt = 0 if options.enable_chunked_prefill else self._context
            return slots, max(defaults.max_num_batched_tokens, slots + extra, whole_prompt)
        asked = options.max_num_seqs or 1
        least = max(asked + extra, 2)
        if budget < least:
            raise OptionError(
                f"max_num_batched_tokens={budget} leaves no room for a prompt's block beside the decoding rows; "
                f"raise it to {least}" + (" or lower max_num_seqs" if asked > 1 else "")
            )
        return min(slots, budget - extra), budget

    def _cache_size(self, slots: int, token_budget: int) -> int:
        """The bytes for pages and slots together."""
        options = self._options
        scratch = working_bytes(self._config, self._form, self._backend, slots, token_budget)
        scratch += self._drafting_scratch(slots, token_budget) + self._logprobs_scratch(slots, token_budget)
        one_sequence = self._cost(slots=1, tokens=options.max_model_len or 2)
        if size := options.kv_cache_memory_bytes:
            if size < one_sequence:
                raise NotEnoughMemoryError(
                    f"kv_cache_memory_bytes={size} can't hold one sequence, which needs {one_sequence} bytes; raise it"
                    + (" or lower max_model_len" if options.max_model_len else "")
                )
            self._check_fits(size, scratch, self._memory.free)
            return size

        self._check_fits(one_sequence, scratch, self._memory.allowed)
        size = self._memory.allowed - self._widest_weights - scratch
        # The pool's shape is part of each program, so free memory that wobbles would miss the compile cache.
        size = max(_round_down(size, bits=7 if self._backend.gpu else 3), one_sequence)
        if self._shares_the_host:
            tokens = max(self._context, slots * _TYPICAL_TOKENS)
            size = min(size, self._cost(slots, tokens, window_pages=self._window_pages_for(slots)))
        return size

    def _drafting_scratch(self, slots: int, token_budget: int) -> int:
        """The logits of every checked position, twice over, and a draft model's own."""
        checked = max((rows * (drafts + 1) for rows, drafts in self._most_drafts.items()), default=0)
        scratch = 2 * 4 * checked * self._config.vocab_size
        if self._drafting and isinstance(drafter := self._drafting.drafter, DraftModel):
            form = replace(self._form, int4=bool(self._drafting.config.quantization))
            scratch += working_bytes(drafter.config, form, drafter.backend, 0, token_budget)
        return scratch

    def _check_fits(self, cache: int, scratch: int, available: int) -> None:
        needed = self._widest_weights + cache + scratch
        if needed <= available:
            return
        fixes = []
        if not self._form.any_int4:
            fixes.append("quantization='int4'")
        if self._backend.cache_dtype(self._form.dtype) == jnp.float32:
            fixes.append("dtype='bfloat16'")
        for name in ("kv_cache_memory_bytes", "max_model_len", "max_num_seqs", "max_num_batched_tokens"):
            if (getattr(self._options, name) or 0) > 1:
                fixes.append(f"a lower {name}")
        if self._most_logprobs > MAX_LOGPROBS:
            fixes.append("a lower max_logprobs")
        if self._adapters:
            fixes.append("a lower max_loras or max_lora_rank")
        if needed <= self._memory.free:
            fixes.append("a higher gpu_memory_utilization")
        raise NotEnoughMemoryError(
            f"not enough memory: {human(self._widest_weights)} of weights, {human(cache)} of cache and "
            f"{human(scratch)} to work in, with {human(available)} available; "
            f"try {', '.join([*fixes, 'or a smaller model'])}"
        )

    def _slots_within(self, size: int, wanted: int) -> int:
        """The slots of recurrent state that a cache of this size gets. They compete with the pages."""
        options = self._options
        # Slots may always take a quarter of the cache, or half if their number was asked for.
        fixed_share = size // (2 if options.max_num_seqs else 4) // self._slot_bytes
        # Beyond that, each must come with the pages of a typical sequence.
        typical = self._cost(slots=1, tokens=min(self._context, _TYPICAL_TOKENS))
        affordable = max(size // typical, fixed_share)
        # One whole context must fit too. The model's own could leave room for one slot, so it yields to the share.
        beside_context = (size - self._cost(slots=0, tokens=self._context)) // self._slot_bytes
        if not options.max_model_len:
            beside_context = max(beside_context, fixed_share)
        return max(min(wanted, affordable, beside_context), 1)

    def _pages_within(self, size: int, slots: int) -> int:
        pages = self._with_prefixes(slots * self._pages_for(self._context))
        return min(pages, size // self._page_bytes) if self._page_bytes else pages

    def _window_pages_within(self, size: int, slots: int) -> int:
        """Short sequences need as many of these as of the other pages, and long ones need more of the others."""
        page_bytes = self._window_page_bytes
        as_many = size // (self._page_bytes + page_bytes)
        beside_context = (size - self._pages_for(self._context) * self._page_bytes) // page_bytes
        if not self._options.max_model_len:  # the model's own context yields half of the cache
            beside_context = max(beside_context, size // 2 // page_bytes, self._behind + 2)
        return min(as_many, beside_context, self._with_prefixes(self._window_pages_for(slots)))

    def _window_pages_for(self, slots: int) -> int:
        """Each has a window, the block in hand and those of calls in flight. A prompt also has its chunk."""
        return slots * (self._behind + 3) + self._pages_for(self._token_budget)

    def _with_prefixes(self, pages: int) -> int:
        """Pages beyond what the running sequences can hold keep prefixes."""
        return 4 * pages if self._backend.gpu or self._options.kv_cache_memory_bytes else pages

    def _cost(self, slots: int, tokens: int, window_pages: int | None = None) -> int:
        """`window_pages` is the most that those tokens take. Unset, it is what one sequence can do with."""
        pages = self._pages_for(tokens)
        window_bytes = min(pages, window_pages or self._behind + 2) * self._window_page_bytes
        return slots * self._slot_bytes + pages * self._page_bytes + window_bytes

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _cache(self, pages: int, slots: int, plain: bool = False, window_pages: int = 0) -> PagedCache:
        """The shapes of one with so many. A `plain` one has no records, and nothing of a drafter's."""
        drafter = self._drafting.drafter if self._drafting and not plain else None
        most_drafts = max(self._most_drafts.values()) if drafter else 0
        records = 0 if plain else self._backend.lazy_records(self._wanted_slots)
        sizes: dict[str, Any] = {"pages": pages, "slots": slots, "block_size": self._block_size, "max_len": 0}
        sizes["window_pages"] = window_pages if self._window else None
        return jax.eval_shape(lambda: new_cache(self._params, self._backend, drafter, most_drafts, records, **sizes))


def streamed_bytes(params: Params, backend: Backend) -> int:
    """Of the weights that one token reads."""
    head = backend.streamed(params.embedding if params.head is None else params.head)
    projection = params.layer_inputs and params.layer_inputs.projection
    idle = 1 - params.config.experts.share_read(1) if params.config.experts else 0
    return size_in_bytes((params.layers, params.norm, head, projection)) - round(idle * _expert_bytes(params))


def _expert_bytes(params: Params) -> int:
    return size_in_bytes([(layer.experts.gate_up, layer.experts.down) for layer in params.layers if layer.experts])


def working_bytes(config: ModelConfig, form: WeightFormat, backend: Backend, slots: int, tokens: int) -> int:
    """An upper estimate of the sampler's state and a step's scratch memory. Tests hold it against XLA's own count."""
    projections = [spec.shape for spec in specs(config) if spec.kind == "projection" and not spec.experts]
    layer_inputs = 5 * len(config.layers) * config.layer_input_width
    activations = tokens * (3 * max(out for out, _ in projections) + 8 * config.hidden_size + layer_inputs)
    sampling = max(slots * 8, slots * 2 + 3 * backend.head_rows.scored) * config.vocab_size
    return 4 * (activations + sampling + backend.scratch_floats(config, form, slots, tokens))


def _round_down(size: int, bits: int) -> int:
    """Keeps so many leading bits."""
    shift = max(size.bit_length() - bits, 0)
    return size >> shift << shift
