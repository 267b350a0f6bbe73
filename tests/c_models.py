"""A few models that reach all of the C library between them. Each is exported once for all tests."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from export_support import expected
from keras import layers, ops
from streamed_networks import Op, gru
from support import normal, randomize

import kseq

MODES = None, "dynamic", "int8"
STEPS = 23  # More than are taken together, and no multiple of four


def words():
    """Whole tiles of 64 and of 32 columns, ragged ones, a single column, and products made ahead."""
    x = keras.Input((None, 21), name="x")
    y = gru(40)(layers.Conv1D(43, 2, padding="causal", activation="relu")(x))
    y = kseq.LSTM(9, return_sequences=True)(y)
    return keras.Model(x, [layers.Dense(5, "softmax")(y), layers.Dense(1)(y)])


def wide():
    """Its operands have 8 bits in a "dynamic" file, and its tiles are taken in both directions."""
    x = keras.Input((None, 3), name="x")
    return keras.Model(x, kseq.RNN(kseq.SimpleRNNCell(197), return_sequences=True)(x))


def functions(x):
    size = x * x + 0.5
    odd = ops.sin(x), ops.cos(x), ops.gelu(x, approximate=False), ops.elu(x), ops.softplus(x), x / size
    return ops.concatenate([*odd, ops.log(size), ops.sqrt(size), ops.power(size, 0.3), ops.abs(x)], -1)


def mixed():
    """Ids beside floats, a mask, sums across a row, and functions that are no gates."""
    ids, x = keras.Input((None,), dtype="int32", name="ids"), keras.Input((None, 3), name="x")
    y = gru(6)(layers.Embedding(11, 7, mask_zero=True)(ids))
    return keras.Model([ids, x], [layers.LayerNormalization()(y), Op(functions)(x)])


def window():
    """Cannot stream. It has products of several rows, and steps that are rolled into a loop."""
    x = keras.Input((9, 5), name="x")
    y = kseq.Bidirectional(gru(6))(layers.Conv1D(18, 3, padding="same")(x))
    return keras.Model(x, layers.Dense(4)(layers.Attention()([y, y])))


MODELS = {make.__name__: make for make in (words, wide, mixed, window)}


class Sample(NamedTuple):
    """`inputs` are one stream, or some windows. `outputs` are Keras's, each as [steps, size]."""

    model: keras.Model
    report: kseq.export.Report
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

    @property
    def path(self):
        return self.report.path


def drawn_inputs(model, rows, seed):
    shapes = [(rows, x.shape[1] or STEPS, *x.shape[2:]) for x in model.inputs]
    return [
        np.random.default_rng(seed).integers(11, size=shape, dtype="int32")
        if x.dtype == "int32"
        else normal(*shape, seed=seed)
        for x, shape in zip(model.inputs, shapes, strict=True)
    ]


def packed(arrays):
    return arrays if len(arrays) > 1 else arrays[0]


@functools.cache
def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return Path(folder)


@functools.cache
def sample(name, mode):
    model = randomize(MODELS[name]())
    calibration = packed(drawn_inputs(model, 24, seed=1)) if mode else None
    path = _folder() / f"{name}_{mode or 'float'}.c"
    report = kseq.export.to_c(model, path, quantize=mode, calibration=calibration)
    inputs = drawn_inputs(model, STEPS if model.inputs[0].shape[1] else 1, seed=2)
    outputs = keras.tree.flatten(expected(model, packed(inputs)))
    return Sample(model, report, inputs, [np.reshape(y, (STEPS, -1)) for y in outputs])
