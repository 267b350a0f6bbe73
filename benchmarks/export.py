"""Times exported files beside the stock exporters' files, at batch 1 on one thread.

    python benchmarks/export.py [tflite] [lengths] [frame] [onnx] [exporting] [growth] [--files FOLDER]

Every kseq file is exported from a stock Keras model of free batch and length. With `--files`, the files are
kept and used again; `--convert-only` makes them and times nothing. Times are in microseconds.
"""

import argparse
import contextlib
import ctypes
import functools
import gc
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras
from runtimes import frames, lite_call, onnx_call
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from timing import interleaved, print_means, print_row

import kseq
from kseq import export

# Features, units and steps.
SHAPES = (8, 16, 200), (16, 32, 100), (32, 64, 1000), (64, 128, 50), (128, 192, 500), (256, 256, 100)
WIDTHS = (16, 32), (64, 128), (256, 256)

EXPORTING = """
import sys, time, keras, kseq.export
layers = [keras.layers.LSTM(128, return_sequences=True) for _ in range(2)]
model = keras.Sequential([keras.Input((None, 64)), *layers])
for _ in range(2):
    start = time.perf_counter()
    getattr(kseq.export, "to_" + sys.argv[1])(model, sys.argv[2])
    print(time.perf_counter() - start)
"""


def model_of(cell, features, units, steps=None, batch=None, masked=False, library=keras):
    layers = [library.layers.Masking()] if masked else []
    layers.append(getattr(library.layers, cell)(units, return_sequences=True))
    return library.Sequential([library.Input((steps, features), batch_size=batch), *layers])


def keras_tflite(model, quantize):
    """Keras's own export, checked against the model. A free batch and length would need the Flex delegate."""
    x = frames(*model.input_shape[1:])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.tflite"
        model.export(
            path,
            format="litert",
            verbose=False,
            input_signature=[tf.TensorSpec(x.shape)],
            optimizations=[tf.lite.Optimize.DEFAULT] if quantize else [],
        )
        np.testing.assert_allclose(lite_call(path, x)()[0], model(x), atol=0.05 if quantize else 1e-4)
        return path.read_bytes()


def hand_tflite(function, shapes):
    traced = tf.function(function).get_concrete_function(*map(tf.TensorSpec, shapes))
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [convert_variables_to_constants_v2(traced, False)]
    )
    return converter.convert()


def fused_tflite(features, units, steps, quantize):
    converter = tf.lite.TFLiteConverter.from_keras_model(
        model_of("LSTM", features, units, steps, 1, library=tf_keras)
    )
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
    return converter.convert()


def stock_onnx(model):
    signature = [tf.TensorSpec(model.input_shape, name="x")]
    return tf2onnx.convert.from_function(tf.function(model), signature, opset=18)[0].SerializeToString()


