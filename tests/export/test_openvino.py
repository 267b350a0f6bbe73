"""OpenVINO, as a second reader of ONNX files, gives the model's answer or refuses the file."""

import sys

import keras
import numpy as np
import onnx
import pytest
from export_support import expected, sequential, tokens
from keras import layers, ops
from support import CELLS, AttendingCell, assert_close, normal, randomize
from tiny_models import CONDITION, SOURCE, TARGET, language_model, translator

import kseq

# OpenVINO reports each import of itself to its makers, unless this package is missing.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

LOADABLE = {name: make for name, make in CELLS.items() if name != "peephole"}


def on_openvino(model, folder, **options):
    """A function from the file's inputs, in order or by name, to the list of its outputs."""
    path = kseq.export.to_onnx(model, folder / "m.onnx", **options).path
    onnx.checker.check_model(str(path), full_check=True)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feed: list(compiled(feed).to_tuple())


def every_cell(x, **options):
    stock = [kind(4, **options) for kind in (layers.SimpleRNN, layers.GRU, layers.LSTM)]
    own = [kseq.RNN(make(4), **options) for make in LOADABLE.values()]
    return keras.tree.flatten([layer(x) for layer in (*own, *stock)])


def test_its_telemetry_is_off():
    from openvino.tools.ovc import telemetry_stub, telemetry_utils

    assert telemetry_utils.tm is telemetry_stub


def test_every_cell_with_masks_at_any_batch_and_length(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    embedded = layers.Embedding(9, 3, mask_zero=True)(ids)
    outputs = every_cell(embedded, return_sequences=True, return_state=True)
    outputs += [kseq.Bidirectional(kind(4))(embedded) for kind in (kseq.GRU, kseq.LSTM)]
    model = randomize(keras.Model(ids, outputs))
    run = on_openvino(model, tmp_path)
    for given in tokens(6, 7), tokens(1, 1), np.zeros((2, 3), "int32"):
        assert_close(run(given), expected(model, given))


def test_every_cell_backwards_on_a_shared_sequence_of_fixed_length(tmp_path):
    x = keras.Input((6, 3))
    hidden = kseq.LSTM(4, return_sequences=True)(x)
    model = randomize(keras.Model(x, [hidden, *every_cell(hidden, return_sequences=True, go_backwards=True)]))
    assert_close(on_openvino(model, tmp_path)(normal(3, 6, 3)), expected(model, normal(3, 6, 3)))


def test_a_masked_stream(tmp_path):
    model = sequential(
        (None,),
        layers.Embedding(9, 3, mask_zero=True),
        *(kseq.RNN(CELLS[name](4), return_sequences=True) for name in ("lstm", "gru", "min_gru")),
        dtype="int32",
    )
    run, ids = on_openvino(model, tmp_path, streaming=True), tokens(6, 12)
    state, pieces = [np.zeros((6, 4), "float32")] * 4, []
    for chunk in np.split(ids, [1, 5], axis=1):
        output, *state = run([chunk, *state])
        pieces.append(output)
    assert_close(np.concatenate(pieces, 1), expected(model, ids))


class Tied(kseq.Cell):
    gates = ("a",)

    def build(self, input_shape):
        self.matrix = self.add_weight((self.units, self.units))

    def step(self, gate, state):
        code = ops.matmul(gate("a", state[0], ops.tanh), ops.transpose(self.matrix)) - self.matrix[0]
        back = ops.matmul(code, self.matrix)
        return (ops.tanh(back + ops.softplus(back) + code),)


def test_a_square_matrix_and_its_transpose_in_one_cell(tmp_path):
    model = sequential((None, 3), kseq.RNN(Tied(5)))
    assert_close(on_openvino(model, tmp_path)(normal(2, 4, 3)), expected(model, normal(2, 4, 3)))


def test_softplus_keeps_its_digits(tmp_path):
    x = np.linspace(-60, 200, 999, dtype="float32")[None]
    (found,) = on_openvino(sequential((None,), layers.Activation("softplus")), tmp_path)(x)
    np.testing.assert_allclose(found, np.logaddexp(0, x.astype("float64")), 2e-5)


def test_a_quantized_file_is_as_near_the_model_as_in_onnx_runtime(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    encoded = kseq.LSTM(16, return_sequences=True)(layers.Embedding(9, 16, mask_zero=True)(ids))
    outputs = [*kseq.LSTM(16, return_state=True)(encoded), kseq.GRU(16)(encoded)]
    outputs.append(kseq.RNN(AttendingCell(16))(encoded, constants=[encoded]))
    model, given = randomize(keras.Model(ids, outputs)), tokens(10, 9)
    second = on_openvino(model, tmp_path, quantize="dynamic", tolerance=1.0)(given)
    first, want = kseq.export.load(tmp_path / "m.onnx")(given), np.array(expected(model, given))
    assert np.abs(second - want).max() <= 2 * np.abs(first - want).max() < 0.05


def test_beam_search_with_attention(tmp_path):
    model, beam = translator(cell="lstm", tie_embeddings=True), kseq.Beam(3, n_best=2)
    run = on_openvino(model.generator(9, beam, return_scores=True), tmp_path)
    for source in SOURCE, SOURCE[1:2, :2]:
        assert_close(run(source), model.generate(source, 9, beam, return_scores=True))


def test_sampling_from_any_prompt(tmp_path):
    model, sample = language_model(condition_dim=2), kseq.Sample(1.5, top_p=0.9, seed=4)
    run = on_openvino(model.generator(6, sample), tmp_path)
    for prompt in TARGET[:, :0], SOURCE[:, 2:3] % 5:
        (found,) = run(
            {"prompt": prompt, "condition": CONDITION, "noise": np.asarray(sample.draw_noise(3, 6))}
        )
        np.testing.assert_array_equal(found, model.generate(prompt, 6, sample, condition=CONDITION))


def test_a_quantized_generator(tmp_path):
    model = language_model()
    run = on_openvino(model.generator(5), tmp_path, quantize="dynamic", tolerance=1.0)
    np.testing.assert_array_equal(run(TARGET[:, :1])[0], model.generate(TARGET[:, :1], 5))


REFUSED = {
    "peepholes": lambda: kseq.RNN(kseq.PeepholeLSTMCell(4)),
    "hard_sigmoid": lambda: kseq.LSTM(4, recurrent_activation="hard_sigmoid"),
    "softsign": lambda: kseq.GRU(4, "softsign"),
    "linear": lambda: kseq.SimpleRNN(4, "linear"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_its_recurrent_operators_lack_is_refused(name, tmp_path):
    with pytest.raises(RuntimeError, match="activation"):
        on_openvino(sequential((None, 3), REFUSED[name]()), tmp_path)


def test_peepholes_with_another_activation_take_a_loop(tmp_path):
    model = sequential((None, 3), kseq.RNN(kseq.PeepholeLSTMCell(4, activation="sigmoid")))
    assert_close(on_openvino(model, tmp_path)(normal(2, 9, 3)), expected(model, normal(2, 9, 3)))
