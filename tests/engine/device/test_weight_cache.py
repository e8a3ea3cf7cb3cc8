"""What a second start on a CPU takes from the cache folder, and the memory that an engine touches."""

import concurrent.futures
import errno
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import tiny
from headrace.engine import OptionError, SamplingParams
from headrace.engine.device import cache_folder, loading, lowering, weight_cache
from headrace.model.backends.native import Native
from headrace.model.base import disk
from headrace.scripts.main import main

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU holds its own copy")
PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """An empty folder of weights, beside the usual kernels. Calling it lists the files."""
    kernels = cache_folder.location() / cache_folder.KERNELS
    kernels.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache_folder.location().mkdir()
    shutil.copytree(kernels, cache_folder.location() / cache_folder.KERNELS, ignore=shutil.ignore_patterns("*.*"))
    return lambda: sorted((cache_folder.location() / cache_folder.WEIGHTS).glob("*"))


@pytest.fixture
def builds(monkeypatch):
    made, build = [], loading._build
    monkeypatch.setattr(loading, "_build", lambda *args: made.append(1) or build(*args))
    return made


def reply(llm):
    (output,) = llm.generate(tiny.prompts(20), PARAMS)[0].outputs
    return output.token_ids, output.logprobs


def held(folder, **options):
    return [
        np.asarray(leaf).tobytes()
        for leaf in jax.tree.leaves(tiny.engine(folder, **options)._engine.weights.models.params)
    ]


