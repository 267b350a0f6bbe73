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
from kseq.export.network import ir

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
    assert ("float32" in tensor_types(path)) == (name == "layer_norm")  # For its root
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
        (lambda: kseq.Bidirectional(kseq.GRU(2), name="both"), {}, "both.*`length=`"),
        (lambda: layers.Dense(2, activation="gelu", name="smooth"), {}, "GELU .in .*smooth"),
    ],
)
def test_refusals_write_nothing(make, options, message, path):
    with pytest.raises(export.ExportError, match=message):
        export.to_tflite(build(make()), path, target="micro", **options)
    assert not list(path.parent.iterdir())


WINDOWS = {
    "bidirectional": lambda: [kseq.Bidirectional(kseq.GRU(4)), layers.Dense(3)],
    "repeated": lambda: [kseq.GRU(4), layers.RepeatVector(3), layers.LSTM(4, return_sequences=True)],
    "pooled": lambda: [
        layers.MaxPooling1D(),
        kseq.LSTM(4, return_sequences=True),
        layers.GlobalAveragePooling1D(),
    ],
}


@pytest.mark.parametrize(("name", "mode"), list(zip(WINDOWS, ["int8", None, "int16x8"], strict=True)))
def test_a_model_that_reads_a_fixed_window_as_one_is_exported_whole(name, mode, path):
    model, x = build(*WINDOWS[name](), length=6), normal(20, 6, 4)
    calibration = normal(60, 6, 4) if mode else None
    report = export.to_tflite(model, path, target="micro", quantize=mode, calibration=calibration)
    assert not report.streaming and report.signature.inputs["frames"].shape == (1, 6, 4)
    assert report.header.exists() and report.arena_size > 0
    assert_near(on_micro(path, x), model(x), 0.05 if mode else 1e-5)


@pytest.mark.parametrize(("streaming", "frames"), [(None, 1), (False, 6)])
def test_a_model_of_a_fixed_window_streams_unless_told_not_to(streaming, frames, path):
    model = build(kseq.GRU(4), length=6)
    report = export.to_tflite(model, path, target="micro", streaming=streaming)
    assert (report.streaming, report.signature.inputs["frames"].shape[1]) == (streaming is None, frames)
    assert_close(on_micro(path, X[:, :6]), model(X[:, :6]))


def test_blocks_of_one_channel_with_a_residual(path):
    sound = keras.Input((None, 1))
    model = randomize(keras.Model(sound, sound + layers.Dense(1)(kseq.GRU(3, return_sequences=True)(sound))))
    export.to_tflite(model, path, target="micro", length=8)
    assert_close(on_micro(path, normal(1, 24, 1)), model(normal(1, 24, 1)))


@pytest.mark.parametrize("options", [{}, {"streaming": False, "length": 3}], ids=["stream", "window"])
@pytest.mark.parametrize("aware", [False, True])
def test_a_step_has_one_product_with_one_scale_and_gates_of_16_bits(aware, options, path):
    model = build(layers.Dense(16, "relu"), kseq.LSTM(16))
    kernel, bias = model.layers[0].get_weights()
    small = np.where(np.arange(16) < 6, 0.03, 1)  # Nearly dead units, as weight decay leaves them
    model.layers[0].set_weights([kernel * small, bias * small])
    model = kseq.convert.quantization_aware(model) if aware else model
    export.to_tflite(model, path, target="micro", quantize="int8", calibration=CALIBRATION, **options)
    operators = ir.read(path.read_bytes()).operators
    products = [op for op in operators if op.name == "FULLY_CONNECTED"]
    assert [op.inputs[1].shape for op in products] == [(16, 4), *[(64, 32)] * options.get("length", 1)]
    assert not any(op.inputs[1].has_many_scales for op in products)
    assert {op.inputs[0].dtype.name for op in operators if op.name in ("LOGISTIC", "TANH")} == {"int16"}
    assert_near(on_micro(path, normal(30, 3, 4)), model(normal(30, 3, 4)), 0.06)


class Lagged(layers.Layer):
    def call(self, x):
        return x + ops.pad(x, [(0, 0), (310, 0), (0, 0)])[:, :-310]


def test_a_window_whose_layer_looks_far_back_streams_with_all_of_that_history(path):
    model, x = build(Lagged(), layers.Dense(2), length=320), normal(1, 320, 4)
    report = export.to_tflite(model, path, target="micro")
    assert report.signature.inputs["state_in_" + model.layers[0].name + "_history"].shape == (1, 310 * 4)
    assert_close(on_micro(path, x), model(x))
