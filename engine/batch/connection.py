"""Starts a Ray cluster, or joins one, for the length of a job."""

import contextlib
import logging
import os
import pkgutil
import signal
import uuid
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

import psutil

from ...model.base.errors import BatchError, brief
from ..common.interrupts import uninterrupted

_API_SERVER = "ray._private.node.Node.start_api_server"  # no option turns it off, so setup.cfg bounds Ray's version
_MARK = "HEADRACE_RAY_CLUSTER"  # in the environment of each process of a local cluster
_EXIT_SECONDS = 5


@contextlib.contextmanager
def connected(address: str) -> Iterator[ModuleType]:
    """Gives the `ray` module. A `local` cluster listens on loopback alone, contacts no one, and ends with the job."""
    if address == "local":  # Ray reads these when it is imported
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    else:
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")  # each waits 40 s for an address, and it has 20
    import ray
    import ray.data

    handler = signal.getsignal(signal.SIGTERM)
    with _leaving_no_process():
        try:
            _init(ray, address)
            signal.signal(signal.SIGTERM, handler)  # Ray's own would exit in the middle of a write
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            context.target_max_block_size = None  # or results would wait for more to fill a block
            yield ray
        finally:
            ray.shutdown()


def _init(ray: ModuleType, address: str) -> None:
    settings: dict[str, object] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    with contextlib.ExitStack() as stack:
        if address == "local":
            settings |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
            stack.enter_context(_without_api_server(ray.__version__))
        try:
            ray.init(address=address, **settings)
        except Exception as error:  # Ray raises many kinds, Exception itself among them
            reason = brief(str(error).strip().partition("\n")[0] or type(error).__name__, 300)
            if address != "local":
                raise BatchError(
                    f"can't use Ray at {address}: {reason}; start it, or set ray_address to local"
                ) from None
            fix = "put that right"
            if "AF_UNIX" in str(error):
                fix = "set RAY_TMPDIR to a folder with a short path"
            raise BatchError(f"Ray can't start here: {reason}; {fix}, or leave ray_address unset") from None


def _without_api_server(version: str) -> contextlib.AbstractContextManager[object]:
    """With the dashboard off, Ray's API server only asks the cloud's metadata service for usage statistics."""
    try:
        pkgutil.resolve_name(_API_SERVER)
    except (ImportError, AttributeError):
        raise BatchError(
            f"headrace can't keep a local cluster of Ray {version} from contacting other machines; "
            "install the version that the extra `ray` names, or start Ray yourself and set ray_address to auto"
        ) from None
    return mock.patch(_API_SERVER)


@contextlib.contextmanager
def _leaving_no_process() -> Iterator[None]:
    """Ray forgets those of a start that failed. Some are orphans by then, so they are known by their environment."""
    mark = uuid.uuid4().hex
    os.environ[_MARK] = mark
    try:
        yield
    finally:
        with uninterrupted():
            del os.environ[_MARK]
            left = [
                each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == mark
            ]
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(left, _EXIT_SECONDS)
