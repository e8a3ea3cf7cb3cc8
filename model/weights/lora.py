"""A LoRA adapter as a pytree: what it may change, how one begins, and how it is merged into the weights."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ..base.errors import CheckpointError, OptionError, brief
from ..config import ModelConfig
from .matrices import Stack, Weight, dequantize, is_weight
from .names import is_unused, module_name, own_name
from .params import Params
from .specs import HEAD, Spec, describe, specs

log = logging.getLogger("headrace")

_USUAL_MODULES = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
# The families in which PEFT takes module names for the router and the routed experts too, and those names.
_ROUTED_MODULES = {
    "mixtral": {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",), "gate": ("gate",)},
    "qwen3_moe": {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",), "gate": ("gate",)},
}


class LoraFactors(struct.PyTreeNode):
    """Adds `scale * b @ a` to a matrix. For a layer's routed experts, both arrays lead with [experts]."""

    a: jax.Array | np.ndarray  # [rank, in]
    b: jax.Array | np.ndarray  # [out, rank]
    scale: float = struct.field(pytree_node=False, default=1.0)

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


Lora: TypeAlias = dict[str, LoraFactors]  # by transformers' name for the module


class Part(NamedTuple):
    """The rows of a matrix that one pair of factors changes."""

    name: str
    shape: tuple[int, ...]  # [out, in], or [experts, out, in]


def adaptable(config: ModelConfig) -> list[Spec]:
    """The layers' matrices, and last the head."""
    layers = jax.tree.leaves(describe(config).layers)
    return [spec for spec in layers if spec.kind != "vector"] + [head_spec(config)]


def head_spec(config: ModelConfig) -> Spec:
    return next(spec for spec in specs(config, own_head=True) if spec.name == HEAD)


def parts_of(spec: Spec) -> list[Part]:
    """As in PEFT, the routed experts' gate and up projections are one."""
    return [_whole(spec)] if spec.experts else [Part(*tensor) for tensor in spec.tensors]


def _whole(spec: Spec) -> Part:
    assert spec.fused is not None
    name, shape = spec.fused
    return Part(f"{name}.weight" if spec.experts else name, shape)


def is_parameter(module: str) -> bool:
    """Whether transformers holds it as a bare parameter, which PEFT adapts through `target_parameters`."""
    is_router = own_name(f"{module}.weight").endswith(".mlp.gate.weight") and not module.endswith(".proj")
    return is_router or is_of_experts(module)


def is_of_experts(module: str) -> bool:
    return module.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def parameter_name(module: str) -> str:
    return module if is_of_experts(module) else f"{module}.weight"


def check_lora(lora: object) -> None:
    if not isinstance(lora, Mapping):
        raise CheckpointError(f"an adapter is a dict, as init_lora and load_lora give; not {brief(lora)}")
    for module, factors in lora.items():
        if not isinstance(module, str) or not isinstance(factors, LoraFactors):
            raise CheckpointError(f"an adapter has LoraFactors by name, and {brief(module)} has {brief(factors)}")
        a, b = np.shape(factors.a), np.shape(factors.b)
        axes = 3 if is_of_experts(module) else 2
        if len(a) != axes or len(b) != axes or a[:-1] != (*b[:-2], b[-1]):
            raise CheckpointError(f"the factors of {module} have the shapes {list(a)} and {list(b)}, which don't fit")


def by_part(lora: Mapping[str, LoraFactors], config: ModelConfig, label: str = "the adapter") -> dict[str, LoraFactors]:
    """The factors by the names of `parts_of`, checked against the model. Those outside the language model go."""
    check_lora(lora)
    matrices = adaptable(config)
    targets = {_whole(spec).name: parts_of(spec) for spec in matrices if spec.fused}
    targets |= {part.name: [part] for spec in matrices for part in parts_of(spec)}
    found: dict[str, LoraFactors] = {}
    for module, factors in lora.items():
        name = own_name(f"{module}.weight")
        if is_unused(name, config):
            continue
        if name not in targets:
            raise CheckpointError(
                f"{label} adapts {brief(module, 200)}, which is no projection of this model; check the base model"
            )
        parts = targets[name]
        *experts, _, inputs = parts[0].shape
        outputs = sum(part.shape[-2] for part in parts)
        shape = [*factors.b.shape[:-1], factors.a.shape[-1]]
        if shape != [*experts, outputs, inputs]:
            raise CheckpointError(
                f"{label} adapts {module} as a matrix of {shape}, and this model's is {[*experts, outputs, inputs]}; "
                "check that it was made for this model"
            )
        start = 0
        for part in parts:
            if part.name in found:
                raise CheckpointError(f"{label} adapts {part.name} twice; keep one")
            found[part.name] = factors.replace(b=factors.b[..., start : start + part.shape[-2], :])
            start += part.shape[-2]
    if not found:
        raise CheckpointError(f"{label} adapts nothing in the language model; check that it is whole")
    return found


