"""Jobs on a real local Ray cluster."""

import contextlib
import ipaddress
import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tiny
from headrace.engine import BatchError, BatchPredictor, RequestError, SamplingParams, run_batch
from headrace.engine.batch.connection import connected

SETTINGS = SamplingParams(seed=5, max_tokens=40)


def results(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return sorted(map(json.loads, lines), key=lambda result: result["line"])


def test_a_job_survives_a_killed_worker_and_a_killed_driver(checkpoint, llm, tmp_path):
    source, output, expected = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "expected.jsonl"
    lines = [json.dumps({"id": i % 1190, "prompt": "ab" * (1 + i % 7), "n": 1 + i % 2}) for i in range(1200)]
    lines[300], lines[900] = "{broken", '{"prompt": "a", "id": "x", "top_p": 7}'
    source.write_text("\n".join(lines))
    run_batch(llm, source, expected, SETTINGS)
    command = [sys.executable, "-m", "headrace.scripts.main", "batch", f"--input={source}", f"--output={output}"]
    command += [f"--model={checkpoint('qwen3_5')}", "--seed=5", "--max_tokens=40"]
    command += [f"--{name}={value}" for name, value in tiny.OPTIONS.items()]
    on_ray = [*command, "--ray_address=local", "--num_replicas=2"]

    def reach(job, count):
        deadline = time.monotonic() + 300
        while not output.exists() or output.read_bytes().count(b"\n") < count:
            assert job.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)

    @contextlib.contextmanager
    def started(arguments):
        job = psutil.Popen(arguments)
        try:
            yield job
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (job, *job.children(recursive=True)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            job.wait()

    with started(command) as job:  # begun in one process
        reach(job, 50)
    with started(on_ray) as job:
        reach(job, len(results(output)) + 50)
    assert len(results(output)) < 900
    with started(on_ray) as job:
        reach(job, len(results(output)) + 50)
        family = [process for process in job.children(recursive=True) if process.status() != psutil.STATUS_ZOMBIE]
        for connection in (c for process in (job, *family) for c in process.net_connections("tcp")):
            address = ipaddress.ip_address(connection.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in family)
        workers = [process for process in family if "MapBatches(Generate)" in " ".join(process.cmdline())]
        assert len(workers) == 2
        assert len(results(output)) < 1100
        max(workers, key=lambda process: process.cpu_times().user).kill()
        assert job.wait(300) == 1  # some lines are bad
    assert results(output) == results(expected)
    assert subprocess.run(command, check=False).returncode == 1
    assert results(output) == results(expected)


def test_the_predictor_answers_as_a_job_does(checkpoint, llm, tmp_path):
    (tmp_path / "in.csv").write_text("id,question\n7,hi\n8," + "x" * 300)
    run_batch(llm, tmp_path / "in.csv", tmp_path / "out.jsonl", SETTINGS, prompt_column="question", chat=True)
    options = {"prompt_column": "question", "chat": True, "setting_columns": ["n"]}
    predictor = BatchPredictor(checkpoint("qwen3_5"), SETTINGS, **options, **tiny.OPTIONS)
    columns = predictor({"id": np.array([7, 8]), "question": np.array(["hi", "x" * 300])})
    assert columns["generated_text"].tolist() == [results(tmp_path / "out.jsonl")[0]["text"], ""]
    assert (columns["id"].tolist(), columns["error"][0], "no room" in columns["error"][1]) == ([7, 8], "", True)
    columns = predictor({"id": np.array([7, np.nan]), "question": ["hi", "hi"], "n": [2, 1]})
    first, _ = json.loads(columns["details"][0])["choices"]
    assert (first["text"], "id is missing" in columns["error"][1]) == (results(tmp_path / "out.jsonl")[0]["text"], True)
    unseeded = BatchPredictor(checkpoint("qwen3_5"), SamplingParams(max_tokens=9), **tiny.OPTIONS)
    assert len(set(unseeded({"id": [1, 1], "prompt": ["hi", "hi"]})["generated_text"])) == 2
    with pytest.raises(RequestError, match="no column 'id'"):
        predictor({"question": ["hi"]})


def test_a_local_cluster_does_not_start_if_it_cannot_be_kept_quiet(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(BatchError, match="from contacting other machines"), connected("local"):
        pass


def test_a_start_that_fails_half_way_gives_a_message_and_leaves_no_process(monkeypatch):
    before = psutil.Process().children(recursive=True)
    started = []

    def fail(*_, **__):
        started.extend(each for each in psutil.Process().children(recursive=True) if each not in before)
        raise Exception("The raylet exited\nwith a long log")

    monkeypatch.setattr("ray._private.node.Node.start_raylet", fail)
    with pytest.raises(BatchError, match="Ray can't start here: 'The raylet exited'; "), connected("local"):
        pass
    assert started
    assert not any(each.is_running() for each in started)
