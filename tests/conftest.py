import functools
import os
import signal
from pathlib import Path

import hypothesis
import pytest

# Tests share the user's downloads, keep all else apart from the user's, and share a GPU between workers.
BUILD = Path(__file__).parents[1] / "build"
os.environ.setdefault(
    "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
)
os.environ.update(XDG_CACHE_HOME=str(BUILD / "cache"), XDG_STATE_HOME=str(BUILD / "state"), HEADRACE_CACHE_GB="2")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(BUILD / "jax-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tiny models spend their time compiling, and this halves it. Four CPU devices serve the tests of tensor parallelism.
if "HEADRACE_TEST_OPTIMISED" not in os.environ:
    flags = "--xla_backend_optimization_level=0 --xla_force_host_platform_device_count=4"
    os.environ.setdefault("XLA_FLAGS", flags)

# A background job inherits an ignored SIGINT and hands that on, and the tests of Ctrl-C need it heard.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("oracle", "parity", "seeing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A sweep's first case is in `make test`, and the others are in `make test-slow`."""
    begun = set()
    for item in (item for item in items if item.get_closest_marker("sweep")):
        if item.function in begun:
            item.add_marker("slow")
        begun.add(item.function)


@pytest.fixture(scope="module", autouse=True)
def _room_for_more_programs():
    """Compiled programs are mapped into memory, and XLA aborts at Linux's usual limit of 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 35_000:
        import jax

        jax.clear_caches()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a family's tiny random checkpoint. Tests must not change it."""
    import tiny

    made = {}

    def get(family):
        if family not in made:
            made[family] = tiny.write(tmp_path_factory.mktemp(family), family)
        return made[family]

    return get


@pytest.fixture(scope="session")
def sighted(tmp_path_factory):
    """The same for a family with a vision tower."""
    import seeing

    return functools.cache(lambda family: seeing.write(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def _hybrid(checkpoint):
    import tiny

    return tiny.engine(checkpoint("qwen3_5"))


@pytest.fixture
def llm(_hybrid):
    """One engine for many tests. Each must leave it idle."""
    yield _hybrid
    stats = _hybrid.stats()
    assert (stats.running, stats.waiting, stats.cache_usage) == (0, 0, 0)
    assert not _hybrid.has_unfinished_requests()


@pytest.fixture(scope="session")
def qwen_files():
    """A folder with the chat templates of Qwen's releases, which are not ours to commit."""
    folder = Path(os.environ.get("HEADRACE_QWEN_FILES") or Path(__file__).parents[2] / "shared" / "configs")
    if not folder.is_dir():
        pytest.skip("HEADRACE_QWEN_FILES names no folder")
    return folder


@pytest.fixture(scope="session")
def release_files(qwen_files):
    """The folder beside that one, with `configs/` and `templates/` of other releases."""
    if not (folder := qwen_files.with_name("releases")).is_dir():
        pytest.skip(f"there is no folder {folder}")
    return folder
