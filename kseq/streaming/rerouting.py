"""Runs a model's recurrent layers, Keras's own included, through kseq's engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kseq import engine
from kseq.base.trees import Tensor, map_tensors, select
from kseq.base.walking import accepted, any_layer_has
from kseq.cells import Cell
from kseq.layers import RNN
from kseq.private.keras import RNN_CALL, TIME_DISTRIBUTED_CALL, fewer_checks, without_cudnn
from kseq.private.patching import Replacements, defined
from kseq.streaming.errors import CannotStream
from kseq.streaming.recurrence import Recurrence


class Rerouting:
    """Answers the calls of Keras's layers that take steps, by `run`.

    `cells` gives, by a Keras layer's id, a kseq cell to run in place of its own.
    """

    def __init__(
        self, cells: Mapping[int, Cell], run: Callable[..., tuple[Any, list[Any]]] = Recurrence.run
    ) -> None:
        self._cells, self._run = cells, run

    def replacements(self) -> Replacements:
        return {
            **without_cudnn(),
            **fewer_checks(),
            RNN_CALL: self._keras_rnn,
            TIME_DISTRIBUTED_CALL: self._time_distributed,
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
        require_no_dropout(layer, training)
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
        output, state = self._run(
            Recurrence(layer, job, at_zero and _at_zero(layer.cell)), sequences, mask, state, ()
        )
        if layer.return_sequences and layer.go_backwards:
            output = ops.flip(output, 1)
        if layer.zero_output_for_mask and mask is not None:
            # Keras zeroes a last output whose own step is masked, and does not reverse the mask if unrolled.
            flipped = layer.go_backwards and not (layer.unroll and layer.return_sequences)
            mask = ops.flip(mask, 1) if flipped else mask
            output = select(mask if layer.return_sequences else mask[:, -1], output)
        output, state = map_tensors(lambda value: ops.cast(value, layer.compute_dtype), (output, state))
        return (output, *state) if layer.return_state else output

    def kseq_rnn(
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
        assert layer.start is not None
        require_no_dropout(layer, training)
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
        output, state = self._run(Recurrence(layer, job, at_zero), sequences, mask, state, constants)
        if return_sequences and layer.go_backwards:
            output = map_tensors(lambda value: ops.flip(value, 1), output)
        return map_tensors(lambda value: ops.cast(value, layer.compute_dtype), output), state

    def _time_distributed(
        self, original: Callable[..., Any], layer: Any, inputs: Tensor, training: Any = None, mask: Any = None
    ) -> Tensor:
        """One call, with time folded into the batch, where Keras makes a call for each step."""

        def folded(value: Tensor) -> Tensor:
            return ops.reshape(value, (-1, *ops.shape(value)[2:]))

        options = accepted(layer.layer, training=training, **({} if mask is None else {"mask": folded(mask)}))
        output = layer.layer.call(folded(inputs), **options)
        return ops.reshape(output, (*ops.shape(inputs)[:2], *ops.shape(output)[1:]))


def require_no_dropout(layer: Any, training: bool) -> None:
    rates = "dropout", "recurrent_dropout", "weight_dropout", "rate"
    if training and any(any_layer_has(layer, rate) for rate in rates):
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
