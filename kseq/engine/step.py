"""What a backend learns by tracing a cell's step, and the program of that step.

A backend traces `step` alone, as a function of the state, the gates' halves and the cell's own weights, and
translates what it traced into nodes. The gates' products are made here. Whatever depends on the weights only,
such as a row of a matrix, is computed outside the loop: those are the program's derived tensors.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor, names_of, tensors_of
from kseq.engine.job import Job, Operands, take_step
from kseq.program import nodes
from kseq.program.nodes import Matrix, Node, Program, Unsupported


@dataclasses.dataclass(eq=False)
class TracedStep:
    """A step as it was when it was traced. Whatever is compiled from it is kept here, and freed with it."""

    job: Job
    fingerprint: bytes
    confirm: Callable[[], None]  # Raises if the cell's `step` is no longer this one
    program: Program | None = None  # A step that has one keeps the rows of a batch apart.
    no_program: str = ""
    # The program's derived tensors by name, from the recurrent bias and the own weights.
    derive: Callable[[Sequence[Tensor]], dict[str, Tensor]] = lambda weights: {}
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Findings(NamedTuple):
    """What a backend reads in its trace of a step."""

    fingerprint: bytes = b""  # Of the operations and all constants, and of no name or address
    translator: Callable[[], "Translator"] | None = None
    impure: bool = False
    only_plain: str = ""  # Why no fast path can run it, if none can
    has_own_gradient: bool = False
    branches: bool = False  # Whether it holds a condition or a loop


@dataclasses.dataclass(frozen=True)
class Spec:
    shape: tuple[int | None, ...]  # A first size of None is the batch's.
    dtype: str


class StepInputs(NamedTuple):
    """What a backend traces `isolated_step` with: tensors, or their specs."""

    state: tuple[Any, ...]
    x: Any
    constants: tuple[Any, ...]
    noise: tuple[Any, ...]
    inputs: tuple[Any, ...]  # The input halves
    products: tuple[tuple[Any, ...], ...]  # The recurrent halves of each group, with no bias
    recurrent_bias: Any
    own_weights: tuple[Any, ...]


def step_shapes(job: Job, operands: Operands) -> StepInputs:
    cell, layout = job.cell, job.cell.layout(job.training)

    def rows(*shape: int | None) -> Spec:
        return Spec((None, *shape), cell.state_dtype)

    def like(weight: Tensor) -> Spec:
        return Spec(tuple(weight.shape), keras.backend.standardize_dtype(weight.dtype))

    bias = operands.weights.recurrent_bias
    return StepInputs(
        tuple(rows(width) for width in cell.state_size),
        rows(cell.input_dim),
        tuple(rows(*constant.shape[1:]) for constant in operands.constants),
        tuple(rows(width) for _, width in layout.noise),
        tuple(rows(cell.units) for _ in layout.inputs),
        tuple(tuple(rows(cell.units) for _ in group.gates) for group in layout.groups),
        None if bias is None else like(bias),
        tuple(map(like, operands.own_weights)),
    )


def isolated_step(job: Job, given: StepInputs) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The new state, and the operand of each group, with the products given instead of computed."""
    seen: dict[int, Tensor] = {}

    def multiply(group: int, operand: Tensor) -> Sequence[Tensor]:
        if seen.setdefault(group, operand) is not operand:
            raise Unsupported("gates that shared an operand when the cell was built do not now")
        return given.products[group]

    blank = Operands(None, None, None, given.constants, own_weights=given.own_weights)
    blank = blank._replace(weights=blank.weights._replace(recurrent_bias=given.recurrent_bias))
    inputs = dict(zip(job.cell.layout(job.training).inputs, given.inputs, strict=True))
    state, _ = take_step(job, blank, given.state, inputs, given.x, given.noise, multiply)
    return state, tuple(seen[group] for group in range(len(given.products)))


class Translator:
    """Makes the program of `isolated_step`. A backend's subclass reads the values of its own traces."""

    def __init__(self, given: StepInputs, results: Any) -> None:
        self.given, self._results = given, results
        self.weights = tensors_of((given.recurrent_bias, given.own_weights))
        self.known: dict[Any, Node] = {}
        self.literals: set[float] = set()
        self._settled: Collection[float] | None = None
        self._derived: dict[tuple[Any, bool | None], str] = {}
        self._numbers: dict[str, np.ndarray] = {}

    def key(self, value: Any) -> Any:
        return value

    def node(self, value: Any) -> Node:
        """What a traced value stands for. Raises `Unsupported`."""
        raise NotImplementedError

    def evaluator(self, keys: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
        """The function from the recurrent bias and the own weights to values that depend on them alone."""
        raise NotImplementedError

    def mixes_rows(self) -> bool:
        """Whether some value that has no rows is computed from the rows."""
        raise NotImplementedError

    def parameter(self, value: Any, shape: Sequence[int | None]) -> Node:
        if None in shape or any(size != 1 for size in shape[:-1]):
            raise Unsupported(f"`step` combines rows with a tensor of shape {tuple(shape)}")
        return nodes.leaf("parameter", self._name(value, None), (shape and shape[-1]) or 1)

    def product(self, operand: Node, matrix: Any, transposed: bool, width: int) -> Node:
        return nodes.matmul(operand, Matrix(self._name(matrix, transposed), operand.width, width))

    def number(self, value: float) -> Node:
        if self._settled is None or value in self._settled:
            self.literals.add(value)
            return nodes.number(value)
        self._numbers[name := f"number/{len(self._numbers)}"] = np.array([value], "float32")
        return nodes.leaf("parameter", name, 1)

    def translate(self, step: TracedStep, operands: Operands, settled: Collection[float] | None) -> None:
        """Gives `step` its program. Only `settled` numbers, if given, are compiled into it.

        So a setting that follows a schedule becomes an input of the kernel, which is not compiled again.
        """
        self._settled, derived, numbers = settled, self._derived, self._numbers
        step.program = self._program(step.job, operands, self.given, *self._results)
        own = [self.key(weight) for weight in self.weights]
        computed = [key for key, _ in derived if key not in own]
        evaluate = self.evaluator(computed) if computed else lambda *weights: []

        def derive(weights: Sequence[Tensor]) -> dict[str, Tensor]:
            found = dict(zip([*own, *computed], [*weights, *evaluate(*weights)], strict=True))
            shaped = {name: _shaped(found[key], transposed) for (key, transposed), name in derived.items()}
            return shaped | {name: ops.convert_to_tensor(value) for name, value in numbers.items()}

        step.derive = derive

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
        return ops.cast(value if len(value.shape) == 1 else ops.reshape(value, (-1,)), "float32")
    return ops.transpose(value) if transposed else value
