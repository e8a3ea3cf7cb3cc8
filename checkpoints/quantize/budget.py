"""Spends a stated size on more bits for the matrices whose rounding costs most.

Rounding one matrix moves its layer's output by some d. To second order that adds (g . d)^2 / 2 to the KL, where g is
the gradient there of the log-likelihood of tokens that the model itself draws. Each further bit leaves a quarter of it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ...model.backends.xla import for_default_device
from ...model.base.errors import OptionError
from ...model.config import ModelConfig
from ...model.kernels.xla.linear import contract
from ...model.kernels.xla.norm import rms_norm
from ...model.weights import building, coded
from ...model.weights.coded import Coded
from ...model.weights.formats import Packing, WeightFormat, narrowed
from ...model.weights.int4 import GROUP_SIZES
from ...model.weights.specs import EMBEDDING, HEAD, LAYER_EMBEDDING, Spec, specs
from . import rounding
from .layers import ORIGINAL, BlockStates, LayerFunction, Original, layer_moments, run_layer, total_moments

_WIDTHS = 4, 5, 6, 8
_TOKENS = 1024  # on which the matrices are weighed


class Budget:
    def __init__(
        self, original: Original, form: WeightFormat, packings: Mapping[str, Packing], most_bytes: int
    ) -> None:
        """Refuses a size that 4 bits don't fit in."""
        self._original = original
        self._packings = packings
        described = specs(original.config, form.own_head)
        self._matrices = [spec for spec in described if spec.kind == "projection" and self._rounded_in(spec)]
        self._tables = {
            spec.name: (spec, group)
            for spec in described
            if spec.name in (EMBEDDING, LAYER_EMBEDDING, HEAD) and spec.name not in packings
            if not form.keeps_dense(spec.name)
            if (group := next((size for size in GROUP_SIZES if spec.shape[1] % size == 0), None))
        }
        least = sum(self._bytes(spec, 4) for spec in described)
        least += sum(math.prod(spec.shape) * (group + 2) // group for spec, group in self._tables.values())
        dense = (name for name in original.tensors.names if name not in packings and name not in self._tables)
        least += sum(narrowed(original.read(name)).nbytes for name in dense)
        if least > most_bytes:
            raise OptionError(f"max_gb must be at least {math.ceil(least / 1e6) / 1e3:g}, which 4 bits take; raise it")
        self._spare_bytes = most_bytes - least

    def _rounded_in(self, spec: Spec) -> list[tuple[str, tuple[int, ...]]]:
        return [tensor for tensor in spec.tensors if tensor[0] in self._packings]

    def _bytes(self, spec: Spec, bits: int) -> int:
        """Of its rounded tensors. A scale takes two bytes, and only int4 stores zero points."""
        total = 0
        for name, (outputs, inputs) in self._rounded_in(spec):
            packing = self._packings[name]
            total += outputs * inputs * bits // 8 + outputs * inputs // packing.group * (3 if bits == 4 else 2)
            total += 2 * inputs if packing.turn else 0
        return total

    def tables(self) -> Iterator[tuple[str, Coded]]:
        """The embeddings, and a head that isn't in 4 bits."""
        for name, (_, group) in self._tables.items():
            table = building.rounded(jnp.asarray(self._original.read(name)), coded.symmetric(8, group), jnp.float32)
            yield name, jax.device_get(table)

    def bits(self, calibration: np.ndarray, seed: int, on_layer: Callable[[], None]) -> dict[str, int]:
        """By tensor. Each step goes where it saves most KL for its bytes."""
        losses = self._losses(calibration[: max(_TOKENS // calibration.shape[1], 1)], seed, on_layer)
        steps = []
        for spec in self._matrices:
            for before, after in itertools.pairwise(_WIDTHS):
                size = self._bytes(spec, after) - self._bytes(spec, before)
                gain = losses[spec.name] * (4.0**-before - 4.0**-after)
                steps.append((-gain / size, after, before, size, spec))
        chosen: dict[Spec, int] = {}
        left = self._spare_bytes
        for _, after, before, size, spec in sorted(steps, key=lambda step: step[:2]):
            if chosen.get(spec, 4) == before and size <= left:
                chosen[spec] = after
                left -= size
        return {name: bits for spec, bits in chosen.items() for name, _ in self._rounded_in(spec)}

    def _losses(self, ids: np.ndarray, seed: int, on_layer: Callable[[], None]) -> dict[str, float]:
        """Of each matrix in 4 bits, but for a factor. The text goes up through the layers, and its gradient down."""
        original = self._original
        config = original.config
        text = original.embed(ids, {})
        inputs = []
        for index, layer in enumerate(config.layers):
            block, _, weights = original.layer(index)
            inputs.append(jax.tree.map(np.copy, text.states(index, layer, ORIGINAL)))
            text.advance(ORIGINAL, index, block, weights)
        norm, head = (jnp.asarray(original.read(name), jnp.float32) for name in ("norm.weight", HEAD))
        keys = jax.random.split(jax.random.key(seed), len(ids))
        finals = zip(text.streams[ORIGINAL], keys, strict=True)
        gradient = jnp.stack([_final_gradient(x, norm, head, key, config) for x, key in finals])

        losses = {}
        for index, states in reversed(list(enumerate(inputs))):
            block, names, weights = original.layer(index)
            aliases = {name: alias for alias, name in names.items()}
            moments = total_moments(functools.partial(layer_moments, block, weights), states)
            exact, earlier = _backward(block, weights, states, gradient)
            for spec in (spec for spec in self._matrices if spec.name in aliases):
                changed = {}
                for name, _ in self._rounded_in(spec):
                    alias = aliases[name]
                    draft = rounding.drafted(
                        weights[alias], self._packings[name], 4, moments.get(alias), feedback=False
                    )
                    changed[alias] = draft.dense()
                moved = run_layer(block, weights | changed, states)[1] - exact
                losses[spec.name] = float(jnp.square((moved * gradient).sum(-1)).sum())
            gradient = earlier
            on_layer()
        return losses


@functools.partial(jax.jit, static_argnames="config")
def _final_gradient(x: jax.Array, norm: jax.Array, head: jax.Array, key: jax.Array, config: ModelConfig) -> jax.Array:
    def likelihood(x: jax.Array) -> jax.Array:
        logits = contract("ri,oi->ro", rms_norm(x, norm, config), head)
        logits = for_default_device().scale_logits(logits, config.logit_scale, config.logit_cap)
        drawn = jax.random.categorical(key, jax.lax.stop_gradient(logits))
        return jnp.take_along_axis(jax.nn.log_softmax(logits), drawn[:, None], axis=1).sum()

    return jax.grad(likelihood)(x)


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    block: LayerFunction, weights: dict[str, jax.Array], states: BlockStates, gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The layer's output, and the gradient at its input."""
    output, pull = jax.vjp(lambda x: block.run(weights, states._replace(rounded=x))[1], jnp.asarray(states.rounded))
    return output, pull(gradient)[0]
