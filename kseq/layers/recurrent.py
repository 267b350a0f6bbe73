"""What every recurrent layer shares: its call, its checks, and how it returns outputs and states."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kseq.base.arguments import SavesArguments
from kseq.base.trees import Shape, Tensor
from kseq.cells.cell import Cell, refuse_keras_weights
from kseq.engine import Execution
from kseq.layers.start import with_rows
from kseq.private.keras import layers_in


class Recurrent(SavesArguments):
    """The base of `RNN`, `Bidirectional` and `Stacked`."""

    return_sequences: bool
    return_state: bool
    stateful: bool

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # A float32 state must arrive as float32.
        self.supports_masking = True

    # What each kind of layer supplies.

    @property
    def parts(self) -> Sequence["Recurrent"]:
        """The recurrent layers directly inside this one, in the order of their states."""
        return ()

    def sweep(
        self,
        sequences: Tensor,
        state: Sequence[Any] | None,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        """The output and the final states, from arguments that have been checked."""
        raise NotImplementedError

    def output_shape_for(self, sequences_shape: Shape, return_sequences: bool) -> Any:
        raise NotImplementedError

    def output_mask_for(self, mask: Tensor | None) -> Any:
        """The mask of the output sequence."""
        return mask

    def state_specs(self, batch: int | None) -> list[Any]:
        """A `KerasTensor` for each state. A Keras cell's state may be a tree of them."""
        return [spec for part in self.parts for spec in part.state_specs(batch)]

    @property
    def state_names(self) -> list[str]:
        return [f"{part.name}/{name}" for part in self.parts for name in part.state_names]

    @property
    def states(self) -> list[Any] | None:
        """The variables that a stateful layer carries from call to call."""
        return [state for part in self.parts for state in part.states or ()] or None

    @property
    def execution(self) -> Execution | None:
        """The path that the latest call took ("native", "xla" or "plain") and the reason, once called."""
        taken = [part.execution for part in self.parts if part.execution]
        if not taken:
            return None
        return Execution(*(", ".join(dict.fromkeys(field)) for field in zip(*taken, strict=True)))

    def reset_state(self, rows: Any = None) -> None:
        """Returns a stateful layer to its initial state: every row, or `rows` (indices or booleans)."""
        for part in self.parts:
            part.reset_state(rows)

    def current_options(self) -> dict[str, Any]:
        """Constructor arguments as they stand now, defaults included."""
        return {}

    # What they share.

    def constructor_arguments(self) -> dict[str, Any]:
        return super().constructor_arguments() | self.current_options()

    def share_policy(self) -> None:
        """Passes this layer's dtype policy on to the kseq layers and cells in it that have no weights yet."""
        for layer in layers_in(self, Recurrent | Cell)[1:]:
            if not layer.weights:
                layer.dtype_policy = self.dtype_policy

    def get_initial_state(self, batch_size: Tensor) -> list[Any]:
        """The state before the first step of a new sequence."""
        return [state for part in self.parts for state in part.get_initial_state(batch_size)]

    def reset_states(self, rows: Any = None) -> None:
        self.reset_state(rows)

    def call(
        self,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Tensor | None = None,
        training: bool = False,
        constants: Any = None,
        sequences_mask: Tensor | None = None,
    ) -> Any:
        # Keras passes the input's mask as `sequences_mask` when a call has other tensors too.
        masks = [m for m in keras.tree.flatten([mask, sequences_mask]) if m is not None]
        first = keras.tree.flatten(sequences)[0]
        if hasattr(first, "ragged_rank"):
            raise ValueError(
                f"{self.name!r} takes no ragged tensor. Pad it with `x.to_tensor()`, and pass a `mask` or "
                "put a Masking layer first."
            )
        self.check_rank(first.shape)
        mask = self.checked_mask(masks[0], first) if masks else None
        state = self.checked_state(initial_state, first.shape[0])
        output, states = self.sweep(
            sequences, state, mask, as_list(constants), bool(training), self.return_sequences
        )
        return self.packed(output, states)

    def compute_mask(self, sequences: Any, mask: Any) -> Any:
        mask = keras.tree.flatten(mask)[0] if self.return_sequences else None
        if mask is not None:
            mask = self.output_mask_for(_as_mask(mask))
        return self.packed((mask, mask) if self.output_count > 1 else mask, [None] * len(self.state_names))

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Any = None) -> Any:
        states = keras.tree.map_structure(lambda spec: spec.shape, self.state_specs(sequences_shape[0]))
        return self.packed(self.output_shape_for(sequences_shape, self.return_sequences), states)

    def compute_output_spec(
        self, sequences: Any, initial_state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        first = keras.tree.flatten(sequences)[0]
        self.check_rank(first.shape)
        self.checked_state(initial_state, first.shape[0])
        shapes = keras.tree.map_structure(lambda tensor: tensor.shape, sequences)
        shape = self.output_shape_for(shapes, self.return_sequences)
        output = keras.tree.map_shape_structure(lambda s: keras.KerasTensor(s, self.compute_dtype), shape)
        return self.packed(output, self.state_specs(first.shape[0]))

    def set_weights(self, weights: Sequence[Any]) -> None:
        refuse_keras_weights(self, weights)
        super().set_weights(weights)

    def check_rank(self, shape: Shape) -> None:
        if len(shape) < 3:
            raise ValueError(
                f"{self.name!r} takes sequences of rank 3, shaped (batch, time, features). Received rank "
                f"{len(shape)}, shape {tuple(shape)}. Add an axis for one feature with `x[..., None]`, and "
                "put token ids through an Embedding."
            )

    def regularize(self, part: "Recurrent", output: Any) -> None:
        """Applies the activity regularizer of a part, which `sweep` runs without Keras's `__call__`."""
        if part.activity_regularizer is not None:
            for tensor in keras.tree.flatten(output):
                loss = part.activity_regularizer(tensor)
                self.add_loss(ops.divide_no_nan(loss, ops.cast(ops.shape(tensor)[0], loss.dtype)))

    def states_by_part(self, state: Sequence[Any] | None) -> list[list[Any] | None]:
        rest = iter(state or ())
        return [None if state is None else [next(rest) for _ in part.state_names] for part in self.parts]

    @property
    def output_count(self) -> int:
        return 1

    def packed(self, output: Any, states: Sequence[Any]) -> Any:
        if not self.return_state:
            return output
        return (*output, *states) if self.output_count > 1 else (output, *states)

    def checked_mask(self, mask: Tensor, x: Tensor) -> Tensor:
        mask = _as_mask(mask)
        if not compatible(mask.shape, x.shape[:2]):
            raise ValueError(
                f"The `mask` of {self.name!r} must have shape (batch, time), here {tuple(x.shape[:2])}. "
                f"Received shape {tuple(mask.shape)}."
            )
        return mask

    def checked_state(self, initial_state: Any, batch: int | None) -> list[Any] | None:
        if initial_state is None:
            return None
        given, specs = keras.tree.flatten(initial_state), self.state_specs(batch)
        expected = keras.tree.flatten(specs)
        if len(given) != len(expected):
            raise ValueError(
                f"{self.name!r} has {len(expected)} state(s) ({', '.join(self.state_names)}), but "
                f"`initial_state` has {len(given)}. Pass one tensor for each, in a list."
            )
        shapes, wanted = [tuple(state.shape) for state in given], [spec.shape for spec in expected]
        if not all(map(compatible, shapes, wanted)):
            raise ValueError(
                f"The `initial_state` of {self.name!r} ({', '.join(self.state_names)}) must have shapes "
                f"{wanted}. Received shapes {shapes}."
            )
        return keras.tree.pack_sequence_as(specs, given)


def _as_mask(mask: Tensor) -> Tensor:
    if len(mask.shape) == 3 and mask.shape[2] == 1:
        mask = ops.squeeze(mask, 2)
    return mask if keras.backend.standardize_dtype(mask.dtype) == "bool" else ops.cast(mask, "bool")


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def compatible(shape: Shape, other: Shape) -> bool:
    """Whether two shapes could be the same, given that sizes may be unknown."""
    return len(shape) == len(other) and all(
        a == b for a, b in zip(shape, other, strict=True) if isinstance(a, int) and isinstance(b, int)
    )


def reset_states(model: keras.layers.Layer, rows: Any = None) -> None:
    """Resets every stateful layer in `model`, at any depth, Keras's own included."""
    for layer in layers_in(model):
        if isinstance(layer, Recurrent) and not layer.parts:
            layer.reset_state(rows)
        elif isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
            for state in keras.tree.flatten(layer.states):
                state.assign(with_rows(state, rows, ops.zeros(state.shape, state.dtype)))
