"""Files for TFLite Micro, run on its real interpreter."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from quantized import assert_near, build, tensor_types
from support import CELLS, assert_close, mixed_mask, normal, randomize

import kseq
from kseq import export
from kseq.export import micro

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")

CALIBRATION, X = normal(12, 20, 4), normal(1, 100, 4)


@pytest.fixture
def path(tmp_path):
    with kseq.use_path("plain"):
        yield tmp_path / "model.tflite"


def on_micro(path, x):
    return micro.open_bytes(path.read_bytes())(x)


@pytest.mark.parametrize("depth", [1, 4])
def test_keras_lstms_in_float_match_litert_and_the_model(depth, path):
    model = build(*(layers.LSTM(16 if depth > 1 else 4, return_sequences=True) for _ in range(depth)))
    report = export.to_tflite(model, path, target="micro")
    assert report.signature.inputs["frames"].shape == (1, 1, 4) and "WHILE" not in report.operators
    assert_close(on_micro(path, X), export.load(path)(X))
    assert_close(on_micro(path, X), model(X))


@pytest.mark.parametrize("name", ["layer_norm", "projected", "zoneout"])
def test_further_cells_in_int16x8(name, path):
    model = build(kseq.RNN(CELLS[name](8), return_sequences=True))
    export.to_tflite(model, path, target="micro", quantize="int16x8", calibration=CALIBRATION)
    assert "float32" not in tensor_types(path)
    assert_near(on_micro(path, X), model(X), 0.03)
    assert_near(export.load(path)(X), model(X), 0.03)


@pytest.mark.parametrize("mode", [None, "int8", "int16x8"])
def test_operators_that_micro_lacks_are_rewritten(mode, path):
    frames = keras.Input((None, 4))
    x = kseq.GRU(6, recurrent_activation="hard_sigmoid", return_sequences=True)(layers.Masking()(frames))
    x = layers.Conv1D(6, 3, padding="causal", dilation_rate=2)(ops.multiply(x, 4))
    functions = [
        ops.relu6,
        ops.hard_swish,
        ops.softsign,
        ops.elu,
        ops.negative,
        ops.square,
        ops.sin,
        ops.softmax,
    ]
    functions += [
        layers.PReLU(shared_axes=[1]),
        layers.LayerNormalization(),
        lambda x: ops.sqrt(ops.abs(x) + 1),
    ]
    functions += [ops.gelu] if mode else []
    model = randomize(keras.Model(frames, ops.concatenate([function(x) for function in functions], -1)))
    export.to_tflite(model, path, target="micro", quantize=mode, calibration=CALIBRATION if mode else None)
    x = X * mixed_mask(1, 100)[..., None]
    assert_near(on_micro(path, x), model(x), {None: 1e-5, "int8": 0.06, "int16x8": 0.03}[mode])


def test_embedding_in_int16x8(path):
    stack = [layers.Embedding(300, 4, mask_zero=True), kseq.GRU(8), layers.Dense(3, activation="softmax")]
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *stack]))
    tokens = np.random.default_rng(0).integers(1, 300, (30, 8)) * mixed_mask(30, 8)
    export.to_tflite(model, path, target="micro", quantize="int16x8", calibration=tokens[:20])
    assert_near(on_micro(path, tokens[20:]), model(tokens[20:]), 0.02)


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize("kind", [layers.GRU, kseq.LSTM])
def test_64_units_fit_30_kb_and_an_arena_of_6(kind, mode, path):
    head = layers.Dense(10, activation="softmax" if mode == "int8" else None)
    model = keras.Sequential([keras.Input((None, 20)), kind(64), head])
    report = export.to_tflite(model, path, target="micro", quantize=mode, calibration=normal(5, 20, 20))
    assert path.stat().st_size <= 30_000 and report.arena_size <= 6000
    runtime.Interpreter.from_file(str(path), arena_size=report.arena_size).invoke()
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_file(str(path), arena_size=report.arena_size - 64)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: kseq.GRU(2), {"quantize": "dynamic"}, "no kernels for .*dynamic"),
        (lambda: kseq.Bidirectional(kseq.GRU(2), name="both"), {}, "both"),
        (lambda: layers.Dense(2, activation="gelu", name="smooth"), {}, "GELU .in .*smooth"),
    ],
)
def test_refusals_write_nothing(make, options, message, path):
    with pytest.raises(export.ExportError, match=message):
        export.to_tflite(build(make()), path, target="micro", **options)
    assert not list(path.parent.iterdir())
