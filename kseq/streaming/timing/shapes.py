"""Rules for what moves frames and computes nothing: reshapes, slices, padding and joining."""

import dataclasses
import math
from fractions import Fraction

import numpy as np
from keras import ops

from kseq.streaming.graph.nodes import TracedOp
from kseq.streaming.timing.chunk import MIRRORED, Chunk, cut, indexed
from kseq.streaming.timing.sizing import TIED_TO_LENGTH, reshaped, too_short
from kseq.streaming.timing.values import ONE, PendingPad, Streamed, Timed, Whole, size_of


def reshape(chunk: Chunk, node: TracedOp, x: Timed) -> list[Streamed]:
    """In memory, time has some entries before it and a width. A reshape only cuts that up anew."""
    (result,), new = node.outputs, node.outputs[0].sizes
    before, width = x.sizes[: x.axis].prod(0) * x.line.outer, x.sizes[x.axis + 1 :].prod(0) * x.line.inner
    if not new.all():
        raise too_short(node)
    if chunk.sizing.is_fixed and x.sizes[x.axis, 0] == 1 < chunk.sizing.lengths[0]:
        # A window that is pooled to one frame: a stream gives the latest window's.
        chunk.suits_windows, latest = True, _latest(chunk, node, x, range(-1, 0))
        return [dataclasses.replace(latest, tensor=chunk.again(node, [latest.tensor], {})[0])]
    axis = next((a for a in range(len(new)) if (before % new[: a + 1].prod(0)).any()), len(new) - 1)
    outer, new_width = before // new[:axis].prod(0), new[axis + 1 :].prod(0)
    ratio, other = map(Fraction, width.tolist(), new_width.tolist())
    if axis < 0 or (new[axis] % outer).any() or (ratio != other and (width % new_width).any()):
        raise node.refusal("spreads time over several axes, in a way that depends on the length")
    # An axis of free size that is folded in after time stays apart. One of fixed size makes time finer.
    ratio, inner = (ratio, ONE) if ratio == other else (Fraction(1), size_of(width // new_width))
    rate = chunk.sizing.require(x.line.rate * ratio)
    x = chunk.laid(x, x.delay + -x.delay % ratio.denominator)
    y = chunk.timed(result, None, axis, rate, int(x.delay * ratio), outer=size_of(outer), inner=inner)
    tensor = reshaped(x.tensor, chunk.shape(new, {axis: chunk.extent(y.line, y.delay, y.extra)}))
    flattens = ratio > 1 and axis == len(new) - 1
    return [y.but(tensor=tensor, is_clean=x.is_clean, flattened_by=node if flattens else None)]


def part(chunk: Chunk, node: TracedOp, x: Timed) -> list[Streamed]:
    """A slice: a crop, every so many frames, the first few, or the last few."""
    (result,), lengths = node.outputs, x.sizes[x.axis]
    first, second = (each.options["ranges"][x.axis] for each in (node, node.twin))
    if first.step < 0:
        raise node.refusal("reads the sequence backwards, so it needs the future")
    if not (first and second):
        raise too_short(node)
    x = x.but(tensor=chunk.sliced(node, x.tensor, but_for=x.axis), sizes=result.sizes)
    starts, stops = np.array([first.start, second.start]), np.array([first.stop, second.stop])
    start, step, after = first.start, first.step, int(lengths[0]) - first.stop
    ends_with_it = not np.ptp(lengths - stops)
    is_last, is_first = ends_with_it and not np.ptp(lengths - starts), first == second
    if chunk.sizing.is_fixed:  # One length does not show which end a slice counts from.
        is_last, is_first = len(first) == 1 and not after, len(first) == 1 or first.stop < after
    if is_last:
        return [_latest(chunk, node, x, range(start - int(lengths[0]), -after, step))]
    if is_first:
        return [_earliest(chunk, x, first)]
    rate = chunk.sizing.require(x.line.rate / step)
    if np.ptp(starts) or not ends_with_it:
        raise node.refusal(TIED_TO_LENGTH)
    y = chunk.cropped(x, start, after)
    if step == 1:
        return [chunk.timed(result, y.tensor, x.axis, rate, y.delay).but(is_clean=y.is_clean or y.delay <= 0)]
    y, delay = chunk.windows(PendingPad(y, 0, 0, node), 1, step)
    return [chunk.timed(result, indexed(y.tensor, x.axis, slice(None, None, step)), x.axis, rate, delay)]


def _latest(chunk: Chunk, node: TracedOp, x: Timed, places: range) -> Whole:
    """`places` count from the end."""
    chunk.needs(x.delay - places.start - 1, x.line.rate)
    y = chunk.laid(x, x.delay, max(x.extra, -places.start - 1))
    tensor = indexed(y.tensor, x.axis, slice(places.start, min(places.stop, 0) or None, places.step))
    return Whole(tensor, summary=node, is_behind=x.is_behind)


def _earliest(chunk: Chunk, x: Timed, places: range) -> Whole:
    """A state takes these frames when the last of them comes, and keeps them."""
    x, count = chunk.in_order(x), places[-1] + 1
    window = chunk.laid(x, x.delay, count - 1)
    found = chunk.start_in(window) + ops.convert_to_tensor(list(places), "int32")
    frames = ops.take(window.tensor, ops.minimum(found, chunk.frames(x.line, x.delay, count - 1) - 1), x.axis)
    slot, kept = chunk.kept(x, "first", len(places))
    has_them = chunk.valid(x.but(extra=1), count - 1)
    if has_them is not None:
        kept = ops.where(indexed(has_them, x.axis, slice(1)), kept, frames)
    chunk.state.write(slot, kept)
    chunk.needs(x.delay + count, x.line.rate)
    return Whole(kept, waits_for=math.ceil((x.delay + count) / x.line.rate))


def pad(chunk: Chunk, node: TracedOp, x: Timed, *_: Whole) -> list[Streamed]:
    widths, mode, value = list(node.options["widths"]), node.options["mode"], node.options["value"]
    if mode != "constant" and mode not in MIRRORED:
        raise node.refusal(f"pads with {mode!r}, which reads the whole sequence")
    (before, after), widths[x.axis] = widths[x.axis], (0, 0)
    if any(map(any, widths)):
        sizes = x.sizes + np.sum(widths, 1, keepdims=True)
        tensor = ops.pad(x.tensor, widths, mode, value if mode == "constant" and value != 0 else None)
        x = x.but(tensor=tensor, sizes=sizes, is_clean=x.is_clean and (value == 0 or x.delay <= 0))
    chunk.sizing.timeline(node, node.outputs[0].sizes[x.axis], x.line.rate)
    return [PendingPad(x, int(before), int(after), node, mode, value)]


def concatenate(chunk: Chunk, node: TracedOp, *operands: Timed | Whole) -> list[Streamed]:
    """One sequence, with a few frames put before it or after it."""
    body, *others = (x for x in operands if isinstance(x, Timed))
    if others:
        raise node.refusal("puts one sequence after another, so the second needs the end of the first")
    place, axis, wholes = operands.index(body), body.axis, [x for x in operands if isinstance(x, Whole)]
    before, after = wholes[:place], wholes[place:]
    if any(x.summary for x in before):
        raise node.refusal("puts before the sequence what comes later in it, so it needs the future")
    starts = np.cumsum([0, *(value.shape[axis] for value in node.inputs[:place])]).tolist()
    y = chunk.after(chunk.done(PendingPad(body, starts[-1], 0, node)), before)
    for x, start, stop in reversed(list(zip(before, starts, starts[1:], strict=False))):
        if x.number != 0 or stop < starts[-1]:
            for end in [stop] if axis in x.repeats_along else range(stop, start, -1):
                y = y.but(tensor=chunk.filled(y, cut(x.tensor, axis, end - start - 1, stop - end), end))
    tensors = [y.tensor, *(x.tensor for x in after if chunk.is_last)]
    return [chunk.timed(node.outputs[0], ops.concatenate(tensors, axis), axis, y.line.rate, y.delay)]
