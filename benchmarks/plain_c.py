"""Measures the C that `export.to_c` writes: its time on one thread, and its cost on an emulated Cortex-M.

    python benchmarks/plain_c.py [float] [dynamic] [m4] [published] [--quick] [--files FOLDER]

C is called through `export.load`, and built by the compiler in `CC`: CC="gcc -march=x86-64-v3" times AVX2.
The other files are called in their bare runtimes. A ratio is the fastest one's time over that of C. With
`--files`, they are kept and used again, while C is always written afresh. Times are in microseconds.
"""

import argparse
import functools
import importlib.util
import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import streaming
from runtimes import frames, lite_call, onnx_call
from timing import interleaved, print_means, print_row

import kseq
from kseq import export

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]

import common
import denoise
import silero
from emulator import Chip

CELLS = {
    "GRU": kseq.GRU,
    "LSTM": kseq.LSTM,
    "Keras GRU": functools.partial(keras.layers.GRU, reset_after=True),
}
STEPS = 200
# Features and units.
FLOAT_SHAPES = (
    (1, 8),
    (1, 16),
    (3, 13),
    (1, 40),
    (20, 48),
    (13, 67),
    (40, 96),
    (256, 32),
    (64, 128),
    (256, 128),
)
DYNAMIC_SHAPES = (40, 128), (80, 144), (257, 201), (256, 256), (128, 384), (512, 512)
BARE_CALLS = {"tflite": lite_call, "onnx": onnx_call}
# Each is tried on the output of emx-onnx-cgen, and the fewest instructions count.
EMX_FLAGS = "-O2", "-O3", "-O3 -funroll-loops", "-Ofast", "-Ofast -funroll-loops"
# What `Chip` needs around it: the interface of `to_c`.
EMX_HEADER = """#include <stddef.h>
#define EMX_INPUT_COUNT 1
#define EMX_OUTPUT_COUNT 1
typedef float emx_input_0_t;
#define EMX_INPUT_0_SIZE {features}
#define EMX_INPUT_0_SCALE 1.0f
typedef float emx_output_0_t;
#define EMX_OUTPUT_0_SIZE {outputs}
#define EMX_OUTPUT_0_SCALE 1.0f
typedef struct {{ {fields} }} emx_state;
void emx_reset(emx_state *state);
int emx_run(emx_state *state, const float *x, float *y, size_t steps);
"""
EMX_SOURCE = """#include "emx.h"
#include "generated.c"
void emx_reset(emx_state *state) { *state = (emx_state){0}; }
int emx_run(emx_state *state, const float *x, float *y, size_t steps) {
  for (; steps--; x += EMX_INPUT_0_SIZE, y += EMX_OUTPUT_0_SIZE) {
    emx_state next;
    generated(ARGUMENTS);
    *state = next;
  }
  return 0;
}
"""


def model_of(cell: str, features: int, units: int, outputs: int | None = None) -> keras.Model:
    keras.utils.set_random_seed(0)  # A kept file has the weights of the next run's model.
    x = keras.Input((None, features), name="x")
    y = CELLS[cell](units, return_sequences=True)(x)
    name = f"{cell.replace(' ', '_').lower()}_{features}_{units}"
    return keras.Model(x, keras.layers.Dense(outputs)(y) if outputs else y, name=name)


def calibration_for(model: keras.Model) -> np.ndarray:
    return np.random.default_rng(1).normal(size=(16, 50, model.input_shape[-1])).astype("float32")


def microseconds(calls: Mapping[str, Callable[[], object]], steps: int = 1) -> dict[str, float]:
    return {name: 1e6 * value / steps for name, value in interleaved(calls, rounds=5, seconds=0.015).items()}


def error_of(found: np.ndarray, wanted: np.ndarray) -> float:
    """Relative to the largest output."""
    return float(np.abs(found - wanted).max() / np.abs(wanted).max())


