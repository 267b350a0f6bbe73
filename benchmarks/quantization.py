"""What integer export costs in accuracy, and what it takes in flash and arena. Data comes from KSEQ_DATA.

    python benchmarks/quantization.py [digits] [chorales] [time]

"8 bits only" is the file that `quantize="int8"` would be if it never widened anything.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
from timing import print_row

import kseq
from kseq import export
from kseq.export import micro
from kseq.export.quantize import search

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import audio
import common

STREAM_FRAMES, STREAMS = 6000, 5


def exports(
    model: keras.Model, path: Path, calibration: Sequence[np.ndarray], **options: Any
) -> Iterator[tuple[str, Any]]:
    options |= {"streaming": True, "calibration": calibration}
    for mode in "int8", "int16x8":
        yield mode, export.to_tflite(model, path, quantize=mode, **options)
    with mock.patch.dict(search.CANDIDATES, int8=search.CANDIDATES["int8"][:1]):
        yield "8 bits only", export.to_tflite(model, path, quantize="int8", tolerance=np.inf, **options)


def fit(
    model: keras.Model, loss: Any, data: tuple[np.ndarray, ...], epochs: int, batch: int, rate: float
) -> None:
    x, y, weights = data
    model.compile(
        keras.optimizers.Adam(common.cosine_rate(rate, epochs * -(-len(x) // batch)), global_clipnorm=1.0),
        loss,
    )
    model.fit(x, y, sample_weight=weights, epochs=epochs, batch_size=batch, verbose=0)


def from_the_start(run: export.Runner, frames: np.ndarray) -> np.ndarray:
    run.reset()
    return run(frames[None])[0]


def digits(path: Path) -> None:
    """Trained on single clips, so a long stream takes the state where training never did."""
    corpus = audio.spoken_digits()
    train, test = ([audio.features(c.samples) for c in clips] for clips in (corpus.train, corpus.test))
    x, answers = common.pad(train)[:, :64], np.array([clip.word for clip in corpus.test])
    y = np.array([[clip.word] * x.shape[1] for clip in corpus.train])
    weights = common.pad([np.linspace(0, 1, len(frames)) ** 2 for frames in train])[:, :64]
    orders = [np.random.default_rng(seed).permutation(len(test)) for seed in range(STREAMS)]
    streams = np.stack([np.concatenate([test[i] for i in order])[:STREAM_FRAMES] for order in orders])
    print_row(["Cell", "File", "Accuracy", "Frames that agree", "Bytes", "Arena"], heading=True)
    for kind in kseq.GRU, kseq.LSTM:
        keras.utils.set_random_seed(0)
        layers = [kind(64, return_sequences=True), keras.layers.Dense(10)]
        model = keras.Sequential([keras.Input((None, audio.BANDS)), *layers])
        fit(
            model, keras.losses.SparseCategoricalCrossentropy(from_logits=True), (x, y, weights), 40, 32, 1e-2
        )
        heard = model.predict(streams, verbose=0).argmax(axis=-1)
        for name, report in digit_files(model, path, train[::9]):
            arena = report.details.get("arena_size", "")
            run = micro.open_bytes(path.read_bytes()) if arena else export.load(path)
            accuracy = np.mean([from_the_start(run, frames)[-1].argmax() for frames in test] == answers)
            agree = np.mean([from_the_start(run, stream).argmax(axis=-1) for stream in streams] == heard)
            print_row([kind.__name__, name, f"{accuracy:.1%}", f"{agree:.1%}", report.size, arena])


def digit_files(
    model: keras.Model, path: Path, calibration: Sequence[np.ndarray]
) -> Iterator[tuple[str, Any]]:
    yield "int8, for LiteRT", next(exports(model, path, calibration))[1]
    yield "float", export.to_tflite(model, path, target="micro")
    yield from exports(model, path, calibration, target="micro")


def chorales(path: Path) -> None:
    pieces = json.loads(
        (Path(os.environ["KSEQ_DATA"]) / "jsb-chorales/jsb-chorales-quarter.json").read_text()
    )
    train, test = ([piano_roll(piece) for piece in pieces[split]] for split in ("train", "test"))
    rolls, weights = common.pad(train)[:, :97], common.pad([np.ones(len(roll) - 1) for roll in train])[:, :96]
    data, loss = (rolls[:, :-1], rolls[:, 1:], weights), keras.losses.BinaryCrossentropy(from_logits=True)
    keras.utils.set_random_seed(0)
    layers = [kseq.LSTM(256, return_sequences=True), keras.layers.Dropout(0.3), keras.layers.Dense(88)]
    model = keras.Sequential([keras.Input((None, 88)), *layers])
    fit(model, loss, data, 40, 8, 1e-2)

    def row(name: str, report: Any) -> None:
        run = export.load(path)
        scores = [(from_the_start(run, roll[:-1]), roll[1:]) for roll in test]
        nats = np.concatenate([(np.logaddexp(0, z) - z * y).sum(axis=1) for z, y in scores]).mean()
        frames = np.concatenate(test)[:2000]
        start = time.perf_counter()
        from_the_start(run, frames) if report.quantize else [run(frame[None, None]) for frame in frames]
        print_row(
            [name, f"{nats:.4f}", report.size, round((time.perf_counter() - start) / len(frames) * 1e6)]
        )

    calibration = [roll[:-1] for roll in train[:20]]
    print_row(["File", "Nats a step", "Bytes", "µs a frame"], heading=True)
    row("float", export.to_tflite(model, path, streaming=True))
    for name, report in exports(model, path, calibration):
        row(name, report)
    aware = kseq.convert.quantization_aware(model)
    for name, epochs in ("8 bits only, state limited to ±4", 0), ("8 bits only, quantization-aware", 5):
        if epochs:
            fit(aware, loss, data, epochs, 8, 1e-3)
        options = {"streaming": True, "quantize": "int8", "calibration": calibration}
        row(name, export.to_tflite(aware, path, **options))
    fit(model, loss, data, 5, 8, 1e-3)
    row("float, trained as much longer", export.to_tflite(model, path, streaming=True))


def piano_roll(piece: Sequence[Sequence[int]]) -> np.ndarray:
    # It starts with silence, from which the first step follows.
    roll = np.zeros((len(piece) + 1, 88), "float32")
    for step, pitches in enumerate(piece, 1):
        roll[step, [pitch - 21 for pitch in pitches]] = 1
    return roll


def export_time(path: Path) -> None:
    layers = [keras.layers.LSTM(128, return_sequences=True), keras.layers.LSTM(128), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((None, 40)), *layers])
    calibration = np.random.default_rng(0).normal(size=(100, 100, 40))
    print_row(["Export of two 128-unit LSTMs", "Seconds"], heading=True)
    for options in {"target": "micro"}, {"streaming": True}, {"length": 100}:
        start = time.perf_counter()
        export.to_tflite(model, path, quantize="int8", calibration=calibration, **options)
        print_row([f"int8, {options}", time.perf_counter() - start])


if __name__ == "__main__":
    parts = {"time": export_time, "digits": digits, "chorales": chorales}
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or parts:
            parts[part](Path(folder) / "model.tflite")
            print()
