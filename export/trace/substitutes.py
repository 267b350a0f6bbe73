"""Common operations that the converters refuse or get wrong, traced as others that they take."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.private.keras import ARGMAX, ARGMIN
from kseq.private.patching import Replacements
from kseq.private.tensorflow import INDEXING


def _place_of(
    find: Callable[..., Tensor], original: Any, x: Tensor, axis: int | None = None, keepdims: bool = False
) -> Tensor:
    """Keras reads sign bits to order 0.0 and −0.0, which neither format can."""
    x = tf.convert_to_tensor(x)
    place = find(tf.reshape(x, [-1]) if axis is None else x, axis or 0, output_type=tf.int32)
    if not keepdims:
        return place
    return tf.reshape(place, [1] * len(x.shape)) if axis is None else tf.expand_dims(place, axis)


def _index(original: Callable[..., Tensor], tensor: Tensor, index: Any, *more: Any) -> Tensor:
    """TFLite slices a tensor of unknown size only without `None` and `...`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    simple = all(
        p is None or p is Ellipsis or isinstance(p, slice | int) or getattr(p, "shape", None) == ()
        for p in parts
    )
    if not simple or tensor.shape.rank is None or not any(p is None or p is Ellipsis for p in parts):
        return original(tensor, index, *more)
    rest = [slice(None)] * (tensor.shape.rank - sum(p is not None and p is not Ellipsis for p in parts))
    parts = [piece for part in parts for piece in (rest if part is Ellipsis else [part])]
    taken = [part for part in parts if part is not None]
    if not all(isinstance(part, slice) and part.start is part.stop is part.step is None for part in taken):
        tensor = original(tensor, tuple(taken), *more)
    for axis, part in enumerate(part for part in parts if part is None or isinstance(part, slice)):
        tensor = tf.expand_dims(tensor, axis) if part is None else tensor
    return tensor


def _bias_add(
    original: Callable[..., Tensor], x: Tensor, bias: Tensor, data_format: Any = None, name: Any = None
) -> Tensor:
    """Keras adds one row of one channel as a bias along time, which TFLite's converter cannot."""
    if not (data_format or "").startswith("NC"):
        return original(x, bias, data_format, name)
    return x + tf.reshape(bias, [-1, *[1] * (len(x.shape) - 2)])


REPLACEMENTS: Replacements = {
    (tf.nn, "bias_add"): _bias_add,
    INDEXING: _index,
    ARGMAX: functools.partial(_place_of, tf.argmax),
    ARGMIN: functools.partial(_place_of, tf.argmin),
}
