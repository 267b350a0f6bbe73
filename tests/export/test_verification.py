"""A file that does not match is never written, and a right one is not refused for its model's chaos."""

import keras
import numpy as np
import pytest
from export_support import both_formats, expected, exported, sequential
from keras import layers, ops
from support import assert_close, normal, randomize

import kseq
from kseq import export
from kseq.base.ports import relative_errors
from kseq.export import ExportError

tensorflow_only = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="traces on TensorFlow")


class OffWhenTraced(layers.Layer):
    def call(self, x):
        return x if hasattr(x, "numpy") else x * 1.001


class OffAfterTwentySteps(layers.Layer):
    def call(self, x):
        is_late = ops.cast(ops.cumsum(ops.ones_like(x), axis=1) > 20, x.dtype)
        return x if hasattr(x, "numpy") else x + 0.1 * is_late


class Logarithm(layers.Layer):
    def call(self, x):
        return ops.log(x - 100)


class Eigenvalues(layers.Layer):
    def call(self, x):
        return ops.eigh(x[:, :, None] * x[:, None])[0]


def chaotic(steps, **options):
    model = sequential((steps, 1), kseq.SimpleRNN(48, **options))
    model.layers[0].cell.set_gate_weights({"W_a": 0.5 * normal(48, 49), "b_a": 0.1 * normal(48)})
    return model


@tensorflow_only
@both_formats
def test_a_mismatch_leaves_the_destination_as_it_was(ending, tmp_path):
    model, path = sequential((None, 3), kseq.GRU(4), OffWhenTraced()), tmp_path / f"m.{ending}"
    path.write_bytes(b"the last good file")
    with pytest.raises(ExportError, match=r"does not match.*layer 'off_when_traced.*0\.000\d"):
        exported(model, path)
    assert path.read_bytes() == b"the last good file" and list(tmp_path.iterdir()) == [path]
    assert 1e-4 < exported(model, path, tolerance=0.01)[0].max_error < 0.01


@tensorflow_only
def test_a_late_mismatch_is_not_taken_for_chaos(tmp_path):
    model = sequential((None, 3), kseq.GRU(4, return_sequences=True), OffAfterTwentySteps())
    with pytest.raises(ExportError, match=r"does not match.*layer 'off_after_twenty"):
        exported(model, tmp_path / "m.onnx", streaming=True)


class OffWhereSizesAreFree(layers.Layer):
    """Right whenever it is told the batch size, as the model's own call tells it."""

    def __init__(self, wrong):
        super().__init__(name="culprit")
        self.wrong = wrong

    def call(self, x):
        return self.wrong(x) if x.shape[0] is None else x

    def compute_output_shape(self, shape):
        return shape


@tensorflow_only
def test_no_shorter_export_stands_in_for_a_chaotic_model(tmp_path):
    late = OffWhereSizesAreFree(lambda x: x * np.where(np.arange(300) < 20, 1, -1)[:, None].astype("float32"))
    model = keras.Sequential([keras.Input((300, 1)), late, chaotic(300).layers[0]])
    with pytest.raises(ExportError, match="does not match"):
        exported(model, tmp_path / "m.onnx")


@tensorflow_only
@pytest.mark.parametrize(
    ("wrong", "scale"),
    [(lambda x: ops.minimum(x, 60), "100"), (lambda x: x * ops.cast(ops.max(x) > 0.1, "float32"), "0.01")],
)
def test_large_and_small_inputs_are_tried(wrong, scale, tmp_path):
    model = sequential((None, 30), OffWhereSizesAreFree(wrong), kseq.SimpleRNN(3, "relu"))
    with pytest.raises(ExportError, match=f"'culprit'.* {scale} times their usual size.*example_inputs"):
        exported(model, tmp_path / "m.onnx")


