"""One recurrent layer's pass over a whole sequence, or over a chunk from where the last one ended."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import keras
from keras import ops

from kseq import engine
from kseq.base.trees import Tensor, map_tensors, select
from kseq.cells import Cell


class Carried(Protocol):
    """The states of a layer in a stream, which are zeros at its start."""

    def read(self, name: str, shape: Sequence[int], dtype: Any) -> tuple[Any, Tensor]:
        """Where to write a state whose rows have this shape, and its value."""

    def write(self, slot: Any, value: Tensor) -> None: ...


@dataclasses.dataclass(frozen=True)
class Recurrence:
    layer: Any
    job: engine.Job
    at_zero: bool  # Whether the initial state is zeros

    def run(
        self,
        x: Tensor,
        mask: Tensor | None,
        state: list[Any],
        constants: Sequence[Tensor],
        carried: Carried | None = None,
        valid: Tensor | None = None,
    ) -> tuple[Any, list[Any]]:
        """The output, in the order of the input, and the final state.

        `valid` masks the frames of a chunk that come before the start of the sequence.
        """
        job, started, is_masked = self.job, None, mask is not None
        if valid is not None:
            mask = ops.logical_and(mask, valid) if is_masked else valid
        if carried:
            initial = keras.tree.flatten(state)
            names = _state_names(job.cell, len(initial))
            read = [carried.read(name, v.shape[1:], v.dtype) for name, v in zip(names, initial, strict=True)]
            values = [value for _, value in read]
            if (
                not self.at_zero
            ):  # A stream starts from zeros, so one more state says when to use the layer's own.
                flag, started = carried.read("started", (1,), "float32")
                values = [v + _weighted(1 - started, i) for v, i in zip(values, initial, strict=True)]
            state = keras.tree.pack_sequence_as(state, values)
        ((result, _),) = engine.run_all([job], [engine.gather_operands(job, x, mask, state, constants)])
        own = isinstance(job.cell, Cell)
        output = result.outputs if job.sequences else result.state[0] if own else result.last_output
        if is_masked and not (job.sequences and job.zero_masked):
            output = self._before_first_step(output, mask, started, carried)
        if carried:
            final = keras.tree.flatten(result.state)
            if started is not None:
                seen = 1.0 if mask is None else ops.max(ops.cast(mask, "float32"), axis=1, keepdims=True)
                started = ops.maximum(started, seen)
                carried.write(flag, started)
                final = final if mask is None else [_weighted(started, value) for value in final]
            for (slot, _), value in zip(read, final, strict=True):
                carried.write(slot, value)
        return output, list(result.state)

    def _before_first_step(
        self, output: Any, mask: Tensor, started: Tensor | None, carried: Carried | None
    ) -> Any:
        """Until a row's first valid step here, it outputs what it last did: zeros, in a new sequence."""
        job, valid = self.job, ops.cast(mask, "float32")
        if not job.sequences:
            seen = ops.max(valid, axis=1)
        else:
            seen = ops.flip(ops.cumsum(ops.flip(valid, 1), 1), 1) if job.reverse else ops.cumsum(valid, 1)
        if isinstance(job.cell, Cell):  # The engine gives the first state: once started, the last output.
            if started is not None:
                seen = seen + (started if job.sequences else started[:, 0])
            return output if self.at_zero else select(seen > 0, output)
        if not carried:
            return output

        def resumed(value: Tensor) -> Tensor:
            slot, last = carried.read("output", value.shape[2 if job.sequences else 1 :], value.dtype)
            value = select(seen > 0, value, ops.expand_dims(last, 1) if job.sequences else last)
            carried.write(slot, value[:, -1] if job.sequences else value)
            return value

        return map_tensors(resumed, output)


def _state_names(cell: Any, count: int) -> Sequence[str]:
    return cell.state_names if isinstance(cell, Cell) else [f"state_{index}" for index in range(count)]


def _weighted(weight: Tensor, value: Tensor) -> Tensor:
    """`value`, with each row multiplied by its entry in the column `weight`."""
    for _ in value.shape[2:]:
        weight = ops.expand_dims(weight, -1)
    return ops.cast(weight, value.dtype) * value
