"""The command line. Most tests call `main` in this process; those about signals and terminals start real ones."""

import io
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request

import pandas
import pytest
import tiny
from headrace.engine import PoolingParams, RequestError, SamplingParams
from headrace.engine.batch.options import BatchOptions
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.common.request_options import SAMPLING_SETTINGS
from headrace.scripts import chat, console, flags, reading
from headrace.scripts.main import main

COMMAND = [sys.executable, "-m", "headrace.scripts.main"]
SAY_A = ["--temperature=0", '--logit_bias={"65": 100}', "--max_tokens=8"]


@pytest.fixture(scope="module")
def model(checkpoint):
    return [f"--model={checkpoint('qwen3_5')}", *(f"--{name}={value}" for name, value in tiny.OPTIONS.items())]


@pytest.fixture
def run(capsys, caplog, monkeypatch):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        caplog.clear()
        code, captured = main(arguments), capsys.readouterr()
        return code, captured.out, captured.err + caplog.text

    return call


def test_generate(run, model):
    code, out, err = run("generate", *model, *SAY_A, "--prompt=hi")
    assert (code, out) == (0, "AAAAAAAA\n")
    assert all(part in err for part in ("KV cache", "2 tokens in, 8 out", "first token in", "tokens/s", "GB/s"))
    assert run("generate", *model, *SAY_A, "--stop=x,y", "--stop=AAA", "--quiet", stdin=b"hi") == (0, "\n", "")


def test_json_output_equals_the_library(run, model, llm, tmp_path):
    (tmp_path / "flags").write_text("--seed=3\n--n=2\n--max_tokens=5\n--logprobs=1\n")
    arguments = ["--output_format=json", f"--flagfile={tmp_path / 'flags'}", "--system=Be brief."]
    _, out, _ = run("chat", *model, *arguments, stdin="é {{ x }}\r\n".encode("utf-8-sig"))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "é {{ x }}"}]
    (expected,), result = llm.chat(messages, SamplingParams(seed=3, n=2, max_tokens=5)), json.loads(out)
    assert result["prompt"] == expected.prompt
    assert [output["token_ids"] for output in result["outputs"]] == [output.token_ids for output in expected.outputs]


def test_reasoning_goes_to_stderr(run, model):
    form = '--response_format={"type": "json_schema", "json_schema": {"schema": {"const": 1}}}'
    _, out, err = run("chat", *model, *SAY_A, "--prompt=hi", "--enable_thinking", "--thinking_token_budget=3", form)
    assert out == "1\n"
    assert "AAA\n" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["genrate"], "is not a command"),
        (["generate", "--prompt", "two", "words"], "stray word 'words'"),
        (["generate", "--ignore_eos", "false"], "--flag=false"),
        (["generate", "--max-token=3"], "did you mean --max_tokens"),
        (["generate", "--input=x"], "not a flag of this command"),
        (["generate", "--top_k=many"], "--top_k"),
        (["generate", "--logit_bias={"], "not JSON"),
        (["generate", "--flagfile=/absent"], "absent"),
        (["generate", "--prompt=a", "--top_p=2"], "top_p=2"),
        (["generate", "--prompt=a", "--dtype=int8"], "bfloat16"),
        (["generate", "--prompt=a", "--logprobs=1"], "--output_format=json"),
        (["generate", "--prompt=a", "--model=/absent"], "no folder"),
        (["generate", "--prompt=a", "--random_weights", "--gpu_memory_utilization=0.001"], "not enough memory"),
        (["chat", "Why is it?"], '--prompt="a b"'),
        (["chat", "a/b", "c/d"], "stray word 'c/d'"),
        (["cache", "clear"], "write --clear"),
        (["chat"], "the prompt is empty"),
        (["batch", "--input=x"], "--output"),
    ],
)
def test_bad_input_gets_one_message(run, arguments, message):
    code, out, err = run(*arguments)
    assert (code, out, err.count("error:")) == (2, "", 1)
    assert message in err


def test_every_setting_is_a_flag(run):
    _, out, _ = run("batch", "--help")
    for name in (*EngineOptions.model_fields, *SAMPLING_SETTINGS, *BatchOptions.model_fields):
        assert f"--{name}\n" in out.replace("[no]", "")


