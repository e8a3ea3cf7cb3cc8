"""Jobs with a schema, with choices, and for embeddings."""

import datetime
import enum
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pydantic
import pytest
from headrace.engine import BatchError, OptionError, PoolingParams, RequestError, SamplingParams, run_batch
from headrace.engine.batch.options import BatchOptions
from headrace.engine.batch.tasks.extraction import Extraction
from oracle import Oracle

ROWS = [{"prompt": "a", "parsed": "mine"}, {"prompt": ""}, {"prompt": "The sky is"}]
SEEDED = SamplingParams(seed=1)


class Mood(enum.StrEnum):
    GLAD = "glad"
    SAD = "sad"


class Review(pydantic.BaseModel, extra="forbid"):
    mood: Mood
    stars: int = pydantic.Field(ge=1, le=5)
    price: float = pydantic.Field(ge=1, le=2, multiple_of=1)
    again: bool
    day: datetime.date
    sizes: list[pydantic.conint(ge=0, le=9)] = pydantic.Field(max_length=2)
    error: pydantic.constr(max_length=2) | None


def test_a_schemas_fields_are_typed_columns(llm, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(Review.model_json_schema()), encoding="utf-16")
    summary = run_batch(llm, ROWS, tmp_path / "out.parquet", SEEDED, json_schema=Review)
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert [(field.name, str(field.type)) for field in table.schema][2:] == [
        *(("mood", "string"), ("stars", "int64"), ("price", "double"), ("again", "bool"), ("day", "date32[day]")),
        *(("sizes", "list<element: int64>"), ("output_error", "string"), ("finish_reason", "string")),
        ("error", "string"),
    ]
    results = run_batch(llm, ROWS, None, SEEDED, json_schema=tmp_path / "schema.json").results
    assert (results[0]["parsed"], results[0]["input_parsed"]) == (json.loads(results[0]["text"]), "mine")
    for result, row in zip(results[::2], table.to_pylist()[::2], strict=True):
        row["error"] = row["output_error"]
        assert {name: row[name] for name in Review.model_fields} == dict(Review.model_validate_json(result["text"]))
    assert summary.to_pandas().dtypes[["stars", "price", "again"]].tolist() == ["Int64", "float64", "boolean"]


def test_an_answer_that_is_cut_short_fails_and_its_columns_keep_their_types(llm):
    frame = run_batch(llm, ROWS, None, SEEDED.clone(max_tokens=9), json_schema=Review).to_pandas()
    assert ("cut short" in frame["error"][0], frame["stars"].dtype) == (True, "Int64")
    digits = {"type": "integer", "minimum": 1000, "maximum": 9999}
    assert run_batch(llm, ROWS, None, SEEDED.clone(max_tokens=2), json_schema=digits).succeeded == 0
    assert 1000 <= run_batch(llm, ROWS, None, SEEDED, json_schema=digits).to_pandas()["answer"][0] <= 9999


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ({"type": "integer"}, "9" * 20, "too large for 64 bits"),
        ({"type": "array", "items": {"type": "integer"}}, f"[{'9' * 20}]", "too large for 64 bits"),
        ({"type": "number"}, "1e999", "too large"),
        ({"type": "string", "format": "date"}, '"2026-02-29"', "for 'x'"),
    ],
)
def test_a_value_that_its_column_cannot_hold_fails_its_row(field, text, message):
    task = Extraction({"properties": {"x": field}})
    with pytest.raises(RequestError, match=message):
        task.answer([None], lambda _: {"text": f'{{"x": {text}}}', "finish_reason": "stop", "stop_reason": None})


def test_fields_that_a_schema_does_not_name_are_kept():
    task = Extraction({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"x": {"$ref": "#"}}}}})
    cells = {heading.name: value for heading, value in task.cells({"parsed": {"x": {}, "y": 1}}).items()}
    assert cells == {"x": {}, "other_fields": {"y": 1}, "finish_reason": None}


@pytest.mark.parametrize("chat", [False, True])
def test_choices_have_the_models_own_probabilities(llm, checkpoint, tmp_path, chat):
    tokenizer = llm.get_tokenizer()
    oracle = Oracle(checkpoint("qwen3_5"))
    text = "A prompt that is longer than a block:"
    context = f"<|im_start|>user\n{text} <|im_end|>\n<|im_start|>assistant\n" if chat else f"{text} "

    def likelihood(label):
        tokens = tokenizer.encode(context + label)
        logprobs = oracle(tokens)
        return np.exp(sum(logprobs[at - 1, tokens[at]] for at in range(len(tokens) - len(label), len(tokens))))

    weights = np.array([likelihood("1") - likelihood("10"), likelihood("10"), likelihood("2"), likelihood("a,")])
    rows = [{"prompt": f"{text} "}, {"prompt": ""}]
    summary = run_batch(llm, rows, tmp_path / "out.xlsx", choices='1, 10,2,"a,"', chat=chat)
    frame = summary.to_pandas()
    names = ["probability_1", "probability_10", "probability_2", "probability_a,"]
    assert list(frame) == ["prompt", "answer", *names, "error"]
    np.testing.assert_allclose(frame[names].iloc[0], weights / weights.sum(), rtol=1e-3)
    assert (frame["answer"][0], summary.failed) == (["1", "10", "2", "a,"][weights.argmax()], 1)
    assert summary.prompt_tokens == len(tokenizer.encode(context)) + 6


