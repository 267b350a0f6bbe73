"""What a backend learns by tracing a cell's step, and the program of that step.

A backend traces `step` alone, as a function of the state, the gates' halves and the cell's own weights, and
translates what it traced into nodes. The gates' products are made here. Whatever depends on the weights only,
such as a row of a matrix, is computed outside the loop: those are the program's derived tensors.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from kseq.base.trees import Tensor, names_of
from kseq.engine.job import Job, Operands, take_step
from kseq.program import nodes
from kseq.program.nodes import Matrix, Node, Program, Unsupported


@dataclasses.dataclass(eq=False)
class TracedStep:
    job: Job
    only_plain: str = ""  # Why no fast path can run it, if none can
    program: Program | None = None
    no_program: str = ""
    # The program's derived tensors by name, from the recurrent bias and the own weights.
    derive: Callable[[Sequence[Tensor]], dict[str, Tensor]] = lambda weights: {}
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)  # The backend's, freed with the step


class StepInputs(NamedTuple):
    """What a backend traces `isolated_step` with: tensors, or the nodes that stand for them."""

    state: tuple[Any, ...]
    x: Any
    constants: tuple[Any, ...]
    noise: tuple[Any, ...]
    inputs: tuple[Any, ...]  # The input halves
    products: tuple[tuple[Any, ...], ...]  # The recurrent halves of each group, with no bias
    recurrent_bias: Any
    own_weights: tuple[Any, ...]


def step_shapes(
    job: Job, operands: Operands, spec: Callable[[tuple[int | None, ...], Any], Any]
) -> StepInputs:
    """`spec(shape, dtype)` for each input of `isolated_step`, with None for the batch."""
    cell, layout = job.cell, job.cell.layout(job.training)

    def rows(*shape: int | None) -> Any:
        return spec((None, *shape), cell.state_dtype)

    bias = operands.weights.recurrent_bias
    return StepInputs(
        tuple(rows(width) for width in cell.state_size),
        rows(cell.input_dim),
        tuple(rows(*constant.shape[1:]) for constant in operands.constants),
        tuple(rows(width) for _, width in layout.noise),
        tuple(rows(cell.units) for _ in layout.inputs),
        tuple(tuple(rows(cell.units) for _ in group.gates) for group in layout.groups),
        None if bias is None else spec(tuple(bias.shape), bias.dtype),
        tuple(spec(tuple(weight.shape), weight.dtype) for weight in operands.own_weights),
    )


def isolated_step(job: Job, given: StepInputs) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The new state, and the operand of each group, with the products given instead of computed."""
    seen = {}

    def multiply(group: int, operand: Tensor) -> Sequence[Tensor]:
        seen[group] = operand
        return given.products[group]

    blank = Operands(None, None, None, given.constants, own_weights=given.own_weights)
    blank = blank._replace(weights=blank.weights._replace(recurrent_bias=given.recurrent_bias))
    inputs = dict(zip(job.cell.layout(job.training).inputs, given.inputs, strict=True))
    state, _ = take_step(job, blank, given.state, inputs, given.x, given.noise, multiply)
    return state, tuple(seen[group] for group in range(len(given.products)))


class Translator:
    """Makes the program of `isolated_step`. A backend's subclass reads the values of its own traces."""

    def __init__(self) -> None:
        self.known: dict[Any, Node] = {}
        self._derived: dict[tuple[Any, bool | None], str] = {}

    def key(self, value: Any) -> Any:
        return value

    def node(self, value: Any) -> Node:
        """What a traced value stands for. Raises `Unsupported`."""
        raise NotImplementedError

    def evaluator(self, keys: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
        """The function from the recurrent bias and the own weights to values that depend on them alone."""
        raise NotImplementedError

    def parameter(self, value: Any, shape: Sequence[int | None]) -> Node:
        if None in shape or any(size != 1 for size in shape[:-1]):
            raise Unsupported(f"`step` combines rows with a tensor of shape {tuple(shape)}")
        return nodes.leaf("parameter", self._name(value, None), (shape and shape[-1]) or 1)

    def product(self, operand: Node, matrix: Any, transposed: bool, width: int) -> Node:
        return nodes.matmul(operand, Matrix(self._name(matrix, transposed), operand.width, width))

    def translate(self, job: Job, operands: Operands, traced: StepInputs, results: Any) -> TracedStep:
        """`isolated_step` was traced from `traced` to `results`."""
        try:
            program = self._program(job, operands, traced, *results)
        except Unsupported as error:
            return TracedStep(job, no_program=str(error))
        if not (derived := self._derived):
            return TracedStep(job, program=program)
        evaluate = self.evaluator([key for key, _ in derived])

        def derive(weights: Sequence[Tensor]) -> dict[str, Tensor]:
            found = zip(derived.items(), evaluate(*weights), strict=True)
            return {name: _shaped(value, transposed) for ((_, transposed), name), value in found}

        return TracedStep(job, program=program, derive=derive)

    def _name(self, value: Any, transposed: bool | None) -> str:
        return self._derived.setdefault((self.key(value), transposed), f"derived/{len(self._derived)}")

    def _bind(self, values: Sequence[Any], made: Sequence[Node]) -> None:
        self.known.update(zip(map(self.key, values), made, strict=True))

    def _program(
        self, job: Job, operands: Operands, traced: StepInputs, new_state: Any, group_operands: Any
    ) -> Program:
        cell, layout, names = job.cell, job.cell.layout(job.training), names_of(operands)
        if any(len(c.shape) != 2 or c.shape[1] is None for c in operands.constants):
            raise Unsupported("a constant is not of shape (batch, width)")

        def leaves(kind: str, names: Sequence[str], widths: Sequence[int]) -> tuple[Node, ...]:
            return tuple(nodes.leaf(kind, name, width) for name, width in zip(names, widths, strict=True))

        def halves(operand: Node, dropout: str | None, kernel: str, bias: str | None, count: int) -> Any:
            if dropout:
                operand = operand * nodes.leaf("row", dropout, operand.width)
            total = nodes.matmul(operand, Matrix(kernel, operand.width, count * cell.units))
            if bias:
                total = total + nodes.leaf("parameter", bias, total.width)
            return [nodes.take(total, gate * cell.units, cell.units) for gate in range(count)]

        state, x = leaves("state", names.state, cell.state_size), nodes.leaf("sequence", "x", cell.input_dim)
        self._bind((*traced.state, traced.x), (*state, x))
        self._bind(traced.constants, leaves("row", names.constants, [c.shape[1] for c in operands.constants]))
        self._bind(traced.noise, leaves("sequence", names.noise, [width for _, width in layout.noise]))
        weights, dropout = names.weights, names.dropout
        if layout.inputs:
            self._bind(
                traced.inputs, halves(x, dropout.input, weights.kernel, weights.bias, len(layout.inputs))
            )
        for group, products in enumerate(traced.products):
            operand = nodes.widen(self.node(group_operands[group]), layout.groups[group].width)
            mask = dropout.operands[group] if dropout.operands else None
            self._bind(products, halves(operand, mask, weights.recurrent[group], None, len(products)))
        new = (nodes.widen(self.node(value), old.width) for value, old in zip(new_state, state, strict=True))
        return Program(state, tuple(new))


def _shaped(value: Tensor, transposed: bool | None) -> Tensor:
    """A matrix as (rows, columns), and all else flat."""
    if transposed is None:
        return ops.reshape(ops.cast(value, "float32"), (-1,))
    return ops.transpose(value) if transposed else value
