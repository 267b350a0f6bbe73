"""What a tensor of the model is, as a stream sees it."""

import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from kseq.base.trees import Tensor
from kseq.streaming.graph.nodes import TracedOp, TracedValue
from kseq.streaming.timing.tables import LagTable

Size = tuple[int, int]  # In the two traces
ONE: Size = (1, 1)


def size_of(pair: Any) -> Size:
    return int(pair[0]), int(pair[1])


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """A tensor with no time axis.

    Attributes:
        known: Its value, if no input and no weight goes into it, with a size of 1 where it repeats itself.
        repeats_along: The axes along which its entries are known to be alike.
        summary: The operation that made it describe the frames so far, if one did.
        is_behind: Whether that leaves out frames that wait for the next chunk.
        waits_for: If it is made of the first frames of a sequence, the input frames until those have come.
    """

    tensor: Tensor
    known: np.ndarray | None = None
    repeats_along: frozenset[int] = frozenset()
    summary: TracedOp | None = None
    is_behind: bool = False
    waits_for: int = 0
    axes = ()

    @property
    def number(self) -> float | None:
        return float(self.known.item()) if self.known is not None and self.known.size == 1 else None

    def least_delay(self, rate: Fraction) -> float:
        """That of a sequence whose frames all read it."""
        return math.floor(max(self.waits_for - 1, 0) * rate) or -math.inf


class Doubt(NamedTuple):
    """A softmax whose row may be masked throughout. The model then takes the mean of all frames."""

    node: TracedOp
    is_at_start: bool  # If not, that happens only at frames which are masked themselves.


class Timeline(NamedTuple):
    """An axis that holds time. For `n` input frames it has `n * rate + surplus` frames.

    Other axes may be folded into it: its size is `outer` * frames * `inner`.
    """

    rate: Fraction
    surplus: Fraction
    outer: Size = ONE
    inner: Size = ONE

    @property
    def is_folded(self) -> bool:
        return (self.outer, self.inner) != (ONE, ONE)

    @property
    def least_delay(self) -> int:
        """With less, a stream would give frames that the whole sequence lacks."""
        return math.ceil(-self.surplus)


@dataclasses.dataclass(frozen=True, eq=False)
class Timed:
    """One chunk of a sequence. After `n` input frames, it ends before the frame `n * rate - delay`.

    It holds `rate` new frames for each of the input's, and `extra` old ones before those. Frames from before
    the start of the sequence hold anything, unless it `is_clean`: then they are zeros. Padding on the left
    makes the delay negative, and the frames that this puts ahead are the extra ones.

    Attributes:
        sizes: Those of the whole tensor, as in `TracedValue.sizes`.
        is_steady: All frames are alike, and `tensor` holds one.
        flattened_by: The reshape that laid the frames side by side, if one did.
    """

    tensor: Tensor
    sizes: np.ndarray
    axis: int
    line: Timeline
    delay: int
    extra: int = 0
    is_clean: bool = False
    is_steady: bool = False
    doubt: Doubt | None = None
    flattened_by: TracedOp | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    @property
    def is_behind(self) -> bool:
        """Whether the whole sequence, if it ended here, would have frames that the stream has yet to give."""
        return self.delay + math.floor(self.line.surplus) > 0

    def but(self, **changes: Any) -> "Timed":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class PendingPad:
    """Padding along time that is not done yet: the window that reads it says how much history to keep."""

    source: Timed
    before: int
    after: int
    node: TracedOp
    mode: str = "constant"  # One of NumPy's, or "lowest" for what no maximum takes
    value: Any = 0

    @property
    def axes(self) -> tuple[int, ...]:
        return self.source.axes

    @property
    def is_with_zeros(self) -> bool:
        return self.mode == "constant" and self.value == 0


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """A tensor that depends only on the positions on its one or two time axes."""

    value: TracedValue
    axes: tuple[int, ...]
    table: LagTable


@dataclasses.dataclass(frozen=True, eq=False)
class Crossed:
    """A tensor with two time axes, such as attention's scores. It is computed once its window is known.

    Attributes:
        known: Its value by position, or NaN where that depends on the data.
        needed: 1 at the lags that a softmax within it sums over. Its period is that of all its patterns.
        masks_by_data: Whether the data say which scores are masked, so that all of a row may be.
    """

    node: TracedOp
    operands: tuple["Streamed", ...]
    axes: tuple[int, ...]
    known: LagTable
    needed: LagTable
    masks_by_data: bool = False
    doubt: Doubt | None = None


Streamed = Whole | Timed | PendingPad | Pattern | Crossed
