"""Decides whether and how a model streams, by reading its traces. No weight and no value has a say."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from kseq.base.errors import plain_message
from kseq.cells import Cell
from kseq.streaming.errors import CannotStream, Failed
from kseq.streaming.graph.reading import ModelTrace, read
from kseq.streaming.inputs import ModelInputs
from kseq.streaming.timing.plan import Chunked
from kseq.streaming.timing.sizing import NeedsMultiple
from kseq.streaming.timing.values import Size

# Only time is larger in the second trace, and each free size shrinks by another share.
_BATCHES, _OTHER_SIZES = (3, 2), [(96, 80), (112, 96), (128, 112), (144, 128)]
_FIRST_UNIT, _LONGEST = 480, 2**26
_FACTORS = (
    32,
    3,
    5,
    7,
    11,
    13,
    17,
    1024,
    441,
)  # Tried on a length that is too short, or that a reshape refuses
_FAR = 2**17  # A slice or a branch that only so long a sequence meets is not seen.


def analyse(
    inputs: ModelInputs, cells: Mapping[int, Cell] | None = None, probed: Sequence[str] = ()
) -> Chunked:
    """`cells` are as for `Rerouting`. With `probed`, the outputs are those of these layers that stream."""
    refusals: list[tuple[bool, int, Sequence[str], str]] = []
    for timed in inputs.time_axes():
        for attempt in _Attempts(inputs, timed, cells or {}, probed):
            try:
                return attempt()
            except CannotStream as refusal:
                refusals.append((isinstance(refusal, Failed), len(refusals), timed, plain_message(refusal)))
    if not refusals:
        raise CannotStream(f"No input of {inputs.model.name!r} has a time axis.")
    *_, reason = min(refusal for refusal in refusals if refusal[2] == refusals[0][2])
    late = [port.name for port in inputs.ports if port.shape[1:2] != (None,) and None in port.shape[2:]]
    raise CannotStream(
        reason + (f" A stream's time is axis 1, and {late[0]!r} is free on a later one." if late else "")
    )


class _Attempts:
    """A model is first taken to be free in its batch and its length, and then tied to those it declares."""

    def __init__(
        self, inputs: ModelInputs, timed: Sequence[str], cells: Mapping[int, Cell], probed: Sequence[str]
    ) -> None:
        self._inputs, self._timed, self._cells, self._probed = inputs, timed, cells, probed
        shapes = [port.shape for port in inputs.ports if port.name in timed]
        self._batch, self._length = shapes[0][0], None if any(s[1] is None for s in shapes) else shapes[0][1]
        self._is_alike = len({shape[1] for shape in shapes}) == 1
        self._read = functools.cache(self._trace)

    def __iter__(self) -> Iterator[Callable[[], Chunked]]:
        length = self._length or 1
        for batches in [_BATCHES, *([(self._batch, self._batch)] if self._batch else [])]:
            # One frame is how a stateful model is fed, and an example is only one: neither declares a length.
            if length == 1 or not self._inputs.are_declared:
                yield functools.partial(self._of_any_length, batches)
            else:
                yield functools.partial(self._fitted, batches, length, lambda unit: (length, length + unit))
            if self._length and self._is_alike:
                yield functools.partial(self._fitted, batches, length, lambda _: (length, length))

    def _of_any_length(self, batches: Size) -> Chunked:
        """Finds a length that the model takes. A factor is kept if the model comes further with it."""
        unit, failure, factors = _FIRST_UNIT, None, iter(_FACTORS)
        while True:
            try:
                unit = self._fitted(batches, unit, lambda unit: (unit, 2 * unit)).unit
                return self._fitted(batches, unit, lambda unit: (unit, unit * max(2, _FAR // unit)))
            except Failed as latest:
                if failure is None or latest.progress > failure.progress:
                    failure, factors = latest, iter(_FACTORS)
                if not (unit := next((failure.unit * n for n in factors if failure.unit * n < _LONGEST), 0)):
                    raise failure from None

    def _fitted(self, batches: Size, unit: int, lengths: Callable[[int], Size]) -> Chunked:
        while True:
            traces = [self._read(*sizes) for sizes in zip((0, 1), batches, lengths(unit), strict=True)]
            try:
                return Chunked(self._inputs, self._timed, traces, unit, bool(self._probed))
            except NeedsMultiple as needed:
                unit = math.lcm(unit, *needed.args)
            except Failed as failure:
                failure.unit = unit
                raise

    def _trace(self, which: int, batch: int, length: int) -> ModelTrace:
        def size(port_is_timed: bool, axis: int, declared: int | None) -> int:
            if axis == 0 or (axis == 1 and port_is_timed):
                return length if axis else batch
            return declared or _OTHER_SIZES[axis % len(_OTHER_SIZES)][which]

        shapes = [
            tuple(size(port.name in self._timed, *each) for each in enumerate(port.shape))
            for port in self._inputs.ports
        ]
        return read(self._inputs, shapes, self._cells, self._probed)