def test_a_second_start_maps_its_weights_and_traces_nothing(checkpoint, kept, builds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(cache_folder.LIMIT_VARIABLE, "0")
        expected = reply(tiny.engine(checkpoint("qwen3_5")))
    assert not kept()
    tiny.engine(checkpoint("qwen3_5"))
    monkeypatch.setattr(lowering, "lower", None)
    llm = tiny.engine(checkpoint("qwen3_5"))
    (path,) = kept()
    assert (reply(llm), len(builds), path.stat().st_mode & 0o777) == (expected, 2, 0o600)
    own = [region for region in psutil.Process().memory_maps(grouped=False) if region.path == str(path)]
    address = llm._engine.weights.models.params.embedding.data.unsafe_buffer_pointer()
    assert {region.perms for region in own} == {"r--s"}
    assert any(int(low, 16) <= address < int(high, 16) for low, high in (region.addr.split("-") for region in own))

    norm = np.array(llm.params.norm)
    np.testing.assert_equal(np.asarray(jax.jit(lambda x: x + 1, donate_argnums=0)(llm.params.norm)), norm + 1)


@pytest.mark.slow
def test_programs_that_jaxs_own_cache_has_too_run_in_later_processes(checkpoint, tmp_path):
    """XLA's engine leaves its `admit` there, and a program from there can't be kept again."""
    script = """
import sys, tiny
from headrace.engine.device.programs.admit import Admit
from headrace.engine import SamplingParams
for kernels in sys.argv[2:]:
    llm = tiny.engine(sys.argv[1], kernels=kernels)
    llm._engine.runner.compiler.compile([Admit()])
print(llm.generate([[1, 2]], SamplingParams(temperature=0, max_tokens=1))[0].outputs[0].token_ids)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def start(*kernels):
        command = [sys.executable, "-c", script, checkpoint("llama"), *kernels]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

    expected = start("xla", "native")
    os.truncate(max((tmp_path / "headrace-compiled").iterdir(), key=os.path.getsize), 1000)
    assert start("xla", "native") == start("native") == expected


def test_all_that_shapes_the_weights_is_in_their_key(kept, builds, tmp_path):
    folder = tiny.write(tmp_path / "model", "llama")
    int4 = {"quantization": "int4"}
    ways = [{}, {"dtype": "bfloat16"}, int4, int4 | {"group_size": 32}, int4 | {"keep_dense": "down_proj"}]
    ways += [{"int8_head": True}, {"hf_overrides": {"rms_norm_eps": 0.5}}]
    first = [held(folder, **way) for way in ways]
    assert [held(folder, **way, num_threads=1, max_model_len=64) for way in ways] == first
    assert len(builds) == len(kept()) == len(ways)

    weights = folder / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(0.123).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert held(folder) != first[0]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\xff" * 64)


@pytest.mark.parametrize("damage", [overwrite, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 5000)])
def test_a_damaged_file_is_made_again(checkpoint, kept, builds, damage):
    expected = held(checkpoint("llama"))
    damage(*kept())
    assert held(checkpoint("llama")) == held(checkpoint("llama")) == expected
    assert len(builds) == 2


def test_a_full_disk_costs_only_time(checkpoint, kept, monkeypatch, caplog):
    def fill(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(weight_cache, "_write", fill)
        unkept = held(checkpoint("llama"))
    assert (kept(), "No space left" in caplog.text) == ([], True)
    assert held(checkpoint("llama")) == unkept


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(kept):
    path = weight_cache.place("model", 1)
    script = """
import os, pathlib, sys, numpy
from headrace.engine.device import weight_cache
os.fsync = lambda _: os.kill(os.getpid(), 9)
weight_cache.save(pathlib.Path(sys.argv[1]), [numpy.ones(5, "float32")])
"""
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -9
    (left,) = kept()
    assert weight_cache.load(path, jax.devices()[0]) is None
    with left.open("rb") as writer:
        disk.lock(writer)
        cache_folder.trim()
        assert kept() == [left]
    cache_folder.trim()
    assert not kept()


def test_writers_at_once_each_get_whole_weights(kept):
    path = weight_cache.place("model", 1)
    values = np.arange(1 << 20, dtype=np.float32)

    def start(_):
        weight_cache.save(path, [values])
        return weight_cache.load(path, jax.devices()[0])[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(each, values) for each in pool.map(start, range(8)))
    assert kept() == [path]


def test_the_least_recently_used_gives_way_and_the_command_lists_and_clears(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(cache_folder.LIMIT_VARIABLE, "0.0025")
    lasting = [tmp_path / "headrace" / name for name in ("cards/H100/tuning.json", "kernels/attention-0")]
    for path in lasting:
        path.parent.mkdir(parents=True)
        path.touch()
    a, b, c = (weight_cache.place(f"../{name}", 1) for name in "abc")
    megabyte = [np.ones(250_000, np.float32)]
    for age, path in enumerate((b, a), 1):
        weight_cache.save(path, megabyte)
        os.utime(path, (path.stat().st_mtime + 3 - age, path.stat().st_mtime))
    (mapped,) = weight_cache.load(a, jax.devices()[0])
    weight_cache.save(c, megabyte)
    assert not weight_cache.save(weight_cache.place("large", 1), megabyte * 3)

    assert main(["cache"]) == 0
    heading, *rows = capsys.readouterr().out.splitlines()
    assert ("holds 2 MB" in heading, sorted(row.split()[-1] for row in rows)) == (True, ["a", "c"])
    assert main(["cache", "--clear"]) == 0
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == lasting
    assert np.asarray(mapped).sum() == 250_000
    monkeypatch.setenv(cache_folder.LIMIT_VARIABLE, "lots")
    with pytest.raises(OptionError, match="number of gigabytes"):
        cache_folder.trim()


def test_the_cache_costs_memory_only_where_it_is_written(checkpoint):
    llm = tiny.engine(
        checkpoint("llama"), max_num_seqs=4096, max_num_batched_tokens=4200, kv_cache_memory_bytes=1 << 29
    )
    llm.generate(tiny.prompts(20), PARAMS.clone(max_tokens=1))
    with open("/proc/self/pagemap", "rb") as pagemap:
        for pool in llm._engine.runner._state.cache.layers:
            pages = pool.nbytes // 4096
            pagemap.seek(pool.unsafe_buffer_pointer() // 4096 * 8)
            present = np.frombuffer(pagemap.read(8 * pages), np.uint64) >> np.uint64(63)
            assert pool.nbytes > 64 << 20
            assert 0 < present.sum() * 4096 <= 6 << 20  # a few huge pages


def test_no_result_depends_on_what_the_cache_held_at_first(llm, checkpoint, monkeypatch):
    llm.reset_prefix_cache()
    monkeypatch.setattr(Native, "allocate", lambda _, shape, dtype: jnp.full(shape, np.nan, dtype))
    assert reply(tiny.engine(checkpoint("qwen3_5"))) == reply(llm)
