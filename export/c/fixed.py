"""Reals as integers, each with the fraction bits that its bounds allow. Nothing here prints a float."""

import math
from collections.abc import Sequence

import numpy as np

from kseq.export.c.arithmetic import SIGNS
from kseq.export.c.bounds import MOST_LEVELS, Bounds, peak
from kseq.export.c.graph import TESTS, CMatrix, CNode
from kseq.export.c.text import ConstantPool, literal, loop

_FRACTION = 23  # Bits of a place in a table, and of a logarithm
# Each from 0 to 1. The library's kseq_curve reads them.
_CURVES = {
    "tanh": lambda t: math.tanh(8 * t),
    "erf": lambda t: math.erf(4 * t),
    "sin": lambda t: math.sin(math.pi / 2 * t),
    "log2": lambda t: math.log2(1 + t),
    "exp2": lambda t: 2**t - 1,
}


class Fixed:
    library: Sequence[str] = "forms.h", "fixed.h", "int8_products.h"
    real, has_vectors = "int32_t", False

    def __init__(self, constants: ConstantPool, bounds: Bounds) -> None:
        self._constants, self._bounds = constants, bounds

    def stored_as(self, node: CNode) -> np.dtype:
        return np.dtype(f"int{self._storage(node)[0]}") if node.is_real else node.dtype

    def scale(self, port: CNode) -> float:
        return 2.0 ** -self._storage(port)[1] if port.is_real else 0.0

    def data(self, constant: CNode) -> np.ndarray:
        return _whole(np.nan_to_num(constant.data).astype(float) * 2.0 ** self._shift(constant))

    def literal(self, constant: CNode) -> str:
        return literal(self.data(constant)[0], "int32")

    def load(self, buffer: CNode, node: CNode, pointer: str, count: str | None) -> str:
        return _shifted(f"*({pointer})", self._shift(node) - self._storage(buffer)[1])

    def store(self, buffer: CNode, node: CNode, pointer: str, value: str, count: str | None) -> str:
        bits, shift = self._storage(buffer)
        if buffer not in self._bounds.stored:
            return f"*({pointer}) = {self._fit(value, self._shift(node), buffer, is_held=buffer is node)};"
        held = _rounded(value, shift - self._shift(node), bits)
        return f"*({pointer}) = (int{bits}_t){held};"

    def computed(self, node: CNode, operands: Sequence[str]) -> str:
        op, sources = node.op, [view.node for view in node.operands]
        if op == "cast":
            return self._fit(f"(int64_t){operands[0]}", 0, node, is_wide=True)
        shifts = [self._shift(source) for source in sources if source.is_real]
        (a, *rest), (shift, *others) = operands, shifts
        if op in ("copy", "lookup", "abs"):
            return self._fit(f"kseq_abs({a})" if op == "abs" else a, shift, node)
        if op == "mul":
            return self._fit(f"(int64_t){a} * {rest[0]}", sum(shifts), node, is_wide=True)
        if op == "div":
            bits = min(max(self._shift(node) - shift + others[0], 0), 31)
            return self._fit(f"kseq_divide({a}, {rest[0]}, {bits})", shift - others[0] + bits, node, True)
        if op == "floor":
            return self._fit(_shifted(a, -max(shift, 0)), min(shift, 0), node)
        if op in {*TESTS, "add", "sub", "minimum", "maximum", "select"}:
            common = min(shifts[-2:])
            x, y = (
                _shifted(text, common - own) for text, own in zip(operands[-2:], shifts[-2:], strict=True)
            )
            if op in TESTS:
                return self.flag(node, f"{x} {SIGNS[op]} {y}")
            return self._fit(f"({a} ? {x} : {y})" if op == "select" else f"kseq_{op}({x}, {y})", common, node)
        return self._curved(node, operands, shifts)

    def _curved(self, node: CNode, operands: Sequence[str], shifts: Sequence[int]) -> str:
        op, x, shift, own = node.op, operands[0], shifts[0], self._shift(node)

        def table(name: str) -> str:
            values = np.round([_CURVES[name](t) * 2**15 for t in np.linspace(0, 1, 257)])
            return self._constants(name, values.astype("uint16"))

        def times(value: str, factor: float, bits: int) -> str:
            return _shifted64(f"(int64_t){value} * {round(factor * 2**30)}", bits - 30)

        if op in ("tanh", "erf", "logistic"):
            bits = {"tanh": 20, "erf": 21, "logistic": 19}[op] - shift
            place = f"{_shifted(x, min(bits, 0))}, {min(max(bits, 0), _FRACTION)}"
            y = f"kseq_odd({table('erf' if op == 'erf' else 'tanh')}, {place})"
            return self._fit(f"({2**29} + ({y} >> 1))" if op == "logistic" else y, 30, node)
        if op in ("sin", "cos"):
            angle = times(x, 2 / math.pi, _FRACTION - shift) + f" + {2**_FRACTION}" * (op == "cos")
            return self._fit(f"kseq_sine({table('sin')}, {angle})", 30, node)
        if op == "exp":
            power = times(x, math.log2(math.e), _FRACTION - shift)
        else:
            power = f"(kseq_log2({table('log2')}, {x}) - {literal(shift * 2**_FRACTION, 'int64')})"
        if op == "log":
            return self._fit(times(power, math.log(2), 0), _FRACTION, node, is_wide=True)
        if op == "pow":
            power = _shifted64(f"(int64_t){power} * {operands[1]}", -shifts[1])
        elif op != "exp":
            power = f"({'-' * (op == 'rsqrt')}{power} >> 1)"
        y = f"kseq_exp2({table('exp2')}, (int64_t){power} + {literal(own * 2**_FRACTION, 'int64')})"
        return f"{x} > 0 ? {y} : 0" if op == "sqrt" else y

    def flag(self, node: CNode, test: str) -> str:
        return f"{test} ? {2 ** self._shift(node)} : 0"

    def is_set(self, flag: str) -> str:
        return flag

    def truncated(self, node: CNode, real: str) -> str:
        shift = self._shift(node.operands[0].node)
        return (
            f"{real} / {2**shift}"
            if 0 < shift < 31
            else _shifted(real, -shift)
            if shift <= 0
            else f"0 * {real}"
        )

    def reduction(self, node: CNode, value: str, count: str | None) -> tuple[str, str, list[str], str]:
        shift = self._shift(node.operands[0].node)
        if node.data == "add":
            return (
                "int64_t total = 0;",
                f"total += {value};",
                [],
                self._fit("total", shift, node, is_wide=True),
            )
        none = "INT32_MIN" if node.data == "maximum" else "INT32_MAX"
        return (
            f"int32_t total = {none};",
            f"total = kseq_{node.data}({value}, total);",
            [],
            self._fit("total", shift, node),
        )

    def bias(self, product: CNode) -> np.ndarray:
        return _whole(product.data.bias.astype(float) * 2.0 ** self._shift(product))

    def scales(self, product: CNode, term: int) -> np.ndarray:
        bits = 32 + self._shift(product) - self._bounds.operand_shift(product.operands[term].node)
        return _whole(product.data.matrices[term].scales.astype(float) * 2.0**bits)

    def rounding(self, buffer: CNode, node: CNode, matrix: CMatrix, x: str, q: str, unit: str) -> list[str]:
        bits = self._bounds.operand_shift(node) - self._storage(buffer)[1]
        level = _rounded(f"({x})[k]", bits, MOST_LEVELS.bit_length())
        return [*loop("k", matrix.depth, [f"({q})[k] = (int16_t){level};"]), f"{unit} = 0;"]

    def _shift(self, node: CNode) -> int:
        self._bounds.add(node)  # Copies are made while stages are fused.
        return self._bounds.shifts[node]

    def _storage(self, buffer: CNode) -> tuple[int, int]:
        return self._bounds.stored.get(buffer) or (32, self._shift(buffer))

    def _fit(self, value: str, shift: int, node: CNode, is_wide: bool = False, is_held: bool = False) -> str:
        """From `shift` fraction bits to the node's own."""
        own = self._shift(node)
        if shift > own:
            value, shift = (_shifted64 if is_wide else _shifted)(value, own - shift), own
        if node in self._bounds.saturating and not is_held:
            limit = max(math.ceil(peak(self._bounds.intervals[node]) * 2.0**shift), 1)
            value = (
                f"kseq_clamp64({value}, {-limit}, {limit - 1})"
                if is_wide
                else _rounded(value, 0, limit.bit_length())
            )
        elif is_wide:
            value = f"(int32_t)({value})"
        return _shifted(value, own - shift)


def _whole(values: np.ndarray) -> np.ndarray:
    return np.round(values).clip(-(2**31) + 1, 2**31 - 1).astype("int32")


def _shifted(value: str, bits: int) -> str:
    """To the left, or for negative `bits` to the right."""
    return (
        f"kseq_left({value}, {min(bits, 31)})"
        if bits > 0
        else f"({value} >> {min(-bits, 31)})"
        if bits
        else value
    )


def _shifted64(value: str, bits: int) -> str:
    """Towards the left it is only ever so large that it saturates."""
    return f"({value} >> {min(-bits, 63)})" if bits < 0 else f"({value})"


def _rounded(value: str, shift: int, bits: int) -> str:
    """Shifted to the nearest integer, and held within so many bits."""
    if shift > 0:
        return _shifted(f"KSEQ_HELD({value}, {max(bits - shift, 1)})", min(shift, bits - 1))
    nearest = _shifted(f"kseq_add({value}, {2 ** min(-shift - 1, 30)})", shift) if shift else value
    return f"KSEQ_HELD({nearest}, {bits})"
