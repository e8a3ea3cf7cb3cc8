"""Writes weights as safetensors shards in the layout of a family's own releases, and int4 as compressed-tensors."""

import collections
import contextlib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import save_file

from ..model.config import ModelConfig
from ..model.weights import matrices
from ..model.weights.coded import Coded
from ..model.weights.formats import Packing, narrowed
from ..model.weights.int4 import Rounded
from ..model.weights.matrices import OnHost, Rows
from ..model.weights.names import stored_name
from ..model.weights.specs import EMBEDDING, HEAD, LAYER_EMBEDDING, Spec, specs
from . import packed

log = logging.getLogger("headrace")

Tensor = np.ndarray | Rounded

SHARD_BYTES = 2 * 10**9  # about as much is in the host's memory at once
_METADATA = {"format": "pt", "writer": "headrace"}
_FUSED_EXPERTS = ("granitemoe", "gemma4", "qwen3_5_moe")  # in their 16-bit releases


def is_exported(folder: Path) -> bool:
    for path in folder.glob("model*.safetensors"):
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as shard:
            return shard.metadata() == _METADATA
    return False


def write(
    folder: Path, tensors: Iterable[tuple[str, OnHost]], config: ModelConfig, settings: dict[str, Any]
) -> dict[str, Any]:
    """Returns `settings`, as config.json must have them for these files."""
    family = settings["model_type"]
    multimodal = isinstance(settings.get("text_config"), dict)
    shards = _Shards(folder)
    modules: dict[str, Packing | None] = {}  # every one with a matrix
    dtypes = set()
    for name, tensor in _fused(_readable(tensors, config), config, family.removesuffix("_text")):
        stored = stored_name(name, family, multimodal)
        if name == HEAD:  # a tied one that has been rounded
            settings = settings | {"tie_word_embeddings": False}
        if isinstance(tensor, Rounded):
            group = tensor.q.shape[1] // tensor.scales.shape[1]
            modules[stored.removesuffix(".weight")] = Packing(group, None)
            tensor = tensor._replace(scales=narrowed(tensor.scales))
            dtypes.add(tensor.scales.dtype.name)
            shards.add(packed.encode_compressed(stored.removesuffix(".weight"), tensor))
            continue
        tensor = narrowed(tensor)
        if tensor.ndim > 1 and "float" in tensor.dtype.name:
            dtypes.add(tensor.dtype.name)
        if tensor.ndim == 2 and name not in (EMBEDDING, LAYER_EMBEDDING):
            modules[stored.removesuffix(".weight")] = None
        shards.add({stored: tensor})
    shards.close()

    shared = {"dtype": dtypes.pop() if len(dtypes) == 1 else "float32"}
    shared["torch_dtype"] = shared["dtype"]  # its name before transformers 4.56
    settings = settings | shared
    if multimodal:
        settings["text_config"] = settings["text_config"] | shared
        settings["text_config"]["tie_word_embeddings"] = settings["tie_word_embeddings"]
    if any(modules.values()):
        settings["quantization_config"] = _quantization_config(modules)
    return settings


