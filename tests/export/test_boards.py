"""Files for TFLite Micro hold only what the libraries for boards compute rightly."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from quantized import assert_near
from single_operators import all_cases
from support import mixed_mask, normal, randomize

import kseq
from kseq import export
from kseq.export import micro
from kseq.export.micro import substitutes
from kseq.export.micro.boards import lacks
from kseq.export.network import ir

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")

# Today's interpreter computes these rightly, so no export would find them out.
NOT_ON_ARDUINO = """ADD int32, ADD float32 rank 5, BATCH_MATMUL float32, CAST bool to float32,
CAST int8 to bool, CONCATENATION float32 rank 5, FULLY_CONNECTED int8 rows, FULLY_CONNECTED int16 rows,
MAXIMUM int16, MUL int16, PACK int16, REDUCE_ALL bool, REDUCE_MIN float32, RELU int16, REVERSE_V2 float32,
RSQRT int16, SLICE bool, SUB int32, TRANSPOSE int16, UNPACK int16"""
NOT_WITH_ESP_NN = "CONV_2D int8 groups, CONV_2D int8 uneven, SOFTMAX int8"
EVERYWHERE = """CAST int8 to int32, QUANTIZE int32 to int16, QUANTIZE float32 to int8,
QUANTIZE float32 to int16, DEQUANTIZE int8 to float32, DEQUANTIZE int16 to float32, FULLY_CONNECTED int16,
LOGISTIC int16, TANH int16"""


def named(*texts):
    return {name: all_cases()[name] for name in " ".join(", ".join(texts).split()).split(", ")}


def test_known_faults_are_lacking_and_the_common_kernels_are_not():
    assert [n for n, case in named(NOT_ON_ARDUINO, NOT_WITH_ESP_NN).items() if not lacks(case.operator)] == []
    assert [name for name, case in named(EVERYWHERE).items() if lacks(case.operator)] == []


def test_each_kernel_and_each_substitute_gives_what_numpy_gives():
    cases = {name: case for name, case in all_cases().items() if not substitutes.unsupported(case.network)}
    assert sum(lacks(case.operator) for case in cases.values()) > 140
    assert cases.keys() >= named("MUL int16, PACK int16, UNPACK bool, REDUCE_ANY bool, ADD int32").keys()
    for name, case in cases.items():
        network = substitutes.portable(case.network)
        assert not any(map(lacks, network.operators)), name
        interpreter = runtime.Interpreter.from_bytes(ir.write(network), arena_size=50_000)
        for index, x in enumerate(case.inputs):
            interpreter.set_input(x, index)
        interpreter.invoke()
        assert case.matches([interpreter.get_output(i) for i in range(len(case.expected))]), name


def masked_attention(x):
    h = kseq.Bidirectional(kseq.GRU(3, return_sequences=True))(layers.Masking()(x))
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 3)(h, h, use_causal_mask=True))
    looks = [layers.Attention()([h, h]), layers.AdditiveAttention()([h, h])]
    return [*(layers.GlobalAveragePooling1D()(look) for look in looks), layers.GlobalMaxPooling1D()(h)]


def resampling(x):
    h = layers.MaxPooling1D(2)(layers.Conv1D(4, 4, padding="same", activation="relu")(x))
    h = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(layers.UpSampling1D(2)(h))
    h = layers.RepeatVector(2)(layers.Flatten()(layers.AveragePooling1D(2)(h)))
    return [layers.TimeDistributed(layers.Dense(3))(kseq.GRU(4, return_sequences=True)(h)), ops.min(x, 1)]


@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("make", [masked_attention, resampling])
def test_ordinary_models_of_a_window_need_nothing_that_is_lacking(make, mode, tmp_path):
    frames, path = keras.Input((4, 4)), tmp_path / "model.tflite"
    model, x = randomize(keras.Model(frames, make(frames))), normal(60, 4, 4)
    x[::2, 3] = x[::3, 0] = 0
    export.to_tflite(model, path, target="micro", quantize=mode, calibration=x[:50] if mode else None)
    assert not any(map(lacks, ir.read(path.read_bytes()).operators))
    for found, expected in zip(micro.open_bytes(path.read_bytes())(x[50:]), model(x[50:]), strict=True):
        assert_near(found, expected, 0.06 if mode else 1e-5)


def test_int64_ids_become_int32_and_computed_ids_stay_in_their_table(tmp_path):
    tokens, path = keras.Input((5,), dtype="int64"), tmp_path / "model.tflite"
    outputs = [
        kseq.GRU(3)(layers.Embedding(9, 4, mask_zero=True)(tokens)),
        layers.Embedding(6, 2)(tokens - 3),
    ]
    model, x = randomize(keras.Model(tokens, outputs)), np.array([[8, 1, 2, 3, 4]]) * mixed_mask(4, 5)
    export.to_tflite(model, path, target="micro", streaming=False, example_inputs=x)
    runner = micro.open_bytes(path.read_bytes())
    assert runner.inputs[0].dtype == "int32"
    for found, expected in zip(runner(x), model(x), strict=True):
        assert_near(found, expected, 1e-5)
    assert {"MINIMUM", "MAXIMUM"} <= {operator.name for operator in ir.read(path.read_bytes()).operators}


def test_products_of_matrices_in_every_layout(tmp_path):
    a, b, fixed = keras.Input((2, 3, 4)), keras.Input((1, 4, 3)), normal(2, 4, 5)
    flipped = ops.swapaxes(a, 2, 3), ops.swapaxes(b, 2, 3)
    model = keras.Model([a, b], [a @ b, flipped[0] @ flipped[1], a @ fixed])
    export.to_tflite(model, path := tmp_path / "model.tflite", target="micro", streaming=False)
    x, y = normal(1, 2, 3, 4), normal(1, 1, 4, 3, seed=1)
    expected = x @ y, x.swapaxes(2, 3) @ y.swapaxes(2, 3), x @ fixed
    for found, wanted in zip(micro.open_bytes(path.read_bytes())(x, y), expected, strict=True):
        assert_near(found, wanted, 1e-5)
