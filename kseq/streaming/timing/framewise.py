"""Operations that leave time alone, which a chunk can simply take again."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from keras import ops

from kseq.base.trees import Tensor
from kseq.streaming.graph.nodes import Axes, TracedOp, TracedValue
from kseq.streaming.timing import patterns
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.tables import LagTable
from kseq.streaming.timing.values import Pattern, Streamed, Timed, Whole


def on_each(chunk: Chunk, node: TracedOp, operands: Sequence[Any], axis: int) -> list[Timed]:
    """Each operand is `Timed` or `Whole`, and the results have time on `axis`."""
    sequences = [x for x in operands if isinstance(x, Timed)]
    if not sequences and any(x.waits_for for x in operands):
        raise node.refusal("repeats the first frames of the sequence, and kseq has no rule for that")
    if not sequences:
        frame = _positions(chunk, node, {axis: 1}) if node.role == "positions" else operands[0].tensor
        return [_steady(chunk, frame, node.outputs[0], axis)]
    aligned = dict(zip(sequences, chunk.aligned([chunk.after(x, operands) for x in sequences]), strict=True))
    first, only_moves = aligned[sequences[0]], node.role in patterns.MOVES
    extents = {axis: chunk.extent(first.line, first.delay, first.extra)} if only_moves else {}
    tensors = chunk.again(node, [aligned.get(x, x).tensor for x in operands], extents)
    is_clean = first.delay <= 0 or (first.is_clean and only_moves)
    doubt = None if _applies_a_mask(node, operands) else next((x.doubt for x in sequences if x.doubt), None)
    return [
        first.but(tensor=tensor, sizes=value.sizes, axis=axis, is_clean=is_clean, doubt=doubt)
        for value, tensor in zip(node.outputs, tensors, strict=True)
    ]


def _applies_a_mask(node: TracedOp, operands: Sequence[Streamed]) -> bool:
    return node.role in ("where", "multiply") and any(
        isinstance(x, Timed) and not x.doubt and (value.dtype == "bool" or value.shape[-1] == 1)
        for x, value in zip(operands, node.inputs, strict=True)
    )


def without_time(chunk: Chunk, node: TracedOp, operands: Sequence[Whole]) -> list[Whole]:
    is_range = node.role == "positions"
    tensors = (
        [_positions(chunk, node, {})] if is_range else chunk.again(node, [x.tensor for x in operands], {})
    )
    known = patterns.known_result(node, operands, patterns.most_known(chunk))
    summary = next((x.summary for x in operands if x.summary), None)
    chunk.suits_windows |= node.role == "sweep" and summary is not None
    repeats, is_behind = _repeats_along(node, operands), any(x.is_behind for x in operands)
    waits_for = max((x.waits_for for x in operands), default=0)
    return [Whole(tensor, known, repeats, summary, is_behind, waits_for) for tensor in tensors]


def _repeats_along(node: TracedOp, operands: Sequence[Whole]) -> frozenset[int]:
    every = frozenset(range(len(node.outputs[0].shape)))
    if node.role == "positions":
        return every - {node.options["axis"]}
    if not node.axes:
        return frozenset()
    varied = {
        target
        for x, value, mapping in zip(operands, node.inputs, node.axes, strict=True)
        for axis, target in enumerate(mapping)
        if axis not in x.repeats_along and value.sizes[axis].max() > 1
    }
    # An axis that an operation makes itself, as `one_hot` does, is not known to repeat.
    return (every if node.role == "broadcast" else every & frozenset().union(*node.axes)) - varied


def beside_time(chunk: Chunk, x: Streamed, value: TracedValue, mapping: Axes, targets: set[int]) -> Streamed:
    """Another axis of an operand may meet time only if it repeats itself, or holds a known pattern."""
    longer = (axis for axis, size in enumerate(value.sizes) if size.max() > 1 and axis not in x.axes)
    if not (met := tuple(axis for axis in longer if mapping[axis] in targets)):
        return x
    if isinstance(x, Whole) and x.number is not None:
        return Pattern(value, met, LagTable.of(x.number))
    if isinstance(x, Whole) and x.repeats_along.issuperset(met) and not x.waits_for:
        frame = x.tensor[tuple(slice(1 if axis in met else None) for axis in range(len(mapping)))]
        return _steady(chunk, frame, value, *met) if len(met) == 1 else dataclasses.replace(x, tensor=frame)
    pattern = patterns.recognized(x, value) if isinstance(x, Whole) else None
    if pattern and set(met) <= set(pattern.axes):
        return pattern
    raise chunk.node.refusal(
        "has a value of its own for each position, so it takes only sequences of one length",
        "Leave that out, or give the model whole sequences.",
    )


def _steady(chunk: Chunk, frame: Tensor, value: TracedValue, axis: int) -> Timed:
    line = chunk.sizing.timeline_at(chunk.node, value.sizes[axis])
    return Timed(frame, value.sizes, axis, line, max(line.least_delay, 0), is_steady=True)


def _positions(chunk: Chunk, node: TracedOp, extents: Mapping[int, Any]) -> Tensor:
    (result,), axis = node.outputs, node.options["axis"]
    shape = chunk.shape(result.sizes, extents)
    line = ops.cast(ops.arange(shape[axis]), result.dtype) * node.options["step"] + node.options["start"]
    column = ops.reshape(line, [-1 if each == axis else 1 for each in range(len(shape))])
    return ops.broadcast_to(column, shape) if len(shape) > 1 else column
