"""The rules of the package's layout."""

import ast
import configparser
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "scripts": {"engine", "sched", "checkpoints", "model"},
    "engine": {"sched", "checkpoints", "model"},
    "checkpoints": {"model"},
    "sched": set(),
    "model": set(),
}


def imports(path):
    """The first name of each import. Our own folders get a leading dot."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = list(path.relative_to(ROOT).parts[: -node.level]) if node.level else []
            for alias in node.names:
                yield "." * bool(node.level) + [*package, *(node.module or alias.name).split(".")][0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    for path in (ROOT / folder).rglob("*.py"):
        names = set(imports(path))
        assert {name[1:] for name in names if name[0] == "."} <= MAY_IMPORT[folder] | {folder}, path
        assert "headrace" not in names, path
        assert path.name == "peers.py" or not names & {"torch", "transformers"}, path
        assert folder == "scripts" or "absl" not in names, path
        assert folder != "sched" or {name for name in names if name[0] != "."} <= sys.stdlib_module_names, path


def test_every_package_is_listed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {path.parent.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")}
    assert set(setup["options"]["packages"].split()) == {".".join(["headrace", *folder.parts]) for folder in folders}


def test_importing_touches_no_device_and_defines_no_flag():
    script = """
import sys, headrace.engine
from absl import flags
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert "model" not in flags.FLAGS and not {"torch", "transformers"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


MODEL_ORDER = [
    ["errors", "sources", "sealed"],
    ["config"],
    ["cache", "weights"],
    ["backend"],
    ["context"],
    ["kernels"],
    ["layers"],
    ["decoder"],
    ["backends"],
    ["pure"],
    ["__init__"],
]


def test_imports_run_one_way_inside_the_model():
    rank = {name: i for i, names in enumerate(MODEL_ORDER) for name in names}
    for path in (ROOT / "model").rglob("*.py"):
        parts = path.relative_to(ROOT / "model").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    for_types_only = (parts[0], name) == ("backend", "context")
                    assert rank[name] < rank[parts[0]] or name == parts[0] or for_types_only, (path, name)
