"""An engine whose drafts the test dictates, beside a plain one."""

import dataclasses
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tiny
from headrace.engine.device import setup
from headrace.engine.device.speculation.drafter import Drafter, only

SCRIPTS, LENGTH, MOST = 16, 256, 4


@dataclasses.dataclass(frozen=True)
class Scripted(Drafter):
    """Its weights are, for each text: the text, what to draft at each position, and how much after each."""

    def draft(self, models, state, rows, most):
        texts, guesses, lengths = models.draft
        seen = state.tokens_at(rows.slots[:, None], jnp.arange(LENGTH))
        agrees = (seen[:, None] == texts) | (jnp.arange(LENGTH) > rows.positions[:, None, None])
        script = agrees.all(-1).argmax(1)
        counts = jnp.where(rows.slots < 0, 0, jnp.minimum(lengths[script, rows.positions], rows.counts))
        positions = rows.positions[:, None] + 1 + jnp.arange(most)
        slots = only(jnp.arange(most) < counts[:, None], rows.slots[:, None])
        return state.with_tokens(slots, positions, guesses[script[:, None], positions]), counts


def bits(result):
    """All that a user sees. Python's floats hold a float32 exactly."""
    return result.prompt_logprobs, [dataclasses.replace(output, hidden_states=None) for output in result.outputs]


class Pair:
    def __init__(self, folder, most=MOST, **options):
        self.plain = tiny.engine(folder, enable_prefix_caching=False)
        config = {"method": "ngram", "num_speculative_tokens_per_batch_size": [[1, 64, most]]}
        script = types.SimpleNamespace(shapes=lambda: jax.ShapeDtypeStruct((3, SCRIPTS, LENGTH), jnp.int32))
        with (
            mock.patch.object(setup, "choose_drafter", lambda *_: (Scripted(), script)),
            mock.patch.object(setup.Setup, "load_draft", lambda _: jnp.zeros((3, SCRIPTS, LENGTH), jnp.int32)),
        ):
            self.llm = tiny.engine(folder, speculative_config=config, **options)

    def script(self, results, wrong=(), lengths=MOST, after=()):
        """Drafts are right, but at the positions in `wrong`, or where that mask is set. `after` follows the text."""
        texts = np.zeros((SCRIPTS, LENGTH), np.int32)
        whole = [result.prompt_token_ids + output.token_ids for result in results for output in result.outputs]
        for row, text in zip(texts, whole, strict=False):
            row[: len(text) + len(after)] = [*text, *after]
        wrong = np.isin(np.arange(LENGTH), wrong) if isinstance(wrong, tuple) else wrong
        guesses = np.where(wrong, (texts + 1) % 256, texts)
        weights = self.llm._engine.weights
        weights._draft = jnp.stack(np.broadcast_arrays(texts, guesses, lengths), dtype=jnp.int32)
        weights._folded = None

    def check(self, prompts, params, **script):
        """Returns the results, and the tokens that were drafted and accepted."""
        expected = self.plain.generate(prompts, params)
        self.script(expected, **script)
        before = self.llm.stats()
        results = self.llm.generate(prompts, params)
        assert list(map(bits, results)) == list(map(bits, expected))
        after = self.llm.stats()
        return results, after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens
