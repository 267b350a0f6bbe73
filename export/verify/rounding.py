"""The measure of a float file, which may differ from its model by rounding alone.

A chaotic network doubles a rounding error every few steps, in a right file too. So where a run is off, what
is judged is the outputs that do not move when the model's own weights change by a rounding error.
"""

from collections.abc import Sequence

import numpy as np

from kseq.base.ports import Arrays, magnitude, relative_errors
from kseq.export.errors import ExportError
from kseq.export.trace.subject import Subject
from kseq.export.verify.feeding import Case

TOLERANCE = 1e-4
_NOISE = 1e-6
_WILD = 4.0  # Two orbits of one chaotic network are never so far apart.


class Rounding:
    """Errors are relative to the largest value that an output has on the usual inputs, or in its own run."""

    def __init__(self, subject: Subject, usual: Sequence[Case], tolerance: float) -> None:
        self._subject, self._steady = subject, max(tolerance, TOLERANCE) / 4
        for name in usual[0].expected:
            if all(np.isnan(case.expected[name]).all() for case in usual):
                raise ExportError(
                    f"The output {name!r} of {subject.model.name!r} is NaN on the inputs that were to verify "
                    "it. Pass `example_inputs` on which it is not."
                )
        self._scales = {name: max(magnitude(c.expected[name]) for c in usual) for name in usual[0].expected}

    def error(self, case: Case, actual: Arrays) -> float:
        return max(float(self._errors(case, name, actual[name]).max(initial=0)) for name in case.expected)

    def determined_error(self, case: Case, actual: Arrays) -> float | None:
        """The error of the outputs that rounding does not move, or None if it moves them all."""
        disturbed = [self._subject.reference(case.inputs, _NOISE) for _ in range(3)]
        errors = []
        for name, wanted in case.expected.items():
            found = self._errors(case, name, actual[name])
            if wanted.shape != actual[name].shape:
                return np.inf
            if not wanted.size:
                continue
            moved = np.max([self._errors(case, name, other[name]) for other in disturbed], axis=0)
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

    def _errors(self, case: Case, name: str, actual: np.ndarray) -> np.ndarray:
        wanted = case.expected[name]
        return relative_errors(wanted, actual, max(self._scales[name], magnitude(wanted)))
