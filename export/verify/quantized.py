"""Holds a quantized file to its model, on the file's own carried state.

One frame near a decision can flip a probability in a sound file, so the largest error says little.
The measure is the root mean square of the error, relative to that of the output, in each quarter of the runs.

A network that never trained on long streams can latch onto another answer for a while after any disturbance
at all. So a streaming file meets the tolerance in windows restarted from Keras's state, and left to itself it
must only not come apart.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.network.lowering import INFINITE
from kseq.export.quantize.calibration import Runs, steps
from kseq.export.runtime import runners
from kseq.export.runtime.worker import isolated
from kseq.export.trace.subject import Subject
from kseq.export.verify import floating

TOLERANCES = {"float16": 0.02, "dynamic": 0.15, "int16x8": 0.15, "int8": 0.2}
APART = 0.5  # The error of a frame that has little to do with the model's.
WINDOW = 200
_READING = 50  # The steps between readings of a free run, for outputs that have no time axis.
_PARTS = 4
_MOST_CHECKED = 48

Errors = dict[str, np.ndarray]  # For each output, the mean square of the relative error at each step.


def verify(
    subject: Subject,
    content: bytes,
    runs: Runs,
    tolerance: float,
    opener: floating.Opener = runners.open_bytes,
) -> tuple[floating.Verdict, dict[str, Any]]:
    """The verdict, and the details for the report."""
    cases = runs.sequences[:_MOST_CHECKED]
    judge = _Judge(subject, content, opener)
    errors = _by_quarter(judge.errors(cases, restarted=True))
    if not np.max(errors) <= tolerance:
        raise _refusal(subject, errors, f"{len(cases)} runs", f"the tolerance is {tolerance:g}")

    longest = max([*cases, runs.stream or cases[0]], key=lambda case: steps(subject, case))
    length, limit = steps(subject, longest), max(tolerance, APART)
    free = judge.free_errors(longest)
    drift = _by_quarter([free])
    turned = longest | {name: np.roll(longest[name], length // 2, 1) for name in subject.timed}
    if runs.stream and _is_apart(free, limit) and _is_apart(judge.free_errors(turned), limit):
        raise _refusal(
            subject, drift, f"{length} steps with no reset", f"mostly above {limit:g} it has come apart"
        )

    sizes = sorted({(len(next(iter(case.values()))), steps(subject, case)) for case in (*cases, longest)})
    ends = [-(-length * (part + 1) // len(drift)) for part in range(len(drift))]
    return (
        floating.Verdict(max(errors), drift[-1], tolerance, sizes[:1] + sizes[1:][-3:]),
        {"drift_by_step": {end: float(f"{error:.2g}") for end, error in zip(ends, drift, strict=True)}},
    )


class _Judge:
    def __init__(self, subject: Subject, content: bytes, opener: floating.Opener) -> None:
        self._subject, self._content, self._opener = subject, content, opener
        self._sizes: dict[str, float] = {}

    def free_errors(self, case: Arrays) -> Errors:
        chunks = self.errors([case], restarted=False)
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def errors(self, cases: Sequence[Arrays], restarted: bool) -> list[Errors]:
        """Those of each chunk."""
        subject = self._subject
        expected: list[Arrays] = []
        windows: list[tuple[Arrays, Arrays | None]] = []
        for case in cases:
            length, state = steps(subject, case), None
            size = (WINDOW if restarted else _READING) if subject.streaming else length
            size += -size % (subject.length or 1)
            for t in range(0, length, size):
                chunk = case | {name: case[name][:, t : t + size] for name in subject.timed}
                windows.append((chunk, state or {} if restarted or not t else None))
                outputs, state = subject.advance(chunk, state) if subject.streaming else (None, None)
                # Chunks of any length share a trace. The first is held to the model itself, as given.
                expected.append(
                    outputs if outputs and (self._sizes or expected) else subject.reference(chunk)
                )
        actual = isolated(_run, self._content, windows, self._opener)
        for wanted, got in zip(expected, actual, strict=True):
            for name in wanted:  # No integer holds a score of "never", and it would swamp the measure.
                if wanted[name].dtype.kind == "f" and wanted[name].shape == got[name].shape:
                    never = (wanted[name] <= -INFINITE) & (got[name] < 0)
                    wanted[name], got[name] = np.where(never, 0, wanted[name]), np.where(never, 0, got[name])
        self._sizes = self._sizes or {
            name: float(np.mean([np.mean(np.square(run[name], dtype="float64")) for run in expected])) or 1.0
            for name in expected[0]
        }
        return [
            {name: self._by_step(name, wanted[name], got[name], steps(subject, chunk)) for name in wanted}
            for wanted, got, (chunk, _) in zip(expected, actual, windows, strict=True)
        ]

    def _by_step(self, name: str, wanted: np.ndarray, got: np.ndarray, length: int) -> np.ndarray:
        if wanted.shape != got.shape:
            return np.array([np.inf])
        is_float = wanted.dtype.kind == "f"
        squares = np.square(wanted - got, dtype="float64") / self._sizes[name] if is_float else wanted != got
        timed = squares.shape[1:2] == (length,) and squares.ndim > 1 + is_float
        return squares.mean(axis=(0, *range(2, squares.ndim))) if timed else squares.mean().reshape(1)


def _run(
    content: bytes, windows: Sequence[tuple[Arrays, Arrays | None]], opener: floating.Opener
) -> list[Arrays]:
    runner, results = opener(content), []
    for chunk, state in windows:
        if state is not None:
            runner.state = state
        results.append(runner.feed(chunk))
    return results


def _by_quarter(runs: Sequence[Errors]) -> list[float]:
    """The worst output's error in each quarter. An output with no time axis has only the last."""
    quarters = []
    for part in reversed(range(_PARTS)):
        pooled = [
            np.concatenate([np.array_split(run[name][::-1], _PARTS)[part] for run in runs])
            for name in runs[0]
        ]
        if means := [squares.mean() for squares in pooled if squares.size]:
            quarters.append(float(np.sqrt(np.max(means))))
    return quarters


def _is_apart(errors: Errors, limit: float) -> bool:
    """One frame at the very end is too little to go by."""
    return any(len(squares) > 1 and not np.median(squares) <= limit**2 for squares in errors.values())


def _refusal(subject: Subject, errors: Sequence[float], where: str, rule: str) -> ExportError:
    return ExportError(
        f"The quantized file does not match the model {subject.model.name!r}. Over {where}, its relative "
        f"error goes {', '.join(f'{error:.2g}' for error in errors)} from start to end, and {rule}. Nothing "
        "was written. Pass `calibration` that is as long and as varied as real input, or keep more bits "
        '("int16x8", then "dynamic", then "float16"). To accept the error, pass `tolerance`.'
    )
