"""Generates the function in which one thread takes its rows through the whole sequence.

Only valid steps are visited. A chunk lists them step by step, and every buffer has a row for each entry of
that list, so padding costs nothing and is never read, whatever the mask's pattern.
"""

from collections.abc import Sequence

from kseq.engine.cpu.code import FLOAT, I8, Code, Int, Number, Words, ceil_divide
from kseq.engine.cpu.invocation import Invocation
from kseq.engine.cpu.loops import write_loop
from kseq.engine.cpu.plan import CpuPlan, Write
from kseq.engine.cpu.processor import Cpu
from kseq.engine.cpu.runtime import panel_bytes, runtime
from kseq.engine.cpu.schedule import AFTER, BEFORE, DURING, CpuSchedule, FusedLoop, loops_for
from kseq.engine.cpu.vectors import Vectors
from kseq.engine.cpu.workspace import CHUNK, Workspace
from kseq.program import Node
from kseq.program.gradient import Outer


class Sweep:
    def __init__(
        self,
        code: Code,
        invocation: Invocation,
        plan: CpuPlan,
        schedule: CpuSchedule,
        space: Workspace,
        cpu: Cpu,
    ):
        self.code, self.invocation, self.plan, self.schedule, self.space = (
            code,
            invocation,
            plan,
            schedule,
            space,
        )
        self.cpu, self.vectors = cpu, Vectors(code, cpu.lanes)
        self.thread = code.args[1]
        self.scratch = invocation.workspace + space.shared + self.thread * space.per_thread
        offsets = space.rows, space.positions, space.starts
        self.rows, self.positions, self.starts = (Words(self.scratch + offset) for offset in offsets)
        self.mask = invocation.addresses.get("mask")
        saved = [argument for argument in plan.arguments if argument.kind == "history"]
        arrays = [(invocation.addresses[each.name], each.shape[0] * FLOAT) for each in saved]
        self.history = dict(zip(plan.history, arrays, strict=True))

    def write(self) -> None:
        code, invocation = self.code, self.invocation
        groups = invocation.threads * ceil_divide(invocation.batch, invocation.threads * CHUNK)
        with code.loop(self.thread, groups, invocation.threads) as group:
            self.first_row, self.last_row = (
                invocation.batch * group // groups,
                invocation.batch * (group + 1) // groups,
            )
            self._write_group()

    def _write_group(self) -> None:
        code, steps, backward = self.code, self.invocation.steps, self.plan.backward
        with code.loop(self.first_row, self.last_row) as row:
            self._write_row(self.plan.start, row, 0)
        # Where the chunk begins in the history. The backward pass starts from the end.
        self.base = code.variable(self.first_row * steps)
        if backward:
            with code.loop(self.first_row * steps, self.last_row * steps) as position:
                self.base.add(self._valid(position))
        span = CHUNK // (self.last_row - self.first_row)
        chunks = ceil_divide(steps, span)
        with code.loop(0, chunks) as index:
            first_step = (chunks - 1 - index if backward else index) * span
            length = code.minimum(steps - first_step, span)
            count = self._list_chunk(first_step, length)
            if backward:
                self.base.add(0 - count)
            self._write_phase(BEFORE, self.starts[0], count, index)
            with code.loop(0, length) as turn:
                step = length - 1 - turn if backward else turn
                self._write_masked(first_step + step)
                self._write_phase(DURING, self.starts[step], self.starts[step + 1], first_step + step)
            self._write_phase(AFTER, self.starts[0], count, index)
            if not backward:
                self.base.add(count)

    def _position(self, row: Int, step: Int) -> Int:
        return row * self.invocation.steps + (self.invocation.steps - 1 - step if self.plan.reverse else step)

    def _valid(self, position: Int) -> Number:
        return 1 if self.mask is None else self.code.minimum(self.code.load(self.mask + position, I8), 1)

    def _list_chunk(self, first_step: Int, length: Int) -> Int:
        count = self.code.variable(0)
        with self.code.loop(0, length) as step:
            self.starts[step] = count.get()
            with self.code.loop(self.first_row, self.last_row) as row:
                position = self._position(row, first_step + step)
                self.rows[count.get()], self.positions[count.get()] = row, position
                count.add(self._valid(position))
        self.starts[length] = count.get()
        return count.get()

    def _write_masked(self, step: Int) -> None:
        if self.mask is not None:
            with self.code.loop(self.first_row, self.last_row) as row:
                position = self._position(row, step)
                with self.code.when(self.code.load(self.mask + position, I8).equals(0)):
                    self._write_row(self.plan.masked, row, position)

    def _write_row(self, writes: Sequence[Write], row: Int, position: Number) -> None:
        """Writes that go straight from leaves to leaves."""

        def locate(node: Node) -> Int:
            return self._leaf(node, row, position)

        for loop in loops_for(writes):
            write_loop(self.vectors, loop, (), locate, locate)

    def _write_phase(self, phase: int, first: Int, last: Int, turn: Int) -> None:
        """Runs a phase on the chunk's entries from `first` up to `last`."""
        for task in self.schedule.phases[phase]:
            if isinstance(task, FusedLoop):
                self._write_entries(task, first, last)
            elif isinstance(task, Node):
                self._write_product(task, first, last, turn)
            else:
                self._write_outer(task, first, last, turn)

    def _write_product(self, product: Node, first: Int, last: Int, turn: Int) -> None:
        (operand,), panel = product.args, panel_bytes(self.cpu)
        left = *self._buffer(operand, first), FLOAT
        right = self.invocation.workspace + self.space.packed[product.detail], operand.width * panel, panel
        sizes = last - first, product.width, operand.width
        self.code.call(
            runtime(self.cpu).multiply, *self._buffer(product, first), *left, *right, *sizes, 0, turn
        )

    def _write_outer(self, outer: Outer, first: Int, last: Int, turn: Int) -> None:
        offset, stride = self.space.sums[outer.matrix.name]
        (a, a_stride), (b, b_stride) = self._buffer(outer.operand, first), self._buffer(outer.gradient, first)
        left, right = (a, FLOAT, a_stride), (b, panel_bytes(self.cpu), b_stride)  # `a` is read transposed.
        sizes = outer.operand.width, outer.gradient.width, last - first
        self.code.call(
            runtime(self.cpu).multiply, self.scratch + offset, stride, *left, *right, *sizes, 1, turn
        )

    def _write_entries(self, loop: FusedLoop, first: Int, last: Int) -> None:
        with self.code.loop(0, last - first) as entry:
            row, position = self.rows[first + entry], self.positions[first + entry]

            def buffer(node: Node) -> Int:
                address, stride = self._buffer(node, first)
                return address + entry * stride

            write_loop(
                self.vectors, loop, self.schedule.buffered, buffer, lambda n: self._leaf(n, row, position)
            )

    def _buffer(self, node: Node, first: Int) -> tuple[Int, int]:
        """The address of the entry `first` in a node's buffer, and the stride."""
        if node in self.history:
            array, stride = self.history[node]
            return array + (self.base.get() + first) * stride, stride
        offset, stride = self.space.buffers[node]
        # A buffer that lasts for one step is used from its start each time, so that it stays in the cache.
        return self.scratch + offset + (first * stride if node in self.schedule.lasting else 0), stride

    def _leaf(self, node: Node, row: Int, position: Number) -> Int:
        if node.detail in self.space.sums:
            return self.scratch + self.space.sums[node.detail].offset
        index = row if node.op == "row" else position if node.op == "sequence" else 0
        return self.invocation.addresses[node.detail] + index * node.width * FLOAT
