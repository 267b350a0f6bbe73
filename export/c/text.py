"""The small pieces of a C file: numbers, constant arrays, and the helpers that the code turns out to use."""

import functools
import importlib.resources
import re
from collections.abc import Iterable, Sequence

import numpy as np

from kseq.export.headers import c_type

WIDEST_VECTOR = 16  # The lanes of any form
_NAMES = re.compile(r"\b(?:kseq|KSEQ)_\w+")
_COMMENTS = re.compile(r"/\*.*?\*/", re.DOTALL)


def literals(values: np.ndarray) -> list[str]:
    values = values.ravel()
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < np.finfo("float32").tiny, 0 * values, values)
        odd = {"inf": "KSEQ_INFINITY", "-inf": "-KSEQ_INFINITY", "nan": "KSEQ_NAN"}
        return [odd.get(text) or f"{text}f" for text in values.astype(str).tolist()]
    # C reads the least number as the negative of one that is too large.
    least = np.iinfo(values.dtype).min if values.dtype.kind == "i" and values.itemsize > 2 else None
    suffix = "u" * (values.dtype.kind == "u")
    return [f"({x + 1} - 1)" if x == least else f"{x}{suffix}" for x in values.tolist()]


def literal(value: float, dtype: np.dtype | str = "float32") -> str:
    (text,) = literals(np.array(value, dtype))
    return f"({text})" if text.startswith("-") else text


def offset(base: str, *terms: str | int) -> str:
    """`base` plus the terms that are not 0."""
    return " + ".join([base, *(str(term) for term in terms if term not in (0, ""))]).replace("+ -", "- ")


def times(name: str, factor: int) -> str:
    return name if factor == 1 else f"{factor} * {name}" if factor and name else ""


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def loop(name: str, count: str | int, lines: Iterable[str], step: str | int = 1) -> list[str]:
    advance = f"{name}++" if step == 1 else f"{name} += {step}"
    return block(f"for (int {name} = 0; {name} < {count}; {advance})", lines)


class ConstantPool:
    """Equal arrays are stored once."""

    def __init__(self) -> None:
        self._names: dict[tuple[np.dtype, bytes], str] = {}

    def __call__(self, kind: str, values: np.ndarray) -> str:
        return self._names.setdefault((values.dtype, values.tobytes()), f"kseq_{kind}_{len(self._names)}")

    @property
    def size(self) -> int:
        return sum(len(content) for _, content in self._names)

    def definitions(self) -> Iterable[str]:
        for (dtype, content), name in self._names.items():
            texts, count = literals(np.frombuffer(content, dtype)), {1: 24, 2: 16}.get(dtype.itemsize, 8)
            rows = (",".join(texts[start : start + count]) for start in range(0, len(texts), count))
            yield (
                f"static const {c_type(dtype)} {name}[{len(texts)}] KSEQ_ALIGNED = {{\n"
                + ",\n".join(rows)
                + "};"
            )


def helpers(files: Sequence[str], code: str) -> str:
    """The parts of the library's files that `code` needs. A name belongs to the first part that has it."""
    parts, defined = [], set[str]()
    for text in (part for name in files for part in _parts(name)):
        names = set(_NAMES.findall(_COMMENTS.sub("", text)))
        parts.append((text, names - defined, names))
        defined |= names
    needed, kept = set(_NAMES.findall(code)), []
    for text, own, names in reversed(parts):
        if not needed.isdisjoint(own):
            needed |= names
            kept.append(text)
    return "\n\n".join(reversed(kept))


@functools.cache
def _parts(name: str) -> list[str]:
    return (
        (importlib.resources.files(__package__) / "library" / name).read_text("ascii").strip().split("\n\n\n")
    )
