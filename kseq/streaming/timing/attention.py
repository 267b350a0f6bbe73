"""Tensors with two time axes. One that is masked outside a band of lags streams, with its keys as history."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kseq.base.trees import Tensor
from kseq.streaming.graph.nodes import Axes, TracedOp
from kseq.streaming.timing import patterns
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.patterns import LAGS, LONGEST_LAG, turned
from kseq.streaming.timing.values import Crossed, Pattern, Streamed, Timed, Timeline, Whole

RELATES_ALL = "relates every frame to every other, and kseq has no rule for that"
_MASKED = -1e4  # A score so low that its exponential is 0
_UNKNOWN = np.asarray(np.nan)
_REMEDY = "Bound it with `sliding_window`, or with a mask made from `keras.ops.arange`."


class _Band(NamedTuple):
    """The queries trail by `delay`, and each reads keys so many frames `back` and `ahead`."""

    line: Timeline
    delay: int
    back: int
    ahead: int

    def layout(self, is_key: bool) -> tuple[int, int]:
        """The delay and the extra frames."""
        return (self.delay - self.ahead, self.back + self.ahead) if is_key else (self.delay, 0)


def crossed(node: TracedOp, operands: Sequence[Streamed], axes: tuple[int, ...]) -> Crossed:
    """The result of an operation that leaves both time axes to themselves."""
    tables, needed = [], np.asarray(False)
    for x, mapping in zip(operands, _mappings(node), strict=True):
        targets = [mapping[axis] for axis in x.axes]
        tables.append(_known(x, targets, axes))
        if isinstance(x, Crossed):
            needed = needed | (x.needed if targets[0] == axes[0] else turned(x.needed))
    return Crossed(node, tuple(operands), axes, _propagated(node, tables), needed)


def _known(x: Streamed, targets: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    if isinstance(x, Crossed):
        return x.known if targets[0] == axes[0] else turned(x.known)
    if isinstance(x, Pattern) and not x.drift:
        return patterns.oriented(x, targets, axes)[0]
    return np.asarray(x.number) if isinstance(x, Whole) and x.number is not None else _UNKNOWN


def _propagated(node: TracedOp, tables: Sequence[np.ndarray]) -> np.ndarray:
    """Where the data cannot change the result: a zero in a product, or a masked score in a sum."""
    if node.role in patterns.MOVES:
        return tables[0]
    if node.role == "where":
        return np.where(np.isnan(tables[0]), np.nan, np.where(tables[0] != 0, tables[1], tables[2]))
    if (result := patterns.computed(node, tables)) is None:
        return _UNKNOWN
    first, last = tables[0], tables[-1]
    result = np.where(np.isnan(first) | np.isnan(last), np.nan, result)
    match node.role:
        case "multiply" | "logical_and":
            return np.where((first == 0) | (last == 0), 0, result)
        case "logical_or":
            return np.where((first == 1) | (last == 1), 1, result)
        case "divide":
            return np.where(first == 0, 0, result)
        case "add" | "subtract":
            least = np.fmin(first, last if node.role == "add" else -last)
            return np.where(np.isnan(result) & (least <= _MASKED), least, result)
    return result


def _mappings(node: TracedOp) -> Sequence[Axes]:
    return [tuple(range(len(node.inputs[0].shape)))] if node.role == "softmax" else node.axes or ()


def over_keys(chunk: Chunk, node: TracedOp, operands: Sequence[Streamed]) -> list[Streamed]:
    """A softmax, a maximum, a sum or a product along one of the two time axes."""
    assert node.axes
    scores, mapping = next((x, m) for x, m in zip(operands, node.axes, strict=True) if len(x.axes) > 1)
    query, key = sorted(scores.axes, key=lambda axis: mapping[axis] < 0)
    labels = {m[axis] for x, m in zip(operands, node.axes, strict=True) for axis in x.axes}
    if node.role not in ("softmax", "max", "sum", "dot") or mapping[query] < 0 or len(labels) > 2:
        raise node.refusal(RELATES_ALL)
    known = np.broadcast_to(_known(scores, scores.axes, (query, key)), LAGS.shape)
    counts = ~(known <= _MASKED) if node.role in ("softmax", "max") else known != 0
    if counts[-1] or counts[0]:
        reason = "reads all later frames, so it needs the future"
        past = "reads all earlier frames, so a step would cost more as the stream grows"
        raise node.refusal(reason if counts[-1] else past, _REMEDY)
    if isinstance(scores, Crossed):
        counts = counts | (scores.needed if scores.axes[0] == query else turned(scores.needed))
    if node.role == "softmax":
        return [Crossed(node, (scores,), (query, key), np.where(known <= _MASKED, 0, np.nan), counts)]
    back, ahead = -int(LAGS[counts].min(initial=0)), int(LAGS[counts].max(initial=0))
    sizes = (scores.value if isinstance(scores, Pattern) else node.inputs[operands.index(scores)]).sizes
    line, other = (chunk.sizing.timeline_at(node, sizes[axis]) for axis in (query, key))
    if line != other or line.is_folded:
        raise node.refusal("relates two sequences of different lengths")
    roles = [{axis: m[axis] < 0 for axis in x.axes} for x, m in zip(operands, node.axes, strict=True)]
    leaves = [
        leaf for x, are_keys in zip(operands, roles, strict=True) for leaf in _leaves(x, are_keys, set())
    ]
    earliest = max(line.least_delay, 0)
    band = _Band(
        line, max(earliest + ahead, *(x.delay + ahead * is_key for x, is_key in leaves), 0), back, ahead
    )
    tensors = []
    for x, value, are_keys in zip(operands, node.inputs, roles, strict=True):
        tensor = _evaluated(chunk, chunk.cleaned(x) if isinstance(x, Timed) else x, are_keys, band)
        tensors.append(
            _without_early_keys(chunk, tensor, value.sizes, key, band, known[0]) if x is scores else tensor
        )
    (result,) = chunk.again(node, tensors, {})
    return [chunk.timed(node.outputs[0], result, mapping[query], line.rate, band.delay)]


def _leaves(x: Streamed, are_keys: Mapping[int, bool], seen: set[Any]) -> Iterator[tuple[Timed, bool]]:
    if isinstance(x, Timed) and not x.is_steady:
        yield x, are_keys[x.axis]
    elif isinstance(x, Crossed) and (place := (x, are_keys[x.axes[0]])) not in seen:
        seen.add(place)
        for operand, mapping in zip(x.operands, _mappings(x.node), strict=True):
            yield from _leaves(operand, {axis: are_keys[mapping[axis]] for axis in operand.axes}, seen)


def _evaluated(chunk: Chunk, x: Streamed, are_keys: Mapping[int, bool], band: _Band) -> Tensor:
    if isinstance(x, Whole):
        return x.tensor
    key = "crossed", x, are_keys[x.axes[0]], band
    return chunk.once(key, lambda: _computed(chunk, x, are_keys, band))


def _computed(chunk: Chunk, x: Streamed, are_keys: Mapping[int, bool], band: _Band) -> Tensor:
    extents = {axis: chunk.frames(band.line, *band.layout(is_key)) for axis, is_key in are_keys.items()}
    if isinstance(x, Pattern) and len(x.axes) > 1:
        shift, reach = band.back if are_keys[x.axes[0]] else -band.back, max(band.back, band.ahead) + 1
        return patterns.by_lag(chunk, x, [extents[axis] for axis in x.axes], shift, min(reach, LONGEST_LAG))
    if not isinstance(x, Crossed):
        sequence = patterns.concrete(chunk, x)
        assert isinstance(sequence, Timed)
        return chunk.laid(sequence, *band.layout(are_keys[sequence.axis])).tensor
    tensors = [
        _evaluated(chunk, operand, {axis: are_keys[mapping[axis]] for axis in operand.axes}, band)
        for operand, mapping in zip(x.operands, _mappings(x.node), strict=True)
    ]
    if x.node.role == "softmax" and x.node.axes and x.node.axes[0][x.axes[1]] < 0:
        if not are_keys[x.axes[1]]:
            raise x.node.refusal("normalizes over one time axis, and the other is then summed")
        (scores,) = x.operands
        lowest = _known(scores, scores.axes, x.axes)[0]
        tensors = [_without_early_keys(chunk, tensors[0], x.node.inputs[0].sizes, x.axes[1], band, lowest)]
    with x.node.scope():
        return chunk.again(x.node, tensors, extents)[0]


def _without_early_keys(
    chunk: Chunk, scores: Tensor, sizes: np.ndarray, axis: int, band: _Band, value: float
) -> Tensor:
    """Keys from before the start of the sequence are masked like those outside the band."""
    keys = Timed(scores, sizes, axis, band.line, *band.layout(True))
    return chunk.filled(keys, ops.convert_to_tensor(float(value), scores.dtype))
