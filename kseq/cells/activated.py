"""The base of the built-in cells whose activations can be chosen, as in Keras."""

from typing import Any

import keras

from kseq.cells.cell import Cell


class ActivatedCell(Cell):
    """A cell with an `activation` for its candidate and a `recurrent_activation` for its gates."""

    def __init__(
        self, units: int, activation: Any = "tanh", recurrent_activation: Any = "sigmoid", **kwargs: Any
    ) -> None:
        super().__init__(units, **kwargs)
        self.activation = keras.activations.get(activation)
        self.recurrent_activation = keras.activations.get(recurrent_activation)
