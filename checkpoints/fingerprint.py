"""Tells whether two sets of model files are the same, wherever they are kept."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jax.typing import ArrayLike

from .files import EMBEDDING_FILES, MANIFEST, MORE_TEMPLATES, SMALL_FILES, Source


def fingerprint(source: Source, weights: Iterable[Path] = ()) -> str:
    """A hash of the config and tokenizer files as they were opened, and of every byte of the `weights`."""
    small = source.small_files(*SMALL_FILES, MORE_TEMPLATES)
    hashes = [f"{Path(name).name} {hashlib.sha256(data).hexdigest()}" for name, data in small.items()]
    if not source.has(MANIFEST):  # a manifest has each tensor's checksum
        hashes += [f"{path.name} {sha256_of(path)}" for path in weights]
    return _joined(hashes)


def embedding_fingerprint(source: Source) -> str | None:
    """The same for the files of sentence-transformers, if there are any."""
    files = source.small_files(*EMBEDDING_FILES)
    return _joined(f"{name} {hashlib.sha256(data).hexdigest()}" for name, data in files.items()) if files else None


def _joined(hashes: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(hashes)).encode()).hexdigest()[:32]


def digest(arrays: Iterable[ArrayLike]) -> str:
    """The same for weights in memory, which are read one at a time."""
    whole = hashlib.sha256()
    for array in arrays:
        whole.update(np.ascontiguousarray(array).view(np.uint8).data)
    return whole.hexdigest()[:32]


def sha256_of(path: Path) -> str:
    stored = Path(os.path.realpath(path))
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # the Hub's cache names a large file for its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
