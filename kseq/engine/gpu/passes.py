"""A job's two passes as whole-sequence GPU kernels, with the large products around them left to XLA."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from kseq.base.trees import Tensor, map_tensors, select, tensors_of, with_tensors
from kseq.cells import products
from kseq.engine.backend import backend
from kseq.engine.gpu import plan as plans
from kseq.engine.gpu.device import Gpu
from kseq.engine.gpu.kernel import generate
from kseq.engine.gpu.plan import Form, GpuPlan
from kseq.engine.job import Job, Operands, Result
from kseq.engine.xla.loop import dropped
from kseq.program import Program, Unsupported, nodes

# A block takes every so many rows. XLA needs the number before the batch size may be known.
_BLOCKS_FOR_ANY_BATCH, _MOST_BLOCKS = 256, 4096
# Past this many multiplications a step, the XLA loop's matrix units outweigh its launches.
_MOST_WORK = 1 << 27


class Recipe(NamedTuple):
    """What a job's kernels are made from."""

    program: Program
    derive: Callable[[Sequence[Tensor]], list[Tensor]]  # From the recurrent bias and the own weights
    gpu: Gpu


def refusal(job: Job, operands: Operands, recipe: Recipe) -> str | None:
    """Why the XLA loop must run this job instead, if it must."""
    if (recipe.gpu.capability or (0, 0)) < (7, 0):
        return "the kernel needs an NVIDIA GPU of compute capability 7.0 or more"
    if job.cell.state_dtype != "float32":
        return "the kernel is float32 only"
    if 0 in tuple(operands.x.shape):
        return "the input is empty"
    weights = sum(matrix.shape[-2] * matrix.shape[-1] for matrix in operands.weights.recurrent)
    if (operands.x.shape[0] or 1) * weights > _MOST_WORK:
        return "the batch is large enough for matrix products to pay"
    form = _form(job, operands, recipe.program, masked=True)
    try:
        generate(plans.forward(recipe.program, form, True), recipe.gpu)
        generate(plans.backward(recipe.program, form, frozenset(range(form.operands + 1))).plan, recipe.gpu)
    except Unsupported as error:
        return str(error)
    return None


