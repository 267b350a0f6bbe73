"""Builds files from a model of another backend. The converters read TensorFlow, so the child loads a copy."""

import dataclasses
import functools
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import keras

from kseq.export.errors import as_export_error
from kseq.export.options import Options
from kseq.export.runtime.worker import isolated
from kseq.export.trace.subject import Build, Subject
from kseq.private.keras import DUMP_LAMBDA, LOAD_LAMBDA, layers_in
from kseq.private.patching import Replacements, redirect
from kseq.streaming import framing

_FAILURE = "The model could not be copied to TensorFlow, whose converters make the file: "
# Keras saves a lambda's code without the globals that it reads.
_WHOLE_LAMBDAS: Replacements = {
    DUMP_LAMBDA: lambda _, function: (cloudpickle.dumps(function).hex(), None, None),
    LOAD_LAMBDA: lambda _, code, **__: cloudpickle.loads(
        bytes.fromhex(code if isinstance(code, str) else code[0])
    ),
}


def on_tensorflow(build: Build) -> Build:
    return build if keras.backend.backend() == "tensorflow" else functools.partial(_from_copy, build)


def _from_copy(build: Build, subject: Subject) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.keras")
        with as_export_error(_FAILURE), redirect(_WHOLE_LAMBDAS):
            keras.saving.save_model(subject.given, saved)
            code = _code_of(subject.given, saved)
        options = dataclasses.replace(subject.options, calibration=None)
        names = [port.name for port in subject.inputs]
        return isolated(_build, build, saved, code, sys.path, options, names, subject.probe)


def _code_of(model: Any, saved: Path) -> bytes:
    """The user's classes and functions as they are now, whatever their files hold or the child has seen."""
    with zipfile.ZipFile(saved) as archive:
        config = archive.read("config.json").decode()
    objects = {name: value for name, value in keras.saving.get_custom_objects().items() if name in config}
    objects |= {keras.saving.get_registered_name(type(layer)): type(layer) for layer in layers_in(model)}
    bases = [base for value in objects.values() for base in getattr(value, "__mro__", [value])]
    modules = {sys.modules.get(base.__module__) for base in bases}
    own = [module for module in modules if module and _is_the_users(module)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(objects)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _build(
    build: Build,
    saved: Path,
    code: bytes,
    folders: list[str],
    options: Options,
    names: list[str],
    probe: Sequence[str],
) -> bytes:
    sys.path[:], known = folders, set(sys.modules)
    try:
        with as_export_error(_FAILURE), redirect(_WHOLE_LAMBDAS):
            # The file was written a moment ago from the live model, so a Lambda in it is the caller's own.
            model = keras.saving.load_model(saved, cloudpickle.loads(code), compile=False, safe_mode=False)
        with framing.as_on_jax():
            return build(Subject(model, options, names).probed(probe))
    finally:
        for name in set(sys.modules) - known:  # They may have changed by the next export.
            if _is_the_users(sys.modules[name]):
                del sys.modules[name]


def _is_the_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    installed = file and ("site-packages" in file or file.startswith(sysconfig.get_path("stdlib")))
    return bool(file) and not installed and module.__name__.partition(".")[0] != "kseq"
