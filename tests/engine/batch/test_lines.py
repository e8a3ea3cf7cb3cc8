"""A job's data stays data, and reaches the result."""

import json
from pathlib import Path

import pandas as pd
import pyarrow
import pytest
import released_jobs
import tiny
from headrace.checkpoints.fingerprint import fingerprint
from headrace.engine import BatchError, BatchPredictor, RequestError, SamplingParams, check_batch, run_batch
from headrace.engine.batch.ids import Ids
from headrace.engine.batch.template import Template
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.loop import Loop
from headrace.engine.core.opened import open_model
from headrace.engine.device.planner import context_limit
from headrace.engine.text.markup import NO_MARKUP

FIXTURES = Path(__file__).parent / "fixtures"
GREEDY = SamplingParams(temperature=0, max_tokens=3)
ROW = {"prompt": "a", "n": 2, "seed": 5, "temperature": 1.5, "max_tokens": 1, "stream": "Avon"}
ANSWERED = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def errors(checkpoint):
    def check(*arguments, **options):
        return [each["error"]["message"] for each in check_batch(checkpoint("qwen3"), *arguments, **options)]

    return check


def test_columns_set_nothing_unless_they_are_named(llm, tmp_path):
    expected = llm.generate("a", GREEDY)[0].outputs[0].text
    pd.DataFrame([ROW]).to_parquet(tmp_path / "in.parquet")
    for table, options in (
        (pd.DataFrame([ROW]), {}),
        (pyarrow.Table.from_pylist([ROW]), {}),
        (tmp_path / "in.parquet", {}),
        ([ROW], {"template": "{prompt}"}),
        ([ROW], {"prompt_column": "prompt"}),
    ):
        (result,) = run_batch(llm, table, None, GREEDY, **options).results
        assert (result["text"], "choices" in result) == (expected, False)
        assert {key: result[key] for key in list(ROW)[1:]} == {key: ROW[key] for key in list(ROW)[1:]}
        (result,) = run_batch(llm, table, None, GREEDY, setting_columns="max_tokens", **options).results
        assert (result["usage"]["completion_tokens"], result["max_tokens"]) == (1, 1)


def test_a_dataframe_keeps_its_named_index_and_its_repeated_columns(llm):
    frame = pd.DataFrame([["k", "a", 1, 2]], columns=["id", "prompt", "x", "x"]).set_index("id")
    (result,) = run_batch(llm, frame, None, GREEDY).results
    assert (result["id"], result["x"], result["x_2"]) == ("k", 1, 2)


def test_a_predictor_keeps_the_users_columns(llm, checkpoint):
    predictor = BatchPredictor(checkpoint("qwen3_5"), GREEDY, **tiny.OPTIONS)
    batch = predictor({"prompt": ["a"], "error": ["mine"], "input_error": ["also"], "max_tokens": [1]})
    assert [batch[key][0] for key in ("error", "input_error", "input_input_error")] == ["", "also", "mine"]
    assert batch["completion_tokens"][0] == 3


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("{Ticket #} paid {Amount (USD)}", "7 paid 9"),
        ("{2024} {Price [EUR]} {turns[0]} { ticket # }", "y p t 7"),
        ('{2024} {"k": "{{x}}"} }}', 'y {"k": "{x}"} }'),
        ('{{{2024}}} {} {"a": 1} {"b": {"c": {2024}}}', '{y} {} {"a": 1} {"b": {"c": y}}'),
    ],
)
def test_any_header_is_a_placeholder(template, filled):
    fields = {"Ticket #": 7, "Amount (USD)": "9", "2024": "y", "Price [EUR]": "p", "turns": ["t"]}
    assert Template(template, NO_MARKUP, legacy=False).fill(fields) == filled


def test_a_placeholder_that_names_no_column_is_refused(errors, tmp_path):
    (tmp_path / "in.csv").write_text("Ticket #,Price [EUR]\n1,2\n")
    assert not errors(tmp_path / "in.csv", template="{Ticket #} {Price [EUR]}")
    for table in (tmp_path / "in.csv", pd.read_csv(tmp_path / "in.csv")):
        with pytest.raises(BatchError, match=r"the column 'Amount \(USD\)';"):
            errors(table, template="{Ticket #} {Amount (USD)}")
    assert "no 'a!r'" in errors([{"a": "x"}], template="{a} {a!r}")[0]


