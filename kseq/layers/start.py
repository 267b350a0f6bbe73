"""Where a layer's state starts: at zero, at a drawn or learned value, or where the last call left it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor, select
from kseq.cells.cell import Cell
from kseq.private.keras import show_to_checkpoints


def state_specs(cell: Any, batch: int | None) -> list[Any]:
    """A `KerasTensor` for each of a cell's states. A Keras cell may nest them, and give them any shape."""
    if isinstance(cell, Cell):
        return [keras.KerasTensor((batch, width), cell.state_dtype) for width in cell.state_size]
    if isinstance(cell, keras.layers.StackedRNNCells):
        return [state_specs(inner, batch) for inner in cell.cells]
    dtype = getattr(cell, "compute_dtype", keras.backend.floatx())
    if hasattr(cell, "get_initial_state"):
        example = cell.get_initial_state(batch_size=1)
        example = list(example) if keras.tree.is_nested(example) else [example]
        return keras.tree.map_structure(
            lambda state: keras.KerasTensor((batch, *state.shape[1:]), dtype), example
        )

    def specs(size: Any, outermost: bool = False) -> Any:
        if isinstance(size, int):
            return keras.KerasTensor((batch, size), dtype)
        if isinstance(size, dict):
            return {key: specs(inner) for key, inner in size.items()}
        # As in Keras, the outermost sequence lists the states. In it, a list nests and a tuple is a shape.
        if isinstance(size, list) or (
            isinstance(size, tuple) and (outermost or not isinstance(size[0], int))
        ):
            return [specs(inner) for inner in size]
        return keras.KerasTensor((batch, *size), dtype)

    found = specs(cell.state_size, outermost=True)
    return found if isinstance(found, list) else [found]


class Start:
    """The initial and the carried state of one `RNN`, as flat lists."""

    def __init__(self, layer: Any, batch: int | None) -> None:
        self._cell, self._specs = layer.cell, keras.tree.flatten(state_specs(layer.cell, batch))
        self.learned: list[keras.Variable] = []
        if layer.trainable_state or not isinstance(layer.state_initializer, keras.initializers.Zeros):
            self.learned = [self._add_weight(layer, index) for index in range(len(self._specs))]
        self.carried: list[keras.Variable] = []
        self._at_reset: list[keras.Variable] = []
        if layer.stateful:
            self.carried = [self._carry("carried_state", i, batch) for i in range(len(self._specs))]
            self._at_reset = [self._carry("state_at_reset", i, 1) for i in range(len(self.learned))]
        for variable in self.variables:
            show_to_checkpoints(layer, variable, variable.name)

    @property
    def variables(self) -> list[keras.Variable]:
        """What changes from call to call, and is no weight."""
        return [*self.carried, *self._at_reset]

    @property
    def is_zero(self) -> bool:
        return not self.learned and not self.carried

    def initial(self, batch: Tensor) -> list[Tensor]:
        """The state before the first step of a new sequence."""
        if not self.learned and not isinstance(self._cell, Cell) and hasattr(self._cell, "get_initial_state"):
            return keras.tree.flatten(self._cell.get_initial_state(batch_size=batch))
        zeros = [ops.zeros((batch, *spec.shape[1:]), spec.dtype) for spec in self._specs]
        if not self.learned:
            return zeros
        return [zero + ops.cast(value, zero.dtype) for zero, value in zip(zeros, self.learned, strict=True)]

    def current(self, batch: Tensor) -> list[Tensor]:
        if not self.carried:
            return self.initial(batch)
        state = [ops.copy(variable.value) for variable in self.carried]
        if not self.learned:
            return state
        # Rows that have not moved since their reset follow the initial state as it is trained or loaded.
        same = [
            ops.reshape(s == old.value, (s.shape[0], -1))
            for s, old in zip(state, self._at_reset, strict=True)
        ]
        return select(ops.all(ops.concatenate(same, axis=1), axis=1), self.initial(batch), state)

    def carry(self, state: Sequence[Tensor]) -> None:
        for variable, value in zip(self.carried, state, strict=True):
            variable.assign(ops.stop_gradient(value))

    def reset(self, rows: Any) -> None:
        if not self.carried:
            return
        batch = self.carried[0].shape[0]
        for variable, now, initial in zip(
            self.carried, self.current(batch), self.initial(batch), strict=True
        ):
            variable.assign(with_rows(now, rows, initial))
        for variable, learned in zip(self._at_reset, self.initial(1), strict=False):
            variable.assign(learned)

    def _add_weight(self, layer: Any, index: int) -> keras.Variable:
        sizes = [int(np.prod(spec.shape[1:])) for spec in self._specs]
        offset = sum(sizes[:index])

        def initialize(shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
            # One draw for all states: an initializer called again repeats its numbers.
            drawn = layer.state_initializer((1, sum(sizes)), dtype=dtype)
            return ops.reshape(drawn[0, offset : offset + sizes[index]], shape)

        return layer.add_weight(
            name=f"initial_state_{index}",
            shape=self._specs[index].shape[1:],
            initializer=initialize,
            dtype=keras.backend.result_type(self._specs[index].dtype, "float32"),
            autocast=False,
            trainable=layer.trainable_state,
        )

    def _carry(self, name: str, index: int, batch: int | None) -> keras.Variable:
        return keras.Variable(
            lambda shape, dtype: self.initial(batch)[index],
            shape=(batch, *self._specs[index].shape[1:]),
            dtype=self._specs[index].dtype,
            trainable=False,
            autocast=False,
            name=f"{name}_{index}",
        )


def with_rows(state: Tensor, rows: Any, new: Tensor) -> Tensor:
    """`state`, with `new` in `rows`: indices, a boolean mask, or `None` for all."""
    chosen = np.zeros(state.shape[0], bool)
    try:
        chosen[slice(None) if rows is None else np.asarray(rows, None if np.size(rows) else int)] = True
    except IndexError as error:
        raise ValueError(
            f"`rows` must be indices into, or a boolean mask of, a batch of {len(chosen)}. "
            f"Received: rows={rows!r}"
        ) from error
    return select(ops.convert_to_tensor(chosen), new, ops.convert_to_tensor(state))
