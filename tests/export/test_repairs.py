"""What 8 bits would spoil is repaired or refused, and calibration reads all that it is given."""

import itertools
import re
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from quantized import build
from support import normal, randomize

import kseq
from kseq import export
from kseq.export.quantize import calibration

SENSORS = normal(200, 12, 4) * np.float32([8, 0.02, 1, 300]) + np.float32([1013, 0.5, 0, 5000])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def in_integers(model, path, data, mode="int8", **options):
    return export.to_tflite(model, path, streaming=True, quantize=mode, calibration=data, **options)


def error_by_variation(path, model, x):
    """That of the worst channel."""
    wanted = np.asarray(model(x))
    errors = (export.load(path)(x) - wanted).reshape(-1, wanted.shape[-1])
    return (np.sqrt(np.mean(errors**2, 0)) / wanted.reshape(errors.shape).std(0)).max()


@pytest.mark.parametrize("target", [None, "micro"])
def test_sensors_of_unlike_scales_get_a_float_front_end(target, path):
    normalization = layers.Normalization(mean=SENSORS.mean((0, 1)), variance=SENSORS.var((0, 1)))
    model = build(normalization, kseq.GRU(8), layers.Dense(2))
    report = in_integers(model, path, SENSORS[:150], target=target)
    assert "float inputs, up to the first weights" in report.repairs
    assert [port.dtype for port in report.signature.inputs.values()] == ["float32", "int16"]
    assert error_by_variation(path, model, SENSORS[150:]) < 0.03


def test_the_log_of_a_spectrum(path):
    power = np.exp(4 * normal(60, 12, 4))
    model = build(layers.Lambda(lambda x: ops.log(x + 1e-9) / 4), kseq.GRU(8, return_sequences=True))
    in_integers(model, path, power[:40])
    assert error_by_variation(path, model, power[40:]) < 0.06


@pytest.mark.parametrize(
    ("scale", "offset"),
    [(1.0, 5000.0), ([1000.0, 0.001], 0.0), ([0.3, 1e-5], 0.0)],
    ids=["offset", "unlike", "within 1"],
)
def test_outputs_keep_their_variation(scale, offset, path):
    model = build(kseq.GRU(8), layers.Dense(2), layers.Lambda(lambda y: y * np.float32(scale) + offset))
    assert "float outputs" in str(in_integers(model, path, normal(100, 9, 4)))
    assert error_by_variation(path, model, normal(50, 9, 4)) < 0.03


@pytest.mark.parametrize("write", [export.to_tflite, export.to_onnx])
def test_raw_sensors_keep_their_narrow_weights_in_float(write, tmp_path):
    model = build(layers.Dense(32), kseq.LSTM(32), layers.Dense(2))
    kernel = model.layers[0].get_weights()[0] / SENSORS.std((0, 1))[:, None]
    model.layers[0].set_weights([kernel, -SENSORS.mean((0, 1)) @ kernel])
    report = write(model, tmp_path / "model", quantize="dynamic", calibration=SENSORS[:150])
    assert (
        "narrow and small weights" in str(report)
        and error_by_variation(report.path, model, SENSORS[150:]) < 0.05
    )


@pytest.mark.parametrize("write", [export.to_tflite, export.to_onnx])
def test_with_no_data_raw_inputs_are_not_rounded(write, tmp_path):
    model = build(kseq.LSTM(64), layers.Dense(2))
    weights = model.layers[0].cell.get_gate_weights()
    blind = np.arange(68) != 64  # To the first feature, which is a thousand times the others
    model.layers[0].cell.set_gate_weights({k: w * blind if w.ndim > 1 else w for k, w in weights.items()})
    report = write(model, tmp_path / "model", quantize="dynamic")
    assert report.size < 0.75 * 4 * model.count_params()
    assert error_by_variation(report.path, model, normal(50, 9, 4) + np.float32([1000, 0, 0, 0])) < 0.05


