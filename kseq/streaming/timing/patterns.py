"""Tensors that are made of positions and constants alone: a count of frames, or attention's mask."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from kseq.streaming.graph.nodes import Axes, TracedOp, TracedValue
from kseq.streaming.timing import running
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.sizing import TIED_TO_LENGTH, reshaped
from kseq.streaming.timing.values import Pattern, PendingPad, Streamed, Timed, Whole

LONGEST_LAG = 2**15
LAGS = np.arange(-LONGEST_LAG, LONGEST_LAG + 1, dtype=float)
MOVES = "broadcast", "reshape", "transpose", "slice"
_COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
_OF_NUMPY = {
    *_COMPARISONS,
    *("add", "subtract", "multiply", "divide", "negative", "abs", "sign", "square", "exp", "floor"),
    *("maximum", "minimum", "floor_divide", "mod", "logical_and", "logical_or", "logical_not", "where"),
}
_LARGEST_KNOWN = 2**22


def computed(node: TracedOp, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """What an operation on each entry gives, in float64. None if NumPy does not have it."""
    dtype = node.outputs[0].dtype
    if node.role == "cast":
        return (
            np.sign(np.abs(arrays[0]))
            if dtype == "bool"
            else np.trunc(arrays[0])
            if "int" in dtype
            else arrays[0]
        )
    if node.role not in _OF_NUMPY or "uint" in dtype:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(getattr(np, node.role)(*arrays), float)


def known_result(node: TracedOp, operands: Sequence[Whole], most: int) -> np.ndarray | None:
    """`Whole.known` of a result, if it has at most so many entries."""
    arrays, sizes = [x.known for x in operands if x.known is not None], node.outputs[0].sizes
    if node.role == "positions" and (sizes[node.options["axis"]] <= most).all():
        count = sizes[axis := node.options["axis"], 0]
        values = node.options["start"] + node.options["step"] * np.arange(count, dtype=float)
        return values.reshape([count if each == axis else 1 for each in range(len(sizes))])
    if node.axes is None or not arrays or len(arrays) < len(operands):
        return None
    if node.role in MOVES:
        return _moved(arrays[0], node.axes[0], len(sizes))
    if (
        node.role == "cumsum"
        and not node.options.get("exclusive")
        and sizes[axis := node.axes[0].index(-1)].max() <= most
    ):
        return np.cumsum(
            arrays[0] * np.ones([size if a == axis else 1 for a, size in enumerate(sizes[:, 0])]), axis
        )
    is_small = node.role in _OF_NUMPY and np.broadcast(*arrays).size <= most
    return computed(node, arrays) if is_small or node.role == "cast" else None


def most_known(chunk: Chunk) -> int:
    """Only a model of one length can hold its positions in constants."""
    return _LARGEST_KNOWN if chunk.sizing.is_fixed else 1


def _moved(array: np.ndarray, axes: Axes, rank: int) -> np.ndarray | None:
    targets = [target for target, size in zip(axes, array.shape, strict=True) if size > 1]
    if min(targets, default=0) < 0:
        return None
    others = tuple(axis for axis in range(rank) if axis not in targets)
    return np.expand_dims(np.squeeze(array).transpose(np.argsort(targets)), others)


def recognized(x: Whole, value: TracedValue) -> Pattern | None:
    """The pattern in a constant of a model of one length: a ramp, or a matrix that is alike on diagonals."""
    if x.known is None:
        return None
    axes, array = (
        tuple(a for a, size in enumerate(x.known.shape) if size > 1),
        np.squeeze(x.known).astype(float),
    )
    if array.ndim == 1 and np.ptp(np.diff(array)) == 0:
        return Pattern(value, axes, array[0], array[1] - array[0])
    if array.ndim != 2 or len(array) != array.shape[1] or (array[1:, 1:] != array[:-1, :-1]).any():
        return None
    lags = np.clip(LAGS, 1 - len(array), len(array) - 1).astype(int)
    return Pattern(value, axes, array[np.maximum(-lags, 0), np.maximum(lags, 0)])


def turned(table: np.ndarray) -> np.ndarray:
    """For the two axes in the other order."""
    return table[::-1] if np.ndim(table) else table


def oriented(x: Pattern, targets: Sequence[int], axes: Sequence[int]) -> tuple[np.ndarray, float]:
    """The table and the drift of `x` within a result whose time axes are `axes`. Its own become `targets`."""
    if targets[0] == axes[0]:
        return x.table, x.drift
    return (turned(x.table) + x.drift * LAGS if x.drift else turned(x.table)), x.drift


def combined(node: TracedOp, operands: Sequence[Streamed], axes: tuple[int, ...]) -> Pattern | None:
    """The result, whose time axes are `axes`, if that is a pattern too."""
    if node.role == "positions":
        axis, start = node.options["axis"], np.asarray(node.options["start"], float)
        ramp = Pattern(node.outputs[0], (axis,), start, node.options["step"])
        return Pattern(node.outputs[0], axes, *oriented(ramp, [axis], axes)) if axis in axes else None
    terms = []
    for x, mapping in zip(operands, node.axes or (), strict=True):
        if isinstance(x, Pattern):
            terms.append(oriented(x, [mapping[axis] for axis in x.axes], axes))
        elif isinstance(x, Whole) and x.number is not None:
            terms.append((np.asarray(x.number), 0.0))
        else:
            return None
    tables, drifts = zip(*terms, strict=True)
    constants = [float(table) for table, drift in terms if not np.ndim(table) and not drift]
    table, drift = tables[0] if node.role in MOVES else computed(node, tables), None
    if not any(drifts) or (node.role in _COMPARISONS and drifts[0] == drifts[1]):
        drift = 0.0
    elif (
        node.role in MOVES
        or (node.role == "cast" and "float" in node.outputs[0].dtype)
        or (node.role == "cast" and "int" in node.inputs[0].dtype and "int" in node.outputs[0].dtype)
    ):
        drift = drifts[0]
    elif node.role in ("add", "subtract", "negative"):
        drift = float(getattr(np, node.role)(*drifts))
    elif node.role == "multiply" and constants:
        drift = sum(drifts) * constants[0]
    return None if table is None or drift is None else Pattern(node.outputs[0], axes, table, drift)


def summed(node: TracedOp, x: Pattern) -> Pattern | None:
    """The running sum of ones, and the like."""
    assert node.axes
    if node.role != "cumsum" or x.drift or np.ndim(x.table):
        return None
    axis, first = node.axes[0].index(-1), x.table * (not node.options.get("exclusive"))
    return Pattern(
        node.outputs[0], x.axes, *oriented(Pattern(x.value, (axis,), first, float(x.table)), [axis], x.axes)
    )


def concrete(chunk: Chunk, x: Streamed, delay: int = 0) -> Streamed:
    """A padding or a pattern of one time axis as frames, the pattern's no earlier than `delay`."""
    if isinstance(x, Pattern) and len(x.axes) == 1:
        return chunk.once(("pattern", x, delay), lambda: _as_sequence(chunk, x, delay))
    return chunk.done(x) if isinstance(x, PendingPad) else x


