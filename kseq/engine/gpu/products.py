"""A row times a matrix that stays on the chip: in the threads' registers, and the rest in shared memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from kseq.base.trees import Tensor
from kseq.engine.gpu.ptx import Ptx, Register
from kseq.program.nodes import Matrix

FLOAT, QUAD = 4, 16  # Bytes of one float and of four


class Tiling(NamedTuple):
    """Each thread sums some terms of `columns` columns. A column's sum is thus left in `splits` parts.

    Thread s * groups + g takes the terms 4 (v * splits + s) to 3 more, for each v below `depth`.
    """

    matrix: Matrix
    columns: int
    groups: int
    splits: int
    depth: int

    @property
    def threads(self) -> int:
        return self.groups * self.splits

    @property
    def terms(self) -> int:
        """The length of the row, with its padding."""
        return 4 * self.depth * self.splits

    @property
    def width(self) -> int:
        """The length of the result, with its padding."""
        return self.groups * self.columns

    @property
    def quads(self) -> int:
        """How many fours of weights each thread holds."""
        return self.depth * self.columns

    @property
    def run(self) -> int:
        """How many of a thread's columns lie side by side."""
        return min(self.columns, 4)

    def pack(self, matrix: Tensor) -> Tensor:
        """The weights in the order in which the threads read them. A pair's have one more first axis."""
        matrix = ops.reshape(matrix, (-1, self.matrix.rows, self.matrix.columns))
        matrix = ops.swapaxes(matrix, 1, 2) if self.matrix.transposed else matrix
        count, terms, width = matrix.shape
        matrix = ops.pad(matrix, [(0, 0), (0, self.terms - terms), (0, self.width - width)])
        shape = count * self.depth, self.splits, 4, self.columns // self.run, self.groups, self.run
        return ops.transpose(ops.reshape(matrix, shape), (0, 3, 5, 1, 4, 2))


def tile(matrix: Matrix, threads: int, lanes: int, in_registers: int) -> Tiling | None:
    """The tiling that should take the fewest cycles.

    `lanes` threads add up the parts, and each thread has room for `in_registers` quads.
    """
    terms, width = (matrix.columns, matrix.rows) if matrix.transposed else (matrix.rows, matrix.columns)
    fours = math.ceil(terms / 4)

    def cycles(tiling: Tiling) -> float:
        warps = math.ceil(tiling.threads / 32)
        arithmetic = 4 * tiling.quads * math.ceil(warps / 4)
        row_reads, part_writes = 2 * tiling.depth * warps, tiling.columns * warps
        part_reads = tiling.splits * max(3 * math.ceil(width / lanes), math.ceil(width / 32))
        weight_reads = 4 * warps * max(tiling.quads - in_registers, 0)
        return arithmetic + weight_reads + row_reads + part_writes + part_reads

    choices = [
        Tiling(matrix, columns, groups, splits, math.ceil(fours / splits))
        for columns in (1, 2, 4, 8, 16)
        for groups in [math.ceil(width / columns)]
        for splits in range(1, min(threads // groups, fours) + 1)
    ]
    return min(choices, key=cycles, default=None)


class ResidentMatrix:
    """One matrix in a kernel. Quads that registers don't hold are in shared memory, from `spare`."""

    def __init__(self, code: Ptx, tiling: Tiling, in_registers: int, spare: int, address: str) -> None:
        self._code, self.tiling = code, tiling
        # Threads beyond the tiling repeat the last one's work, which is cheaper than to hold them back.
        thread = code.value("r", "min.u32", code.value("r", "mov.u32", "%tid.x"), tiling.threads - 1)
        split, group = (code.value("r", f"{op}.u32", thread, tiling.groups) for op in ("div", "rem"))
        room = code.value("r", "mov.u32", "room")
        self._row = code.value("r", "mad.lo.u32", split, QUAD, room)
        parts = code.value("r", "mad.lo.u32", split, tiling.width * FLOAT, room)
        self._parts = code.value("r", "mad.lo.u32", group, tiling.run * FLOAT, parts)
        self._spare = code.value("r", "mad.lo.u32", thread, QUAD, room)
        source, stride = code.value("d", "mad.wide.u32", thread, QUAD, address), tiling.threads * QUAD
        self._weights: list[Sequence[str] | int] = []
        for quad in range(tiling.quads):
            weights = code.load_four("global", source, quad * stride)
            # Both kinds alternate evenly, so that reading shared memory overlaps with arithmetic.
            if (quad + 1) * in_registers // tiling.quads > quad * in_registers // tiling.quads:
                self._weights.append(weights)
            else:
                code.store("shared", self._spare, spare, weights)
                self._weights.append(spare)
                spare += stride

    def multiply(self, row: int, parts: int) -> None:
        """Reads the row at one offset in shared memory, and writes the parts of the result at another."""
        code, tiling = self._code, self.tiling
        chains = 4 // tiling.run  # Four independent sums hide the latency of one.
        sums: list[list[Register]] = [[0.0] * chains for _ in range(tiling.columns)]
        weights = iter(self._weights)
        for level in range(tiling.depth):
            terms = code.load_four("shared", self._row, row + level * tiling.splits * QUAD)
            for column in sums:
                quad = next(weights)
                quad = code.load_four("shared", self._spare, quad) if isinstance(quad, int) else quad
                for i in range(4):
                    column[i % chains] = code.multiply_add(terms[i], quad[i], column[i % chains])
        totals = [combined(code, "sum", column) for column in sums]
        for first in range(0, tiling.columns, tiling.run):
            code.store(
                "shared",
                self._parts,
                parts + first * tiling.groups * FLOAT,
                totals[first : first + tiling.run],
            )


def combined(code: Ptx, op: str, values: Sequence[Register]) -> Register:
    """The values combined in pairs, which takes less time than in a chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return code.apply(op, combined(code, op, values[:half]), combined(code, op, values[half:]))
