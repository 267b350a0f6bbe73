"""Runs a file in its real runtime against the Keras model, before the file is written.

A chaotic network doubles a rounding error every few steps, in a correct file too. So where a long run drifts
past the tolerance, what is judged is the outputs that a rounding error in Keras's own weights does not move,
and, in a streaming file, short windows restarted from Keras's state.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kseq.base.ports import Arrays, magnitude, relative_errors
from kseq.export.errors import ExportError
from kseq.export.runtime import runners
from kseq.export.runtime.worker import isolated
from kseq.export.trace.subject import Subject
from kseq.streaming.hooks import MeasuresError

Opener = Callable[[bytes], runners.Runner]

FLOAT_TOLERANCE = 1e-4
WINDOW = 8
_SIZES = (5, WINDOW - 1), (1, 1), (2, 37), (1, 300)  # Batch and length.
_CHUNKS = 1, 3, 1, 16, 2, 35, 150
_MOST_VALUES = 20_000_000  # In the inputs or outputs of one run.
_MOST_EAGER_STEPS = 64
_ROUNDING = 1e-6


class Verdict(NamedTuple):
    max_error: float
    drift: float  # The error of the longest run, left to itself.
    tolerance: float
    runs: Sequence[tuple[int, int]]  # The batch and the length of each.


class TooChaotic(ExportError):
    """No output of the file is well enough determined to be compared."""

    def __init__(self, message: str, drift: float = np.inf) -> None:
        super().__init__(message)
        self.drift = drift


def verify(
    subject: Subject,
    content: bytes,
    tolerance: float = FLOAT_TOLERANCE,
    cases: Sequence[Arrays] | None = None,
    opener: Opener = runners.open_bytes,
) -> Verdict:
    pairs = list(default_cases(subject)) if cases is None else [(c, subject.reference(c)) for c in cases]
    cases, expected = [case for case, _ in pairs], [outputs for _, outputs in pairs]
    actual = [joined(subject, run) for run in run_file(content, [_chunks(subject, c) for c in cases], opener)]
    sizes = [_size(subject, case) for case in cases]
    longest = max(range(len(cases)), key=lambda index: sizes[index][1])
    if judge := subject.speaker(MeasuresError):
        free = errors = [float(judge.export_error(*run)) for run in zip(cases, expected, actual, strict=True)]
    else:
        scales = _scales(subject, expected)
        free = errors = [_worst(wanted, got, scales) for wanted, got in zip(expected, actual, strict=True)]
        if max(free) > tolerance and np.isfinite(free).all():
            judged = [
                error
                if length <= WINDOW
                else _error_but_for_chaos(subject, content, opener, case, wanted, got, scales, tolerance)
                for error, (_, length), case, wanted, got in zip(
                    free, sizes, cases, expected, actual, strict=True
                )
            ]
            if all(error is None for error in judged):
                raise TooChaotic(
                    f"The model {subject.model.name!r} is chaotic: rounding its weights changes all its "
                    "outputs by more than the tolerance, so no file can be checked against it. Export it "
                    "with `streaming=True` or a shorter `length`, or pass a larger `tolerance`.",
                    free[longest],
                )
            errors = [error or 0.0 for error in judged]
    if not np.max(errors) <= tolerance:
        batch, length = sizes[int(np.argmax(errors))]
        raise ExportError(
            f"The exported file does not match the model {subject.model.name!r}: with a batch of {batch} and "
            f"{length} steps the relative error is {np.max(errors):.3g}, and the tolerance is {tolerance:g}. "
            "Nothing was written. A layer that is random at inference, or acts differently when traced, does "
            "this. If random values are not valid inputs, pass `example_inputs`; to accept the error, pass "
            "`tolerance`."
        )
    return Verdict(max(errors), free[longest], tolerance, sizes)


def run_file(
    content: bytes, runs: Sequence[Sequence[Arrays]], opener: Opener = runners.open_bytes
) -> list[list[Arrays]]:
    """The outputs of each chunk of each run. The state is carried within a run."""
    return isolated(_run, content, runs, opener)


def joined(subject: Subject, chunks: Sequence[Arrays]) -> Arrays:
    """What a whole sequence gives, from the outputs of its chunks."""
    return chunks[-1] | {
        name: np.concatenate([c[name] for c in chunks], 1) for name in subject.sequence_outputs
    }


def _run(content: bytes, runs: Sequence[Sequence[Arrays]], opener: Opener) -> list[list[Arrays]]:
    runner, results = opener(content), []
    for chunks in runs:
        runner.reset()
        results.append([runner.feed(chunk) for chunk in chunks])
    return results


def _run_windows(
    content: bytes, windows: Sequence[tuple[Arrays, Arrays]], opener: Opener
) -> list[tuple[Arrays, Arrays]]:
    runner, results = opener(content), []
    for chunk, state in windows:
        runner.state = state
        results.append((runner.feed(chunk), runner.state))
    return results


def default_cases(subject: Subject) -> Iterator[tuple[Arrays, Arrays]]:
    """Inputs of several sizes, each with the model's outputs. A size that the model refuses is left out."""
    fixed, values_per_step, failure = subject.length, 0.0, None
    brief = subject.reference.unrolls or (fixed and not subject.streaming)
    for index, (batch, length) in enumerate(_SIZES[:-1] if brief else _SIZES):
        batch = subject.batch or batch
        length = min(length, max(WINDOW, int(_MOST_VALUES / batch / (values_per_step or 1))))
        if fixed:
            length = fixed * (-(-length // fixed) if subject.streaming else 1)
        case = subject.draw(batch, length)
        try:
            outputs = subject.reference(case, eagerly=not index and length <= _MOST_EAGER_STEPS)
        except ExportError as error:
            failure = error
            continue
        if all(value.size for value in outputs.values()):
            values_per_step = sum(v.size for v in (*case.values(), *outputs.values())) / batch / length
            yield case, outputs
    if not values_per_step:
        raise failure or ExportError(
            f"The outputs of {subject.model.name!r} are empty. Pass `example_inputs`."
        )


def _size(subject: Subject, case: Arrays) -> tuple[int, int]:
    return len(next(iter(case.values()))), max((case[name].shape[1] for name in subject.timed), default=1)


def _chunks(subject: Subject, case: Arrays, sizes: Sequence[int] = _CHUNKS) -> list[Arrays]:
    if not subject.streaming:
        return [case]
    length = _size(subject, case)[1]
    ends = itertools.accumulate(itertools.cycle([subject.length] if subject.length else sizes), initial=0)
    spans = itertools.takewhile(lambda span: span[0] < length, itertools.pairwise(ends))
    return [case | {name: case[name][:, start:stop] for name in subject.timed} for start, stop in spans]


def _scales(subject: Subject, expected: Sequence[Arrays]) -> dict[str, float]:
    for name in expected[0]:
        if all(np.isnan(outputs[name]).all() for outputs in expected):
            raise ExportError(
                f"The output {name!r} of {subject.model.name!r} is NaN on the inputs that were to verify "
                "it. Pass `example_inputs` on which it is not."
            )
    return {name: max(magnitude(outputs[name]) for outputs in expected) for name in expected[0]}


def _worst(expected: Arrays, actual: Arrays, scales: dict[str, float]) -> float:
    return max(
        float(relative_errors(value, actual[name], scales.get(name)).max())
        for name, value in expected.items()
    )


def _error_but_for_chaos(
    subject: Subject,
    content: bytes,
    opener: Opener,
    case: Arrays,
    expected: Arrays,
    actual: Arrays,
    scales: dict[str, float],
    tolerance: float,
) -> float | None:
    error = _determined_error(subject, case, expected, actual, scales, tolerance)
    if not subject.streaming:
        return error
    return max(error or 0.0, _windowed_error(subject, content, case, scales, opener))


def _windowed_error(
    subject: Subject, content: bytes, case: Arrays, scales: dict[str, float], opener: Opener
) -> float:
    chunks = _chunks(subject, case, [WINDOW])
    expected = [subject.advance(chunks[0])]
    for chunk in chunks[1:]:
        expected.append(subject.advance(chunk, expected[-1][1]))
    starts: list[Arrays] = [{}, *(state for _, state in expected[:-1])]
    actual = isolated(_run_windows, content, list(zip(chunks, starts, strict=True)), opener)
    return max(
        max(_worst(wanted[0], got[0], scales), _worst(wanted[1], got[1], {}))
        for wanted, got in zip(expected, actual, strict=True)
    )


def _determined_error(
    subject: Subject,
    case: Arrays,
    expected: Arrays,
    actual: Arrays,
    scales: dict[str, float],
    tolerance: float,
) -> float | None:
    """The error of the outputs that rounding does not move, or None if it moves them all."""
    disturbed = [subject.reference(case, noise=_ROUNDING) for _ in range(2)]
    errors = []
    for name, wanted in expected.items():
        moved = np.max([relative_errors(wanted, other[name], scales[name]) for other in disturbed], axis=0)
        found = relative_errors(wanted, actual[name], scales[name])
        if wanted.ndim < 3:
            moved, found = moved.reshape(1, 1, -1), found.reshape(1, 1, -1)
        moved, found = (x.max(axis=(0, *range(2, x.ndim))) for x in (moved, found))  # [time]
        steady = np.maximum.accumulate(moved) <= max(tolerance, FLOAT_TOLERANCE) / 2
        if steady.any():
            errors.append(float(found[steady].max()))
    return max(errors, default=None)
