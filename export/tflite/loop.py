"""The loop over time, shaped for TFLite's interpreter.

Its `WHILE` costs a microsecond an iteration, and copies every tensor that the body changes, outputs included.
So an iteration takes a chunk of steps, which XNNPACK runs as one piece, and the loops are nested, so that the
buffer which is copied often is small. No shape inside a loop depends on a value: that would have the
interpreter plan its memory again at each iteration, where otherwise it does so each time a loop starts.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor, map_tensors, select, swap_time_and_batch, tensors_of, with_tensors
from kseq.cells import Cell
from kseq.engine import Job, Operands, Result, plain
from kseq.export.tflite.step import Stepper
from kseq.export.trace.graph import sizes_of
from kseq.private.tensorflow import dynamic_update_slice

_LONGEST_CHUNK = 8
_CACHE_BYTES = 600_000  # For the copies of the weights that XNNPACK keeps, one for each step of a chunk
_SMALLEST_BLOCK = 16

Project = Callable[[Any], Any]
# visit(index, carried) -> (carried, pieces of output), on flat lists of tensors.
Visit = Callable[[Tensor, list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _same(frames: Any) -> Any:
    return frames


def unrolled(job: Job, operands: Operands, projects_by_step: bool) -> Result:
    """No loop at all, for a fixed length. Masks select, which is exact in integers too."""

    def scan(
        step: plain.ScanStep, carry: Any, frames: Any, reverse: bool, project: Project = _same
    ) -> tuple[Any, Any]:
        if projects_by_step:
            return plain.unrolled(lambda state, frame: step(state, project(frame)), carry, frames, reverse)
        return plain.unrolled(step, carry, project(frames), reverse)

    return _run(job, operands, scan, blend=False)


def looped(job: Job, operands: Operands) -> Result:
    own = isinstance(job.cell, Cell)
    cell_weights = getattr(job.cell, "weights", ())
    weights = [*operands.weights.recurrent, *operands.own_weights] if own else cell_weights
    size = 4 * sum(math.prod(weight.shape) for weight in weights)
    chunk = max(1, min(_LONGEST_CHUNK, _CACHE_BYTES // max(size, 1)))
    return _run(job, operands, functools.partial(_scan, chunk=chunk), blend=True)


def _run(job: Job, operands: Operands, scan: Callable[..., tuple[Any, Any]], blend: bool) -> Result:
    if not isinstance(job.cell, Cell):
        return plain.run(job, operands, scan)
    stepper = Stepper(job, operands, blend)
    if operands.x.shape[1] == 1:
        frame = map_tensors(lambda value: tf.reshape(value, [-1, value.shape[2]]), stepper.frames)
        state, output = stepper.step(tuple(operands.state), stepper.project(frame))
        outputs = None if output is None else tf.reshape(output, [-1, 1, output.shape[1]])
    else:
        frames = swap_time_and_batch(stepper.frames)
        state, outputs = scan(
            stepper.step, tuple(operands.state), frames, job.reverse, project=stepper.project
        )
        outputs = swap_time_and_batch(outputs)
    return Result(select(operands.mask if job.zero_masked else None, outputs), state)


def _scan(
    step: plain.ScanStep, carry: Any, frames: Any, reverse: bool, chunk: int, project: Project = _same
) -> tuple[Any, Any]:
    """A `plain.Scan` of `project(frames)`, in iterations of `chunk` steps and then of single steps."""
    first = tensors_of(frames)[0]
    length, batch = sizes_of(first)[:2]
    if isinstance(length, int) and length <= 2 * chunk:
        return plain.unrolled(step, carry, project(frames), reverse)
    whole, left = (length // chunk, length % chunk) if chunk > 1 else (length, 0)
    has_rest = not isinstance(left, int) or left > 0
    count = whole + 1 if has_rest else whole

    def in_chunks(value: Tensor) -> Tensor:
        value = tf.reverse(value, [0]) if reverse else value
        if has_rest:  # To a last, short chunk, even if it is empty: an empty tensor cannot be indexed.
            value = tf.pad(value, [[0, chunk - left], *[[0, 0]] * (len(value.shape) - 1)])
        return tf.reshape(value, [count, chunk, *sizes_of(value)[1:]])

    chunks = project(map_tensors(in_chunks, frames))
    _, kept = step(carry, map_tensors(lambda value: value[0, 0], chunks))  # For its shapes only.

    def blanks(steps: Tensor) -> list[Tensor]:
        return [tf.zeros([steps, batch, *value.shape[1:]], value.dtype) for value in tensors_of(kept)]

    def visit_chunk(index: Tensor, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new, values = plain.unrolled(step, with_tensors(carry, carried), _taken(chunks, index), False)
        return tensors_of(new), tensors_of(values)

    def visit_step(index: Tensor, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new, values = step(with_tensors(carry, carried), _taken(rest, index))
        return tensors_of(new), [tf.stack([value]) for value in tensors_of(values)]

    spans = _spans(count) if tensors_of(kept) else [1, count]
    levels = [(span, span * chunk, blanks(total * chunk)) for span, total in itertools.pairwise(spans)]
    carried, buffers = _nest(visit_chunk, 0, whole, levels, tensors_of(carry))
    if has_rest:
        rest = _taken(chunks, whole)
        carried, tails = _nest(visit_step, 0, left, [(1, 1, blanks(chunk))], carried)
        buffers = [
            _placed(b, tail, _corner(b, whole * chunk)) for b, tail in zip(buffers, tails, strict=True)
        ]
    outputs = [tf.ensure_shape(buffer[:length], [first.shape[0], *buffer.shape[1:]]) for buffer in buffers]
    outputs = [tf.reverse(value, [0]) if reverse else value for value in outputs]
    return with_tensors(carry, carried), with_tensors(kept, outputs)


def _spans(count: Tensor) -> list[Tensor]:
    """How many chunks one iteration covers, at each level from the innermost; then, all levels together.

    The outermost buffer is the dearest to copy, so its loop gets fewer iterations than the cube root.
    """
    known = isinstance(count, int)
    least = min if known else tf.minimum
    root = (
        int(count ** (1 / 3) * 1.5)
        if known
        else tf.cast(tf.cast(count, tf.float32) ** (1 / 3) * 1.5, tf.int32)
    )
    block = (max if known else tf.maximum)(root, _SMALLEST_BLOCK)
    inner = least(block, count)
    middle = inner * least(block, (count + inner - 1) // inner)
    spans = [1, inner, middle, middle * ((count + middle - 1) // middle)]
    return list(dict.fromkeys(spans)) if known else spans


def _nest(
    visit: Visit,
    start: Tensor,
    stop: Tensor,
    levels: Sequence[tuple[Tensor, Tensor, list[Tensor]]],
    carried: list[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """Visits each index from `start` to `stop`, and gathers the pieces, in one `WHILE` for each level.

    A level has the indices and the rows of output that an iteration covers, and its empty buffers.
    """
    *inner, (stride, rows, buffers) = levels
    moves = [_corner(buffer, rows) for buffer in buffers]

    def body(
        index: Tensor, carried: list[Tensor], buffers: list[Tensor], corners: list[Tensor]
    ) -> tuple[Any, ...]:
        following = index + stride
        new, pieces = (
            _nest(visit, index, tf.minimum(following, stop), inner, carried)
            if inner
            else visit(index, carried)
        )
        return (
            following,
            [tf.ensure_shape(value, old.shape) for value, old in zip(new, carried, strict=True)],
            list(map(_placed, buffers, pieces, corners)),
            [corner + move for corner, move in zip(corners, moves, strict=True)],
        )

    corners = [_corner(buffer, 0) for buffer in buffers]
    return tf.while_loop(lambda index, *_: index < stop, body, (start, carried, buffers, corners))[1:3]


def _corner(buffer: Tensor, row: Tensor) -> Tensor:
    return row * tf.constant([1] + [0] * (len(buffer.shape) - 1))


def _placed(buffer: Tensor, piece: Tensor, corner: Tensor) -> Tensor:
    return tf.ensure_shape(dynamic_update_slice(buffer, piece, corner), buffer.shape)


def _taken(tree: Any, index: Tensor) -> Any:
    return map_tensors(lambda value: tf.gather(value, index), tree)
