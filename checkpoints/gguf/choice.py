"""Finds the GGUF files that a model's name means: FILE.gguf, FOLDER:TAG, OWNER/REPO:TAG, or either with no tag."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...model.base.errors import CheckpointError, brief
from ..files import Hub, Source, download, listed_files

log = logging.getLogger("headrace")

_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_ANY_GGUF = "*.[gG][gG][uU][fF]"
_USUAL_TAGS = "Q4_K_M", "Q8_0"
_NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)-", re.IGNORECASE)  # towers, statistics and drafters
_MOST_SHOWN = 12
_PRECISIONS = "bf16", "f16", "fp16", "f32", "fp32", "q8_0"  # of a projector, from the most wanted
_NO_NAME = re.compile(rf"mmproj|model|gguf|{'|'.join(_PRECISIONS)}|[^a-z0-9]")


class GgufFiles(NamedTuple):
    parts: list[Path]  # of one model
    projectors: list[Path]  # those on the Hub are not fetched yet
    repository: str | None = None


def find_files(model: str, revision: str | None, hub: Hub) -> GgufFiles | None:
    """The model's parts are fetched if need be. None if the name is not of that kind."""
    path = Path(os.path.expanduser(model))
    name, tag = model, None
    if not os.path.exists(path) and (found := re.fullmatch(r"(.+):([\w.-]+)", model)):
        name, tag = found[1], found[2]
        path = Path(os.path.expanduser(name))
    if os.path.exists(path) or (path.suffix.lower() == ".gguf" and not tag):
        paths = _on_disk(path, tag)
        if paths and revision is not None:
            raise CheckpointError(f"revision applies to Hub models, and {model} is on disk; leave it unset")
        if not paths:
            return None
        folders = dict.fromkeys([paths[0].parent, *[path.absolute()] * path.is_dir()])
        beside = (file for folder in folders for file in sorted(folder.glob(_ANY_GGUF)))
        return GgufFiles(paths, [file for file in beside if _is_projector(file.name)])
    repository = re.sub(r"^(https://)?(hf|huggingface)\.co/", "", name)
    if repository.count("/") != 1 or repository.startswith((".", "/", "~")):
        return None
    return from_hub(repository, tag, revision, hub) if tag or "gguf" in repository.lower() else None


def from_hub(repository: str, tag: str | None, revision: str | None, hub: Hub) -> GgufFiles | None:
    """A repository holds many sizes, and only the one is fetched."""
    listed = listed_files(repository, revision, hub)
    if not (names := _chosen(listed, tag, repository)):
        return None
    folder = download(repository, revision, list(map(glob.escape, names)), hub)
    projectors = [folder / name for name in listed if _is_projector(name) and "/" not in name]
    return GgufFiles([folder / name for name in names], projectors, repository)


def _is_projector(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def chosen_projector(source: Source) -> Path:
    """A folder may hold several models' projectors, so its name must be part of the model's, or name no model."""

    def named(path: Path) -> str:
        return _NO_NAME.sub("", path.name.lower())

    def rank(path: Path) -> tuple[int, int]:
        precision = next((i for i, each in enumerate(_PRECISIONS) if each in path.name.lower()), len(_PRECISIONS))
        return -len(named(path)), precision

    fitting = [path for path in source.projectors if named(path) in named(source.folder)]
    if not fitting and not source.repository_of_projectors:
        raise CheckpointError(
            f"{source.projectors[0].name} seems to belong to another model than {source.folder.name}; "
            f"if it is this one's, rename it to mmproj-{source.folder.name}"
        )
    return min(fitting or source.projectors, key=rank)


def projector_of(source: Source) -> Path:
    """Fetched if need be."""
    path = chosen_projector(source)
    if source.repository_of_projectors and not path.exists():
        log.info("Downloading %s, for images", path.name)
        download(source.repository_of_projectors, path.parent.name, [glob.escape(path.name)], source.hub)
    return path


def _on_disk(path: Path, tag: str | None) -> list[Path] | None:
    if os.path.isdir(path):
        if not tag and (path / "config.json").exists() and any(path.glob("*.safetensors")):
            return None
        files = [*path.glob(_ANY_GGUF), *path.glob(f"*/{_ANY_GGUF}")]
        names = _chosen([file.relative_to(path).as_posix() for file in files], tag, str(path))
        return [path.absolute() / name for name in names] or None
    if not (path.suffix.lower() == ".gguf" or _begins_as_gguf(path)):
        return None
    if tag:
        raise CheckpointError(f"{path} is one file, and a tag chooses among several; leave out :{tag}")
    return [path.absolute().with_name(name) for name in _parts_of(path.name)]


def _begins_as_gguf(path: Path) -> bool:
    """Ollama keeps its files under their hashes."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _parts_of(name: str) -> list[str]:
    if not (found := _PART.search(name)):
        return [name]
    return [
        f"{name[: found.start()]}-{number + 1:05}-of-{found[2]}{found[3]}" for number in range(max(int(found[2]), 1))
    ]


def _chosen(files: Sequence[str], tag: str | None, where: str) -> list[str]:
    """Empty if there is no tag and no GGUF file. Of several matches, the shortest name has the least beside the tag."""
    models = {_parts_of(name)[0] for name in files if name.lower().endswith(".gguf") and not _NO_MODEL.search(name)}
    ordered = sorted(models, key=lambda name: (len(name), name))
    for wanted in [tag] if tag else _USUAL_TAGS:
        pattern = re.compile(rf"(^|[-./]){re.escape(wanted)}([.-]|$)", re.IGNORECASE)
        if matches := list(filter(pattern.search, ordered)):
            ordered = matches
            break
    else:
        if tag:
            offered = ", ".join(sorted(models)[:_MOST_SHOWN]) or "none"
            raise CheckpointError(f"{where} has no GGUF file for {brief(tag)}; it has {offered}")
    if ordered:
        log.info("Using %s of %s", ordered[0], where)
    return _parts_of(ordered[0]) if ordered else []
