"""Generates the kernel of a plan. Each block loads the weights once, and then sweeps whole rows."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from kseq.engine.device import Gpu
from kseq.engine.gpu.plan import GpuPlan
from kseq.engine.gpu.products import FLOAT, QUAD, ResidentMatrix, Tiling, combined
from kseq.engine.gpu.ptx import Ptx, Register
from kseq.engine.gpu.schedule import IN_TENSORS, WARP, GpuSchedule, parts_of
from kseq.program import Node, nodes

CALL_TARGET = "__gpu$xla.gpu.ptx"

# A step is shorter than the latency of main memory, so the frames this far ahead are drawn into the cache.
_STEPS_AHEAD = 8
_SECTOR = 32  # Bytes
_NEUTRAL = {"sum": 0.0, "largest": -math.inf}


class GpuKernel(NamedTuple):
    """Its arguments are [rows of a direction, steps] in int32, the `inputs`, and the plan's outputs."""

    ptx: str
    name: str
    threads: int
    shared_bytes: int
    inputs: tuple[str | Tiling, ...]  # The name of a tensor, or a matrix to be packed

    def call_config(self, blocks: int, directions: int) -> str:
        """What XLA's custom call to `CALL_TARGET` takes: a dictionary in MLIR's notation."""
        sizes = {"grid_x": blocks, "grid_y": directions, "grid_z": 1, "block_x": self.threads, "block_y": 1}
        sizes |= {"block_z": 1, "shared_mem_bytes": self.shared_bytes}
        texts = {"name": self.name, "kernel_type": "ptx", "kernel_data": self.ptx}
        entries = sizes | {key: quoted(text) for key, text in texts.items()}
        return "{" + ", ".join(f"{key} = {value}" for key, value in entries.items()) + "}"


