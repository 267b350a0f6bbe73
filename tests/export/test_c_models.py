"""Models of each kind, exported as C and loaded, give what Keras gives.

KSEQ_C_NETWORKS sets how many networks are drawn. With KSEQ_EVERY_MODE, each streamed one takes every mode.
"""

import os
import random

import drawn_cells
import keras
import numpy as np
import pytest
from c_models import MODES, sample
from drawn_networks import drawn_network
from export_support import expected, exported, in_chunks, sequential, tokens
from keras import layers
from quantized import assert_near
from streamed_networks import (
    SEQUENCES,
    SUMMARIES,
    assert_streams,
    assert_sums_up,
    frames_for,
    gru,
    inputs_for,
)
from support import CELLS, USER_CELLS, assert_close, mixed_mask, normal, randomize
from tiny_models import language_model

import kseq


def side_by_side(recurrent):
    x = keras.Input((None, 5), name="x")
    masked = layers.Masking()(x)
    return randomize(keras.Model(x, {name: layer(masked) for name, layer in recurrent.items()}))


def padded(rows, steps, seed=0):
    return normal(rows, steps, 5, seed=seed) * mixed_mask(rows, steps)[..., None]


@pytest.mark.parametrize(("mode", "cells"), [(None, CELLS), ("dynamic", USER_CELLS), ("int8", CELLS)])
def test_every_cell(mode, cells, tmp_path):
    """A "dynamic" file has the float one's equations."""
    recurrent = {name: kseq.RNN(make(7), return_sequences=True) for name, make in cells.items()}
    stock = layers.SimpleRNN, layers.GRU, layers.LSTM
    model = side_by_side(
        recurrent | {f"keras_{kind.__name__}": kind(7, return_sequences=True) for kind in stock if not mode}
    )
    _, run = exported(model, tmp_path / "m.c", quantize=mode, calibration=mode and padded(20, 30, seed=1))
    x = padded(5, 30)
    pieces = [run(piece) for piece in np.split(x, [1, 20], 1)]
    for name, wanted in expected(model, x).items():
        found = np.concatenate([piece[name] for piece in pieces], 1)
        assert_near(found, wanted, 0.02) if mode else assert_close(found, wanted, name=name)


def test_drawn_cells(tmp_path, monkeypatch):
    # TFLite's converter, through which C is made, takes no bare erf.
    monkeypatch.setattr(drawn_cells, "OF_ONE", [f for f in drawn_cells.OF_ONE if f is not keras.ops.erf])
    first = int(os.environ.get("KSEQ_FIRST_CELL", 0))
    cells = {
        f"seed_{seed}": drawn_cells.DrawnCell([1, 5, 19, 33][seed % 4], seed)
        for seed in range(first, first + 4)
    }
    model = side_by_side({name: kseq.RNN(cell, return_sequences=True) for name, cell in cells.items()})
    _, run = exported(model, tmp_path / "m.c", example_inputs=padded(5, 4, seed=1))
    found = run(padded(5, 4))
    for name, wanted in expected(model, padded(5, 4)).items():
        assert_close(found[name], wanted, 1e-4, name)


def assert_streams_as_c(model, mode, path, shortest=None):
    """`shortest` is for an output with no time axis."""
    stream = kseq.Stream(model)
    calibration = mode and inputs_for(model, frames_for(model, stream, 40), 16, seed=1)
    _, run = exported(model, path, streaming=True, quantize=mode, calibration=calibration)
    assert (run.block, run.rate, run.delay) == (stream.block, stream.rate, stream.delay)
    x, tolerance = inputs_for(model, frames_for(model, stream, 30)), 0.03 if mode else 1e-4
    if shortest:
        assert_sums_up(run, model, x, [1, 3, run.block, 25], shortest, tolerance)
    else:
        assert_streams(run, model, x, [1, 3, run.block, 20 * run.block], tolerance)


STREAMED = [
    ("crnn", "int8"),
    ("u-net", "dynamic"),
    ("a denoiser", None),
    ("mel", "int8"),
    ("a window both ways", None),
    ("a masked mean", "dynamic"),
]
if os.environ.get("KSEQ_EVERY_MODE"):
    # The sum behind a mean over all time outgrows any integer.
    STREAMED = [
        (n, m) for n in SEQUENCES | SUMMARIES for m in MODES if not (n.endswith("mean") and m == "int8")
    ]


@pytest.mark.parametrize(("name", "mode"), STREAMED)
def test_a_network_with_a_front_end(name, mode, tmp_path):
    make, *facts = (SEQUENCES | SUMMARIES)[name]
    assert_streams_as_c(make(), mode, tmp_path / "m.c", facts[1] if name in SUMMARIES else None)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KSEQ_C_NETWORKS", 3))))
def test_a_drawn_network(seed, tmp_path):
    assert_streams_as_c(drawn_network(random.Random(seed)), MODES[seed % 3], tmp_path / "m.c")


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_language_model(mode, tmp_path):
    model, ids = language_model(), tokens(5, 12, 5)
    _, run = exported(model, tmp_path / "m.c", quantize=mode, calibration=mode and tokens(40, 20, 5))
    assert_close(in_chunks(run, ids, [1, 4, 7]), expected(model, ids), 0.02 if mode else 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_window_has_no_state(mode):
    given = sample("window", mode)
    run = kseq.export.load(given.path)
    assert not run.streaming
    for _ in range(2):
        assert_close(
            run(*given.inputs).reshape(len(given.outputs[0]), -1), given.outputs[0], 0.02 if mode else 1e-5
        )


def test_a_long_window_is_a_loop(tmp_path):
    model, x = sequential((None, 3), gru(go_backwards=True), layers.Dense(2)), normal(2, 60, 3)
    report, run = exported(model, tmp_path / "m.c", length=60)
    assert_close(run(x), expected(model, x))
    assert report.path.read_text().count("m_stage_") < 60


def test_a_state_can_be_saved_and_resumed():
    given = sample("words", "int8")
    (x,), first, second = given.inputs, kseq.export.load(given.path), kseq.export.load(given.path)
    first(x[:, :9])
    second.state = first.state
    np.testing.assert_array_equal(first(x[:, 9:])[1], found := second(x[:, 9:])[1])
    assert_close(found[0], given.outputs[1][9:], 0.02)
