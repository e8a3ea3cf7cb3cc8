"""Jobs whose output is a table, read back by other libraries than those that wrote it."""

import csv
import datetime
import decimal
import json
import os
import pickle
import threading
import zipfile

import numpy as np
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from headrace.engine import BatchError, SamplingParams, check_batch, run_batch
from headrace.engine.batch import store
from headrace.engine.batch.tables import formats
from headrace.engine.batch.tables.store import TableStore

LETTERS = SamplingParams(temperature=0, max_tokens=4, allowed_token_ids=list(range(ord("a"), ord("z") + 1)))
SUFFIXES = ["csv", "tsv", "xlsx", "parquet"]
UNTIDY = """Survey;;;;

id;prompt;zip;note;note
7;"one; and
two";00501;é;x
7;three;1e5;;
;four;-5; padded ;
;;;;
8;;2;no prompt;
9;five;1;too;many;cells
7;six;+44 20 7946 0000;@ann;- a list
"""


def answer(llm, prompt):
    return llm.generate(prompt, LETTERS)[0].outputs[0].text


def read(path):
    """As rows of text, with the header."""
    if path.suffix == ".parquet":
        table = pyarrow.parquet.read_table(path)
        rows = [table.column_names, *(row.values() for row in table.to_pylist())]
    elif path.suffix == ".xlsx":
        rows = openpyxl.load_workbook(path).active.values
    else:
        with open(path, encoding="utf-8-sig", newline="") as file:
            rows = list(csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t"))
    return [["" if cell is None else str(cell) for cell in row] for row in rows]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_row_comes_back_with_its_own_answer(llm, tmp_path, suffix):
    (tmp_path / "in.csv").write_text(UNTIDY)
    summary = run_batch(llm, tmp_path / "in.csv", tmp_path / f"out.{suffix}", LETTERS)
    header, *rows = read(tmp_path / f"out.{suffix}")
    repeated = "note_2" if suffix == "parquet" else "note"
    assert header == ["id", "prompt", "zip", "note", repeated, "column_6", "answer", "finish_reason", "error"]
    assert [row[:6] for row in rows] == [
        ["7", "one; and\ntwo", "00501", "é", "x", ""],
        ["7", "three", "1e5", "", "", ""],
        ["", "four", "-5", " padded ", "", ""],
        ["8", "", "2", "no prompt", "", ""],
        ["9", "five", "1", "too", "many", "cells"],
        ["7", "six", "+44 20 7946 0000", "@ann", "- a list", ""],
    ]
    answers = [answer(llm, prompt) for prompt in ("one; and\ntwo", "three", "four", "six")]
    assert len(set(answers)) == 4
    assert [row[6] for row in rows] == [*answers[:3], "", "", answers[3]]
    assert [row[8][:14] for row in rows] == ["", "", "", "line 9: its 'p", "line 10: it ha", ""]
    assert (summary.succeeded, summary.failed) == (4, 2)
    frame = summary.to_pandas().fillna("")
    assert frame.to_numpy().tolist() == rows


def test_repeated_ids_draw_apart_and_are_checked_as_the_output_needs(llm, checkpoint, tmp_path):
    rows = [{"id": name, "prompt": "a"} for name in (1, 1, 2.5, None, [1], 2)]
    frame = run_batch(llm, rows, None, LETTERS.clone(temperature=1, seed=1, max_tokens=12)).to_pandas()
    assert (frame["id"].tolist(), frame["answer"].nunique()) == ([1, 1, 2.5, None, [1], 2], 6)
    assert check_batch(checkpoint("qwen3_5"), rows, output=tmp_path / "out.csv") == []
    assert len(check_batch(checkpoint("qwen3_5"), rows, output=tmp_path / "out.jsonl")) == 3
    assert not list(tmp_path.iterdir())


def test_a_workbook_keeps_its_types_and_formats(llm, tmp_path):
    book = openpyxl.Workbook()
    cells = ["hi", 501, 0.125, datetime.datetime(2026, 3, 4), True, datetime.time(7, 30), "007", "#N/A", "=1+1"]
    book.active.append(["prompt", "zip", "share", "day", "paid", "at", None, "answer", "=sum"])
    book.active.append(cells)
    for name, form in {"B2": "00000", "C2": "0.0%", "D2": "d mmm yyyy"}.items():
        book.active[name].number_format = form
    for name in ("H2", "I1", "I2"):
        book.active[name].data_type = "s"
    book.save(tmp_path / "in.xlsx")
    for suffix in ("xlsx", "csv", "parquet"):
        run_batch(llm, tmp_path / "in.xlsx", tmp_path / f"out.{suffix}", LETTERS)
    before = openpyxl.load_workbook(tmp_path / "in.xlsx").active
    after = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    for cell in (cell for row in before for cell in row):
        copy = after[cell.coordinate]
        assert (copy.value, copy.data_type, copy.number_format) == (cell.value, cell.data_type, cell.number_format)
    assert (after["J1"].value, after["J2"].value) == ("output_answer", answer(llm, "hi"))
    assert read(tmp_path / "out.csv")[1][:5] == ["hi", "00501", "12.5%", "2026-03-04", "TRUE"]
    assert list(pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()[0].values())[:9] == cells


def test_digits_that_a_sheet_hides_are_kept_in_text(llm, tmp_path):
    values = {"#,##0": 1234.5678, "0.00E+00": 4006381333931, "mmm-yy": datetime.datetime(2024, 3, 4, 15, 30), "0.00": 2}
    values["0;[Red]0"] = -5
    book = openpyxl.Workbook()
    book.active.append(["prompt", "mixed"])
    for row, (form, value) in enumerate(values.items(), start=2):
        book.active.cell(row, 1, "a")
        book.active.cell(row, 2, value).number_format = form
    book.save(tmp_path / "in.xlsx")
    for output in (tmp_path / "out.csv", tmp_path / "out.parquet"):
        run_batch(llm, tmp_path / "in.xlsx", output, LETTERS)
        texts = [row[1] for row in read(output)[1:]]
        assert texts == ["1234.5678", "4006381333931", "2024-03-04 15:30:00", "2.00", "-5"]


def test_parquet_keeps_its_types(llm, tmp_path):
    count = 300  # more than a batch
    columns = {
        "prompt": pyarrow.array(["a", ""] + [""] * (count - 2)),
        "small": pyarrow.array([1, None, 3] * 100, pyarrow.int8()),
        "huge": pyarrow.array([2**64 - 1] * count, pyarrow.uint64()),
        "price": pyarrow.array([decimal.Decimal("1.10")] * count),
        "when": pyarrow.array(range(count), pyarrow.timestamp("ns", "Asia/Tokyo")),
        "kind": pyarrow.array(["x", "y", None] * 100).dictionary_encode(),
        "blob": pyarrow.array([b"\xff\0"] * count),
        "nested": pyarrow.array([{"a": [1.5, None]}] * count),
        "empty": pyarrow.nulls(count, pyarrow.date32()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet", row_group_size=70)
    for suffix in ("parquet", "xlsx"):
        run_batch(llm, tmp_path / "in.parquet", tmp_path / f"out.{suffix}", LETTERS)
    before = pyarrow.parquet.read_table(tmp_path / "in.parquet")
    after = pyarrow.parquet.read_table(tmp_path / "out.parquet").select(list(columns))
    assert (after.schema, after.to_pylist()) == (before.schema, before.to_pylist())
    run_batch(llm, before, tmp_path / "arrow.parquet", LETTERS)
    after = pyarrow.parquet.read_table(tmp_path / "arrow.parquet").select(list(columns))
    assert (after.schema, after.to_pylist()) == (before.schema, before.to_pylist())
    typed = before.select(["prompt", "huge", "price", "when", "kind"])
    run_batch(llm, typed.to_pandas(), tmp_path / "pandas.parquet", LETTERS)
    after = pyarrow.parquet.read_table(tmp_path / "pandas.parquet").select(typed.column_names)
    assert (after["when"].type, after.to_pylist()) == (typed["when"].type, typed.to_pylist())
    _, first, *_ = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert first[:8] == ("a", 1, str(2**64 - 1), 1.1, "1970-01-01 09:00:00+09:00", "x", "/wA=", '{"a": [1.5, null]}')


def test_json_fields_get_the_narrowest_type_that_loses_nothing(llm, tmp_path):
    pairs = {
        "whole": ([1, 2**60], [1, 2**60]),
        "real": ([1, 0.5], [1.0, 0.5]),
        "inexact": ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        "mixed": ([True, 1], ["true", "1"]),
        "tags": ([[], ["a"]], [[], ["a"]]),
        "meta": ([{"a": 1}, None], ['{"a": 1}', None]),
    }
    rows = [{"prompt": "a"} | {name: given[at] for name, (given, _) in pairs.items()} for at in (0, 1)]
    rows[1]["late"] = 3
    run_batch(llm, write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet", LETTERS)
    columns = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert {name: repr(columns[name]) for name in pairs} == {name: repr(kept) for name, (_, kept) in pairs.items()}
    assert columns["late"] == [None, 3]


def test_a_formula_stays_text(llm, tmp_path, caplog):
    texts = ["=1+1", " =A1", "+SUM(1,2)", "@SUM(A1)", "-2+cmd|' /C calc'!A0", "+Sheet2!A1"]
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "a", "=x": text} for text in texts])
    equals = SamplingParams(max_tokens=2, allowed_token_ids=[ord("=")])
    for suffix in SUFFIXES:
        run_batch(llm, source, tmp_path / f"out.{suffix}", equals)
        mark = "'" if suffix in ("csv", "tsv") else ""
        expected = [[f"{mark}=x", "answer"], *([mark + text, f"{mark}=="] for text in texts)]
        assert [row[1:3] for row in read(tmp_path / f"out.{suffix}")] == expected
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "out.xlsx").read("xl/worksheets/sheet1.xml")
    assert "have a ' before them: 13 in all" in caplog.text


