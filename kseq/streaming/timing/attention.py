"""Tensors with two time axes. One that is masked outside a band of lags streams, with its keys as history."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kseq.base.trees import Tensor
from kseq.streaming.graph.nodes import Axes, TracedOp
from kseq.streaming.timing import patterns
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.patterns import oriented
from kseq.streaming.timing.tables import LAGS, LONGEST_LAG, UNKNOWN, LagTable, with_one_period
from kseq.streaming.timing.values import Crossed, Doubt, Pattern, Streamed, Timed, Timeline, Whole

RELATES_ALL = "relates every frame to every other, and kseq has no rule for that"
_MASKED = -1e4  # A score so low that its exponential is 0
_REMEDY = "Bound it with `sliding_window`, or with a mask of differences or quotients of `keras.ops.arange`."


class _Band(NamedTuple):
    """A chunk's queries trail by `delay`. Their keys lie up to so many frames `back` and `ahead` of them."""

    line: Timeline
    delay: int
    back: int
    ahead: int
    reach: int  # More than any one query's

    def layout(self, is_key: bool) -> tuple[int, int]:
        """The delay and the extra frames."""
        return (self.delay - self.ahead, self.back + self.ahead) if is_key else (self.delay, 0)


def crossed(node: TracedOp, operands: Sequence[Streamed], axes: tuple[int, ...]) -> Crossed:
    """The result of an operation that leaves both time axes to themselves."""
    if any(isinstance(x, Whole) and x.waits_for for x in operands):
        raise node.refusal(RELATES_ALL)
    firsts = [
        mapping[x.axes[0]] if x.axes else 0 for x, mapping in zip(operands, _mappings(node), strict=True)
    ]
    known = [
        t.values
        for t in with_one_period([_known(*each, axes) for each in zip(operands, firsts, strict=True)])
    ]
    needed = with_one_period([_needed(*each, axes) for each in zip(operands, firsts, strict=True)])
    is_low, is_open = [(t <= _MASKED).all() for t in known], [np.isnan(t).any() for t in known]
    masks = any(is_low) and (is_open[0] if node.role == "where" else node.role == "multiply" and any(is_open))
    zeroes = node.role == "where" and not known[2].any()  # As Keras's `Softmax` does, to the rows in doubt
    return Crossed(
        node,
        tuple(operands),
        axes,
        LagTable(_propagated(node, known)),
        LagTable(functools.reduce(np.maximum, (table.values for table in needed))),
        bool(masks) or any(isinstance(x, Crossed) and x.masks_by_data for x in operands),
        None if zeroes else _doubt(operands),
    )


def _doubt(operands: Sequence[Streamed]) -> Doubt | None:
    doubts = [x.doubt for x in operands if isinstance(x, Crossed | Timed) and x.doubt]
    return max(doubts, key=lambda doubt: doubt.is_at_start, default=None)


def _known(x: Streamed, first: int, axes: Sequence[int]) -> LagTable:
    if isinstance(x, Crossed):
        return oriented(x.known, first, axes)
    if isinstance(x, Pattern) and not x.table.step:
        return oriented(x.table, first, axes)
    return LagTable.of(x.number) if isinstance(x, Whole) and x.number is not None else UNKNOWN


def _needed(x: Streamed, first: int, axes: Sequence[int]) -> LagTable:
    if isinstance(x, Crossed):
        return oriented(x.needed, first, axes)
    return LagTable(np.zeros((x.table.period if isinstance(x, Pattern) and len(x.axes) > 1 else 1, 1)))


