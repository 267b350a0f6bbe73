"""Runs a model's layers, Keras's own included, through kseq's engine: whole, or one chunk of a stream."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kseq import engine
from kseq.base.trees import Tensor, map_tensors, select
from kseq.base.walking import accepted, any_layer_has
from kseq.cells import Cell
from kseq.layers import RNN, Recurrent
from kseq.private.keras import (
    CONV_CALL,
    RNN_CALL,
    TIME_DISTRIBUTED_CALL,
    ZERO_PADDING_CALL,
    fewer_checks,
    without_cudnn,
)
from kseq.private.patching import Replacements, defined, redirect


class CannotStream(ValueError):
    """A layer's output for one chunk depends on something that cannot be carried from the chunks before."""


class StreamState:
    """The states of one chunk: each of shape (batch, width), and zeros at the start of a stream."""

    def __init__(self, paths: Mapping[int, str], before: Mapping[str, Tensor] | None) -> None:
        self._paths, self._before = paths, before
        self._uses: Counter[str] = Counter()
        self.after: dict[str, Tensor] = {}

    def path(self, layer: Any) -> str:
        return self._paths.get(id(layer), layer.name)

    def read(self, layer: Any, state: str, shape: Sequence[Any], dtype: str) -> tuple[str, Tensor]:
        """The name and the value of a state of `shape`, whose first size is the batch's."""
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", f"{self.path(layer)}_{state}").strip("_")
        while self._uses[name]:  # A layer is called twice, or two names differ only in odd characters.
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] += 1
        if self._before is None:
            return name, ops.zeros(shape, dtype)
        value = ops.cast(self._before[name], dtype)
        return name, value if len(shape) == 2 else ops.reshape(value, (-1, *shape[1:]))

    def write(self, name: str, value: Tensor) -> None:
        flat = value if len(value.shape) == 2 else ops.reshape(value, (-1, math.prod(value.shape[1:])))
        self.after[name] = flat if "float64" in str(flat.dtype) else ops.cast(flat, "float32")


