"""JAX's cache of compiled programs: where it is, and mending it."""

import contextlib
import logging
import os
import time
import zlib
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from . import cache_folder

log = logging.getLogger("headrace")

_STAMP = "headrace-checked"  # its time is that of the last check
_ZSTD = b"\x28\xb5\x2f\xfd"


def enable() -> None:
    """A process that has chosen its own folder keeps it, and one that has turned the cache off is left alone."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if chosen := jax.config.values["jax_compilation_cache_dir"]:
        _remove_damaged(Path(chosen))
        return
    folder = cache_folder.location() / cache_folder.PROGRAMS
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiled programs won't be kept: can't make %s (%s); set XDG_CACHE_HOME", folder, error.strerror)
        return
    _remove_damaged(folder)
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides at its first compile whether it has a cache
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _remove_damaged(folder: Path) -> None:
    """JAX warns of an entry that it can't read, compiles again, and never replaces it. Each file is checked once."""
    stamp = folder / _STAMP
    began = time.time() - 2  # a file system's clock may be coarse
    with contextlib.suppress(OSError):
        checked = stamp.stat().st_mtime if stamp.exists() else 0
        stamp.open("a").close()  # a folder that can't be written can't be mended
        os.utime(stamp, (checked, checked))
        for path in folder.glob("*-cache"):
            with contextlib.suppress(OSError):
                if path.stat().st_ctime >= checked and not _is_whole(path):
                    log.debug("Compiling %s again, as it is damaged", path)
                    path.unlink()
        os.utime(stamp, (began, began))


def _is_whole(path: Path) -> bool:
    """JAX compresses with zstd where that is installed, and else with zlib."""
    from xopen import xopen

    data = path.read_bytes()
    try:
        if not data.startswith(_ZSTD):
            return bool(zlib.decompress(data))
        with xopen(path, "rb", format="zst", threads=0) as file:
            return bool(file.read())
    except Exception:  # each decompressor has its own
        return False
