"""The Keras layer that matches one kseq layer or cell."""

import functools
from typing import Any

import keras
import numpy as np

from kseq.base.copying import common
from kseq.base.walking import describe
from kseq.convert import cells, masks
from kseq.convert.twin import build_like, directions
from kseq.layers import GRU, LSTM, RNN, Bidirectional, SimpleRNN, SimplifiedGRU
from kseq.layers.rnn import LOOP_OPTIONS

_NAMED = {
    SimpleRNN: keras.layers.SimpleRNN,
    SimplifiedGRU: keras.layers.GRU,
    GRU: keras.layers.GRU,
    LSTM: keras.layers.LSTM,
}


def stock_layer(layer: Any, masked: bool, **changes: Any) -> Any:
    """A Keras layer with the weights and state of a kseq RNN or Bidirectional, and `changes` to its options.

    If masks will reach it, it is spared the options with which Keras would give other numbers.
    """
    parts = [_one_direction(part, changes) for part in directions(layer)]
    if isinstance(layer, Bidirectional):
        stock = keras.layers.Bidirectional(
            parts[0], layer.merge_mode, backward_layer=parts[1], **common(layer)
        )
    else:
        (stock,) = parts
    for part in directions(stock) if masked else ():
        quirks = masks.value_quirks(part)
        part.zero_output_for_mask &= "zeroes_last" not in quirks
        part.unroll &= "zeroes_mirrored" not in quirks
    # Keras's Bidirectional fails when it computes the masks of carried states.
    stock.supports_masking = not (len(parts) == 2 and stock.stateful and stock.return_state)
    build_like(layer, stock)
    return stock


def holding_layer(skip: RNN, return_sequences: bool, name: str) -> keras.layers.SimpleRNN:
    """A frozen layer that outputs its input, ordered and masked as the layer beside it does."""
    width = skip.cell.units
    layer = keras.layers.SimpleRNN(
        width,
        activation=None,
        use_bias=False,
        return_sequences=return_sequences,
        go_backwards=skip.go_backwards,
        zero_output_for_mask=skip.zero_output_for_mask and return_sequences,
        trainable=False,
        dtype=skip.dtype_policy,
        name=name,
    )
    layer.supports_masking = True
    layer.build((None, None, width))
    layer.set_weights([np.eye(width), np.zeros((width, width))])
    return layer


def _one_direction(layer: Any, changes: dict[str, Any]) -> Any:
    if type(layer).sweep is not RNN.sweep or type(layer).call is not RNN.call:
        raise ValueError(f"Cannot convert {describe(layer)}: it runs its cell in a way of its own.")
    if layer.trainable_state or not isinstance(layer.state_initializer, keras.initializers.Zeros):
        raise ValueError(
            f"Cannot convert {describe(layer)}: Keras's layers start from zeros, and have no "
            "`state_initializer` or `trainable_state`. Pass the state as `initial_state=` instead."
        )
    options = {name: bool(getattr(layer, name)) for name in LOOP_OPTIONS} | common(layer) | changes
    cell = cells.unbuilt(layer.cell, functools.partial(cells.keras_class, owner=f" of {layer.name!r}"))
    if type(layer) not in _NAMED:
        return keras.layers.RNN(cell, **options)
    if type(layer) is not SimpleRNN:
        options["use_cudnn"] = layer.use_cudnn
    return _NAMED[type(layer)](**cells.arguments_of(layer.cell), **options)