def _propagated(node: TracedOp, tables: Sequence[np.ndarray]) -> np.ndarray:
    """Where the data cannot change the result: a zero in a product, or a masked score in a sum."""
    if node.role in patterns.MOVES:
        return tables[0]
    if node.role == "where":
        return np.where(np.isnan(tables[0]), np.nan, np.where(tables[0] != 0, tables[1], tables[2]))
    if (result := patterns.computed(node, tables)) is None:
        return UNKNOWN.values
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
    sizes = node.inputs[operands.index(scores)].sizes
    line, other = (chunk.sizing.timeline_at(node, sizes[axis]) for axis in (query, key))
    if line != other or line.is_folded:
        raise node.refusal("relates two sequences of different lengths, and kseq has no rule for that")
    known, needed = with_one_period(
        [each(scores, scores.axes[0], (query, key)) for each in (_known, _needed)]
    )
    counts, doubt = _lags_that_count(node, known.full), _doubt(operands)
    if node.role in ("softmax", "max"):
        has_key = (counts & (-np.arange(len(counts))[:, None] <= LAGS)).any(1).all()
        by_data = isinstance(scores, Crossed) and scores.masks_by_data
        doubt = Doubt(node, not has_key) if by_data or not has_key else doubt
    counts = counts | (needed.full > 0)
    if node.role == "softmax":
        shares = LagTable(np.where(known.values <= _MASKED, 0, np.nan))
        return [Crossed(node, (scores,), (query, key), shares, LagTable(counts * 1.0), doubt=doubt)]
    if node.role == "dot" and doubt and doubt.is_at_start:
        reason = "leaves the first frames no key, so the model gives them the mean of all frames"
        raise doubt.node.refusal(reason, "Let each frame attend to itself.")
    roles = [{axis: m[axis] < 0 for axis in x.axes} for x, m in zip(operands, node.axes, strict=True)]
    leaves = [leaf for each in zip(operands, roles, strict=True) for leaf in _leaves(*each, set())]
    band, tensors = _band(chunk, line, counts, leaves), []
    for x, are_keys in zip(operands, roles, strict=True):
        tensor = _evaluated(chunk, chunk.cleaned(x) if isinstance(x, Timed) else x, are_keys, band)
        tensors.append(_without_early_keys(chunk, tensor, sizes, key, band, known) if x is scores else tensor)
    (result,) = chunk.again(node, tensors, {})
    return [chunk.timed(node.outputs[0], result, mapping[query], line.rate, band.delay).but(doubt=doubt)]


def _lags_that_count(node: TracedOp, known: np.ndarray) -> np.ndarray:
    counts = ~(known <= _MASKED) if node.role in ("softmax", "max") else known != 0
    if counts[:, -1].any():
        raise node.refusal(
            "reads all later frames, as far as its mask shows, so it needs the future", _REMEDY
        )
    if counts[:, 0].any():
        raise node.refusal("reads all earlier frames, so a step would cost more as the stream grows", _REMEDY)
    return counts


def _band(chunk: Chunk, line: Timeline, counts: np.ndarray, leaves: Sequence[tuple[Timed, bool]]) -> _Band:
    """A chunk holds whole periods of the mask."""
    period, (phases, places) = len(counts), np.nonzero(counts)
    chunk.sizing.require(line.rate / period)
    keys = phases + LAGS[places]  # Counted from the start of their query's period
    back, ahead = -int(keys.min(initial=0)), int((keys - period + 1).max(initial=0))
    delay = max([max(line.least_delay, 0) + ahead, *(x.delay + ahead * is_key for x, is_key in leaves)])
    return _Band(line, delay + -delay % period, back, ahead, min(max(back, ahead) + period, LONGEST_LAG))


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
        in_turn = {axis: extents[axis] for axis in sorted(extents, key=are_keys.__getitem__)}
        return patterns.by_lag(chunk, x, in_turn, band.back, band.reach)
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
        known = _known(scores, scores.axes[0], x.axes)
        tensors = [_without_early_keys(chunk, tensors[0], x.node.inputs[0].sizes, x.axes[1], band, known)]
    with x.node.scope():
        return chunk.again(x.node, tensors, extents)[0]


def _without_early_keys(
    chunk: Chunk, scores: Tensor, sizes: np.ndarray, axis: int, band: _Band, known: LagTable
) -> Tensor:
    """Keys from before the start of the sequence are masked like those outside the band."""
    keys = Timed(scores, sizes, axis, band.line, *band.layout(True))
    return chunk.filled(keys, ops.convert_to_tensor(float(known.values[0, 0]), scores.dtype))
