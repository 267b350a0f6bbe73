"""Keras's cells and kseq's: which matches which, and how their weights correspond."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import register
from kseq.base.copying import common, copy_layer, copy_variables
from kseq.base.trees import Tensor
from kseq.base.walking import describe
from kseq.cells import Cell, Gate, GRUCell, LSTMCell, SimpleRNNCell, SimplifiedGRUCell
from kseq.cells.cell import State

# Activations with 1 − f(z) = f(−z). Negating a gate's weights then complements the gate.
SYMMETRIC = (keras.activations.sigmoid, keras.activations.hard_sigmoid)
_OPEN = 30.0  # A bias at which both of those are 1 in float32.

_ARGUMENTS = (
    *("units", "activation", "recurrent_activation", "use_bias", "unit_forget_bias", "reset_after"),
    *("dropout", "recurrent_dropout", "seed"),
    *(
        f"{weight}_{role}"
        for weight in ("kernel", "recurrent", "bias")
        for role in ("initializer", "regularizer", "constraint")
    ),
)


@register
class KerasGRUCell(GRUCell):
    """A GRU whose update gate weighs the old state, as Keras's does.

    `GRUCell` gives the same numbers from negated weights, unless `recurrent_activation` is not a sigmoid.
    """

    def step(self, gate: Gate, state: State) -> State:
        return super().step(_ComplementedUpdate(gate), state)


class _ComplementedUpdate(Gate):
    def __init__(self, gate: Any) -> None:
        self._gate = gate
        vars(self).update(input=gate.input, recurrent=gate.recurrent, record=gate.record)

    def __call__(self, name: str, a: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        value = self._gate(name, a, activation)
        return 1 - value if name == "u" else value


# For each kseq cell: Keras's, and kseq's names for its gates in Keras's order.
_STOCK: dict[type, tuple[type, str]] = {
    SimpleRNNCell: (keras.layers.SimpleRNNCell, "a"),
    GRUCell: (keras.layers.GRUCell, "urc"),
    KerasGRUCell: (keras.layers.GRUCell, "urc"),
    SimplifiedGRUCell: (keras.layers.GRUCell, "urc"),
    LSTMCell: (keras.layers.LSTMCell, "ufco"),
}


def kseq_class(stock: Any) -> type[Cell] | None:
    """The kseq cell with the equations of a Keras cell. A subclass may have others, so it has none."""
    if type(stock) is keras.layers.GRUCell and stock.recurrent_activation not in SYMMETRIC:
        return KerasGRUCell
    return next((ours for ours, (theirs, _) in _STOCK.items() if theirs is type(stock)), None)


def keras_class(cell: Any, owner: str = "") -> type | None:
    """The Keras cell that computes what a kseq cell does. Any other cell needs none."""
    if not isinstance(cell, Cell):
        return None
    if type(cell) not in _STOCK or (_negates_update(cell) and cell.recurrent_activation not in SYMMETRIC):
        raise ValueError(
            f"Cannot convert the cell {describe(cell)}{owner}: no Keras cell has its equations. Keras can "
            "still run it, as `keras.layers.RNN(cell)`."
        )
    return _STOCK[type(cell)][0]


def unbuilt(cell: Any, counterpart: Callable[[Any], Any]) -> Any:
    """A new cell of the class that `counterpart`, one of the two above, gives. A copy, if it gives none."""
    if type(cell) is keras.layers.StackedRNNCells:
        return keras.layers.StackedRNNCells(
            [unbuilt(part, counterpart) for part in cell.cells], **common(cell)
        )
    kind = counterpart(cell)
    return kind(**arguments_of(cell), **common(cell)) if kind else copy_layer(cell)


def fill(source: Any, target: Any) -> None:
    """Gives the built cell `target` the weights of the one that it was made from."""
    if type(source) is type(target):
        copy_variables(source, target)
    else:
        (_write_keras_weights if isinstance(source, Cell) else _read_keras_weights)(source, target)
        target.trainable = source.trainable


def converted(cell: Any, counterpart: Callable[[Any], Any]) -> Any:
    new = unbuilt(cell, counterpart)
    if cell.built:
        new.build((None, cell.input_dim if isinstance(cell, Cell) else cell.kernel.shape[0]))
        fill(cell, new)
    return new


def twin_cell(stock: Any) -> Cell | None:
    """The kseq cell with the arguments and weights of a SimpleRNN, GRU or LSTM cell, or else None."""
    return converted(stock, kseq_class) if kseq_class(stock) else None


def arguments_of(cell: Any) -> dict[str, Any]:
    """The constructor arguments that both libraries' cells take."""
    arguments = {name: getattr(cell, name) for name in _ARGUMENTS if hasattr(cell, name)}
    if type(cell) is SimplifiedGRUCell:  # In Keras, a GRU whose reset gate a bias holds open.
        arguments |= {"reset_after": False, "use_bias": True}
    return arguments


def _read_keras_weights(stock: Any, cell: Cell) -> None:
    gates = _STOCK[type(cell)][1]
    kernel, recurrent = ops.convert_to_numpy(stock.kernel), ops.convert_to_numpy(stock.recurrent_kernel)
    fused = {"W": np.concatenate([recurrent, kernel]).T}
    if stock.use_bias:
        fused |= dict(zip(("b", "b_rec"), np.atleast_2d(ops.convert_to_numpy(stock.bias)), strict=False))
    weights = {
        f"{symbol}_{gate}": part
        for symbol, whole in fused.items()
        for gate, part in zip(gates, np.split(whole, len(gates)), strict=True)
    }
    if "b_rec" in fused:  # Only the candidate tells its two biases apart.
        weights |= {f"b_{gate}": weights[f"b_{gate}"] + weights.pop(f"b_rec_{gate}") for gate in "ur"}
    cell.set_gate_weights(_with_update_flipped(cell, weights))


def _write_keras_weights(cell: Cell, stock: Any) -> None:
    gates = _STOCK[type(cell)][1]
    weights = _with_update_flipped(cell, cell.get_gate_weights())
    if type(cell) is SimplifiedGRUCell:
        weights |= open_reset_gate(weights)

    def fused(symbol: str) -> np.ndarray:
        return np.concatenate([weights.get(f"{symbol}_{gate}", np.zeros(cell.units)) for gate in gates])

    recurrent, kernel = np.split(fused("W").T, [cell.units])
    stock.kernel.assign(kernel)
    stock.recurrent_kernel.assign(recurrent)
    if stock.use_bias:
        stock.bias.assign(np.stack([fused("b"), fused("b_rec")]) if stock.bias.ndim == 2 else fused("b"))


def open_reset_gate(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What makes a GRU of the weights of a simplified one."""
    return {"W_r": np.zeros_like(weights["W_u"]), "b_r": np.full(len(weights["W_u"]), _OPEN)}


def _negates_update(cell: Any) -> bool:
    return type(cell) in (GRUCell, SimplifiedGRUCell)


def _with_update_flipped(cell: Cell, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    flipped = ("W_u", "b_u") if _negates_update(cell) else ()
    return {key: -value if key in flipped else value for key, value in weights.items()}
