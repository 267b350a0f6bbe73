"""Takes the noise out of speech as it streams in, with DTLN, a published network, and its makers' weights.

The network is plain Keras, written for whole recordings. kseq exports it unchanged as one streaming file from
waveform to waveform, which is then fed 128 samples (8 ms) a call. Without --data, it cleans digits in noise.

    python examples/denoise.py --out out/denoise
    python examples/denoise.py --out out/denoise --data meeting.wav
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import audio
import common
import h5py
import keras
import numpy as np
from keras import layers, ops
from matplotlib.figure import Figure
from scipy import signal
from scipy.io import wavfile
from tqdm import trange

from kseq import export

FRAME, HOP, RATE = 512, 128, 16_000
DIGITS_SECONDS, QUICK_SECONDS, PICTURE_SECONDS = 10, 2, 20

# Nils L. Westhausen and Bernd T. Meyer, "Dual-Signal Transformation LSTM Network for Real-Time Noise
# Suppression", Interspeech 2020 (MIT).
DTLN_URL = (
    "https://raw.githubusercontent.com/breizhn/DTLN/"
    "1de1f15a8b5b7e1c44905618ff2ef70ca8277fbc/pretrained_model/"
)
WEIGHTS_SHA256 = "b6e9ecb8140f51e8ffb373884b62e186dc166e97995fa7eea3fffcc6ef30d55d"


def network(batch: int | None = None, length: int | None = None) -> keras.Model:
    """From [batch, samples] to [batch, samples], untrained. Layers have their makers' names."""

    def mask(x: keras.KerasTensor, first: str, second: str, dense: str, width: int) -> keras.KerasTensor:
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


def load_weights(model: keras.Model, path: Path) -> keras.Model:
    with h5py.File(path) as file:
        for layer in model.layers:
            for weight in layer.weights:
                value = file[f"{layer.name}/{layer.name}/{weight.name}:0"][()]
                # Their last layer gives frames, which they then overlap and add.
                weight.assign(value.transpose(2, 0, 1) if layer.name == "conv1d_1" else value)
    return model


def pretrained() -> keras.Model:
    return load_weights(network(), common.fetch("dtln/model.h5", DTLN_URL + "model.h5", WEIGHTS_SHA256))


def denoise(run: export.Runner, channels: np.ndarray, rate: int) -> np.ndarray:
    """Each of (channels, length) as a stream of its own. The result lines up with it, sample for sample."""
    # Some programs write floats at the scale of integers, far louder than the network has ever heard.
    peak = np.abs(channels).max(initial=1)
    sound = signal.resample_poly(channels / peak, RATE, rate, axis=1).astype("float32")
    length = sound.shape[1]
    # Silence in front puts the first samples in as many frames as the rest. Silence behind lets the last out.
    lead = FRAME - HOP
    sound = np.pad(sound, [(0, 0), (lead, run.delay + -length % HOP)])
    run.reset()
    pieces = [run(sound[:, at : at + HOP]) for at in trange(0, sound.shape[1], HOP, desc="Denoising")]
    clean = np.concatenate(pieces, axis=1)[:, lead : lead + length]
    return peak * signal.resample_poly(clean, rate, RATE, axis=1)[:, : channels.shape[1]]


def in_noise(speech: np.ndarray, decibels: float = 5, seed: int = 0) -> np.ndarray:
    """With white noise that many `decibels` below it."""
    noise = np.random.default_rng(seed).normal(0, speech.std() * 10 ** (-decibels / 20), speech.shape)
    return (speech + noise).astype("float32")


def snr(wanted: np.ndarray, got: np.ndarray) -> float:
    """In decibels. Every difference counts as noise, one of loudness too."""
    return float(10 * np.log10(np.sum(wanted**2) / np.sum((got - wanted) ** 2)))


def write_wav(path: Path, channels: np.ndarray, rate: int) -> None:
    """In 16 bits, turned down if it would clip. The file appears whole or not at all."""
    samples = np.round(channels.T / np.abs(channels).max(initial=1) * 32767).astype("int16")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        wavfile.write(draft, rate, samples)
        draft.replace(path)


def draw(path: Path, before: np.ndarray, after: np.ndarray, rate: int) -> None:
    """Waveforms above spectrograms, with the same scales on both sides."""
    transform = signal.ShortTimeFFT.from_window("hann", RATE, FRAME, FRAME - HOP, scale_to="magnitude")
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=(1, 2))
    for (above, below), title, sound in zip(axes.T, ("Before", "After"), (before, after), strict=True):
        sound = signal.resample_poly(sound[: PICTURE_SECONDS * rate], RATE, rate)
        sound = np.pad(sound, (0, max(0, FRAME - len(sound))))
        above.plot(np.arange(len(sound)) / RATE, sound, linewidth=0.4)
        above.set(title=title)
        level = 10 * np.log10(transform.spectrogram(sound) + 1e-12)
        extent = transform.extent(len(sound))
        image = below.imshow(level, "magma", aspect="auto", vmin=-90, vmax=-20, origin="lower", extent=extent)
        below.set(xlabel="seconds", xlim=(0, len(sound) / RATE))
    axes[0, 0].set(ylabel="amplitude")
    axes[1, 0].set(ylabel="Hz")
    figure.colorbar(image, ax=axes[1], label="dB")
    figure.savefig(path, dpi=100)


def export_stream(path: Path) -> tuple[export.Runner, float]:
    """The file, opened, and its verified error."""
    report = export.to_tflite(pretrained(), path, streaming=True, length=HOP)
    print(f"Exported {path} ({report.size / 1000:,.0f} kB), verified to an error of {report.max_error:.1e}")
    return export.load(path), report.max_error


def main(argv: Sequence[str] | None = None) -> None:
    options = common.start(common.make_parser(__doc__, data="a WAV file of your own noisy speech"), argv)
    out, source, speech = options.out, options.data, None
    if not source:
        source = out / "digits.wav"
        speech = audio.with_pauses(audio.spoken_digits().test, DIGITS_SECONDS, RATE, options.seed)[None]
        write_wav(source, in_noise(speech, seed=options.seed), RATE)
    noisy, rate = audio.read_channels(source)
    noisy = noisy[:, : QUICK_SECONDS * rate if options.quick else None]
    result, picture = (out / f"{source.stem}_denoised.{ending}" for ending in ("wav", "png"))
    for path in result, picture, out / "dtln.tflite", out / "metrics.json":
        if path.exists() and path.samefile(source):
            raise common.InputError(f"Writing {path} would overwrite the input. Choose another --out.")

    run, error = export_stream(out / "dtln.tflite")
    clean = denoise(run, noisy, rate)
    write_wav(result, clean, rate)
    draw(picture, noisy[0], clean[0], rate)
    metrics = {"seconds": noisy.shape[1] / rate, "dtln_tflite_error": error}
    if speech is not None:
        speech = speech[:, : noisy.shape[1]]
        metrics |= {"snr_before": snr(speech, noisy), "snr_after": snr(speech, clean)}
    common.save_metrics(out, metrics)


if __name__ == "__main__":
    common.run(main)
