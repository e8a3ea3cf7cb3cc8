"""Sampling on the device. Every option is data held by slot, so no mix of requests needs a new program.

The order is vLLM's: bias, penalties, temperature, min-p, top-k, top-p. A stage that no row uses is skipped.
"""

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from ...model.backend import Backend, Drawing
from ...model.cache import NO_SLOT, read, write
from ...model.kernels.xla.sampling import top_tokens
from ..common.request_options import LOGPROBS_MODES, MAX_LOGPROBS, MAX_STOPS, LogprobsMode

NO_TOKEN = -1  # the row was padding, or had already stopped
NOT_FINITE = -2  # the model's logits held a NaN or an infinity

# What a step does to the logits before it chooses, as bits: all that any of its rows needs.
_PENALISED = 1
_MASKED = 2
_EVERYTHING = _PENALISED | _MASKED

Setting = TypeVar("Setting", bound=jax.Array)


def logprobs_code(mode: LogprobsMode | None) -> int:
    """For `SamplerSettings.logprobs`. It is 0 for a request that wants none."""
    return 0 if mode is None else 1 + LOGPROBS_MODES.index(mode)


class SamplerSettings(NamedTuple, Generic[Setting]):
    """A request's options: Python values on the host, and arrays with a leading axis of rows on the device.

    `pack` goes by the order of the fields: floats up to `top_k`, then integers up to `key`.
    """

    temperature: Setting  # 0 is greedy
    top_p: Setting
    min_p: Setting
    repetition_penalty: Setting
    presence_penalty: Setting
    frequency_penalty: Setting
    top_k: Setting  # 0 is off
    first_stop: Setting  # the first position that may hold a stop token
    biased: Setting  # its row of `SamplerState.bias` is in use
    logprobs: Setting  # a `logprobs_code`
    key: Setting  # two 32-bit words
    stop_ids: Setting

    def pack(self) -> np.ndarray:
        """As one row of words, because each array that goes to the device costs the host time."""
        floats = np.array(self[:_FLOATS], np.float32).view(np.int32)
        padding = [NO_TOKEN] * (2 * MAX_STOPS - len(self.stop_ids))
        integers = np.array([*self[_FLOATS:_SCALARS], *self.key, *self.stop_ids, *padding], np.int32)
        return np.concatenate([floats, integers])

    @staticmethod
    def unpack(words: jax.Array) -> "SamplerSettings[jax.Array]":
        floats = lax.bitcast_convert_type(words[:, :_FLOATS], jnp.float32)
        key = lax.bitcast_convert_type(words[:, _SCALARS : _SCALARS + 2], jnp.uint32)
        integers = words[:, _FLOATS:_SCALARS]
        stop_ids = words[:, _SCALARS + 2 :]
        return SamplerSettings._make([*floats.T, *integers.T, key, stop_ids])

    def penalised(self) -> jax.Array:
        return (self.repetition_penalty != 1) | (self.presence_penalty != 0) | (self.frequency_penalty != 0)

    def reports(self, mode: LogprobsMode) -> jax.Array:
        return self.logprobs == logprobs_code(mode)


_FLOATS = SamplerSettings._fields.index("top_k")
_SCALARS = SamplerSettings._fields.index("key")
SETTINGS_WORDS = _SCALARS + 2 + 2 * MAX_STOPS  # a request's stop ids, and as many of the model's


class SamplerState(struct.PyTreeNode):
    settings: jax.Array  # int32 [slots, SETTINGS_WORDS]
    last_token: jax.Array  # int32 [slots]: the next step's input, which the host may not have seen yet
    position: jax.Array  # int32 [slots]: that token's. With drafts in flight, the host has only a bound for it
    stopped: jax.Array  # bool [slots]
    seen: jax.Array  # int32 [slots, vocab]: twice a token's count in the output, plus 1 if it is in the prompt
    bias: jax.Array  # float32 [slots, vocab]
    allowed: jax.Array  # bool [vocab]: the ids that have text
    most_logprobs: int = struct.field(pytree_node=False)  # the top tokens that are found for a row that wants any

    def live(self, slots: jax.Array) -> jax.Array:
        """`slots`, with NO_SLOT for each row that has stopped."""
        return jnp.where(self.stopped[slots], NO_SLOT, slots)


