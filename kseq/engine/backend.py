"""Finds the part of the engine that belongs to Keras's backend, and imports it when first needed.

A backend's module has `run_all(jobs, operands, requested)`, `scan(step, carry, frames, reverse)`, `eagerly()`,
`gradients(function, tensors)` and
`require_batch(x, size, message)`.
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
