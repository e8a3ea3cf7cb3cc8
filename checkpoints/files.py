"""Turns a model's name into a folder, and reads the small files in it."""

import fnmatch
import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..model.base.errors import CheckpointError, brief

log = logging.getLogger("headrace")

MANIFEST = "headrace.json"  # marks a native checkpoint
MORE_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "quantize_config.json",
    MANIFEST,
    *TOKENIZER_FILES,
)
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
EMBEDDING_FILES = (  # of sentence-transformers
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "*_Pooling/*",
    "*_Normalize/*",
    "*_Dense/*",
)
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")  # for images
CARRIED_FILES = (*PROCESSOR_FILES, *EMBEDDING_FILES)  # whatever is saved keeps them
_NEEDED_TO_RUN = (*SMALL_FILES, MORE_TEMPLATES, ADAPTER_CONFIG, MODELOPT_CONFIG, *EMBEDDING_FILES)
_FETCHED_FIRST = (*_NEEDED_TO_RUN, *PROCESSOR_FILES)


@dataclass(frozen=True)
class Hub:
    """How the Hub is used. What is unset is left to its client."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Source:
    """A model's files: a folder of the user's, or a Hub snapshot whose weights are fetched only when asked for."""

    folder: Path
    repository: str | None = None
    hub: Hub = Hub()
    complete: bool = True  # False if the Hub's cache lacks some of the `PROCESSOR_FILES`
    # A GGUF file stands in for the folder. It has these parts, and its small files are made from its keys.
    weights: tuple[Path, ...] = ()
    made: Mapping[str, bytes] | None = field(default=None, compare=False, repr=False)
    projectors: tuple[Path, ...] = field(default=(), compare=False)  # the mmproj files beside it, fetched or not
    repository_of_projectors: str | None = field(default=None, compare=False)

    @functools.cached_property
    def _contents(self) -> dict[str, bytes]:
        """All but the weights, read once, as the folder may be deleted or saved over while the model is in use."""
        if self.made is not None:
            return dict(self.made)
        paths = [self.folder / name for name in _FETCHED_FIRST if "*" not in name]
        paths += [path for pattern in _FETCHED_FIRST if "*" in pattern for path in sorted(self.folder.glob(pattern))]
        found = (path for path in paths if os.path.lexists(path) and not path.is_dir())
        return {path.relative_to(self.folder).as_posix(): _read_bytes(path) for path in found}

    def small_files(self, *patterns: str) -> dict[str, bytes]:
        """The contents of those that match, by their paths in the folder."""
        contents = self._contents.items()
        return {name: data for name, data in contents if any(fnmatch.fnmatchcase(name, each) for each in patterns)}

    def has(self, name: str) -> bool:
        return name in self._contents

    def text(self, name: str) -> str:
        return _decoded(self._contents[name], self.folder / name)

    def any_json(self, name: str) -> object:
        return _parsed(self.text(name), self.folder / name)

    def json(self, name: str) -> dict[str, Any]:
        """A file that is absent reads as empty."""
        return _an_object(self.any_json(name), self.folder / name) if self.has(name) else {}

    def fetch(self, names: Sequence[str]) -> None:
        if self.repository and not all((self.folder / name).exists() for name in names):
            log.info("Downloading the weights of %s", self.repository)
            download(self.repository, self.folder.name, names, self.hub)  # a snapshot is named for its commit

    def offers(self, name: str) -> bool:
        """Whether the model has a file, fetched or not. With no way to ask the Hub, only a fetched one counts."""
        if (self.folder / name).exists() or not self.repository:
            return (self.folder / name).exists()
        import huggingface_hub

        try:
            return huggingface_hub.file_exists(self.repository, name, revision=self.folder.name, token=self.hub.token)
        except Exception:  # the client raises its HTTP library's errors too
            return False


def locate(model: str, revision: str | None = None, hub: Hub | None = None) -> Source:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision is not None:
            raise CheckpointError(f"revision applies to Hub models, and {model} is a folder; leave it unset")
        return Source(path.absolute())
    if (earlier := path.parent / f".{path.name}.saving" / "earlier").is_dir():
        raise CheckpointError(f"a save to {model} was interrupted; the earlier checkpoint is whole in {earlier}")
    if os.path.exists(path):
        raise CheckpointError(
            f"{model} is a file; give the folder with its config and weights. Only a whole model may be a GGUF file"
        )
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise CheckpointError(f"there is no folder {model}; give a model's folder or a Hub name like Qwen/Qwen3.5-4B")
    return _snapshot(model, revision, hub or Hub())


def _snapshot(repository: str, revision: str | None, hub: Hub) -> Source:
    """Offline, the client raises if its list of the model's files shows that some are not cached."""
    import huggingface_hub

    try:
        source = Source(download(repository, revision, _FETCHED_FIRST, hub), repository, hub)
    except _NotAllCached:
        source = Source(download(repository, revision, _NEEDED_TO_RUN, hub), repository, hub, complete=False)
    has_vocabulary = source.has("tokenizer.json") or source.has("tokenizer.model")
    if huggingface_hub.constants.HF_HUB_OFFLINE and has_vocabulary and not source.has("tokenizer_config.json"):
        raise CheckpointError(  # an older cache has no such list
            f"the cached copy of {repository} lacks tokenizer_config.json; start once with a connection, "
            f"or give the folder {source.folder} if the model has none"
        )
    return source


