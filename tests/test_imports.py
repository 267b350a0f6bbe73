"""Imports go one way, each word has one meaning, and `import kseq` stays light."""

import ast
import importlib
import inspect
import subprocess
import sys
import tomllib
from collections import Counter

import pytest
from source_tree import ROOT, SOURCE, imported_by

from kseq.engine.backend import Backend

# In each package, a part may import only the parts before it.
ORDERS = {
    "kseq": "quiet private base program decoding ctc cells engine layers convert tracing plot streaming "
    "models export testing __main__",
    "kseq.engine": "job passes step device backend reading plain pair recompute kernels xla cpu gpu dispatch "
    "tensorflow jax",
    "kseq.streaming": "errors hooks inputs framing watching recurrence rerouting graph timing stream",
    "kseq.export": "errors options files network runtime headers trace tflite onnx micro quantize c verify "
    "report copies routes pipeline api cli",
}


def edges():
    return [(name, target) for name, tree in SOURCE.items() for target in imported_by(tree)]


def part_of(package, module):
    return module.removeprefix(f"{package}.").split(".")[0] if module.startswith(f"{package}.") else None


@pytest.mark.parametrize("package", ORDERS)
def test_imports_go_one_way(package):
    ranks = {part: rank for rank, part in enumerate(ORDERS[package].split())}
    assert {part_of(package, name) for name in SOURCE} - {None, "__init__"} == set(ranks)
    parts = [(name, target, part_of(package, name), part_of(package, target)) for name, target in edges()]
    inner = [edge for edge in parts if edge[2] in ranks and edge[3] in ranks]
    assert len(inner) > 50
    assert [(name, target) for name, target, own, other in inner if ranks[other] > ranks[own]] == []


def test_the_program_knows_no_keras():
    outside = {target.split(".")[0] for name, target in edges() if name.startswith("kseq.program")}
    assert outside - sys.stdlib_module_names == {"kseq"}
    assert [
        e for e in edges() if e[0].startswith("kseq.program") and e[1].startswith(("kseq.base", "kseq.pri"))
    ] == []


def test_only_a_backend_s_own_part_imports_it():
    homes = {
        "tensorflow": (
            "kseq.private.tensorflow",
            "kseq.engine.tensorflow",
            "kseq.streaming.graph.tensorflow",
            "kseq.export",
        ),
        "jax": ("kseq.private.jax", "kseq.engine.jax", "kseq.streaming.graph.jax"),
    }
    found = [(n, t.removeprefix("kseq.private.").split(".")[0]) for n, t in edges()]
    assert [(name, target) for name, target in found if not name.startswith(homes.get(target, ""))] == []


@pytest.mark.parametrize("name", ["tensorflow", "jax"])
def test_a_backend_has_all_of_the_protocol(name):
    module = importlib.import_module(f"kseq.engine.{name}.backend")
    for function, declared in inspect.getmembers(Backend, inspect.isfunction):
        if not function.startswith("_"):
            arguments = list(inspect.signature(declared).parameters)[1:]
            inspect.signature(getattr(module, function)).bind(*arguments)


def test_no_two_classes_or_types_share_a_name():
    statements = [statement for tree in SOURCE.values() for statement in tree.body]
    names = [s.name for s in statements if isinstance(s, ast.ClassDef)]
    names += [getattr(s.targets[0], "id", "") for s in statements if isinstance(s, ast.Assign)]
    counts = Counter(name.lstrip("_") for name in names)
    assert [name for name, n in counts.items() if n > 1 and name[:1].isupper() and not name.isupper()] == []


def test_every_package_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert set(settings["tool"]["setuptools"]["packages"]) == {name.rpartition(".")[0] for name in SOURCE}


def test_importing_kseq_loads_no_converter_or_compiler():
    script = (
        "import sys, keras; before = set(sys.modules); import kseq\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    added = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert added.stdout.split() == ["kseq"]
