"""A loop that stops early and keeps a record of each step, in operations that every converter takes."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor

# No converter writes to a buffer in place, so one buffer would make the time quadratic in the length.
# Nested loops each fill a buffer of at most this many entries.
_ENTRIES = 64


def record_steps(
    advance: Callable[[Tensor, Any], tuple[Any, Tensor]],
    unfinished: Callable[[Any], Tensor],
    carry: Any,
    blank: Tensor,
    limit: Tensor,
    capacity: int,
) -> tuple[Tensor, Any, Tensor]:
    """Runs `carry, record = advance(t, carry)` while `unfinished(carry)`, at most `limit` times.

    A record is an int32 vector shaped like the zeros `blank`. Returns the number of steps taken, the last
    carry, and the records, [capacity, width], with zeros for the steps not taken.
    """

    def fill(t: Tensor, carry: Any, sizes: Sequence[int]) -> tuple[Tensor, Any, Tensor]:
        if not sizes:
            carry, record = advance(t, carry)
            return t + 1, carry, record
        places = _numbers(sizes[0], *[1] * len(sizes))

        def going(place: Tensor, t: Tensor, carry: Any, kept: Tensor) -> Tensor:
            return (place < sizes[0]) & (t < limit) & unfinished(carry)

        def body(place: Tensor, t: Tensor, carry: Any, kept: Tensor) -> tuple:
            t, carry, record = fill(t, carry, sizes[1:])
            return place + 1, t, carry, kept + ops.cast(ops.equal(places, place), "int32") * record

        empty = ops.zeros((*sizes, ops.shape(blank)[0]), "int32")
        return ops.while_loop(going, body, (ops.zeros((), "int32"), t, carry, empty))[1:]

    sizes = [capacity]
    while sizes[0] > _ENTRIES:
        sizes[:1] = -(-sizes[0] // _ENTRIES), _ENTRIES
    steps, carry, records = fill(ops.zeros((), "int32"), carry, sizes)
    return steps, carry, ops.reshape(records, (int(np.prod(sizes)), -1))[:capacity]


def pick(values: Tensor, columns: Tensor) -> Tensor:
    """values[row, columns[row, k]]. `take_along_axis` would put int64 and broadcasts in an exported loop."""
    rows = ops.arange(ops.shape(values)[0], dtype="int32")
    return ops.take(ops.reshape(values, (-1,)), ops.expand_dims(rows, 1) * values.shape[1] + columns, axis=0)


def take_rows(tree: Any, rows: Tensor) -> Any:
    return keras.tree.map_structure(lambda value: ops.take(value, rows, axis=0), tree)


def repeat_rows(tree: Any, copies: int) -> Any:
    """Each row `copies` times over, with the copies next to each other."""
    if copies == 1:
        return tree
    batch = ops.shape(keras.tree.flatten(tree)[0])[0]
    return take_rows(tree, ops.arange(batch * copies, dtype="int32") // copies)


def _numbers(*shape: int) -> Tensor:
    return ops.convert_to_tensor(np.arange(shape[0], dtype="int32").reshape(shape))
