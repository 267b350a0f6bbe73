"""Pads a batch to the next of a few sizes, so that XLA compiles for few shapes.

Sizes are worked out in Python where they are known, and otherwise on the CPU. On a GPU, every operation that
needs one would have to wait for it to be copied back.
"""

import bisect
from collections.abc import Sequence

import tensorflow as tf

from kseq.base.trees import Tensor, map_tensors
from kseq.engine.job import Operands

# Padded rows cost as much as real ones, and a model sees few batch sizes. Padded steps cost little.
_BATCHES = [*range(4), *(quarters << power for power in range(28) for quarters in range(4, 8))]
_LENGTHS = [halves << power for power in range(3, 29) for halves in (2, 3)]


class Padding:
    """Brings tensors to the sizes that `x` rounds up to, and back. `bound` is the true length."""

    def __init__(self, x: Tensor, rows: bool = True) -> None:
        self._shape, self._batch, self._steps = x.shape, _size(x, 0), _size(x, 1)
        with tf.device("CPU"):
            self.bound = tf.convert_to_tensor(self._steps)
            self._extra_rows = _rounded_up(self._batch, _BATCHES) - self._batch if rows else 0
            self._extra_steps = _rounded_up(self._steps, _LENGTHS) - self._steps

    def operands(self, given: Operands) -> Operands:
        sequences = map_tensors(self._with_rows, (given.x, given.mask, given.noise))
        x, mask, noise = map_tensors(self._with_checked_steps, sequences)
        state, constants, dropout = map_tensors(
            self._with_rows, (given.state, given.constants, given.dropout)
        )
        return given._replace(x=x, mask=mask, noise=noise, state=state, constants=constants, dropout=dropout)

    def with_zero_rows(self, rows: Tensor) -> Tensor:
        return _padded(rows, 0, self._extra_rows)

    def with_steps(self, sequence: Tensor) -> Tensor:
        return _padded(sequence, 1, self._extra_steps)

    def cut(self, rows: Tensor) -> Tensor:
        rows = rows if _is_zero(self._extra_rows) else rows[: self._batch]
        return tf.ensure_shape(rows, [self._shape[0], *rows.shape[1:]])

    def cut_sequence(self, sequence: Tensor) -> Tensor:
        if not (_is_zero(self._extra_rows) and _is_zero(self._extra_steps)):
            sequence = sequence[: self._batch, : self._steps]
        return tf.ensure_shape(sequence, [*self._shape[:2], sequence.shape[2]])

    def _with_checked_steps(self, sequence: Tensor) -> Tensor:
        return self.with_steps(_checked(sequence, 1, self._steps))

    def _with_rows(self, rows: Tensor) -> Tensor:
        """Repeats the last row. A row of zeros could give a NaN, which would reach the weights' gradients."""
        rows = _checked(rows, 0, self._batch)
        if _is_zero(self._extra_rows):
            return rows
        with tf.device("CPU"):
            sources = tf.minimum(tf.range(self._batch + self._extra_rows), self._batch - 1)
        return tf.gather(rows, sources)


def _size(tensor: Tensor, axis: int) -> int | Tensor:
    return tf.shape(tensor)[axis] if tensor.shape[axis] is None else tensor.shape[axis]


def _is_zero(size: int | Tensor) -> bool:
    return isinstance(size, int) and not size


def _checked(tensor: Tensor, axis: int, size: int | Tensor) -> Tensor:
    """Padding must not hide that sizes disagree."""
    found = _size(tensor, axis)
    if isinstance(found, int) and isinstance(size, int) and found == size:
        return tensor
    message = (
        "The sequences, `mask`, `initial_state` and `constants` of a recurrent layer must have one batch "
        "size, and the mask the sequences' length."
    )
    with tf.device("CPU"):
        check = tf.debugging.assert_equal(found, size, message)
    with tf.control_dependencies([check]):
        return tf.identity(tensor)


def _padded(tensor: Tensor, axis: int, extra: int | Tensor) -> Tensor:
    if _is_zero(extra):
        return tensor
    padded = tf.pad(tensor, [[0, extra if other == axis else 0] for other in range(tensor.shape.rank)])
    return tf.ensure_shape(padded, [*tensor.shape[:axis], None, *tensor.shape[axis + 1 :]])


def _rounded_up(size: int | Tensor, sizes: Sequence[int]) -> int | Tensor:
    if isinstance(size, int):
        return sizes[bisect.bisect_left(sizes, size)]
    return tf.gather(sizes, tf.searchsorted(sizes, [size])[0])
