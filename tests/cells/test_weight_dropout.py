"""`weight_dropout`: training runs the cell with some of its recurrent weights at zero."""

import keras
import numpy as np
import pytest
from support import CELLS, assert_close, differentiator, normal, ready

import kseq


def layer_of(name, **options):
    return ready(kseq.RNN(CELLS[name](6), return_sequences=True, **options))


@pytest.mark.parametrize(("name", "path"), [("lstm", "native"), ("gru", "xla"), ("zoneout", "native")])
def test_it_is_the_cell_with_masked_and_scaled_weights(name, path, monkeypatch):
    """Every other column is dropped, so the twin's weights can be made by hand."""
    monkeypatch.setattr(kseq.Cell, "_uniform", lambda _, shape: np.indices(shape)[-1].astype("float32") % 2)
    layer, twin, x, cotangents = layer_of(name), layer_of(name), normal(3, 4, 3), [normal(3, 4, 6, seed=1)]
    layer.cell.weight_dropout = 0.2
    factors = [np.arange(w.shape[-1]) % 2 / 0.8 if "recurrent_kernel" in w.name else 1 for w in layer.weights]
    twin.set_weights([weight * factor for weight, factor in zip(layer.get_weights(), factors, strict=True)])
    with kseq.use_path("auto" if path == "native" else path):
        outputs, gradients = differentiator(layer, "eager", training=True)(cotangents, x, None)
    assert layer.execution.path == path
    with kseq.use_path("plain"):
        wanted, (d_x, *d_weights) = differentiator(twin, "eager", training=True)(cotangents, x, None)
    assert_close((outputs, gradients), (wanted, [d_x, *map(np.multiply, d_weights, factors)]), 2e-5)


def test_each_call_draws_one_mask_for_all_rows_and_inference_draws_none():
    layer, plain = ready(kseq.LSTM(6, weight_dropout=0.5)), ready(kseq.LSTM(6))
    layer = keras.layers.deserialize(keras.layers.serialize(layer))
    layer.set_weights(plain.get_weights())
    x = np.repeat(normal(1, 5, 3), 2, 0)
    first, second = (np.asarray(layer(x, training=True)) for _ in range(2))
    assert np.abs(first[0] - first[1]).max() < 1e-6 < 1e-3 < np.abs(first - second).max()
    assert_close(layer(x), plain(x))
