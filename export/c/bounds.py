"""The interval that each node of an integer file stays within, whatever the input.

Bounds are proved from the operands where that leaves enough bits. Elsewhere the node saturates, well beyond
what calibration met.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kseq.export.c.graph import TESTS, CNode, CStep, Interval
from kseq.export.c.weighing import Precision

MOST_LEVELS = 2**14  # Of an operand. With one bit more, it would not split into two signed bytes.
_ROOM = {16: 4, 32: 64}  # By bits: the range of a port, a state or an operand, over the peak in calibration
_CAP, _STEEP_CAP = 16, 256  # The same for any other node. A quiet input takes a quotient far.
_STEEP = {"div", "rsqrt", "exp", "pow"}
_TOP_BIT = 29  # Two such values add up with room to spare.
_TINY = 2.0**-40


class Bounds:
    """
    Attributes:
        intervals: Of each node.
        shifts: The fraction bits of each real node, in a variable or in a buffer of its own.
        stored: The bits and the fraction bits of each real input, state and output.
        saturating: The nodes that must be held within their intervals.
    """

    def __init__(self, step: CStep, precision: Precision) -> None:
        self.intervals: dict[CNode, Interval] = {}
        self.shifts: dict[CNode, int] = {}
        self.stored: dict[CNode, tuple[int, int]] = {}
        self.saturating: set[CNode] = set()
        self._seen: dict[CNode, Interval] = {}
        given = [*step.inputs.values(), *(state for state, _ in step.states.values())]
        marks = _marks(step)
        for node in (node for node in given if node.is_real):
            bits = precision.state if node.op == "state" else precision.ports
            sizes = [2 * float(np.nan_to_num(np.abs(mark.data)).max()) for mark in marks[node]]
            self._store(node, bits, max([_ROOM[bits] * (peak(node.seen or (0, 0)) or 1), *sizes]))
            for mark in marks[node]:  # As the caller rounds it
                unit = 2.0 ** -self.stored[node][1]
                mark.data = (np.rint(mark.data.astype(float) / unit) * unit).astype(mark.data.dtype)
        for node in dict.fromkeys([*given, *step.nodes()]):
            self.add(node)
        for port, new in step.outputs.values():
            if port.is_real:
                seen = peak(port.seen or self._seen[new]) or math.inf
                self._store(
                    port, precision.ports, min(peak(self.intervals[new]), _ROOM[precision.ports] * seen)
                )

    def add(self, node: CNode) -> None:
        if node in self.intervals:
            return
        for view in node.operands:
            self.add(view.node)
        proved = self._proved(node, self.intervals)
        self._seen[node] = node.seen or self._proved(node, self._seen)
        cap = (_STEEP_CAP if node.op in _STEEP else _CAP) * peak(self._seen[node])
        if not 0 < cap < math.inf:  # Calibration never met it, and may have missed it by chance.
            cap = peak(proved) if peak(proved) < math.inf else 2.0**12
        if node.is_real and node.op not in ("product", "input", "state") and not peak(proved) <= 2 * cap:
            limit = 2.0 ** math.ceil(math.log2(cap))
            proved = float(np.clip(proved[0], -limit, limit)), float(np.clip(proved[1], -limit, limit))
            self.saturating.add(node)
        self.intervals[node], self.shifts[node] = proved, shift_for(peak(proved), 2**_TOP_BIT)
        if node.op == "product":  # Its multipliers are fractions of 32 bits.
            units = (m.largest_scale * 2.0 ** -self.operand_shift(x.node) for x, m in node.terms)
            self.shifts[node] = min(self.shifts[node], shift_for(max(units), 0.49))

    def operand_shift(self, node: CNode) -> int:
        """The fraction bits of a product's operand."""
        seen = peak(self._seen[node]) or math.inf
        return shift_for(min(peak(self.intervals[node]), _ROOM[16] * seen), MOST_LEVELS)

    def _store(self, port: CNode, bits: int, size: float) -> None:
        self.stored[port] = bits, shift_for(size, 2 ** (bits - 1) - 1)

    def _proved(self, node: CNode, known: dict[CNode, Interval]) -> Interval:
        operands = [known[view.node] for view in node.operands]
        if node.op == "constant":
            values = np.nan_to_num(node.data)
            return float(values.min()), float(values.max())
        if node.op in ("join", "copy", "lookup", "select"):
            sources = operands[:1] if node.op == "lookup" else operands[node.op == "select" :]
            return min(low for low, _ in sources), max(high for _, high in sources)
        if not node.is_real:
            return float(np.iinfo(node.dtype).min), float(np.iinfo(node.dtype).max)
        if node in self.stored:
            bits, shift = self.stored[node]
            return -(2.0 ** (bits - 1 - shift)), 2.0 ** (bits - 1 - shift)
        if node.op == "product":
            size = np.abs(node.data.bias).astype(float)
            for (x, matrix), interval in zip(node.terms, operands, strict=True):
                largest = min(peak(interval), MOST_LEVELS * 2.0 ** -self.operand_shift(x.node))
                size += np.abs(matrix.values, dtype=float).sum(1) * matrix.scales * largest
            return -size.max(), size.max()
        if node.op == "reduce":
            count = node.operands[0].size // node.size if node.data == "add" else 1
            return operands[0][0] * count, operands[0][1] * count
        if node.op == "mul" and node.operands[0] == node.operands[1]:
            return 0.0, peak(operands[0]) ** 2
        return _of_function(node.op, operands)


def _marks(step: CStep) -> dict[CNode, list[CNode]]:
    """The constants that each input is matched with, as by `Masking`. Calibration may hold none of them."""
    marks: dict[CNode, list[CNode]] = defaultdict(list)
    for node in step.nodes():
        if node.op in ("equal", "not_equal"):
            for given, mark in itertools.permutations(view.node for view in node.operands):
                marks[given] += [mark] * (given.op == "input" and mark.op == "constant")
    return marks


def peak(interval: Interval) -> float:
    return max(abs(interval[0]), abs(interval[1]))


def shift_for(size: float, most: float) -> int:
    return math.floor(math.log2(most / max(size, _TINY)))


def _of_function(op: str, operands: Sequence[Interval]) -> Interval:
    """All but these few have their extremes at the corners."""
    (low, high), everything = operands[0], (-math.inf, math.inf)
    if op in TESTS or op == "logistic":
        return 0.0, 1.0
    if op in ("tanh", "erf", "sin", "cos"):
        return -1.0, 1.0
    if op == "abs":
        return 0.0, peak(operands[0])
    if op == "pow" or (op == "div" and operands[1][0] <= 0 <= operands[1][1]):
        return everything
    if op in ("log", "sqrt", "rsqrt"):
        operands = [(max(low, _TINY**2 * (op == "log")), max(high, _TINY))]
    named: dict[str, Callable[..., Any]] = {
        "sub": np.subtract,
        "mul": np.multiply,
        "div": np.divide,
        "cast": float,
        "rsqrt": lambda x: x**-0.5,
    }
    with np.errstate(all="ignore"):
        corners = [
            (named.get(op) or getattr(np, op))(*map(np.float64, xs)) for xs in itertools.product(*operands)
        ]
    return everything if np.isnan(corners).any() else (float(min(corners)), float(max(corners)))
