"""A job's input, in the ways that people and their programs save it."""

import bz2
import csv
import datetime
import gzip
import io
import itertools
import json
import lzma
import zipfile

import hypothesis.strategies as st
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from headrace.engine import BatchError
from headrace.engine.inputs import excel, streams
from headrace.engine.inputs import json as json_reader
from headrace.engine.inputs.reader import Reader
from headrace.engine.inputs.table import Reading
from hypothesis import given, settings
from xopen import xopen

ROWS = [{"id": "a", "prompt": 'Say "héllo", 社区; {x}\tthen\nstop'}, {"id": "b", "prompt": " two\u2028[ "}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

MOMENT = datetime.datetime(2026, 3, 5, 14, 7, 9)
# Each is as LibreOffice 7.4 writes it to a CSV, less the spaces at its ends.
FORMATTED_CELLS = [
    (2134, "00000", "02134"),
    (0.125, "0.0%", "12.5%"),
    (0.125, "0%", "13%"),
    (2.675, "0.00", "2.68"),
    (-1234567.891, "#,##0.00", "-1,234,567.89"),
    (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
    (1234.5, "#,##0.00\\ [$€-1]", "1,234.50 €"),
    (0, '0;-0;"none"', "none"),
    (2125550123, "[<=9999999]###-####;(###) ###-####", "(212) 555-0123"),
    (12345678, "000-00-0000", "012-34-5678"),
    (1234567, '0.0,,"M"', "1.2M"),
    (0.5, "#.##", ".5"),
    (12345.678, "0.00E+00", "1.23E+04"),
    (0.00099999, "0.0E+0", "1.0E-3"),
    (2.75, "# ?/?", "2 3/4"),
    (7, 'General" kg"', "7 kg"),
    ("a", '"No. "@', "No. a"),
    ("007", "0.00", "007"),
    (MOMENT, '[$-411]ggge"年"m"月"d"日"', "2026-03-05 14:07:09"),
    (datetime.datetime(2026, 3, 5, 23, 59, 59, 900_000), "d hh:mm:ss", "5 23:59:59"),
    (MOMENT, "dd/mm/yyyy", "05/03/2026"),
    (MOMENT, "dddd, mmm d, yy h:mm AM/PM", "Thursday, Mar 5, 26 2:07 PM"),
    (MOMENT.time(), "mm:ss", "07:09"),
    (MOMENT.time(), openpyxl.styles.numbers.BUILTIN_FORMATS[47], "07:09.0"),
    (-1234.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$(1,234.50)"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")

    def run(name, data, input_format=None, encoding=None, wanted=(("prompt",),), **options):
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(Reader(str(folder / name), input_format, encoding, Reading(wanted, **options)).records())

    return run


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([list(ROWS[0]), *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


LAYOUTS = {
    "lines.jsonl": JSONL,
    "blank.jsonl": "\n \n" + JSONL.replace("}\n", "}\n\n").rstrip(),
    "joined.jsonl": JSONL.replace("}\n{", "}\n\ufeff{"),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "spaced.json": json.dumps(ROWS, indent=2).replace("[\n", "[\n\n\n", 1),
    "array.jsonl": "[\n" + JSONL.replace("}\n", "},\n") + "]",
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "unnamed": JSONL,
    "commas.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "titled.csv": "Prompts, for May\n,\n\n" + table() + ",\n\n",
    "same-title.csv": "Prompt,\n\n" + table(),
    "bare-title.csv": "Prompt\n" + table(),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "tabs.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t"),
}


def zstd(data):
    packed = io.BytesIO()
    with xopen(packed, "wb", format="zst", threads=0) as file:
        file.write(data)
    return packed.getvalue()


SAVES = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "bzip2, in small blocks": lambda text: bz2.compress(text.encode(), 1),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: zstd(text.encode()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_save_reads_the_same(read, name):
    for save in SAVES.values():
        assert [(r.fields, r.error) for r in read(name, save(LAYOUTS[name]))] == [(row, None) for row in ROWS]


def test_a_name_that_says_gzip_of_a_file_that_a_browser_has_unpacked(read):
    assert [r.fields for r in read("a.jsonl.gz", JSONL.encode())] == ROWS


def test_parquet(read):
    assert [r.fields for r in read("a.parquet", parquet(ROWS))] == ROWS
    assert [r.fields for r in read("unnamed", gzip.compress(parquet(ROWS)))] == ROWS
    (record,) = read("a.parquet", parquet([{"prompt": b"x", "day": datetime.date(2026, 1, 2)}]))
    assert record.fields == {"prompt": "x", "day": "2026-01-02"}


def test_plain_text(read):
    records = read("a.txt", 'one, "two"\r\n\r\n {three}; \r\n')
    assert [(r.default_id, r.fields) for r in records] == [(1, {"prompt": 'one, "two"'}), (3, {"prompt": " {three}; "})]


def test_one_column_keeps_its_commas(read):
    assert [r.fields for r in read("a.csv", 'Prompt\na, b; c\n"d\ne"\n')] == [{"Prompt": "a, b; c"}, {"Prompt": "d\ne"}]


def test_a_tsv_with_no_quoting(read):
    assert [r.fields["prompt"] for r in read("a.tsv", 'id\tprompt\n1\t"Hi" she said\n2\t"open\n3\tx\n')] == [
        '"Hi" she said',
        '"open',
        "x",
    ]


def test_quotes_in_a_tsv(read):
    prompts = lambda text, **options: [r.fields["prompt"] for r in read("a.tsv", "id\tprompt\n" + text, **options)]  # noqa: E731
    assert prompts('1\t"Hello"\n2\t"a ""b"" c"\n3\t"a\nb"\n') == ['"Hello"', 'a "b" c', "a\nb"]
    assert prompts('1\t"a, b"\n2\t"5"" wide"\n') == ["a, b", '5" wide']
    assert "set quoting" in read("a.tsv", 'id\tprompt\n1\t"a, b"\n')[0].error
    assert read("a.tsv", 'id\tprompt\tnote\n1\t"Hello"\n')[0].fields["prompt"] == '"Hello"'
    either = '1\t"Open\n2\tshut"\n'
    assert (prompts(either, quoting=False), prompts(either, quoting=True)) == (['"Open', 'shut"'], ["Open\n2\tshut"])


def test_a_header_cell_with_a_line_break(read):
    (record,) = read("a.csv", 'Title\n"Stars\n\n(1-5)",prompt\n4,a\n')
    assert record.fields == {"Stars\n\n(1-5)": "4", "prompt": "a"}


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def test_excel(read):
    rows = [["Prompt"], [], list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    for name in ("a.xlsx", "unnamed"):
        assert [r.fields for r in read(name, workbook(notes=[["x"]], data=rows))] == ROWS
    typed = [["prompt", "n", "day", "ok", "none"], [0.1 + 0.2, 7, datetime.date(2026, 1, 2), True]]
    two = workbook(a=rows, b=typed)
    assert read("a.xlsx", two, sheet="b")[0].fields == {
        "prompt": "0.3",
        "n": "7",
        "day": "2026-01-02",
        "ok": "TRUE",
        "none": "",
    }
    for data, options, message in (
        (two, {}, "set sheet"),
        (two, {"sheet": "c"}, "no sheet 'c'"),
        (two[:-99], {}, "damaged"),
    ):
        with pytest.raises(BatchError, match=message):
            read("a.xlsx", data, **options)


def test_a_cell_that_holds_a_columns_name_is_no_header(read):
    rows = [[None, "type", "prompt"], [0, "image", "first"], [1, "prompt", "second"], [2, "video", "third"]]
    text = "".join(",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)
    for name, data in (("a.xlsx", workbook(a=rows)), ("a.csv", text)):
        assert [r.fields["prompt"] for r in read(name, data)] == ["first", "second", "third"]


@pytest.mark.parametrize(
    "rows",
    [
        ["Prompt,,2024", "id,prompt,stars", "1,a,5"],
        ["Prompt,Q3,", "id,prompt", "1,a,5"],
        ["kind,prompt,", "image,a,", "prompt,b,checked", "video,c,"],
        ["id,prompt,", "1,a,", "2,prompt,note", "3,c,"],
    ],
)
def test_a_title_that_could_be_the_header_is_named(read, rows):
    for name, data in (("a.xlsx", workbook(a=[row.split(",") for row in rows])), ("a.csv", "\n".join(rows))):
        with pytest.raises(BatchError, match=r"the header of .* could be"):
            read(name, data)


def test_a_formula_with_no_saved_value_fails_its_row(read):
    first, second, third = read("a.xlsx", workbook(a=[["prompt"], ["a"], ['="x"&"y"'], ["c"]]))
    assert (first.fields, third.fields) == ({"prompt": "a"}, {"prompt": "c"})
    assert "formula in A3 has no saved value" in second.error


def nested(depth):
    return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[1, 2]", "must be a JSON object"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b'{"prompt": "caf\xe9"}', "not utf-8 text"),
        (b'{"a": ' + b"1" * 5000 + b"}", "limit"),
        (nested(json_reader.MAX_DEPTH + 1).encode(), "nested deeper"),
        (nested(10**6).encode(), "nested deeper"),
        (b'{"prompt": "' + b"x" * streams.MAX_LINE + b'"}', "over the limit"),
    ],
    ids=lambda value: str(value[:15]),
)
def test_a_bad_json_line_fails_alone(read, bad, message):
    good = nested(json_reader.MAX_DEPTH).encode()
    records = read("a.jsonl", b"\n".join([bad, good, bad, good]))
    assert [(r.line, message in (r.error or "")) for r in records] == [(1, True), (2, False), (3, True), (4, False)]
    assert [r.error for r in records[1::2]] == [None, None]


def test_an_item_of_an_array_that_is_no_record_fails_alone(read):
    records = read("a.json", '[{"a": NaN}, 7, {"a": 1, "a": 2}, {"a": "]"}]')
    assert [bool(r.error) for r in records] == [False, True, True, False]


@pytest.mark.parametrize("piece", [1, 7, 1 << 16])
def test_an_array_reads_the_same_wherever_its_pieces_end(piece):
    items = [{"a": "]}" * 40, "b": [1.5e10, {}]}, 12345.678, {"c": None}] * 9
    text = json.dumps(items, indent=1)
    pieces = (text[start : start + piece] for start in range(0, len(text), piece))
    assert list(map(json.loads, json_reader._items(pieces, "a.json"))) == items


@pytest.mark.parametrize("order", ["le", "be"])
def test_utf_16_with_no_mark_asks_for_its_encoding(read, order):
    data = JSONL.encode(f"utf-16-{order}")
    assert all("set encoding" in record.error for record in read("a.jsonl", data))
    assert [record.fields for record in read("a.jsonl", data, encoding=f"utf-16-{order}")] == ROWS


def test_a_bad_row_fails_alone(read):
    records = read("a.csv", b'id,prompt\n1,"never closed\n2,a,b\n3,caf\xe9\n4,"fine, this"\n')
    assert [r.line for r in records] == [2, 3, 4, 5]
    for record, cause in zip(records, ("quotes", "3 cells", "cp1252"), strict=False):
        assert cause in record.error
    assert records[3].fields == {"id": "4", "prompt": "fine, this"}
    assert read("a.csv", b"prompt\ncaf\xe9\n", encoding="cp1252")[0].fields == {"prompt": "café"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "question,answer\n1,2\n", "prompt_column"),
        ("a.csv", "prompt,Prompt\n1,2\n", "two columns"),
        ("a.csv", b"PK\x03\x04....", "Excel"),
        ("a.txt", "My list\n" + JSONL, "plain text or JSONL"),
        ("a.txt", "Write a poem, prompt, or story\nOne, two, three\n", "plain text or CSV"),
        ("a.txt", "poem,prompt,story\nWhy?\nHow?\n", "plain text or CSV"),
        ("a.csv", "prompt\nWhy?\nA poem, prompt, story\na, b, c\n", "the header of .* could be"),
        ("a.tsv", 'id\tprompt\n1\t"Open\n2\tx\n3\tIt is 5"\n', "one row or 3; set quoting"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        (
            "a.json",
            '[{"a": 1}, {"a": oops}, {"a": 2}]',
            "record 2 can't be read, as it is not valid JSON: Expecting value at character 7; repair",
        ),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cut short"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:10] + b"\xff" * 20, "damaged"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:30] + bytes(40), "damaged"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:4] + b"\xff" * 20, "damaged"),
        ("a.parquet", parquet(ROWS)[:-9], "Parquet"),
    ],
    ids=lambda value: str(value[:15]),
)
def test_a_file_that_cannot_be_read_says_why(read, name, data, message):
    with pytest.raises(BatchError, match=message):
        read(name, data)


FRAGMENTS = [b"{", b"}", b"[", b"]", b'"', b",", b";", b"\t", b"\n", b"\r", b"\\", b"\0", b"\xff\xfe", b"prompt", b":1"]
junk = st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=3), max_size=25).map(b"".join)


@settings(max_examples=600)
@given(
    st.sampled_from([b"", b"prompt\n", b"id,prompt\n", b"[{", b"\x1f\x8b", b"PAR1\x15", b"\xff\xfe"]),
    junk,
    st.sampled_from([None, "jsonl", "csv", "parquet", "text"]),
)
def test_any_bytes_give_records_or_a_clear_error(read, start, rest, input_format):
    try:
        lines = [record.line for record in read("junk", start + rest, input_format)]
    except BatchError as error:
        assert "junk" in str(error)
    else:
        assert lines == sorted(set(lines))


@settings(max_examples=300)
@given(st.lists(junk.map(lambda data: data.replace(b"\r", b"").replace(b"\n", b"")), max_size=6))
def test_no_line_is_lost(read, lines):
    data = b"".join(b"x" + line + b"\n" for line in [b"xxxxxxx", *lines])
    for input_format in ("jsonl", "text"):
        assert [record.line for record in read("junk", data, input_format)] == list(range(1, len(lines) + 2))
    # A row may span lines, but then its cells hold them.
    records = read("junk.csv", b"prompt,b\n" + data)
    spans = [1 + "".join(record.fields.values()).count("\n") for record in records]
    assert [record.line for record in records] == [2 + sum(spans[:i]) for i in range(len(records))]
    assert sum(spans) == len(lines) + 1


@given(st.lists(st.text(st.sampled_from('a ,;"\t\n\\[]{}é'), max_size=8), max_size=5), st.sampled_from(",;\t"))
def test_what_a_library_writes_is_read_back(read, prompts, delimiter):
    rows = [{"id": str(i), "prompt": prompt} for i, prompt in enumerate(prompts)]
    assert [r.fields for r in read("a.csv", table(rows, delimiter=delimiter))] == rows
    assert [r.fields for r in read("a.json", json.dumps(rows))] == rows
    text = json.dumps(rows)
    assert [json.loads(item) for item in json_reader._items(iter(text), "")] == rows  # one character a read


@pytest.mark.parametrize(("value", "number_format", "shown"), FORMATTED_CELLS)
def test_a_cell_is_what_the_sheet_shows(read, value, number_format, shown):
    book = openpyxl.Workbook()
    book.active["A1"] = "prompt"
    book.active["A2"] = value
    book.active["A2"].number_format = number_format
    book.save(data := io.BytesIO())
    assert read("a.xlsx", data.getvalue())[0].fields == {"prompt": shown}


def test_records_in_a_list_beside_notes(read):
    wrapped = {"canary": "x", "keywords": ["a"], "authors": [{"name": "b"}], "examples": ROWS}
    for text in (json.dumps(wrapped), json.dumps(wrapped, indent=2)):
        assert [(record.line, record.fields) for record in read("a.json", text)] == list(enumerate(ROWS, start=1))
    with_shots = {"prompt": "a", "examples": ROWS}
    assert [record.fields for record in read("a.jsonl", json.dumps(with_shots))] == [with_shots]
    with pytest.raises(BatchError, match=r"each of \['train', 'test'\]"):
        read("a.json", json.dumps({"train": ROWS, "test": ROWS}))


def test_a_repeated_header_counts_only_if_it_is_read(read):
    rows = [["note", "prompt", "note", "Note", "note_2"], list("abcde")]
    arrow = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table([[cell] for cell in rows[1]], names=rows[0]), arrow)
    files = {"a.csv": "\n".join(map(",".join, rows)), "a.xlsx": workbook(a=rows), "a.parquet": arrow.getvalue()}
    for name, data in files.items():
        assert read(name, data)[0].fields == {"note": "a", "prompt": "b", "note_3": "c", "Note": "d", "note_2": "e"}
        with pytest.raises(BatchError, match="two columns named 'note'"):
            read(name, data, also_read=("note",))


def test_a_workbooks_limits(read, monkeypatch):
    far = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook(a=[["prompt"], ["a"]]))) as source, zipfile.ZipFile(far, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b'<row r="2"', b'<row r="2000000000"'))
    with pytest.raises(BatchError, match="limit of 1,048,576 rows"):
        read("a.xlsx", far.getvalue())
    monkeypatch.setattr(excel, "MAX_PIPED_BYTES", 1 << 20)
    with pytest.raises(BatchError, match="limit of 1 MiB"):
        read("a.xlsx.gz", gzip.compress(b"PK\x03\x04" + bytes(1 << 22)))


def test_stray_quotes_take_linear_time(read, monkeypatch):
    reads = itertools.count()
    take = streams.Lines.__next__
    monkeypatch.setattr(streams.Lines, "__next__", lambda lines: (next(reads), take(lines))[1])
    records = read("a.csv", "prompt,b,c\n" + '5",x,"y\n' * 1000 + "a,b,c\n")
    assert [bool(record.error) for record in records] == [True] * 1000 + [False]
    assert next(reads) < 5000
