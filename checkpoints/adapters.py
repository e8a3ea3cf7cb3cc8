"""LoRA adapters: loading and saving them, and checking one for an engine."""

import functools
import hashlib
import logging
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ..model.base.errors import CheckpointError, brief
from ..model.config import ModelConfig
from ..model.weights import matrices
from ..model.weights.adapters import Ranks
from ..model.weights.lora import Lora, LoraFactors, by_part, check_lora
from ..model.weights.matrices import OnHost, Rows
from ..model.weights.names import is_of_tower, is_unused, own_name
from ..model.weights.params import Params
from ..model.weights.specs import HEAD
from . import peft, saving
from .checkpoint import Checkpoint
from .files import ADAPTER_CONFIG, Source, locate
from .tensors import Tensors

log = logging.getLogger("headrace")

# How far a row of the model's head may be from PEFT's copy, as a share of its length: by bfloat16, and by 4 bits.
_ROUNDED = 0.01
_QUANTISED = 0.3


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    factors: dict[str, LoraFactors]  # as `by_part` gives them, on the host
    digest: bytes  # of those
    adapts_tower: bool = False  # which is left out, so it serves text alone

    @functools.cached_property
    def ranks(self) -> Ranks:
        """The room that it needs."""
        usual = [0]
        experts = [0]
        for name, each in self.factors.items():
            if each.a.ndim == 2:
                usual.append(each.rank)
            else:
                experts.append(-(-each.rank // 2) if "gate_up_proj" in name else each.rank)
        return Ranks(max(usual), max(experts))


def adapter_of(lora: Lora, config: ModelConfig, label: str) -> Adapter:
    """`lora` is on the host."""
    factors = by_part(lora, config, label)
    digest = hashlib.sha256()
    for name, each in sorted(factors.items()):
        digest.update(f"{name} {each.rank}".encode() + each.a.tobytes() + (each.b * np.float32(each.scale)).tobytes())
    # A tower's b stays zero in training on text.
    adapts_tower = any(is_of_tower(own_name(module)) and each.b.any() for module, each in lora.items())
    return Adapter(factors, digest.digest(), adapts_tower)


def read_adapter(source: Source, checkpoint: Checkpoint) -> Adapter:
    config = checkpoint.config
    lora, head, left_out = peft.read(source, lambda module: is_unused(own_name(f"{module}.weight"), config))
    adapter = adapter_of(lora, config, str(source.folder))
    if head is not None and checkpoint.source:
        _check_head(head, Tensors(checkpoint).read(HEAD), source)
    return replace(adapter, adapts_tower=any(is_of_tower(own_name(module)) for module in left_out))


def _check_head(copy: np.ndarray, own: OnHost, source: Source) -> None:
    limit = _QUANTISED if isinstance(own, Rows) else _ROUNDED

    def is_close(start: int) -> bool:
        cut = operator.itemgetter(slice(start, start + matrices.SLAB))
        rows = matrices.selected(own, cut)
        rows = matrices.to_dense(rows) if isinstance(rows, Rows) else rows.astype(np.float32)
        distances = np.linalg.norm(cut(copy).astype(np.float32) - rows, axis=1)
        return bool((distances <= limit * np.linalg.norm(rows, axis=1) + 1e-5).all())

    if copy.shape != own.shape or not all(map(is_close, range(0, len(copy), matrices.SLAB))):
        raise CheckpointError(
            f"{source.folder} holds a head that differs from this model's, and PEFT would use it; check the base "
            "model, or merge the adapter with PEFT's merge_and_unload and load that"
        )


def on_host(lora: Mapping[str, LoraFactors]) -> Lora:
    """A float32 copy, checked."""
    check_lora(lora)
    copied = jax.tree.map(lambda array: np.array(array, np.float32), dict(lora))
    for module, each in copied.items():
        if not (np.isfinite(each.a).all() and np.isfinite(each.b).all()):
            raise CheckpointError(f"the adapter has NaN or infinity in {module}; has its training diverged?")
    return copied


def load_lora(folder: str | os.PathLike[str], params: Params | None = None) -> Lora:
    """An adapter in PEFT's format, from a folder or a Hub name. With `params`, it is checked against them."""
    if not isinstance(folder, str | os.PathLike) or not isinstance(params, Params | None):
        raise CheckpointError(f"load_lora takes a folder, and then any Params; not {brief((folder, params))}")
    source = locate(folder if isinstance(folder, str) else os.path.abspath(folder))
    lora, head, _ = peft.read(source)
    if params is not None:
        by_part(lora, params.config, str(source.folder))
    if head is not None and params is not None:
        own = params.embedding if params.head is None else params.head
        _check_head(head, saving.on_host(own), source)  # type: ignore[arg-type]
    elif head is not None:
        log.warning("%s holds a copy of the model's head, which is left out; pass params to check it", source.folder)
    return jax.tree.map(jnp.asarray, lora)


def save_lora(lora: Lora, folder: str | os.PathLike[str], model: str | None = None, *, overwrite: bool = False) -> None:
    """Writes a folder that PEFT and headrace open. `model` is the base model's name, for PEFT's `AutoPeftModel`."""
    lora = on_host(lora)
    if not lora:
        raise CheckpointError("the adapter is empty")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise CheckpointError("give the folder to save the adapter in")
    if not isinstance(model, str | os.PathLike | None):
        raise CheckpointError(f"save_lora's third argument is the base model's name, not {brief(model)}")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    _check_target(target, overwrite)
    with saving.staging(target) as staged:
        peft.write(staged, lora, model and os.fspath(model))
        _check_target(target, overwrite)


def _check_target(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise CheckpointError(f"{target} is a file; give a folder")
    held = {path.name for path in target.iterdir()} if target.exists() else set()
    if others := held - {ADAPTER_CONFIG, peft.ADAPTER_WEIGHTS}:
        raise CheckpointError(f"replacing {target} would delete {min(others)}; move that, or choose another folder")
    if held and not overwrite:
        raise CheckpointError(f"{target} already holds an adapter; choose another folder, or set overwrite")
