"""Prints the loops of a stage."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kseq.export.c.arithmetic import expression, of_integers
from kseq.export.c.functions import CFunction
from kseq.export.c.graph import CNode, View
from kseq.export.c.stages import Stage, has_integers
from kseq.export.c.text import WIDEST_VECTOR, literal, loop, offset, times
from kseq.export.headers import c_type


class Axis(NamedTuple):
    name: str
    size: int
    unit: int  # The values of the stage in one step of it


def loops(function: CFunction, stage: Stage) -> list[str]:
    """For a stage without products."""
    ends = sorted({1, *stage.cuts, stage.size})
    axes = [Axis(f"i{n}", end // unit, unit) for n, (unit, end) in enumerate(itertools.pairwise(ends))][::-1]
    last = stage.nodes[-1]
    run = stage.size // last.size
    lanes = max(_in_lanes(function, stage, axes, run), key=lambda axis: (axis.size, -axis.unit), default=None)
    body = Body(function, stage, axes, lanes, lanes and lanes_of(lanes.size, lanes.name))
    if last.op != "reduce":
        return _nested(axes, lanes, body.lines({}))
    folded = [axis for axis in axes if axis.unit < run]
    lines, value = body.lines({}), body.value(last.operands[0])
    lines += body.flush()
    if last.is_real:
        start, fold, after, result = function.arithmetic.reduction(
            last, value, body.count if lanes in folded else None
        )
    else:
        limits, kind = np.iinfo(last.dtype), c_type(last.dtype)
        none = {"add": 0, "mul": 1, "maximum": limits.min, "minimum": limits.max}[last.data]
        start, after, result = f"{kind} total = {literal(none, last.dtype)};", [], "total"
        fold = f"total = ({kind})({of_integers(last.data, value, 'total')});"
    kept = [axis._replace(unit=axis.unit // run) for axis in axes if axis not in folded]
    across = next((axis for axis in kept if lanes and axis.name == lanes.name), None)
    stores = Body(function, stage, kept, across, body.count if across else None)
    inner = [
        start,
        *_nested(folded, lanes, [*lines, fold]),
        *after,
        *stores.stores(last, stores.named(last, result)),
    ]
    return _nested(kept, across, inner)


def lanes_of(size: int, name: str) -> str:
    return f"{size} - {name}" if size % WIDEST_VECTOR else "KSEQ_LANES"


def has_lanes(function: CFunction, stage: Stage, axis: Axis) -> bool:
    return bool(_in_lanes(function, stage, [axis], 1))


def _in_lanes(function: CFunction, stage: Stage, axes: Sequence[Axis], run: int) -> list[Axis]:
    """The axes along which each read is of one value or of neighbours, and each store of neighbours."""
    if not function.arithmetic.has_vectors or any(map(has_integers, stage.nodes)):
        return []
    reads = [view for node in stage.nodes if node.op != "product" for view in node.operands]

    def fits(unit: int) -> bool:
        return all(view.stride_at(unit) in ((0, 1) if view.node.is_real else (0,)) for view in reads) and all(
            (unit < run or view.stride_at(unit // run) == 1)
            if node.op == "reduce"
            else view.stride_at(unit) == 1
            for node, view in stage.stores
        )

    return [axis for axis in axes if fits(axis.unit)]


def _nested(axes: Sequence[Axis], lanes: Axis | None, lines: list[str]) -> list[str]:
    for axis in sorted(axes, key=lambda axis: (axis != lanes, axis.unit)):
        lines = loop(axis.name, axis.size, lines, "KSEQ_LANES" if axis == lanes else 1)
    return lines


class Body:
    """The statements of the innermost loop. Everything is read before anything is stored."""

    def __init__(
        self, function: CFunction, stage: Stage, axes: Sequence[Axis], lanes: Axis | None, count: str | None
    ) -> None:
        self._function, self._arithmetic, self._stage = function, function.arithmetic, stage
        self._axes, self._lanes, self.count = axes, lanes, count
        self._names: dict[CNode | View, str] = {}
        self._lines: list[str] = []

    def lines(self, products: Mapping[CNode, str]) -> list[str]:
        """`products` point at their values."""
        nodes = [node for node in self._stage.nodes if node.op != "reduce"]
        for node in nodes:
            if node.op == "product":
                value = self._arithmetic.load(node, node, products[node], self.count)
            elif node.op == "lookup":
                (table, ids), (stride, rows) = node.operands, node.data
                value = self._load(table, times(f"kseq_row({self.value(ids)}, {rows})", stride))
                value = self._arithmetic.computed(node, [value]) if node.is_real else value
            else:
                value = expression(self._arithmetic, node, list(map(self.value, node.operands)))
            self._names[node] = self.named(node, value)
        return self.flush() + [line for node in nodes for line in self.stores(node, self._names[node])]

    def value(self, view: View) -> str:
        node = view.node
        if node in self._names:
            return self._names[node]
        if node.op == "constant" and node.size == 1:
            return (
                self._arithmetic.literal(node)
                if node.is_real
                else self.named(node, literal(node.data[0], node.dtype))
            )
        if view not in self._names:
            self._names[view] = self.named(node, self._load(view))
        return self._names[view]

    def named(self, node: CNode, value: str) -> str:
        name = f"{'y' if node.op == 'reduce' and node in self._stage.nodes else 'v'}{len(self._lines)}"
        self._lines.append(
            f"const {self._arithmetic.real if node.is_real else c_type(node.dtype)} {name} = {value};"
        )
        return name

    def flush(self) -> list[str]:
        """The statements since the last time."""
        new = [line for line in self._lines if line]
        self._lines = [""] * len(self._lines)
        return new

    def stores(self, node: CNode, value: str) -> list[str]:
        lines = self.flush()
        for target in (view for stored, view in self._stage.stores if stored is node):
            pointer = self._at(target, is_written=True)
            is_real = node.is_real
            lines.append(
                self._arithmetic.store(target.node, node, pointer, value, self.count)
                if is_real
                else f"*({pointer}) = {value};"
            )
        return lines

    def _load(self, view: View, *more: str) -> str:
        pointer = offset(self._at(view), *more)
        if not view.node.is_real:
            return f"*({pointer})"
        count = self.count if self._lanes and view.stride_at(self._lanes.unit) else None
        return self._arithmetic.load(self._function.buffer(view.node), view.node, pointer, count)

    def _at(self, view: View, is_written: bool = False) -> str:
        steps = (times(axis.name, view.stride_at(axis.unit)) for axis in self._axes)
        return offset(self._function.pointer(view, is_written), *steps)