class SampledTokens(struct.PyTreeNode):
    """What was sampled, by row. Only `token` is filled in unless some row asked for logprobs."""

    token: jax.Array
    logprob: jax.Array
    rank: jax.Array
    top_ids: jax.Array  # [rows, the most logprobs]
    top_logprobs: jax.Array

    @staticmethod
    def empty(*shape: int, top: int) -> "SampledTokens":
        return SampledTokens(
            token=jnp.full(shape, NO_TOKEN, jnp.int32),
            logprob=jnp.zeros(shape, jnp.float32),
            rank=jnp.full(shape, NO_TOKEN, jnp.int32),
            top_ids=jnp.full((*shape, top), NO_TOKEN, jnp.int32),
            top_logprobs=jnp.zeros((*shape, top), jnp.float32),
        )


@functools.partial(jax.jit, static_argnums=(0, 2))  # one program compiles sooner than one for each array
def make_state(slots: int, allowed: np.ndarray, most_logprobs: int = MAX_LOGPROBS) -> SamplerState:
    return SamplerState(
        settings=jnp.zeros((slots, SETTINGS_WORDS), jnp.int32),
        last_token=jnp.zeros(slots, jnp.int32),
        position=jnp.zeros(slots, jnp.int32),
        stopped=jnp.zeros(slots, bool),
        seen=jnp.zeros((slots, len(allowed)), jnp.int32),
        bias=jnp.zeros((slots, len(allowed)), jnp.float32),
        allowed=jnp.asarray(allowed),
        most_logprobs=most_logprobs,
    )


def token_counts(prompt: Sequence[int], output: Sequence[int], vocab: int) -> np.ndarray:
    """A row of `SamplerState.seen`."""
    seen = 2 * np.bincount(np.array(output, int), minlength=vocab).astype(np.int32)
    seen[prompt] |= 1
    return seen


def admit(state: SamplerState, slot: jax.Array, settings: jax.Array, seen: jax.Array, bias: jax.Array) -> SamplerState:
    """Gives a slot to a sequence. seen, bias: [vocab]."""
    return state.replace(
        settings=state.settings.at[slot].set(settings),
        stopped=state.stopped.at[slot].set(False),
        seen=state.seen.at[slot].set(seen),
        bias=state.bias.at[slot].set(bias),
    )


@functools.partial(jax.jit, static_argnames="backend")  # traced once for each number of rows
@jax.named_scope("sample")
def sample(
    state: SamplerState, logits: jax.Array, slots: jax.Array, positions: jax.Array, banned: jax.Array, backend: Backend
) -> tuple[SamplerState, SampledTokens]:
    """logits: float32 [rows, vocab]. slots, positions: [rows], the positions being those of the new tokens.

    banned: uint8 [rows, vocab / 8], a bit for each token that a row may not take, lowest bit first.
    """
    slots = state.live(slots)
    live = slots != NO_SLOT
    settings = SamplerSettings.unpack(read(state.settings, slots, jnp.int32))
    sampled, finite = _pick(state, settings, logits, slots, positions, banned, backend, reports=True)
    token = sampled.token
    is_stop = (token[:, None] == settings.stop_ids).any(-1)
    state = state.replace(
        last_token=write(state.last_token, slots, token),
        position=write(state.position, slots, positions),
        stopped=write(state.stopped, slots, ~finite | is_stop),
        seen=state.seen.at[slots, token].add(2, mode="drop", wrap_negative_indices=False),
    )
    token = jnp.where(finite, token, NOT_FINITE)
    return state, sampled.replace(token=jnp.where(live, token, NO_TOKEN))


