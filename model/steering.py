"""What a caller may do to the residual stream: change it with a `Steering`, and read it."""

import contextlib
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .base.errors import RequestError, brief
from .config import ModelConfig

Function = Callable[[jax.Array, int, Any], jax.Array]


@jax.tree_util.register_pytree_node_class
class Steering:
    """After each layer, every token's residual stream x: float32 [hidden] becomes `function(x, layer, data)`.

    `layer` is a Python int, from 0. `data` is any tree of arrays, and is copied. Programs are compiled for each
    function and shape of data, so a new `Steering` with the same function and new values compiles nothing.
    It is a pytree of its data.
    """

    def __init__(self, function: Function, data: Any = None) -> None:
        if not callable(function):
            raise RequestError(f"Steering takes a function of (x, layer, data), not {brief(function)}")
        try:
            hash(function)
            data = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), data)
        except (TypeError, ValueError) as error:
            raise RequestError(f"Steering needs a hashable function, and a tree of arrays as data: {error}") from None
        self._hold(function, data)

    def _hold(self, function: Function, data: object) -> None:
        self._function = function
        self._data = data
        self._salt = os.urandom(16)  # what it has cached is of no use to other requests
        self._checked: ModelConfig | None = None

    @property
    def function(self) -> Function:
        return self._function

    @property
    def data(self) -> Any:
        return self._data

    def tree_flatten(self) -> tuple[tuple[object], Function]:
        return (self._data,), self._function

    @classmethod
    def tree_unflatten(cls, function: Function, children: tuple[object]) -> "Steering":
        steering = object.__new__(cls)  # JAX may put anything in the place of an array
        steering._hold(function, *children)
        return steering


def prefix_salt(steering: Steering | None) -> bytes:
    """Requests with equal salts share prefixes."""
    return steering._salt if steering else b""


def check_steering(steering: object, config: ModelConfig) -> None:
    """A function that fails inside a step would take the whole batch with it."""
    if not isinstance(steering, Steering):
        raise RequestError(f"steering must be a Steering, not {brief(steering)}")
    if steering._checked is config:
        return
    x = jax.ShapeDtypeStruct((2, config.hidden_size), jnp.float32)
    for layer in range(len(config.mixers)):
        try:
            rows = jax.vmap(lambda row, data, layer=layer: steering.function(row, layer, data), (0, None))
            result = jax.eval_shape(rows, x, steering.data)
        except Exception as error:
            raise RequestError(f"the steering function failed at layer {layer}: {error!r}") from error
        if getattr(result, "shape", None) != x.shape:
            raise RequestError(f"the steering function must return an array of shape [{config.hidden_size}]")
    steering._checked = config


def layer_indices(wanted: Sequence[int] | None, config: ModelConfig) -> dict[int, int]:
    """Of `hidden_states`: from the caller's number for each layer to its index."""
    count = len(config.layers)
    listed = wanted.tolist() if hasattr(wanted, "tolist") else wanted  # type: ignore[union-attr]
    if listed is None:
        return {}
    if isinstance(listed, list | tuple | range) and not any(isinstance(layer, bool) for layer in listed):
        with contextlib.suppress(TypeError):
            layers = list(map(operator.index, listed))
            if all(-count <= layer < count for layer in layers):
                return {layer: layer % count for layer in layers}
    raise RequestError(f"hidden_states is a list of layers from {-count} to {count - 1}, not {brief(wanted)}")
