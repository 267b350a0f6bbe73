"""The control flow and differentiation that the engine needs and Keras's operations do not offer."""

from typing import Any

import tensorflow as tf

from kseq.arguments import Tensor
from kseq.engine.job import map_tensors
from kseq.engine.passes import tensors_of, with_tensors

eagerly = tf.init_scope


def require_batch(x: Tensor, size: int, message: str) -> Tensor:
    with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(x)[0], size, message)]):
        return tf.ensure_shape(tf.identity(x), [size, *x.shape[1:]])  # XLA drops assertions, but not this.


def scan(step: Any, carry: Any, frames: Any, reverse: bool, steps: Tensor | None = None) -> tuple[Any, Any]:
    """A `plain.Scan`. With `steps`, only that many of the first frames are visited; compiled code only."""
    sequences = tensors_of(frames)
    length = sequences[0].shape[0] if sequences[0].shape[0] is not None else tf.shape(sequences[0])[0]
    count = length if steps is None else steps
    blank = map_tensors(lambda value: tf.zeros(tf.shape(value)[1:], value.dtype), frames)
    blank = map_tensors(lambda zeros, value: tf.ensure_shape(zeros, value.shape[1:]), blank, frames)
    kept = step(carry, blank)[1]  # For its structure and shapes. A graph prunes the work.
    arrays = [tf.TensorArray(value.dtype, length, element_shape=value.shape) for value in tensors_of(kept)]
    if (
        steps is None
    ):  # The gradient of an indexed read would be as large as the whole sequence, at every step.
        readers = [
            tf.TensorArray(s.dtype, length, element_shape=s.shape[1:]).unstack(s).read for s in sequences
        ]
    else:
        readers = [sequence.__getitem__ for sequence in sequences]

    def body(i: Tensor, carried: list[Tensor], arrays: list[tf.TensorArray]) -> tuple:
        t = count - 1 - i if reverse else i
        new, values = step(with_tensors(carry, carried), with_tensors(frames, [read(t) for read in readers]))
        new = [tf.ensure_shape(value, old.shape) for value, old in zip(tensors_of(new), carried, strict=True)]
        return (
            i + 1,
            new,
            [array.write(t, value) for array, value in zip(arrays, tensors_of(values), strict=True)],
        )

    start = tf.constant(0), tensors_of(carry), arrays
    _, carried, arrays = tf.while_loop(lambda i, *_: i < count, body, start, maximum_iterations=length)
    stacked = [
        tf.ensure_shape(
            tf.reshape(array.stack(), tf.concat([[length], tf.shape(like)], 0)),
            [sequences[0].shape[0], *like.shape],
        )
        if tf.executing_eagerly() or not like.shape.is_fully_defined()
        else array.stack()
        for array, like in zip(arrays, tensors_of(kept), strict=True)
    ]
    return with_tensors(carry, carried), with_tensors(kept, stacked)
