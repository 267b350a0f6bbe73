"""A job's two passes as whole-sequence GPU kernels, with the large products around them left to XLA."""

import dataclasses
from typing import Any

from keras import ops

from kseq.base.trees import Tensor, map_tensors, select
from kseq.cells import products
from kseq.engine.backend import backend
from kseq.engine.device import Gpu
from kseq.engine.gpu import plan as plans
from kseq.engine.gpu.kernel import generate
from kseq.engine.gpu.plan import INPUT_KERNEL, PROJECTED, VALID, GpuPlan
from kseq.engine.job import Operands, Result, dropped
from kseq.engine.kernels import ADDING, Form, KernelPasses, Tensors
from kseq.program import Unsupported

# A block takes every so many rows. XLA needs the number before the batch size may be known.
_BLOCKS_FOR_ANY_BATCH, _MOST_BLOCKS = 256, 4096
# Past this many multiplications a step, the XLA loop's matrix units outweigh its launches.
_MOST_WORK = 1 << 27


@dataclasses.dataclass(frozen=True)
class GpuPasses(KernelPasses):
    """For compiled code only. With `steps`, only that many first frames are real."""

    gpu: Gpu

    def refusal(self, operands: Operands) -> str:
        """Why the XLA loop must run this job instead, if it must."""
        if (self.gpu.capability or (0, 0)) < (7, 0):
            return "the kernel needs an NVIDIA GPU of compute capability 7.0 or more"
        if 0 in tuple(operands.x.shape):
            return "the input is empty"
        weights = sum(matrix.shape[-2] * matrix.shape[-1] for matrix in operands.weights.recurrent)
        if (operands.x.shape[0] or 1) * weights > _MOST_WORK:
            return "the batch is large enough for matrix products to pay"
        try:
            generate(plans.forward(self.program, self.form(masked=True), True), self.gpu)
            generate(plans.backward(self.program, self.form(masked=True), None).plan, self.gpu)
        except Unsupported as error:
            return str(error)
        return ""

    def forward(self, operands: Operands, save: bool, steps: Tensor | None = None) -> tuple[Result, Any]:
        operands, more, form = self._prepared(operands, steps)
        outputs = _launch(
            plans.forward(self.program, form, save), self.inputs(operands) | more, self.gpu, self.paired
        )
        state, written = outputs[: len(operands.state)], outputs[len(operands.state) :]
        return Result(written.pop(0) if form.sequences else None, tuple(state)), written

    def backward(
        self, operands: Operands, saved: Any, d_result: Result, wanted: Operands, steps: Tensor | None = None
    ) -> Operands:
        operands, more, form = self._prepared(operands, steps)

        def kernel(tensors: Tensors, names: frozenset[str]) -> Tensors:
            names |= {PROJECTED} if wanted.x or wanted.weights.kernel else set()
            backward = plans.backward(self.program, form, names)
            outputs = iter(_launch(backward.plan, tensors | more, self.gpu, self.paired))
            found = {state.detail: next(outputs) for state in self.program.state}

            def add(name: str, part: Tensor) -> None:
                found[name] = found[name] + part if name in found else part

            for term in backward.totals:
                after = term.leaf.width - term.start - term.value.width
                rows = ops.pad(next(outputs), [(0, 0), (term.start, after)])
                add(term.leaf.detail, rows if term.leaf.op == "row" else ops.sum(self._flat(rows), -2))
            written = [*saved, *outputs]
            for name, operand, gradient in backward.outers:
                add(name, self._outer(written[operand], written[gradient]))
            found |= {name: written[place] for name, place in backward.sequences.items()}
            if PROJECTED in found and wanted.weights.kernel:
                add(INPUT_KERNEL, self._outer(dropped(operands.x, operands), found[PROJECTED]))
            if PROJECTED in found and wanted.x:
                transposed = ops.swapaxes(operands.weights.kernel, -1, -2)
                add("x", dropped(self._times(found[PROJECTED], transposed), operands))
            return found | {"x": select(operands.mask, found.get("x"))}

        return self.gradients(operands, saved, d_result, wanted, kernel)

    def _prepared(self, operands: Operands, steps: Tensor | None) -> tuple[Operands, Tensors, Form]:
        """The operands, the further tensors that plans name, and the form."""
        # A kernel trusts its sizes. With these reshapes, the compiler refuses any that disagree.
        rows, length = ops.shape(operands.x)[:2]
        valid = map_tensors(lambda mask: ops.reshape(mask, (rows, length)), operands.mask)
        state, constants = map_tensors(
            lambda value: ops.reshape(value, (rows, value.shape[1])), (operands.state, operands.constants)
        )
        operands = operands._replace(x=select(valid, operands.x), state=state, constants=constants)
        if steps is not None:
            real = ops.broadcast_to(ops.arange(length) < steps, (rows, length))
            valid = real if valid is None else ops.logical_and(valid, real)
        projected = map_tensors(
            lambda w: self._times(dropped(operands.x, operands), w), operands.weights.kernel
        )
        more = {PROJECTED: projected, VALID: map_tensors(lambda mask: ops.cast(mask, "float32"), valid)}
        return operands, more, self.form(masked=valid is not None)

    def _flat(self, tensor: Tensor) -> Tensor:
        return ops.reshape(tensor, (*[2] * self.paired, -1, tensor.shape[-1]))

    def _times(self, sequence: Tensor, matrix: Tensor) -> Tensor:
        product = products.matmul(self._flat(sequence), matrix, self.step.job.cell.compute_dtype)
        return ops.reshape(product, (*ops.shape(sequence)[:2], matrix.shape[-1]))

    def _outer(self, operand: Tensor, gradient: Tensor) -> Tensor:
        rows = ops.swapaxes(self._flat(operand), -1, -2)
        return products.matmul(rows, self._flat(gradient), self.step.job.cell.compute_dtype)


def add_up(gpu: Gpu, x: Tensor, state: Tensor) -> list[Tensor]:
    """The test kernel."""
    return _launch(plans.forward(*ADDING, False), {"x": x, "state/0": state}, gpu, paired=False)


def _launch(plan: GpuPlan, tensors: Tensors, gpu: Gpu, paired: bool) -> list[Tensor]:
    kernel, directions, x = generate(plan, gpu), 1 + paired, tensors["x"]
    inputs = [tensors[i] if isinstance(i, str) else i.pack(tensors[i.matrix.name]) for i in kernel.inputs]
    rows, steps = ops.shape(x)[:2]
    sizes = ops.cast(ops.stack([rows // directions, steps]), "int32")
    blocks = min(rows // directions, _MOST_BLOCKS) if isinstance(rows, int) else _BLOCKS_FOR_ANY_BATCH
    widths = [carry.leaf.width for carry in plan.carries], [write.width for write in plan.writes]
    return list(backend().launch(kernel.call_config(blocks, directions), [sizes, *inputs], x, *widths))
