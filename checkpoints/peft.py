"""Reads and writes a LoRA adapter in PEFT's format: its settings, and the names and layout of its tensors."""

import collections
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pydantic
from packaging.version import InvalidVersion, Version
from safetensors.numpy import save_file

from ..model.base.errors import CheckpointError, brief, explain
from ..model.weights.lora import Lora, LoraFactors, is_of_experts, is_parameter, parameter_name
from .files import ADAPTER_CONFIG, Source, read_json
from .stores import FLOATS, Entry, SafetensorsStore

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MERGE = "merge the adapter into the model with PEFT's merge_and_unload, and load that"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_HEAD_COPY = re.compile(r"(.+\.)?lm_head\.base_layer\.weight")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,4})\.(?:(?P<gate>gate_proj|w1)|(?P<up>up_proj|w3)|down_proj|w2)")
_MIXTRAL_ON_DISK = re.compile(r"\.block_sparse_moe\.(?=gate$|experts\.\d)")
_EXPERTS_TURNED_IN = Version("0.19.0.dev0")  # earlier releases take an expert's inputs for its outputs
# Settings that make it more than LoRA. So does any other `use_` switch or `_config`, as later releases add them.
_VARIANTS = "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication", "alora_invocation_tokens"
_ONLY_FOR_TRAINING = (
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config", "megatron_config", "runtime_config"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MOST_REPEATS = 4  # in a pattern

_Value = TypeVar("_Value")


class Stored(NamedTuple):
    lora: Lora  # on the host, in float32
    head: np.ndarray | None  # PEFT saves a copy of a head that it adapts, and loads that over the model's own
    left_out: list[str]  # the unused modules whose b is not zero


class _Settings(pydantic.BaseModel, allow_inf_nan=False):
    r: pydantic.PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, pydantic.PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    peft_version: str = "0"

    @pydantic.field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _quick_to_match(cls, patterns: dict[str, float]) -> dict[str, float]:
        """A repeated group, or many repeats, can take a regex engine for ever."""
        for key in patterns:
            if len(key) > 512 or re.search(r"\)[*+{]", key) or len(re.findall(r"[*+?{]", key)) > _MOST_REPEATS:
                raise ValueError(f"the pattern {brief(key)} is too intricate; name the modules")
            try:
                _compiled(key)
            except re.error as error:
                raise ValueError(f"{brief(key)} is no regular expression ({error})") from None
        return patterns

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        name = parameter_name(module) if self.targets(parameter_name(module)) else module
        rank = _first_match(self.rank_pattern, name, self.r)
        alpha = _first_match(self.alpha_pattern, name, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def transposes_experts(self) -> bool:
        try:
            return Version(self.peft_version.partition("@")[0]) < _EXPERTS_TURNED_IN
        except InvalidVersion:
            raise CheckpointError(
                f"peft_version={brief(self.peft_version)} in {ADAPTER_CONFIG} is no version"
            ) from None


def _compiled(key: str) -> re.Pattern[str]:
    """It must match a module's whole path, or all that follows a dot."""
    return re.compile(rf"(.*\.)?({key})$")


def _first_match(patterns: Mapping[str, _Value], module: str, default: _Value) -> _Value:
    return next((value for key, value in patterns.items() if _compiled(key).match(module)), default)


def adapter_files(source: Source) -> list[Path]:
    if not (source.folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(f"{source.folder} has no {ADAPTER_CONFIG}; give the folder that PEFT saved")
    source.fetch([ADAPTER_WEIGHTS])
    if not (source.folder / ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(
            f"{source.folder} has no {ADAPTER_WEIGHTS}; .bin files are not read, so save it with safe_serialization"
        )
    return [source.folder / ADAPTER_CONFIG, source.folder / ADAPTER_WEIGHTS]


def read(source: Source, unused: Callable[[str], bool] | None = None) -> Stored:
    """The modules are taken from the tensors, whatever `target_modules` says.

    The `unused` ones are not checked, as a tower's may be convolutions.
    """
    settings_path, weights_path = adapter_files(source)
    settings = _read_settings(settings_path)
    store = SafetensorsStore([weights_path])
    head = next((entry for entry in store.entries if _HEAD_COPY.fullmatch(entry.name)), None)
    lora = {}
    left_out = []
    for stored, entries in _by_module([entry for entry in store.entries if entry is not head]).items():
        if unused and unused(stored):
            if "B" in entries and store.read(entries["B"]).any():
                left_out.append(stored)
            continue
        module = _wrapped_parameter(stored, settings) or stored
        rank, scale = settings.rank_and_scale(module)
        a, b = _read_factors(store, entries, rank, is_of_experts(module))
        if is_of_experts(module):
            a = a.reshape(-1, rank, a.shape[1])
            b = b.reshape(len(b), rank, -1).transpose(2, 0, 1)
            if settings.transposes_experts:
                a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
        module = _MIXTRAL_ON_DISK.sub(".mlp.", module)
        if module in lora:
            raise CheckpointError(f"{weights_path} adapts {module} twice; keep one")
        lora[module] = LoraFactors(a, b, scale)
    return Stored(_with_stacked_experts(lora, weights_path), head and store.read(head), left_out)


def _read_settings(path: Path) -> _Settings:
    raw = {key: value for key, value in read_json(path).items() if value is not None}
    for key, value in raw.items():
        known = key in _Settings.model_fields or key in _ONLY_FOR_TRAINING
        variant = key in _VARIANTS or (not known and (key.startswith("use_") or key.endswith("_config")))
        if (
            (variant and value)
            or (key == "peft_type" and str(value).upper() != "LORA")
            or (key == "bias" and value != "none")
            or (key == "init_lora_weights" and str(value).lower().startswith(_CHANGE_THE_BASE))
        ):
            raise CheckpointError(f"{path} has {key}={brief(value)}, which is not implemented; {_MERGE}")
    try:
        return _Settings(**raw)
    except pydantic.ValidationError as error:
        raise CheckpointError(f"{path}: {explain(error)}") from None


def _by_module(entries: list[Entry]) -> dict[str, dict[str, Entry]]:
    modules: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        if not (found := _FACTOR.fullmatch(entry.name)):
            raise CheckpointError(
                f"{entry.path} has the tensor {brief(entry.name, 200)}, which is no factor of a projection; {_MERGE}"
            )
        if modules.setdefault(found[1], {}).setdefault(found[2], entry) is not entry:
            raise CheckpointError(f"{entry.path} has lora_{found[2]} of {found[1]} twice; keep one")
    return modules


def _wrapped_parameter(stored: str, settings: _Settings) -> str | None:
    """PEFT wraps the experts once for each parameter, and no tensor says which. The last is the outer one."""
    scope = stored.removesuffix(".base_layer")
    if not scope.endswith(".experts"):
        return None
    targeted = list(filter(settings.targets, [f"{scope}.down_proj", f"{scope}.gate_up_proj"]))
    depth = int(scope != stored)
    if depth >= len(targeted):
        raise CheckpointError(f"the target_parameters of {ADAPTER_CONFIG} don't say what {stored} adapts")
    return targeted[depth]


def _read_factors(
    store: SafetensorsStore, entries: dict[str, Entry], rank: int, of_experts: bool
) -> tuple[np.ndarray, np.ndarray]:
    for which in "AB":
        if which not in entries:
            (other,) = entries.values()
            raise CheckpointError(
                f"{other.path} has {other.name} and no lora_{which} beside it; save the adapter again"
            )
    a, b = entries["A"], entries["B"]
    rows = max(a.shape[0] // rank, 1) * rank if of_experts and a.shape else rank
    factors = []
    for entry, axis in ((a, 0), (b, 1)):
        if len(entry.shape) != 2 or entry.shape[axis] != rows or not all(entry.shape) or entry.dtype not in FLOATS:
            raise CheckpointError(
                f"tensor {entry.name} of {entry.path} is {entry.dtype}{list(entry.shape)}, where {ADAPTER_CONFIG} "
                f"implies floats of rank {rank}; check that the two were saved together"
            )
        factors.append(store.read(entry).astype(np.float32))
        if not np.isfinite(factors[-1]).all():
            raise CheckpointError(f"tensor {entry.name} of {entry.path} holds NaN or infinity; use another adapter")
    return factors[0], factors[1]


def _with_stacked_experts(lora: Lora, path: Path) -> Lora:
    """Before transformers 5, each expert had modules of its own."""
    kept = {}
    apart = collections.defaultdict[str, dict[tuple[int, int], LoraFactors]](dict)
    for module, factors in lora.items():
        if found := _ONE_EXPERT.fullmatch(module):
            name = "gate_up_proj" if found["gate"] or found["up"] else "down_proj"
            apart[f"{found[1]}.{name}"][int(found[2]), int(bool(found["up"]))] = factors
        else:
            kept[module] = factors
    for module, pieces in apart.items():
        if module in kept or len({(len(each.b), each.a.shape[1]) for each in pieces.values()}) > 1:
            raise CheckpointError(f"the factors of {module} in {path} don't fit together; save the adapter again")
        kept[module] = _stacked(pieces, halves=2 if module.endswith("gate_up_proj") else 1)
    return kept


def _stacked(pieces: Mapping[tuple[int, int], LoraFactors], halves: int) -> LoraFactors:
    """`pieces` are by expert and half. The halves keep their own ranks, so b is block-diagonal."""
    first = next(iter(pieces.values()))
    experts = max(expert for expert, _ in pieces) + 1
    rank = max(each.rank for each in pieces.values())
    outputs = len(first.b)
    scale = first.scale or 1.0
    a = np.zeros((experts, halves, rank, first.a.shape[1]), np.float32)
    b = np.zeros((experts, halves, outputs, halves, rank), np.float32)
    for (expert, half), each in pieces.items():
        a[expert, half, : each.rank] = each.a
        b[expert, half, :, half, : each.rank] = each.b * (each.scale / scale)
    return LoraFactors(a.reshape(experts, halves * rank, -1), b.reshape(experts, halves * outputs, -1), scale)


def write(folder: Path, lora: Lora, base_model: str | None) -> None:
    tensors = {}
    for module, factors in lora.items():
        a, b = np.asarray(factors.a, np.float32), np.asarray(factors.b, np.float32)
        stored = module
        if is_of_experts(module):
            stored, _, last = module.rpartition(".")
            if last == "gate_up_proj" and f"{stored}.down_proj" in lora:
                stored += ".base_layer"
            a = a.reshape(-1, a.shape[2])
            b = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors[f"{_PREFIX}{stored}.lora_A.weight"] = np.ascontiguousarray(a)
        tensors[f"{_PREFIX}{stored}.lora_B.weight"] = np.ascontiguousarray(b)
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(_settings_of(lora, base_model), indent=2))


def _settings_of(lora: Lora, base_model: str | None) -> dict[str, object]:
    """Each module is named in full, so that PEFT adapts no other, and refuses a class that names them otherwise."""
    names = {module: _target(module) for module in lora}
    sizes = {names[module]: (each.rank, round(each.scale * each.rank, 12)) for module, each in lora.items()}
    ((rank, alpha), _), *_ = collections.Counter(sizes.values()).most_common()
    # PEFT may add a pattern of its own for the experts, and takes the first that matches.
    unusual = {re.escape(name): size for name, size in sizes.items() if size != (rank, alpha) or is_of_experts(name)}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {name: own for name, (own, _) in unusual.items()},
        "alpha_pattern": {name: own for name, (_, own) in unusual.items()},
        "target_modules": [name for module, name in names.items() if not is_parameter(module)],
        "target_parameters": [name for module, name in names.items() if is_parameter(module)] or None,
        "peft_version": "0.22.0",  # whose format this is
    }


def _target(module: str) -> str:
    return parameter_name(module) if is_parameter(module) else module
