"""The loop over time, shaped for TFLite's interpreter.

Its `WHILE` costs a little for each iteration, and copies every tensor that the body changes, outputs
included. So an iteration takes several steps, which XNNPACK runs as one piece, and the loops are nested, so
that the buffer which is copied often is small. No shape inside a loop depends on a value: that would have the
interpreter plan its memory again at each iteration.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

from kseq.arguments import Tensor
from kseq.engine import Job, Operands, Result, plain
from kseq.engine.job import map_tensors
from kseq.engine.tensorflow.primitives import tensors_of, with_tensors

CHUNK = 8
_LEVELS = 3
_SMALLEST_BLOCK = 8

# visit(index, carry) -> (carry, pieces), on flat lists of tensors.
Visit = Callable[[Tensor, list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def unrolled(job: Job, operands: Operands) -> Result:
    """No loop at all, for a fixed length."""
    return plain.run(job, operands, plain.unrolled)


def looped(job: Job, operands: Operands) -> Result:
    return plain.run(job, operands, _scan)


def _scan(step: plain.Step, carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
    first = tensors_of(frames)[0]
    if first.shape[0] is not None and first.shape[0] <= 2 * CHUNK:
        return plain.unrolled(step, carry, frames, reverse)
    if reverse:
        carry, kept = _scan(step, carry, _flipped(frames), False)
        return carry, _flipped(kept)
    length = _sizes(first)[0]
    whole = length // CHUNK

    def in_chunks(value: Tensor) -> Tensor:  # The last chunk is the short one, and so never is there none.
        padding = [[0, CHUNK - length % CHUNK], *[[0, 0]] * (len(value.shape) - 1)]
        return tf.reshape(tf.pad(value, padding), [whole + 1, CHUNK, *_sizes(value)[1:]])

    chunks = map_tensors(in_chunks, frames)
    kept = step(carry, map_tensors(lambda value: value[0], frames))[1]  # For its shapes. The work is pruned.
    shapes = [[*_sizes(first)[1:2], *value.shape[1:]] for value in tensors_of(kept)]
    dtypes = [value.dtype for value in tensors_of(kept)]

    def visit_chunk(index: Tensor, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        chunk = map_tensors(lambda value: tf.gather(value, index), chunks)
        new, values = plain.unrolled(step, with_tensors(carry, carried), chunk, False)
        return tensors_of(new), tensors_of(values)

    rest = map_tensors(lambda value: tf.gather(value, whole), chunks)

    def visit_step(index: Tensor, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new, values = step(
            with_tensors(carry, carried), map_tensors(lambda value: tf.gather(value, index), rest)
        )
        return tensors_of(new), [value[None] for value in tensors_of(values)]

    def blanks(steps: Tensor) -> list[Tensor]:
        return [tf.zeros([steps, *shape], dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    spans = _spans(whole + 1) if shapes else [1, whole + 1]
    carried, buffers = _nest(
        visit_chunk, 0, whole, spans, [blanks(span * CHUNK) for span in spans[1:]], tensors_of(carry)
    )
    if not isinstance(length, int) or length % CHUNK:
        carried, tails = _loop(visit_step, 0, length % CHUNK, 1, 1, carried, blanks(CHUNK))
        buffers = [_placed(buffer, tail, whole * CHUNK) for buffer, tail in zip(buffers, tails, strict=True)]
    outputs = [tf.ensure_shape(buffer[:length], [first.shape[0], *buffer.shape[1:]]) for buffer in buffers]
    return with_tensors(carry, carried), with_tensors(kept, outputs)


def _spans(count: Tensor) -> list[Tensor]:
    """How many chunks one iteration covers, at each level from the innermost, and then all levels together."""
    known = isinstance(count, int)
    root = tf.cast(tf.cast(count, tf.float32) ** (1 / _LEVELS), tf.int32) + 1
    block = (
        max(int(count ** (1 / _LEVELS)) + 1, _SMALLEST_BLOCK) if known else tf.maximum(root, _SMALLEST_BLOCK)
    )
    spans = [1]
    for _ in range(_LEVELS):
        needed = (count + spans[-1] - 1) // spans[-1]
        spans.append(spans[-1] * (min if known else tf.minimum)(block, needed))
        if known and spans[-1] >= count:
            break
    return spans


def _nest(
    visit: Visit,
    start: Tensor,
    stop: Tensor,
    spans: Sequence[Tensor],
    blanks: Sequence[list[Tensor]],
    carried: list[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """Visits the chunks from `start` to `stop`, and gathers their pieces in buffers like the last of `blanks`."""

    def visit_block(index: Tensor, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return _nest(visit, index, tf.minimum(index + spans[-2], stop), spans[:-1], blanks[:-1], carried)

    return _loop(visit_block if len(spans) > 2 else visit, start, stop, spans[-2], CHUNK, carried, blanks[-1])


def _loop(
    visit: Visit,
    start: Tensor,
    stop: Tensor,
    stride: Tensor,
    steps: int,
    carried: list[Tensor],
    buffers: list[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """One `WHILE`. Each unit of its index stands for `steps` rows of the buffers."""

    def body(index: Tensor, carried: list[Tensor], buffers: list[Tensor]) -> tuple[Any, ...]:
        new, pieces = visit(index, carried)
        new = [tf.ensure_shape(value, old.shape) for value, old in zip(new, carried, strict=True)]
        at = (index - start) * steps
        return index + stride, new, [_placed(b, piece, at) for b, piece in zip(buffers, pieces, strict=True)]

    _, carried, buffers = tf.while_loop(lambda index, *_: index < stop, body, (start, carried, buffers))
    return carried, buffers


def _placed(buffer: Tensor, piece: Tensor, at: Tensor) -> Tensor:
    corner = at * tf.constant([1] + [0] * (len(buffer.shape) - 1))
    return tf.ensure_shape(dynamic_update_slice(buffer, piece, corner), buffer.shape)


def _sizes(value: Tensor) -> list[Tensor]:
    return [tf.shape(value)[axis] if size is None else size for axis, size in enumerate(value.shape)]


def _flipped(tree: Any) -> Any:
    return map_tensors(lambda value: tf.reverse(value, [0]), tree)
