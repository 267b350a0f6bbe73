"""Whole-sequence files match their models, in the runtimes as users call them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from export_support import both_formats, expected, exported, raw, sequential, tokens
from keras import layers, ops
from scipy import special
from support import CELLS, AttendingCell, assert_close, normal, randomize

import kseq

both_libraries = pytest.mark.parametrize("library", [kseq, layers], ids=["kseq", "keras"])


@both_libraries
def test_a_free_batch_needs_built_in_operators_only_and_can_be_resized(library, tmp_path):
    model = sequential((6, 3), library.GRU(4, return_sequences=True), library.LSTM(4))
    report, _ = exported(model, tmp_path / "m.tflite")
    assert all(name.isupper() for name in report.operators)
    assert report.signature.inputs["x"].shape == (None, 6, 3)
    assert report.size == report.path.stat().st_size
    assert_close(raw(report.path)({"x": normal(13, 6, 3)})["output_0"], expected(model, normal(13, 6, 3)))


@pytest.mark.parametrize("units", [4, 200], ids=["chunks", "single_steps"])
def test_the_tflite_loops_are_right_at_every_boundary(units, tmp_path):
    model = sequential((None, 3), kseq.LSTM(units, return_sequences=True, go_backwards=True))
    _, run = exported(model, tmp_path / "m.tflite")
    _, native = exported(model, tmp_path / "m.onnx")
    for steps in 1, 7, 8, 9, 16, 17, 127, 128, 129, 256, 257, 2047, 2048, 2049:
        assert_close(run(normal(2, steps, 3)), native(normal(2, steps, 3)), name=f"{steps} steps")


@pytest.mark.parametrize("steps", [24, 27, 300])
def test_the_tflite_loops_are_right_at_a_fixed_length(steps, tmp_path):
    model = sequential((None, 3), kseq.GRU(4, return_sequences=True))
    report, run = exported(model, tmp_path / "m.tflite", length=steps)
    assert report.signature.outputs["output_0"].shape == (None, steps, 4)
    assert_close(run(normal(2, steps, 3)), model.predict(normal(2, steps, 3), verbose=0))


@both_formats
def test_every_cell_exports_with_masks(ending, tmp_path):
    ids = keras.Input((None,), dtype="int32")
    embedded = layers.Embedding(9, 3, mask_zero=True)(ids)
    outputs = {name: kseq.RNN(make(4), return_sequences=True)(embedded) for name, make in CELLS.items()}
    model = randomize(keras.Model(ids, outputs))
    report, run = exported(model, tmp_path / f"m.{ending}")
    assert_close(run(tokens(6, 11)), expected(model, tokens(6, 11)))
    if ending == "onnx":
        counts = {name: report.operators[name] for name in ("RNN", "GRU", "LSTM", "Loop")}
        assert counts == {"RNN": 1, "GRU": 3, "LSTM": 2, "Loop": len(CELLS) - 6}


@both_libraries
@pytest.mark.parametrize("reset_after", [False, True])
def test_a_gru_is_one_onnx_node(library, reset_after, tmp_path):
    model = sequential((None, 3), library.GRU(4, reset_after=reset_after))
    report, _ = exported(model, tmp_path / "m.onnx")
    assert report.operators["GRU"] == 1 and "Loop" not in report.operators
    assert_close(raw(report.path)({"x": normal(2, 9, 3)})["output_0"], expected(model, normal(2, 9, 3)))


@both_libraries
def test_a_masked_lstm_is_one_onnx_node(library, tmp_path):
    model = sequential((None,), layers.Embedding(9, 3, mask_zero=True), library.LSTM(4))
    report, run = exported(model, tmp_path / "m.onnx")
    assert report.operators["LSTM"] == 1 and "Loop" not in report.operators
    for ids in tokens(7, 9), np.zeros((2, 4)):
        assert_close(run(ids), expected(model, ids))


def test_other_activations_keep_the_onnx_operators(tmp_path):
    model = sequential(
        (None, 3),
        kseq.LSTM(4, "linear", "hard_sigmoid", return_sequences=True),
        kseq.SimplifiedGRU(4, "softsign", "hard_sigmoid", use_bias=False, return_sequences=True),
        kseq.SimpleRNN(4, "relu"),
    )
    report, run = exported(model, tmp_path / "m.onnx")
    assert "Loop" not in report.operators
    assert_close(run(normal(2, 9, 3)), expected(model, normal(2, 9, 3)))


class Halved(kseq.LSTMCell):
    def step(self, gate, state):
        return tuple(value / 2 for value in super().step(gate, state))


class HalvedKerasCell(layers.GRUCell):
    def call(self, inputs, states, training=False):
        output, states = super().call(inputs, states)
        return output / 2, states


def test_a_subclass_with_other_equations_is_not_taken_for_its_base(tmp_path):
    model = sequential(
        (None, 3),
        kseq.RNN(Halved(4), return_sequences=True),
        layers.RNN(HalvedKerasCell(4), return_sequences=True),
        layers.GRU(4, "gelu"),
    )
    report, run = exported(model, tmp_path / "m.onnx")
    assert report.operators["Loop"] == 3
    assert_close(run(normal(2, 9, 3)), expected(model, normal(2, 9, 3)))


@both_formats
def test_padding_changes_nothing_and_its_nans_do_not_leak(ending, tmp_path):
    x, mask = keras.Input((None, 3), name="x"), keras.Input((None,), dtype="bool", name="mask")
    hidden = kseq.Bidirectional(kseq.LSTM(4, return_sequences=True))(x, mask=mask)
    model = randomize(keras.Model([x, mask], kseq.LSTM(4, zero_output_for_mask=True)(hidden)))
    _, run = exported(model, tmp_path / f"m.{ending}")
    padded = np.concatenate([normal(2, 5, 3), np.full((2, 20, 3), np.nan)], axis=1)
    want = expected(model, [normal(2, 5, 3), np.ones((2, 5), bool)])
    assert np.abs(want).min() > 0
    assert_close(run(padded, mask=~np.isnan(padded[..., 0])), want)


@both_formats
def test_stock_layers_export_with_their_own_treatment_of_masks(ending, tmp_path):
    ids = keras.Input((5,))
    embedded = layers.Embedding(9, 3, mask_zero=True)(ids)
    outputs = [
        layers.LSTM(2)(layers.LSTM(2, return_sequences=True)(embedded)),
        layers.GRU(2, zero_output_for_mask=True, go_backwards=True)(embedded),
        layers.Bidirectional(layers.SimpleRNN(2, unroll=True, return_sequences=True))(embedded),
        layers.RNN([layers.LSTMCell(2), layers.GRUCell(3)], return_sequences=True)(embedded),
    ]
    model = randomize(keras.Model(ids, outputs))
    _, run = exported(model, tmp_path / f"m.{ending}")
    assert_close(run(tokens(7, 5)), expected(model, tokens(7, 5)))


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = (
            layers.Embedding(9, 4, mask_zero=True),
            layers.LSTM(4, return_sequences=True),
        )
        self.table = ops.convert_to_tensor(normal(4, 40))

    def call(self, words):
        hidden = self.rnn(self.embedding(words))
        return {"scores": (hidden * hidden[..., 0, None]) @ self.table, "last": hidden[:, -1]}


@both_formats
def test_a_subclassed_model_takes_any_batch_and_length(ending, tmp_path):
    model = Tagger()
    model(tokens(2, 5))
    report, run = exported(randomize(model), tmp_path / f"m.{ending}")
    assert [tuple(port)[:3] for port in report.signature.inputs.values()] == [
        ("words", (None, None), "int32")
    ]
    assert_close(run(tokens(6, 21)), expected(model, tokens(6, 21)))


@both_formats
def test_an_encoder_and_decoder_take_different_lengths(ending, tmp_path):
    source, target = keras.Input((None, 3), name="source"), keras.Input((None, 2), name="target")
    encoded, state = layers.GRU(4, return_sequences=True, return_state=True)(source)
    decoded = kseq.RNN(AttendingCell(4), return_sequences=True)(
        target, initial_state=state, constants=[encoded]
    )
    model = randomize(keras.Model([source, target], layers.TimeDistributed(layers.Dense(2))(decoded)))
    _, run = exported(model, tmp_path / f"m.{ending}")
    inputs = [normal(3, 19, 3), normal(3, 10, 2)]
    assert_close(run(inputs), expected(model, inputs))


@both_formats
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float64"])
def test_any_precision_exports_as_float32(ending, policy, tmp_path):
    def make():
        return sequential((None, 3), kseq.RNN(kseq.PeepholeLSTMCell(4), return_sequences=True), layers.GRU(4))

    single = make()
    keras.config.set_dtype_policy(policy)
    model = make()
    _, run = exported(model, tmp_path / f"m.{ending}")
    assert model.layers[0].dtype_policy.name == policy
    assert_close(run(normal(2, 9, 3)), expected(single, normal(2, 9, 3)))


@both_formats
def test_operations_that_the_stock_converters_refuse(ending, tmp_path):
    x = keras.Input((None, 3))
    hidden = layers.Dense(3, "celu")(layers.Dense(3, "gelu")(x))
    hidden = kseq.RNN(kseq.MinGRUCell(4), go_backwards=True, return_sequences=True)(hidden)
    model = randomize(
        keras.Model(x, [hidden, ops.argmax(hidden, -1), ops.argmin(hidden, 1, keepdims=True), x])
    )
    _, run = exported(model, tmp_path / f"m.{ending}")
    assert_close(run(normal(2, 9, 3)), expected(model, normal(2, 9, 3)))


@pytest.mark.parametrize("height", [1, 3])
def test_the_channels_of_a_convolution_may_be_split_and_squared(height, tmp_path):
    x = keras.Input((height, 7, 2))
    a, b, c = ops.split(layers.Conv2D(12, (1, 3))(x), 3, axis=-1)
    outputs = [a * a + b * b, ops.square(c), (b + b) * c - a, ops.sum(c * c, 2, keepdims=True)]
    model, given = randomize(keras.Model(x, outputs)), normal(2, height, 7, 2)
    assert_close(exported(model, tmp_path / "m.onnx")[1](given), expected(model, given))


def softplus(x):
    return np.logaddexp(0, x)


# Each with its oracle, and the interval on which it is defined and fits in float32.
FUNCTIONS = {
    "softplus": (ops.softplus, softplus, -1e4, 1e4),
    "softplus_of_tensorflow": (tf.nn.softplus, softplus, -1e4, 1e4),
    "log_sigmoid": (ops.log_sigmoid, special.log_expit, -1e4, 1e4),
    "mish": (keras.activations.mish, lambda x: x * np.tanh(softplus(x)), -1e4, 1e4),
    "celu": (ops.celu, lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)), -1e4, 1e4),
    "log1p": (ops.log1p, np.log1p, -0.9999, 1e30),
    "expm1": (ops.expm1, np.expm1, -1e4, 88),
    "sinh": (ops.sinh, np.sinh, -88, 88),
    "cosh": (ops.cosh, np.cosh, -88, 88),
    "tan": (ops.tan, np.tan, -1.5, 1.5),
    "arcsinh": (ops.arcsinh, np.arcsinh, -1e30, 1e30),
    "arccosh": (ops.arccosh, np.arccosh, 1.001, 1e30),
    "arctanh": (ops.arctanh, np.arctanh, -0.9999, 0.9999),
    "arctan": (ops.arctan, np.arctan, -1e30, 1e30),
}


@both_formats
def test_functions_keep_their_digits_at_any_size(ending, tmp_path):
    inputs = {name: keras.Input((None,), name=name) for name in FUNCTIONS}
    outputs = {f"of_{name}": layers.Lambda(f)(inputs[name]) for name, (f, *_) in FUNCTIONS.items()}
    sizes = np.r_[0, np.geomspace(1e-6, 1e4, 2000), 1e30]
    x = {name: np.clip([sizes, -sizes], *ends).astype("float32") for name, (_, _, *ends) in FUNCTIONS.items()}
    examples = {name: value[:, 800:1100] for name, value in x.items()}
    report, _ = exported(keras.Model(inputs, outputs), tmp_path / f"m.{ending}", example_inputs=examples)
    found = raw(report.path)(x)
    for name, (_, oracle, *_) in FUNCTIONS.items():
        np.testing.assert_allclose(
            found[f"of_{name}"], oracle(x[name].astype("float64")), 2e-5, 1e-30, err_msg=name
        )


@both_formats
@both_libraries
def test_softplus_in_a_cell_does_not_overflow(library, ending, tmp_path):
    model = sequential((None, 1), library.SimpleRNN(1, "softplus", use_bias=False, return_sequences=True))
    model.set_weights([np.full(weight.shape, 0.5) for weight in model.weights])
    _, run = exported(model, tmp_path / f"m.{ending}")
    x, state, want = np.tile([200.0, 1e4, -2e4, -60, 0, 3], 4), 0, []
    for value in x:
        want.append(state := softplus((value + state) / 2))
    np.testing.assert_allclose(run(x.reshape(1, -1, 1)).ravel(), want, 2e-5, 1e-30)


@pytest.mark.parametrize("target", [None, "micro"])
def test_softplus_of_wide_inputs_fits_in_integers(target, tmp_path):
    frames = keras.Input((None, 3))
    model = keras.Model(frames, [ops.softplus(frames), kseq.GRU(1)(frames * 0.01)])
    x = np.random.default_rng(0).uniform(-40, 40, (8, 30, 3)).astype("float32")
    options = {"streaming": True, "quantize": "int8", "calibration": x, "target": target}
    _, run = exported(model, tmp_path / "m.tflite", **options)
    np.testing.assert_allclose(run(x)[0], softplus(x), atol=0.7)  # Two steps of the input's grid


@both_formats
def test_the_branch_that_is_not_chosen_may_be_nan_or_infinite(ending, tmp_path):
    model = sequential((None, 3), layers.Lambda(lambda x: ops.where(x > 0, ops.log(x), x)))
    _, run = exported(model, tmp_path / f"m.{ending}")
    assert_close(run(np.array([[[-2.0, 0, np.e]]])), np.array([[[-2.0, 0, 1]]]))


class Rescaled(kseq.Cell):
    gates = ("a",)

    def step(self, gate, state):
        value = gate("a", state[0], ops.tanh)
        return (value * ops.mean(value, -1, keepdims=True) * 0.5 * ops.max(value, -1, keepdims=True),)


def test_a_cell_may_chain_products_of_unlike_shapes(tmp_path):
    model = sequential((None, 3), kseq.RNN(Rescaled(4)))
    _, run = exported(model, tmp_path / "m.onnx")
    assert_close(run(normal(2, 9, 3)), expected(model, normal(2, 9, 3)))


@both_formats
def test_a_front_end_may_leave_any_number_of_steps_or_none(ending, tmp_path):
    x = keras.Input((None, 3))
    changes = layers.Lambda(lambda x: x[:, 1::2] - x[:, :-1:2])(x)
    outputs = [
        kseq.GRU(2, trainable_state=True)(changes),
        kseq.Bidirectional(kseq.LSTM(2))(layers.Masking()(changes)),
        kseq.Stacked([kseq.RNN(kseq.MinGRUCell(2), return_sequences=True), kseq.GRU(2)])(changes),
    ]
    model = randomize(keras.Model(x, outputs))
    _, run = exported(model, tmp_path / f"m.{ending}")
    for steps in 1, 2, 41:
        assert_close(run(normal(2, steps, 3)), expected(model, normal(2, steps, 3)), name=f"{steps} steps")


def test_a_sequential_without_an_input_is_not_tied_to_its_first_batch(tmp_path):
    model = keras.Sequential([layers.SimpleRNN(4)])
    model(normal(2, 5, 3))
    _, run = exported(model, tmp_path / "m.onnx")
    assert_close(run(normal(7, 5, 3)), expected(model, normal(7, 5, 3)))


@both_formats
def test_odd_names_stay_text(ending, tmp_path):
    name, key = "the \"输入\" * 'x'", "*/ 输出"
    x = keras.Input((None, 3), name=name)
    hidden = kseq.GRU(2, return_sequences=True, name="层 一")(x)
    model = randomize(keras.Model(x, {key: layers.GRU(2, name="层 二")(hidden)}))
    report, run = exported(model, tmp_path / f"模型 'a'.{ending}", streaming=True)
    states = [port for port in report.signature.inputs if port != name]
    assert len(states) == 2 and all(state.isascii() and state.isidentifier() for state in states)
    feed = {name: normal(2, 5, 3)} | {state: np.zeros((2, 2), "float32") for state in states}
    want = expected(model, feed[name])[key]
    assert_close([raw(report.path)(feed)[key], run(feed[name])[key]], [want, want])
