"""Keras's cells and kseq's: which matches which, and how their weights correspond."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import register
from kseq.base.trees import Tensor
from kseq.cells import Cell, Gate, GRUCell, LSTMCell, SimpleRNNCell, SimplifiedGRUCell
from kseq.cells.cell import State

# Activations with 1 − f(z) = f(−z). Negating a gate's weights then complements the gate.
_SYMMETRIC = (keras.activations.sigmoid, keras.activations.hard_sigmoid)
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
    if type(stock) is keras.layers.GRUCell and stock.recurrent_activation not in _SYMMETRIC:
        return KerasGRUCell
    return next((ours for ours, (theirs, _) in _STOCK.items() if theirs is type(stock)), None)


def keras_class(cell: Any) -> type | None:
    """The Keras cell that can compute what a kseq cell does."""
    if type(cell) not in _STOCK or (_negates_update(cell) and cell.recurrent_activation not in _SYMMETRIC):
        return None
    return _STOCK[type(cell)][0]


def arguments_of(cell: Any) -> dict[str, Any]:
    """The constructor arguments that both libraries' cells take."""
    arguments = {name: getattr(cell, name) for name in _ARGUMENTS if hasattr(cell, name)}
    if type(cell) is SimplifiedGRUCell:  # In Keras, a GRU whose reset gate a bias holds open.
        arguments |= {"reset_after": False, "use_bias": True}
    return arguments


def read_keras_weights(stock: Any, cell: Cell) -> None:
    """Gives the built `cell` the weights of its Keras counterpart."""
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


def write_keras_weights(cell: Cell, stock: Any) -> None:
    """Gives the built Keras cell `stock` the weights of `cell`."""
    gates = _STOCK[type(cell)][1]
    weights = _with_update_flipped(cell, cell.get_gate_weights())
    if type(cell) is SimplifiedGRUCell:
        weights |= {"W_r": np.zeros_like(weights["W_u"]), "b_r": np.full(cell.units, _OPEN)}

    def fused(symbol: str) -> np.ndarray:
        return np.concatenate([weights.get(f"{symbol}_{gate}", np.zeros(cell.units)) for gate in gates])

    recurrent, kernel = np.split(fused("W").T, [cell.units])
    stock.kernel.assign(kernel)
    stock.recurrent_kernel.assign(recurrent)
    if stock.use_bias:
        stock.bias.assign(np.stack([fused("b"), fused("b_rec")]) if stock.bias.ndim == 2 else fused("b"))


def _negates_update(cell: Any) -> bool:
    return type(cell) in (GRUCell, SimplifiedGRUCell)


def _with_update_flipped(cell: Cell, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    flipped = ("W_u", "b_u") if _negates_update(cell) else ()
    return {key: -value if key in flipped else value for key, value in weights.items()}