def test_help_begins_with_the_common_flags(run):
    _, out, _ = run("chat", "--help")
    first = re.findall(r"^  --(\w+)", out.partition("Other flags:")[0], re.MULTILINE)
    assert first == ["model", "prompt", "image", "system", "quantization", "temperature", "max_tokens"]


def test_the_model_may_stand_alone_and_is_planned_for_one_prompt(run, checkpoint):
    code, out, err = run("generate", "--prompt", "hi", str(checkpoint("llama")), *SAY_A, "--max_model_len=32")
    assert (code, out, "max_num_seqs=1," in err) == (0, "AAAAAAAA\n", True)


def test_the_status_line_counts_the_start(run, model, monkeypatch):
    monkeypatch.setattr("headrace.scripts.stopwatch.seconds", lambda: 90)
    assert "first token in 90.00 s (" in run("generate", *model, "--prompt=hi", "--max_tokens=1")[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flagfile_takes_a_space_for_the_equals_sign(tmp_path, encoding):
    (tmp_path / "more").write_text("--top_k\n3\n")
    lines = [
        "# a comment",
        "--max-tokens 5",
        "  --system Be --very brief. ",
        "--stop ' a '",
        "--stop=b c",
        "",
        "--quiet",
    ]
    lines += ['--logit_bias {"1": 2}', "--ignore_eos false", f"--flagfile {tmp_path / 'more'}"]
    (tmp_path / "flags").write_bytes("\r\n".join(lines).encode(encoding))
    values = flags.new_flags()
    chat.define(values)
    flags.parse(values, ["--flagfile", str(tmp_path / "flags"), "--prompt", "--flagfile=text"])
    expected = {"max_tokens": 5, "stop": [" a ", "b c"], "logit_bias": {"1": 2}, "ignore_eos": False, "top_k": 3}
    assert flags.given(values, SamplingParams) == expected
    assert (values.system, values.quiet, values.prompt) == ("Be --very brief.", True, "--flagfile=text")


@pytest.mark.parametrize(
    ("line", "message"), [("--system hi --quiet", "two flags"), ("--flagfile={}", "includes itself")]
)
def test_a_bad_flagfile(run, tmp_path, line, message):
    (tmp_path / "flags").write_text(line.format(tmp_path / "flags"))
    code, _, err = run("chat", f"--flagfile={tmp_path / 'flags'}")
    assert (code, message in err) == (2, True)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_piped_text_goes_before_the_prompt(run, model, command):
    arguments = [command, *model, "--max_tokens=1", "--output_format=json", "--prompt=Summarise"]
    assert "one\ntwo\n\nSummarise" in json.loads(run(*arguments, stdin=b"one\r\ntwo\r\n")[1])["prompt"]
    assert "one" not in json.loads(run(*arguments, "--nostdin", stdin=b"one")[1])["prompt"]


def test_the_stdin_that_nohup_leaves_is_empty(monkeypatch):
    with open(os.open(os.devnull, os.O_WRONLY)) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert reading.read_stdin() == ""


def test_a_silent_stdin_is_left_behind_and_late_text_is_an_error(monkeypatch, caplog):
    monkeypatch.setattr(console, "_STDIN_WAIT", 0)
    values = flags.new_flags()
    console.define(values)
    flags.parse(values, ["--prompt=hi"])
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        with console.prompt_of(values) as text:
            assert (text, "without stdin" in caplog.text) == ("hi", True)
        with pytest.raises(RequestError, match="too late"), console.prompt_of(values):
            pipe.write(b"x")
        values.stdin = True
        threading.Timer(0.1, lambda: (pipe.write(b"slow"), pipe.close())).start()
        with console.prompt_of(values) as text:
            assert text == "slow\n\nhi"


def test_a_server_is_compiled_before_it_listens_and_drains_on_sigterm(model, run):
    server = subprocess.Popen([*COMMAND, "serve", *model, "--port=0"], stderr=subprocess.PIPE, text=True)
    try:
        url = next(line for line in server.stderr if "Serving" in line).split()[-1]
        code, _, err = run("serve", *model, f"--port={urllib.parse.urlsplit(url).port}")
        assert (code, "can't listen" in err) == (2, True)

        def compiles():
            with urllib.request.urlopen(url.replace("/v1", "/metrics")) as response:
                return [line for line in response if line.startswith(b"headrace:compiles_total")]

        before, body = compiles(), {"prompt": "a" * 99, "max_tokens": 150, "ignore_eos": True, "n": 8, "stream": True}
        with urllib.request.urlopen(f"{url}/completions", json.dumps(body).encode()) as response:
            response.readline()
            assert compiles() == before != []
            server.terminate()
            assert response.read().count(b'"finish_reason": "length"') == 8
        assert server.wait(60) == 0
    finally:
        server.kill()


def test_check_and_the_exit_code(run, model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"prompt": "' + "a" * 300 + '"}\n')
    files = [f"--input={tmp_path / 'in.jsonl'}", f"--output={tmp_path / 'out.jsonl'}", "--max_tokens=2"]
    code, out, _ = run("batch", *model, *files, "--check")
    assert (code, out[:8], (tmp_path / "out.jsonl").exists()) == (1, "line 2: ", False)
    assert "the prompt has 300 tokens, " in out
    for _ in range(2):
        code, _, err = run("batch", *model, *files)
        assert code == 1
        assert "1 succeeded, 1 failed" in err
    assert "KV cache" not in err  # a finished job loads no weights


def test_a_slow_pipe_gets_its_results_as_it_goes(model):
    arguments = [*COMMAND, "batch", *model, *SAY_A, "--input=-", "--output=-"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for name in "ab":
            print(json.dumps({"id": name, "prompt": "x"}), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == name
        process.terminate()
        assert process.wait() == 143


@pytest.fixture
def long_job(run, model, tmp_path):
    """The command for a job, its output, and what an undisturbed run writes there."""
    rng, output = random.Random(0), tmp_path / "out.jsonl"
    lines = [{"prompt": "x" * rng.randint(1, 9), "max_tokens": rng.randint(5, 40)} for _ in range(1200)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    arguments = ["batch", *model, f"--input={tmp_path / 'in.jsonl'}", "--seed=1", "--ordered"]
    assert run(*arguments, f"--output={tmp_path / 'whole.jsonl'}")[0] == 0
    return [*arguments, f"--output={output}"], output, (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.slow
def test_a_job_survives_signals_and_a_full_disk(run, long_job):
    arguments, output, expected = long_job
    rng, size = random.Random(0), lambda: output.stat().st_size if output.exists() else 0
    script = "import sys; from headrace.scripts.main import main; sys.exit(main())"
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        goal = size() + rng.randint(1, len(expected) // 20)
        with subprocess.Popen([sys.executable, "-c", script, *arguments], stderr=subprocess.PIPE, text=True) as process:
            while size() < goal:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.005)
            process.send_signal(number)
            if number != signal.SIGKILL:
                assert "the same command resumes" in process.stderr.read()
                assert process.wait() == 128 + number
                assert output.read_bytes().endswith(b"}\n")

    # Past this limit the system fails a write half way, as a full disk does. With -B, no .pyc file is cut short.
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size() + 5000},) * 2)"
    full = subprocess.run(
        [sys.executable, "-B", "-c", f"{limit}; {script}", *arguments], capture_output=True, text=True, check=False
    )
    assert (full.returncode, "Traceback" in full.stderr) == (2, False)
    assert "results are kept" in full.stderr

    assert size() < len(expected)
    assert run(*arguments)[0] == 0
    assert output.read_bytes() == expected


def test_tables_from_the_command_line(run, model, llm, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,hi\n1,ho\n")
    (tmp_path / "schema.json").write_text('{"properties": {"n": {"const": 5}}, "const": {"n": 5}}')
    given = [*model, f"--input={tmp_path / 'in.csv'}", "--prompt_column=text", "--overwrite"]
    output = f"--output={tmp_path / 'out.parquet'}"
    assert run("batch", *given, output, "--check")[0] == 0
    assert run("batch", *given, output, "--choices=a,b", "--choices=c")[0] == 0
    assert pandas.read_parquet(tmp_path / "out.parquet").filter(like="probability").shape == (2, 3)
    assert run("batch", *given, output, f"--json_schema={tmp_path / 'schema.json'}")[0] == 0
    assert pandas.read_parquet(tmp_path / "out.parquet")["n"].tolist() == [5, 5]
    assert run("embed", *given, output, "--pooling_type=mean")[0] == 0
    (expected,) = llm.embed("ho", pooling_params=PoolingParams(pooling_type="mean"))
    assert pandas.read_parquet(tmp_path / "out.parquet")["embedding"][1].tolist() == expected.outputs.embedding
    assert "--temperature is not a flag" in run("embed", *given, output, "--temperature=0")[2]