def _readable(tensors: Iterable[tuple[str, OnHost]], config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    warned = False
    for name, tensor in tensors:
        if isinstance(tensor, np.ndarray) or (isinstance(tensor, Rounded) and not _unreadable(tensor, config)):
            yield name, tensor
        else:
            if not warned:
                kind = _unreadable(tensor, config)
                log.warning("%s is saved as floats, for transformers. The native format keeps it packed", kind)
            warned = True
            yield name, _unpacked(tensor)


def _unreadable(weight: Rows, config: ModelConfig) -> str | None:
    """From compressed-tensors, transformers reads no `desc_act`, no experts with zero points and no dense ones."""
    if isinstance(weight, Coded):
        return f"A matrix in {weight.coding.bits} bits"
    if config.experts:
        return "An int4 mixture"
    if weight.turn:
        return "A matrix that wasn't made with rounding='scaled' or 'nearest'"
    return None if weight.order is None else "A matrix with desc_act"


def _fused(tensors: Iterable[tuple[str, Tensor]], config: ModelConfig, family: str) -> Iterator[tuple[str, Tensor]]:
    """Joins those that the family stores as one. A spec's tensors come one after another."""
    wanted = [
        spec
        for spec in specs(config)
        if spec.fused and (family in _FUSED_EXPERTS if spec.experts else family == "phi3")
    ]
    spec_of = {name: spec for spec in wanted for name, _ in spec.tensors}
    waiting: list[Tensor] = []
    for name, tensor in tensors:
        spec = spec_of.get(name)
        if spec is None:
            yield name, tensor
            continue
        waiting.append(tensor)
        if len(waiting) == len(spec.tensors):
            assert spec.fused is not None
            yield spec.fused[0], _joined(waiting, spec)
            waiting = []


def _joined(parts: list[Any], spec: Spec) -> Tensor:
    assert spec.fused is not None
    first = parts[0]
    if all(isinstance(part, Rounded) and _packed_alike(part, first) for part in parts):
        return matrices.joined(parts)
    dense = [_unpacked(part) if isinstance(part, Rounded) else part for part in parts]
    return np.concatenate(dense).reshape(spec.fused[1])


def _packed_alike(a: Rounded, b: Rounded) -> bool:
    return a.scales.shape[1] == b.scales.shape[1]


def _unpacked(weight: Rows) -> np.ndarray:
    return matrices.to_dense(weight).astype(weight.scales.dtype if isinstance(weight, Rounded) else weight.dtype)


def _quantization_config(modules: Mapping[str, Packing | None]) -> dict[str, Any]:
    """The commonest packing is that of every `Linear` that no pattern names."""
    patterns = _patterns({"lm_head": None, **modules})
    groups = {}
    for number, (packing, _) in enumerate(collections.Counter(filter(None, modules.values())).most_common()):
        weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": packing.group}
        own = patterns[packing] if number else ["Linear", *(each for each in patterns[packing] if "lm_head" in each)]
        groups[f"group_{number}"] = {"targets": own, "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": patterns[None],
    }


def _patterns(modules: Mapping[str, Packing | None]) -> dict[Packing | None, list[str]]:
    """They match the ends of names, as each program has prefixes of its own. Layers that are alike share one."""
    kinds = collections.defaultdict[str, dict[str, Packing | None]](dict)
    for module, packing in modules.items():
        ending = re.escape(re.sub(r"^((model|language_model)\.)+", "", module))
        kinds[re.sub(r"(?<=\.)\d+(?=\\)", r"\\d+", ending)][ending] = packing
    patterns = collections.defaultdict[Packing | None, list[str]](list)
    for general, members in kinds.items():
        packings = set(members.values())
        for ending, packing in members.items() if len(packings) > 1 else [(general, packings.pop())]:
            patterns[packing].append(f"re:(.*\\.)?{ending}$")
    return patterns


class _Shards:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, np.ndarray] = {}
        self._held_bytes = 0
        self._written: list[list[str]] = []  # each shard's names
        self._total_bytes = 0

    def add(self, tensors: Mapping[str, np.ndarray]) -> None:
        size = sum(array.nbytes for array in tensors.values())
        if self._held and self._held_bytes + size > SHARD_BYTES:
            self._flush()
        self._held |= {name: np.asarray(array, order="C") for name, array in tensors.items()}
        self._held_bytes += size
        self._total_bytes += size

    def close(self) -> None:
        """Only now is their number known, which is in their names."""
        self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._written):
            shard = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / str(number)).rename(self._folder / shard)
            (self._folder / shard).chmod(self._folder.stat().st_mode & 0o666)  # the library lets only the owner read
            weight_map |= dict.fromkeys(names, shard)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _flush(self) -> None:
        save_file(self._held, self._folder / str(len(self._written)), _METADATA)
        self._written.append(list(self._held))
        self._held = {}
        self._held_bytes = 0