def chip_cells(chip: Chip, x: np.ndarray, wanted: np.ndarray, tolerance: float) -> list[Any]:
    """Instructions a frame, flash, RAM and the error, of a chip whose outputs are right."""
    (port,), (result,) = chip.inputs, chip.outputs
    raw = x if port.dtype.kind == "f" else np.rint(x / port.scale).astype(port.dtype)
    error = error_of(chip(raw)[0] * result.scale, wanted)
    if not error <= tolerance:
        raise RuntimeError(f"The outputs on the chip have an error of {error:.2g}, over {tolerance:g}.")
    return [round(chip.instructions(raw)), chip.flash, chip.ram, f"{error:.1e}"]


def emx_source(model: keras.Model, folder: Path) -> Path:
    """The C that emx-onnx-cgen makes of kseq's ONNX file, for `Chip`."""
    path = folder / "generated.onnx"
    signature = export.to_onnx(model, path, streaming=True, length=1).signature
    content = onnx.load(path)
    for node in content.graph.node:
        # It refuses a GRU that states its direction, even the default one.
        for attribute in [a for a in node.attribute if (a.name, a.s) == ("direction", b"forward")]:
            node.attribute.remove(attribute)
    onnx.save(content, path)
    command = [sys.executable, "-m", "emx_onnx_cgen", "compile", str(path), str(path.with_suffix(".c"))]
    command += ["--model-name", "generated", "--large-weight-threshold", "0", "--large-temp-threshold", "0"]
    command += [f"--input-dim={name}:0=1" for name in signature.inputs]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"emx-onnx-cgen refuses the file: {done.stdout}{done.stderr}")
    run = export.load(path)
    pointers = {run.inputs[0].name: "x", run.outputs[0].name: "y"}
    for port in run.states:
        pointers[f"state_in_{port.name}"] = f"state->{port.name}"
        pointers[f"state_out_{port.name}"] = f"next.{port.name}"
    arguments = ", ".join(f"(void *){pointers[name]}" for name in [*signature.inputs, *signature.outputs])
    fields = " ".join(f"float {port.name}[{port.shape[-1]}];" for port in run.states)
    header = EMX_HEADER.format(features=model.input_shape[-1], outputs=model.output_shape[-1], fields=fields)
    (folder / "emx.h").write_text(header, "utf-8")
    (folder / "emx.c").write_text(EMX_SOURCE.replace("ARGUMENTS", arguments), "utf-8")
    return folder / "emx.c"


def makers_silero_at_once(sound: np.ndarray) -> Callable[[], np.ndarray]:
    """Their sequence file takes every chunk in one call, each with its context."""
    session = streaming.open_onnx(silero.FOLDER / "silero_vad_16k_sequence.onnx")
    state = dict.fromkeys("hc", np.zeros((1, 1, 128), "float32"))

    def call() -> np.ndarray:
        heard = np.pad(sound, (silero.CONTEXT, 0))
        chunks = np.lib.stride_tricks.sliding_window_view(heard, silero.CONTEXT + silero.CHUNK)
        return session.run(None, {"input": chunks[:: silero.CHUNK].copy(), **state})[0].ravel()

    return call