def listed_files(repository: str, revision: str | None, hub: Hub) -> list[str]:
    """With no way to ask the Hub, those that its cache has."""
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(repository, revision=revision, token=hub.token)
    except Exception:  # the client raises its HTTP library's errors too
        folder = download(repository, revision, [], hub)  # which explains any other failure
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


class _NotAllCached(CheckpointError):
    pass


def download(repository: str, revision: str | None, names: Sequence[str], hub: Hub) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import tqdm

    class ByteBars(tqdm):
        """Shows downloads of weights, and not the count of files that are checked at every start."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if "config.json" in names or kwargs.get("unit") != "B" or not log.isEnabledFor(logging.INFO):
                kwargs["disable"] = True
            super().__init__(*args, **kwargs)

    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository,
                revision=revision,
                allow_patterns=list(names),
                tqdm_class=ByteBars,
                cache_dir=hub.cache_dir,
                token=hub.token,
            )
        )
    except errors.GatedRepoError:
        fix = "it is gated, so accept its terms on the Hub and run `hf auth login`"
    except errors.RevisionNotFoundError:
        fix = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "no folder or Hub model has that name; check it, or run `hf auth login` if the model is private"
    except Exception as error:  # the client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if getattr(error, "snapshot_path", None):
            raise _NotAllCached(
                f"can't open {repository}: the Hub can't be reached, and the cache lacks some of its files ({reason}); "
                "start once with a connection"
            ) from None
        fix = f"it is no folder, and the download failed ({reason}); check the name, the connection and the disk"
    raise CheckpointError(f"can't open {brief(repository, 120)}: {fix}")


def read_text(path: Path) -> str:
    return _decoded(_read_bytes(path), path)


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    """An optional file that is absent reads as empty. One that is damaged is an error."""
    if not os.path.lexists(path):
        if required:
            raise missing(path)
        return {}
    return _an_object(_parsed(read_text(path), path), path)


def missing(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is missing; give a model in Hugging Face's safetensors layout")


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"can't read {path}: {error.strerror}") from None


def _decoded(data: bytes, path: Path) -> str:
    """UTF-8, or whichever Unicode encoding an editor saved the file in."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text; save it as UTF-8 or download it again") from None


def _parsed(text: str, path: Path) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); repair it or download it again") from None


def _an_object(content: object, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object; repair it or download it again")
    return content
