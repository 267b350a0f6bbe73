"""Rules for what slides along time: convolutions, pooling, framing, and their inverses."""

from collections.abc import Mapping
from typing import Any

from keras import ops

from kseq.base.trees import Tensor, tensors_of
from kseq.streaming import framing
from kseq.streaming.graph.marking import Span
from kseq.streaming.graph.nodes import TracedOp
from kseq.streaming.timing.chunk import Chunk, cut, indexed, trimmed
from kseq.streaming.timing.values import PendingPad, Streamed, Timed, Whole

MIXES_ALL = "mixes all frames, so it needs the future"


def window(chunk: Chunk, node: TracedOp, x: Timed | PendingPad, *weights: Whole) -> list[Streamed]:
    span, widths = _along_time(chunk, node, x)
    frames, delay = chunk.windows(_padded(chunk, node, x, widths.pop(x.axes[0])), *span)
    others = [widths.get(axis, (0, 0)) for axis in range(len(frames.sizes))]
    tensor = ops.pad(frames.tensor, others) if any(map(any, others)) else frames.tensor
    results = tensors_of(node.options["unpadded"](tensor, *(weight.tensor for weight in weights)))
    rate = frames.line.rate / span.stride
    return [
        chunk.timed(*result, frames.axis, rate, delay) for result in zip(node.outputs, results, strict=True)
    ]


def pooling(chunk: Chunk, node: TracedOp, x: Timed | PendingPad) -> list[Streamed]:
    """Keras's padding counts for nothing, in a maximum or a mean. Each axis can be pooled in turn."""
    span, widths = _along_time(chunk, node, x)
    (axis,), pool, spans = x.axes, node.options["pool"], node.options["spans"]
    before, after = widths.pop(axis)
    if before or after:
        x = chunk.done(x) if isinstance(x, PendingPad) else x
    padded = _padded(chunk, node, x, (before, after), "lowest" if node.role == "max_pool" else "constant")
    frames, delay = chunk.windows(padded, *span)
    if any(map(any, widths.values())):
        result = pool(pool(frames.tensor, {axis: span}, "valid"), {a: spans[a] for a in widths}, "same")
    else:
        result = pool(frames.tensor, spans, "valid")
    if node.role == "average_pool" and (before or (after and chunk.is_last)):
        result /= ops.cast(_shares(chunk, frames, after, span, pool), result.dtype)
    return [chunk.timed(node.outputs[0], result, axis, frames.line.rate / span.stride, delay)]


def _shares(chunk: Chunk, frames: Timed, after: int, span: Span, pool: Any) -> Tensor:
    """How much of each window lies within the sequence."""
    if (valid := chunk.valid(frames)) is None:
        count = chunk.frames(frames.line, frames.delay, frames.extra)
        valid = ops.ones([count if axis == frames.axis else 1 for axis in range(len(frames.sizes))])
    inside = framing.padded(ops.cast(valid, "float32"), 0, after * chunk.is_last, axis=frames.axis)
    return ops.maximum(pool(inside, {frames.axis: span}, "valid"), 1 / span.size)


def _along_time(
    chunk: Chunk, node: TracedOp, x: Timed | PendingPad
) -> tuple[Span, dict[int, tuple[int, int]]]:
    """The window on the time axis, and what "same" adds to each axis."""
    source, spans = x.source if isinstance(x, PendingPad) else x, node.options["spans"]
    if source.axis not in spans:
        raise node.refusal(MIXES_ALL)
    span, is_same = spans[source.axis], node.options["padding"] == "same"
    chunk.sizing.require(source.line.rate / span.stride)
    widths = {}
    for axis, (size, stride) in spans.items():
        length, other = node.inputs[0].sizes[axis].tolist()
        if is_same and stride > 1 and axis != source.axis and length != other:
            raise node.refusal("pads an axis of free size", "Give the model's input a fixed size there.")
        total = max((-(-length // stride) - 1) * stride + size - length, 0) * is_same
        widths[axis] = total // 2, total - total // 2
    return span, widths


def _padded(
    chunk: Chunk, node: TracedOp, x: Timed | PendingPad, widths: tuple[int, int], mode: str = "constant"
) -> PendingPad:
    if isinstance(x, PendingPad) and not any(widths):
        return x
    return PendingPad(chunk.done(x) if isinstance(x, PendingPad) else x, *widths, node, mode)


def spread(chunk: Chunk, node: TracedOp, x: Timed, *weights: Whole) -> list[Streamed]:
    """A transposed convolution or an overlap-add. What a chunk adds to later frames waits in a state."""
    spans: Mapping[int, Span] = node.options["spans"]
    if x.axis not in spans:
        raise node.refusal(MIXES_ALL)
    x = chunk.cleaned(chunk.in_order(x))
    tensor, crops = node.options["unpadded"](x.tensor, *(weight.tensor for weight in weights)), {}
    for axis, (size, stride) in spans.items():
        spare = node.inputs[0].shape[axis] * stride + size - stride - node.outputs[0].shape[axis]
        before = max(spare, 0) // 2 if node.options["padding"] == "same" else 0
        crops[axis] = before, after = before, spare + max(stride - size, 0) - before
        if axis != x.axis:
            tensor = trimmed(tensor, axis, before, after)
    (size, stride), axis = spans[x.axis], x.axis
    overlap = max(size - stride, 0)
    line = x.line._replace(rate=x.line.rate * stride, surplus=x.line.surplus * stride + overlap)
    y = Timed(tensor, node.outputs[0].sizes, axis, line, x.delay * stride, is_clean=True)
    if overlap:
        slot, earlier = chunk.kept(y, "overlap", overlap)
        start = indexed(tensor, axis, slice(overlap))
        tensor = ops.concatenate([start + earlier, cut(tensor, axis, overlap)], axis)
        chunk.state.write(slot, cut(tensor, axis, -overlap))
        y = y.but(tensor=tensor if chunk.is_last else cut(tensor, axis, 0, overlap))
    y = chunk.cropped(y, *crops[axis])
    return [chunk.timed(node.outputs[0], y.tensor, axis, line.rate, y.delay)]


def resize(chunk: Chunk, node: TracedOp, x: Timed) -> list[Streamed]:
    """Upsampling by a whole factor. A frame that is interpolated reads those on both sides of its own."""
    assert node.apply
    if not (factor := node.options["spans"][0].get(x.axis)):
        raise node.refusal("stretches time by a factor that is no whole number")
    margin = int(node.options["interpolates"])
    frames, delay = chunk.windows(PendingPad(x, margin, margin, node, "edge"), 1 + 2 * margin)
    tensor = cut(node.apply(frames.tensor)[0], x.axis, margin * factor, margin * factor)
    return [chunk.timed(node.outputs[0], tensor, x.axis, x.line.rate * factor, delay * factor)]
