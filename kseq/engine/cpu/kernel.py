"""Generates a whole pass: pack the weights, sweep the rows on several threads, and add up their sums."""

from collections.abc import Callable

from llvmlite import ir

from kseq.engine.cpu.code import FLOAT, Code, Int, c_function
from kseq.engine.cpu.device import Target
from kseq.engine.cpu.frame import Frame
from kseq.engine.cpu.plan import Plan
from kseq.engine.cpu.runtime import runtime
from kseq.engine.cpu.schedule import schedule
from kseq.engine.cpu.sweep import Sweep
from kseq.engine.cpu.vectors import Vectors
from kseq.engine.cpu.workspace import Memory

# A thread takes some tens of microseconds to start. Each should have several times that to do.
_WORK_FOR_A_THREAD = 4_000_000  # Multiplications
_BYTES_FOR_A_THREAD = 1 << 20
# With fewer rows than this, a thread spends its time loading weights.
_ROWS_FOR_A_THREAD = 4


class Kernel:
    """Writes a plan's functions into `module`. A backend adds the entry point, with the methods below."""

    def __init__(self, module: ir.Module, plan: Plan, target: Target, max_threads: int) -> None:
        self.plan, self._target, self._max_threads = plan, target, max_threads
        tasks = schedule(plan)
        self._memory = Memory(plan, tasks, target)

        def sweep(code: Code, frame: Frame) -> None:
            part = Sweep(code, frame, plan, tasks, self._memory, target)
            code.call(c_function("memset"), part.scratch, 0, self._memory.summed)
            part.write()

        def function(name: str, write: Callable[[Code, Frame], None]) -> Code:
            code = Code(module, name, 2)
            write(code, Frame.from_memory(code.args[0], len(plan.ports)))
            code.finish()
            return code

        # Each stage, with the bytes that it moves if that is all it does.
        self._stages = [
            (function("pack", self._write_pack), self._memory.shared),
            (function("sweep", sweep), None),
            (function("add_up", self._write_add_up), self._memory.summed),
        ]

    def threads(self, code: Code, batch: Int, steps: Int) -> Int:
        """The same for both passes, which must divide the history alike."""
        by_rows = code.minimum(code.maximum(batch // _ROWS_FOR_A_THREAD, 2), batch)
        by_work = batch * steps * self.plan.cost // _WORK_FOR_A_THREAD
        return code.maximum(code.minimum(code.minimum(by_rows, by_work), self._max_threads), 1)

    def workspace_bytes(self, threads: Int) -> Int:
        return self._memory.shared + threads * self._memory.per_thread

    def run(self, code: Code, frame: Frame) -> None:
        address = frame.to_memory(code)
        for stage, size in self._stages:
            if size is None or size >= _BYTES_FOR_A_THREAD:
                code.call(runtime(self._target).parallel, code.address_of(stage), address, frame.threads)
            else:
                with code.loop(0, frame.threads) as share:
                    code.call(code.address_of(stage), address, share)

    def _write_pack(self, code: Code, frame: Frame) -> None:
        functions = runtime(self._target)
        for matrix, offset in self._memory.packed.items():
            pack = functions.pack_transposed if matrix.transposed else functions.pack
            source = frame.ports[matrix.index], matrix.rows, matrix.columns
            code.call(pack, frame.workspace + offset, *source, code.args[1], frame.threads)

    def _write_add_up(self, code: Code, frame: Frame) -> None:
        """Adds the threads' sums in a fixed order, so that a run repeats exactly."""
        memory, vectors, share = self._memory, Vectors(code, self._target.lanes), code.args[1]
        for index, (offset, stride) in memory.sums.items():
            rows, width = memory.sum_shapes[index]
            first, last = rows * share // frame.threads, rows * (share + 1) // frame.threads
            with code.loop(first, last) as row, code.loop(0, width, vectors.lanes) as column:
                total = code.slot(vectors.constant(0))
                source = frame.workspace + memory.shared + offset + row * stride + column * FLOAT
                with code.loop(0, frame.threads) as thread:
                    part = vectors.load(source + thread * memory.per_thread)
                    code.builder.store(vectors.apply("add", code.builder.load(total), part), total)
                vectors.store(
                    frame.ports[index] + (row * width + column) * FLOAT,
                    code.builder.load(total),
                    width - column,
                )
