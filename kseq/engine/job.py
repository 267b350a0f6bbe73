"""What the engine is asked to do: run one cell over a batch of sequences."""

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops

from kseq.base.trees import Tensor
from kseq.cells.cell import Cell, Dropout, State
from kseq.cells.store import GateWeights
from kseq.private.keras import layers_in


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


def settings_of(cell: Cell) -> tuple[Any, ...]:
    """The plain attributes of a cell and its sub-layers. What was compiled before one changed is stale."""
    plain = bool, int, float, str, types.FunctionType
    entries = (entry for part in layers_in(cell) for entry in vars(part).items())
    # Keras 3.15 gives each layer a `quantize` function of its own.
    return tuple((k, v) for k, v in entries if k[0] != "_" and k != "quantize" and isinstance(v, plain))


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
        tuple(ops.convert_to_tensor(weight) for weight in cell.own_weights),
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
    own = list(zip(cell.own_weights, operands.own_weights, strict=True))
    with keras.StatelessScope(own, initialize_variables=False):
        new_state = cell.step(gate, tuple(state))
    return tuple(ops.cast(value, cell.state_dtype) for value in new_state), gate.records


def dropped(sequence: Tensor, operands: Operands) -> Tensor:
    """A sequence shaped like the input, with the input's dropout."""
    mask = operands.dropout.input
    return sequence if mask is None else sequence * ops.expand_dims(mask, 1)