def test_quiet_clips_among_loud_ones_get_more_bits(path):
    clips = normal(60, 50, 4) * np.geomspace(0.003, 1, 60, dtype="float32")[:, None, None]
    model = build(kseq.GRU(8, use_bias=False, return_sequences=True))
    assert "16-bit inputs and outputs" in in_integers(model, path, clips).repairs
    assert error_by_variation(path, model, clips[:15]) < 0.1
    assert in_integers(model, path, clips, tolerance=np.inf).repairs == []


def test_small_values_of_a_heavy_tail_keep_their_digits(path):
    model, x = (
        build(kseq.GRU(8), layers.Dense(1), layers.Lambda(lambda z: ops.exp(8 * z + 3))),
        normal(400, 9, 4),
    )
    in_integers(model, path, x)
    assert np.mean(np.abs(export.load(path)(x) / model(x) - 1)) < 0.05


def test_unlikely_words_keep_some_probability(path):
    model, x = build(kseq.GRU(8, return_sequences=True), layers.Dense(300, "softmax")), normal(40, 9, 4)
    model.layers[1].set_weights([3 * normal(8, 300), np.zeros(300)])
    in_integers(model, path, x)
    assert np.mean(np.sum(model(x) * (export.load(path)(x) == 0), -1)) < 0.005


def test_a_score_can_pass_a_half_though_calibration_had_no_event(path):
    model = build(layers.Dense(1, "sigmoid"))
    model.layers[0].set_weights([np.ones((4, 1)), np.array([-3.0])])
    x = np.eye(4, dtype="float32")[np.arange(400) % 4].reshape(40, 10, 4) * 2.5
    in_integers(model, path, x)
    assert export.load(path)(np.full((1, 1, 4), 2.5)) > 0.95


@pytest.mark.parametrize("target", [None, "micro"])
@pytest.mark.parametrize("bias", [-3.5, -6])
def test_a_score_that_was_always_low_is_not_cut_off_at_the_output(bias, target, path):
    model = build(layers.Dense(1, "sigmoid"))
    model.layers[0].set_weights([np.ones((4, 1)), np.array([bias])])
    levels = np.random.default_rng(0).uniform(0, 3, (40, 10, 1))
    in_integers(model, path, np.eye(4)[np.arange(400) % 4].reshape(40, 10, 4) * levels, target=target)
    assert export.load(path)(np.full((1, 1, 4), 3.0)) > 0.95


def test_a_slow_state_has_the_range_of_a_long_stream(path):
    model = build(kseq.SimpleRNN(4, "linear", return_sequences=True))
    model.layers[0].cell.set_gate_weights(
        {"W_a": np.hstack([0.996 * np.eye(4), 0.004 * np.eye(4)]), "b_a": np.zeros(4)}
    )
    levels = np.linspace(-2, 2, 50, dtype="float32")[:, None, None]
    in_integers(model, path, levels + 0.1 * normal(50, 20, 4))
    assert error_by_variation(path, model, levels[::7] + 0.1 * normal(8, 1500, 4)) < 0.1


def test_a_few_windows_cover_what_others_reach(path):
    model = build(kseq.LSTM(8), layers.Dense(1), length=16)
    export.to_tflite(model, path, quantize="int8", calibration=normal(4, 16, 4))
    assert error_by_variation(path, model, normal(300, 16, 4)) < 0.15


def test_a_wide_front_end_takes_calibration_in_silence(path, capfd):
    model, x = build(layers.Conv1D(8, 64, 16), layers.MaxPooling1D(), kseq.GRU(8)), normal(30, 400, 4)
    capfd.readouterr()
    export.to_tflite(model, path, quantize="dynamic", calibration=tf.RaggedTensor.from_tensor(x))
    export.to_tflite(model, path, quantize="dynamic")
    assert capfd.readouterr() == ("", "") and error_by_variation(path, model, x) < 0.05


