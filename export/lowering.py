"""Common operations that the converters refuse or get wrong, traced as others that they take."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kseq.arguments import Tensor
from kseq.redirect import Replacements, defined


def replacements() -> Replacements:
    return {defined(tf.Tensor, "__getitem__"): _index}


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
