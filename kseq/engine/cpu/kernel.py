"""Generates a whole pass: pack the weights, sweep the rows on several threads, and add up their sums."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from kseq.engine.cpu.code import FLOAT, Code, Int, c_function
from kseq.engine.cpu.invocation import Invocation
from kseq.engine.cpu.plan import CpuPlan
from kseq.engine.cpu.processor import Cpu
from kseq.engine.cpu.runtime import runtime
from kseq.engine.cpu.schedule import schedule
from kseq.engine.cpu.sweep import Sweep
from kseq.engine.cpu.vectors import Vectors
from kseq.engine.cpu.workspace import Workspace

# A thread takes some tens of microseconds to start. Each should have several times that to do.
_WORK_FOR_A_THREAD = 4_000_000  # Multiplications
_BYTES_FOR_A_THREAD = 1 << 20
# With fewer rows than this, a thread spends its time loading weights.
_ROWS_FOR_A_THREAD = 4


class CpuKernel:
    """Writes a plan's functions into `module`. A backend adds the entry point, with the methods below."""

    def __init__(self, module: ir.Module, plan: CpuPlan, cpu: Cpu, max_threads: int) -> None:
        self.plan, self._cpu, self._max_threads = plan, cpu, max_threads
        tasks, self._names = schedule(plan), [argument.name for argument in plan.arguments]
        self.space = Workspace(plan, tasks, cpu)

        def sweep(code: Code, invocation: Invocation) -> None:
            part = Sweep(code, invocation, plan, tasks, self.space, cpu)
            code.call(c_function("memset"), part.scratch, 0, self.space.summed)
            part.write()

        def function(name: str, write: Callable[[Code, Invocation], None]) -> Code:
            code = Code(module, name, 2)
            write(code, Invocation.from_memory(code.args[0], self._names))
            code.finish()
            return code

        # Each stage, with the bytes that it moves if that is all it does.
        self._stages = [
            (function("pack", self._write_pack), self.space.shared),
            (function("sweep", sweep), None),
            (function("add_up", self._write_add_up), self.space.summed),
        ]

    def threads(self, code: Code, batch: Int, steps: Int) -> Int:
        """The same for both passes, which must divide the history alike."""
        by_rows = code.minimum(code.maximum(batch // _ROWS_FOR_A_THREAD, 2), batch)
        by_work = batch * steps * self.plan.cost // _WORK_FOR_A_THREAD
        return code.maximum(code.minimum(code.minimum(by_rows, by_work), self._max_threads), 1)

    def run(self, code: Code, batch: Int, steps: Int, workspace: Int, addresses: Sequence[Int]) -> None:
        named = dict(zip(self._names, addresses, strict=True))
        invocation = Invocation(batch, steps, self.threads(code, batch, steps), workspace, named)
        address = invocation.to_memory(code)
        for stage, size in self._stages:
            if size is None or size >= _BYTES_FOR_A_THREAD:
                code.call(runtime(self._cpu).parallel, code.address_of(stage), address, invocation.threads)
            else:
                with code.loop(0, invocation.threads) as share:
                    code.call(code.address_of(stage), address, share)

    def _write_pack(self, code: Code, invocation: Invocation) -> None:
        functions = runtime(self._cpu)
        for matrix, offset in self.space.packed.items():
            pack = functions.pack_transposed if matrix.transposed else functions.pack
            source = invocation.addresses[matrix.name], matrix.rows, matrix.columns
            code.call(pack, invocation.workspace + offset, *source, code.args[1], invocation.threads)

    def _write_add_up(self, code: Code, invocation: Invocation) -> None:
        """Adds the threads' sums in a fixed order, so that a run repeats exactly."""
        space, vectors, share = self.space, Vectors(code, self._cpu.lanes), code.args[1]
        for name, (offset, stride) in space.sums.items():
            rows, width = space.sum_shapes[name]
            first, last = rows * share // invocation.threads, rows * (share + 1) // invocation.threads
            with code.loop(first, last) as row, code.loop(0, width, vectors.lanes) as column:
                total = code.slot(vectors.constant(0))
                source = invocation.workspace + space.shared + offset + row * stride + column * FLOAT
                with code.loop(0, invocation.threads) as thread:
                    part = vectors.load(source + thread * space.per_thread)
                    code.builder.store(vectors.apply("add", code.builder.load(total), part), total)
                vectors.store(
                    invocation.addresses[name] + (row * width + column) * FLOAT,
                    code.builder.load(total),
                    width - column,
                )
