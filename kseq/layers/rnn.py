"""The layer that runs one cell over time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from kseq import engine
from kseq.base.arguments import register
from kseq.base.trees import Shape, Tensor, map_tensors, select
from kseq.cells import precision
from kseq.cells.cell import Cell
from kseq.engine.backend import backend
from kseq.layers.recurrent import Recurrent, compatible, shapes_in
from kseq.layers.start import Start, state_specs
from kseq.private.keras import layers_in

# Keras's layers have these too.
LOOP_OPTIONS = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "stateful",
    "unroll",
    "zero_output_for_mask",
)
_OPTIONS = *LOOP_OPTIONS, "state_initializer", "trainable_state", "recompute"
_KERAS_CELLS = keras.layers.SimpleRNNCell, keras.layers.GRUCell, keras.layers.LSTMCell


class Pending(NamedTuple):
    """A layer's run, ready for the engine."""

    job: engine.Job
    operands: engine.Operands
    starts_at_zero: bool


@register
class RNN(Recurrent):
    """Runs `cell` over sequences of shape (batch, time, features), or (batch, ..., time, features).

    `cell` is a kseq cell, or any Keras cell, which runs at ordinary speed. The arguments that
    `keras.layers.RNN` has mean the same here. Beyond those:

    Args:
        state_initializer: Where the state starts. A random one is drawn once, and saved with the weights.
        trainable_state: Whether training changes the initial state.
        recompute: Keep little of the forward pass, and run it again during the backward pass.

    A call takes `initial_state`, `mask`, `training` and `constants`: float tensors with the batch as their
    first axis, which the cell sees at every step.

    Axes between the batch and time hold separate sequences, and states, masks and constants have them too.
    A Keras cell of your own is instead given frames of several axes: its time is always axis 1.
    """

    def __init__(
        self,
        cell: Any,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        *,
        state_initializer: Any = "zeros",
        trainable_state: bool = False,
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(cell, list | tuple):
            cell = keras.layers.StackedRNNCells(cell)
        if isinstance(cell, type | Recurrent | keras.layers.RNN) or not hasattr(cell, "state_size"):
            raise ValueError(
                "`cell` must be a cell, such as kseq.LSTMCell(8), or any object with `call` and "
                f"`state_size`. Received: cell={cell!r}"
            )
        if isinstance(cell, Cell) and kwargs.get("dtype") is None:
            kwargs["dtype"] = cell.dtype_policy
        super().__init__(**kwargs)
        self.cell = cell
        self.share_policy()
        self.share_freezing()
        self.return_sequences = return_sequences
        self.return_state = return_state
        self.go_backwards = go_backwards
        self.stateful = stateful
        self.unroll = unroll
        self.zero_output_for_mask = zero_output_for_mask
        self.state_initializer = keras.initializers.get(state_initializer)
        self.trainable_state = trainable_state
        self.recompute = recompute
        self.start: Start | None = None
        self._constant_shapes: Sequence[Shape] = ()
        self._execution: engine.Execution | None = None

    def current_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    @property
    def takes_vectors(self) -> bool:
        return _takes_vectors(self.cell)

    def build(
        self, sequences_shape: Any, initial_state_shape: Any = None, constants_shape: Any = None
    ) -> None:
        if self.start is not None:
            return
        sequences_shape, constants_shape = self.folded_shapes(sequences_shape, constants_shape)
        shapes = shapes_in(sequences_shape)
        self.check_rank(shapes[0])
        if self.stateful and shapes[0][0] is None:
            raise ValueError(
                f"{self.name!r} is stateful, so it needs a fixed batch size. Give the model's input one, "
                "as in `keras.Input(batch_shape=(32, None, features))`."
            )
        self._constant_shapes = tuple(shapes_in(constants_shape))
        if isinstance(self.cell, Cell):
            self._check_input(shapes)
            if not self.cell.built:
                self.cell.constant_shapes = self._constant_shapes
        elif isinstance(self.cell, keras.layers.Layer):
            for part in layers_in(self.cell):
                if not isinstance(part, Cell):
                    precision.compute_in(part, precision.state_dtype(part.compute_dtype))
        if isinstance(self.cell, keras.layers.Layer) and not self.cell.built:
            with precision.default_policy(precision.state_dtype(self.cell.compute_dtype)):
                self.cell.build(keras.tree.map_shape_structure(lambda s: (s[0], *s[2:]), sequences_shape))
            self.cell.built = True
        self.start = Start(self, shapes[0][0])

    @property
    def variables(self) -> list[keras.Variable]:
        # The carried state is a variable, which JAX must thread through a step, but no weight to save.
        return [*super().variables, *(self.start.variables if self.start else ())]

    @property
    def states(self) -> list[Any] | None:
        return self._nested(self.start.carried) if self.start and self.start.carried else None

    @property
    def state_size(self) -> list[Any]:
        size = self.cell.state_size
        return [size] if isinstance(size, int) else list(size)

    @property
    def state_names(self) -> list[str]:
        if isinstance(self.cell, Cell):
            return list(self.cell.state_names)
        return [f"state_{index}" for index in range(len(self.state_specs(None)))]

    @property
    def execution(self) -> engine.Execution | None:
        return self._execution

    def state_specs(self, batch: int | None) -> list[Any]:
        return state_specs(self.cell, batch)

    def get_initial_state(self, batch_size: Tensor) -> list[Any]:
        """The state before the first step of a new sequence."""
        if self.start is None:
            return map_tensors(
                lambda s: ops.zeros((batch_size, *s.shape[1:]), s.dtype), self.state_specs(None)
            )
        return self._nested(self.start.initial(batch_size))

    def reset_state(self, rows: Any = None) -> None:
        if self.start:
            self.start.reset(rows)

    def output_shape_for(self, sequences_shape: Any, return_sequences: bool) -> Any:
        shapes = shapes_in(sequences_shape)
        leading = shapes[0][: 2 if return_sequences else 1]
        if isinstance(self.cell, Cell):
            self._check_input(shapes)
        size = getattr(self.cell, "output_size", None)
        if isinstance(size, int):
            return (*leading, size)
        frames = keras.tree.map_shape_structure(lambda s: keras.KerasTensor((s[0], *s[2:])), sequences_shape)
        constants = [keras.KerasTensor(shape) for shape in self._constant_shapes]
        options = {"constants": constants} if constants else {}
        operation = keras.Operation()
        operation.call = self.cell.call
        output, _ = operation.compute_output_spec(frames, self.state_specs(leading[0]), **options)
        return keras.tree.map_structure(lambda spec: (*leading, *spec.shape[1:]), output)

    def output_mask_for(self, mask: Tensor | None) -> Tensor | None:
        return ops.flip(mask, len(mask.shape) - 1) if self.go_backwards and mask is not None else mask

    def sweep(
        self,
        sequences: Tensor,
        state: Sequence[Any] | None,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        pending = self.prepare(sequences, state, mask, constants, training, return_sequences)
        output, states = self.finish(pending, *engine.run_all([pending.job], [pending.operands])[0])
        if return_sequences and self.go_backwards:
            output = map_tensors(lambda value: ops.flip(value, 1), output)
        return output, states

    def prepare(
        self,
        sequences: Tensor,
        state: Sequence[Any] | None,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> Pending:
        """The first half of `sweep`, up to the engine."""
        assert self.start is not None
        if isinstance(self.cell, Cell):
            self._check_input([tuple(x.shape) for x in keras.tree.flatten(sequences)])
            self._check_constants(constants, sequences.shape[0])
        else:
            dtype = getattr(self.cell, "compute_dtype", self.compute_dtype)
            sequences = map_tensors(lambda x: self.dtype_policy.convert_input(x, True, dtype), sequences)
        if self.stateful:
            sequences = map_tensors(self._with_carried_batch, sequences)
        first = keras.tree.flatten(sequences)[0]
        if self.unroll and first.shape[1] is None:
            raise ValueError(
                f"{self.name!r} has `unroll=True`, which needs a fixed length. Give the input one."
            )
        flat = self.start.current(ops.shape(first)[0]) if state is None else keras.tree.flatten(state)
        specs = self.state_specs(None)
        initial = map_tensors(lambda value, spec: ops.cast(value, spec.dtype), self._nested(flat), specs)
        job = engine.Job(
            self.cell,
            training,
            reverse=self.go_backwards,
            sequences=return_sequences,
            zero_masked=self.zero_output_for_mask,
            unroll=self.unroll and first.shape[1] > 0,
            recompute=self.recompute,
        )
        operands = engine.gather_operands(job, sequences, mask, initial, constants)
        return Pending(job, operands, state is None and self.start.is_zero)

    def finish(
        self, pending: Pending, result: engine.Result, execution: engine.Execution | None
    ) -> tuple[Any, list[Any]]:
        """The second half of `sweep`. A returned sequence is in the order of the input."""
        assert self.start is not None
        if execution:
            object.__setattr__(self, "_execution", execution)
        if self.stateful:
            self.start.carry(keras.tree.flatten(result.state))
        if not isinstance(self.cell, Cell):
            output = result.outputs if pending.job.sequences else result.last_output
        else:
            output = result.outputs if pending.job.sequences else result.state[0]
            if not pending.starts_at_zero:  # The engine holds the initial state where Keras outputs zeros.
                output = select(_started(pending), output)
        return map_tensors(lambda value: ops.cast(value, self.compute_dtype), output), list(result.state)

    def _nested(self, flat: Sequence[Any]) -> list[Any]:
        return keras.tree.pack_sequence_as(self.state_specs(None), list(flat))

    def _with_carried_batch(self, x: Tensor) -> Tensor:
        assert self.start is not None
        size = self.start.carried[0].shape[0]
        message = (
            f"{self.name!r} is stateful and carries the state of a batch of {size}, so every batch must have "
            f"{size} rows. Pass `batch_size={size}` and drop a short last batch."
        )
        if x.shape[0] is None:
            return backend().require_batch(x, size, message)
        if x.shape[0] != size:
            raise ValueError(f"{message} Received a batch of {x.shape[0]}.")
        return x

    def _check_input(self, shapes: Sequence[Shape]) -> None:
        if len(shapes) != 1 or len(shapes[0]) != 3:
            raise ValueError(
                f"{self.name!r} takes one tensor of rank 3, shaped (batch, time, features). Received shape "
                f"{', '.join(map(str, shapes))}. Pass a state as `initial_state=`, and flatten other axes."
            )
        features = shapes[0][2]
        if features is None and not self.cell.built:
            raise ValueError(
                f"{self.name!r} needs to know the number of features, the last axis. "
                f"Received shape {shapes[0]}."
            )
        if self.cell.built and not compatible((features,), (self.cell.input_dim,)):
            raise ValueError(
                f"{self.name!r} was built for {self.cell.input_dim} features a step. Received {features} "
                f"features, in shape {shapes[0]}."
            )

    def _check_constants(self, constants: Sequence[Tensor], batch: int | None) -> None:
        given = [tuple(constant.shape) for constant in constants]
        # Axes between the first and the last, such as the positions attended to, may vary by call.
        built = [(batch, *[None] * (len(s) - 2), *s[1:][-1:]) for s in self.cell.constant_shapes]
        if len(given) != len(built) or not all(map(compatible, given, built)):
            raise ValueError(
                f"{self.name!r} was built for `constants` of shapes {built}. Received shapes {given}."
            )


def _takes_vectors(cell: Any) -> bool:
    if type(cell) is keras.layers.StackedRNNCells:
        return _takes_vectors(cell.cells[0])
    # Any other cell, even a subclass of Keras's, may take frames of several axes, as a ConvLSTM's does.
    return isinstance(cell, Cell) or type(cell) in _KERAS_CELLS


def _started(pending: Pending) -> Tensor | None:
    """Whether a row has had a valid step: by each step for a sequence, and at all for the last output."""
    job, mask, x = pending.job, pending.operands.mask, pending.operands.x
    if mask is None:
        if job.sequences or x.shape[1]:
            return None
        return ops.greater(ops.zeros_like(pending.operands.state[0][:, 0], "int32") + ops.shape(x)[1], 0)
    if not job.sequences:
        return ops.any(mask, axis=1)
    if job.zero_masked:
        return None
    counts = ops.cast(mask, "int32")
    return (ops.flip(ops.cumsum(ops.flip(counts, 1), 1), 1) if job.reverse else ops.cumsum(counts, 1)) > 0
