"""The library's source as syntax trees, by module name. Nothing of it is imported."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = {
    ".".join((package, *path.relative_to(folder).with_suffix("").parts)): ast.parse(path.read_bytes())
    for folder, package in ((ROOT / "kseq", "kseq"), (ROOT / "export", "kseq.export"))
    for path in sorted(folder.rglob("*.py"))
}


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
