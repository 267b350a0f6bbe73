"""`RNN` with each of the four basic cells, under Keras's names and arguments."""

import functools
import inspect
from typing import Any, ClassVar

from kseq.arguments import register
from kseq.cells import Cell, GRUCell, LSTMCell, SimpleRNNCell, SimplifiedGRUCell
from kseq.layers.rnn import RNN


@functools.cache
def _cell_arguments(cell_class: type[Cell]) -> set[str]:
    classes = [base for base in cell_class.__mro__ if issubclass(base, Cell)]
    return {name for base in classes for name in inspect.signature(base.__init__).parameters} - {
        "self",
        "kwargs",
    }


class _Named(RNN):
    """Takes the arguments of its cell together with those of `RNN`."""

    cell_class: ClassVar[type[Cell]]

    def __init__(self, units: int, **kwargs: Any) -> None:
        # Keras's switches between its own implementations. kseq has one, on every device.
        use_cudnn = kwargs.pop("use_cudnn", "auto")
        kwargs.pop("implementation", None)
        options = {name: kwargs.pop(name) for name in _cell_arguments(self.cell_class) & kwargs.keys()}
        cell = self.cell_class(units, name="cell", dtype=kwargs.get("dtype"), **options)
        super().__init__(cell, **kwargs)
        self.use_cudnn = use_cudnn

    def __getattr__(self, name: str) -> Any:
        """`layer.units`, `layer.dropout` and the like are the cell's."""
        if name in _cell_arguments(self.cell_class):
            return getattr(self.cell, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class _Gated(_Named):
    def __init__(
        self, units: int, activation: Any = "tanh", recurrent_activation: Any = "sigmoid", **kwargs: Any
    ) -> None:
        super().__init__(units, activation=activation, recurrent_activation=recurrent_activation, **kwargs)


@register
class SimpleRNN(_Named):
    """`RNN(SimpleRNNCell(units))`, with the arguments of both."""

    cell_class = SimpleRNNCell

    def __init__(self, units: int, activation: Any = "tanh", **kwargs: Any) -> None:
        super().__init__(units, activation=activation, **kwargs)


@register
class SimplifiedGRU(_Gated):
    """`RNN(SimplifiedGRUCell(units))`, with the arguments of both."""

    cell_class = SimplifiedGRUCell


@register
class GRU(_Gated):
    """`RNN(GRUCell(units))`, with the arguments of both. Unlike Keras's, `reset_after` is off by default."""

    cell_class = GRUCell


@register
class LSTM(_Gated):
    """`RNN(LSTMCell(units))`, with the arguments of both."""

    cell_class = LSTMCell