class Benchmark:
    def __init__(self, folder: Path, timing: bool) -> None:
        self.folder, self.timing = folder, timing

    def file(self, name: str, make: Callable[[Path], object]) -> Path:
        """`make` writes the file or returns its bytes."""
        path = self.folder / name
        if not path.exists():
            with contextlib.redirect_stdout(sys.stderr):
                made = make(path)
            if isinstance(made, bytes):
                path.write_bytes(made)
        return path

    def ours(self, cell, features, units, ending="tflite", masked=False, **options) -> Path:
        name = "_".join(map(str, ("kseq", cell, features, units, masked, *options.values())))
        exporter = getattr(export, f"to_{ending}")
        return self.file(
            f"{name}.{ending}",
            lambda path: exporter(model_of(cell, features, units, masked=masked), path, **options),
        )

    def times(self, calls):
        seconds = interleaved(calls, rounds=5, seconds=0.015) if self.timing else dict.fromkeys(calls, 1.0)
        return {name: 1e6 * value for name, value in seconds.items()}

    def tflite(self):
        print_row(
            [
                "Cell",
                "Weights",
                "Features, units, steps",
                "kseq",
                "Keras 3",
                "Ratio",
                "Keras 2 fused",
                "Ratio",
            ],
            True,
        )
        ratios = {"Keras 3": [], "Keras 2 fused": []}
        for cell in "GRU", "LSTM":
            for quantize in None, "dynamic":
                for shape in SHAPES:
                    self.tflite_row(cell, quantize, shape, ratios)
        print_means(ratios)

    def tflite_row(self, cell, quantize, shape, ratios):
        features, units, steps = shape
        name = "_".join(map(str, (quantize, *shape)))
        paths = {
            "kseq": self.ours(cell, features, units, quantize=quantize),
            "Keras 3": self.file(
                f"keras_{cell}_{name}.tflite", lambda _: keras_tflite(model_of(cell, *shape, 1), quantize)
            ),
            "Keras 2 fused": self.file(f"fused_{name}.tflite", lambda _: fused_tflite(*shape, quantize)),
        }
        times = self.times({name: lite_call(path, frames(steps, features)) for name, path in paths.items()})
        row = [cell, quantize or "float", str(shape)[1:-1], round(times["kseq"])]
        for peer in ratios:  # Keras 2 has no fused GRU, so a GRU is only shown beside its LSTM.
            if cell == "LSTM" or peer == "Keras 3":
                ratios[peer].append(times[peer] / times["kseq"])
            row += [round(times[peer]), times[peer] / times["kseq"]]
        print_row(row)

    def lengths(self):
        print_row(["Cell", "Features, units", "A step of 500", "A step of 20,000", "Ratio"], True)
        for cell in "GRU", "LSTM":
            for features, units in WIDTHS:
                path = self.ours(cell, features, units, quantize=None)
                times = self.times(
                    {steps: lite_call(path, frames(steps, features)) for steps in (500, 20_000)}
                )
                short, long = (value / steps for steps, value in times.items())
                print_row([cell, f"{features}, {units}", short, long, long / short])

    def frame(self):
        print_row(
            [
                "Cell",
                "Features, units",
                "TFLite by hand",
                "kseq",
                "with length=1",
                "through load",
                "ONNX by hand",
                "kseq",
                "Keras by hand",
                "Stream",
            ],
            True,
        )
        for cell in "GRU", "LSTM":
            for features, units in WIDTHS:
                self.frame_row(cell, features, units)

    def frame_row(self, cell, features, units):
        step, x = getattr(keras.layers, f"{cell}Cell")(units), frames(1, features)
        step.build((1, features))
        shapes = [x.shape, *[(1, units)] * (2 if cell == "LSTM" else 1)]

        def by_hand(x, *state):
            output, state = step(tf.reshape(x, (1, features)), list(state))
            return output, *state

        function, specs = tf.function(by_hand), [tf.TensorSpec(shape) for shape in shapes]
        state = [tf.zeros(shape) for shape in shapes[1:]]
        streaming = self.ours(cell, features, units, streaming=True)
        hand_onnx = self.file(
            f"hand_{cell}_{units}.onnx",
            lambda _: tf2onnx.convert.from_function(function, specs, opset=18)[0].SerializeToString(),
        )
        calls = {
            "by hand": lite_call(
                self.file(f"hand_{cell}_{units}.tflite", lambda _: hand_tflite(by_hand, shapes)), x
            ),
            "kseq": lite_call(streaming, x),
            "length=1": lite_call(self.ours(cell, features, units, streaming=True, length=1), x),
            "load": functools.partial(export.load(streaming), x),
            "ONNX by hand": onnx_call(hand_onnx, x),
            "ONNX": onnx_call(self.ours(cell, features, units, "onnx", streaming=True), x),
            "tf.function": lambda: function(x, *state)[0].numpy(),
            "Stream": functools.partial(kseq.Stream(model_of(cell, features, units)), x),
        }
        print_row([cell, f"{features}, {units}", *(f"{value:.1f}" for value in self.times(calls).values())])

    def onnx(self):
        print_row(["Model", "Features, units, steps", "kseq", "tf2onnx", "Ratio"], True)
        ratios = {}
        for cell, masked in (
            ("SimpleRNN", False),
            ("GRU", False),
            ("LSTM", False),
            ("GRU", True),
            ("LSTM", True),
        ):
            label = f"masked {cell}" if masked else cell
            group = ratios.setdefault("masked GRU and LSTM" if masked else cell, [])
            for shape in SHAPES:
                self.onnx_row(label, cell, masked, shape, group)
        print_means(ratios)

    def onnx_row(self, label, cell, masked, shape, ratios):
        features, units, steps = shape
        stock = self.file(
            f"stock_{cell}_{masked}_{features}_{units}.onnx",
            lambda _: stock_onnx(model_of(cell, features, units, masked=masked)),
        )
        paths = {"kseq": self.ours(cell, features, units, "onnx", masked), "stock": stock}
        times = self.times({name: onnx_call(path, frames(steps, features)) for name, path in paths.items()})
        ratios.append(times["stock"] / times["kseq"])
        print_row([label, str(shape)[1:-1], round(times["kseq"]), round(times["stock"]), ratios[-1]])

    def exporting(self):
        print_row(["Two LSTM(128) layers, verified", "First export, s", "Second export, s"], True)
        for ending in ("tflite", "onnx") if self.timing else ():
            command = [sys.executable, "-c", EXPORTING, ending, str(self.folder / f"timed.{ending}")]
            print_row(
                [ending, *map(float, subprocess.run(command, check=True, capture_output=True).stdout.split())]
            )

    def growth(self):
        """Each size times ten, through `load`; then whether repeating anything keeps memory."""
        print_row(["LSTM: batch, steps, units", "TFLite", "MB", "ONNX", "MB"], True)
        for batch, steps, units in (4, 200, 64), (40, 200, 64), (4, 2000, 64), (4, 200, 640):
            row, x = [f"{batch}, {steps}, {units}"], frames(steps, 32).repeat(batch, 0)
            for path in self.ours("LSTM", 32, units, quantize=None), self.ours("LSTM", 32, units, "onnx"):
                before, run = megabytes(), export.load(path)
                row += [round(self.times({"run": functools.partial(run, x)})["run"]), megabytes() - before]
                del run
            print_row(row)
        model = model_of("LSTM", 32, 64)
        for ending in ("tflite", "onnx") if self.timing else ():
            path = self.folder / f"repeated.{ending}"
            exports = kept_by(functools.partial(getattr(export, f"to_{ending}"), model, path), 20)
            calls = kept_by(functools.partial(export.load(path), frames(200, 32)), 1000)
            print(f"{ending}: 20 more exports keep {exports:.1f} MB, and 1,000 more calls {calls:.1f} MB")


def megabytes():
    """What the C allocator has handed out and not got back. It needs glibc."""
    gc.collect()
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = type("Counts", (ctypes.Structure,), {"_fields_": [("counts", ctypes.c_size_t * 10)]})
    counts = statistics().counts
    return (counts[4] + counts[7]) / 1e6  # Mapped on their own, and within the heaps.


def kept_by(call, repeats):
    call()
    before = megabytes()
    for _ in range(repeats):
        call()
    return megabytes() - before


def main():
    tables = "tflite", "lengths", "frame", "onnx", "exporting", "growth"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", default=tables)
    parser.add_argument("--files", type=Path)
    parser.add_argument("--convert-only", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.files or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for table in given.tables:
            getattr(Benchmark(folder, not given.convert_only), table)()
            print()


if __name__ == "__main__":
    main()