@jax.named_scope("guess")
def guess(
    state: SamplerState, logits: jax.Array, slots: jax.Array, positions: jax.Array, backend: Backend
) -> jax.Array:
    """The tokens that `sample` would pick from a drafter's logits, with the same noise. It changes nothing."""
    settings = SamplerSettings.unpack(read(state.settings, slots, jnp.int32))._replace(logprobs=jnp.int32(0))
    banned = jnp.zeros((len(slots), -(-logits.shape[1] // 8)), jnp.uint8)
    return _pick(state, settings, logits, slots, positions, banned, backend, reports=False)[0].token


def _pick(
    state: SamplerState,
    settings: SamplerSettings[jax.Array],
    logits: jax.Array,
    slots: jax.Array,
    positions: jax.Array,
    banned: jax.Array,
    backend: Backend,
    reports: bool,
) -> tuple[SampledTokens, jax.Array]:
    """Also returns whether each row's logits are finite. Without `reports`, the code for logprobs is left out."""
    live = slots != NO_SLOT
    top = state.most_logprobs if reports else 0
    early = positions < settings.first_stop
    needs = jnp.where(settings.penalised(), _PENALISED, 0) | jnp.where(banned.any(-1), _MASKED, 0)
    needs = jnp.where(early | (settings.biased > 0), _EVERYTHING, needs)

    def allowed() -> jax.Array:
        return jnp.where(state.allowed, logits, -jnp.inf)

    def with_penalties() -> jax.Array:
        return _penalise(allowed(), read(state.seen, slots, jnp.int32), settings)

    def with_masks() -> jax.Array:
        return jnp.where(jnp.unpackbits(banned, -1, logits.shape[-1], "little"), -jnp.inf, allowed())

    def with_everything() -> jax.Array:
        scores = with_masks() + jnp.where(settings.biased[:, None] > 0, read(state.bias, slots, jnp.float32), 0)
        too_early = jnp.where(early[:, None], settings.stop_ids, NO_TOKEN)
        scores = write(scores, (jnp.arange(len(slots))[:, None], too_early), jnp.float32(-jnp.inf))
        return _penalise(scores, read(state.seen, slots, jnp.int32), settings)

    def with_options() -> tuple[SampledTokens, jax.Array]:
        of_all = jnp.bitwise_or.reduce(jnp.where(live, needs, 0))
        scores = lax.switch(of_all, [allowed, with_penalties, with_masks, with_everything])
        return _choose(logits, scores, live, positions, settings, backend, top), backend.all_finite(logits)

    def greedy() -> tuple[SampledTokens, jax.Array]:
        token, finite = backend.greedy(logits, state.allowed)
        return SampledTokens.empty(len(slots), top=top).replace(token=token), finite

    has_options = (needs > 0) | (settings.temperature > 0) | (settings.logprobs > 0)
    return lax.cond((live & has_options).any(), with_options, greedy)


def _choose(
    logits: jax.Array,
    scores: jax.Array,
    live: jax.Array,
    positions: jax.Array,
    settings: SamplerSettings[jax.Array],
    backend: Backend,
    top: int,
) -> SampledTokens:
    """Takes the best of the scores or draws from them, and reports any logprobs with so many `top` tokens."""
    temperature = jnp.where(live, settings.temperature, 0)
    best = backend.argmax(scores)
    drawing = Drawing(temperature, settings.top_k, settings.top_p, settings.min_p, settings.key, positions)
    token, floor = backend.draw(scores, best, drawing)
    unreported = SampledTokens.empty(len(scores), top=top).replace(token=token)

    def reported() -> SampledTokens:
        random = temperature[:, None] > 0
        divisor = jnp.where(random, temperature[:, None], 1)
        gaps = scores - jnp.take_along_axis(scores, best[:, None], axis=-1)
        processed = jnp.where(random, jnp.where(gaps >= floor[:, None], gaps / divisor, -jnp.inf), scores)
        unprocessed = logits / jnp.where(settings.reports("temperature_logprobs")[:, None], divisor, 1)
        chosen = jnp.where(settings.reports("processed_logprobs")[:, None], processed, unprocessed)
        return logprobs(chosen, token, backend, top)

    return lax.cond((live & (settings.logprobs > 0)).any(), reported, lambda: unreported) if top else unreported


def _penalise(scores: jax.Array, seen: jax.Array, settings: SamplerSettings[jax.Array]) -> jax.Array:
    factor = jnp.where(seen > 0, settings.repetition_penalty[:, None], 1)
    scores = jnp.where(scores > 0, scores / factor, scores * factor)
    count = (seen >> 1).astype(jnp.float32)
    scores -= count * settings.frequency_penalty[:, None]
    return scores - jnp.minimum(count, 1) * settings.presence_penalty[:, None]


def logprobs(logits: jax.Array, token: jax.Array, backend: Backend, top: int) -> SampledTokens:
    """logits: [rows, vocab]. token: [rows]."""
    total = backend.logsumexp(logits)[:, None]
    chosen = jnp.take_along_axis(logits, token[:, None], axis=-1)
    values, ids = top_tokens(logits, top)
    rank = (logits > chosen).sum(-1, dtype=jnp.int32) + 1
    return SampledTokens(token, (chosen - total)[:, 0], rank, ids, values - total)
