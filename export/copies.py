"""Exports a model of another backend. The converters read TensorFlow graphs, so the child loads a copy."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from kseq.export.errors import ExportError, as_export_error
from kseq.export.options import Options
from kseq.export.report import Artifact
from kseq.export.runtime.worker import isolated
from kseq.private.keras import layers_in

Build = Callable[[Any, Options], Artifact]


def build_from_copy(build: Build, model: Any, options: Options) -> Artifact:
    classes = {keras.saving.get_registered_name(type(layer)): type(layer) for layer in layers_in(model)}
    if local := [
        kind.__name__
        for kind in classes.values()
        if kind.__module__ == "__main__" or "<" in kind.__qualname__
    ]:
        raise ExportError(
            f"On {keras.backend.backend()}, a model is exported by a TensorFlow process that must import its "
            f"classes, and {', '.join(local)} cannot be imported. Define them at the top level of a module, "
            "or run this script with KERAS_BACKEND=tensorflow."
        )
    if isinstance(options.calibration, Iterator):
        options = dataclasses.replace(options, calibration=list(options.calibration))
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.keras")
        with as_export_error("The model could not be copied to TensorFlow: "):
            keras.saving.save_model(model, saved)
        return isolated(_build, build, saved, classes, options)


def _build(build: Build, saved: Path, classes: dict[str, type], options: Options) -> Artifact:
    with as_export_error("The model could not be copied to TensorFlow: "):
        model = keras.saving.load_model(saved, classes, compile=False)
    return build(model, options)