def _as_sequence(chunk: Chunk, x: Pattern, delay: int) -> Timed:
    """One that drifts keeps a count of the frames."""
    (axis,), sizes = x.axes, x.value.sizes
    line = chunk.sizing.timeline_at(chunk.node, sizes[axis])
    delay, full = max(line.least_delay, delay, 0), functools.partial(ops.full, [1] * len(sizes))
    steady = Timed(full(x.table.item(), x.value.dtype), sizes, axis, line, delay, is_steady=True)
    if not x.drift:
        return steady
    if line.is_folded:
        raise chunk.node.refusal(TIED_TO_LENGTH)
    column = np.where(np.arange(len(sizes))[:, None] == axis, sizes, 1)
    ones = chunk.laid(steady.but(tensor=full(1, "float32"), sizes=column), delay)
    count = running.totals(chunk, ones, "position")
    count = ops.maximum(count, 1) if delay else count  # Before the start, too, it may be divided by.
    tensor = ops.cast(count * float(x.drift) + float(x.table - x.drift), x.value.dtype)
    if (column != sizes).any():
        tensor = ops.broadcast_to(tensor, chunk.shape(sizes, {axis: chunk.frames(line, delay, 0)}))
    return ones.but(tensor=tensor, sizes=sizes)


def by_lag(chunk: Chunk, x: Pattern, extents: Sequence[Any], shift: int, reach: int) -> Any:
    """A pattern of two time axes of these `extents`. At index (0, 0) the lag is `shift`.

    Beyond `reach`, it repeats the value that it has there.
    """
    if x.drift:
        raise chunk.node.refusal("weighs frames by where they are, not only by how far apart")
    table = np.broadcast_to(x.table, LAGS.shape)[LONGEST_LAG - reach : LONGEST_LAG + reach + 1]
    rows, columns = (ops.arange(extent, dtype="int32") for extent in extents)
    places = ops.expand_dims(columns + (shift + reach), 0) - ops.expand_dims(rows, 1)
    values = ops.take(ops.convert_to_tensor(table, "float32"), ops.minimum(ops.maximum(places, 0), 2 * reach))
    sizes = dict(zip(x.axes, extents, strict=True))
    values = ops.transpose(values) if x.axes[0] > x.axes[1] else values
    values = reshaped(values, [sizes.get(axis, 1) for axis in range(len(x.value.shape))])
    values = values > 0.5 if x.value.dtype == "bool" else ops.cast(values, x.value.dtype)
    return ops.broadcast_to(values, chunk.shape(x.value.sizes, sizes))
