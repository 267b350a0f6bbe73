"""Prints the stages that have products."""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from kseq.export.c.functions import CFunction
from kseq.export.c.graph import CMatrix, CNode, View
from kseq.export.c.loops import Axis, Body, has_lanes, lanes_of
from kseq.export.c.stages import Stage
from kseq.export.c.text import block, loop, offset, times
from kseq.export.c.tiles import WIDEST_TILE, Gates, Rows, Tile, bundles_of, tile_of

_CACHE_BYTES = 32 * 1024  # The smallest that is common


class _RowTerm(NamedTuple):
    number: int
    x: str
    x_step: int  # From row to row


def fused(function: CFunction, stage: Stage, ahead: Container[View]) -> list[str]:
    """For one row. Where several steps are taken together, the `ahead` terms have been summed already."""
    bundles = [Gates(function, nodes, tile_of(stage)) for nodes in bundles_of(stage)]
    operands: dict[tuple[View, bool | None], str] = {}
    lines = []
    for view, matrix in (term for gates in bundles for term in gates.terms):
        if (key := (view, matrix.kind)) in operands:
            continue
        operands[key] = x = function.pointer(view)
        if matrix.scales is not None:
            operands[key] = name = f"q{len(operands) - 1}"
            rounding = _rounding(function, view, matrix, x, name, "")
            lines += _operand(function, name, matrix, "")
            lines += block("if (KSEQ_SPAN == 1)", rounding) if view in ahead else rounding
    function.stack += sum(4 * min(gates.size, tile_of(stage)) * len(gates.nodes) for gates in bundles)

    def of_tile(tile: Tile) -> list[str]:
        lines, pointers, done = [], dict[CNode, str](), 0
        for index, gates in enumerate(bundles):
            z, start = f"z{index}", gates.at(gates.bias(), tile)
            lines.append(f"kseq_sum {z}[{tile.size * len(gates.nodes)}] KSEQ_ALIGNED;")
            for is_early in True, False:
                terms = [(n, *term) for n, term in enumerate(gates.terms) if (term[0] in ahead) == is_early]
                for number, view, matrix in terms:
                    call = gates.call(number, tile, operands[view, matrix.kind], start, z)
                    lines.append("if (KSEQ_SPAN == 1) " * is_early + call)
                    start = z
                if is_early and terms:
                    start = f"(KSEQ_SPAN > 1 ? {gates.at(offset('ahead', done), tile)} : {z})"
                    done += gates.columns
            pointers |= {node: offset(start, n * tile.size, "j") for n, node in enumerate(gates.nodes)}
        axis = Axis(f"({tile.first} + j)" if tile.first else "j", tile.size, 1)
        lanes = axis if has_lanes(function, stage, axis) else None
        body = Body(function, stage, [axis], lanes, lanes and lanes_of(tile.size, "j")).lines(pointers)
        return lines + loop("j", tile.size, body, "KSEQ_LANES" if lanes else 1)

    return lines + bundles[0].tiles(of_tile, zigzags(stage, ahead))


def zigzags(stage: Stage, ahead: Container[View]) -> bool:
    """Whether every other step takes the tiles backwards, to start on those that are still in the cache."""
    terms = (term for node in stage.products for term in node.terms)
    is_large = sum(matrix.values.nbytes for view, matrix in terms if view not in ahead) > _CACHE_BYTES
    return is_large and stage.is_loop and stage.size >= 2 * tile_of(stage)


def ahead_of(
    function: CFunction, stage: Stage, ahead: Container[View], step_of: Callable[[CNode], int], y_step: int
) -> list[str]:
    """Sums the `ahead` terms of `rows` steps into `y`. `step_of` says how far apart a buffer's steps lie."""
    lines, done = [], 0
    for nodes in bundles_of(stage):
        gates = Gates(function, nodes, tile_of(stage))
        early = [(number, view) for number, (view, _) in enumerate(gates.terms) if view in ahead]
        if terms := [_RowTerm(number, function.pointer(view), step_of(view.node)) for number, view in early]:
            lines += _of_rows(function, gates, terms, offset("y", done), y_step, "rows")
            done += gates.columns
    return lines


def alone(function: CFunction, stage: Stage) -> list[str]:
    """For a product that has a stage to itself. The last of its rows' axes is taken several at a time."""
    ((node, target),) = stage.stores
    gates = Gates(function, [node], WIDEST_TILE)
    corners = [view.transposed(range(len(view.shape) - 1)) for view in node.operands]
    ends = sorted({corners[0].size, *(cut for view in corners for cut in view.cuts)})
    axes = [Axis(f"i{n}", end // unit, unit) for n, (unit, end) in enumerate(itertools.pairwise(ends))]

    def moved(pointer: str, rows: View) -> str:
        return offset(pointer, *(times(axis.name, rows.stride_at(axis.unit)) for axis in axes))

    terms = [
        _RowTerm(number, moved(function.pointer(node.operands[number]), rows), rows.stride_at(1))
        for number, rows in enumerate(corners)
    ]
    results = View(node, 0, (corners[0].size,), (gates.columns,))
    y = moved(function.pointer(target, is_written=True), results)
    lines = _of_rows(function, gates, terms, y, gates.columns, ends[0])
    for axis in axes:
        lines = loop(axis.name, axis.size, lines)
    return lines


def _of_rows(
    function: CFunction, gates: Gates, terms: Sequence[_RowTerm], y: str, y_step: int, rows: str | int
) -> list[str]:
    y = offset(y, times("row", y_step))

    def of_term(term: _RowTerm) -> list[str]:
        (view, matrix), x, lines = gates.terms[term.number], offset(term.x, times("row", term.x_step)), []
        start, start_step = (gates.bias(), 0) if term is terms[0] else (y, y_step)
        if matrix.scales is not None:
            rounding = _rounding(function, view, matrix, offset(x, times("r", term.x_step)), "q", "r")
            before, function.stack = function.stack, 0
            lines, x = _operand(function, "q", matrix, "KSEQ_ROWS") + loop("r", "count", rounding), "q"
            function.stack = max(before, function.stack)
        steps = Rows(term.x_step, start_step, y_step, "count")
        return lines + gates.tiles(
            lambda tile: [gates.call(term.number, tile, x, gates.at(start, tile), gates.at(y, tile), steps)]
        )

    lines = [line for term in terms for line in block("", of_term(term))]
    # Unless it is plainly 1, GCC may warn that no row is rounded.
    count = f"const int count = KSEQ_ROWS > 1 ? KSEQ_LEAST({rows} - row, KSEQ_ROWS) : 1;"
    return loop("row", rows, [count, *lines], "KSEQ_ROWS")


def _operand(function: CFunction, name: str, matrix: CMatrix, rows: str) -> list[str]:
    function.stack += 2 * (matrix.depth + -matrix.depth % 4) + 4
    return [
        f"int16_t {name}[{f'{rows} * ' * bool(rows)}KSEQ_ROOM({matrix.depth})] KSEQ_ALIGNED;",
        f"kseq_sum {name}_unit[{rows or 1}];",
    ]


def _rounding(function: CFunction, view: View, matrix: CMatrix, x: str, name: str, row: str) -> list[str]:
    q, unit = offset(name, f"{row} * KSEQ_ROOM({matrix.depth})" * bool(row)), f"{name}_unit[{row or 0}]"
    lines = function.arithmetic.rounding(function.buffer(view.node), view.node, matrix, x, q, unit)
    return [*lines, f"kseq_arrange({q}, {matrix.depth}, {int(matrix.is_coarse)});"]