@tensorflow_only
@pytest.mark.parametrize("library", [kseq, layers], ids=["kseq", "keras"])
def test_a_branch_on_the_length_is_seen_on_the_examples(library, tmp_path):
    class LastSteps(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn = library.GRU(4, return_sequences=True)

        def call(self, x):
            return ops.mean(self.rnn(x[:, -400:] if (x.shape[1] or 0) > 400 else x), 1)

    model, x = LastSteps(), normal(1, 600, 3) + np.linspace(0, 3, 600, dtype="float32")[:, None]
    model(x[:, :5])
    with pytest.raises(ExportError, match=r"does not match.*`example_inputs` \(a batch of 1, 600 steps"):
        exported(model, tmp_path / "m.onnx", example_inputs=x)


@pytest.mark.parametrize("options", [{}, {"quantize": "dynamic"}, {"quantize": "dynamic", "streaming": True}])
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dropout(0.01, name="noisy"),
        lambda: layers.GRU(4, dropout=0.01, name="noisy"),
        lambda: kseq.GRU(4, recurrent_dropout=0.01, name="noisy"),
    ],
    ids=["dropout", "keras", "kseq"],
)
def test_dropout_that_is_left_on_is_refused_however_little(make, options, tmp_path):
    x = keras.Input((None, 3))
    with pytest.raises(ExportError, match="'noisy"):
        exported(keras.Model(x, make()(x, training=True)), tmp_path / "m.tflite", **options)


def test_dropout_that_is_off_is_no_randomness(tmp_path):
    stack = [layers.GRU(4, dropout=0.5, return_sequences=True), layers.Dropout(0.5), kseq.GRU(4, dropout=0.5)]
    model = sequential((None, 3), *stack)
    assert_close(exported(model, tmp_path / "m.onnx")[1](normal(2, 5, 3)), expected(model, normal(2, 5, 3)))


class NegatedWhenTraced(layers.Layer):
    def call(self, x):
        return x if hasattr(x, "numpy") else -x


@tensorflow_only
def test_the_bits_are_not_blamed_for_a_wrong_trace(tmp_path):
    model = sequential((None, 3), kseq.GRU(4), NegatedWhenTraced(name="culprit"))
    with pytest.raises(ExportError, match=r"exported file does not match.*'culprit'") as refusal:
        exported(model, tmp_path / "m.tflite", streaming=True, quantize="int8", calibration=normal(9, 9, 3))
    assert "quantize" not in str(refusal.value)


@pytest.mark.parametrize(
    ("steps", "sequences", "streaming"),
    [(None, True, True), (None, True, False), (None, False, False), (300, True, False), (300, False, False)],
)
def test_a_chaotic_model_exports_and_its_drift_is_reported(steps, sequences, streaming, tmp_path):
    report, _ = exported(
        chaotic(steps, return_sequences=sequences), tmp_path / "m.tflite", streaming=streaming
    )
    assert report.max_error <= 1e-4 and report.drift > 0.01


def test_examples_serve_where_random_inputs_would_not(tmp_path):
    model, x = sequential((None, 3), Logarithm(), kseq.GRU(4)), 110 + normal(2, 5, 3)
    with pytest.raises(ExportError, match=r"NaN.*example_inputs"):
        exported(model, tmp_path / "m.onnx")
    with pytest.raises(ExportError, match=r"NaN.*example_inputs"):
        exported(model, tmp_path / "m.onnx", quantize="dynamic")
    report, run = exported(model, tmp_path / "m.onnx", example_inputs=x)
    assert len({batch for batch, _ in report.runs}) > 1 and len({steps for _, steps in report.runs}) > 1
    assert_close(run(x), expected(model, x))


@both_formats
def test_an_operation_that_the_format_lacks_is_named(ending, tmp_path):
    model = sequential((4, 3), kseq.SimpleRNN(3), Eigenvalues(name="spectrum"))
    with pytest.raises(ExportError, match=r"SelfAdjointEigV2.*spectrum"):
        exported(model, tmp_path / f"m.{ending}")


