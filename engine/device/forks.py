"""JAX's threads and the engine's don't survive a fork, so in the child any call would wait for ever."""

import os

from jax._src import xla_bridge  # JAX has no public way to ask whether it has started

from ...model.base.errors import HeadraceError

_parents: set[int] = set()  # processes that forked after they had started JAX


def _before_fork() -> None:
    if xla_bridge.backends_are_initialized():
        _parents.add(os.getpid())


os.register_at_fork(before=_before_fork)


def refuse_in_forked_child() -> None:
    if _parents and _parents != {os.getpid()}:
        raise HeadraceError(
            "this process was forked from one that had started JAX, which can't run here; start it with "
            "multiprocessing.get_context('spawn') and build the LLM in it, or use threads"
        )
