"""`RNN` with each of the four basic cells, under Keras's names and arguments."""

from typing import Any, ClassVar

from kseq.base.arguments import register
from kseq.cells import Cell, GRUCell, LSTMCell, SimpleRNNCell, SimplifiedGRUCell
from kseq.cells.cell import option_names
from kseq.layers.rnn import RNN


def _cell_option(name: str) -> property:
    def refuse(layer: RNN, value: Any) -> None:
        raise AttributeError(f"`{name}` belongs to the layer's cell. Set `layer.cell.{name}`.")

    return property(lambda layer: getattr(layer.cell, name), refuse)


class _Named(RNN):
    """Takes the arguments of its cell together with those of `RNN`."""

    cell_class: ClassVar[type[Cell]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "cell_class" in vars(cls):  # `layer.units`, `layer.dropout` and the like are the cell's.
            for name in option_names(cls.cell_class):
                setattr(cls, name, _cell_option(name))

    def __init__(self, units: int, use_cudnn: bool | str = "auto", **kwargs: Any) -> None:
        # `use_cudnn` and `implementation` choose among Keras's own loops. kseq's run on every device.
        if use_cudnn not in ("auto", True, False):
            raise ValueError(f'`use_cudnn` must be "auto", True or False. Received: use_cudnn={use_cudnn!r}')
        kwargs.pop("implementation", None)
        options = {name: kwargs.pop(name) for name in option_names(self.cell_class) & kwargs.keys()}
        cell = self.cell_class(units, name="cell", dtype=kwargs.get("dtype"), **options)
        super().__init__(cell, **kwargs)
        self.use_cudnn = use_cudnn

    def current_options(self) -> dict[str, Any]:
        names = [*sorted(option_names(self.cell_class)), "use_cudnn"]
        return super().current_options() | {name: getattr(self, name) for name in names}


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
