"""Decides where each node of a plan lives on the chip, and between which barriers it is computed."""

import math
from collections.abc import Iterator

from kseq.engine.device import Gpu
from kseq.engine.gpu.plan import GpuPlan
from kseq.engine.gpu.products import FLOAT, QUAD, Tiling, tile
from kseq.program import Node, Unsupported, nodes

IN_TENSORS = ("parameter", "row", "sequence")
WARP = 32
_THREADS = 256  # With more, a thread could not have all of its 255 registers.
_REGISTERS = 255
_WORKING_REGISTERS = 36  # Addresses, sums and values in flight, as seen in the assembler's reports
_WEIGHTS_FOR_A_THREAD = 64
_VALUES_FOR_A_THREAD = 2000


class GpuSchedule:
    """One block of threads runs one row. The first `lanes` threads do the element-wise work.

    Element i of a held node is in a register of thread i % lanes, and a node of width 1 is in all of them.
    Numbers pass between threads through shared memory, in buffers that each serve one purpose.
    """

    def __init__(self, plan: GpuPlan, gpu: Gpu) -> None:
        self.held = self._held(plan)
        self.levels: dict[Node, int] = {}  # How many barriers of a step come before a node is known
        for node in nodes.ancestors(self.held):
            wait = 2 if node.op == "matmul" else int(node.op in nodes.REDUCTIONS or self.is_moved(node))
            self.levels[node] = max((self.levels[arg] for arg in node.args), default=0) + wait
        self.multiplied = [node for node in self.levels if node.op == "matmul"]
        matrices = list(dict.fromkeys(node.detail for node in self.multiplied))
        weights = sum(matrix.rows * matrix.columns for matrix in matrices)
        self.lanes = min(_rounded_up(max(node.width for node in self.held), WARP), _THREADS)
        wanted = 1 << math.ceil(math.log2(max(weights / _WEIGHTS_FOR_A_THREAD, WARP)))
        self.threads = max(min(wanted, _THREADS), self.lanes)
        free = self._free_quads(plan)
        tilings = [tile(m, self.threads, self.lanes, free * m.rows * m.columns // weights) for m in matrices]
        self.tilings = {tiling.matrix: tiling for tiling in tilings if tiling}
        if None in tilings or sum(map(self.slots, self.held)) > _VALUES_FOR_A_THREAD:
            raise Unsupported("the cell is too wide for one multiprocessor")
        self.shared_bytes = 0
        self.buffers = {key: self._allocate(size * FLOAT) for key, size in self._buffers()}
        self.buffer_bytes = self.shared_bytes
        self.placements = dict(self._place_weights(free))
        if self.shared_bytes > gpu.shared_bytes:
            raise Unsupported("the recurrent weights do not fit in one multiprocessor")

    def slots(self, node: Node) -> int:
        return math.ceil(node.width / self.lanes)

    @staticmethod
    def is_moved(node: Node) -> bool:
        """Whether the node's elements are in the registers of other threads."""
        is_read = node.op == "slice" and node.args[0].op in (*IN_TENSORS, "matmul")
        return node.op in ("slice", "concatenate") and not is_read

    def _held(self, plan: GpuPlan) -> list[Node]:
        """The nodes that need registers, arguments first. The others are read or written in parts."""
        roots = [*(node for carry in plan.carries for node in carry), *plan.writes]
        held = {node for carry in plan.carries for node in carry}
        held.update(part for write in plan.writes for _, part in parts_of(write))
        order = nodes.ancestors(roots)
        for node in reversed(order):
            if node.op == "matmul":
                held.update(part for _, part in parts_of(node.args[0]))
            elif node in held and node.op == "concatenate":
                held.update(part for _, part in parts_of(node))
            elif node in held and (node.op != "slice" or self.is_moved(node)):
                held.update(node.args)
        return [node for node in order if node in held]

    def _buffers(self) -> Iterator[tuple[tuple[str, Node], int]]:
        for node in self.multiplied:
            tiling = self.tilings[node.detail]
            yield ("row", node), tiling.terms
            yield ("parts", node), tiling.splits * tiling.width
        for node in self.held:
            if node.op in nodes.REDUCTIONS:
                yield ("warps", node), self.lanes // WARP
            elif self.is_moved(node):
                yield ("moved", node), node.args[0].width if node.op == "slice" else node.width

    def _free_quads(self, plan: GpuPlan) -> int:
        """How many fours of a thread's registers can hold weights."""
        lasting = sum(self.slots(carry.leaf) for carry in plan.carries)
        for node in self.held:
            source = node.args[0] if node.op == "slice" else node
            lasting += self.slots(node) * {"parameter": 1, "row": 1, "sequence": 2}.get(source.op, 0)
        return max(_REGISTERS - _WORKING_REGISTERS - lasting, 0) // 4

    def _place_weights(self, free: int) -> Iterator[tuple[Tiling, tuple[int, int]]]:
        """For each matrix: how many of a thread's quads are in registers, and the offset of the rest."""
        total = sum(tiling.quads for tiling in self.tilings.values())
        for tiling in self.tilings.values():
            in_registers = min(tiling.quads * free // total, tiling.quads)
            yield (
                tiling,
                (in_registers, self._allocate((tiling.quads - in_registers) * tiling.threads * QUAD)),
            )

    def _allocate(self, size: int) -> int:
        offset = self.shared_bytes
        self.shared_bytes += _rounded_up(size, QUAD)
        return offset


def parts_of(node: Node, start: int = 0) -> list[tuple[int, Node]]:
    """The pieces of a concatenation, at any depth, each with its first column."""
    if node.op != "concatenate":
        return [(start, node)]
    return [piece for at, part in nodes.placed(node) for piece in parts_of(part, start + at)]


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