def test_text_that_a_format_cannot_hold_is_reported(llm, tmp_path, caplog):
    texts = ["x" * 32_767, "x" * 32_768, "😀" * 20_000, "bell\a\r\n_x0041_", "half \ud83d"]
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "a", "data": text} for text in texts])
    run_batch(llm, source, tmp_path / "out.xlsx", LETTERS)
    header, *rows = read(tmp_path / "out.xlsx")
    kept = [openpyxl.utils.escape.unescape(row[1]) for row in rows]
    assert kept == [texts[0], texts[0], "😀" * 16_383, texts[3], "half \ufffd"]
    assert (header[-1], [bool(row[-1]) for row in rows]) == ("note", [False, True, True, False, True])
    assert rows[1][-1] == "'data' is cut from 32,768 characters to the 32,767 that a cell holds"
    assert "can't hold all the text of 3 of its rows" in caplog.text
    for suffix in ("csv", "parquet"):
        run_batch(llm, source, tmp_path / f"out.{suffix}", LETTERS)
        _, *rows = read(tmp_path / f"out.{suffix}")
        assert [row[1] for row in rows] == [*texts[:4], "half \ufffd"]
        assert [bool(row[-1]) for row in rows] == [False] * 4 + [True]


def test_samples_and_openai_lines_have_columns(llm):
    body = {"messages": [{"role": "user", "content": "hi"}]}
    rows = [{"prompt": "a", "n": 2}, {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": body}]
    rows.append(rows[1] | {"url": "/v1/responses", "body": {"input": "hi"}})
    rows.append(rows[1] | {"url": "/v1/completions", "body": {"prompt": "hi"}})
    summary = run_batch(llm, rows, None, LETTERS.clone(temperature=1))
    plain, chat, items, completion = summary.results
    frame = summary.to_pandas()
    assert list(frame)[6:] == ["answer", "response", "finish_reason", "answer_2", "finish_reason_2", "error"]
    assert frame["answer_2"][0] == plain["choices"][1]["text"]
    assert frame["answer"].tolist() == [
        plain["text"],
        chat["response"]["body"]["choices"][0]["message"]["content"],
        items["response"]["body"]["output"][-1]["content"][0]["text"],
        completion["response"]["body"]["choices"][0]["text"],
    ]


def test_a_dataframe_keeps_its_index_and_types(llm, tmp_path):
    columns = {"prompt": ["a", None, "b"], "kind": pandas.Categorical(["x", "y", "x"]), "Error": np.float32([1, 2, 3])}
    given = pandas.DataFrame(columns | {"day": pandas.to_datetime(["2026-01-02", None, None])}, index=[5, 5, 1])
    summary = run_batch(llm, given, tmp_path / "out.parquet", LETTERS)
    frame = summary.to_pandas()
    pandas.testing.assert_frame_equal(frame[list(given)], given)
    assert frame["answer"].fillna("").tolist() == [answer(llm, "a"), "", answer(llm, "b")]
    assert frame["output_error"].notna().tolist() == [False, True, False]
    days = pyarrow.parquet.read_table(tmp_path / "out.parquet")["day"].to_pylist()
    assert days == [datetime.datetime(2026, 1, 2), None, None]
    shard = run_batch(llm, given, None, LETTERS, num_shards=2).to_pandas()
    assert (shard.index.tolist(), shard["answer"].tolist()) == ([5, 1], [answer(llm, "a"), answer(llm, "b")])
    assert pickle.loads(pickle.dumps(summary)) == summary
    of_series = run_batch(llm, pandas.Series(["a", "b"], index=[1, 0]), None, LETTERS).to_pandas()
    assert of_series["answer"].to_dict() == {1: answer(llm, "a"), 0: answer(llm, "b")}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_header_alone_comes_back(llm, tmp_path, suffix):
    (tmp_path / "in.csv").write_text("id,prompt\n")
    for _ in range(2):
        run_batch(llm, tmp_path / "in.csv", tmp_path / f"out.{suffix}")
        assert read(tmp_path / f"out.{suffix}") == [["id", "prompt", "answer", "finish_reason", "error"]]


def test_a_pipe_comes_back(llm, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=["id,prompt\n" + ",a\n1,b\n" * 3], daemon=True).start()
    run_batch(llm, tmp_path / "pipe", tmp_path / "out.csv", LETTERS)
    assert [row[2] for row in read(tmp_path / "out.csv")[1:]] == [answer(llm, "a"), answer(llm, "b")] * 3


@pytest.fixture
def job(llm, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\n" + "".join(f"{i % 3},{'ab' * (i % 7)}c\n" for i in range(30)))
    seeded = LETTERS.clone(temperature=1, seed=3)
    return lambda name="out.csv", **options: run_batch(llm, tmp_path / "in.csv", tmp_path / name, seeded, **options)


def interrupt(*_):
    raise KeyboardInterrupt


def test_the_table_appears_whole_however_the_job_is_stopped(job, tmp_path, monkeypatch):
    job("whole.csv")
    append = store.Store.append
    for owner, name, stopping in (
        (store.Store, "append", lambda *arguments: interrupt(append(*arguments))),
        (TableStore, "_record", interrupt),
    ):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, stopping)
            job()
        assert sorted(path.name for path in tmp_path.glob("*out*")) == ["out.csv.jsonl", "out.csv.jsonl.state"]
    assert job().resumed == 30
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
    with open(tmp_path / "in.csv", "a") as file:
        file.write("4,more\n")
    assert (job().resumed, len(read(tmp_path / "out.csv"))) == (30, 32)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Store, "append", interrupt)
        job(overwrite=True)
    assert not (tmp_path / "out.csv").exists()


def test_a_table_that_the_job_did_not_write_is_not_replaced(job, tmp_path):
    output = tmp_path / "out.csv"
    output.write_text("mine")
    output.chmod(0o600)
    with pytest.raises(BatchError, match=r"exists, and has no out\.csv\.jsonl"):
        job()
    assert [path.name for path in tmp_path.glob("out*")] == ["out.csv"]
    job(overwrite=True)
    assert [os.stat(path).st_mode & 0o777 for path in (output, f"{output}.jsonl")] == [0o600, 0o600]
    written = output.read_bytes()
    output.write_bytes(written + b"my notes")
    with pytest.raises(BatchError, match="is not as this job wrote it"):
        job(retry_failed=True)
    output.rename(tmp_path / "edited.csv")
    assert (job().resumed, output.read_bytes()) == (30, written)


def test_an_input_or_an_output_that_changes_is_never_joined(job, tmp_path, monkeypatch):
    source = tmp_path / "in.csv"
    summary = job("first.jsonl")
    job("first.jsonl", overwrite=True, template="{prompt}!")
    with pytest.raises(BatchError, match="has changed since this job ended"):
        summary.to_pandas()
    header, *lines = source.read_text().splitlines(keepends=True)
    write = TableStore.write_table
    for changed in (lines[::-1], lines[:-1], [*lines, "1,new\n"]):
        source.write_text("".join([header, *lines]))

        def change_first(*arguments, changed=changed):
            source.write_text("".join([header, *changed]))
            write(*arguments)

        monkeypatch.setattr(TableStore, "write_table", change_first)
        with pytest.raises(BatchError, match=r"in\.csv has changed at line"):
            job()
        assert not (tmp_path / "out.csv").exists()


def test_an_output_that_cannot_be_written_is_refused_before_any_work(job, tmp_path, monkeypatch):
    monkeypatch.setitem(formats._BY_SUFFIX, ".xlsx", formats._BY_SUFFIX[".xlsx"]._replace(max_rows=29))
    (tmp_path / "folder.csv").mkdir()
    for name, message in {
        "out.xlsx": "could hold 29 of the 30 rows",
        "out.xls": r"can't be written as \.xls",
        "out.csv.gz": r"can't be written as \.gz",
        "in.csv": "is the input too",
        "folder.csv": "must be a plain file",
        "nowhere/out.csv": "No such file",
    }.items():
        with pytest.raises(BatchError, match=message):
            job(name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.csv", "in.csv"]
