"""What the engine is asked to do: run one cell over a batch of sequences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras import ops

from kseq.base.trees import Tensor
from kseq.cells.cell import Cell, Dropout, State
from kseq.cells.store import GateWeights
from kseq.private.keras import inner_scope, is_unseeded_draw


@dataclass(frozen=True)
class Job:
    """The part of a run that is fixed when a graph is traced."""

    cell: Any  # A kseq cell, or any cell that obeys Keras's protocol.
    training: bool = False
    reverse: bool = False  # Steps are taken last to first. Outputs stay where their inputs are.
    sequences: bool = True  # Whether every step's output is wanted.
    zero_masked: bool = False  # A masked step outputs zeros, rather than the state that it holds.
    unroll: bool = False
    recompute: bool = False


class Operands(NamedTuple):
    """Every tensor that a run reads. A Keras cell has only the first four."""

    x: Tensor  # [batch, time, features]
    mask: Tensor | None  # [batch, time], bool
    state: Any  # For a kseq cell, a tuple of [batch, width]
    constants: tuple[Tensor, ...] = ()  # Each [batch, ...]
    weights: GateWeights = GateWeights(None, None, (), None)
    own_weights: tuple[Tensor, ...] = ()  # The values of `cell.own_weights`
    dropout: Dropout = Dropout(None, None)
    noise: tuple[Tensor, ...] = ()  # For each of the layout's: [batch, time, width]


class Result(NamedTuple):
    outputs: Tensor | None  # [batch, time, width], if the job asks for sequences
    state: Any
    last_output: Tensor | None = None  # Only for a Keras cell, whose output need not be a state


class Execution(NamedTuple):
    """How a layer's latest call was run, or traced to run."""

    path: str
    reason: str


def gather_operands(
    job: Job, x: Tensor, mask: Tensor | None, state: Any, constants: Sequence[Tensor]
) -> Operands:
    """Reads the cell's weights, and draws its dropout and noise."""
    cell = job.cell
    if not isinstance(cell, Cell):
        return Operands(x, mask, state, tuple(constants))
    batch, steps = ops.shape(x)[:2]
    return Operands(
        ops.cast(x, cell.state_dtype),
        mask,
        tuple(state),
        tuple(ops.cast(constant, cell.state_dtype) for constant in constants),
        cell.fused_weights(job.training),
        tuple(weight.value for weight in cell.own_weights),
        cell.draw_dropout(batch, job.training),
        tuple(cell.draw_noise((batch, steps), job.training).values()),
    )


def take_step(
    job: Job,
    operands: Operands,
    state: State,
    inputs: Mapping[str, Tensor],
    x: Tensor | None,
    noise: Sequence[Tensor],
    multiply: Callable[[int, Tensor], Sequence[Tensor]] | None = None,
) -> tuple[State, dict[str, Tensor]]:
    """One step of a kseq cell as a function of tensors alone: the new state, and what the gates recorded."""
    cell = job.cell
    gate = cell.make_gate(
        operands.weights,
        inputs,
        x=x,
        constants=operands.constants,
        noise={name: value for (name, _), value in zip(cell.layout(job.training).noise, noise, strict=True)},
        dropout=operands.dropout.operands,
        training=job.training,
        multiply=multiply,
    )
    with inner_scope(list(zip(cell.own_weights, operands.own_weights, strict=True))) as scope:
        before = dict(scope.state_mapping)
        try:
            new_state = cell.step(gate, tuple(state))
        except ValueError as error:
            if is_unseeded_draw(error):
                raise impure(cell) from error
            raise
    if any(before.get(key) is not value for key, value in scope.state_mapping.items()):
        raise impure(cell)
    return tuple(ops.cast(value, cell.state_dtype) for value in new_state), gate.records


def dropped(sequence: Tensor, operands: Operands) -> Tensor:
    """A sequence shaped like the input, with the input's dropout."""
    mask = operands.dropout.input
    return sequence if mask is None else sequence * ops.expand_dims(mask, 1)


def impure(cell: Cell) -> ValueError:
    return ValueError(
        f"{type(cell).__name__}.step is not pure: it draws random numbers, assigns to a variable or computes "
        "something else each time, so the backward pass could not replay it. Take randomness from "
        "`gate.noise(name, width)`, or use the cell's `dropout` and `recurrent_dropout`."
    )
