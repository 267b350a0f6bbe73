from typing import Any

import keras

from kseq.base.arguments import register
from kseq.cells.cell import Cell, State
from kseq.cells.gate import Gate


@register
class SimpleRNNCell(Cell):
    """The tanh RNN (Elman, 1990).

        a' = tanh(W_a[a, x] + b_a)

    W_a has shape (units, units + features).
    """

    gates = ("a",)

    def __init__(self, units: int, activation: Any = "tanh", **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.activation = keras.activations.get(activation)

    def step(self, gate: Gate, state: State) -> State:
        (hidden,) = state
        return (gate("a", hidden, self.activation),)
