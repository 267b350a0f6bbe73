"""Small trained models of unlike kinds, each with the metric by which its user would judge it."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

import kseq

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import audio
import common

Run = Callable[[np.ndarray], np.ndarray]  # A batch of whole sequences, from the initial state


class Task(NamedTuple):
    model: keras.Model
    calibration: Any  # The training inputs
    metric: str
    score: Callable[[Run], float]  # On data that neither training nor calibration saw


def data(path: str) -> Path:
    return Path(os.environ["KSEQ_DATA"]) / path


def trained(
    stack: Any, loss: Any, x: Any, y: Any, epochs: int, batch: int = 32, **options: Any
) -> keras.Model:
    model = stack if isinstance(stack, keras.Model) else keras.Sequential(stack)
    rate = common.cosine_rate(options.pop("rate", 1e-2), epochs * -(-len(x) // batch))
    model.compile(keras.optimizers.Adam(rate, global_clipnorm=1.0), loss)
    model.fit(x, y, epochs=epochs, batch_size=batch, verbose=0, **options)
    return model


def normalization(x: np.ndarray) -> layers.Layer:
    layer = layers.Normalization()
    layer.adapt(x)
    return layer


def r_squared(y: np.ndarray, predicted: np.ndarray) -> float:
    return 1 - np.mean((y - predicted) ** 2) / np.var(y)


def decibels(signal: np.ndarray, estimate: np.ndarray) -> float:
    return 10 * np.log10(np.sum(signal**2) / np.sum((signal - estimate) ** 2))


def rare_event() -> Task:
    """Synthetic: in 2% of the windows of four sensors, humidity rises a little."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(12_000, 20, 4)), random.random(12_000) < 0.02
    x[y, -5:, 1] += 2.5
    x = (x * [8, 0.02, 1, 300] + [1013, 0.5, 0, 5000]).astype("float32")
    stack = [keras.Input((None, 4)), normalization(x[:6000]), kseq.GRU(16), layers.Dense(1, "sigmoid")]
    model = trained(stack, "binary_crossentropy", x[:6000], y[:6000], 8)

    def f1(run: Run) -> float:
        found = run(x[6000:])[:, 0] > 0.5
        return 2 * np.sum(found & y[6000:]) / (found.sum() + y[6000:].sum())

    return Task(model, x[:6000], "F1", f1)


def offset_regression() -> Task:
    """Synthetic: the next hour's air pressure, which is 1013 give or take 3."""
    random = np.random.default_rng(0)
    phases = np.arange(49) * random.uniform(0.1, 0.3, (2000, 1)) + random.uniform(0, 7, (2000, 1))
    series = (1013 + random.uniform(1, 6, (2000, 1)) * np.sin(phases))[..., None].astype("float32")
    x, y = series[:, :-1], series[:, -1]
    scale_in, scale_out = layers.Rescaling(1 / 3, -1013 / 3), layers.Rescaling(3.0, 1013.0)
    stack = [keras.Input((None, 1)), scale_in, kseq.LSTM(32), layers.Dense(1), scale_out]
    model = trained(stack, "mse", x[:1500], y[:1500], 15)
    return Task(model, x[:1500], "R²", lambda run: r_squared(y[1500:], run(x[1500:])))


def raw_sensors() -> Task:
    """Synthetic: five gaits, from windows of acceleration in mg, rotation in rad/s and a temperature."""
    random = np.random.default_rng(0)
    y = random.integers(5, size=3000)
    phases = np.arange(24) * (0.3 + 0.08 * y[:, None]) + random.uniform(0, 7, (3000, 1))
    x = np.stack([np.sin(phases), np.cos(phases), np.sin(2 * phases) * (y[:, None] % 2), 0 * phases], -1)
    x = ((x + random.normal(size=x.shape)) * [200, 200, 0.01, 0.1] + [0, 1000, 0, 36]).astype("float32")
    both_ways = kseq.Bidirectional(kseq.GRU(16, return_sequences=True))
    head = [layers.GlobalAveragePooling1D(), layers.Dense(5, "softmax")]
    stack = [keras.Input((24, 4)), normalization(x[:2000]), both_ways, *head]
    model = trained(stack, "sparse_categorical_crossentropy", x[:2000], y[:2000], 10)
    return Task(model, x[:2000], "accuracy", lambda run: np.mean(run(x[2000:]).argmax(-1) == y[2000:]))


