"""Turns JAX's cache of compiled programs on, in the cache folder."""

import logging
import os

import jax
from jax.experimental.compilation_cache import compilation_cache

from . import cache_folder

log = logging.getLogger("headrace")


def enable() -> None:
    """A process that has chosen its own folder keeps it, and one that has turned the cache off is left alone."""
    if not jax.config.values["jax_enable_compilation_cache"] or jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = cache_folder.location() / cache_folder.PROGRAMS
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiled programs won't be kept: can't make %s (%s); set XDG_CACHE_HOME", folder, error.strerror)
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides at its first compile whether it has a cache
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
