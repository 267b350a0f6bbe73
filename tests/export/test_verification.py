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
        return x + 0.1 * ops.cast(ops.cumsum(ops.ones_like(x), axis=1) > 20, x.dtype)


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
    with pytest.raises(ExportError, match=r"does not match.*0\.000\d"):
        exported(model, path)
    assert path.read_bytes() == b"the last good file" and list(tmp_path.iterdir()) == [path]
    assert 1e-4 < exported(model, path, tolerance=0.01)[0].max_error < 0.01


def test_a_late_mismatch_is_not_taken_for_chaos(tmp_path):
    model = sequential((None, 3), kseq.GRU(4, return_sequences=True), OffAfterTwentySteps())
    with pytest.raises(ExportError, match="does not match"):
        exported(model, tmp_path / "m.onnx", streaming=True)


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
