"""Lays out weights in the order in which they are read, and prints their products."""

from collections.abc import Callable, Container, Sequence

import numpy as np

from kseq.export.c.functions import CFunction
from kseq.export.c.graph import Matrix, Node, View
from kseq.export.c.loops import Axis, Body, has_lanes, lanes_of
from kseq.export.c.schedule import bundles_of, tile_of
from kseq.export.c.stages import Stage
from kseq.export.c.text import block, loop, offset, times

_WIDEST_TILE = 64
_PAIRED = [0, 2, 1, 3]  # See the library.


class Gates:
    """Products of the same operands. A tile holds `tile` columns of the first, then as many of the next."""

    def __init__(self, function: CFunction, nodes: Sequence[Node], tile: int) -> None:
        self._function, self.nodes, self._tile = function, nodes, tile
        self.size = len(nodes[0].data.bias)
        self.columns = self.size * len(nodes)
        self.terms = list(enumerate(nodes[0].operands))

    def matrix(self, term: int) -> Matrix:
        return self.nodes[0].data.matrices[term]

    def bias(self) -> str:
        return self._constant("bias", self._function.arithmetic.bias)

    def tiles(self, lines: Callable[[str | int, int], list[str]]) -> list[str]:
        """`lines` takes the first column of a tile, within a gate, and their number."""
        whole, rest = divmod(self.size, self._tile)
        many = loop("first", whole * self._tile, lines("first", self._tile), self._tile) if whole > 1 else []
        one = block("", lines(0, self._tile)) if whole == 1 else []
        return many + one + (block("", lines(whole * self._tile, rest)) if rest else [])

    def at(self, array: str, first: str | int, factor: int = 1) -> str:
        factor *= len(self.nodes)
        return offset(array, times(first, factor) if isinstance(first, str) else first * factor)

    def call(
        self, term: int, first: str | int, count: int, x: str, start: str, y: str, rows: Sequence[object] = ()
    ) -> str:
        """`rows` are the steps of x, start and y, and their number. An `x` for int8 names a rounded operand."""
        matrix, width = self.matrix(term), count * len(self.nodes)
        depth = matrix.values.shape[1]
        x_step, start_step, y_step, number = rows or (0, 0, 0, 1)
        if matrix.scales is None:
            w = self.at(self._weights(term), first, depth)
            if rows:
                return f"kseq_multiply_rows({w}, {depth}, {width}, {x}, {x_step}, {start}, {start_step}, {y}, {y_step}, {number});"
            return f"kseq_multiply({w}, {depth}, {width}, {x}, {start}, {y});"
        w = self.at(self._weights(term), first, depth + -depth % 4)
        scales = self.at(
            self._constant("scales", lambda node: self._function.arithmetic.scales(node, term)), first
        )
        return (
            f"kseq_multiply8({w}, {scales}, {depth}, {width}, {x}, {x}_unit, {int(matrix.is_coarse)}, "
            f"{start}, {start_step}, {y}, {y_step}, {number});"
        )

    def _tiled(self, values: Callable[[Node], np.ndarray]) -> list[np.ndarray]:
        gates = list(map(values, self.nodes))
        return [
            np.concatenate([x[at : at + self._tile] for x in gates]) for at in range(0, self.size, self._tile)
        ]

    def _constant(self, kind: str, values: Callable[[Node], np.ndarray]) -> str:
        return self._function.constants(kind, np.concatenate(self._tiled(values)))

    def _weights(self, term: int) -> str:
        tiles = self._tiled(lambda node: node.data.matrices[term].values)
        overrun = -len(tiles[-1]) % 16 * 4
        if self.matrix(term).scales is not None:
            tiles = [np.pad(x, [(0, -size % 4) for size in x.shape]) for x in tiles]
            tiles = [x.reshape(len(x), -1, 4)[..., _PAIRED] for x in tiles]
        flat = np.concatenate([x.swapaxes(0, 1).ravel() for x in tiles])
        return self._function.constants("weights", np.pad(flat, (0, overrun // flat.itemsize)))


def fused(function: CFunction, stage: Stage, ahead: Container[View]) -> list[str]:
    """For one row. Where several steps are taken together, the `ahead` terms have been summed already."""
    bundles = [Gates(function, nodes, tile_of(stage)) for nodes in bundles_of(stage)]
    rounded: dict[tuple[View, bool], str] = {}
    lines = []
    for gates in bundles:
        for term, view in gates.terms:
            matrix = gates.matrix(term)
            if matrix.scales is not None and (key := (view, matrix.is_coarse)) not in rounded:
                rounded[key] = name = f"q{len(rounded)}"
                rounding = _rounding(function, view, matrix, function.pointer(view), name, "")
                lines += _operand(function, name, matrix, "") + (
                    block("if (KSEQ_SPAN == 1)", rounding) if view in ahead else rounding
                )
    function.stack += sum(4 * min(gates.size, tile_of(stage)) * len(gates.nodes) for gates in bundles)

    def tile(first: str | int, count: int) -> list[str]:
        lines, pointers, done = [], {}, 0
        for index, gates in enumerate(bundles):
            z, start = f"z{index}", gates.at(gates.bias(), first)
            lines.append(f"kseq_sum {z}[{count * len(gates.nodes)}] KSEQ_ALIGNED;")
            early = [term for term in gates.terms if term[1] in ahead]
            for term, view in sorted(gates.terms, key=lambda term: term not in early):
                x = (
                    rounded.get((view, gates.matrix(term).is_coarse))
                    if gates.matrix(term).scales is not None
                    else None
                )
                if (
                    early
                    and len(early) < len(gates.terms)
                    and start == z
                    and (term, view) == next(t for t in gates.terms if t not in early)
                ):
                    start = f"KSEQ_SPAN > 1 ? {gates.at(offset('ahead', done), first)} : {z}"
                lines.append(
                    "if (KSEQ_SPAN == 1) " * (view in ahead)
                    + gates.call(term, first, count, x or function.pointer(view), start, z)
                )
                start = z
            source = (
                f"(KSEQ_SPAN > 1 ? {gates.at(offset('ahead', done), first)} : {z})"
                if early == gates.terms
                else z
            )
            pointers |= {node: offset(source, place * count, "j") for place, node in enumerate(gates.nodes)}
            done += gates.columns * bool(early)
        axis = Axis(f"({offset('j', first)})" if first else "j", count, 1)
        lanes = axis if has_lanes(function, stage, axis) else None
        body = Body(function, stage, [axis], lanes, lanes and lanes_of(count, "j")).lines(pointers)
        return lines + loop("j", count, body, "KSEQ_LANES" if lanes else 1)

    return lines + bundles[0].tiles(tile)


def ahead_of(
    function: CFunction, stage: Stage, ahead: Container[View], steps: Callable[[Node], int], y_step: int
) -> list[str]:
    """Sums the `ahead` terms for `rows` steps into `y`. `steps` says how far apart the steps of a buffer lie."""
    lines, done = [], 0
    for nodes in bundles_of(stage):
        gates = Gates(function, nodes, tile_of(stage))
        if terms := [
            (term, function.pointer(view), steps(view.node)) for term, view in gates.terms if view in ahead
        ]:
            lines += _of_rows(function, gates, terms, offset("y", done), y_step, "rows")
            done += gates.columns
    return lines


def width_ahead(stage: Stage, ahead: Container[View]) -> int:
    return sum(node.size for node in stage.products if any(view in ahead for view in node.operands))


def alone(function: CFunction, stage: Stage) -> list[str]:
    """For a product that has a stage to itself. The last of its rows' axes is taken several at a time."""
    ((node, target),) = stage.stores
    gates = Gates(function, [node], _WIDEST_TILE)
    corners = [view.transposed(range(len(view.shape) - 1)) for view in node.operands]
    ends = sorted({1, corners[0].size, *(cut for view in corners for cut in view.cuts)})
    rows, outer = ends[1] if ends[1:] else 1, list(zip(ends[1:], ends[2:], strict=False))

    def moved(pointer: str, stride: Callable[[int], int]) -> str:
        return offset(pointer, *(times(f"i{n}", stride(unit)) for n, (unit, _) in enumerate(outer)))

    terms = [
        (term, moved(function.pointer(view), corner.stride_at), corner.stride_at(1))
        for (term, view), corner in zip(gates.terms, corners, strict=True)
    ]
    y = moved(function.pointer(target, is_written=True), lambda unit: unit * gates.columns)
    lines = _of_rows(function, gates, terms, y, gates.columns, rows)
    for n, (unit, end) in enumerate(outer):
        lines = loop(f"i{n}", end // unit, lines)
    return lines


def _of_rows(
    function: CFunction,
    gates: Gates,
    terms: Sequence[tuple[int, str, int]],
    y: str,
    y_step: int,
    rows: str | int,
) -> list[str]:
    """Each term has its number, its operand, and how far apart the operand's rows lie."""
    lines, stack, y = [], function.stack, offset(y, times("row", y_step))
    for place, (term, x, x_step) in enumerate(terms):
        matrix, x, own = gates.matrix(term), offset(x, times("row", x_step)), []
        start, steps = (
            (y, (x_step, y_step, y_step, "count")) if place else (gates.bias(), (x_step, 0, y_step, "count"))
        )
        if matrix.scales is not None:
            rounding = _rounding(
                function, gates.terms[term][1], matrix, offset(x, times("r", x_step)), "q", "r"
            )
            function.stack = 0
            own, x = _operand(function, "q", matrix, "KSEQ_ROWS") + loop("r", "count", rounding), "q"
            stack = max(stack, function.stack)

        def tile(
            first: str | int,
            count: int,
            term: int = term,
            x: str = x,
            start: str = start,
            steps: Sequence[object] = steps,
        ) -> list[str]:
            return [gates.call(term, first, count, x, gates.at(start, first), gates.at(y, first), steps)]

        lines += block("", own + gates.tiles(tile))
    function.stack = stack
    return loop("row", rows, [f"const int count = KSEQ_LEAST({rows} - row, KSEQ_ROWS);", *lines], "KSEQ_ROWS")


def _operand(function: CFunction, name: str, matrix: Matrix, rows: str) -> list[str]:
    depth = matrix.values.shape[1]
    function.stack += 2 * (depth + -depth % 4) + 4
    return [
        f"int16_t {name}[{f'{rows} * ' * bool(rows)}KSEQ_ROOM({depth})] KSEQ_ALIGNED;",
        f"kseq_sum {name}_unit[{rows or 1}];",
    ]


def _rounding(function: CFunction, view: View, matrix: Matrix, x: str, name: str, row: str) -> list[str]:
    depth = matrix.values.shape[1]
    q = offset(name, f"{row} * KSEQ_ROOM({depth})" * bool(row))
    lines = function.arithmetic.rounding(
        function.buffer(view.node), view.node, matrix, x, q, f"{name}_unit[{row or 0}]"
    )
    return [*lines, f"kseq_arrange({q}, {depth}, {int(matrix.is_coarse)});"]
