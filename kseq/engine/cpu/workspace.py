"""Where everything that a kernel touches lies. Offsets and strides are in bytes."""

import math
from typing import Any, NamedTuple

from kseq.engine.cpu.code import FLOAT, LINE, WORD, ceil_divide
from kseq.engine.cpu.plan import CpuPlan
from kseq.engine.cpu.processor import Cpu
from kseq.engine.cpu.runtime import packed_bytes
from kseq.engine.cpu.schedule import CpuSchedule
from kseq.program import Node
from kseq.program.nodes import Matrix

# The most (row, step) pairs in a chunk, and so the most rows that take a step together.
CHUNK = 128


class Extent(NamedTuple):
    offset: int
    stride: int


class Workspace:
    """The workspace is the packed matrices and then, for each thread, a part of `per_thread` bytes."""

    def __init__(self, plan: CpuPlan, schedule: CpuSchedule, cpu: Cpu) -> None:
        self.packed: dict[Matrix, int] = {}
        self.shared = 0
        for matrix in dict.fromkeys(
            t.detail for tasks in schedule.phases for t in tasks if isinstance(t, Node)
        ):
            shape = (matrix.columns, matrix.rows) if matrix.transposed else (matrix.rows, matrix.columns)
            self.packed[matrix] = self.shared
            self.shared += _lines(packed_bytes(cpu, *shape))

        # A thread sums the parameters' gradients for its own rows, in the first `summed` bytes of its part.
        self.per_thread = 0
        summed = [output for output in plan.outputs if output.kind == "parameter"]
        self.sum_shapes = {each.name: (math.prod(each.shape[:-1]), each.shape[-1]) for each in summed}
        self.sums = {name: self._reserve(*shape) for name, shape in self.sum_shapes.items()}
        self.summed = self.per_thread
        self.buffers = {n: self._reserve(CHUNK, n.width) for n in schedule.buffered if n not in plan.history}
        indices = (CHUNK + 1) * WORD // FLOAT
        self.rows, self.positions, self.starts = (self._reserve(1, indices).offset for _ in range(3))

    def size(self, threads: Any) -> Any:
        return self.shared + threads * self.per_thread

    def _reserve(self, rows: int, width: int) -> Extent:
        # Rows an odd number of cache lines apart do not compete for the same cache sets.
        extent = Extent(self.per_thread, _lines(width * FLOAT) | LINE)
        self.per_thread += rows * extent.stride + LINE
        return extent


def _lines(size: int) -> int:
    return ceil_divide(size, LINE) * LINE