def test_huge_scores_hide_no_error_and_nan_is_an_error():
    scores = np.array([-1e9, -np.inf, 2.0, 1.0])
    assert relative_errors(scores, scores + np.array([64, 0, 0, 0.2])).max() == pytest.approx(0.1)
    assert relative_errors(scores, scores * [1, 1, np.nan, 1]).max() > 1


@pytest.mark.parametrize("streaming", [False, True])
def test_a_model_s_stand_in_is_exported_and_streamed_in_its_place(streaming, tmp_path):
    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            layers = [keras.Input((None, 3)), kseq.GRU(4, return_sequences=True), keras.layers.Dense(2)]
            self.served, self.asked = randomize(keras.Sequential(layers)), []

        def call(self, inputs):
            return keras.ops.sum(self.served(inputs))

        def export_model(self, streaming):
            self.asked.append(streaming)
            return self.served

        def export_metadata(self):
            return {"labels": ["yes", "no"]}

    model, x = Trainer(), normal(2, 6, 3)
    export.to_tflite(model, tmp_path / "model.tflite", streaming=streaming)
    run, stream = export.load(tmp_path / "model.tflite"), kseq.Stream(model)
    assert_close(run(x), model.served(x))
    assert_close(np.concatenate([stream(x[:, :2]), stream(x[:, 2:])], 1), model.served(x))
    assert (run.streaming, run.metadata) == (streaming, {"labels": ["yes", "no"]})
    assert list(model.asked) == [streaming, True]


def test_products_with_zero_at_a_free_size(tmp_path):
    scaled = layers.Lambda(lambda x: x + x * np.zeros(3, "float32") + 0 * ops.tanh(x))
    model = sequential((None, 3), scaled, kseq.RNN(kseq.Zoneout(kseq.GRUCell(3), 0.0)))
    assert_close(
        exported(model, tmp_path / "m.tflite")[1](normal(2, 20, 3)), expected(model, normal(2, 20, 3))
    )


@both_formats
@pytest.mark.parametrize(
    "make",
    [lambda: layers.AveragePooling1D(4), lambda: layers.Conv1D(3, 400, 160), lambda: layers.Cropping1D(3)],
    ids=["pooling", "framing", "cropping"],
)
def test_a_front_end_that_shortens_the_sequence(make, ending, tmp_path):
    model, x = sequential((None, 1), make(), kseq.Bidirectional(kseq.GRU(3))), normal(2, 999, 1)
    assert_close(exported(model, tmp_path / f"m.{ending}")[1](x), expected(model, x))


@tensorflow_only
@pytest.mark.parametrize("fill", [np.zeros, np.ones])
def test_an_example_that_only_shows_a_shape_is_not_all_that_is_tried(fill, tmp_path):
    model = sequential((None, 3), OffWhereSizesAreFree(lambda x: ops.flip(x, 1)), kseq.GRU(4))
    with pytest.raises(ExportError, match="'culprit'"):
        exported(model, tmp_path / "m.onnx", example_inputs=fill((1, 5, 3)))


@tensorflow_only
@pytest.mark.parametrize(
    "make", [lambda: layers.Rescaling(1.0, -1e4), lambda: layers.Activation(ops.log)], ids=["offset", "log"]
)
def test_inputs_are_drawn_where_the_model_works(make, tmp_path):
    exported(sequential((None, 3), make(), kseq.GRU(4)), tmp_path / "m.onnx")
    model = sequential((None, 3), make(), OffWhereSizesAreFree(lambda x: 1.1 * x), kseq.GRU(4))
    with pytest.raises(ExportError, match="'culprit'"):
        exported(model, tmp_path / "m.onnx")


@pytest.mark.parametrize("quantize", [None, "dynamic"])
def test_a_channel_that_is_only_rounding_noise_is_no_mismatch(quantize, tmp_path):
    model = sequential((None, 300), layers.Lambda(lambda x: ops.fft((x, ops.zeros_like(x)))[1]))
    x = normal(2, 3, 300)
    assert_close(exported(model, tmp_path / "m.onnx", quantize=quantize)[1](x), np.fft.fft(x).imag, 1e-4)
