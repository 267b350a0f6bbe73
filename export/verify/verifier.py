"""Holds files to one model. The model's answers are found once, for all the files that are tried."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.quantize.calibration import Calibration, rows, steps
from kseq.export.quantize.search import Candidate
from kseq.export.trace.subject import Subject
from kseq.export.verify import cases, resolution, rounding, sampling
from kseq.export.verify.feeding import Case, Opener, run_file
from kseq.export.verify.variation import WORST_SEQUENCE
from kseq.streaming.hooks import MeasuresError

TOLERANCES = {None: rounding.TOLERANCE, "float16": 0.02, "dynamic": 0.1, "int16x8": 0.1, "int8": 0.1}
APART = 0.5  # The error of a frame that has little to do with the model's.
_WORST_FADED = 2.0  # Times the tolerance


class Verdict(NamedTuple):
    error: float  # The largest of those that are held to the tolerance
    fault: str  # What that error is, in words
    case: Case  # Where it was found
    drift: Mapping[int, float]  # The error of the longest run, left to itself, by the step
    runs: Sequence[tuple[int, int]]  # The batch and the length of each
    is_final: bool  # Whether no check is left to make
    remedy: str = ""  # One that this fault has besides the usual ones


class Verifier:
    """`data` is what a quantized file will meet. Without it, there are examples or random inputs."""

    def __init__(self, subject: Subject, opener: Opener, data: Calibration | None = None) -> None:
        self.subject, self.opener, self._data, options = subject, opener, data, subject.options
        self.tolerance = TOLERANCES[options.quantize] if options.tolerance is None else options.tolerance
        self._own_measure = subject.speaker(MeasuresError)
        self._is_quantized = bool(options.quantize) and not self._own_measure
        if not data:
            selection = sampling.from_draws(subject, self._is_quantized)
        elif self._own_measure:  # A generator judges row by row, slowly.
            selection = sampling.Selection(
                cases.sampled(subject, data, data.order[:4].tolist(), data.stream_frames, 4)
            )
        else:
            selection = sampling.from_data(subject, data)
        self._usual, self._notable, self._hard, self._variations, self._shortest = selection
        for name in self._usual[0].expected:  # Where the model gives NaN there is nothing to agree with.
            if np.mean([np.isnan(case.expected[name]).mean() for case in self._usual]) > 0.5:
                raise ExportError(
                    f"The output {name!r} of {subject.model.name!r} is mostly NaN, so no file can be "
                    "checked. Pass `example_inputs` or `calibration` on which it is not."
                )

    def __call__(self, content: bytes) -> Verdict:
        tried = [*self._usual, *self._notable, *self._hard]
        actual = run_file(self.subject, content, tried, self.opener)
        if self._is_quantized:
            findings = list(self._against_variation(actual))
            drift = self._drift(*max(zip(self._usual, actual, strict=False), key=lambda p: self._steps(p[0])))
        else:
            findings, drift = self._against_rounding(content, tried, actual)
        error, fault, case = max(findings, key=lambda finding: np.nan_to_num(finding[0], nan=np.inf))
        sizes = sorted(set(map(self.size_of, tried)), key=lambda size: size[::-1])
        is_final = not (self._is_quantized and self._streams[0])
        return Verdict(float(error), fault, case, drift, sizes[:2] + sizes[2:][-4:], is_final)

    def on_a_stream(self, candidate: Candidate, verdict: Verdict) -> Verdict:
        """Adds a long run of a quantized file, with no reset.

        A network that never trained on long streams can latch onto another answer for a while after any
        disturbance at all. So the file must only not come apart, in each of three such runs.
        """
        if verdict.is_final or not verdict.error <= self.tolerance:
            return verdict
        limit, medians = max(self.tolerance, APART), []
        drift: dict[int, float] = {}
        for index in range(len(self._streams)):
            case = self._stream_case(index)
            (actual,) = run_file(self.subject, candidate.content, [case], self.opener)
            drift = drift or self._drift(case, actual)
            medians.append(max(np.sqrt(np.median(squares)) for squares in self._by_step(case, actual)))
            if medians[-1] <= limit:
                break
        verdict = verdict._replace(drift=drift, runs=[*verdict.runs, self.size_of(case)], is_final=True)
        if (runaway := candidate.runaway) and runaway.error > self.tolerance:
            return verdict._replace(
                error=runaway.error,
                fault=f"the state {runaway.state!r} grows without end and saturates",
                case=case._replace(label="a long or a steady input"),
                remedy="Let that state decay, or export a window: `streaming=False` and `length`. Or: ",
            )
        if (least := float(min(medians))) <= limit:
            return verdict
        fault = f"it drifts until most frames are off by {least:.2g} of the output's variation"
        return verdict._replace(error=least, fault=fault, case=case)

    def is_coarse(self, candidate: Candidate) -> bool:
        """Whether an input or output has too few bits for the small things in it."""
        sides = [case.inputs for case in self._usual], [case.expected for case in self._usual]
        return any(
            resolution.is_coarse([arrays[name] for arrays in side], step, side is sides[1])
            for side in sides
            for name, step in candidate.steps.items()
            if name in side[0]
        )

    def size_of(self, case: Case) -> tuple[int, int]:
        return rows(case.inputs), self._steps(case)

    def _against_variation(self, actual: Sequence[Arrays]) -> Iterator[tuple[float, str, Case]]:
        judged = [*self._usual, *self._notable]
        for name, variation in self._variations.items():
            pairs = [(case.expected[name], got[name]) for case, got in zip(judged, actual, strict=False)]
            worst = judged[int(np.argmax([variation.by_sequence(*pair).max() for pair in pairs]))]
            for error, words in variation.errors(pairs[: len(self._usual)], pairs[len(self._usual) :]):
                yield error, f"its output {name!r} {words}", worst
            # Inputs that the model never met may tip one row either way, so only what is systematic counts.
            for case, got in zip(self._hard, actual[len(judged) :], strict=True):
                error = float(np.median(variation.by_sequence(case.expected[name], got[name])))
                yield (
                    error / (_WORST_FADED if self._data else WORST_SEQUENCE),
                    f"its output {name!r} is off by {error:.2g} of its variation",
                    case,
                )

    def _against_rounding(
        self, content: bytes, tried: Sequence[Case], actual: Sequence[Arrays]
    ) -> tuple[list[tuple[float, str, Case]], dict[int, float]]:
        runs = list(zip(tried, actual, strict=True))
        errors: list[Any]
        if self._own_measure:
            free = [float(self._own_measure.export_error(c.inputs, c.expected, got)) for c, got in runs]
            errors = list(free)
        else:
            measure = rounding.Rounding(self.subject, self._usual, self.tolerance)
            free = [measure.error(*run) for run in runs]
            errors = [
                error if error <= self.tolerance else measure.determined_error(*run)
                for error, run in zip(free, runs, strict=True)
            ]
        longest = max(range(len(self._usual)), key=lambda index: self._steps(tried[index]))
        drift = {self._steps(tried[longest]): free[longest]}
        is_excused = free[longest] > self.tolerance >= max(error or 0 for error in errors)
        if is_excused and self.subject.signals and not self._own_measure:
            # Chaos hides the late steps. Strong inputs tame it, and so show those too.
            case = cases.drawn(self.subject, 2, self._steps(tried[longest]), 100)
            runs.append((case, run_file(self.subject, content, [case], self.opener)[0]))
            errors.append(measure.determined_error(*runs[-1]))
        if all(error is None for error in errors):
            raise ExportError(
                f"The model {self.subject.model.name!r} is chaotic: rounding its weights changes all its "
                "outputs by more than the tolerance, so no file can be checked against it. Export it with "
                "`streaming=True` or a shorter `length`, or pass a larger `tolerance`."
            )
        return [
            (error, f"its relative error is {error:.3g}", case)
            for error, (case, _) in zip(errors, runs, strict=True)
            if error is not None
        ], drift

    @functools.cached_property
    def _streams(self) -> list[Any]:
        """Inputs, or their case once the model has run them."""
        chunked = self.subject.chunked
        if not self._data or self._shortest > self._data.stream_frames or (chunked and chunked.only_length):
            return [None]
        return [self._data.stream(start * self.subject.block) for start in (0, 700, 1400)]

    def _stream_case(self, index: int) -> Case:
        if not isinstance(self._streams[index], Case):
            label = "`calibration`, joined into a stream with no reset"
            self._streams[index] = cases.answered(self.subject, [self._streams[index]], label)[0]
        return self._streams[index]

    def _by_step(self, case: Case, actual: Arrays) -> list[np.ndarray]:
        return [each.by_step(case.expected[name], actual[name]) for name, each in self._variations.items()]

    def _drift(self, case: Case, actual: Arrays) -> dict[int, float]:
        """The worst output's error in each quarter. An output with no time axis has only the last."""
        length = self._steps(case)
        drift: dict[int, float] = {}
        for squares in self._by_step(case, actual):
            parts = np.array_split(squares, min(4, len(squares)))
            for index, part in enumerate(parts, 1):
                end = -(-length * index // len(parts))
                drift[end] = max(drift.get(end, 0.0), float(f"{np.sqrt(part.mean()):.2g}"))
        return dict(sorted(drift.items()))

    def _steps(self, case: Case) -> int:
        return steps(self.subject, case.inputs)
