"""The exporters: check the options, build, verify, and only then write."""

import os
from pathlib import Path
from typing import Any

import keras

from kseq.export import files, pipeline, routes
from kseq.export.errors import ExportError
from kseq.export.headers import check_own
from kseq.export.micro import interpreter
from kseq.export.micro.header import header_path
from kseq.export.options import INTEGER_MODES, Options
from kseq.export.report import Report
from kseq.export.runtime import worker
from kseq.export.runtime.compiled import OWN_FIRST_LINE


def to_tflite(
    model: Any,
    path: str | os.PathLike[str],
    streaming: bool | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    target: str | None = None,
    length: int | None = None,
    example_inputs: Any = None,
    tolerance: float | None = None,
) -> Report:
    """Writes `model` as a TFLite file of built-in operators, once LiteRT has shown that the file matches it.

    Args:
        model: A Sequential, functional or subclassed Keras model, or a kseq model. It is left unchanged.
        path: The file to write. If the export fails, it is left as it was.
        streaming: Add an input `state_in_<name>` and an output `state_out_<name>` for each state, so that a
            sequence can be fed in chunks. A model with stateful layers always streams. By default, so
            does one for `target="micro"` that can, and no other.
        quantize: "dynamic", "float16", "int8" or "int16x8".
        calibration: For "int8" and "int16x8": whole input sequences, as an array or an iterable.
        target: "micro" makes a file of one row for TFLite Micro, and a C header.
        length: Fixes the number of steps that a call takes.
        example_inputs: A batch of inputs, where the shapes are not known or random values would not do.
        tolerance: The largest error to accept. In float it is 1e-4 of the largest output. In a quantized file
            it is 0.1 of how much each output varies, or 0.02 for "float16".

    Raises:
        ExportError: If the model cannot be exported so, or the file does not match it.
    """
    options = Options(Path(path), streaming, quantize, calibration, target, length, example_inputs, tolerance)
    if target and quantize not in (None, *INTEGER_MODES):
        raise ExportError(
            f'TFLite Micro has no kernels for `quantize="{quantize}"`. Use "int8", "int16x8" or None.'
        )
    if target:
        header_path(options.path)
        interpreter.require_interpreter()
    return _export(model, options, routes.to_tflite, ".onnx", ".c")


def to_onnx(
    model: Any,
    path: str | os.PathLike[str],
    streaming: bool | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    target: str | None = None,
    length: int | None = None,
    example_inputs: Any = None,
    tolerance: float | None = None,
) -> Report:
    """Writes `model` as an ONNX file, once ONNX Runtime has shown that the file matches it.

    Cells that fit ONNX's `RNN`, `GRU` and `LSTM` operators become those. The arguments are `to_tflite`'s, but
    `quantize` can only be "dynamic", and there is no `target`.
    """
    options = Options(Path(path), streaming, quantize, calibration, target, length, example_inputs, tolerance)
    if target or quantize not in (None, "dynamic"):
        given = f"target={target!r}" if target else f"quantize={quantize!r}"
        raise ExportError(f'`{given}` is for TFLite: use `to_tflite`. ONNX files take `quantize="dynamic"`.')
    return _export(model, options, routes.to_onnx, ".tflite", ".c")


def to_c(
    model: Any,
    path: str | os.PathLike[str],
    streaming: bool | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    target: str | None = None,
    length: int | None = None,
    example_inputs: Any = None,
    tolerance: float | None = None,
) -> Report:
    """Writes `model` as a .c and a .h that need no runtime, once they are compiled and shown to match it.

    What can stream does so, unless it is told not to. The arguments are `to_tflite`'s, but `quantize` is
    None, "dynamic" or "int8", and there is no `target`: one file serves every processor.
    """
    given = Path(path), streaming, quantize, calibration, target, length, example_inputs, tolerance
    options = Options(*given, is_c=True)
    if target:
        raise ExportError(
            f"`target={target!r}` is for TFLite. A C file serves every processor: leave it out."
        )
    if quantize not in (None, "dynamic", "int8"):
        raise ExportError(
            f'`quantize={quantize!r}` is for TFLite. C takes None, "dynamic" or "int8", which has 16-bit '
            "values."
        )
    if options.path.suffix.lower() != ".c":
        raise ExportError(f"The name of a C file must end in .c. Received {options.path.name!r}.")
    check_own(options.path, OWN_FIRST_LINE, "The export")
    check_own(options.path.with_suffix(".h"), OWN_FIRST_LINE, f"The header of {options.path.name!r}")
    return _export(model, options, routes.to_c)


def _export(model: Any, options: Options, route_for: pipeline.RouteFor, *foreign: str) -> Report:
    if options.quantize in INTEGER_MODES and options.calibration is None:
        raise ExportError(
            f'`quantize="{options.quantize}"` needs `calibration`: some whole input sequences, from which '
            'the ranges of the state are found. With no data, use `quantize="dynamic"`.'
        )
    if not isinstance(model, keras.layers.Layer):
        raise ExportError(
            f"`model` must be a Keras model. Received a {type(model).__name__}. Open a saved one with "
            "`keras.saving.load_model`."
        )
    if options.path.suffix.lower() in (*foreign, ".keras", ".h5"):
        raise ExportError(
            f"The name {options.path.name!r} is that of another kind of file. Change its ending."
        )
    files.check_writable(options.path)
    worker.start()
    artifact = pipeline.export(model, options, route_for)
    files.write_all({**artifact.companions, options.path: artifact.content})
    return artifact.report
