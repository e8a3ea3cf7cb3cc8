"""Writes weights, config and tokenizer as one folder, which appears whole or not at all."""

import contextlib
import ctypes
import fnmatch
import itertools
import json
import logging
import operator
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError

from ..model.base import disk
from ..model.base.errors import CheckpointError, OptionError, brief
from ..model.config import ModelConfig
from ..model.config.settings import with_kept_rope_numbers
from ..model.weights import int4, matrices
from ..model.weights.building import build_params
from ..model.weights.folding import folded
from ..model.weights.formats import WeightFormat, narrowed
from ..model.weights.int4 import Int4Weight
from ..model.weights.matrices import OnHost, Plain, Rows
from ..model.weights.params import Params
from ..model.weights.specs import Spec, arrays
from . import export, native
from .checkpoint import Checkpoint
from .files import CARRIED_FILES, MANIFEST, MORE_TEMPLATES, SMALL_FILES, TOKENIZER_FILES, Source
from .stores import ORBAX_FOLDER, OrbaxStore
from .tensors import Tensors

log = logging.getLogger("headrace")

Format = Literal["native", "safetensors"]
Named = Iterable[tuple[str, OnHost]]

_WRITTEN = (*SMALL_FILES, *CARRIED_FILES, MORE_TEMPLATES, f"{ORBAX_FOLDER}/*", "model*.safetensors")


def tensors_of(params: Params) -> Iterator[tuple[str, OnHost]]:
    """By Hugging Face's names, on the host, free of the fusing and tiling that kernels want."""
    for spec, array in arrays(params):
        yield from cut_apart(spec, on_host(array))


def tensors_for(tensors: Tensors, format: Format) -> Named:
    """All of a checkpoint's. Other engines know no turns, so for them any scales are folded into the norms."""
    named: Named = ((name, tensors.read(name)) for name in tensors.names)
    if format == "safetensors" and any(each.turn and each.turn.rotation == 1 for each in tensors.packings.values()):
        form = WeightFormat(jnp.float32, stored=tensors.packings)
        named = tensors_of(folded(build_params(tensors.config, form, tensors.fetcher(form))))
    return itertools.chain(named, tensors.spare())


def on_host(array: Plain) -> OnHost:
    return jax.device_get(int4.unpack(array) if isinstance(array, Int4Weight) else array)


def cut_apart(spec: Spec, whole: OnHost) -> Iterator[tuple[str, OnHost]]:
    ends = np.cumsum([shape[0] for _, shape in spec.tensors])
    for (name, shape), end in zip(spec.tensors, ends, strict=True):
        rows = operator.itemgetter(slice(end - shape[0], end))
        yield name, matrices.selected(whole, rows)


def check_target(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """Only a checkpoint that headrace wrote, with nothing else in it, is ever replaced."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise CheckpointError("give the folder to save the checkpoint in")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    if target.suffix.lower() == ".gguf" and not target.exists():
        raise CheckpointError(f"headrace writes no GGUF files, and {target} would be a folder; choose another name")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        if not ((target / MANIFEST).is_file() or export.is_exported(target)):
            raise CheckpointError(f"{target} exists and is no headrace checkpoint; choose another folder")
        if not overwrite:
            raise CheckpointError(f"{target} already holds a checkpoint; choose another folder, or set overwrite")
        held = [str(path.relative_to(target)) for path in target.rglob("*") if path.is_symlink() or not path.is_dir()]
        if others := [name for name in held if not any(fnmatch.fnmatchcase(name, own) for own in _WRITTEN)]:
            raise CheckpointError(f"replacing {target} would delete {min(others)}; move that, or choose another folder")
    return target


def save(
    tensors: Named,
    config: ModelConfig,
    origin: Checkpoint,
    tokenizer: Source | None,
    folder: str | os.PathLike[str],
    overwrite: bool,
    format: Format = "native",
    chat_template: str | None = None,
) -> None:
    """An earlier checkpoint stays until this one is whole. `chat_template` replaces the tokenizer's."""
    if format not in get_args(Format):
        raise OptionError(f"format is native or safetensors, not {brief(format)}")
    target = check_target(folder, overwrite)
    if origin.source and origin.source.projectors:
        log.warning("A GGUF model's mmproj file is not converted, so %s will take no images", target)
    settings = _saved_settings(origin.settings)
    settings["tie_word_embeddings"] = config.tied_head and not config.headless
    with staging(target) as staged:
        if format == "native":
            _write_native(staged, tensors)
        else:
            settings = export.write(staged, tensors, config, settings)
        (staged / "config.json").write_text(json.dumps(settings, indent=2))
        _copy(origin.source, ["generation_config.json"], staged)
        _copy(tokenizer, TOKENIZER_FILES if chat_template else (*TOKENIZER_FILES, MORE_TEMPLATES), staged)
        if chat_template:
            (staged / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        _copy(origin.source, CARRIED_FILES, staged)
        check_target(target, overwrite)


def _write_native(folder: Path, tensors: Named) -> None:
    """docs/int4.md has the format."""
    stored = dict[str, np.ndarray]()
    modules = {}
    for name, tensor in tensors:
        if not isinstance(tensor, Rows):
            stored[name] = narrowed(tensor)
            continue
        module = name.removesuffix(".weight")
        own, stated = native.encode(tensor)
        stored |= {f"{module}.{suffix}": narrowed(array) for suffix, array in own.items()}
        if entry := stated.model_dump(exclude_defaults=True):
            modules[module] = entry
    (folder / MANIFEST).write_text(json.dumps(OrbaxStore.write(folder, stored) | {"modules": modules}))


def _copy(source: Source | None, patterns: Iterable[str], target: Path) -> None:
    if source is None:
        return
    for name, data in source.small_files(*patterns).items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_bytes(data)


def _saved_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the source's quantisation, and with RoPE's numbers where transformers finds them too."""
    kept = {key: value for key, value in with_kept_rope_numbers(settings).items() if key != "quantization_config"}
    return {key: _saved_settings(value) if isinstance(value, dict) else value for key, value in kept.items()}


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A folder beside the target that takes its place on success."""
    try:
        with _staging(target) as staged:
            yield staged
    except CheckpointError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:  # each library has its own for a full disk
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:300]
        raise CheckpointError(f"can't save {target}: {reason}. Nothing in that folder was changed") from None


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """What a killed save left there is cleared first."""
    work = target.with_name(f".{target.name}.saving")
    work.mkdir(parents=True, exist_ok=True)
    lock = os.open(work, os.O_RDONLY)
    try:
        if not disk.lock(lock):
            raise CheckpointError(f"another process is saving {target}; wait for it")
        staged = work / "new"
        earlier = work / "earlier"
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        try:
            for leftover in work.iterdir():
                shutil.rmtree(leftover)
            staged.mkdir()
            yield staged
            for path in (*staged.rglob("*"), staged):
                disk.sync(path)
            if not (target.exists() and _exchange(staged, target)):
                if target.exists():
                    target.rename(earlier)
                staged.rename(target)
            disk.sync(target.parent)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
            shutil.rmtree(work, ignore_errors=True)
    finally:
        os.close(lock)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step. False where the system or the file system can't.

    Python has no call for it. The portable way takes two renames, and a kill between them leaves the checkpoint hidden
    until the next save.
    """
    here = -100  # Linux's AT_FDCWD
    exchange = 2  # and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(here, os.fsencode(a), here, os.fsencode(b), exchange) == 0
