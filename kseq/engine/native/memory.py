"""Where everything that a kernel touches lies. Offsets and strides are in bytes."""

import math
from typing import NamedTuple

from kseq.engine.native.code import FLOAT, WORD, ceil_divide
from kseq.engine.native.plan import Plan
from kseq.engine.native.runtime import packed_bytes
from kseq.engine.native.schedule import Schedule
from kseq.engine.native.target import Target
from kseq.engine.program import Node
from kseq.engine.program.nodes import Matrix

# The most (row, step) pairs in a chunk, and so the most rows that take a step together.
CHUNK = 128
LINE = 64


class Extent(NamedTuple):
    offset: int
    stride: int


class Memory:
    """The workspace is the packed matrices and then, for each thread, a part of `per_thread` bytes.

    The history holds one array for each node, with a row for each (row, step) pair of the batch. The offsets
    of those arrays are for one such pair.
    """

    def __init__(self, plan: Plan, schedule: Schedule, target: Target) -> None:
        self.packed: dict[Matrix, int] = {}
        self.shared = 0
        for matrix in dict.fromkeys(
            t.detail for tasks in schedule.phases for t in tasks if isinstance(t, Node)
        ):
            shape = (matrix.columns, matrix.rows) if matrix.transposed else (matrix.rows, matrix.columns)
            self.packed[matrix] = self.shared
            self.shared += _lines(packed_bytes(target, *shape))

        self.history: dict[Node, Extent] = {}
        self.history_stride = 0
        strides = {node: _history_stride(node) for node in plan.history}
        for node, stride in sorted(strides.items(), key=lambda item: item[1] < LINE):  # Aligned ones first
            self.history[node] = Extent(self.history_stride, stride)
            self.history_stride += stride

        # A thread sums the parameters' gradients for its own rows, in the first `summed` bytes of its part.
        self.per_thread = 0
        self.sum_shapes = {
            index: (math.prod(port.shape[:-1]), port.shape[-1])
            for index, port in enumerate(plan.outputs, len(plan.inputs))
            if port.kind == "parameter"
        }
        self.sums = {index: self._reserve(*shape) for index, shape in self.sum_shapes.items()}
        self.summed = self.per_thread
        self.buffers = {n: self._reserve(CHUNK, n.width) for n in schedule.buffered if n not in self.history}
        self.rows, self.positions, self.starts = (
            self._reserve(1, (CHUNK + 1) * WORD // FLOAT).offset for _ in range(3)
        )

    def _reserve(self, rows: int, width: int) -> Extent:
        # Rows an odd number of cache lines apart do not compete for the same cache sets.
        extent = Extent(self.per_thread, _lines(width * FLOAT) | LINE)
        self.per_thread += rows * extent.stride + LINE
        return extent


def _history_stride(node: Node) -> int:
    """Both passes must agree on this, so it cannot depend on what either of them does with the node."""
    if node.width == 1 and node.op != "matmul":
        return FLOAT
    size = _lines(node.width * FLOAT)
    return size if size % (8 * LINE) else size + LINE


def _lines(size: int) -> int:
    return ceil_divide(size, LINE) * LINE
