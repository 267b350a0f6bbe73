"""DTLN, a published speech denoiser, in plain Keras, and its makers' own files as the oracle.

Nils L. Westhausen and Bernd T. Meyer, "Dual-Signal Transformation LSTM Network for Real-Time Noise
Suppression", Interspeech 2020. The files are `pretrained_model` of https://github.com/breizhn/DTLN (MIT).
"""

import os
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops

FRAME, HOP, RATE = 512, 128, 16_000
FILES = "model.h5", "model_1.onnx", "model_2.onnx"
FOLDER = Path(os.environ.get("KSEQ_DATA", ""), "dtln")
needs_dtln = pytest.mark.skipif(
    not all((FOLDER / name).is_file() for name in FILES),
    reason=f"The folder in KSEQ_DATA has no dtln/ with {', '.join(FILES)}.",
)


def network(batch=None, length=None):
    """From [batch, samples] to [batch, samples], untrained. Layers have their makers' names."""

    def mask(x, first, second, dense, width):
        for name in first, second:
            x = layers.LSTM(128, return_sequences=True, name=name)(x)
        return layers.Dense(width, activation="sigmoid", name=dense)(x)

    sound = keras.Input((length,), batch, name="sound")
    real, imag = ops.stft(sound, FRAME, HOP, FRAME, window=None, center=False)
    kept = mask(ops.sqrt(real * real + imag * imag), "lstm", "lstm_1", "dense", FRAME // 2 + 1)
    frames = ops.irfft((real * kept, imag * kept), FRAME)
    codes = layers.Conv1D(256, 1, use_bias=False, name="conv1d")(frames)
    even = layers.LayerNormalization(epsilon=1e-7, name="layer_normalization")(codes)
    codes = codes * mask(even, "lstm_2", "lstm_3", "dense_1", 256)
    clean = layers.Conv1DTranspose(1, FRAME, HOP, use_bias=False, name="conv1d_1")(codes)
    return keras.Model(sound, ops.squeeze(clean, -1), name="dtln")


def trained(batch=None, length=None):
    model = network(batch, length)
    with h5py.File(FOLDER / "model.h5") as file:
        for layer in model.layers:
            for weight in layer.weights:
                value = file[f"{layer.name}/{layer.name}/{weight.name}:0"][()]
                # Their last layer gives frames, which they then overlap and add.
                weight.assign(value.transpose(2, 0, 1) if layer.name == "conv1d_1" else value)
    return model


def by_its_makers(sound):
    """What their two files, and NumPy's FFT, make of one sound of shape [samples], frame by frame."""
    import onnxruntime

    def stage(name):
        session, state = onnxruntime.InferenceSession(FOLDER / name), np.zeros((1, 2, 128, 2), "float32")
        frame_name, state_name = (port.name for port in session.get_inputs())

        def step(frame):
            nonlocal state
            feed = {frame_name: frame[None, None].astype("float32"), state_name: state}
            result, state = session.run(None, feed)
            return result[0, 0]

        return step

    mask, refine = map(stage, FILES[1:])
    starts = range(0, len(sound) - FRAME + 1, HOP)
    clean = np.zeros(starts[-1] + FRAME)
    for start in starts:
        spectrum = np.fft.rfft(sound[start : start + FRAME])
        clean[start : start + FRAME] += refine(np.fft.irfft(spectrum * mask(np.abs(spectrum))))
    return clean


def noisy_voice(samples, seed=0):
    """Syllables of a buzz whose pitch glides, which DTLN keeps, in white noise."""
    time = np.arange(samples) / RATE
    phase = 2 * np.pi * np.cumsum(140 + 30 * np.sin(5 * time + seed)) / RATE
    voice = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(9 * time) ** 2
    return (0.2 * voice + 0.02 * np.random.default_rng(seed).normal(size=samples)).astype("float32")
