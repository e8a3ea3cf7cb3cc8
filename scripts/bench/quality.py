"""How far an engine's distributions are from the original model's, on a text: their mean KL divergence."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...engine import LLM, OptionError
from ...engine.core.engine import Engine
from ...engine.core.opened import OpenedModel
from ...engine.llm import engine_of
from ...engine.quantize import calibration
from ...model import decoder
from ...model.backend import Backend
from ...model.base import child
from ...model.cache import NO_SLOT, Batch, Blocks, make_cache
from ...model.weights.params import Params
from . import texts

_LENGTH = 256  # tokens in a sequence, as in `headrace quantize`
_DEADLINE = 3600  # seconds for the original to load and read the text


def sequences(opened: OpenedModel, path: str | None, tokens: int) -> np.ndarray:
    """int32 [sequences, length], from the start of a file, or else from the benchmarks' own texts."""
    length = min(_LENGTH, opened.checkpoint.config.longest_sequence)
    with tempfile.TemporaryDirectory() as folder:
        own = Path(folder, "text.txt")
        own.write_text("\n\n".join([*texts.EDIT[:3], *texts.CHAT[:32]]), encoding="utf-8")
        return calibration.read_sequences(opened, path or str(own), max(tokens // length, 1), length, 1)


def write_reference(model: str, options: dict[str, Any], ids: np.ndarray, path: Path) -> None:
    """The original's logprobs, as a .npy file. A process of its own gives all its memory back."""
    ending = child.run(child.Task("original", functools.partial(_write, model, options, ids, path), _DEADLINE))
    if ending.problem:
        raise OptionError(f"running the original, {model}, {ending.problem}; set --original, or --text_tokens=0")


def _write(model: str, options: dict[str, Any], ids: np.ndarray, path: Path) -> None:
    exact: dict[str, Any] = {"dtype": "float32", "max_num_seqs": 1, "max_model_len": ids.shape[1]}
    engine = engine_of(LLM(model, **options, **exact))
    if engine.weights.form.any_packed:
        raise OptionError("its weights are rounded")
    shape = len(ids), ids.shape[1] - 1, engine.config.vocab_size
    stored = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    for index, tokens in enumerate(ids):
        stored[index] = logprobs(engine, tokens)
    stored.flush()


def logprobs(engine: Engine, tokens: np.ndarray) -> np.ndarray:
    """float32 [tokens - 1, vocab], by the engine's own weights and kernels."""
    return np.asarray(_logprobs(engine.weights.models.params, tokens, engine.backend))


@functools.partial(jax.jit, static_argnums=2)
def _logprobs(params: Params, tokens: jax.Array, backend: Backend) -> jax.Array:
    block = backend.block_size
    rows = jnp.arange(len(tokens))
    starts = rows[::block]
    lengths = jnp.minimum(len(tokens) - starts, block)
    blocks = Blocks(jnp.int32(len(starts)), starts, lengths, jnp.where(starts == 0, NO_SLOT, 0), starts * 0 + NO_SLOT)
    batch = Batch(tokens, rows, rows * 0, rows // block, jnp.int32(0), blocks)
    dtype = backend.cache_dtype(params.dtype)
    cache = make_cache(
        params.config, dtype, pages=len(starts), slots=1, block_size=block, max_len=len(tokens), on_cpu=not backend.gpu
    )
    _, hidden, _ = decoder.step(params, cache, batch, backend)
    return jax.nn.log_softmax(decoder.logits(params, hidden, backend))[:-1]
