"""Generates the fused element-wise loop over one row."""

import math
from collections.abc import Callable, Container

from kseq.engine.cpu.code import FLOAT, Int, Number
from kseq.engine.cpu.schedule import KEEP, FusedLoop, computed_by
from kseq.engine.cpu.vectors import Vector, Vectors
from kseq.program import Node

# For each reduction: how two values combine, and the value that changes nothing.
_REDUCTIONS = {"sum": ("add", 0.0), "largest": ("larger", -math.inf)}

Locate = Callable[[Node], Int]


def write_loop(
    vectors: Vectors, loop: FusedLoop, buffered: Container[Node], buffer: Locate, leaf: Locate
) -> None:
    """`buffer` and `leaf` give the address of this row of a node's buffer, and of a leaf's tensor."""
    code, builder = vectors.code, vectors.builder
    order = computed_by(loop, loop.stored)

    def source(node: Node) -> Int | None:
        if node in loop.stored:
            return buffer(node)
        if node.op == "slice":
            whole = source(node.args[0])
            assert whole is not None
            return whole + node.detail * FLOAT
        return None if node.args or node.op == "number" else leaf(node)

    def place(node: Node) -> Int:
        return leaf(node) if node.op in ("row", "sequence", "parameter") else buffer(node)

    sources = {node: source(node) for node in order}
    kept = {node: buffer(node) for node in order if node in buffered and node not in loop.stored}
    writes = [(w, place(w.place) + w.start * FLOAT) for w in loop.writes if w.place is not KEEP]
    totals = {
        w: code.slot(vectors.constant(_REDUCTIONS[w.place.op][1]))
        for w, _ in writes
        if w.place.op in _REDUCTIONS
    }

    def emit(values: dict[Node, Vector], width: int, column: Number, count: int | None) -> dict[Node, Vector]:
        def load(address: Int) -> Vector:
            return vectors.load_one(address) if width == 1 else vectors.load(address + column * FLOAT, count)

        def store(address: Int, value: Vector) -> None:
            if width == 1:
                vectors.store_one(address, value)
            else:
                vectors.store(address + column * FLOAT, value, count)

        values = dict(values)
        fresh = [node for node in order if node.width == width]
        for node in fresh:
            if (address := sources[node]) is not None:
                values[node] = load(address)
            elif node.op == "number":
                values[node] = vectors.constant(node.detail)
            else:
                values[node] = vectors.apply(node.op, *(values[arg] for arg in node.args))
        for node in fresh:
            if node in kept:
                store(kept[node], values[node])
        for write, address in writes if width == loop.width else ():
            value = values[write.value]
            if write in totals:
                op, neutral = _REDUCTIONS[write.place.op]
                if count is not None:
                    value = builder.select(vectors.first(count), value, vectors.constant(neutral))
                builder.store(vectors.apply(op, builder.load(totals[write]), value), totals[write])
            else:
                store(address, vectors.apply("add", load(address), value) if write.adds else value)
        return values

    scalars = emit({}, 1, 0, None)
    if loop.width > 1:
        whole, rest = loop.width - loop.width % vectors.lanes, loop.width % vectors.lanes
        if whole:
            with code.loop(0, whole, vectors.lanes) as column:
                emit(scalars, loop.width, column, None)
        if rest:
            emit(scalars, loop.width, whole, rest)
    for write, address in writes:
        if write in totals:
            vectors.store_one(
                address, vectors.across(_REDUCTIONS[write.place.op][0], builder.load(totals[write]))
            )