def test_a_label_has_a_space_before_it_only_where_text_would(llm):
    gaps = {
        "Say:": " ",
        'He said "no."': " ",
        "좋다": " ",
        "😀": " ",
        '{"a": "': "",
        "It is (": "",
        "A\t": "",
        "情感": "",
    }
    for result, (text, gap) in zip(run_batch(llm, list(gaps), None, choices="a,b").results, gaps.items(), strict=True):
        a, b = (np.exp(score.logprob) for score in llm.score(text, [f"{gap}a", f"{gap}b"]))
        assert result["probabilities"]["a"] == pytest.approx(a / (a + b), rel=1e-3), text


def test_the_advice_in_a_rows_error_can_be_retried(llm, tmp_path):
    options = {"json_schema": {"const": "longer than two"}, "retry_failed": True}
    for limit, failed in ((2, 1), (40, 0)):
        assert run_batch(llm, ["a"], tmp_path / "a.csv", SamplingParams(max_tokens=limit), **options).failed == failed
    for cut, failed in ((None, 1), (-1, 0)):
        pooling = PoolingParams(truncate_prompt_tokens=cut)
        summary = run_batch(llm, ["a", "b" * 300], tmp_path / "b.jsonl", pooling, retry_failed=True)
        assert (summary.failed, summary.resumed) == (failed, 1 - failed)


def test_a_line_that_would_be_scored_wrongly_fails(llm):
    rows = [
        {"prompt": "a", "temperature": 0, "seed": 2},
        {"prompt": "a", "top_k": 2},
        {"prompt": "a<think>"},
        {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"enable_thinking": True}},
        {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}},
    ]
    errors = run_batch(llm, rows, choices=["x", "y"]).to_pandas()["error"].fillna("")
    expected = ["", "top_k would do nothing", "this prompt opens one", "turn thinking off", "an OpenAI line"]
    assert [
        part for part, error in zip(expected, errors, strict=True) if part in error and bool(part) == bool(error)
    ] == expected


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (None, {"choices": "a"}, "at least 2"),
        (None, {"choices": "a,b,a"}, "'a' is there twice"),
        (None, {"choices": "a,,b"}, "choices"),
        (None, {"choices": "a,b", "json_schema": {}}, "give only one"),
        (None, {"choices": "a,b", "chat": True, "enable_thinking": True}, "turn thinking off"),
        (SamplingParams(n=2), {"choices": "a,b"}, "n would do nothing"),
        (None, {"json_schema": "missing.json"}, "No such file"),
        (None, {"json_schema": "{type: 1}"}, "not valid JSON"),
        (None, {"json_schema": {"name": "a", "schema": {"type": "object"}}}, "the JSON schema itself"),
        (None, {"json_schema": {"type": "thing"}}, "can't be enforced"),
        (SamplingParams(structured_outputs={"regex": "a"}), {"json_schema": {}}, "leave out structured_outputs"),
        (PoolingParams(), {"chat": True}, "chat doesn't apply"),
        (PoolingParams(dimensions=999), {}, "above this model's"),
    ],
)
def test_settings_that_would_fail_every_line_are_refused_once(llm, tmp_path, params, options, message):
    with pytest.raises((OptionError, RequestError), match=message):
        run_batch(llm, ROWS, tmp_path / "out.parquet", params, **options)
    assert not list(tmp_path.iterdir())


def test_a_job_resumes_only_for_the_same_question(llm, tmp_path):
    run_batch(llm, ROWS, tmp_path / "out.jsonl", choices="a,b")
    for params, options in ((None, {"choices": "a,c"}), (None, {"json_schema": {}}), (PoolingParams(), {})):
        with pytest.raises(BatchError, match="can't resume"):
            run_batch(llm, ROWS, tmp_path / "out.jsonl", params, **options)
    assert BatchOptions(**BatchOptions(choices=["a,b", "c"]).settings()).choices == ["a,b", "c"]


def test_embeddings(llm, checkpoint, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(f"id,text,n\n1,The sky,2\n1,,2\n1,{'x' * 300},2\n")
    pooling = PoolingParams(pooling_type="mean", dimensions=8)
    assert run_batch(llm, source, tmp_path / "out.parquet", pooling).failed == 2
    source.write_text(source.read_text() + "2,Grass,3\n")
    summary = run_batch(llm, source, tmp_path / "out.parquet", pooling)
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert (summary.resumed, table.column_names) == (3, ["id", "text", "n", "embedding", "error"])
    assert table["embedding"].type == pyarrow.list_(pyarrow.float32())
    first, empty, long, last = table.to_pylist()
    assert (empty["embedding"], "is empty" in empty["error"], "truncate" in long["error"]) == (None, True, True)
    oracle = Oracle(checkpoint("qwen3_5"))
    for row in (first, last):
        states = oracle.hidden(list(row["text"].encode()))
        mean = states.mean(0)[:8]
        np.testing.assert_allclose(row["embedding"], mean / np.linalg.norm(mean), atol=1e-4)
    (result,) = run_batch(llm, [{"text": "Grass", "top_p": 7}], None, pooling).results
    assert (np.float32(result["embedding"]).tolist(), result["text"], result["top_p"]) == (
        last["embedding"],
        "Grass",
        7,
    )
    with pytest.raises(BatchError, match=r"embedding was .* and is now"):
        run_batch(llm, source, tmp_path / "out.parquet", PoolingParams())
    with pytest.raises(BatchError, match=r"written as \.jsonl or \.parquet"):
        run_batch(llm, source, tmp_path / "out.csv", pooling)
