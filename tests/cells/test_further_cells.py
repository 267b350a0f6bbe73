"""The five further cells stream and export inside other layers. tests/export has each one in int8."""

import keras
import numpy as np
import pytest
from support import FURTHER_CELLS, assert_close, normal, randomize

import kseq

X = normal(3, 9, 3)


def stack_of(wrap):
    layers = [wrap(kseq.RNN(make(4), return_sequences=True)) for make in FURTHER_CELLS.values()]
    return randomize(keras.Sequential([keras.Input((None, 3)), kseq.Stacked(layers)]))


@pytest.mark.parametrize("form", ["keras", "tflite", "onnx"])
def test_a_stack_of_all_five_streams(form, tmp_path):
    model, path = stack_of(lambda layer: layer), tmp_path / f"stack.{form}"
    with kseq.use_path("plain"):
        if form != "keras":
            getattr(kseq.export, f"to_{form}")(model, path, streaming=True)
        run = kseq.Stream(model) if form == "keras" else kseq.export.load(path)
        chunks = [run(chunk) for chunk in np.split(X, [1, 5], axis=1)]
        assert_close(np.concatenate(chunks, axis=1), model(X), 1e-4)


@pytest.mark.parametrize("form", ["tflite", "onnx"])
def test_all_five_export_in_both_directions(form, tmp_path):
    model, path = stack_of(kseq.Bidirectional), tmp_path / f"both.{form}"
    with kseq.use_path("plain"):
        getattr(kseq.export, f"to_{form}")(model, path)
        assert_close(kseq.export.load(path)(X), model(X), 1e-4)
