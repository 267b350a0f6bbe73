"""Framing, Fourier transforms and overlap-add in whole files, against NumPy and SciPy."""

import functools
import sys

import dtln
import keras
import numpy as np
import onnx
import pytest
from export_support import both_formats, expected, exported, raw
from keras import layers, ops
from old_runtime import needs_old, on_both_releases
from scipy import signal
from support import assert_close, normal, randomize

import kseq
from kseq.export import ExportError
from kseq.export.network import ir

MODES = [("tflite", "dynamic"), ("tflite", "float16"), ("onnx", "dynamic")]
every_mode = pytest.mark.parametrize(("ending", "quantize"), MODES)
# One product, two stages, and chirps; shorter and longer than the 300 values that they are given.
SIZES = 1, 7, 201, 514, 4096
TAPER = np.kaiser(150, 5).astype("float32")
# The window's length, the stride, the transform's size, the window, and whether frames are centred.
SHORT_TIME = [
    (400, 160, 512, "hann", True),
    (200, 67, 201, "hamming", False),
    (150, 50, 165, TAPER, True),
    (32, 32, 32, None, False),
]


def model_of(function, shape, batch=None):
    x = keras.Input(shape, batch, name="x")
    return keras.Model(x, function(x))


def parts(spectrum):
    return [spectrum.real, spectrum.imag]


def frames_of(x, length, stride):
    return np.lib.stride_tricks.sliding_window_view(x, length, -1)[..., ::stride, :]


