"""Tensors that are made of positions and constants alone: a count of frames, or attention's mask."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from kseq.streaming.graph.nodes import Axes, TracedOp, TracedValue
from kseq.streaming.timing import running
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.sizing import TIED_TO_LENGTH, reshaped
from kseq.streaming.timing.tables import LAGS, LONGEST_LAG, LONGEST_PERIOD, LagTable, with_one_period
from kseq.streaming.timing.values import Pattern, PendingPad, Streamed, Timed, Whole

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
    if node.role == "cast" and dtype == "bool":
        return np.sign(np.abs(arrays[0]))
    if node.role == "cast":
        return np.trunc(arrays[0]) if "int" in dtype else arrays[0]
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
    if node.role == "cumsum" and not node.options.get("exclusive"):
        axis = node.axes[0].index(-1)
        shape = [sizes[a].max() if a == axis else size for a, size in enumerate(arrays[0].shape)]
        return np.broadcast_to(arrays[0], shape).cumsum(axis) if math.prod(shape) <= most else None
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
    axes, array = tuple(np.flatnonzero(np.greater(x.known.shape, 1)).tolist()), np.squeeze(x.known)
    if array.ndim == 1 and np.ptp(np.diff(array)) == 0:
        return Pattern(value, axes, LagTable.of(array[0], array[1] - array[0]))
    if array.ndim != 2 or len(array) != array.shape[1] or (array[1:, 1:] != array[:-1, :-1]).any():
        return None
    lags = np.clip(LAGS, 1 - len(array), len(array) - 1)
    return Pattern(value, axes, LagTable(array[None, np.maximum(-lags, 0), np.maximum(lags, 0)]))


def oriented(table: LagTable, first: int, axes: Sequence[int]) -> LagTable:
    """Within a result whose time axes are `axes`. The table's own first one becomes `first`."""
    return table if first == axes[0] else table.turned()


def combined(node: TracedOp, operands: Sequence[Streamed], axes: tuple[int, ...]) -> Pattern | None:
    """The result, whose time axes are `axes`, if that is a pattern too."""
    if node.role == "positions":
        axis, ramp = node.options["axis"], LagTable.of(node.options["start"], node.options["step"])
        return Pattern(node.outputs[0], axes, oriented(ramp, axis, axes)) if axis in axes else None
    tables = []
    for x, mapping in zip(operands, node.axes or (), strict=True):
        if isinstance(x, Pattern):
            tables.append(oriented(x.table, mapping[x.axes[0]], axes))
        elif isinstance(x, Whole) and x.number is not None:
            tables.append(LagTable.of(x.number))
        else:
            return None
    if math.lcm(*(table.period for table in tables)) > LONGEST_PERIOD:
        return None
    table = tables[0] if node.role in MOVES else _result(node, with_one_period(tables))
    return table and Pattern(node.outputs[0], axes, table)


def _result(node: TracedOp, tables: Sequence[LagTable]) -> LagTable | None:
    role, steps, factor = node.role, [table.step for table in tables], tables[-1].number
    if not any(steps) or (role in _COMPARISONS and steps[0] == steps[1]):
        step = 0.0
    elif role == "cast" and node.outputs[0].dtype != "bool":
        step = steps[0] if "float" in node.outputs[0].dtype or "int" in node.inputs[0].dtype else math.nan
    elif role in ("add", "subtract", "negative"):
        step = float(getattr(np, role)(*steps))
    elif role == "multiply":
        step = next((sum(steps) * table.number for table in tables if table.number is not None), math.nan)
    elif role in ("floor_divide", "mod") and factor and not (factor % 1 or steps[0] % 1):
        times = abs(int(factor)) // math.gcd(int(steps[0]), int(factor))
        if times * tables[0].period > LONGEST_PERIOD:
            return None
        tables = [tables[0].repeated(times), tables[1]]
        step = tables[0].step / factor * (role == "floor_divide")
    else:
        return None
    values = computed(node, [table.values for table in tables])
    return None if values is None or math.isnan(step) else LagTable(values, step)