def speech(clips: Sequence[audio.Clip], samples: int) -> np.ndarray:
    sound = np.concatenate([clips[i].samples for i in np.random.default_rng(0).permutation(len(clips))])
    return sound[: len(sound) // samples * samples].reshape(-1, samples).astype("float32")


def noise_mask() -> Task:
    """A sigmoid mask that takes noise out of spoken digits, from power spectra with the `log` inside."""
    corpus, random = audio.spoken_digits(), np.random.default_rng(0)

    def spectra(clips: Sequence[audio.Clip]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sound = speech(clips, 64 * 128).reshape(-1, 64, 128)
        noise = random.normal(size=sound.shape) * random.uniform(0.003, 0.05, (len(sound), 1, 1))
        clean, noisy = (np.fft.rfft(s * np.hanning(128))[..., :64] for s in (sound, sound + noise))
        return (abs(noisy) ** 2).astype("float32"), clean, noisy

    (x, clean, noisy), (test, test_clean, test_noisy) = spectra(corpus.train), spectra(corpus.test)
    power = keras.Input((None, 64))
    hidden = kseq.GRU(64, return_sequences=True)(ops.log(power + 1e-6) / 4 + 1)
    model = keras.Model(power, layers.Dense(64, "sigmoid")(hidden))
    trained(model, "binary_crossentropy", x, np.minimum(abs(clean) / abs(noisy), 1), 30, 16)
    return Task(model, x, "SNR, dB", lambda run: decibels(abs(test_clean), run(test) * abs(test_noisy)))


def amplifier() -> Task:
    """Spoken digits through a simulated overdrive and tone filter, sample by sample, with a residual."""
    from scipy.signal import lfilter

    corpus = audio.spoken_digits()
    x, test = speech(corpus.train, 512)[:1500, :, None], speech(corpus.test, 2048)[:60, :, None]
    y, wanted = (lfilter([0.4], [1, -0.6], np.tanh(6 * s) / 3, axis=1) for s in (x, test))
    sound = keras.Input((None, 1))
    model = keras.Model(sound, sound + layers.Dense(1)(kseq.LSTM(16, return_sequences=True)(4 * sound)))
    trained(model, "mse", x, y, 25)
    return Task(model, x, "SNR, dB", lambda run: decibels(wanted, run(test)))


def characters() -> Task:
    """Shakespeare's next letter."""
    ids = np.unique(list(data("tinyshakespeare/input.txt").read_bytes()), return_inverse=True)[1]
    rows = ids[: 4400 * 101].reshape(-1, 101).astype("int32")
    x, y, test = rows[:4000, :-1], rows[:4000, 1:], rows[4000:4200]
    stack = [
        keras.Input((None,), dtype="int32"),
        layers.Embedding(65, 32),
        kseq.LSTM(128, return_sequences=True),
    ]
    model = trained([*stack, layers.Dense(65)], keras.losses.SparseCategoricalCrossentropy(True), x, y, 6)

    def bits(run: Run) -> float:
        losses = keras.losses.sparse_categorical_crossentropy(test[:, 1:], run(test[:, :-1]), True)
        return np.mean(losses) / np.log(2)

    return Task(model, x, "bits a letter", bits)


def sentiment() -> Task:
    """Review sentences, padded and masked."""
    text = "".join(path.read_text("utf-8") for path in sorted(data("uci-sentiment").glob("*_labelled.txt")))
    lines = np.random.default_rng(0).permutation([line.split("\t") for line in text.split("\n") if line])
    words, y = [line.lower().split()[:24] for line in lines[:, 0]], lines[:, 1].astype(int)
    known = common.make_vocabulary(Counter(word for line in words[:2400] for word in line), 2)
    x = common.pad([np.array([known.get(word, 1) for word in line]) for line in words]).astype("int32")
    stack = [keras.Input((None,), dtype="int32"), layers.Embedding(len(known) + 2, 16, mask_zero=True)]
    model = trained(
        [*stack, kseq.GRU(32), layers.Dense(1, "sigmoid")], "binary_crossentropy", x[:2400], y[:2400], 3
    )
    return Task(model, x[:2400], "accuracy", lambda run: np.mean((run(x[2400:])[:, 0] > 0.5) == y[2400:]))


def spoken_digits() -> Task:
    """Log-mel frames of clips of many lengths."""
    corpus = audio.spoken_digits()
    train, test = ([audio.features(c.samples) for c in clips] for clips in (corpus.train, corpus.test))
    x = common.pad(train)[:, :64]
    y = np.array([[clip.word] * x.shape[1] for clip in corpus.train])
    weights = common.pad([np.linspace(0, 1, len(frames)) ** 2 for frames in train])[:, :64]
    stack = [keras.Input((None, audio.BANDS)), kseq.LSTM(64, return_sequences=True), layers.Dense(10)]
    model = trained(stack, keras.losses.SparseCategoricalCrossentropy(True), x, y, 40, sample_weight=weights)

    def accuracy(run: Run) -> float:
        return np.mean(
            [run(x[None])[0, -1].argmax() == c.word for x, c in zip(test, corpus.test, strict=True)]
        )

    return Task(model, train, "accuracy", accuracy)


def chorales(prepare: Callable[[keras.Model], keras.Model] | None = None) -> Task:
    """Bach's next chord. With `prepare`, the model that it returns is trained for five more epochs."""
    pieces = json.loads(data("jsb-chorales/jsb-chorales-quarter.json").read_text())
    train, test = ([piano_roll(piece) for piece in pieces[split]] for split in ("train", "test"))
    rolls, weights = common.pad(train)[:, :97], common.pad([np.ones(len(roll) - 1) for roll in train])[:, :96]
    given = keras.losses.BinaryCrossentropy(from_logits=True), rolls[:, :-1], rolls[:, 1:]
    stack = [
        keras.Input((None, 88)),
        kseq.LSTM(256, return_sequences=True),
        layers.Dropout(0.3),
        layers.Dense(88),
    ]
    model = trained(stack, *given, 40, 8, sample_weight=weights)
    model = trained(prepare(model), *given, 5, 8, sample_weight=weights, rate=1e-3) if prepare else model

    def nats(run: Run) -> float:
        scores = [(run(roll[None, :-1])[0], roll[1:]) for roll in test]
        return np.concatenate([(np.logaddexp(0, z) - z * y).sum(axis=1) for z, y in scores]).mean()

    return Task(model, [roll[:-1] for roll in train], "nats a step", nats)


def piano_roll(piece: Sequence[Sequence[int]]) -> np.ndarray:
    # It starts with silence, from which the first step follows.
    roll = np.zeros((len(piece) + 1, 88), "float32")
    for step, pitches in enumerate(piece, 1):
        roll[step, [pitch - 21 for pitch in pitches]] = 1
    return roll


TASKS = (
    *(rare_event, offset_regression, raw_sensors, noise_mask, amplifier),
    *(characters, sentiment, spoken_digits, chorales),
)