def init_lora(
    params: Params,
    key: jax.Array,
    *,
    rank: int = 8,
    alpha: float | None = None,
    target_modules: str | Sequence[str] = "all-linear",
    target_parameters: Sequence[str] | None = None,
) -> Lora:
    """A float32 adapter that changes nothing yet, on the matrices that PEFT would choose for these targets.

    `alpha` is by default the rank.
    """
    if not isinstance(params, Params):
        raise OptionError(f"init_lora takes a Params first, not {brief(params)}")
    if not isinstance(key, jax.Array | np.ndarray):
        raise OptionError(f"init_lora takes a key second, such as jax.random.key(0); not {brief(key)}")
    if isinstance(rank, bool) or not isinstance(rank, int | np.integer) or rank < 1:
        raise OptionError(f"rank must be a whole number from 1, not {brief(rank)}")
    if alpha is not None and not (isinstance(alpha, int | float | np.integer | np.floating) and 0 < alpha < math.inf):
        raise OptionError(f"alpha must be a number above 0, not {brief(alpha)}")
    shapes = _modules(params.config)
    if not isinstance(target_modules, Iterable):
        raise OptionError(f"target_modules={brief(target_modules)} names nothing; {_names_in(shapes)}")
    scale = float(alpha or rank) / int(rank)
    parameters = [target_parameters] if isinstance(target_parameters, str) else target_parameters or ()
    multiples = dict.fromkeys(_parameters_named(shapes, parameters), 1)
    multiples |= _modules_named(shapes, target_modules, params.config)
    if not multiples:
        raise OptionError(f"target_modules={brief(target_modules)} names nothing; {_names_in(shapes)}")

    lora = {}
    for index, (module, (*experts, outputs, inputs)) in enumerate(shapes.items()):
        if module in multiples:
            own_rank = rank * multiples[module]
            bound = inputs**-0.5  # of PEFT's default, Kaiming's uniform
            a = jax.random.uniform(
                jax.random.fold_in(key, index), (*experts, own_rank, inputs), "float32", -bound, bound
            )
            lora[module] = LoraFactors(a, jnp.zeros((*experts, outputs, own_rank), "float32"), scale)
    return lora


def _modules(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each adaptable matrix, as transformers has them."""
    shapes = {}
    for spec in adaptable(config):
        for part in [_whole(spec)] if spec.fused and config.family == "phi3" else parts_of(spec):
            shapes[module_name(part.name, config)] = part.shape
    return shapes


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _parameters_named(modules: Iterable[str], targets: Sequence[str]) -> list[str]:
    parameters = list(filter(is_parameter, modules))
    named = []
    for target in targets:
        found = [module for module in parameters if _ends_with(parameter_name(module), target)]
        if not found:
            raise OptionError(f"target_parameters has {brief(target)}, which is no router or experts' matrix here")
        named += found
    return named


def _modules_named(modules: Iterable[str], targets: str | Sequence[str], config: ModelConfig) -> dict[str, int]:
    """With how many of the named modules each is made of, which multiplies its rank."""
    known_as = {module: _names_for(module, config) for module in modules}
    names = {name for own in known_as.values() for name in own}
    chosen = _matching(names, targets)
    multiples = {}
    for module, own in known_as.items():
        if chosen.intersection(own):
            if missing := set(own) - chosen:
                raise OptionError(f"{module} is one matrix, so target_modules must name {min(missing)} too")
            multiples[module] = len(own)
    return multiples


def _names_for(module: str, config: ModelConfig) -> list[str]:
    if not is_parameter(module):
        return [module]
    scope, _, last = module.rpartition(".")
    return [f"{scope}.{name}" for name in _ROUTED_MODULES.get(config.family, {}).get(last, ())]


def _matching(names: set[str], targets: str | Sequence[str]) -> set[str]:
    """Text is a regular expression for the whole name, and a list has the names' last parts."""
    if targets == "all-linear":
        return names - {"lm_head"}
    if isinstance(targets, str):
        try:
            return set(filter(re.compile(targets).fullmatch, names))
        except re.error as error:
            raise OptionError(f"target_modules={brief(targets)} is no regular expression ({error})") from None
    chosen = set()
    for target in targets:
        found = {name for name in names if _ends_with(name, target)}
        if not found and target not in _USUAL_MODULES:
            raise OptionError(f"target_modules has {brief(target)}, which can't be adapted here; {_names_in(names)}")
        if not found:
            log.warning("This model has no module %s to adapt", target)
        chosen |= found
    return chosen


def _names_in(modules: Iterable[str]) -> str:
    return f"give a list from {', '.join(sorted({module.rpartition('.')[2] for module in modules}))}"


def merge_lora(params: Params, lora: Lora) -> Params:
    """The weights with the adapter added. A quantised matrix that it changes becomes dense, so that nothing is lost.

    A tied head that it changes is untied.
    """
    if not isinstance(params, Params):
        raise OptionError(f"merge_lora takes a Params first, not {brief(params)}")
    factors = by_part(lora, params.config)
    if HEAD in factors:
        head = params.embedding if params.head is None else params.head
        params = params.replace(head=head, config=dataclasses.replace(params.config, tied_head=False))

    def merged(spec: Spec, weight: Weight) -> Weight:
        parts = parts_of(spec)
        if not any(part.name in factors for part in parts):
            return weight
        pieces = weight.pieces if isinstance(weight, Stack) else [weight]
        dense = jnp.concatenate([dequantize(piece) for piece in pieces])  # type: ignore[arg-type]
        change = jnp.concatenate([_change(factors.get(part.name), part) for part in parts])
        return (dense + change).astype(dense.dtype)

    weights, structure = jax.tree.flatten(params, is_leaf=is_weight)
    return jax.tree.unflatten(structure, map(merged, specs(params.config, params.head is not None), weights))


def _change(factors: LoraFactors | None, part: Part) -> jax.Array:
    """float32 [rows, in]."""
    if factors is None:
        return jnp.zeros(part.shape, jnp.float32)
    product = jnp.matmul(factors.b, factors.a, precision="highest", preferred_element_type=jnp.float32)
    return factors.scale * product.reshape(-1, part.shape[-1])