def window_of(window, length, size):
    if window is None:
        return np.ones(size)
    values = signal.get_window(window, length) if isinstance(window, str) else window
    return np.pad(values, ((size - length) // 2, (size - length + 1) // 2))


def stft(x, length, stride, size, window, center):
    x = np.pad(x.astype(float), [(0, 0)] * (x.ndim - 1) + [(size // 2 * center,) * 2], "reflect")
    return np.fft.rfft(frames_of(x, size, stride) * window_of(window, length, size))


def istft(spectrum, length, stride, size, window, center):
    taper = window_of(window, length, size)
    if window is not None:
        taper = taper / [np.sum(taper[place % stride :: stride] ** 2) for place in range(size)]
    frames = np.fft.irfft(spectrum, size) * taper
    total = np.zeros((*frames.shape[:-2], (frames.shape[-2] - 1) * stride + size))
    for index in range(frames.shape[-2]):
        total[..., index * stride : index * stride + size] += frames[..., index, :]
    return total[..., size // 2 : -(size // 2)] if center else total


def transforms(x):
    pair = x, ops.sin(x)
    outputs = [[*ops.rfft(x, size), ops.irfft(pair, size)] for size in (*SIZES, None)]
    outputs += [ops.fft([part[..., :size] for part in pair]) for size in (12, 263)]
    return keras.tree.flatten(outputs)


def transforms_in_numpy(x):
    x = x.astype(float)
    z = x + 1j * np.sin(x)
    outputs = [[*parts(np.fft.rfft(x, size)), np.fft.irfft(z, size)] for size in (*SIZES, None)]
    return keras.tree.flatten([*outputs, [parts(np.fft.fft(z[..., :size])) for size in (12, 263)]])


def short_time(x):
    outputs = [ops.extract_sequences(x, *sizes) for sizes in ((5, 1), (7, 3), (3, 8))]
    for *sizes, window, center in SHORT_TIME:
        real, imag = ops.stft(x, *sizes, window=window, center=center)
        outputs += [real, imag, ops.istft((real, imag / 2), *sizes, window=window, center=center)]
    return [*outputs, ops.istft(ops.stft(x, 64, 16, 64), 64, 16, 64, length=500)]


def short_time_in_numpy(x):
    outputs = [frames_of(x, *sizes) for sizes in ((5, 1), (7, 3), (3, 8))]
    for settings in SHORT_TIME:
        spectrum = stft(x, *settings)
        outputs += [*parts(spectrum), istft(spectrum.real + 0.5j * spectrum.imag, *settings)]
    return [*outputs, istft(stft(x, *(settings := (64, 16, 64, "hann", True))), *settings)[..., :500]]


def assert_relatively_close(actual, wanted):
    for index, (got, want) in enumerate(zip(actual, wanted, strict=True)):
        scale = np.abs(want).max() or 1
        assert_close(got / scale, want / scale, name=f"output {index}")


def pure_tone(samples):
    """Its quiet bins are 60 dB down, so a basis of 8 or 16 bits would change their logarithms."""
    return (np.sin(0.3 * np.arange(samples)) + 0.01 * normal(1, samples)).astype("float32")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Float files of free sizes: for each, its path without the ending, an input, and NumPy's outputs."""
    folder, found = tmp_path_factory.mktemp("spectra"), {}
    for function, oracle, shape, x in (
        (transforms, transforms_in_numpy, (None, 300), normal(2, 3, 300)),
        (short_time, short_time_in_numpy, (None,), normal(3, 777)),
    ):
        model, path = model_of(function, shape), folder / function.__name__
        for ending in ".tflite", ".onnx":
            exported(model, path.with_suffix(ending))
        found[function.__name__] = path, x, oracle(x)
    return found


@both_formats
@pytest.mark.parametrize("name", ["transforms", "short_time"])
def test_free_batch_and_length(files, name, ending):
    path, x, wanted = files[name]
    outputs = raw(path.with_suffix(f".{ending}"))({"x": x})
    assert_relatively_close([outputs[f"output_{index}"] for index in range(len(outputs))], wanted)


def test_on_openvino(files):
    sys.modules["openvino_telemetry"] = None  # Or it reports its import to its makers.
    import openvino

    for path, x, wanted in files.values():
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(path.with_suffix(".onnx"), "CPU", settings)
        assert_relatively_close(compiled(x).to_tuple(), wanted)


@needs_old
def test_on_the_old_litert(files, tmp_path):
    jobs = {name: (path.with_suffix(".tflite").read_bytes(), [x]) for name, (path, x, _) in files.items()}
    old, _ = on_both_releases(jobs, tmp_path)
    for name, (*_, wanted) in files.items():
        assert_relatively_close(old[name], wanted)


@every_mode
def test_fixed_sizes_and_no_rounding_of_bases_or_windows(tmp_path, ending, quantize):
    model, x = model_of(short_time, (2, 640), batch=1), normal(1, 2, 640)
    _, run = exported(model, tmp_path / f"m.{ending}", quantize=quantize)
    assert_relatively_close(run(x), short_time_in_numpy(x))


@both_formats
def test_two_axes_and_a_signal_of_free_length(tmp_path, ending):
    class Transforms(layers.Layer):
        def call(self, x):
            return [*ops.fft2((x, x * x)), *ops.ifft2((x, x * x)), *ops.rfft(ops.reshape(x, (-1,)), 100)]

    _, run = exported(model_of(Transforms(), (6, 10)), tmp_path / f"m.{ending}")
    for x in normal(1, 6, 10), normal(3, 6, 10):
        spectra = np.fft.fft2(x + 1j * x * x), np.fft.ifft2(x + 1j * x * x), np.fft.rfft(x.ravel(), 100)
        assert_relatively_close(run(x), [part for spectrum in spectra for part in parts(spectrum)])


@both_formats
def test_the_phase_at_both_ends_has_the_sign_that_numpy_gives(tmp_path, ending):
    model, x = model_of(lambda x: ops.arctan2(*ops.rfft(x)[::-1]), (150,)), normal(16, 150)
    _, run = exported(model, tmp_path / f"m.{ending}")
    assert_close(run(x)[:, [0, -1]], np.angle(np.fft.rfft(x.astype(float)))[:, [0, -1]])


@both_formats
def test_every_mode_of_the_stft_layer(tmp_path, ending):
    def function(x):
        modes = "real", "imag", "stft", "magnitude", "log", "psd", "angle"
        plain = [layers.STFTSpectrogram(mode, 48, 20, 64, scaling=None)(x) for mode in modes]
        both = ops.concatenate([x, x * x], -1)
        same = functools.partial(layers.STFTSpectrogram, "psd", 32, padding="same")
        return [*plain, same(expand_dims=True)(x), same(expand_dims=True)(both), same()(both)]

    model, x = model_of(function, (None, 1)), normal(2, 333, 1)
    _, run = exported(model, tmp_path / f"m.{ending}")
    results = run(x)
    (*outputs, angle), layouts = results[:7], results[7:]
    z = np.fft.rfft(frames_of(x[..., 0].astype(float), 48, 20) * signal.get_window("hann", 48, False), 64)
    power = abs(z) ** 2 * [1, *[2] * 31, 1]
    outputs[4] = np.exp(outputs[4])
    assert_relatively_close(outputs, [*parts(z), np.concatenate(parts(z), -1), abs(z), abs(z), power])
    assert_relatively_close(parts(abs(z) * np.exp(1j * angle)), parts(z))
    assert_close(layouts, expected(model, x)[7:])


def test_the_stft_layer_with_channels_first(tmp_path):
    layer = functools.partial(layers.STFTSpectrogram, "real", 16, data_format="channels_first")
    model = model_of(lambda x: [layer()(x), layer(expand_dims=True)(x), layer()(x[:, :1])], (2, 50), batch=2)
    _, run = exported(model, tmp_path / "m.tflite")
    assert_close(run(normal(2, 2, 50)), expected(model, normal(2, 2, 50)))


def front_ends(x):
    """Two spectrograms in decibels, and weights that follow them at once."""
    mel = layers.MelSpectrogram(256, 80, 200, num_mel_bins=32)(x)
    log = layers.STFTSpectrogram("log", 64, 32)(ops.expand_dims(x, -1))
    dense = [layers.Dense(48) for _ in range(2)]
    outputs = [mel, log, dense[0](ops.swapaxes(mel, 1, 2)), dense[1](log)]
    for layer in dense:
        randomize(layer)
    return outputs


@every_mode
@pytest.mark.parametrize(("batch", "length"), [(None, None), (1, 800)])
def test_quiet_bins_outlive_quantization_and_weights_still_shrink(tmp_path, batch, length, ending, quantize):
    model, x = model_of(front_ends, (length,), batch), pure_tone(800)
    report, run = exported(model, tmp_path / f"m.{ending}", quantize=quantize)
    filters = np.asarray(layers.MelSpectrogram().linear_to_mel_weight_matrix(32, 129, 16_000, 20, 8000))
    decibels = 10 * np.log10(abs(stft(x, 200, 80, 256, "hann", True)) ** 2 @ filters).swapaxes(1, 2)
    mel, log, *_ = run(x)
    assert_close(mel, np.maximum(decibels, decibels.max() - 80), 1e-4)
    assert_close(log, expected(model, x)[1], 1e-4)
    if ending == "tflite":
        constants = {x for op in ir.read(report.path.read_bytes()).operators for x in op.inputs if x}
        narrow = [x for x in constants if x.data is not None and x.dtype.itemsize < 4 and 48 in x.shape]
    else:
        stored = onnx.load(report.path).graph.initializer
        narrow = [x for x in stored if x.data_type == onnx.TensorProto.INT8 and len(x.dims) == 2]
    assert len(narrow) == 2


@pytest.mark.parametrize(("quantize", "target"), [("int8", None), (None, "micro"), ("int8", "micro")])
def test_integer_files_and_micro_keep_the_transform_in_float(tmp_path, quantize, target):
    if target:
        pytest.importorskip("tflite_micro")
    model = model_of(lambda x: front_ends(x)[2:], (480,))
    options = {"quantize": quantize, "calibration": normal(32, 480)} if quantize else {}
    report = kseq.export.to_tflite(model, tmp_path / "m.tflite", target=target, **options)
    operators = ir.read(report.path.read_bytes()).operators
    weights = [op.inputs[1] for op in operators if op.name in ("FULLY_CONNECTED", "CONV_2D")]
    assert {x.dtype.name for x in weights if x.shape[0] != 48} == {"float32"}
    assert [x.dtype.name for x in weights if x.shape[0] == 48] == [quantize or "float32"] * 2
    assert not quantize or "Fourier transforms in float" in report.repairs


def test_a_long_transform_makes_a_small_file(tmp_path):
    model = model_of(lambda x: ops.istft(ops.stft(x, 4096, 1024, 4096), 4096, 1024, 4096), (None,))
    report, run = exported(model, tmp_path / "m.tflite")
    assert_close(run(normal(1, 16_384))[:, 2048:-2048], normal(1, 16_384)[:, 2048:-2048])
    assert report.path.stat().st_size < 400_000


def test_a_transform_of_no_fixed_size_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"`rfft` runs over an axis whose size is free.*`fft_length`"):
        kseq.export.to_onnx(model_of(lambda x: ops.rfft(x)[0], (None,)), tmp_path / "m.onnx")


@dtln.needs_dtln
@both_formats
def test_dtln_gives_what_its_makers_files_do(tmp_path, ending):
    _, run = exported(dtln.trained(), tmp_path / f"dtln.{ending}")
    sounds = np.stack([dtln.noisy_voice(dtln.RATE + 77, seed) for seed in range(2)])
    wanted = np.stack([dtln.by_its_makers(sound) for sound in sounds])
    assert np.abs(wanted).max() > 0.1
    assert_close(run(sounds), wanted, 1e-4)
