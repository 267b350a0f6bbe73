"""Turns the sizes of two traces into the sizes of the chunk at hand."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from keras import ops

from kseq.base.trees import Tensor
from kseq.streaming.errors import Failed
from kseq.streaming.graph.nodes import TracedOp
from kseq.streaming.timing.values import ONE, Size, Timeline, size_of

TIED_TO_LENGTH = "depends on the length of the whole sequence"


class NeedsMultiple(Exception):
    """The lengths of the traces must differ by a multiple of this, so that strides treat both alike."""


def too_short(node: TracedOp) -> Failed:
    failure = Failed(*node.refusal("leaves no frames of the sequence").args)
    failure.progress = node.index
    return failure


class Sizing:
    """`lengths` are those of the traced inputs, and a chunk has `frames`. `unit` must hold whole blocks.

    Attributes:
        block: The fewest input frames that give whole frames at every rate so far.
    """

    def __init__(self, lengths: Size, unit: int, frames: Any) -> None:
        self.lengths, self._unit, self._frames, self.block = lengths, unit, frames, 1
        self._free: dict[Size, Callable[[], Any]] = {}
        self._lines: dict[Size, Timeline] = {}
        self._counts: dict[Fraction, Any] = {Fraction(1): frames}

    @property
    def is_fixed(self) -> bool:
        """Whether the model takes only one length."""
        return self.lengths[0] == self.lengths[1]

    def count(self, rate: Fraction) -> Any:
        """The new frames of this chunk, at that rate."""
        if rate not in self._counts:
            steps = self._frames // rate.denominator if rate.denominator > 1 else self._frames
            self._counts[rate] = steps * rate.numerator if rate.numerator > 1 else steps
        return self._counts[rate]

    def require(self, rate: Fraction) -> Fraction:
        self.block = math.lcm(self.block, rate.denominator)
        if self._unit % self.block:
            raise NeedsMultiple(self.block)
        return rate

    def timeline(
        self, node: TracedOp, size: Any, rate: Fraction, outer: Size = ONE, inner: Size = ONE
    ) -> Timeline:
        """That of an axis of this size."""
        self.require(rate)
        frames = [Fraction(int(n), a * b) for n, a, b in zip(size, outer, inner, strict=True)]
        if not all(frames):
            raise too_short(node)
        first, second = (count - length * rate for count, length in zip(frames, self.lengths, strict=True))
        if first != second:
            raise node.refusal(TIED_TO_LENGTH)
        line = self._lines[size_of(size)] = Timeline(rate, first, outer, inner)
        return line

    def timeline_for(self, node: TracedOp, size: Any) -> Timeline | None:
        """What an axis that the model makes to this size is: time, or else None."""
        first, second = size = size_of(size)
        if first == second or (size not in self._lines and self.free(size) is not None):
            return None
        if size in self._lines:
            return self._lines[size]
        if self.is_fixed or second < first:
            raise node.refusal("takes a size that kseq cannot derive from those of the inputs")
        return self.timeline(node, size, Fraction(second - first, self.lengths[1] - self.lengths[0]))

    def timeline_at(self, node: TracedOp, size: Any) -> Timeline:
        """That of an axis which is known to be time."""
        if line := self._lines.get(size_of(size)) or self.timeline_for(node, size):
            return line
        raise node.refusal(TIED_TO_LENGTH)

    def note(self, tensor: Tensor, sizes: Iterable[Any], time_axes: Sequence[int]) -> None:
        """Remembers where the sizes that are free, such as the batch's, can be read."""
        for axis, (first, second) in enumerate(map(size_of, sizes)):
            if first != second and first and axis not in time_axes:
                self._free.setdefault((first, second), lambda axis=axis: ops.shape(tensor)[axis])  # type: ignore[misc]

    def free(self, size: Any) -> Any:
        """A size that does not depend on the length, as an int or a tensor. None for any other."""
        first, second = size_of(size)
        if first == second:
            return first
        for factors in (some for count in (1, 2, 3) for some in itertools.combinations(self._free, count)):
            a, b = map(math.prod, zip(*factors, strict=True))
            if first % a == 0 and first // a * b == second:
                total = math.prod(
                    (self._free[factor]() for factor in factors[1:]), start=self._free[factors[0]]()
                )
                return total if first == a else total * (first // a)
        return None

    def needed(self, node: TracedOp, size: Any) -> Any:
        if (found := self.free(size)) is None:
            raise node.refusal(TIED_TO_LENGTH)
        return found


def reshaped(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """With a constant shape where it can, which spares a file the arithmetic."""
    if sum(not isinstance(size, int) for size in sizes) == 1:
        sizes = [size if isinstance(size, int) else -1 for size in sizes]
    return ops.reshape(x, tuple(sizes))
