"""Reads a LoRA adapter that PEFT has saved."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from ..model.base.errors import CheckpointError, brief, explain
from ..model.config import ModelConfig
from ..model.weights.adapters import Factors, adaptable
from .files import ADAPTER_CONFIG, Source, read_json
from .names import is_of_tower, is_unused, own_name
from .stores import FLOATS, Entry, SafetensorsStore

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MERGE = "merge the adapter into the model with PEFT's merge_and_unload, and load that"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Settings that make it more than LoRA. So does any other `use_` switch or `_config`, as later releases add them.
_VARIANTS = (
    *("lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication", "target_parameters"),
    "alora_invocation_tokens",
)
_ONLY_FOR_TRAINING = (
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config", "megatron_config", "runtime_config"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MOST_REPEATS = 4  # in a pattern


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    factors: dict[str, Factors]  # by the name of the matrix
    digest: bytes  # of those
    adapts_tower: bool = False  # which is left out, so it serves text alone

    @property
    def rank(self) -> int:
        return max(len(a) for a, _ in self.factors.values())


class _Settings(pydantic.BaseModel, allow_inf_nan=False):
    r: pydantic.PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, pydantic.PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}

    @pydantic.field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _quick_to_match(cls, patterns: dict[str, Any]) -> dict[str, Any]:
        """A repeated group, or many repeats, can take a regex engine for ever."""
        for key in patterns:
            if len(key) > 512 or re.search(r"\)[*+{]", key) or len(re.findall(r"[*+?{]", key)) > _MOST_REPEATS:
                raise ValueError(f"the pattern {brief(key)} is too intricate; name the modules")
            try:
                _compiled(key)
            except re.error as error:
                raise ValueError(f"{brief(key)} is no regular expression ({error})") from None
        return patterns

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _first_match(self.rank_pattern, module, self.r)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _compiled(key: str) -> re.Pattern[str]:
    """It must match a module's whole path, or all that follows a dot."""
    return re.compile(rf"(.*\.)?({key})$")


def _first_match(patterns: dict[str, Any], module: str, default: Any) -> Any:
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


def read_adapter(source: Source, config: ModelConfig, most_rank: int) -> Adapter:
    """The modules are taken from the tensors, whatever `target_modules` says."""
    settings_path, weights_path = adapter_files(source)
    settings = _read_settings(settings_path)
    store = SafetensorsStore([weights_path])
    targets = _targets(config)
    factors: dict[str, Factors] = {}
    adapts_tower = False
    for module, entries in _by_module(store.entries).items():
        name = own_name(f"{module}.weight")
        if is_of_tower(name) and "B" in entries and not adapts_tower:
            adapts_tower = bool(store.read(entries["B"]).any())  # it stays zero in training on text
        if is_unused(name, config):
            continue
        if name not in targets:
            raise CheckpointError(
                f"{weights_path} adapts {brief(module, 200)}, which is no projection in this model's layers; check the "
                f"base model. For the head, embeddings or routed experts, {_MERGE}"
            )
        parts = targets[name]
        rank, scale = settings.rank_and_scale(module)
        if rank > most_rank:
            raise CheckpointError(f"{source.folder} has the rank {rank}, above max_lora_rank={most_rank}; raise that")
        widths = [shape[0] for _, shape in parts]
        a = _read_factor(store, entries, "A", (rank, parts[0][1][1]))
        b = _read_factor(store, entries, "B", (sum(widths), rank)) * np.float32(scale)
        for (part, _), rows in zip(parts, np.split(b, np.cumsum(widths)[:-1]), strict=True):
            if part in factors:
                raise CheckpointError(f"{weights_path} adapts {part} twice; keep one")
            factors[part] = Factors(a, rows)
    if not factors:
        raise CheckpointError(f"{weights_path} adapts nothing in the language model; check that it was saved whole")
    digest = hashlib.sha256()
    for name, (a, b) in sorted(factors.items()):
        digest.update(f"{name} {len(a)}".encode() + a.tobytes() + b.tobytes())
    return Adapter(factors, digest.digest(), adapts_tower)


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


def _targets(config: ModelConfig) -> dict[str, tuple[tuple[str, tuple[int, ...]], ...]]:
    """For each matrix that PEFT may know, ours that it is made of."""
    matrices = adaptable(config)
    fused = {spec.fused[0]: spec.tensors for spec in matrices if spec.fused}
    return fused | {tensor[0]: (tensor,) for spec in matrices for tensor in spec.tensors}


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


def _read_factor(store: SafetensorsStore, entries: dict[str, Entry], which: str, shape: tuple[int, int]) -> np.ndarray:
    if which not in entries:
        (other,) = entries.values()
        raise CheckpointError(f"{other.path} has {other.name} and no lora_{which} beside it; save the adapter again")
    entry = entries[which]
    if entry.shape != shape or entry.dtype not in FLOATS:
        raise CheckpointError(
            f"tensor {entry.name} of {entry.path} is {entry.dtype}{list(entry.shape)}, where this model and "
            f"{ADAPTER_CONFIG} imply floats of {list(shape)}; check that the adapter was made for this model"
        )
    values = store.read(entry).astype(np.float32)
    if not np.isfinite(values).all():
        raise CheckpointError(f"tensor {entry.name} of {entry.path} holds NaN or infinity; use another adapter")
    return values
