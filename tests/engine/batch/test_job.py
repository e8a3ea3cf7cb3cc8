"""Jobs through `run_batch`: what lines may say, and what resuming accepts."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import jax.numpy as jnp
import openai.types
import openai.types.chat
import pytest
import tiny
from headrace.checkpoints.files import Source
from headrace.checkpoints.fingerprint import fingerprint
from headrace.engine import BatchError, OptionError, RequestError, SamplingParams, check_batch, run_batch
from headrace.engine.batch import cluster, store
from headrace.engine.device import precision

SEEDED = SamplingParams(seed=7, max_tokens=6)
LINES = [{"id": f"q{i}", "prompt": "ab" * (1 + i % 5), "max_tokens": 9 - i % 7} for i in range(20)]
HELLO = [{"role": "user", "content": "hi"}]


class Files:
    def __init__(self, llm, folder):
        self.llm, self.input, self.output = llm, folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))

    def run(self, lines=None, params=SEEDED, **options):
        if lines is not None:
            self.write(lines)
        self.summary = run_batch(self.llm, self.input, self.output, params, **{"ordered": True} | options)
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def job(llm, tmp_path):
    return Files(llm, tmp_path)


def test_plain_lines(job, llm):
    first, second, third = job.run(
        [
            {"id": "a", "prompt": "hi", "temperature": 0, "topic": {"x": [1]}, "text": "mine", "score": float("nan")},
            {"messages": HELLO, "seed": 3, "n": 2, "max_tokens": None, "logprobs": 1},
            {
                "id": 2.0**40,
                "prompt_token_ids": [1],
                "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 5}}},
            },
        ]
    )
    (expected,) = llm.generate("hi", SamplingParams(temperature=0, max_tokens=6))[0].outputs
    assert first == {
        "id": "a",
        "text": expected.text,
        "finish_reason": "length",
        "stop_reason": None,
        "usage": {"prompt_tokens": 2, "completion_tokens": 6, "total_tokens": 8},
        "topic": {"x": [1]},
        "input_text": "mine",
        "score": None,
        "line": 1,
        "input_digest": first["input_digest"],
    }
    outputs = llm.chat(HELLO, SamplingParams(seed=3, n=2, max_tokens=6, logprobs=1))[0].outputs
    assert (second["id"], [choice["text"] for choice in second["choices"]]) == (2, [o.text for o in outputs])
    assert sum(entry["logprob"] for entry in second["logprobs"]) == pytest.approx(
        outputs[0].cumulative_logprob, abs=1e-3
    )
    assert (third["id"], third["text"]) == (2**40, "5")


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **body}}


def test_openai_lines(job, llm):
    chat, text, bad, broken = job.run(
        [
            request(
                "c",
                "/v1/chat/completions",
                messages=HELLO,
                max_completion_tokens=3,
                max_tokens=9,
                logprobs=True,
                top_logprobs=2,
                stream=False,
            ),
            request("t", "/v1/completions", prompt=["a", [98]], n=2, seed=1, logprobs=1, ignore_eos=True),
            request("e", "/v1/moderations", input="a"),
            "{",
        ],
        SamplingParams(seed=7),  # with no seed, the first reply now and then ends early
    )
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("c", None, 200)
    reply = openai.types.chat.ChatCompletion.model_validate(chat["response"]["body"])
    assert [len(token.top_logprobs) for token in reply.choices[0].logprobs.content] == [2, 2, 2]
    completion = openai.types.Completion.model_validate(text["response"]["body"])
    expected = llm.generate(["a", "b"], SamplingParams(n=2, seed=1, max_tokens=16, ignore_eos=True))
    assert [choice.text for choice in completion.choices] == [o.text for r in expected for o in r.outputs]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (2, 64)
    for result in (bad, broken):
        assert result["response"]["status_code"] == 400
        assert result["error"]["message"].startswith(f"line {result['line']}: ")


BAD_LINES = [
    ("not json", "not valid JSON"),
    ({"id": "good", "prompt": "a"}, "already that of line 1"),
    ({"id": [1], "prompt": "a"}, "text or a whole number"),
    ({"question": "a"}, "no prompt"),
    ({"prompt": ""}, "empty"),
    ({"prompt": 5}, "must be text"),
    ({"prompt": "a" * 300}, "300 tokens"),
    ({"prompt": "a", "messages": HELLO}, "exactly one"),
    ({"prompt": "a", "temperature": "hot"}, "temperature"),
    ({"prompt": "a", "best_of": 2}, "best_of=2 is not implemented"),
    ({"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
    ({"prompt": "a", "structured_outputs": {"regex": "("}}, "can't be enforced"),
    ({"prompt": "a", "response_format": {"type": "yaml"}}, "response_format"),
    (request("x", "/v1/completions", prompt="a", top_q=1), "top_q"),
    (request("y", "/v1/chat/completions", messages=HELLO, stream=True), "stream"),
]


def test_a_bad_line_fails_alone_and_check_finds_it(job, checkpoint, monkeypatch):
    results = job.run([{"id": "good", "prompt": "a"}, *(line for line, _ in BAD_LINES), {"prompt": "b"}])
    assert (job.summary.succeeded, job.summary.failed) == (2, len(BAD_LINES))
    for number, (result, (_, cause)) in enumerate(zip(results[1:-1], BAD_LINES, strict=True), start=2):
        assert result["line"] == number
        assert cause in result["error"]["message"]
    assert [result["id"] for result in results].count("good") == 1
    monkeypatch.setattr("safetensors.safe_open", None)
    assert check_batch(checkpoint("qwen3_5"), job.input, SEEDED, max_model_len=256) == results[1:-1]


def test_tables_and_templates(job):
    expected = job.run(
        [
            {
                "id": 1,
                "messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "{b} {n}=2"}],
                "top_p": 0.5,
            }
        ]
    )
    job.input = job.input.with_suffix(".csv")
    job.input.write_text("Export\n A ;N;Top P;Stop\n{b};2;0,5;\n")
    (result,) = job.run(template="{a} {{n}}={n}", chat=True, system="s", setting_columns="top_p,stop", overwrite=True)
    assert (result["id"], result["text"], result["usage"]) == (1, expected[0]["text"], expected[0]["usage"])
    assert (result["A"], result["N"]) == ("{b}", "2")
    (result,) = job.run(prompt_column="n", id_column="a", overwrite=True)
    assert (result["id"], result["usage"]["prompt_tokens"]) == ("{b}", 1)


def test_reasoning_in_results(job):
    line = {"messages": HELLO, "logit_bias": {"65": 100}}
    results = job.run(
        [line | {"thinking_token_budget": 2}, line, line | {"enable_thinking": False}], enable_thinking=True
    )
    assert [(r.get("reasoning"), r["text"], r.get("reasoning_truncated")) for r in results] == [
        ("AA", "AAA", False),
        ("AAAAAA", "", True),
        (None, "AAAAAA", None),
    ]


def texts(results):
    return {result["id"]: result["text"] for result in results}


def test_a_lines_draws_depend_on_the_seed_and_its_id_alone(job):
    lines = [line | {"prompt": "a", "max_tokens": 9} for line in LINES]
    whole = texts(job.run(lines))
    assert len(set(whole.values())) == 20
    shards = [texts(job.run(lines[::-1], num_shards=3, shard_index=i, overwrite=True)) for i in range(3)]
    assert [len(shard) for shard in shards] == [7, 7, 6]
    assert shards[0] | shards[1] | shards[2] == whole
    for params in (SEEDED.clone(seed=8), SEEDED.clone(seed=None)):
        assert texts(job.run(lines, params, overwrite=True)) != whole


def test_resuming_from_any_cut(job):
    whole = job.run(LINES, ordered=False)
    data, expected = job.output.read_bytes(), sorted(whole, key=lambda result: result["line"])
    assert whole != expected
    ends = [i + 1 for i, byte in enumerate(data) if byte == 10]
    holed = data[: ends[3] + 5] + bytes(ends[5] - ends[3]) + data[ends[5] + 5 :]  # as a power cut can leave it
    for damaged, kept in (
        (data[:9], 0),
        (data[: ends[4] - 1], 4),
        (data[: ends[4]], 5),
        (holed, 17),
        (data + bytes(99), 20),
    ):
        job.output.write_bytes(damaged)
        assert job.run() == expected
        assert (job.summary.resumed, job.summary.succeeded) == (kept, 20)
    assert sorted(path.name for path in job.output.parent.iterdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.state"]


def test_the_input_may_grow_or_be_saved_anew(job):
    before = job.run(LINES[:5])
    job.input.write_text(json.dumps([dict(reversed(line.items())) for line in LINES], indent=1), "utf-16")
    assert job.run()[:5] == before
    assert (job.summary.resumed, job.summary.succeeded) == (5, 20)


def test_failed_lines_can_be_mended(job):
    expected = job.run(LINES)
    job.run([LINES[0], "oops", *LINES[2:]], overwrite=True)
    with pytest.raises(BatchError, match=r"line 2 .*retry_failed"):
        job.run(LINES)
    assert job.run(retry_failed=True) == expected
    assert (job.summary.resumed, job.summary.failed) == (19, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": SEEDED.clone(top_k=5)}, "top_k was unset and is now 5"),
        ({"params": SEEDED.clone(seed=8)}, "seed was 7"),
        ({"chat": True}, "chat"),
        ({"num_shards": 2}, "num_shards"),
        ({"lines": [*LINES[:4], LINES[4] | {"note": 1}, *LINES[5:]]}, "line 5 "),
        ({"lines": LINES[:3]}, "line 4 "),
        ({"lines": LINES[::-1]}, "line 1 "),
    ],
)
def test_a_changed_job_is_refused_and_nothing_is_touched(job, change, message):
    job.run(LINES[:5])
    data = job.output.read_bytes().split(b"\n", 1)
    job.output.write_bytes(before := data[0] + b"\n" + data[1].split(b"\n", 1)[1] + b'{"half')
    with pytest.raises(BatchError, match=message):
        job.run(**change)
    assert job.output.read_bytes() == before


def test_the_model_is_known_by_its_content(job, checkpoint, tmp_path):
    job.run(LINES[:2])
    moved = Path(shutil.copytree(checkpoint("qwen3_5"), tmp_path / "moved"))
    job.llm = tiny.engine(moved, max_num_seqs=2)
    assert len(job.run()) == 2
    tensors = tiny.load(moved)
    tensors["lm_head.weight"][100, 3] += 1
    tiny.save(moved, tensors)
    assert (len(job.run(LINES[:3])), job.summary.resumed) == (3, 2)  # on the weights that it has had all along
    job.llm = tiny.engine(moved)
    with pytest.raises(BatchError, match="model was"):
        job.run()


def test_a_job_records_the_weights_that_ran_and_not_what_the_folder_holds_now(job, checkpoint, tmp_path):
    folder = Path(shutil.copytree(checkpoint("qwen3_5"), tmp_path / "model"))
    job.llm = tiny.engine(folder)
    tiny.save(folder, {name: 2 * weight for name, weight in tiny.load(folder).items()})
    job.run(LINES[:1])
    assert (len(job.run(LINES[:2])), job.summary.resumed) == (2, 1)
    job.llm = tiny.engine(folder)
    with pytest.raises(BatchError, match="model was"):
        job.run(LINES[:3])


def test_other_files_are_never_overwritten(job):
    job.write(LINES[:1])
    job.output.write_text("precious")
    with pytest.raises(BatchError, match="overwrite"):
        job.run()
    with pytest.raises(BatchError, match="is the input"):
        run_batch(job.llm, job.input, job.input, overwrite=True)
    with pytest.raises(BatchError, match="No such file"):
        run_batch(job.llm, job.input.with_name("absent.jsonl"), job.output, overwrite=True)
    assert job.output.read_text() == "precious"
    assert len(job.run(overwrite=True)) == 1
    job.output.write_text('{"another": "program"}\n')
    with pytest.raises(BatchError, match="no result of this job"):
        job.run()


def test_state_files(job):
    job.run(LINES[:1])
    state = job.output.with_name("out.jsonl.state")
    for content, message in (('{"format_version": 2}', "upgrade"), ("{", "damaged"), ("[]", "damaged")):
        state.write_text(content)
        with pytest.raises(BatchError, match=message):
            job.run()


def test_a_job_of_format_version_1_resumes(job):
    """These bytes are what users have on disk. They must open in every later release."""
    job.output.write_text('{"id": "q0", "text": "kept", "line": 1, "input_digest": "7f7e98b0e2677360"}\n')
    state = {"dtype": "float32", "max_model_len": 256, "seed": 7, "max_tokens": 6}
    source = job.llm._opened.checkpoint.source
    state["model"] = fingerprint(source, [source.folder / "model.safetensors"])
    tiny.write_json(job.output.with_name("out.jsonl.state"), {"format_version": 1, "job": state})
    assert [result["text"] == "kept" for result in job.run(LINES[:2])] == [True, False]


def test_the_fingerprint_of_format_version_1(tmp_path):
    for name in ("config.json", "tokenizer.json", "model.safetensors", "README.md"):
        (tmp_path / name).write_text(name)
    assert fingerprint(Source(tmp_path), [tmp_path / "model.safetensors"]) == "70635b91a39af4959fe1fbca2c60cf32"


def test_two_jobs_cannot_write_one_file(job):
    other = store.Store(str(job.output), {}, overwrite=False, retry_failed=False)
    with pytest.raises(BatchError, match="another job"):
        job.run(LINES[:1], overwrite=True)
    other.close()
    assert len(job.run()) == 1


def test_lines_before_damage_are_finished(job):
    job.input.write_text(json.dumps(LINES[:3])[:-9])
    with pytest.raises(BatchError, match="cut short"):
        job.run()
    assert len(job.run(LINES[:3])) == 3
    assert job.summary.resumed == 2


def test_settings_that_would_fail_every_line_are_refused_at_once(job):
    job.write(LINES)
    for options in ({"shard_index": 1}, {"template": "no column"}, {"encoding": "klingon"}, {"orderd": True}):
        with pytest.raises(OptionError, match=next(iter(options))):
            job.run(**options)
    with pytest.raises(RequestError, match="can't be enforced"):
        job.run(params=SamplingParams(structured_outputs={"regex": "("}))
    assert not job.output.exists()


def test_prompt_logprobs_reach_the_result(job, llm):
    (result,) = job.run([{"prompt": "ab", "prompt_logprobs": 0, "max_tokens": 0}])
    expected = {"logprob": pytest.approx(llm.score("a", "b")[0].logprob, abs=1e-4), "decoded_token": "b"}
    assert result["prompt_logprobs"] == [None, {"98": result["prompt_logprobs"][1]["98"] | expected}]


def test_cells_that_could_be_misread_are_refused(checkpoint, tmp_path):
    turn = '"[{""role"": ""User"", ""content"": ""a""}]"'
    (tmp_path / "in.csv").write_text(
        f"messages,max_tokens,temperature\n{turn.lower()},1.000,\n{turn},,\n{turn.lower()},1.0,1.000"
    )
    failed = check_batch(checkpoint("qwen3_5"), tmp_path / "in.csv", setting_columns="max_tokens,temperature")
    first, second = (result["error"]["message"] for result in failed)
    assert ("max_tokens='1.000'" in first, "the role 'User'" in second) == (True, True)


def test_lines_that_a_closed_engine_dropped_run_on_resume(job, llm, checkpoint, monkeypatch):
    expected = job.run(LINES[:6])
    job.llm = tiny.engine(checkpoint("qwen3_5"))
    append = store.Store.append
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="closed"):
        patch.setattr(store.Store, "append", lambda *arguments: append(*arguments) or job.llm.close())
        job.run(overwrite=True)
    assert "abort" not in job.output.read_text()
    with job.output.open("a") as file:  # as release 0.1.0 left it
        done = {json.loads(line)["id"] for line in job.output.read_text().splitlines()}
        print(json.dumps(next(r for r in expected if r["id"] not in done) | {"finish_reason": "abort"}), file=file)
    job.llm = llm
    assert job.run() == expected


def test_a_job_knows_weights_that_were_swapped_in(job, checkpoint, monkeypatch):
    job.llm = tiny.engine(checkpoint("qwen3_5"))
    first, second = ({name: w * by for name, w in tiny.load(checkpoint("qwen3_5")).items()} for by in (2, 3))
    job.run(LINES[:1])
    job.llm.update_weights(first)
    with pytest.raises(BatchError, match="weights was"):
        job.run(LINES[:2])
    job.run(overwrite=True)
    job.llm.update_weights(second)
    with pytest.raises(BatchError, match="weights was"):
        job.run(LINES[:3])
    job.llm.update_weights(first)
    assert (len(job.run()), job.summary.resumed) == (3, 2)
    monkeypatch.setattr(store.Store, "append", lambda *_: job.llm.update_weights(second))
    with pytest.raises(BatchError, match="update_weights was called during the job"):
        job.run(LINES)


def test_a_job_knows_what_dtype_auto_chose(job, checkpoint, monkeypatch):
    job.llm = tiny.engine(checkpoint("qwen3_5"), dtype="auto")
    job.run(LINES[:1])
    choose = precision.choose_format
    with monkeypatch.context() as patch:  # as it does with less memory
        patch.setattr(precision, "choose_format", lambda *a: dataclasses.replace(choose(*a), dtype=jnp.bfloat16))
        job.llm = tiny.engine(checkpoint("qwen3_5"), dtype="auto")
    with pytest.raises(BatchError, match=r"dtype was 'float32' and is now 'bfloat16'; set dtype=float32"):
        job.run(LINES[:2])
    job.llm = tiny.engine(checkpoint("qwen3_5"), dtype="float32")
    assert (len(job.run()), job.summary.resumed) == (2, 1)


def test_columns_named_for_settings_may_be_data(job, caplog):
    (expected,) = job.run([{"prompt": "a", "max_tokens": 2}])
    job.input = job.input.with_suffix(".csv")
    job.input.write_text("prompt,temperature,suffix,max_tokens\na,37.5,Jr,2\n")
    (result,) = job.run(overwrite=True)
    assert (result["usage"]["completion_tokens"], result["temperature"]) == (6, "37.5")
    assert "setting_columns" in caplog.text
    (result,) = job.run(overwrite=True, setting_columns="Max Tokens")
    assert (result["text"], result["suffix"], result["max_tokens"]) == (expected["text"], "Jr", "2")
    for none in ([], [""]):
        assert job.run(overwrite=True, setting_columns=none)[0]["usage"]["completion_tokens"] == 6
    with pytest.raises(OptionError, match="did you mean temperature"):
        job.run(setting_columns=["temperatur"])


def test_a_line_with_no_id_never_takes_anothers(job):
    lines = [{"prompt": "a"}, {"id": 1, "prompt": "a"}, {"id": "4", "prompt": "a"}, {"prompt": "a"}, {"prompt": "a"}]
    assert [result["id"] for result in job.run(lines)] == ["row-1", 1, "4", "row-4", 5]
    assert job.summary.failed == 0


def test_an_appended_line_cannot_take_the_number_of_a_finished_one(job):
    job.run([{"prompt": "a"}])
    first, second = job.run([{"prompt": "a"}, {"id": "1", "prompt": "b"}])
    assert (first["id"], second["id"]) == (1, None)
    assert "already that of a result" in second["error"]["message"]


def test_lines_that_only_look_like_something_else(job):
    (expected,) = job.run([{"prompt": "hi"}])
    assert job.run([{"prompt": "hi", "tools": []}], overwrite=True)[0]["text"] == expected["text"]
    page = {"url": "/a", "body": "hi", "Stars (1-5)": 4, "turns": [{"a": "b"}]}
    assert job.run([page], template="{body}", overwrite=True)[0]["text"] == expected["text"]
    assert job.run([page | {"custom_id": 1}], template="{body}", overwrite=True)[0]["text"] == expected["text"]


def test_a_tool_template_is_part_of_the_fingerprint(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    seen = set()
    for text in ("a", "b"):
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(text)
        seen.add(fingerprint(Source(tmp_path)))
    assert len(seen) == 2


def test_common_data_sets(job, caplog):
    (expected,) = job.run([{"messages": HELLO}])
    caplog.clear()  # an engine's first conversation brings a warning
    same = lambda result: (result["text"], result["usage"]) == (expected["text"], expected["usage"])  # noqa: E731
    assert same(*job.run([{"conversations": [{"from": "human", "value": "hi"}]}], overwrite=True))
    assert same(*job.run([{"prompt": "", "messages": HELLO, "tools": [], "stop": ""}], overwrite=True))
    for turns, template in ((["hi", "no"], "{turns[0]}"), ('[{"a": "hi"}]', "{turns[-1][a]}")):
        assert same(*job.run([{"turns": turns}], template=template, chat=True, overwrite=True))
    assert not caplog.records
    (result,) = job.run(template=r"{turns[1]}\n{turns!r}", overwrite=True)
    assert "nothing for {turns[1]}" in result["error"]["message"]
    assert "a typed \\n" in caplog.text
    lines = [request("a", "/chat/completions", messages=HELLO), request("b", "/completions", prompt="a" * 300)]
    good, long = (result["response"] for result in job.run(lines, overwrite=True))
    assert (good["status_code"], long["body"]["error"]["code"]) == (200, "context_length_exceeded")


def test_a_ray_worker_that_cannot_start_says_why_and_is_not_restarted(monkeypatch):
    monkeypatch.setattr(cluster, "open_model", lambda *_, **__: 1 / 0)
    worker = cluster.Generate(cluster._Recipe("model", ".", {}, {}, {}, {}, 0, None))
    assert "division by zero" in pickle.loads(worker(cluster._block([]))["pickle"][0].as_py())
