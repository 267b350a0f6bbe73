"""Times other models, and the other ways to call one, beside the same model in stock Keras.

    python benchmarks/layers.py [models] [cells] [inference] [sentences] [shapes] [memory] [dropped]

`sentences` reads UD English from the folder in KSEQ_DATA.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from fitting import (
    EpochClock,
    Fitter,
    in_fresh_process,
    left_by_dropped_models,
    peak_megabytes,
    peak_so_far,
    regressor,
)
from keras import ops
from timing import geometric_mean, interleaved, print_row, seconds_of

import kseq

SIZES = [(16, 120, 24, 48), (48, 60, 100, 160)]  # batch, steps, features, units
RANDOM = np.random.default_rng(0)


class Antisymmetric(kseq.Cell):
    """A user's cell (Chang et al., 2019), with a weight of its own."""

    gates = ("z", "h")

    def build(self, input_shape: Any) -> None:
        self.mixing = self.add_weight(shape=(self.units, self.units), initializer="orthogonal")

    def step(self, gate: Any, state: Any) -> Any:
        (hidden,) = state
        turned = ops.matmul(hidden, self.mixing - ops.transpose(self.mixing)) - 0.01 * hidden
        return (hidden + 0.1 * ops.sigmoid(turned + gate.input("z")) * ops.tanh(turned + gate.input("h")),)


