"""Settles the context length, the number of sequences and the size of the cache, from the options and the memory."""

import functools
import logging
import operator
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp

from ...model.backend import Backend
from ...model.base.errors import CheckpointError, NotEnoughMemoryError, OptionError
from ...model.config import ModelConfig
from ...model.weights.adapters import Ranks
from ...model.weights.building import abstract_params
from ...model.weights.formats import WeightFormat
from ...sched import Limits
from ...sched.pools import blocks_behind
from ..common.engine_options import USUAL_LORA_RANK, EngineOptions
from ..common.progress import human
from ..common.request_options import MAX_LOGPROBS
from . import hardware
from .costs import working_bytes
from .hardware import Memory
from .layout import Layout
from .mesh import Mesh
from .speculation.drafter import Drafter
from .speculation.speculator import most_drafts
from .state import DraftWeights, Models
from .tower_plan import TowerSize

log = logging.getLogger("headrace")

_TYPICAL_TOKENS = 512  # of one sequence: what the split between pages and recurrent state is made for
_UNCHUNKED_TOKENS = 8192  # the default budget, and so the default context, with chunked prefill off
_KEPT_BYTES = 750_000_000  # that old prefixes and snapshots may add to what a CPU's running sequences have needed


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
        mesh: Mesh | None = None,
        drafter: Drafter | None = None,
        draft: DraftWeights = None,
        tower: TowerSize | None = None,
    ) -> None:
        """`draft` has the shapes of the drafter's weights on one device."""
        mesh = mesh or Mesh()
        self._config = config
        self._form = form
        self._backend = backend
        self._options = options
        self._memory = memory
        self._drafter = drafter
        self._block_size = backend.block_size
        self._context = context_limit(config, options)
        window = config.sliding_window
        # Sliding layers get pages of their own, unless a window is about the whole context.
        self._behind = blocks_behind(window, self._block_size) if window else 0
        frees = window and options.enable_chunked_prefill and self._behind + 2 < self._pages_for(self._context)
        slots, token_budget = self._step_limits()
        limits = Limits(
            slots=slots,
            pages=0,
            block_size=self._block_size,
            token_budget=token_budget,
            chunked_prefill=options.enable_chunked_prefill,
            decode_steps=min(hardware.defaults(backend.gpu).decode_steps, self._block_size),
            recurrent="deltanet" in config.mixers,
            window=window if frees else None,
            adapters=options.max_loras if options.enable_lora else 0,
        )
        asked = config.vocab_size if options.max_logprobs == -1 else min(options.max_logprobs, config.vocab_size)
        models = Models(abstract_params(config, form, mesh.tp_size, backend.lay_out), backend, draft, drafter)
        ranks = Ranks(options.max_lora_rank or USUAL_LORA_RANK, options.max_expert_lora_rank or 0)
        # What the options ask for, with no pages yet. It gives the bytes of a page and of a slot.
        self._wanted = Layout(models, limits, 0, mesh, max(asked, MAX_LOGPROBS), ranks, self._most_drafts(limits))
        self._tower_bytes = 0
        if tower:
            self._wanted = replace(self._wanted, shifts_positions=bool(tower.config.position_axes))
            self._tower_bytes = tower.bytes(backend, form.dtype, options.dtype == "float32", self._context)
            self._tower_bytes += 2 * 4 * token_budget * config.hidden_size  # its rows, for the calls in flight
        if form.narrow:  # a swap may widen the weights
            widened = abstract_params(config, replace(form, narrow=False), mesh.tp_size, backend.lay_out)
            models = models.replace(params=widened)
        self._widest_weights = replace(self._wanted, models=models).weight_bytes

    def plan(self) -> Layout:
        """Warns where it gives less than the model or the options ask for."""
        layout = self._layout
        options = self._options
        own_context = self._config.default_context
        if layout.max_len < own_context and not options.max_model_len:
            cut = layout.max_len < self._context
            why = "the longest that fits in memory" if cut else "the most that one unchunked step holds"
            log.warning("max_model_len is %d, %s; the model's own is %d", layout.max_len, why, own_context)
        slots = layout.limits.slots
        if options.max_num_seqs and slots < options.max_num_seqs:
            log.warning("max_num_seqs is %d, not %d: the cache holds no more", slots, options.max_num_seqs)
        return layout

    def fits(self) -> bool:
        return all(self._holds())

    def holds_context(self) -> bool:
        """Whether memory leaves the context whole."""
        return self._holds()[0] == self._context

    def holds_as_much_as(self, other: Callable[[], "Planner"]) -> bool:
        """In context and in sequences. The other planner is made only if memory is short."""
        own = self._holds()
        if own == (self._context, self._wanted.limits.slots):
            return True
        return all(own) and all(map(operator.ge, own, other()._holds()))

    def _holds(self) -> tuple[int, int]:
        try:
            return self._layout.max_len, self._layout.limits.slots
        except NotEnoughMemoryError:
            return 0, 0

    @functools.cached_property
    def _layout(self) -> Layout:
        wanted = self._wanted.limits
        all_slots = wanted.slots
        if wanted.recurrent:
            all_slots += max(wanted.slots // 8, 2)  # for snapshots
        size = self._cache_size(all_slots, wanted.token_budget)

        spare_slots = 0
        if self._wanted.slot_bytes:
            all_slots = self._slots_within(size, all_slots)
        if wanted.recurrent:
            spare_slots = max(all_slots - wanted.slots, all_slots // 16)  # a small cache still keeps some for snapshots
        slots = all_slots - spare_slots
        size -= all_slots * self._wanted.slot_bytes
        window_pages = self._window_pages_within(size, slots) if wanted.window else 0
        pages = self._pages_within(size - window_pages * self._wanted.window_page_bytes, slots)
        if wanted.window and window_pages < self._behind + 2:  # no window fits, so the context must end within them
            pages = min(pages, window_pages)
        slots = min(slots, pages, window_pages or pages)
        max_len = min(self._context, pages * self._block_size)
        largest_step = (slots * self._pages_for(max_len) + 1) * self._block_size
        limits = replace(wanted, slots=slots, spare_slots=spare_slots, pages=pages, window_pages=window_pages)
        limits = replace(limits, token_budget=min(wanted.token_budget, largest_step))
        if self._shares_the_host:
            limits = self._with_reuse_bounded(limits)
        return replace(self._wanted, limits=limits, max_len=max_len, most_drafts=self._most_drafts(limits))

    def _most_drafts(self, limits: Limits) -> dict[int, int]:
        config = self._options.speculative_config
        return most_drafts(config, limits.slots, limits.token_budget) if config and self._drafter else {}

    @property
    def _shares_the_host(self) -> bool:
        """Whether the cache lies in memory that has other users, and no option says how much of it to take."""
        options = self._options
        return not (self._backend.gpu or options.gpu_memory_utilization or options.kv_cache_memory_bytes)

    def _with_reuse_bounded(self, limits: Limits) -> Limits:
        """Snapshots get half, and at least the two that a conversation needs."""
        snapshots = max(_KEPT_BYTES // 2 // self._wanted.slot_bytes, 2) if self._wanted.slot_bytes else 0
        left = max(_KEPT_BYTES - snapshots * self._wanted.slot_bytes, 0)
        page_bytes = self._wanted.page_bytes + self._wanted.window_page_bytes
        return replace(limits, kept_pages=left // page_bytes if page_bytes else None, kept_snapshots=snapshots or None)

    def _logprobs_scratch(self, slots: int, token_budget: int) -> int:
        """Ids and values, for each token of the two calls in flight. The usual few are in `working_bytes`."""
        tokens = max(token_budget + slots, slots * hardware.defaults(self._backend.gpu).decode_steps)
        return 2 * 8 * tokens * (self._wanted.most_logprobs - MAX_LOGPROBS)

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
        scratch += (
            self._drafting_scratch(token_budget) + self._logprobs_scratch(slots, token_budget) + self._tower_bytes
        )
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

    def _drafting_scratch(self, token_budget: int) -> int:
        """The logits of every checked position, twice over, and the drafter's own."""
        if self._drafter is None:
            return 0
        checked = max(rows * (drafts + 1) for rows, drafts in self._wanted.most_drafts.items())
        return 2 * 4 * checked * self._config.vocab_size + self._drafter.scratch_bytes(self._form, token_budget)

    def _check_fits(self, cache: int, scratch: int, available: int) -> None:
        needed = self._widest_weights + cache + scratch
        if needed <= available:
            return
        fixes = []
        if not self._form.any_packed:
            fixes.append("quantization='int4'")
        if self._backend.cache_dtype(self._form.dtype) == jnp.float32:
            fixes.append("dtype='bfloat16'")
        for name in ("kv_cache_memory_bytes", "max_model_len", "max_num_seqs", "max_num_batched_tokens"):
            if (getattr(self._options, name) or 0) > 1:
                fixes.append(f"a lower {name}")
        if self._wanted.most_logprobs > MAX_LOGPROBS:
            fixes.append("a lower max_logprobs")
        if self._wanted.limits.adapters:
            fixes.append("a lower max_loras or max_lora_rank")
        if self._wanted.limits.adapters and self._wanted.adapter_ranks.experts:
            fixes.append("a lower max_expert_lora_rank")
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
        fixed_share = size // (2 if options.max_num_seqs else 4) // self._wanted.slot_bytes
        # Beyond that, each must come with the pages of a typical sequence.
        typical = self._cost(slots=1, tokens=min(self._context, _TYPICAL_TOKENS))
        affordable = max(size // typical, fixed_share)
        # One whole context must fit too. The model's own could leave room for one slot, so it yields to the share.
        beside_context = (size - self._cost(slots=0, tokens=self._context)) // self._wanted.slot_bytes
        if not options.max_model_len:
            beside_context = max(beside_context, fixed_share)
        return max(min(wanted, affordable, beside_context), 1)

    def _pages_within(self, size: int, slots: int) -> int:
        pages = self._with_prefixes(slots * self._pages_for(self._context))
        return min(pages, size // self._wanted.page_bytes) if self._wanted.page_bytes else pages

    def _window_pages_within(self, size: int, slots: int) -> int:
        """Short sequences need as many of these as of the other pages, and long ones need more of the others."""
        page_bytes = self._wanted.window_page_bytes
        as_many = size // (self._wanted.page_bytes + page_bytes)
        beside_context = (size - self._pages_for(self._context) * self._wanted.page_bytes) // page_bytes
        if not self._options.max_model_len:  # the model's own context yields half of the cache
            beside_context = max(beside_context, size // 2 // page_bytes, self._behind + 2)
        return min(as_many, beside_context, self._with_prefixes(self._window_pages_for(slots)))

    def _window_pages_for(self, slots: int) -> int:
        """Each has a window, the block in hand and those of calls in flight. A prompt also has its chunk."""
        return slots * (self._behind + 3) + self._pages_for(self._wanted.limits.token_budget)

    def _with_prefixes(self, pages: int) -> int:
        """Pages beyond what the running sequences can hold keep prefixes."""
        return 4 * pages if self._backend.gpu or self._options.kv_cache_memory_bytes else pages

    def _cost(self, slots: int, tokens: int, window_pages: int | None = None) -> int:
        """`window_pages` is the most that those tokens take. Unset, it is what one sequence can do with."""
        pages = self._pages_for(tokens)
        window_bytes = min(pages, window_pages or self._behind + 2) * self._wanted.window_page_bytes
        return slots * self._wanted.slot_bytes + pages * self._wanted.page_bytes + window_bytes

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def _round_down(size: int, bits: int) -> int:
    """Keeps so many leading bits."""
    shift = max(size.bit_length() - bits, 0)
    return size >> shift << shift
