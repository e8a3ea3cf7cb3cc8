"""Each page's examples run from top to bottom, and its links lead somewhere."""

import importlib
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import ggufs
import lora
import pytest
import seeing
import tiny
from headrace.checkpoints.checkpoint import open_checkpoint
from headrace.checkpoints.tensors import Tensors
from headrace.scripts import flags
from headrace.scripts.main import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "WORKSPACE_NOTES.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The other commands take many minutes or never end, so only their flags are checked here. Each has tests of its own.
QUICK = ("generate", "chat", "batch", "convert")
TAKE_A_RAY_CLUSTER = "--ray_address", "import ray"  # tests/live/test_ray.py runs these


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_shell(block, monkeypatch):
    """Its headrace commands, and those that make their files."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] in (["cp"], ["sed"], ["printf"]):
            subprocess.run(line, shell=True, check=True)
        elif words[:1] == ["headrace"]:
            stdin = words.pop() if "<" in words else None
            length = 3 if words[1] == "bench" else 2
            arguments = [word for word in words[length:] if word != "<"]
            run_command(" ".join(words[1:length]), arguments, stdin, int("# exits with 1" in line), monkeypatch)


def run_command(name, arguments, stdin, status, monkeypatch):
    assert name in COMMANDS
    values = flags.new_flags()
    importlib.import_module(f"headrace.scripts.{name.replace(' ', '.')}").define(values)
    flags.parse(values, arguments, vllm=name == "serve")
    if name not in QUICK or any(argument.startswith(TAKE_A_RAY_CLUSTER) for argument in arguments):
        return
    if name != "convert":
        arguments = ["--max_model_len=128", *arguments]  # a reply with no max_tokens fills it
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(stdin or "question.txt").read_bytes())))
    assert main([name, *arguments]) == status


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """The files that the examples name. Qwen's models have tiny stand-ins, and the 135M stands for the 1.7B."""
    monkeypatch.chdir(tmp_path)
    for model in ("Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-9B", "QuantTrio/Qwen3.5-4B-AWQ", "qwen-int4"):
        (tmp_path / model).mkdir(parents=True)
        tiny.write(tmp_path / model, "qwen3_5")
    contents = ggufs.contents(tmp_path / "Qwen/Qwen3.5-4B")
    Path("unsloth/Qwen3.5-4B-GGUF").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "unsloth/Qwen3.5-4B-GGUF"):
        ggufs.write(folder / "Qwen3.5-4B-Q4_K_M.gguf", *contents)
    lora.write(tmp_path / "sql-adapter", tmp_path / "Qwen/Qwen3.5-4B")
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "The sky is", "max_tokens": 2}))
    Path("reviews.csv").write_text("text,max_tokens\nGood.,2\n")
    Path("examples").symlink_to(ROOT / "examples")
    Path("HuggingFaceTB").mkdir()
    Path("HuggingFaceTB/SmolLM2-1.7B-Instruct").symlink_to(Tensors(open_checkpoint(tiny.SMOLLM2)).files[0].parent)
    Path("question.txt").write_text("What is 2 + 2?")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, workplace, monkeypatch):
    if page.name == "images.md":
        seeing.write(Path("Qwen/Qwen3.5-4B"), "qwen3_5")
        seeing.image(24, 16).save("photo.jpg")
        Path("photos.csv").write_text("path\nphoto.jpg\n")
    names = {}
    for language, block in blocks(page):
        if language == "sh":
            run_shell(block, monkeypatch)
        else:
            code = compile(block, str(page), "exec")
            if not block.startswith(TAKE_A_RAY_CLUSTER):
                exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