class Benchmark:
    def __init__(self, folder: Path, quick: bool) -> None:
        self.folder, self.quick = folder, quick

    def peer(self, model: keras.Model, ending: str, quantize: str | None, **options: Any) -> Path:
        words = [model.name, quantize or "float", *(f"{name}_{value}" for name, value in options.items())]
        path = self.folder / f"{'_'.join(words)}.{ending}"
        if not path.exists():
            # Without data, "dynamic" would leave the weights that read the input in float.
            calibration = calibration_for(model) if quantize else None
            getattr(export, f"to_{ending}")(
                model, path, quantize=quantize, calibration=calibration, **options
            )
        return path

    def c_file(self, model: keras.Model, quantize: str | None, calibration: np.ndarray) -> export.Report:
        path = self.folder / f"{model.name}_{quantize or 'float'}.c"
        return export.to_c(model, path, quantize=quantize, calibration=calibration if quantize else None)

    def cells(self, quantize: str | None, shapes: Sequence[tuple[int, int]]) -> None:
        sequence = [f"C, a frame of {STEPS}", "TFLite", "ONNX", "Ratio"]
        frame = ["C, a frame a call", "Fastest file", "Ratio", "Fastest through load"]
        print_row([f"Cell, {quantize or 'float'}", "Features, units", *sequence, *frame], True)
        cases = list(itertools.product(CELLS, shapes))
        ratios: dict[str, list[float]] = {f"{STEPS} frames a call": [], "A frame a call": []}
        for cell, (features, units) in cases[:: len(shapes) + 1] if self.quick else cases:
            model = model_of(cell, features, units)
            run = export.load(self.c_file(model, quantize, calibration_for(model)).path)
            x = frames(STEPS, features)
            np.testing.assert_allclose(run(x), model(x), atol=0.1 if quantize else 1e-4)
            whole, single = (
                self.sequence_cells(model, quantize, run, x),
                self.frame_cells(model, quantize, run),
            )
            for values, ratio in zip(ratios.values(), (whole[3], single[2]), strict=True):
                values.append(ratio)
            print_row([cell, f"{features}, {units}", *(f"{t:.3f}" for t in whole[:3]), whole[3], *single])
        print_means(ratios)

    def sequence_cells(
        self, model: keras.Model, quantize: str | None, run: export.Runner, x: np.ndarray
    ) -> list[float]:
        calls = {"C": functools.partial(run, x)}
        for (ending, call), streams in itertools.product(BARE_CALLS.items(), (False, True)):
            calls[f"{ending} {streams}"] = call(self.peer(model, ending, quantize, streaming=streams), x)
        times = microseconds(calls, STEPS)
        best = [min(times[f"{ending} {streams}"] for streams in (False, True)) for ending in BARE_CALLS]
        return [times["C"], *best, min(best) / times["C"]]

    def frame_cells(self, model: keras.Model, quantize: str | None, run: export.Runner) -> list[float]:
        x, bare, loaded = frames(1, model.input_shape[-1]), {}, {}
        for (ending, call), options in itertools.product(BARE_CALLS.items(), ({}, {"length": 1})):
            path = self.peer(model, ending, quantize, streaming=True, **options)
            bare[path.name] = call(path, x)
            loaded[f"load {path.name}"] = functools.partial(export.load(path), x)
        times = microseconds({"C": functools.partial(run, x)} | bare | loaded)
        best, through_load = (min(times[name] for name in calls) for calls in (bare, loaded))
        return [times["C"], best, best / times["C"], through_load]

    def m4(self) -> None:
        compilers = {"Zig's Clang": None} | ({"GCC": "gcc"} if shutil.which("arm-none-eabi-gcc") else {})
        has_emx = "GCC" in compilers and importlib.util.find_spec("emx_onnx_cgen")
        if not has_emx:
            print("emx-onnx-cgen is left out: it needs that package and arm-none-eabi-gcc.", file=sys.stderr)
        figures = ["Instructions a frame", "Flash, bytes", "RAM, bytes", "Error", "Constants, bytes"]
        print_row(["Cell of 20, 64, 10", "Code", "Core", "Compiler", *figures], True)
        for cell in ("GRU",) if self.quick else ("GRU", "LSTM"):
            model, x = model_of(cell, 20, 64, outputs=10), frames(20, 20)
            wanted = np.asarray(model(x))[0]
            for quantize in None, "dynamic", "int8":
                report = self.c_file(model, quantize, calibration_for(model))
                cores = ["cortex-m4", "cortex-m0"] if quantize == "int8" else ["cortex-m4"]
                for core, (label, compiler) in itertools.product(cores, compilers.items()):
                    cells = chip_cells(Chip(report.path, core, compiler), x, wanted, report.tolerance)
                    print_row([cell, quantize or "float", core, label, *cells, report.flash_size])
                if has_emx and not quantize:
                    print_row([cell, "emx-onnx-cgen", "cortex-m4", *self.emx_cells(model, x, wanted), ""])

    def emx_cells(self, model: keras.Model, x: np.ndarray, wanted: np.ndarray) -> list[Any]:
        try:
            path = emx_source(model, self.folder)
            rows = [
                [f"GCC {flags}", *chip_cells(Chip(path, "cortex-m4", "gcc", flags.split()), x, wanted, 1e-4)]
                for flags in EMX_FLAGS
            ]
        except RuntimeError as error:
            print(f"{model.name}: {error}", file=sys.stderr)
            return ["GCC", "failed", "", "", ""]
        return min(rows, key=lambda row: row[1])

    def published(self) -> None:
        data = streaming.Benchmark(self.folder)
        sound, calibration = (
            data.sound[: 2 * denoise.RATE if self.quick else None],
            np.stack(data.calibration),
        )
        single, whole = ["Makers, a block a call", "C", "Ratio"], ["Makers, a block of many", "C", "Ratio"]
        print_row(["Network", "Weights", *single, *whole, "Largest error", "SNR, dB"], True)

        blocks = streaming.blocks_of(sound, denoise.HOP)
        peers = {"Two ONNX files and NumPy": streaming.makers_dtln()}
        # Their files take one block only. Their buffer starts as silence, which C must be given.
        at_once = functools.partial(streaming.streamed, streaming.makers_dtln(), blocks)
        self.network(denoise.pretrained(), calibration, blocks, peers, at_once, denoise.FRAME - denoise.HOP)

        blocks = streaming.blocks_of(sound, silero.CHUNK)
        peers = {name: streaming.makers_silero(name) for name in streaming.SILERO_FILES}
        self.network(silero.trained(), calibration, blocks, peers, makers_silero_at_once(blocks.ravel()))

    def network(
        self,
        model: keras.Model,
        calibration: np.ndarray,
        blocks: np.ndarray,
        peers: dict[str, Callable[[np.ndarray], np.ndarray]],
        at_once: Callable[[], np.ndarray],
        silence: int = 0,
    ) -> None:
        """`peers` are the makers' steps, and `at_once` is their fastest way through all the blocks."""
        wanted, sound = at_once(), blocks.reshape(1, -1)
        for quantize in None, "dynamic":
            row = [f"{model.name}, {blocks.shape[-1]} samples", quantize or "float"]
            try:
                run = export.load(self.c_file(model, quantize, calibration).path)
            except export.ExportError as error:
                print(f"{model.name}, {quantize}: {error}", file=sys.stderr)
                print_row([*row, "", "refused", *[""] * 6])
                continue
            found = run(np.pad(sound, [(0, 0), (silence, 0)]))[0]
            errors = [f"{np.abs(found - wanted).max():.1e}", denoise.snr(wanted, found)]
            theirs, ours = streaming.compared(peers, {"C": run}, blocks)
            times = microseconds({"makers": at_once, "C": functools.partial(run, sound)}, len(blocks))
            print_row([*row, theirs, *ours, *times.values(), times["makers"] / times["C"], *errors])


def main() -> None:
    tables: dict[str, Callable[[Benchmark], None]] = {
        "float": lambda benchmark: benchmark.cells(None, FLOAT_SHAPES),
        "dynamic": lambda benchmark: benchmark.cells("dynamic", DYNAMIC_SHAPES),
        "m4": Benchmark.m4,
        "published": Benchmark.published,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--quick", action="store_true", help="a few cases, as a check")
    parser.add_argument("--files", type=Path)
    given = parser.parse_args()
    if not set(given.tables) <= set(tables):
        parser.error(f"choose among {', '.join(tables)}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.files or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for table in given.tables:
            tables[table](Benchmark(folder, given.quick))
            print()


if __name__ == "__main__":
    common.run(main)
