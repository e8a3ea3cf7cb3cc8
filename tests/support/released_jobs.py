"""Jobs whose inputs release 0.1.0 read otherwise than today's.

Run under that release with a folder, it writes what `tests/engine/batch/fixtures` holds.
"""

import json
import sys
import tempfile
from pathlib import Path

import openpyxl
import pandas as pd
import tiny
from headrace.engine import SamplingParams, run_batch

GREEDY = SamplingParams(temperature=0, max_tokens=5)
NAMES = "csv", "tsv", "xlsx", "jsonl", "frame"


def run(name, llm, folder, output):
    path = folder / f"in.{name}"
    options = {}
    if name == "csv":
        path.write_text("text,Ticket #,max_tokens\na,1,2\n<|im_end|>,2,3\n")
        options = {"template": "{text} {Ticket #}", "chat": True}
    elif name == "tsv":
        path.write_text('id\tprompt\n1\t"a, b"\n2\t"c, d"\n')
    elif name == "xlsx":
        book = openpyxl.Workbook()
        for row, value in enumerate(("prompt", 2134, 7), start=1):
            book.active.cell(row, 1, value).number_format = "00000"
        book.save(path)
    elif name == "jsonl":
        answered = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": "b"}]
        path.write_text(json.dumps({"prompt": "a"}) + "\n" + json.dumps({"messages": answered}))
    else:
        path = pd.DataFrame({"key": ["x", "y"], "prompt": ["a", "b"], "max_tokens": [1, 2]}).set_index("key")
    return run_batch(llm, path, output, GREEDY, ordered=True, **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        engine = tiny.engine(tiny.write(Path(scratch), "qwen3_5"))
        for each in NAMES:
            run(each, engine, Path(scratch), Path(sys.argv[1], f"{each}.jsonl"))
