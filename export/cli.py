"""The `kseq` command."""

import argparse
import contextlib
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

import kseq
from kseq.base.errors import plain_message
from kseq.export import api
from kseq.export.errors import ExportError, as_export_error
from kseq.export.options import QUANTIZATIONS
from kseq.export.report import contents_of, labelled
from kseq.export.runtime import runners, worker
from kseq.export.runtime.compiled import Described, description_of, is_c

_EXPORTERS = {".tflite": api.to_tflite, ".onnx": api.to_onnx, ".c": api.to_c}


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(action="ignore"):
            print(given.command(given))
    except KeyboardInterrupt:
        print("kseq: interrupted. No file was changed.", file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"kseq: error: {plain_message(error) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kseq", description="Export Keras sequence models, verified.")
    parser.add_argument("--version", action="version", version=f"kseq {kseq.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{export,inspect}")

    export = commands.add_parser("export", help="convert a saved model, verify the result, and write it")
    export.set_defaults(command=_export)
    export.add_argument("model", type=Path, help="a .keras file")
    export.add_argument("out", type=Path, help="the .tflite, .onnx or .c file to write")
    export.add_argument(
        "--streaming", action=argparse.BooleanOptionalAction, help="pass the state in and out, to feed chunks"
    )
    export.add_argument("--quantize", choices=QUANTIZATIONS)
    arrays = "a .npy file, or a .npz file with an array for each input"
    export.add_argument("--calibration", type=Path, metavar="FILE", help=f"whole input sequences: {arrays}")
    export.add_argument("--target", choices=["micro"], help="run on TFLite Micro, and write a C header")
    export.add_argument("--length", type=int, help="fix the number of steps that a call takes")
    export.add_argument("--example-inputs", type=Path, metavar="FILE", help=f"valid inputs: {arrays}")
    export.add_argument("--tolerance", type=float, help="the largest relative error to accept")
    export.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module of yours that registers the model's own layers or cells",
    )
    export.add_argument("--unsafe", action="store_true", help="let the model file run the code stored in it")

    inspect = commands.add_parser(
        "inspect", help="show a file's signature, state, operators, size and latency"
    )
    inspect.set_defaults(command=_inspect)
    inspect.add_argument("file", type=Path, help="a .tflite, .onnx or .c file")
    inspect.add_argument("--unsafe", action="store_true", help="compile and run a .c file, to time it")
    return parser


def _export(given: argparse.Namespace) -> object:
    exporter = _EXPORTERS.get(given.out.suffix.lower())
    if exporter is None:
        raise ExportError(f"The file to write must end in .tflite, .onnx or .c. Received {str(given.out)!r}.")
    calibration, examples = _arrays(given.calibration), _arrays(given.example_inputs)
    worker.start()
    model = _model(given.model, given.modules, given.unsafe)
    options = {
        name: getattr(given, name) for name in ("streaming", "quantize", "target", "length", "tolerance")
    }
    return exporter(model, given.out, calibration=calibration, example_inputs=examples, **options)


def _model(path: Path, modules: Sequence[str], unsafe: bool) -> Any:
    with as_export_error(f"Cannot load {str(path)!r}: "):
        with path.open("rb") as file:
            if file.read(2) != b"PK" or path.suffix != ".keras":
                raise ValueError('it is not a .keras file. Save the model with `model.save("model.keras")`.')
        sys.path.append(os.getcwd())
        for module in modules:
            __import__(module)
        try:
            return keras.saving.load_model(path, compile=False, safe_mode=not unsafe)
        except (TypeError, ValueError) as error:
            if "safe_mode" in str(error):
                raise ValueError(
                    "it holds Python code, such as a Lambda. If you trust it, pass --unsafe."
                ) from error
            if missing := str(error).partition("Could not locate ")[2].partition(".")[0]:
                raise ValueError(
                    f"it needs the {missing}. Pass --import with the module that registers it."
                ) from error
            raise


def _arrays(path: Path | None) -> Any:
    if path is None:
        return None
    with as_export_error(f"Cannot read {str(path)!r} as a .npy or .npz file of numbers: "):
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    return list(arrays.values()) if all(name.startswith("arr_") for name in arrays) else arrays


def _inspect(given: argparse.Namespace) -> str:
    given.file.stat()
    return worker.isolated(_description, given.file, given.file.resolve(), given.unsafe)


def _description(name: Path, path: Path, unsafe: bool) -> str:
    content = runners.read(path)
    described = Described(description_of(content)) if is_c(content) else None
    run = runners.Runner(described) if described and not unsafe else runners.load(path)
    rows: list[tuple[str, Any]] = [("state", port) for port in run.states]
    rows += labelled(described.description.figures) if described else []
    if run.session is described:
        rows.append(("latency", "pass --unsafe to compile the file, run its code and time it"))
    else:
        with contextlib.suppress(ValueError):  # Another tool's file may not take these made-up inputs.
            rows.append(("latency", _latency(run)))
    return contents_of(content, name).table(rows)


def _latency(run: runners.Runner) -> str:
    steps = 1 if run.streaming else 100
    shapes = [[size or (steps if axis else 1) for axis, size in enumerate(port.shape)] for port in run.inputs]
    inputs = {
        p.name: np.ones(s, "float32" if p.scale else p.dtype) for p, s in zip(run.inputs, shapes, strict=True)
    }
    run.feed(inputs)
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 0.2 and len(times) < 1000):
        start = time.perf_counter()
        run.feed(inputs)
        times.append(time.perf_counter() - start)
    given = ", ".join(str(tuple(shape)) for shape in shapes)
    return f"{np.median(times) * 1e6:,.1f} us a call from Python, on one thread, with inputs of {given}"
