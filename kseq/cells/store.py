"""The variables behind a cell's gates, and their fused and textbook forms.

Kernels are stored as (rows, gates, units) and biases as (gates, units). That reshapes to the fused
matrix for free, keeps the optimizer's work to a few variables, and can never be mistaken for the
weights of a Keras layer, whose gates come in another order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor
from kseq.cells.gate import Layout


class GateWeights(NamedTuple):
    """The fused matrices of a layout. Columns run gate by gate, in the layout's order."""

    kernel: Tensor | None  # [features, input halves * units]
    bias: Tensor | None  # [input halves * units]
    recurrent: tuple[Tensor, ...]  # For each group: [width, gates * units]
    recurrent_bias: Tensor | None  # [recurrent biases * units]


class _Block(NamedTuple):
    gates: tuple[str, ...]
    variable: keras.Variable

    def fused(self, gates: Sequence[str]) -> Tensor:
        value = self.variable.value
        if tuple(gates) != self.gates:
            value = ops.concatenate([value[..., i : i + 1, :] for i in map(self.gates.index, gates)], axis=-2)
        return _fuse(value)


def _fuse(value: Tensor) -> Tensor:
    *rows, gates, units = value.shape
    shape = (*rows, gates * units)
    # Given a tuple, TensorFlow's eager reshape takes a slow route, which would be a fifth of a small call.
    return ops.reshape(value, shape if keras.backend.backend() == "jax" else ops.convert_to_tensor(shape))


class _FusedConstraint(keras.constraints.Constraint):
    """Shows a constraint the matrix that it would see in Keras."""

    def __init__(self, constraint: Callable[[Tensor], Tensor]) -> None:
        self.constraint = constraint

    def __call__(self, w: Tensor) -> Tensor:
        return ops.reshape(self.constraint(_fuse(w)), w.shape)


class _FusedRegularizer(keras.regularizers.Regularizer):
    """Shows a regularizer the matrix that it would see in Keras."""

    def __init__(self, regularizer: Callable[[Tensor], Tensor]) -> None:
        self.regularizer = regularizer

    def __call__(self, x: Tensor) -> Tensor:
        return self.regularizer(_fuse(x))


class GateStore:
    """Makes a cell's gate variables from its layouts, with the cell's initializers and regularizers."""

    def __init__(self, cell: Any, input_dim: int, layouts: Sequence[Layout]) -> None:
        def used(select: Callable[[Layout], Sequence[str]]) -> tuple[str, ...]:
            return tuple(name for name in cell.gates if any(name in select(layout) for layout in layouts))

        def block(name: str, kind: str, gates: tuple[str, ...], *rows: int) -> _Block | None:
            return _add_block(cell, name, kind, gates, rows) if gates else None

        widths: dict[str, int] = {}
        for group in (group for layout in layouts for group in layout.groups):
            for name in group.gates:
                if widths.setdefault(name, group.width) != group.width:
                    raise ValueError(
                        f"The gate {name!r} is applied to operands of widths {widths[name]} and "
                        f"{group.width}. Use a separate gate for each."
                    )
        inputs = used(lambda layout: layout.inputs)
        self._kernel = block("kernel", "kernel", inputs, input_dim)
        self._recurrent: dict[int, _Block] = {}
        for width in dict.fromkeys(widths.values()):
            name = f"recurrent_kernel_{width}" if self._recurrent else "recurrent_kernel"
            gates = tuple(gate for gate in cell.gates if widths.get(gate) == width)
            self._recurrent[width] = _add_block(cell, name, "recurrent", gates, (width,))
        self._bias = self._recurrent_bias = None
        if cell.use_bias:
            self._bias = block("bias", "bias", inputs)
            self._recurrent_bias = block(
                "recurrent_bias", "bias", used(lambda layout: layout.recurrent_biases)
            )

    @property
    def variables(self) -> list[keras.Variable]:
        blocks = [self._kernel, *self._recurrent.values(), self._bias, self._recurrent_bias]
        return [block.variable for block in blocks if block]

    def fused(self, layout: Layout) -> GateWeights:
        def columns(block: _Block | None, gates: Sequence[str]) -> Tensor | None:
            return block.fused(gates) if block and gates else None

        return GateWeights(
            columns(self._kernel, layout.inputs),
            columns(self._bias, layout.inputs),
            tuple(self._recurrent[group.width].fused(group.gates) for group in layout.groups),
            columns(self._recurrent_bias, layout.recurrent_biases),
        )

    def read(self) -> dict[str, np.ndarray]:
        values = {id(variable): ops.convert_to_numpy(variable) for variable in self.variables}
        return {
            key: np.concatenate([values[id(variable)][..., index, :] for variable, index in parts]).T
            for key, parts in self._textbook().items()
        }

    def write(self, weights: Mapping[str, Any]) -> None:
        places = self._textbook()
        values = {id(variable): np.array(ops.convert_to_numpy(variable)) for variable in self.variables}
        for key, given in weights.items():
            if key not in places:
                raise ValueError(f"The cell has no gate weight {key!r}. It has {', '.join(places)}.")
            targets = [values[id(variable)][..., index, :] for variable, index in places[key]]
            expected = np.concatenate(targets).T.shape
            if np.shape(given) != expected:
                raise ValueError(f"{key} must have shape {expected}. Received shape {np.shape(given)}.")
            rows = np.split(np.asarray(given).T, np.cumsum([len(target) for target in targets])[:-1])
            for target, part in zip(targets, rows, strict=True):
                target[...] = part
        for variable in self.variables:
            variable.assign(values[id(variable)])

    def _textbook(self) -> dict[str, list[tuple[keras.Variable, int]]]:
        """Where each of W_<gate>, b_<gate> and b_rec_<gate> is stored, with the state's part first."""
        kinds = [("W", block) for block in (*self._recurrent.values(), self._kernel)]
        places: dict[str, list[tuple[keras.Variable, int]]] = {}
        for symbol, block in (*kinds, ("b", self._bias), ("b_rec", self._recurrent_bias)):
            if block:
                for index, gate in enumerate(block.gates):
                    places.setdefault(f"{symbol}_{gate}", []).append((block.variable, index))
        return places


def _add_block(cell: Any, name: str, kind: str, gates: tuple[str, ...], rows: tuple[int, ...]) -> _Block:
    initializer, units = getattr(cell, f"{kind}_initializer"), cell.units
    regularizer, constraint = getattr(cell, f"{kind}_regularizer"), getattr(cell, f"{kind}_constraint")
    own = cell.bias_starts() if name == "bias" else {}

    def initialize(shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        # One draw in the fused shape: a draw for each gate would repeat one matrix, at a larger scale.
        value = ops.reshape(initializer((*rows, len(gates) * units), dtype=dtype), shape)
        if own:
            value = ops.stack(
                [own[g]((units,), dtype=dtype) if g in own else value[i] for i, g in enumerate(gates)]
            )
        return value

    variable = cell.add_weight(
        name=name,
        shape=(*rows, len(gates), units),
        initializer=initialize,
        regularizer=regularizer and _FusedRegularizer(regularizer),
        constraint=constraint and _FusedConstraint(constraint),
    )
    return _Block(gates, variable)
