"""What a stream carries from one chunk to the next: arrays of shape (batch, width), zeros at the start."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor
from kseq.streaming.graph.nodes import TracedOp
from kseq.streaming.timing.values import Size

_HALF_WORD = 2**16


class StateSlot(NamedTuple):
    name: str
    shape: tuple[int, ...]  # With the sizes of one row
    batch_axis: int | None
    order: int


class StreamState:
    """The states of one chunk. `before` is None at the start of a stream."""

    def __init__(self, before: Mapping[str, Tensor] | None, rows: Any, batches: Size) -> None:
        self._before, self.rows, self.batches = before, rows, batches
        self._uses: Counter[str] = Counter()
        self._after: list[tuple[StateSlot, Tensor]] = []

    @property
    def after(self) -> dict[str, Tensor]:
        """In the order of the model's operations."""
        return {slot.name: value for slot, value in sorted(self._after, key=lambda entry: entry[0].order)}

    def batch_axis(self, sizes: np.ndarray, time_axis: int | None = None) -> int | None:
        """The axis that holds the batch, perhaps with bands or heads folded in after it."""
        first, second = self.batches
        rows = (axis for axis, (a, b) in enumerate(sizes) if a % first == 0 and a * second == b * first)
        return next((axis for axis in rows if axis != time_axis), None)

    def read(
        self, owner: TracedOp, name: str, sizes: np.ndarray, dtype: Any, time_axis: int | None = None
    ) -> tuple[StateSlot, Tensor]:
        """A state of these `TracedValue.sizes`."""
        axis, sizes = self.batch_axis(sizes, time_axis), sizes.copy()
        if axis is not None:
            sizes[axis] //= self.batches
        if (sizes[:, 0] != sizes[:, 1]).any():
            raise owner.refusal(
                "must keep earlier frames, and a frame has an axis of free size",
                "Give the model's input a fixed size on every axis but the batch and time.",
            )
        slot = StateSlot(self._unused(name), tuple(sizes[:, 0].tolist()), axis, owner.index)
        width = math.prod(slot.shape)
        flat = self._flat(slot.name, 2 * width if _is_wide_integer(dtype) else width)
        if _is_wide_integer(dtype):
            flat = ops.cast(flat[:, :width], dtype) * _HALF_WORD + ops.cast(flat[:, width:], dtype)
        if axis is None:
            return slot, ops.cast(ops.reshape(flat[:1], slot.shape), dtype)
        rest = slot.shape[:axis] + slot.shape[axis + 1 :]
        value = flat if (flat.shape[1],) == rest else ops.reshape(flat, (-1, *rest))
        return slot, ops.cast(ops.moveaxis(value, 0, axis) if axis else value, dtype)

    def write(self, slot: StateSlot, value: Tensor) -> None:
        width = math.prod(slot.shape)
        value = ops.moveaxis(value, slot.batch_axis, 0) if slot.batch_axis else value
        flat = value if tuple(value.shape[1:]) == (width,) else ops.reshape(value, (-1, width))
        flat = ops.broadcast_to(flat, (self.rows, width)) if slot.batch_axis is None else flat
        if _is_wide_integer(flat.dtype):
            flat = ops.concatenate([flat // _HALF_WORD, flat % _HALF_WORD], 1)
        self._after.append((slot, flat if "float64" in str(flat.dtype) else ops.cast(flat, "float32")))

    def _flat(self, name: str, width: int) -> Tensor:
        return ops.zeros((self.rows, width), "float32") if self._before is None else self._before[name]

    def _unused(self, wanted: str) -> str:
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
        while self._uses[name]:  # A layer is called twice, or two names differ only in odd characters.
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] += 1
        return name


def _is_wide_integer(dtype: Any) -> bool:
    """One of these is kept as two floats, since one would round it."""
    return keras.backend.standardize_dtype(dtype).endswith(("int32", "int64"))


class Warmup:
    """Tells the frames of a sequence from those before its start.

    For each rate, a state has a 1 for each of the last frames that came. A count would drift in int8.

    Attributes:
        widths: How many frames back each rate is asked about. The first run finds out.
        is_over: Whether the caller knows that all those states are ones.
    """

    def __init__(
        self, widths: dict[Fraction, int], before: Mapping[str, Tensor] | None, rows: Any, is_over: bool
    ) -> None:
        self.widths, self._before, self._rows, self.is_over = widths, before, rows, is_over

    def has_ended(self) -> Tensor:
        """For all rows, as a scalar."""
        return ops.min(ops.concatenate([self._line(rate)[:, :1] for rate in self.widths], 1)) > 0.5

    def flags(self, rate: Fraction, back: int, count: Any) -> Tensor:
        """(batch, `count`) booleans, for the frames from `back` frames before this chunk's on."""
        width = self.widths[rate] = max(back, self.widths.get(rate, 0))
        line = self._line(rate)
        if isinstance(count, int) and count <= back:
            return (line if count == width else line[:, width - back : width - back + count]) > 0.5
        return self._with_ones(line[:, width - back :] if back < width else line, count)[:, :count] > 0.5

    def after(self, new_frames: Mapping[Fraction, Any]) -> dict[str, Tensor]:
        if self.is_over:
            return {self._name(rate): self._line(rate) for rate in self.widths}
        return {
            self._name(rate): self._with_ones(self._line(rate), new_frames[rate])[:, -width:]
            for rate, width in self.widths.items()
        }

    def _with_ones(self, line: Tensor, count: Any) -> Tensor:
        return ops.concatenate([line, ops.ones((self._rows, count), "float32")], 1)

    def _line(self, rate: Fraction) -> Tensor:
        if self._before is None:
            return ops.zeros((self._rows, self.widths[rate]), "float32")
        return self._before[self._name(rate)]

    def _name(self, rate: Fraction) -> str:
        place = list(self.widths).index(rate)
        return f"warmup_{place + 1}" if place else "warmup"
