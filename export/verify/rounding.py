"""The measure of a float file, which may differ from its model by rounding alone.

A chaotic network doubles a rounding error every few steps, in a right file too. So where a run is off, what
is judged is the outputs that do not move when the model's own weights change by a rounding error.
"""

from collections.abc import Sequence

import numpy as np

from kseq.base.ports import Arrays, magnitude, relative_errors
from kseq.export.trace.subject import Subject
from kseq.export.verify.feeding import Case

TOLERANCE = 1e-4
_NOISE = 1e-6
_VARIATIONS = 100  # So at the default tolerance, no channel is off by more than 1% of its own range.
_WILD = 4.0  # Two orbits of one chaotic network are never so far apart.


class Rounding:
    """Errors are relative to the largest value that an output has on the usual inputs, or in its own run."""

    def __init__(self, subject: Subject, usual: Sequence[Case], tolerance: float) -> None:
        self._subject, self._steady = subject, max(tolerance, TOLERANCE) / 4
        self._usual = usual

    def error(self, case: Case, actual: Arrays) -> float:
        errors = (relative_errors(x, actual[n], self._scale(case, n)) for n, x in case.expected.items())
        return max(float(each.max(initial=0)) for each in errors)

    def determined_error(self, case: Case, actual: Arrays) -> float | None:
        """The error of the outputs that rounding does not move, or None if it moves them all."""
        disturbed = [self._subject.reference(case.inputs, _NOISE) for _ in range(3)]
        errors = []
        for name, wanted in case.expected.items():
            scale = self._scale(case, name)
            found = relative_errors(wanted, actual[name], scale)
            if wanted.shape != actual[name].shape:
                return np.inf
            if not wanted.size:
                continue
            moved = np.max([relative_errors(wanted, other[name], scale) for other in disturbed], axis=0)
            # Once a row's state has parted, a later step that agrees does so by chance.
            shape = (
                wanted.shape[:2] if wanted.ndim > 2 else wanted.shape[:1] + (1,) * (2 - min(wanted.ndim, 1))
            )
            broken = ~(wanted < np.inf).reshape(*shape, -1).all(-1)
            moved, found = (x.reshape(*shape, -1).max(-1) for x in (moved, found))
            moved = np.maximum.accumulate(np.where(broken, np.inf, moved), axis=1)
            judged = (moved <= self._steady) | (found > np.maximum(_WILD, 10 * moved))
            errors += [float(found[judged].max())] if judged.any() else []
        return max(errors, default=None)

    def _scale(self, case: Case, name: str) -> np.ndarray:
        return _scales([each.expected[name] for each in (*self._usual, case)])


def _scales(samples: Sequence[np.ndarray]) -> np.ndarray:
    """The largest value, but less for a channel whose own variation would be lost beside that."""
    largest = np.array(max(map(magnitude, samples)))
    if largest <= 1 or len({x.shape[-1:] for x in samples}) > 1 or samples[0].ndim < 2:
        return largest
    columns = [
        np.nan_to_num(x.reshape(-1, x.shape[-1]).astype("float32", copy=False)) for x in samples if x.size
    ]
    low, high = np.min([x.min(0) for x in columns], 0), np.max([x.max(0) for x in columns], 0)
    spans = high.astype(float) - low
    # A rectifier may hardly move, and a channel that cancels to zero holds only the others' rounding.
    is_idle = (low == 0) | (spans < 2 * _NOISE * largest)
    return np.where(
        is_idle, largest, np.minimum(largest, _VARIATIONS * np.maximum(spans, 1e-3 * np.abs(high)))
    )
