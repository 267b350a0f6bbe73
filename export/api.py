"""The two exporters: check the options, build, verify, and only then write."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from kseq.base.walking import any_layer_has
from kseq.export import files, pipeline
from kseq.export.copies import build_from_copy
from kseq.export.errors import ExportError
from kseq.export.options import Options
from kseq.export.report import Artifact, Report
from kseq.export.runtime import worker


def to_tflite(
    model: Any,
    path: str | os.PathLike[str],
    streaming: bool = False,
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
            sequence can be fed in chunks. A model with stateful layers always streams.
        quantize: "dynamic", "float16", "int8" or "int16x8".
        calibration: For "int8" and "int16x8": whole input sequences, as an array or an iterable.
        target: "micro" makes a streaming file for TFLite Micro, of one row and one frame, and a C header.
        length: Fixes the number of steps that a call takes.
        example_inputs: A batch of inputs, where the shapes are not known or random values would not do.
        tolerance: The largest error to accept, relative to the largest output. For float it is 1e-4.

    Raises:
        ExportError: If the model cannot be exported so, or the file does not match it.
    """
    options = Options(Path(path), streaming, quantize, calibration, target, length, example_inputs, tolerance)
    return _export(model, options, pipeline.build_tflite, ".onnx")


def to_onnx(
    model: Any,
    path: str | os.PathLike[str],
    streaming: bool = False,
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
    return _export(model, options, pipeline.build_onnx, ".tflite")


def _export(model: Any, options: Options, build: Callable[[Any, Options], Artifact], foreign: str) -> Report:
    if not isinstance(model, keras.layers.Layer):
        raise ExportError(
            f"`model` must be a Keras model. Received a {type(model).__name__}. Open a saved one with "
            "`keras.saving.load_model`."
        )
    if options.path.suffix.lower() in (foreign, ".keras", ".h5"):
        raise ExportError(
            f"The name {options.path.name!r} is that of another kind of file. Change its ending."
        )
    files.check_writable(options.path)
    if options.target or any_layer_has(model, "stateful"):
        options = dataclasses.replace(options, streaming=True)
    worker.start()
    on_tensorflow = keras.backend.backend() == "tensorflow"
    artifact = build(model, options) if on_tensorflow else build_from_copy(build, model, options)
    files.write_all({**artifact.companions, options.path: artifact.content})
    return artifact.report
