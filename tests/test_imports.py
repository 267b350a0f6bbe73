"""Imports go one way, and `import kseq` stays light."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A part may import only the parts before it. Modules that are not named here stand at ABOVE_LAYERS.
ABOVE_LAYERS = "*"
ORDER = ["arguments", "cells", "engine", "layers", ABOVE_LAYERS, "models", "export", "testing", "__main__"]


def modules():
    for folder, package in (ROOT / "kseq", ("kseq",)), (ROOT / "export", ("kseq", "export")):
        for path in sorted(folder.rglob("*.py")):
            yield ".".join((*package, *path.relative_to(folder).with_suffix("").parts)), path


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def rank(module):
    part = module.split(".")[1]
    return ORDER.index(part if part in ORDER else ABOVE_LAYERS)


def edges():
    return [(name, target) for name, path in modules() for target in imported_by(path)]


def test_imports_go_one_way():
    inner = [
        (name, target) for name, target in edges() if target.startswith("kseq.") and name != "kseq.__init__"
    ]
    assert len(inner) > 100
    assert [(name, target) for name, target in inner if rank(target) > rank(name)] == []


def test_decoding_knows_no_layer_or_model():
    forbidden = ("kseq.cells", "kseq.layers", "kseq.models")
    assert [e for e in edges() if e[0].startswith("kseq.decoding") and e[1].startswith(forbidden)] == []


def test_only_a_backend_s_own_part_imports_it():
    homes = {"tensorflow": ("kseq.engine.tensorflow", "kseq.export"), "jax": ("kseq.engine.jax",)}
    assert [(n, t) for n, t in edges() if not n.startswith(homes.get(t.split(".")[0], ""))] == []


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"][
        "packages"
    ]
    assert set(listed) == {name.rpartition(".")[0] for name, _ in modules()}


def test_importing_kseq_loads_no_converter_or_compiler():
    script = (
        "import sys, keras; before = set(sys.modules); import kseq\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    added = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert added.stdout.split() == ["kseq"]