def test_quiet_frames_are_not_taken_for_padding(path):
    model, x = build(layers.Masking(), kseq.GRU(8), layers.Dense(2)), normal(60, 12, 4)
    assert "padding" in str(in_integers(model, path, x))
    size = np.abs(model(x)).max()
    x[:, 6:] *= 1e-6
    x[::2, 9:] = 0
    assert np.abs(export.load(path)(x) - model(x)).max() < 0.05 * size


def test_a_state_that_would_saturate_is_refused_with_a_remedy_that_works(path):
    summing = kseq.SimpleRNN(40, "linear", recurrent_initializer="identity", name="total")
    model, x = keras.Sequential([keras.Input((None, 4)), summing]), normal(200, 10, 4)
    with pytest.raises(export.ExportError, match=r"'total_hidden' grows without end.*streaming=False"):
        in_integers(model, path, x[:150])
    export.to_tflite(model, path, False, "int8", x[:150], length=10)
    assert error_by_variation(path, model, x[150:]) < 0.1


class Total(kseq.Cell):
    gates = ("a",)

    def step(self, gate, state):
        return (state[0] + ops.sigmoid(gate.input("a")),)


def test_a_growing_state_that_meets_no_weights_stays_in_float(path):
    model, x = build(kseq.RNN(Total(3), return_sequences=True)), normal(1, 5000, 4)
    *_, state = in_integers(model, path, normal(20, 20, 4)).signature.inputs.values()
    assert state.dtype == "float32"
    assert error_by_variation(path, model, x) < 0.02


def test_a_refusal_names_the_layer_and_a_tolerance_that_passes(path):
    model = build(kseq.GRU(4), layers.Dense(40), layers.Dense(40, name="cancelling"), layers.Dense(40))
    model.layers[1].set_weights([np.ones((4, 40)) + 0.01 * normal(4, 40), np.zeros(40)])
    model.layers[2].set_weights([normal(40, 40) - normal(40, 40).mean(0), np.zeros(40)])
    with pytest.raises(export.ExportError, match="layer 'cancelling'") as refusal:
        export.to_tflite(model, path, quantize="dynamic")
    tolerance = float(re.findall(r"tolerance=([\d.]+)", str(refusal.value))[0])
    assert export.to_tflite(model, path, quantize="dynamic", tolerance=tolerance).max_error > 0.1


@pytest.mark.parametrize("form", [np.asarray, list], ids=["array", "list"])
def test_the_one_loud_clip_among_thousands_sets_the_range(form, path):
    model, clips = build(kseq.LSTM(4, return_sequences=True)), 0.02 * normal(3000, 20, 4)
    clips[2777] *= 50
    report = in_integers(model, path, form(clips), "int16x8")
    assert report.calibrated_on == "3,000 sequences, 60,000 frames"
    assert error_by_variation(path, model, clips[2777:2778]) < 0.03


def test_an_array_on_disk_is_read_in_pieces(path):
    clips = np.lib.format.open_memmap(path.with_suffix(".npy"), "w+", "float64", (1500, 40, 1000))  # 480 MB
    clips[::10] = normal(150, 40, 1000)
    model = randomize(keras.Sequential([keras.Input((None, 1000)), kseq.GRU(2)]))
    tracemalloc.start()
    try:
        in_integers(model, path, clips, "int16x8")
        assert tracemalloc.get_traced_memory()[1] < 4 * clips.size  # Less than one copy in float32
    finally:
        tracemalloc.stop()


def test_an_endless_iterable_is_read_in_part_even_if_it_refills_one_buffer(path, monkeypatch):
    def endless():
        buffer = np.empty((5, 4), "float32")
        for index in itertools.count():
            buffer[:] = normal(5, 4, seed=index) * (1 if index < 250 else 0.01)
            yield buffer

    monkeypatch.setattr(calibration, "MOST_SEQUENCES", 300)
    model = build(kseq.GRU(4))
    assert in_integers(model, path, endless()).calibrated_on.startswith("300 sequences")
    assert error_by_variation(path, model, normal(40, 5, 4)) < 0.06