def quoted(text: str) -> str:
    """A string literal in MLIR's notation."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


@functools.lru_cache(64)
def generate(plan: GpuPlan, gpu: Gpu) -> GpuKernel:
    """Raises `Unsupported` for a plan that does not fit the GPU."""
    schedule = GpuSchedule(plan, gpu)
    writer = _Writer(plan, schedule)
    writer.write()
    arguments = 1 + len(writer.inputs) + len(plan.carries) + len(plan.writes)
    text = writer.code.module("NAME", arguments, schedule.threads)
    name = f"kseq_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return GpuKernel(
        text.replace("NAME", name), name, schedule.threads, schedule.shared_bytes, tuple(writer.inputs)
    )


class _Writer:
    def __init__(self, plan: GpuPlan, schedule: GpuSchedule) -> None:
        self.plan, self.schedule, self.code = plan, schedule, Ptx()
        self.reads = {kind: [n for n in schedule.held if _source(n).op == kind] for kind in IN_TENSORS}
        tensors = (_source(node).detail for reads in self.reads.values() for node in reads)
        self.inputs: list[str | Tiling] = [*dict.fromkeys(tensors), *schedule.tilings.values()]
        self.values: dict[Node, list[Register]] = {}
        code = self.code
        self.thread, self.direction = (code.value("r", "mov.u32", name) for name in ("%tid.x", "%ctaid.y"))
        self.room = code.value("r", "mov.u32", "room")
        self.own_room = code.value("r", "mad.lo.u32", self.thread, FLOAT, self.room)
        self.is_lane = self._first(schedule.lanes) if schedule.lanes < schedule.threads else None
        sizes = self._argument(0)
        self.rows, self.steps = (code.value("r", "ld.global.u32", f"[{sizes}+{at}]") for at in (0, 4))

    def write(self) -> None:
        code, plan, schedule = self.code, self.plan, self.schedule
        block, blocks = (code.value("r", "mov.u32", name) for name in ("%ctaid.x", "%nctaid.x"))
        with code.only(code.value("p", "setp.lt.s32", block, self.rows)):
            self._load_weights()
            with code.loop(block, self.rows, blocks) as index:
                row = code.value("r", "mad.lo.u32", self.direction, self.rows, index)
                with code.only(self.is_lane):
                    self.values |= self._read("row", row)
                    for carry in plan.carries:
                        start = self.values.get(carry.start) or [0.0] * schedule.slots(carry.leaf)
                        self.values[carry.leaf] = self._copied(start)
                with code.only(code.value("p", "setp.gt.s32", self.steps, 0)):
                    self._sweep(code.value("r", "mul.lo.u32", row, self.steps))
                with code.only(self.is_lane):
                    for output, carry in enumerate(plan.carries):
                        self._write(output, row, carry.leaf)

    def _load_weights(self) -> None:
        code, schedule = self.code, self.schedule
        for offset in range(0, schedule.buffer_bytes, schedule.threads * FLOAT):  # Zeros pad the rows.
            inside = self._first((schedule.buffer_bytes - offset) // FLOAT)
            code.store("shared", self.own_room, offset, [0.0], inside)
        self.products = {}
        for tiling, placement in schedule.placements.items():
            size, start = tiling.quads * tiling.threads * QUAD, self._input(tiling)
            address = code.value("d", "mad.wide.u32", self.direction, size, start)
            self.products[tiling.matrix] = ResidentMatrix(code, tiling, *placement, address)
        with code.only(self.is_lane):
            self.values |= self._read("parameter", self.direction)
        code.barrier()

    def _sweep(self, first_frame: str) -> None:
        code, plan, schedule = self.code, self.plan, self.schedule
        last = code.value("r", "sub.s32", self.steps, 1)

        def frame(step: Register, ahead: int) -> str:
            if ahead:
                step = code.value("r", "min.s32", code.value("r", "add.s32", step, ahead), last)
            return code.value(
                "r", "add.s32", first_frame, code.value("r", "sub.s32", last, step) if plan.reverse else step
            )

        with code.only(self.is_lane):
            self.values |= self._read("sequence", frame(0, 0))
        barriers = max(schedule.levels.values())
        with code.loop(0, self.steps, 1) as step:
            now = frame(step, 0)
            for level in range(barriers + 1):
                with code.only(self.is_lane):
                    if level == 0:
                        following = self._read("sequence", frame(step, 1))
                        self._prefetch(frame(step, _STEPS_AHEAD))
                    self._compute(level, now)
                    if level == barriers:
                        following |= {c.leaf: self._copied(self.values[c.update]) for c in plan.carries}
                        for node, values in following.items():
                            for register, value in zip(self.values[node], values, strict=True):
                                code.emit("mov.f32", register, value)
                for node in schedule.multiplied:
                    if schedule.levels[node] == level + 1:
                        row, parts = (schedule.buffers[purpose, node] for purpose in ("row", "parts"))
                        self.products[node.detail].multiply(row, parts)
                # With a single barrier, a step would write a buffer while the one before still reads it.
                if level < barriers or barriers == 1:
                    code.barrier()

    def _compute(self, level: int, frame: str) -> None:
        """The nodes that are known from this level on, and the writes that pass them to other threads."""
        levels, buffers = self.schedule.levels, self.schedule.buffers
        for node in self.schedule.held:
            if levels[node] == level and node not in self.values:
                self.values[node] = self._evaluate(node)
        for (purpose, node), offset in buffers.items():
            if purpose == "row" and levels[node] == level + 2:
                self._share(node.args[0], offset)
            elif purpose == "moved" and levels[node] == level + 1:
                self._share(node.args[0] if node.op == "slice" else node, offset)
            elif purpose == "warps" and levels[node] == level + 1:
                self._reduce_in_warps(node, offset)
        for output, node in enumerate(self.plan.writes, len(self.plan.carries)):
            if max(levels[part] for _, part in parts_of(node)) == level:
                self._write(output, frame, node)

    def _evaluate(self, node: Node) -> list[Register]:
        code, schedule = self.code, self.schedule
        source, start = _source(node), node.detail if node.op == "slice" else 0
        if node.op == "number":
            return [node.detail]
        if schedule.is_moved(node):
            return self._from_room(schedule.buffers["moved", node] + start * FLOAT, node.width)
        if source.op == "matmul":
            tiling, offset = (
                schedule.tilings[source.detail],
                schedule.buffers["parts", source] + start * FLOAT,
            )
            parts = [
                self._from_room(offset + s * tiling.width * FLOAT, node.width) for s in range(tiling.splits)
            ]
            return [combined(code, "sum", slot) for slot in zip(*parts, strict=True)]
        if node.op in nodes.REDUCTIONS:
            offset, warps = schedule.buffers["warps", node], schedule.lanes // WARP
            return [
                combined(
                    code, node.op, [code.load("shared", self.room, offset + w * FLOAT) for w in range(warps)]
                )
            ]
        args = [self.values[arg] for arg in node.args]
        return [
            code.apply(node.op, *(a[slot % len(a)] for a in args)) for slot in range(schedule.slots(node))
        ]

    def _reduce_in_warps(self, node: Node, offset: int) -> None:
        code, (arg,) = self.code, node.args
        guarded = zip(self.values[arg], self._guards(arg.width), strict=True)
        total = combined(
            code, node.op, [code.choose(g, v, _NEUTRAL[node.op]) if g else v for v, g in guarded]
        )
        total = code.value("f", "mov.f32", total)
        for distance in 16, 8, 4, 2, 1:
            total = code.apply(node.op, total, code.value("f", "shfl.sync.bfly.b32", total, distance, 31, -1))
        address = code.value(
            "r", "mad.lo.u32", code.value("r", "div.u32", self.thread, WARP), FLOAT, self.room
        )
        code.store("shared", address, offset, [total])

    # Memory.

    def _read(self, kind: str, place: str) -> dict[Node, list[Register]]:
        """The nodes that are in tensors of one kind, from their row number `place`."""
        found = {}
        for node in self.reads[kind]:
            source, start = _source(node), node.detail if node.op == "slice" else 0
            address = self._address(self._input(source.detail), place, source.width, node.width)
            found[node] = self._load("global", address, start * FLOAT, node.width)
        return found

    def _prefetch(self, frame: str) -> None:
        code, lanes = self.code, self.schedule.lanes
        for source in dict.fromkeys(map(_source, self.reads["sequence"])):
            start = code.value("d", "mad.wide.u32", frame, source.width * FLOAT, self._input(source.detail))
            address = code.value("d", "mad.wide.u32", self.thread, _SECTOR, start)
            for slot, guard in enumerate(self._guards(math.ceil(source.width * FLOAT / _SECTOR))):
                code.emit("prefetch.global.L2", f"[{address}+{slot * lanes * _SECTOR}]", when=guard)

    def _write(self, output: int, place: str, node: Node) -> None:
        self._store(
            "global", self._address(self._argument(1 + len(self.inputs) + output), place, node.width), 0, node
        )

    def _share(self, node: Node, offset: int) -> None:
        self._store("shared", self.own_room, offset, node)

    def _from_room(self, offset: int, width: int) -> list[Register]:
        return self._load("shared", self.room if width == 1 else self.own_room, offset, width)

    def _load(self, space: str, address: str, offset: int, width: int) -> list[Register]:
        guards, stride = [None] if width == 1 else self._guards(width), self.schedule.lanes * FLOAT
        return [
            self.code.load(space, address, offset + slot * stride, guard) for slot, guard in enumerate(guards)
        ]

    def _store(self, space: str, address: str, offset: int, node: Node) -> None:
        for start, part in parts_of(node):
            for slot, (value, guard) in enumerate(
                zip(self.values[part], self._guards(part.width), strict=True)
            ):
                self.code.store(
                    space, address, offset + (start + slot * self.schedule.lanes) * FLOAT, [value], guard
                )

    def _address(self, tensor: str, place: str, width: int, part_width: int | None = None) -> str:
        """Of this thread's element in a row of a tensor. A part of width 1 has one address for all."""
        if part_width != 1:
            tensor = self.code.value("d", "mad.wide.u32", self.thread, FLOAT, tensor)
        return self.code.value("d", "mad.wide.u32", place, width * FLOAT, tensor)

    def _guards(self, width: int) -> list[str | None]:
        """For each of a node's registers, the predicate that its element exists, or None if all do."""
        full, rest = divmod(width, self.schedule.lanes)
        return [*[None] * full, self._first(rest)] if rest else [None] * full

    def _first(self, count: int) -> str:
        return self.code.value("p", "setp.lt.u32", self.thread, count)

    def _input(self, tensor: str | Tiling) -> str:
        return self._argument(1 + self.inputs.index(tensor))

    def _argument(self, index: int) -> str:
        return self.code.value("d", "cvta.to.global.u64", self.code.value("d", "ld.param.u64", f"[a{index}]"))

    def _copied(self, values: Sequence[Register]) -> list[Register]:
        return [self.code.value("f", "mov.f32", value) for value in values]


def _source(node: Node) -> Node:
    return node.args[0] if node.op == "slice" else node