class Rerouting:
    """Answers the calls of the layers that work along time.

    `cells` gives, by a Keras layer's id, a kseq cell to run in place of its own. With `carried`, each layer
    continues from the chunk before.
    """

    def __init__(self, cells: Mapping[int, Cell], carried: StreamState | None = None) -> None:
        self._cells, self._carried = cells, carried

    def replacements(self) -> Replacements:
        return {
            **without_cudnn(),
            **fewer_checks(),
            RNN_CALL: self._keras_rnn,
            (RNN, "sweep"): self._kseq_rnn,
            (Recurrent, "sweep_folded"): self._within_frames,
            TIME_DISTRIBUTED_CALL: self._time_distributed,
            CONV_CALL: self._convolution,
            ZERO_PADDING_CALL: self._zero_padding,
        }

    def _keras_rnn(
        self,
        original: Callable[..., Any],
        layer: Any,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: bool = False,
    ) -> Any:
        if not _is_keras_own(type(layer), "inner_loop"):
            return original(layer, sequences, initial_state, mask, training)
        _require_no_dropout(layer, training)
        cell = self._cells.get(id(layer), layer.cell)
        mask = keras.tree.flatten(mask)[0]
        if mask is not None:
            mask = ops.cast(mask if len(mask.shape) == 2 else ops.squeeze(mask, 2), "bool")
        at_zero = initial_state is None and _is_keras_own(type(layer), "get_initial_state")
        if initial_state is None:
            initial_state = layer.get_initial_state(ops.shape(sequences)[0])
        dtype = cell.state_dtype if isinstance(cell, Cell) else layer.cell.compute_dtype
        state = list(initial_state) if keras.tree.is_nested(initial_state) else [initial_state]
        state = map_tensors(lambda value: ops.cast(value, dtype), state)
        job = engine.Job(cell, reverse=layer.go_backwards, sequences=layer.return_sequences)
        output, state = self._run(layer, job, sequences, mask, state, (), at_zero and _at_zero(layer.cell))
        if layer.return_sequences and layer.go_backwards:
            output = ops.flip(output, 1)
        if layer.zero_output_for_mask and mask is not None:
            # Keras zeroes a last output whose own step is masked, and does not reverse the mask if unrolled.
            flipped = layer.go_backwards and not (layer.unroll and layer.return_sequences)
            mask = ops.flip(mask, 1) if flipped else mask
            output = select(mask if layer.return_sequences else mask[:, -1], output)
        output, state = map_tensors(lambda value: ops.cast(value, layer.compute_dtype), (output, state))
        return (output, *state) if layer.return_state else output

    def _kseq_rnn(
        self,
        original: Callable[..., Any],
        layer: RNN,
        sequences: Tensor,
        state: Any,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        if self._carried is None:
            return original(layer, sequences, state, mask, constants, training, return_sequences)
        assert layer.start is not None
        _require_no_dropout(layer, training)
        at_zero = state is None and not layer.start.learned and _at_zero(layer.cell)
        if state is None:
            state = layer.get_initial_state(ops.shape(keras.tree.flatten(sequences)[0])[0])
        state = map_tensors(
            lambda value, spec: ops.cast(value, spec.dtype), list(state), layer.state_specs(None)
        )
        job = engine.Job(
            layer.cell,
            reverse=layer.go_backwards,
            sequences=return_sequences,
            zero_masked=layer.zero_output_for_mask,
        )
        output, state = self._run(layer, job, sequences, mask, state, constants, at_zero)
        return map_tensors(lambda value: ops.cast(value, layer.compute_dtype), output), state

    def _within_frames(
        self,
        original: Callable[..., Any],
        layer: Recurrent,
        sequences: Tensor,
        state: Any,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        """The stream's time is one of the layer's leading axes, so each frame holds whole sequences."""
        if self._carried is not None:
            _require_no_dropout(layer, training)
        with redirect(Rerouting(self._cells).replacements()):
            return original(layer, sequences, state, mask, constants, training, return_sequences)

    def _run(
        self,
        layer: Any,
        job: engine.Job,
        x: Tensor,
        mask: Tensor | None,
        state: list[Any],
        constants: Sequence[Tensor],
        at_zero: bool,
    ) -> tuple[Any, list[Any]]:
        """The output, in the order of the input, and the final state."""
        carried, started, names = self._carried, None, []
        if carried:
            if job.reverse:
                raise CannotStream(
                    f"The layer {carried.path(layer)!r} reads the sequence backwards (it is "
                    "Bidirectional, or has `go_backwards`), so it needs the future and cannot stream. Use a "
                    "forward layer, or give the model whole sequences."
                )
            initial = keras.tree.flatten(state)
            batch = ops.shape(initial[0])[0]
            read = [
                carried.read(layer, name, (batch, *value.shape[1:]), _dtype(value))
                for name, value in zip(_state_names(job.cell, len(initial)), initial, strict=True)
            ]
            names, values = [name for name, _ in read], [value for _, value in read]
            if not at_zero:  # A stream starts from zeros, so one more state says when to use the layer's own.
                flag, started = carried.read(layer, "started", (batch, 1), "float32")
                values = [v + _weighted(1 - started, i) for v, i in zip(values, initial, strict=True)]
            state = keras.tree.pack_sequence_as(state, values)
        ((result, _),) = engine.run_all([job], [engine.gather_operands(job, x, mask, state, constants)])
        own = isinstance(job.cell, Cell)
        output = result.outputs if job.sequences else result.state[0] if own else result.last_output
        if mask is not None and not (job.sequences and job.zero_masked):
            output = self._before_first_step(layer, job, output, mask, at_zero, started)
        if carried:
            final = keras.tree.flatten(result.state)
            if started is not None:
                seen = 1.0 if mask is None else ops.max(ops.cast(mask, "float32"), axis=1, keepdims=True)
                started = ops.maximum(started, seen)
                carried.write(flag, started)
                final = final if mask is None else [_weighted(started, value) for value in final]
            for name, value in zip(names, final, strict=True):
                carried.write(name, value)
        return output, list(result.state)

    def _before_first_step(
        self, layer: Any, job: engine.Job, output: Any, mask: Tensor, at_zero: bool, started: Tensor | None
    ) -> Any:
        """Until a row's first valid step here, it outputs what it last did: zeros, in a new sequence."""
        valid = ops.cast(mask, "float32")
        if not job.sequences:
            seen = ops.max(valid, axis=1)
        else:
            seen = ops.flip(ops.cumsum(ops.flip(valid, 1), 1), 1) if job.reverse else ops.cumsum(valid, 1)
        if isinstance(job.cell, Cell):  # The engine gives the first state: once started, the last output.
            if started is not None:
                seen = seen + (started if job.sequences else started[:, 0])
            return output if at_zero else select(seen > 0, output)
        if not (carried := self._carried):
            return output

        def resumed(value: Tensor) -> Tensor:
            shape = (ops.shape(value)[0], *value.shape[2 if job.sequences else 1 :])
            name, last = carried.read(layer, "output", shape, _dtype(value))
            value = select(seen > 0, value, ops.expand_dims(last, 1) if job.sequences else last)
            carried.write(name, value[:, -1] if job.sequences else value)
            return value

        return map_tensors(resumed, output)

    def _time_distributed(
        self, original: Callable[..., Any], layer: Any, inputs: Tensor, training: Any = None, mask: Any = None
    ) -> Tensor:
        """One call, with time folded into the batch, where Keras makes a call for each step."""

        def folded(value: Tensor) -> Tensor:
            return ops.reshape(value, (-1, *ops.shape(value)[2:]))

        options = accepted(layer.layer, training=training, **({} if mask is None else {"mask": folded(mask)}))
        with redirect(Rerouting(self._cells).replacements()):  # To the inner layer, a frame is a whole input.
            output = layer.layer.call(folded(inputs), **options)
        return ops.reshape(output, (*ops.shape(inputs)[:2], *ops.shape(output)[1:]))

    def _convolution(self, original: Callable[..., Any], layer: Any, inputs: Tensor) -> Tensor:
        reach = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        causal = layer.padding == "causal" and layer.strides == (1,) and layer.data_format == "channels_last"
        if not (self._carried and causal and reach):
            return original(layer, inputs)
        extended = self._with_history(layer, inputs, reach)
        total = ops.conv(extended, layer.kernel, 1, "valid", "channels_last", layer.dilation_rate)
        return layer.activation(total + layer.bias if layer.use_bias else total)

    def _zero_padding(self, original: Callable[..., Any], layer: Any, inputs: Tensor) -> Tensor:
        """Padding on the left alone, before a "valid" convolution, is the other way to write a causal one."""
        left, right = layer.padding
        if not (self._carried and left and not right and layer.data_format == "channels_last"):
            return original(layer, inputs)
        return self._with_history(layer, inputs, left)

    def _with_history(self, layer: Any, x: Tensor, frames: int) -> Tensor:
        assert self._carried is not None
        name, history = self._carried.read(layer, "history", (ops.shape(x)[0], frames, x.shape[2]), _dtype(x))
        extended = ops.concatenate([history, x], axis=1)
        self._carried.write(name, ops.reshape(extended[:, -frames:], (-1, frames * x.shape[2])))
        return extended


def _require_no_dropout(layer: Any, training: bool) -> None:
    if training and any(any_layer_has(layer, rate) for rate in ("dropout", "recurrent_dropout", "rate")):
        raise CannotStream(
            f"The layer {layer.name!r} is called with `training=True`, so its dropout is random at "
            "inference, and a file or a stream has no randomness. Leave `training=True` out."
        )


def _is_keras_own(cls: type, method: str) -> bool:
    return not hasattr(cls, method) or defined(cls, method)[0].__module__.startswith("keras.")


def _at_zero(cell: Any) -> bool:
    if isinstance(cell, Cell):
        return True
    return _is_keras_own(type(cell), "get_initial_state") and all(map(_at_zero, getattr(cell, "cells", ())))


def _state_names(cell: Any, count: int) -> Sequence[str]:
    return cell.state_names if isinstance(cell, Cell) else [f"state_{index}" for index in range(count)]


def _dtype(value: Tensor) -> str:
    return keras.backend.standardize_dtype(value.dtype)


def _weighted(weight: Tensor, value: Tensor) -> Tensor:
    """`value`, with each row multiplied by its entry in the column `weight`."""
    for _ in value.shape[2:]:
        weight = ops.expand_dims(weight, -1)
    return ops.cast(weight, _dtype(value)) * value
