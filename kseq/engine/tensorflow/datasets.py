"""What the models need of `tf.data`, which is TensorFlow's on every backend."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor


def ids_in_graph(encode: Callable[[Any], Any], texts: Tensor) -> Tensor:
    """Rows of ids from a function of an array of texts."""
    return tf.ensure_shape(tf.numpy_function(encode, [texts], tf.int32, stateful=False), (None, None))


def mapped(dataset: Any, function: Callable[..., Any]) -> Any:
    return dataset.map(tf.autograph.experimental.do_not_convert(function))


def resumed(dataset: Any, first: Sequence[Any], rest: Iterator[Any]) -> Any:
    """`dataset`, of which an iterator has given the `first` elements. Its source may give them only once."""
    if dataset.cardinality() >= 0:
        return dataset
    is_used = False

    def one_pass() -> Iterator[Any]:
        nonlocal is_used
        if is_used:
            yield from dataset
            return
        yield from first
        is_used = True  # Only now, since Keras may look at a few elements and start again.
        yield from rest

    return tf.data.Dataset.from_generator(one_pass, output_signature=dataset.element_spec).prefetch(2)
