"""Finds the first layer at which a file and its model part, by making files that give each layer's output."""

import bisect
from collections.abc import Sequence

import numpy as np

from kseq.base.ports import Arrays, relative_errors
from kseq.export.errors import ExportError, ToolFailure
from kseq.export.trace.subject import Build, Subject
from kseq.export.verify import cases
from kseq.export.verify.feeding import Case, Opener, run_file
from kseq.export.verify.variation import Variation


def parting_layer(subject: Subject, build: Build, opener: Opener, case: Case, tolerance: float) -> str | None:
    """The first layer that is off on this case, or None if that cannot be found."""
    try:
        case = case._replace(expected=subject.reference.by_layer(case.inputs))
        probed = subject.probed(list(case.expected))
        (actual,) = run_file(probed, build(probed), [case], opener)
    except ExportError:
        return None
    errors = _errors(case.expected, actual, probed.sequence_outputs, bool(subject.options.quantize))
    # An error may grow past the tolerance only in a later layer than the one that makes it.
    limit = min(tolerance, max(errors.values(), default=0) / 3)
    return next((_path(name) for name, error in errors.items() if error > limit), None)


def failing_layer(subject: Subject, build: Build, opener: Opener) -> str | None:
    """The first layer with which a file can no longer be made or run."""

    def fails(name: str) -> bool:
        try:
            probed = subject.probed([name])
            run_file(probed, build(probed), tried, opener)
        except ExportError as error:
            return isinstance(error, ToolFailure)
        return False

    try:
        tried = [case._replace(expected={}) for case in cases.usual_draws(subject)]
        names = list(subject.reference.by_layer(tried[0].inputs))
    except ExportError:
        return None
    first = bisect.bisect_left(names, True, key=fails)
    return _path(names[first]) if first < len(names) else None


def _errors(
    expected: Arrays, actual: Arrays, sequences: Sequence[str], is_quantized: bool
) -> dict[str, float]:
    errors = {}
    for name, wanted in expected.items():
        if name not in actual or not actual[name].size:
            continue
        got = actual[name]
        wanted = wanted[:, : got.shape[1]] if name in sequences else wanted  # A stream trails the whole.
        if is_quantized:
            variation = Variation([wanted], wanted.shape[-1] if wanted.ndim > 2 else 1)
            errors[name] = max(error for error, _ in variation.errors([(wanted, got)], []))
        else:
            errors[name] = float(np.max(relative_errors(wanted, got)))
    return errors


def _path(name: str) -> str:
    return name.rpartition("#")[0]
