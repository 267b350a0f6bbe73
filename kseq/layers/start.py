"""Where a layer's state starts: at zero, at a drawn or learned value, or where the last call left it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.arguments import Tensor
from kseq.cells.cell import Cell


def state_specs(cell: Any, batch: int | None) -> list[Any]:
    """A `KerasTensor` for each of a cell's states. A Keras cell may nest them, and give them any shape."""
    if isinstance(cell, Cell):
        return [keras.KerasTensor((batch, width), cell.state_dtype) for width in cell.state_size]
    if hasattr(cell, "cells"):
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
        # As in Keras, the outermost sequence lists the states. Within it, a list nests and a tuple is a shape.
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
        if layer.stateful:
            self.carried = [self._carry(index, batch) for index in range(len(self._specs))]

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
        return [ops.convert_to_tensor(state) for state in self.carried] or self.initial(batch)

    def carry(self, state: Sequence[Tensor]) -> None:
        for variable, value in zip(self.carried, state, strict=True):
            variable.assign(ops.stop_gradient(value))

    def reset(self, rows: Any) -> None:
        if not self.carried:
            return
        batch = self.carried[0].shape[0]
        chosen = np.zeros(batch, bool)
        try:
            chosen[slice(None) if rows is None else np.asarray(rows, None if np.size(rows) else int)] = True
        except IndexError as error:
            raise ValueError(
                f"`rows` must be indices into, or a boolean mask of, a batch of {batch}. Received: rows={rows!r}"
            ) from error
        for variable, initial in zip(self.carried, self.initial(batch), strict=True):
            wide = chosen.reshape(-1, *[1] * (len(variable.shape) - 1))
            variable.assign(ops.where(wide, initial, variable))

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

    def _carry(self, index: int, batch: int | None) -> keras.Variable:
        return keras.Variable(
            lambda shape, dtype: self.initial(batch)[index],
            shape=self._specs[index].shape,
            dtype=self._specs[index].dtype,
            trainable=False,
            autocast=False,
            name=f"carried_state_{index}",
        )
