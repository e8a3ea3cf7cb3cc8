"""A digest of the code that makes programs and lays out weights, so that nothing cached outlives a change to it."""

import hashlib
from pathlib import Path

_FOLDERS = "model", "checkpoints", "engine"
_FILES = sorted(path for folder in _FOLDERS for path in (Path(__file__).parents[2] / folder).rglob("*.py"))
# Taken on import, as the files may be edited while this process goes on with the old code.
SOURCES = hashlib.sha256(repr([path.read_bytes() for path in _FILES]).encode()).hexdigest()
