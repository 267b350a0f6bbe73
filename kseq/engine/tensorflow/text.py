"""Text in `tf.data`, which is TensorFlow's on every backend."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor


def ids_in_graph(encode: Callable[[Any], Any], texts: Tensor) -> Tensor:
    """Rows of ids from a function of an array of texts."""
    return tf.ensure_shape(tf.numpy_function(encode, [texts], tf.int32, stateful=False), (None, None))


def mapped(dataset: Any, function: Callable[..., Any]) -> Any:
    return dataset.map(tf.autograph.experimental.do_not_convert(function))