def test_an_empty_cell_is_named(errors, tmp_path):
    (tmp_path / "in.csv").write_text("id,Prompt\n1,\n")
    for options in ({}, {"prompt_column": "prompt"}, {"template": "{prompt}"}):
        assert errors(tmp_path / "in.csv", chat=True, system="s", **options) == ["line 2: its 'Prompt' is empty"]


def test_an_input_that_cannot_be_read_ahead_never_has_an_id_twice():
    ids = Ids()
    assert ids.make(1) == 1
    ids.claim("01", 2)
    with pytest.raises(RequestError, match="given to an earlier line"):
        ids.claim("1", 3)


def test_a_line_that_ends_with_the_answer_says_what_it_means(llm, errors):
    body = {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": ANSWERED}}
    refused = errors([ANSWERED, {"conversations": [{"from": "gpt", "value": "b"}]}, body])
    assert ["ends with the assistant's reply" in each for each in refused] == [True] * 3
    assert errors([[ANSWERED[0], {"from": "bot", "value": "b"}]])
    assert "several replies" in errors([[*ANSWERED, ANSWERED[1]]], drop_final_reply=True)[0]
    meant = [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"max_tokens": 0, "prompt_logprobs": 0},
    ]
    assert not errors([{"messages": ANSWERED} | each for each in meant])
    dropped, plain = run_batch(llm, [ANSWERED, ANSWERED[:1]], None, GREEDY, drop_final_reply=True).results
    assert (dropped["text"], dropped["usage"], dropped["final_reply"]) == (plain["text"], plain["usage"], ANSWERED[1])


def test_the_queue_counts_sequences(llm, monkeypatch):
    queued = []
    step = Loop.step
    monkeypatch.setattr(Loop, "step", lambda loop: queued.append(len(loop.scheduler.waiting)) or step(loop))
    assert run_batch(llm, ["a"] * 6, None, SamplingParams(n=12, max_tokens=1)).succeeded == 6
    assert max(queued) == 12


def released(name, llm, folder):
    """The job's output as it was after one line, and all that the release went on to write."""
    state = json.loads((FIXTURES / f"{name}.jsonl.state").read_text())
    source = llm._opened.checkpoint.source
    state["job"]["model"] = fingerprint(source, [source.folder / "model.safetensors"])
    if llm._opened.options.max_model_len is None:
        del state["job"]["max_model_len"]
    tiny.write_json(folder / "out.jsonl.state", state)
    whole = (FIXTURES / f"{name}.jsonl").read_bytes()
    (folder / "out.jsonl").write_bytes(whole.splitlines(keepends=True)[0])
    return whole


@pytest.mark.parametrize("name", released_jobs.NAMES)
def test_a_job_of_the_release_finishes_as_it_began(llm, tmp_path, name):
    whole = released(name, llm, tmp_path)
    assert released_jobs.run(name, llm, tmp_path, tmp_path / "out.jsonl").resumed == 1
    assert (tmp_path / "out.jsonl").read_bytes() == whole
    released_jobs.run(name, llm, tmp_path, tmp_path / "new.jsonl")
    assert (tmp_path / "new.jsonl").read_bytes() != whole


def test_a_job_of_the_release_keeps_longropes_long_factors(checkpoint, tmp_path):
    opened = open_model(checkpoint("phi3"), EngineOptions(), legacy=True)
    assert context_limit(opened.checkpoint.config, opened.options) == 4096
    short, long = (tiny.engine(checkpoint("phi3"), max_model_len=length) for length in (None, 1024))
    released("jsonl", short, tmp_path)
    with pytest.raises(BatchError, match="set max_model_len above 512"):
        released_jobs.run("jsonl", short, tmp_path, tmp_path / "out.jsonl")
    assert run_batch(long, ["a"], tmp_path / "out.jsonl", released_jobs.GREEDY).resumed == 1
