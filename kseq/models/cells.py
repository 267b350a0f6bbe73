"""The `cell=` argument of the models."""

from collections.abc import Mapping
from typing import Any

import keras

from kseq.cells import Cell, GRUCell, LSTMCell, SimpleRNNCell, SimplifiedGRUCell
from kseq.layers import RNN

NAMED = {"rnn": SimpleRNNCell, "simplified_gru": SimplifiedGRUCell, "gru": GRUCell, "lstm": LSTMCell}


class CellRecipe:
    """Makes layers of one kind of cell."""

    def __init__(self, cell: str | type[Cell], options: Mapping[str, Any] | None) -> None:
        found = NAMED.get(cell) or keras.saving.get_registered_object(cell) if isinstance(cell, str) else cell
        if not (isinstance(found, type) and issubclass(found, Cell)):
            raise ValueError(
                f"`cell` must be one of {list(NAMED)} or a subclass of kseq.Cell. Received: cell={cell!r}. "
                "Pass the class itself, with its arguments in `cell_options`. To load a model with a cell of "
                "your own, register the class with Keras or list it in `custom_objects`."
            )
        self.cell_class, self.options = found, dict(options or {})
        self.name = cell if isinstance(cell, str) else keras.saving.get_registered_name(cell)

    def layer(self, units: int, **kwargs: Any) -> RNN:
        return RNN(self.cell_class(units, **self.options), return_sequences=True, return_state=True, **kwargs)
