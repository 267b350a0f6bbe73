"""Finds the part of the engine that belongs to Keras's backend, and imports it when first needed.

A backend's module has `run_all`, which picks a path for each job, and the control flow and differentiation
that the shared code is written in. `tensorflow/primitives.py` describes those.
"""

import importlib
from types import ModuleType

import keras


def backend() -> ModuleType:
    name = keras.backend.backend()
    if name not in ("tensorflow", "jax"):
        raise RuntimeError(
            f'kseq runs on TensorFlow or JAX, not {name}. Set KERAS_BACKEND to "tensorflow" or "jax".'
        )
    return importlib.import_module(f"kseq.engine.{name}")
