"""How the values of nodes are spelled in C: integers here for every file, and reals in float."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from kseq.export.c.graph import REAL, TESTS, CMatrix, CNode
from kseq.export.c.text import ConstantPool, literal
from kseq.export.headers import c_type

SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
SIGNS |= {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}


class Arithmetic(Protocol):
    """For real nodes. A `count` is the lanes that are in use, or None for one value in all of them."""

    library: Sequence[str]
    real: str  # The type of a variable
    has_vectors: bool

    def stored_as(self, node: CNode) -> np.dtype: ...
    def scale(self, port: CNode) -> float: ...
    def data(self, constant: CNode) -> np.ndarray: ...
    def literal(self, constant: CNode) -> str: ...
    def load(self, buffer: CNode, node: CNode, pointer: str, count: str | None) -> str: ...
    def store(self, buffer: CNode, node: CNode, pointer: str, value: str, count: str | None) -> str: ...
    def computed(self, node: CNode, operands: Sequence[str]) -> str: ...
    def flag(self, node: CNode, test: str) -> str: ...
    def is_set(self, flag: str) -> str: ...
    def truncated(self, node: CNode, real: str) -> str: ...
    def reduction(self, node: CNode, value: str, count: str | None) -> tuple[str, str, list[str], str]: ...
    def bias(self, product: CNode) -> np.ndarray: ...
    def scales(self, product: CNode, term: int) -> np.ndarray: ...
    def rounding(
        self, buffer: CNode, node: CNode, matrix: CMatrix, x: str, q: str, unit: str
    ) -> list[str]: ...


def expression(arithmetic: Arithmetic, node: CNode, operands: Sequence[str]) -> str:
    first = node.operands[0].node
    if node.is_real and (first.is_real or node.op == "cast"):
        return arithmetic.computed(node, operands)
    if node.op in TESTS:
        return arithmetic.flag(node, f"{operands[0]} {SIGNS[node.op]} {operands[1]}")
    if node.op == "select":
        return f"{arithmetic.is_set(operands[0])} ? {operands[1]} : {operands[2]}"
    value = arithmetic.truncated(node, operands[0]) if first.is_real else of_integers(node.op, *operands)
    return f"({c_type(node.dtype)})({value})"


def of_integers(op: str, a: str, b: str = "") -> str:
    """They wrap around, as TensorFlow's do."""
    if op in ("add", "sub", "mul"):
        return f"(uint64_t){a} {SIGNS[op]} (uint64_t){b}"
    return {
        "copy": a,
        "cast": a,
        "abs": f"{a} > 0 ? (uint64_t){a} : 0 - (uint64_t){a}",
        "div": f"kseq_quotient({a}, {b})",
        "floor_div": f"kseq_floor_quotient({a}, {b})",
        "maximum": f"(int64_t){a} > (int64_t){b} ? {a} : {b}",
        "minimum": f"(int64_t){a} < (int64_t){b} ? {a} : {b}",
    }[op]


class Floating:
    library: Sequence[str] = "forms.h", "floats.h", "float_products.h", "int8_products.h"
    real, has_vectors = "kseq_real", True

    def __init__(self, constants: ConstantPool) -> None:
        self._constants = constants

    def stored_as(self, node: CNode) -> np.dtype:
        return node.dtype

    def scale(self, port: CNode) -> float:
        return 0.0

    def data(self, constant: CNode) -> np.ndarray:
        return constant.data

    def literal(self, constant: CNode) -> str:
        return f"kseq_all({literal(constant.data[0])})"

    def load(self, buffer: CNode, node: CNode, pointer: str, count: str | None) -> str:
        return f"kseq_load({pointer}, {count})" if count else f"kseq_all(*({pointer}))"

    def store(self, buffer: CNode, node: CNode, pointer: str, value: str, count: str | None) -> str:
        is_new = buffer.op == "state" and (node.op != "copy" or node.operands[0].node is not buffer)
        return f"kseq_store({pointer}, {f'kseq_cleared({value})' if is_new else value}, {count or 1});"

    def computed(self, node: CNode, operands: Sequence[str]) -> str:
        a, *rest = operands
        if node.op in TESTS:
            return f"KSEQ_PICK({a} {SIGNS[node.op]} {rest[0]}, kseq_all(1.0f), kseq_all(0.0f))"
        if node.op in SIGNS:
            return f"{a} {SIGNS[node.op]} {rest[0]}"
        if node.op == "select":
            return f"KSEQ_PICK({a} != kseq_all(0.0f), {rest[0]}, {rest[1]})"
        if node.op == "cast":
            return f"kseq_all((float){a})"
        return a if node.op in ("copy", "lookup") else f"kseq_{node.op}({', '.join(operands)})"

    def flag(self, node: CNode, test: str) -> str:
        return f"kseq_all({test} ? 1.0f : 0.0f)"

    def is_set(self, flag: str) -> str:
        return f"KSEQ_LANE({flag}, 0) != 0.0f"

    def truncated(self, node: CNode, real: str) -> str:
        limit = 2.0 ** (63 if node.dtype.itemsize > 4 else 31) * (1 - 2.0**-24)
        return f"kseq_truncated({real}, {literal(limit)})"

    def reduction(self, node: CNode, value: str, count: str | None) -> tuple[str, str, list[str], str]:
        """The start of `total`, a step, what follows the loop, and the result. A `count` folds lanes."""
        largest = float(np.finfo(REAL).max)
        none = literal({"add": 0, "mul": 1, "maximum": -largest, "minimum": largest}[node.data])
        value = f"kseq_only({value}, {count}, {none})" if count else value
        fold = [f"KSEQ_FOLD(kseq_{node.data}, total);"] if count else []
        return (
            f"kseq_real total = kseq_all({none});",
            f"total = kseq_{node.data}({value}, total);",
            fold,
            "total",
        )

    def bias(self, product: CNode) -> np.ndarray:
        return product.data.bias.astype(REAL)

    def scales(self, product: CNode, term: int) -> np.ndarray:
        return product.data.matrices[term].scales

    def rounding(self, buffer: CNode, node: CNode, matrix: CMatrix, x: str, q: str, unit: str) -> list[str]:
        levels = "127" if matrix.is_coarse else "KSEQ_MOST_LEVELS"
        return [f"{unit} = kseq_round({x}, {matrix.depth}, {levels}, {q});"]
