"""The kseq layer that matches one Keras recurrent layer."""

from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kseq.base.copying import common
from kseq.base.walking import describe
from kseq.cells import GRUCell, LSTMCell, SimpleRNNCell
from kseq.convert import cells
from kseq.layers import GRU, LSTM, RNN, Bidirectional, Recurrent, SimpleRNN, Stacked
from kseq.layers.rnn import LOOP_OPTIONS
from kseq.private.keras import built_shape

STOCK_LAYERS = (keras.layers.RNN, keras.layers.Bidirectional)

_NAMED: dict[type | None, type[RNN]] = {SimpleRNNCell: SimpleRNN, GRUCell: GRU, LSTMCell: LSTM}
_PLAIN = (keras.layers.RNN, keras.layers.SimpleRNN, keras.layers.GRU, keras.layers.LSTM)


def has_twin(layer: Any) -> bool:
    """Whether `layer` is a Keras recurrent layer, and not a subclass that runs its cell in its own way."""
    kind = type(layer)
    if isinstance(layer, keras.layers.Bidirectional):
        return kind.call is keras.layers.Bidirectional.call and all(
            isinstance(part, keras.layers.RNN) and has_twin(part) for part in directions(layer)
        )
    methods = ("call", "inner_loop", "get_initial_state")
    return any(all(getattr(kind, name, None) is getattr(plain, name) for name in methods) for plain in _PLAIN)


def twin(stock: Any, shared: dict[int, Any]) -> Recurrent:
    """A kseq layer with the name, arguments, weights and carried state of a Keras RNN or Bidirectional.

    It treats masks in kseq's way: `masks` has Keras's. `shared` holds the cells converted so far.
    """
    if not has_twin(stock):
        raise ValueError(
            f"Cannot convert {describe(stock)}: it does not run a cell as Keras's RNN, GRU and LSTM "
            "do. Put its equations in a `kseq.Cell`."
        )
    if isinstance(stock, keras.layers.Bidirectional):
        forward, backward = (_one_direction(part, {}) for part in directions(stock))
        layer: Recurrent = Bidirectional(forward, stock.merge_mode, backward_layer=backward, **common(stock))
    else:
        layer = _stacked(stock) if _stacks(stock) else _one_direction(stock, shared)
    build_like(stock, layer)
    return layer


def directions(layer: Any) -> list[Any]:
    """The two halves of either library's Bidirectional, or else the layer itself."""
    return [layer.forward_layer, layer.backward_layer] if hasattr(layer, "forward_layer") else [layer]


def leaf_cells(layer: Any) -> Iterator[Any]:
    """The cells of a layer or of a stack of cells, of either library, in the order of their states."""
    if isinstance(layer, Stacked | Bidirectional | keras.layers.Bidirectional):
        parts = layer.layers if isinstance(layer, Stacked) else directions(layer)
    elif isinstance(layer, RNN | keras.layers.RNN):
        parts = [layer.cell]
    elif type(layer) is keras.layers.StackedRNNCells:
        parts = layer.cells
    else:
        yield layer
        return
    for part in parts:
        yield from leaf_cells(part)


def build_like(source: Any, target: Any) -> None:
    """Gives `target` the shape, weights and carried state of a built `source`."""
    if not source.built:
        return
    target.build(built_shape(source))
    for pair in zip(leaf_cells(source), leaf_cells(target), strict=True):
        cells.fill(*pair)
    if source.states:
        for old, new in zip(*map(keras.tree.flatten, (source.states, target.states)), strict=True):
            new.assign(ops.cast(old, new.dtype))


def _one_direction(stock: Any, shared: dict[int, Any]) -> RNN:
    options = {name: getattr(stock, name) for name in LOOP_OPTIONS} | common(stock)
    named = _NAMED.get(cells.kseq_class(stock.cell))
    if named is None or type(stock) is keras.layers.RNN:
        if id(stock.cell) not in shared:
            shared[id(stock.cell)] = cells.unbuilt(stock.cell, cells.kseq_class)
        return RNN(shared[id(stock.cell)], **options)
    if hasattr(stock, "use_cudnn"):
        options["use_cudnn"] = stock.use_cudnn
    return named(**cells.arguments_of(stock.cell), **options)


def _stacks(stock: Any) -> bool:
    """Whether a stack of cells can run layer by layer, at full speed. `Stacked` would flatten its states."""
    if (
        type(stock.cell) is not keras.layers.StackedRNNCells
        or stock.return_state
        or stock.zero_output_for_mask
    ):
        return False
    return all(map(cells.kseq_class, stock.cell.cells))


def _stacked(stock: Any) -> Stacked:
    last = len(stock.cell.cells) - 1
    layers = [
        RNN(
            cells.unbuilt(cell, cells.kseq_class),
            return_sequences=stock.return_sequences or index < last,
            go_backwards=stock.go_backwards and index == 0,  # The later layers read its reversed output.
            stateful=stock.stateful,
            unroll=stock.unroll,
            name=f"level_{index}",
            dtype=cell.dtype_policy,
        )
        for index, cell in enumerate(stock.cell.cells)
    ]
    return Stacked(layers, **common(stock))
