"""One chunk of a stream, and the few things that every rule is made of: history, delay and padding."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from keras import ops

from kseq.base.trees import Tensor
from kseq.streaming import framing
from kseq.streaming.graph.nodes import TracedOp, TracedValue
from kseq.streaming.timing.sizing import Sizing, reshaped
from kseq.streaming.timing.state import StateSlot, StreamState, Warmup
from kseq.streaming.timing.values import ONE, PendingPad, Timed, Timeline, Whole, size_of

# For each mode of padding, how far into the sequence the first of `n` added frames is taken from.
MIRRORED = {"reflect": lambda n: n, "symmetric": lambda n: n - 1, "edge": lambda n: 0}


class Chunk:
    """If it `is_last`, the sequence ends with it, and each tensor runs to its true end, padding included.

    Attributes:
        node: The operation under way, after which states are named.
        lead: The input frames before every tensor has a frame.
        suits_windows: Whether all frames are pooled, or a recurrent layer decodes a summary of them.
    """

    node: TracedOp

    def __init__(self, sizing: Sizing, state: StreamState, warmup: Warmup, is_last: bool = False) -> None:
        self.sizing, self.state, self.is_last, self._warmup = sizing, state, is_last, warmup
        self.lead, self.suits_windows = 0, False
        self.recurrent_rates: list[Fraction] = []
        self._results: dict[Any, Any] = {}

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def timed(
        self, value: TracedValue, tensor: Tensor, axis: int, rate: Fraction, delay: int, **folds: Any
    ) -> Timed:
        """The result of an operation."""
        line = self.sizing.timeline(self.node, value.sizes[axis], rate, **folds)
        self.needs(delay, rate)
        return Timed(tensor, value.sizes, axis, line, delay, max(-delay, 0), is_clean=delay <= 0)

    def needs(self, frames: int, rate: Fraction) -> None:
        self.lead = max(self.lead, math.ceil(frames / rate))

    def frames(self, line: Timeline, delay: int, extra: int) -> Any:
        """How many a tensor holds."""
        more = extra + (delay + math.floor(line.surplus) if self.is_last else 0)
        return self.sizing.count(line.rate) + more if more else self.sizing.count(line.rate)

    def extent(self, line: Timeline, delay: int, extra: int) -> Any:
        """The size of its time axis."""
        folds = [self.sizing.needed(self.node, size) for size in (line.outer, line.inner) if size != ONE]
        return math.prod(folds, start=self.frames(line, delay, extra))

    def shape(self, sizes: np.ndarray, extents: Mapping[int, Any]) -> list[Any]:
        """`extents` has the sizes of the time axes."""
        return [extents[a] if a in extents else self.sizing.needed(self.node, s) for a, s in enumerate(sizes)]

    def again(
        self, node: TracedOp, tensors: Sequence[Tensor], extents: Mapping[int, Any]
    ) -> Sequence[Tensor]:
        """An operation that does nothing along time."""
        if node.role == "slice":
            return [self.sliced(node, tensors[0])]
        if node.role not in ("reshape", "broadcast"):
            assert node.apply
            return node.apply(*tensors)
        if np.array_equal(node.inputs[0].sizes, node.outputs[0].sizes):
            return tensors
        resize = reshaped if node.role == "reshape" else ops.broadcast_to
        return [resize(tensors[0], self.shape(node.outputs[0].sizes, extents))]

    def sliced(self, node: TracedOp, tensor: Tensor, but_for: int | None = None) -> Tensor:
        def end(places: Sequence[int], size: np.ndarray) -> Any:
            first, second = size_of(np.subtract(places, size))
            if places[0] < 0 or first == second >= 0:
                return None
            return first if first == second and size[0] != size[1] else self.sizing.needed(node, places)

        assert node.axes
        index = [slice(None)] * len(tensor.shape)
        for axis in (axis for axis, target in enumerate(node.axes[0]) if target < 0 and axis != but_for):
            (a, b), size = (
                (each.options["ranges"][axis] for each in (node, node.twin)),
                node.inputs[0].sizes[axis],
            )
            index[axis] = (
                slice(end((a.start, b.start), size), end((a.stop, b.stop), size), a.step) if a else slice(0)
            )
        return tensor[tuple(index)] if any(part.step or part.stop == 0 for part in index) else tensor

    # History and delay.

    def kept(
        self, x: Timed, name: str, frames: int, owner: TracedOp | None = None
    ) -> tuple[StateSlot, Tensor]:
        """A state that is shaped like so many frames of `x`."""
        owner, sizes = owner or self.node, x.sizes.copy()
        sizes[x.axis] = frames
        return self.state.read(owner, f"{owner.place.path}_{name}", sizes, x.tensor.dtype, x.axis)

    def laid(self, x: Timed, delay: int, extra: int | None = None, owner: TracedOp | None = None) -> Timed:
        """The same sequence, later or with more of its past."""
        extra = max(-delay, 0) if extra is None else extra
        if x.is_steady:
            tensor = ops.broadcast_to(
                x.tensor, self.shape(x.sizes, {x.axis: self.extent(x.line, delay, extra)})
            )
            return x.but(
                tensor=tensor, delay=delay, extra=extra, is_steady=False, is_clean=delay + extra <= 0
            )
        if (delay, extra) == (x.delay, x.extra):
            return x
        if x.line.is_folded:
            y = self.laid(self._unfolded(x), delay, extra, owner)
            tensor = reshaped(y.tensor, self.shape(x.sizes, {x.axis: self.extent(x.line, delay, extra)}))
            return x.but(tensor=tensor, delay=delay, extra=extra)
        missing = delay + extra - x.delay - x.extra
        tensor = self._with_history(x, missing, owner) if missing > 0 else x.tensor
        tensor = cut(tensor, x.axis, max(-missing, 0), 0 if self.is_last else delay - x.delay)
        return x.but(tensor=tensor, delay=delay, extra=extra)

    def in_order(self, x: Timed) -> Timed:
        """With each frame once, as a running state needs."""
        return self.laid(x, max(x.delay, 0), 0)

    def after(self, x: Timed, operands: Sequence[Any]) -> Timed:
        """Late enough for the first frames that any of the `operands` is made of."""
        least = max(
            (each.least_delay(x.line.rate) for each in operands if isinstance(each, Whole)), default=x.delay
        )
        return self.laid(x, int(least)) if least > x.delay else x

    def aligned(self, operands: Sequence[Timed]) -> list[Timed]:
        """Where branches meet, the earlier ones wait."""
        if len({x.line for x in operands}) > 1:
            raise self.node.refusal("joins frames from different places in the sequence")
        delays = [x.delay for x in operands if not x.is_steady] or [operands[0].delay]
        return [self.laid(x, max(delays)) for x in operands]

    def _with_history(self, x: Timed, frames: int, owner: TracedOp | None) -> Tensor:
        def extended() -> Tensor:
            slot, history = self.kept(x, "history", frames, owner)
            tensor = ops.concatenate([history, x.tensor], x.axis)
            self.state.write(slot, cut(tensor, x.axis, -frames - x.extra, x.extra))
            return tensor

        return self.once(("history", x, frames), extended)

    def _unfolded(self, x: Timed) -> Timed:
        sizes = np.array([*x.sizes[: x.axis], x.line.outer, ONE, x.line.inner, *x.sizes[x.axis + 1 :]])
        tensor = reshaped(x.tensor, self.shape(sizes, {x.axis + 1: self.frames(x.line, x.delay, x.extra)}))
        return x.but(tensor=tensor, sizes=sizes, axis=x.axis + 1, line=x.line._replace(outer=ONE, inner=ONE))

    # The start of the sequence.

    def valid(self, x: Timed, first: int = 0) -> Tensor | None:
        """Which frames are the `first` of the sequence or later, shaped to broadcast. None if all are."""
        if (back := x.delay + x.extra + first) <= 0 or self._warmup.is_over:
            return None
        count, sizes = self.frames(x.line, x.delay, x.extra), [1] * len(x.sizes)
        key = "valid", x.line, x.delay, x.extra, back
        flags = self.once(key, lambda: self._warmup.flags(x.line.rate, back, count))
        sizes[x.axis] = count
        if self.state.batch_axis(x.sizes, x.axis) != 0:
            return reshaped(flags[:1], sizes)
        copies = int(x.sizes[0, 0]) // self.state.batches[0]
        flags = ops.repeat(flags, copies, 0) if copies > 1 else flags
        return flags if len(sizes) == 2 else reshaped(flags, [ops.shape(flags)[0], *sizes[1:]])

    def start_in(self, x: Timed) -> Any:
        """Where in this chunk the sequence starts: 0 if it did so earlier, or is yet to."""
        if (valid := self.valid(x)) is None:
            return 0
        flags = ops.cast(ops.reshape(valid[:1], (1, -1)), "float32")
        return ops.cast(ops.argmax(flags, 1), "int32")

    def filled(self, x: Timed, value: Any, first: int = 0) -> Tensor:
        """With `value` in the frames before the `first`."""
        valid = self.valid(x, first)
        return x.tensor if valid is None else ops.where(valid, x.tensor, ops.cast(value, x.tensor.dtype))

    def cleaned(self, x: Timed) -> Timed:
        if x.is_clean:
            return x
        y = self.laid(x, x.delay)
        return self.once(("clean", x), lambda: y.but(tensor=self.filled(y, 0), is_clean=True))

    # Windows.

    def windows(self, x: PendingPad, size: int, stride: int = 1) -> tuple[Timed, int]:
        """The padded frames that this chunk's windows cover, and the delay of the windows.

        The frames keep the numbers that they have in `x.source`.
        """
        source, reach = x.source, size - 1
        self.sizing.require(source.line.rate / stride)
        is_mirrored = x.before > 0 and x.mode in MIRRORED
        # The first window waits until the frames have come that its padding mirrors.
        waits = max(x.before + MIRRORED[x.mode](x.before) - reach, 0) if is_mirrored else 0
        delay = (source.delay - x.before + reach + waits) // stride
        source = self.cleaned(source) if x.before and (x.is_with_zeros or x.mode == "lowest") else source
        extra = stride * max(delay, 0) + x.before - source.delay
        # The padding at the end may mirror more frames than the windows cover.
        spare = max(MIRRORED[x.mode](x.after) - extra, 0) if x.after and x.mode in MIRRORED else 0
        y = self.laid(source, source.delay, extra + spare, x.node)
        tensor, mode, value = y.tensor, x.mode, x.value
        if mode == "lowest":
            value = ops.min(tensor, y.axis, keepdims=True)
        if is_mirrored:
            tensor = self._mirrored(y, mode)
        elif x.before and not x.is_with_zeros:
            tensor = self.filled(y, value)
        if self.is_last and x.after and mode == "lowest":
            tensor = ops.concatenate([tensor, *[value] * x.after], y.axis)
        elif self.is_last:
            tensor = framing.padded(tensor, 0, x.after, mode, y.axis, value if mode == "constant" else None)
        return y.but(tensor=cut(tensor, y.axis, spare, 0 if self.is_last else waits), extra=extra), delay

    def _mirrored(self, x: Timed, mode: str) -> Tensor:
        if self.valid(x) is None:
            return x.tensor
        start, count = self.start_in(x), self.frames(x.line, x.delay, x.extra)
        places = ops.arange(count, dtype="int32")
        images = start if mode == "edge" else 2 * start - (mode == "symmetric") - places
        return ops.take(x.tensor, ops.minimum(ops.maximum(places, images), count - 1), x.axis)

    def done(self, x: PendingPad) -> Timed:
        """The padded sequence, for an operation that is no window."""
        return self.once(("padded", x), lambda: self._done(x))

    def _done(self, x: PendingPad) -> Timed:
        (y, delay), more = self.windows(x, 1), x.before + x.after
        sizes, line = y.sizes.copy(), y.line._replace(surplus=y.line.surplus + more)
        sizes[y.axis] += more
        is_clean = delay <= 0 or (x.is_with_zeros and y.is_clean)
        return y.but(sizes=sizes, line=line, delay=delay, extra=max(-delay, 0), is_clean=is_clean)

    def cropped(self, x: Timed, before: int, after: int) -> Timed:
        line = x.line._replace(surplus=x.line.surplus - before - after)
        tensor = trimmed(x.tensor, x.axis, 0, after) if self.is_last else x.tensor
        y = x.but(tensor=tensor, line=line, delay=x.delay + before, is_clean=x.is_clean and not before)
        return self.laid(y, max(y.delay, line.least_delay))


def indexed(tensor: Tensor, axis: int, part: slice) -> Tensor:
    return tensor[(*[slice(None)] * axis, part)]


def cut(tensor: Tensor, axis: int, start: int, from_end: int = 0) -> Tensor:
    return indexed(tensor, axis, slice(start or None, -from_end or None)) if start or from_end else tensor


def trimmed(tensor: Tensor, axis: int, before: int, after: int) -> Tensor:
    """A negative `after` adds zeros."""
    return framing.padded(cut(tensor, axis, before, max(after, 0)), 0, max(-after, 0), axis=axis)