class GpuPasses:
    """For compiled code only. With `steps`, only that many first frames are real."""

    def __init__(self, job: Job, recipe: Recipe, paired: bool = False) -> None:
        self._job, self._recipe = job, recipe
        self._directions = (2,) if paired else ()

    def forward(self, operands: Operands, save: bool, steps: Tensor | None = None) -> tuple[Result, Any]:
        operands, valid, form = self._prepared(operands, steps)
        tensors = self._tensors(operands, valid, form, self._derived(_sources(operands)))
        outputs = self._launch(plans.forward(self._recipe.program, form, save), tensors, operands.x)
        state, written = outputs[: len(operands.state)], outputs[len(operands.state) :]
        return Result(written.pop(0) if form.sequences else None, tuple(state)), written

    def backward(
        self, operands: Operands, saved: Any, d_result: Result, wanted: Operands, steps: Tensor | None = None
    ) -> Operands:
        operands, valid, form = self._prepared(operands, steps)
        derived, pull = backend().vjp(self._derived, _sources(operands))
        tensors, count = self._tensors(operands, valid, form, derived), len(tensors_of(operands))
        wants = tensors_of(wanted) + [any(_sources(wanted))] * (form.operands - count)
        wants.append(bool(wanted.x or wanted.weights.kernel))
        backward = plans.backward(self._recipe.program, form, frozenset(i for i, w in enumerate(wants) if w))
        given = [*tensors, *d_result.state, *tensors_of(d_result.outputs), *saved]
        outputs = iter(self._launch(backward.plan, given, operands.x))
        d_state = tuple(next(outputs) for _ in operands.state)
        found: dict[int, Tensor] = {}

        def add(index: int, part: Tensor) -> None:
            found[index] = found[index] + part if index in found else part

        for term in backward.totals:
            after = term.leaf.width - term.start - term.value.width
            rows = ops.pad(next(outputs), [(0, 0), (term.start, after)])
            add(term.leaf.detail, rows if term.leaf.op == "row" else ops.sum(self._flat(rows), -2))
        written = [*saved, *outputs]
        for index, operand, gradient in backward.outers:
            add(index, self._outer(written[operand], written[gradient]))
        found |= {index: written[place] for index, place in backward.sequences.items()}
        if (d_projected := found.get(form.operands)) is not None and form.input_kernel is not None:
            if wanted.weights.kernel:
                add(form.input_kernel, self._outer(dropped(operands.x, operands), d_projected))
            if wanted.x:
                add(
                    0,
                    dropped(
                        self._times(d_projected, ops.swapaxes(operands.weights.kernel, -1, -2)), operands
                    ),
                )
        gradients = with_tensors(operands, map(found.get, range(count)))
        gradients = gradients._replace(x=select(operands.mask, gradients.x), state=d_state)
        if not any(_sources(wanted)):
            return gradients
        d_derived = [found.get(i, ops.zeros_like(value)) for i, value in enumerate(derived, count)]
        sources = operands.weights.recurrent_bias, operands.own_weights
        bias, own = with_tensors(sources, pull(d_derived, [0])[0])
        return gradients._replace(weights=gradients.weights._replace(recurrent_bias=bias), own_weights=own)

    def _prepared(self, operands: Operands, steps: Tensor | None) -> tuple[Operands, Tensor | None, Form]:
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
        form = _form(self._job, operands, self._recipe.program, masked=valid is not None)
        return operands, valid, form

    def _tensors(
        self, operands: Operands, valid: Tensor | None, form: Form, derived: list[Tensor]
    ) -> list[Tensor]:
        """What the leaves of a forward plan index. The compiler drops any that a kernel does not read."""
        kernel = operands.weights.kernel
        projected = None if kernel is None else self._times(dropped(operands.x, operands), kernel)
        numbers = map_tensors(lambda mask: ops.cast(mask, "float32"), valid)
        return [*[*tensors_of(operands), *derived][: form.operands], projected, numbers]

    def _derived(self, sources: list[Tensor]) -> list[Tensor]:
        if not self._directions:
            return self._recipe.derive(sources)
        each = [self._recipe.derive([source[direction] for source in sources]) for direction in range(2)]
        return [ops.stack(both) for both in zip(*each, strict=True)]

    def _launch(self, plan: GpuPlan, tensors: Sequence[Tensor], x: Tensor) -> list[Tensor]:
        kernel, directions = generate(plan, self._recipe.gpu), 2 if self._directions else 1
        inputs = [
            tensors[i] if isinstance(i, int) else i.pack(tensors[i.matrix.index]) for i in kernel.inputs
        ]
        rows, steps = ops.shape(x)[:2]
        sizes = ops.cast(ops.stack([rows // directions, steps]), "int32")
        blocks = min(rows // directions, _MOST_BLOCKS) if isinstance(rows, int) else _BLOCKS_FOR_ANY_BATCH
        widths = [carry.leaf.width for carry in plan.carries], [write.width for write in plan.writes]
        return list(backend().launch(kernel.call_config(blocks, directions), [sizes, *inputs], x, *widths))

    def _flat(self, tensor: Tensor) -> Tensor:
        return ops.reshape(tensor, (*self._directions, -1, tensor.shape[-1]))

    def _times(self, sequence: Tensor, matrix: Tensor) -> Tensor:
        product = products.matmul(self._flat(sequence), matrix, self._job.cell.compute_dtype)
        return ops.reshape(product, (*ops.shape(sequence)[:2], matrix.shape[-1]))

    def _outer(self, operand: Tensor, gradient: Tensor) -> Tensor:
        rows = ops.swapaxes(self._flat(operand), -1, -2)
        return products.matmul(rows, self._flat(gradient), self._job.cell.compute_dtype)


def _sources(operands: Operands) -> list[Tensor]:
    return tensors_of((operands.weights.recurrent_bias, operands.own_weights))


def _form(job: Job, operands: Operands, program: Program, masked: bool) -> Form:
    count = len(tensors_of(operands))
    for node in nodes.ancestors(program.new_state):
        if node.op in ("parameter", "matmul"):
            count = max(count, 1 + (node.detail.index if node.op == "matmul" else node.detail))
    input_kernel = with_tensors(operands, range(count)).weights.kernel
    return Form(count, input_kernel, masked, job.reverse, job.sequences, job.zero_masked)
