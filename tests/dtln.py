"""DTLN, the published speech denoiser of examples/denoise.py, and its makers' own files as the oracle."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from denoise import FRAME, HOP, RATE, load_weights, network

FILES = "model.h5", "model_1.onnx", "model_2.onnx"
FOLDER = Path(os.environ.get("KSEQ_DATA", ""), "dtln")
needs_dtln = pytest.mark.skipif(
    not all((FOLDER / name).is_file() for name in FILES),
    reason=f"The folder in KSEQ_DATA has no dtln/ with {', '.join(FILES)}.",
)


def trained(batch=None, length=None):
    return load_weights(network(batch, length), FOLDER / "model.h5")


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
