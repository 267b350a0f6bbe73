"""What every recurrent layer shares: its call, its checks, and how it returns outputs and states."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kseq.base.arguments import SavesArguments
from kseq.base.trees import Shape, Tensor, map_tensors
from kseq.cells.cell import Cell, refuse_keras_weights
from kseq.engine import Execution
from kseq.layers.folding import Folding, leading_sizes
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

    @property
    def takes_vectors(self) -> bool:
        """Whether a frame is known to be one vector, so that further axes can only come before time."""
        return False

    def sweep(
        self,
        sequences: Tensor,
        state: Sequence[Any] | None,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        """The output and the final states, from arguments that have been checked. Time is axis 1."""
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
        leading = self.leading_shape(first.shape)
        mask = self.checked_mask(masks[0], first, len(leading)) if masks else None
        state = self.checked_state(initial_state, *leading)
        sweep = self.sweep if len(leading) == 1 else self.sweep_folded
        output, states = sweep(
            sequences, state, mask, as_list(constants), bool(training), self.return_sequences
        )
        return self.packed(output, states)

    def sweep_folded(
        self,
        sequences: Tensor,
        state: Sequence[Any] | None,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        """`sweep` over (batch, ..., time, features). Every other tensor has the same leading axes."""
        self.folded_shapes(*map_tensors(_known_shape, (sequences, list(constants))))  # For its checks.
        folding = Folding(sequences)
        with folding.under_way():
            sequences, state, mask, constants = folding.fold((sequences, state, mask, constants))
            result = self.sweep(sequences, state, mask, constants, training, return_sequences)
        return folding.unfold(result)

    def compute_mask(self, sequences: Any, mask: Any) -> Any:
        mask = None if mask is None else keras.tree.flatten(mask)[0]
        if mask is not None:
            first = keras.tree.flatten(sequences)[0]
            time = len(self.leading_shape(getattr(first, "shape", ()))) or 1
            if self.return_sequences:
                mask = self.output_mask_for(_as_mask(mask, time))
            else:  # A sequence with no valid step, such as a word of padding, is a masked step further on.
                mask = ops.any(_as_mask(mask, time), axis=time) if time > 1 else None
        return self.packed((mask, mask) if self.output_count > 1 else mask, [None] * len(self.state_names))

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Any = None) -> Any:
        specs = self._state_specs_for(self.leading_shape(shapes_in(sequences_shape)[0]))
        return self.packed(
            self._shape_of_output(sequences_shape), map_tensors(lambda spec: spec.shape, specs)
        )

    def compute_output_spec(
        self, sequences: Any, initial_state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        first = keras.tree.flatten(sequences)[0]
        self.check_rank(first.shape)
        leading = self.leading_shape(first.shape)
        self.checked_state(initial_state, *leading)
        shape = self._shape_of_output(keras.tree.map_structure(lambda tensor: tensor.shape, sequences))
        output = keras.tree.map_shape_structure(lambda s: keras.KerasTensor(s, self.compute_dtype), shape)
        return self.packed(output, self._state_specs_for(leading))

    def _shape_of_output(self, sequences_shape: Any) -> Any:
        leading = self.leading_shape(shapes_in(sequences_shape)[0])
        shape = self.output_shape_for(self.folded_shapes(sequences_shape)[0], self.return_sequences)
        if len(leading) == 1:
            return shape
        return keras.tree.map_shape_structure(lambda folded: (*leading, *folded[1:]), shape)

    def _state_specs_for(self, leading: Shape) -> list[Any]:
        specs = self.state_specs(leading[0])
        if len(leading) == 1:
            return specs
        return map_tensors(lambda spec: keras.KerasTensor((*leading, *spec.shape[1:]), spec.dtype), specs)

    def leading_shape(self, shape: Shape) -> Shape:
        """The axes before time, in an input of this shape. Unless a frame is a vector, that is the batch."""
        shape = tuple(shape)
        if len(shape) < 4 or not self.takes_vectors:
            return shape[:1]
        if self.stateful:
            raise ValueError(
                f"{self.name!r} is stateful, so it takes only sequences of rank 3, shaped (batch, time, "
                f"features). Received shape {shape}. Reshape the axes before time into the batch, or carry "
                "the state with `initial_state` and `return_state`."
            )
        return shape[:-2]

    def folded_shapes(self, sequences_shape: Any, constants_shape: Any = None) -> tuple[Any, Any]:
        """The shapes that `sweep` sees, when a call is given these."""
        shapes = shapes_in(sequences_shape)
        leading = self.leading_shape(shapes[0])
        if len(leading) < 2:
            return sequences_shape, constants_shape
        if len(shapes) > 1:
            raise ValueError(
                f"{self.name!r} takes one tensor, shaped (batch, ..., time, features). Received shapes "
                f"{shapes}. Pass a state as `initial_state=`."
            )
        constants = shapes_in(constants_shape)
        if not all(compatible(shape[: len(leading)], leading) for shape in constants):
            raise ValueError(
                f"The `constants` of {self.name!r} must start with the axes that its input has before time, "
                f"here {leading}. Received shapes {constants}. Repeat a shared one along the axes it lacks."
            )
        return (None, *shapes[0][-2:]), [(None, *shape[len(leading) :]) for shape in constants]

    def set_weights(self, weights: Sequence[Any]) -> None:
        refuse_keras_weights(self, weights)
        super().set_weights(weights)

    def check_rank(self, shape: Shape) -> None:
        if len(shape) < 3:
            raise ValueError(
                f"{self.name!r} takes sequences of rank 3 or more, shaped (batch, ..., time, features). "
                f"Received rank {len(shape)}, shape {tuple(shape)}. Add an axis for one feature with "
                "`x[..., None]`, and put token ids through an Embedding."
            )

    def regularize(self, part: "Recurrent", output: Any) -> None:
        """Applies the activity regularizer of a part, which `sweep` runs without Keras's `__call__`."""
        if part.activity_regularizer is not None:
            for tensor in keras.tree.flatten(output):
                loss = part.activity_regularizer(tensor)
                self.add_loss(ops.divide_no_nan(loss, ops.cast(leading_sizes(tensor)[0], loss.dtype)))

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

    def checked_mask(self, mask: Tensor, x: Tensor, time_axis: int = 1) -> Tensor:
        mask, wanted = _as_mask(mask, time_axis), tuple(x.shape)[: time_axis + 1]
        if not compatible(mask.shape, wanted):
            axes = "(batch, time)" if time_axis == 1 else "(batch, ..., time)"
            raise ValueError(
                f"The `mask` of {self.name!r} must have shape {axes}, here {wanted}. "
                f"Received shape {tuple(mask.shape)}."
            )
        return mask

    def checked_state(self, initial_state: Any, *leading: int | None) -> list[Any] | None:
        if initial_state is None:
            return None
        given, specs = keras.tree.flatten(initial_state), self._state_specs_for(leading)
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


def _as_mask(mask: Tensor, time_axis: int) -> Tensor:
    if len(mask.shape) == time_axis + 2 and mask.shape[-1] == 1:
        mask = ops.squeeze(mask, time_axis + 1)
    return mask if keras.backend.standardize_dtype(mask.dtype) == "bool" else ops.cast(mask, "bool")


def _known_shape(x: Tensor) -> Shape:
    """With `None` for a free size, where JAX has a symbol."""
    return tuple(size if isinstance(size, int) else None for size in x.shape)


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def shapes_in(tree: Any) -> list[Shape]:
    shapes: list[Shape] = []
    if tree:
        keras.tree.map_shape_structure(lambda shape: shapes.append(tuple(shape)), tree)
    return shapes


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
