"""The rules of the package's layout."""

import ast
import collections
import configparser
import graphlib
import json
import os
import runpy
import shutil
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
# Inside these, a module or folder may import only those of the lines above its own.
ORDERS = {
    "engine": [
        ["common"],
        ["text", "images", "device"],
        ["core"],
        ["llm", "openai", "inputs"],
        ["async_llm"],
        ["batch", "serve", "quantize", "harness"],
        ["__init__"],
    ],
    "model": [
        ["base"],
        ["config"],
        ["cache", "weights", "steering"],
        ["backend"],
        ["kernels"],
        ["layers"],
        ["decoder", "vision"],
        ["backends", "mtp"],
        ["pure"],
        ["__init__"],
    ],
}
# Libraries' names: named tuples', and those that have no public counterpart.
PRIVATE_ELSEWHERE = {"_replace", "_asdict", "_make", "_fields", "_exit", "_convert_weight_to_int4pack"}
PRIVATE_ELSEWHERE |= {"_weight_int4pack_mm", "_build_fields", "_get_field_parts"}


def sources(folder):
    return sorted((ROOT / folder).rglob("*.py"))


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def libraries(path):
    names = [alias.name for node in nodes(path, ast.Import) for alias in node.names]
    names += [node.module for node in nodes(path, ast.ImportFrom) if not node.level]
    return {name.split(".")[0] for name in names}


def own_imports(path):
    """Each as a tuple of names from the root, which ends with what is imported."""
    for node in nodes(path, ast.ImportFrom):
        if node.level:
            package = path.relative_to(ROOT).parts[: -node.level]
            module = node.module.split(".") if node.module else []
            yield from ((*package, *module, alias.name) for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    for path in sources(folder):
        assert {names[0] for names in own_imports(path)} <= MAY_IMPORT[folder] | {folder}, path
        names = libraries(path)
        assert "headrace" not in names, path
        assert path.name == "peers.py" or not names & {"torch", "transformers"}, path
        assert folder == "scripts" or "absl" not in names, path
        assert folder != "sched" or names <= sys.stdlib_module_names, path


@pytest.mark.parametrize("folder", ORDERS)
def test_imports_run_one_way_inside(folder):
    rank = {name: i for i, names in enumerate(ORDERS[folder]) for name in names}
    assert {path.relative_to(ROOT).with_suffix("").parts[1] for path in sources(folder)} == rank.keys()
    for path in sources(folder):
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        for other in (names[1] for names in own_imports(path) if names[0] == folder):
            if other != own:
                assert rank[other] < rank[own], (path, other)


@pytest.mark.parametrize("folder", [*MAY_IMPORT, "examples"])
def test_no_module_uses_anothers_private_names(folder):
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    for path in sources(folder):
        assert not [names for names in own_imports(path) if any(map(is_private, names))], path
        attributes = nodes(path, ast.Attribute)
        on_self = {node.attr for node in attributes if getattr(node.value, "id", None) in ("self", "cls")}
        own = on_self | {node.name for node in nodes(path, ast.FunctionDef)}
        assert not {node.attr for node in attributes if is_private(node.attr)} - own - PRIVATE_ELSEWHERE, path


def test_no_modules_import_each_other():
    modules = {path.relative_to(ROOT).with_suffix("").parts: path for folder in MAY_IMPORT for path in sources(folder)}
    graph = {
        module: {other for names in own_imports(path) for other in (names, names[:-1]) if other in modules}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_no_two_classes_have_one_name():
    classes = (node for folder in MAY_IMPORT for path in sources(folder) for node in nodes(path, ast.ClassDef))
    counts = collections.Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_package_is_listed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {path.parent.relative_to(ROOT) for folder in MAY_IMPORT for path in sources(folder)}
    assert set(setup["options"]["packages"].split()) == {".".join(["headrace", *folder.parts]) for folder in folders}


def test_importing_touches_no_device_and_defines_no_flag(tmp_path):
    """Stand-ins for torch and transformers make an import of them show, whether or not they are installed."""
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").touch()
    script = """
import json, sys
import headrace.checkpoints, headrace.engine, headrace.model, headrace.scripts.main
from absl import flags
from jax._src import xla_bridge
print(json.dumps({
    "device": xla_bridge.backends_are_initialized(),
    "flags": [module for module in flags.FLAGS.flags_by_module_dict() if module.startswith("headrace")],
    "modules": sorted({"torch", "transformers", "fastapi", "ray", "llvmlite"} & sys.modules.keys()),
}))
"""
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path})
    assert json.loads(printed) == {"device": False, "flags": [], "modules": []}


@pytest.mark.parametrize(
    "edited", ["model/kernels/native/norm.py", "model/kernels/pallas/residual.py", "engine/device/sampler.py"]
)
def test_the_digest_of_the_source_changes_with_what_is_traced(tmp_path, edited):
    for folder in ("model", "engine"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    before = runpy.run_path(str(tmp_path / "model" / "base" / "sources.py"))["SOURCES"]
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "\n")
    assert runpy.run_path(str(tmp_path / "model" / "base" / "sources.py"))["SOURCES"] != before