def compare_fits(title: str, cases: dict[str, Callable[[Any, int], list[Any]]]) -> None:
    """Each case makes its layers from a library, kseq or keras.layers, and a number of units."""
    print_row([title, *(f"{size}: Keras ÷ kseq, default / XLA" for size in SIZES)], heading=True)
    for name, layers in cases.items():
        row = [name]
        for batch, steps, features, units in SIZES:
            x, y = (RANDOM.normal(size=(batch, steps, width)).astype("float32") for width in (features, 1))
            if "masked" in name:
                x[np.arange(steps) >= RANDOM.integers(steps // 4, steps + 1, (batch, 1))] = 0
            modes = (kseq, "auto"), (keras.layers, "auto"), (keras.layers, True)
            fitters = [Fitter(regressor(x, layers(lib, units), jit_compile=jit), x, y) for lib, jit in modes]
            ours, default, xla = np.median(
                [[fitter.step_seconds() for fitter in fitters] for _ in range(3)], 0
            )
            row.append(f"{default / ours:.1f} / {xla / ours:.1f}")
        print_row(row)


def models() -> None:
    whole = {"return_sequences": True}
    compare_fits(
        "`fit`",
        {
            "bidirectional LSTM": lambda lib, units: [lib.Bidirectional(lib.LSTM(units, **whole))],
            "two stacked GRUs": lambda lib, units: [lib.GRU(units, **whole), lib.GRU(units, **whole)],
            "masked LSTM": lambda lib, units: [keras.layers.Masking(), lib.LSTM(units, **whole)],
            "LSTM, recurrent dropout": lambda lib, units: [lib.LSTM(units, recurrent_dropout=0.2, **whole)],
        },
    )


def cells() -> None:
    made = {
        "layer norm": kseq.LayerNormLSTMCell,
        "peephole": kseq.PeepholeLSTMCell,
        "projected": lambda units: kseq.ProjectedLSTMCell(units, projection=units // 2),
        "minGRU": kseq.MinGRUCell,
        "zoneout": lambda units: kseq.Zoneout(kseq.LSTMCell(units), rate=0.1),
        "a user's cell": Antisymmetric,
    }
    cases = {
        n: lambda lib, units, c=cell: [lib.RNN(c(units), return_sequences=True)] for n, cell in made.items()
    }
    compare_fits("`fit`, `RNN(cell)`", cases)


def inference() -> None:
    print_row(["inference", "size", "`predict`: Keras ÷ kseq", "eager call: Keras ÷ kseq"], heading=True)
    ratios = []
    for cell in "SimpleRNN", "GRU", "LSTM":
        for batch, steps, features, units in SIZES:
            many = RANDOM.normal(size=(60 * batch, steps, features)).astype("float32")
            calls = {}
            for library in kseq, keras.layers:
                model = regressor(many, [getattr(library, cell)(units, return_sequences=True)])
                calls[library, "predict"] = lambda m=model, x=many, b=batch: m.predict(x, b, verbose=0)
                calls[library, "call"] = lambda m=model, x=many[:batch]: m(x)
            times = interleaved(calls, rounds=3)
            ratios.append([times[keras.layers, way] / times[kseq, way] for way in ("predict", "call")])
            print_row([cell, (batch, steps, features, units), *ratios[-1]])
    print_row(["geometric mean", "", *map(geometric_mean, zip(*ratios, strict=True))])


def sentences() -> None:
    text = (Path(os.environ["KSEQ_DATA"]) / "ud-ewt" / "en_ewt-ud-train.conllu").read_text(encoding="utf-8")
    lengths = [sum(line.split("\t")[0].isdigit() for line in part.split("\n")) for part in text.split("\n\n")]
    rows = tf.RaggedTensor.from_row_lengths(RANDOM.integers(1, 5000, sum(lengths)), [n for n in lengths if n])
    data = tf.data.Dataset.from_tensor_slices(rows).map(lambda ids: (ids, ids % 17)).padded_batch(32).cache()
    list(data)
    clocks = {}
    for library in kseq, keras.layers:
        both = library.Bidirectional(library.LSTM(128, return_sequences=True))
        model = keras.Sequential(
            [keras.layers.Embedding(5000, 64, mask_zero=True), both, keras.layers.Dense(17)]
        )
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        clocks[model] = EpochClock()
    first = [seconds_of(lambda m=model: m.fit(data, shuffle=False, verbose=0)) for model in clocks]
    for model, clock in [*clocks.items()] * 2:
        model.fit(data, shuffle=False, verbose=0, callbacks=[clock])
    print_row(["UD English, BiLSTM(128)", "kseq, s", "Keras, s", "Keras ÷ kseq"], heading=True)
    for name, (ours, stock) in (
        ("first epoch", first),
        ("later", [np.mean(c.seconds) for c in clocks.values()]),
    ):
        print_row([name, ours, stock, stock / ours])


def shapes() -> None:
    model = keras.Sequential([keras.Input((None, 16)), kseq.LSTM(32), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    cases = [(1 + index * 7 % 50, 1 + index * 37 % 200) for index in range(200)]
    print_row(["200 lengths, 50 batch sizes", "seconds", "peak MB of the process"], heading=True)
    for name in "first pass", "second pass":
        start = time.perf_counter()
        for batch, steps in cases:
            model.train_on_batch(np.ones((batch, steps, 16), "float32"), np.ones((batch, 1), "float32"))
        print_row([name, time.perf_counter() - start, peak_so_far()])


def memory() -> None:
    print_row(["LSTM(128), 32 features", "batch", "steps", "MB added to the peak"], heading=True)
    for name, library, batch, steps, options in [
        ("Keras, training", "keras", 16, 2000, {}),
        ("kseq, training", "kseq", 16, 2000, {}),
        ("Keras, training", "keras", 64, 2000, {}),
        ("kseq, training", "kseq", 64, 2000, {}),
        ("kseq, training", "kseq", 16, 20000, {}),
        ("kseq, training, `recompute=True`", "kseq", 16, 20000, {"recompute": True}),
        ("kseq, inference", "kseq", 16, 20000, {"train": False}),
    ]:
        print_row([name, batch, steps, peak_megabytes(library, "LSTM", batch, steps, 32, 128, **options)])


def dropped() -> None:
    counts = 10, 100, 200, 300
    print_row(["MB grown after so many models", *counts], heading=True)
    for library in "kseq", "keras":
        print_row([library, *in_fresh_process(left_by_dropped_models, library, counts)])


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (models, cells, inference, sentences, shapes, memory, dropped)}
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()
        print()
