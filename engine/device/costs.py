"""The bytes of weights that a step reads, its arithmetic, and the memory that it works in."""

import functools
import math

from ...model.backend import Backend
from ...model.config import ModelConfig
from ...model.weights.formats import WeightFormat
from ...model.weights.params import Params, size_in_bytes
from ...model.weights.specs import specs


def streamed_bytes(params: Params, backend: Backend, tokens: int = 1) -> int:
    """Of the layers and the head, for a step of so many tokens. It takes a mixture's routing to be even."""
    head = backend.streamed(params.embedding if params.head is None else params.head)
    projection = params.layer_inputs and params.layer_inputs.projection
    experts = [(layer.experts.gate_up, layer.experts.down) for layer in params.layers if layer.experts]
    idle = 1 - params.config.experts.share_read(tokens) if params.config.experts else 0
    return size_in_bytes((params.layers, params.norm, head, projection)) - round(idle * size_in_bytes(experts))


@functools.lru_cache(maxsize=8)
def multiplications(config: ModelConfig) -> int:
    """In one token's projections."""
    used = config.experts.share_read(1) if config.experts else 1
    projections = (spec for spec in specs(config) if spec.kind == "projection")
    return round(sum(math.prod(spec.shape) * (used if spec.experts else 1) for spec in projections))


def working_bytes(config: ModelConfig, form: WeightFormat, backend: Backend, slots: int, tokens: int) -> int:
    """An upper estimate of the sampler's state and a step's scratch memory. Tests hold it against XLA's own count."""
    projections = [spec.shape for spec in specs(config) if spec.kind == "projection" and not spec.experts]
    layer_inputs = 5 * len(config.layers) * config.layer_input_width
    activations = tokens * (3 * max(out for out, _ in projections) + 8 * config.hidden_size + layer_inputs)
    sampling = max(slots * 8, slots * 2 + 3 * backend.head_rows.scored) * config.vocab_size
    return 4 * (activations + sampling + backend.scratch_floats(config, form, slots, tokens))
