"""The finished parts of a quantisation, kept beside its output until that is whole, so that a killed run resumes."""

import contextlib
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...model.base import disk
from ...model.base.errors import CheckpointError
from ...model.weights.int4 import Rounded
from ...model.weights.turns import Turn

Arrays = dict[str, np.ndarray]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def arrays(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        """What was saved under this name, or else what `make` gives, which is then saved."""
        path = self._folder / f"{name}.npz"
        try:
            with open(path, "rb") as file, np.load(file, allow_pickle=False) as saved:
                return dict(saved)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):  # a zip has checksums
            arrays: Any = make()
        with disk.replacing(path, alone=True) as new:
            np.savez(new, **arrays)
        return arrays

    def block(self, name: str, make: Callable[[], dict[str, Rounded]]) -> dict[str, Rounded]:
        def flat() -> Arrays:
            arrays: Arrays = {}
            for tensor, (q, scales, zeros, _, turn) in make().items():
                fields = [q, scales.view(np.uint16), zeros, *([turn.scales, turn.rotation] if turn else [])]
                arrays |= {f"{tensor}/{i}": np.asarray(field) for i, field in enumerate(fields)}
            return arrays

        def rounded(tensor: str) -> Rounded:
            q, scales, zeros, *rest = (saved[f"{tensor}/{i}"] for i in range(5) if f"{tensor}/{i}" in saved)
            turn = Turn(rest[0], int(rest[1])) if rest else None  # type: ignore[arg-type]
            return Rounded(q, scales.view(jnp.bfloat16), zeros, None, turn)

        saved = self.arrays(name, flat)
        return {tensor: rounded(tensor) for tensor in (key[:-2] for key in saved if key.endswith("/0"))}


@contextlib.contextmanager
def open_journal(target: Path, identity: Mapping[str, Any], overwrite: bool) -> Iterator[Journal]:
    """`identity` has all that the result depends on. The journal is deleted when the work succeeds."""
    folder = target.with_name(f".{target.name}.quantizing")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "job.json", "a+") as file:
        if not disk.lock(file):
            raise CheckpointError(f"another process is making {target}; wait for it")
        file.seek(0)
        earlier = {}
        now = json.loads(json.dumps(identity))
        with contextlib.suppress(ValueError, TypeError):
            earlier = dict(json.load(file))
        if changed := [key for key in now if earlier.get(key) != now[key]]:
            if (saved := list(folder.glob("*.npz"))) and earlier and not overwrite:
                raise CheckpointError(
                    f"{folder} has an unfinished run with another {changed[0]}; restore that, or set overwrite"
                )
            for path in saved:
                path.unlink()
            file.truncate(0)
            json.dump(now, file)
            file.flush()
            os.fsync(file.fileno())
        try:
            yield Journal(folder)
        except BaseException:
            if not any(folder.glob("*.npz")):
                shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)