def summed(node: TracedOp, x: Pattern) -> Pattern | None:
    """The running sum of ones, and the like."""
    assert node.axes
    if node.role != "cumsum" or (each := x.table.number) is None:
        return None
    ramp = LagTable.of(0 if node.options.get("exclusive") else each, each)
    return Pattern(node.outputs[0], x.axes, oriented(ramp, node.axes[0].index(-1), x.axes))


def concrete(chunk: Chunk, x: Streamed, delay: int = 0) -> Streamed:
    """A padding or a pattern of one time axis as frames, the pattern's no earlier than `delay`."""
    if isinstance(x, Pattern) and len(x.axes) == 1:
        return chunk.once(("pattern", x, delay), lambda: _as_sequence(chunk, x, delay))
    return chunk.done(x) if isinstance(x, PendingPad) else x


def _as_sequence(chunk: Chunk, x: Pattern, delay: int) -> Timed:
    """Unless it is the same everywhere, it keeps a count of the frames."""
    (axis,), sizes, (values, step) = x.axes, x.value.sizes, x.table
    line = chunk.sizing.timeline_at(chunk.node, sizes[axis])
    delay, full = max(line.least_delay, delay, 0), functools.partial(ops.full, [1] * len(sizes))
    steady = Timed(full(values.flat[0].item(), x.value.dtype), sizes, axis, line, delay, is_steady=True)
    if x.table.number is not None:
        return steady
    if line.is_folded:
        raise chunk.node.refusal(TIED_TO_LENGTH)
    column = np.where(np.arange(len(sizes))[:, None] == axis, sizes, 1)
    ones = chunk.laid(steady.but(tensor=full(1, "float32"), sizes=column), delay)
    # Frames from before the start take the first position, since the model may divide by it.
    periods, first = ops.relu(running.totals(chunk, ones, "position") - 1), values.flat[0].item()
    if len(values) > 1:
        periods, phases = ops.floor(periods / len(values)), ops.cast(ops.mod(periods, len(values)), "int32")
        first = ops.take(ops.convert_to_tensor(values[:, 0], "float32"), phases)
    tensor = ops.cast(periods * float(step) + first, x.value.dtype)
    if (column != sizes).any():
        tensor = ops.broadcast_to(tensor, chunk.shape(sizes, {axis: chunk.frames(line, delay, 0)}))
    return ones.but(tensor=tensor, sizes=sizes)


def by_lag(chunk: Chunk, x: Pattern, extents: Mapping[int, Any], back: int, reach: int) -> Any:
    """A pattern of two time axes. `extents` has the queries' and then the keys', which start `back` earlier.

    The first query starts a period. Beyond `reach`, the pattern repeats the value that it has there.
    """
    (query, key), table = extents, oriented(x.table, x.axes[0], list(extents))
    if table.step:
        raise chunk.node.refusal("weighs frames by where they are, not only by how far apart")
    rows, columns = (ops.arange(extent, dtype="int32") for extent in extents.values())
    rows, columns = ops.expand_dims(rows, 1), ops.expand_dims(columns + (reach - back), 0)
    places = ops.minimum(ops.maximum(columns - rows, 0), 2 * reach)
    places = places + ops.mod(rows, table.period) * (2 * reach + 1) if table.period > 1 else places
    near = table.full[:, LONGEST_LAG - reach : LONGEST_LAG + reach + 1].ravel()
    values = ops.take(ops.convert_to_tensor(near, "float32"), places)
    values = ops.transpose(values) if query > key else values
    values = reshaped(values, [extents.get(axis, 1) for axis in range(len(x.value.shape))])
    values = values > 0.5 if x.value.dtype == "bool" else ops.cast(values, x.value.dtype)
    return ops.broadcast_to(values, chunk.shape(x.value.sizes, extents))
