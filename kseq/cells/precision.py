"""Keeps all that a step computes at float32 or wider, so that a state can gather small changes."""

import contextlib
from collections.abc import Iterator

import keras


def state_dtype(compute_dtype: str) -> str:
    return "float64" if compute_dtype == "float64" else "float32"


def compute_in(layer: keras.layers.Layer, dtype: str) -> None:
    """Makes a layer inside a step compute in `dtype`, unless it has weights of another type already."""
    floats = [w for w in layer.weights if keras.backend.is_float_dtype(w.dtype)]
    if layer.compute_dtype != dtype and all(weight.dtype == dtype for weight in floats):
        layer.dtype_policy = dtype


@contextlib.contextmanager
def default_policy(dtype: str) -> Iterator[None]:
    """Layers made within this block, on this thread, compute in `dtype`."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
