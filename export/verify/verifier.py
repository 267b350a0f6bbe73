"""Holds files to one model. The model's answers are found once, for all the files that are tried."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.quantize.calibration import STREAM_FRAMES, Calibration, batched, rows, steps
from kseq.export.quantize.search import Candidate
from kseq.export.trace.subject import Subject
from kseq.export.verify import cases, rounding
from kseq.export.verify.feeding import Case, Opener, run_file
from kseq.export.verify.variation import WORST_SEQUENCE, Variation
from kseq.streaming.hooks import MeasuresError

TOLERANCES = {None: rounding.TOLERANCE, "float16": 0.02, "dynamic": 0.1, "int16x8": 0.1, "int8": 0.1}
APART = 0.5  # The error of a frame that has little to do with the model's.
# The frames that the model is run on, to learn how its outputs vary, and those that a file is run on.
_SURVEYED, _CHECKED = (2000, 400_000), (1500, 20_000)
_PRODUCTS_SURVEYED, _PRODUCTS_CHECKED = 2e10, 8e8  # Within those limits, so many multiplications decide.
_WORST_FADED = 2.0  # Times the tolerance
_FEWEST_VALUES = 16  # Of a channel, to tell how it varies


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
        self._usual, self._notable, self._hard = self._with_data(data) if data else self._with_draws()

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

    def size_of(self, case: Case) -> tuple[int, int]:
        return rows(case.inputs), self._steps(case)

    def _with_draws(self) -> tuple[list[Case], list[Case], list[Case]]:
        subject = self.subject
        usual = [*cases.usual_draws(subject)]
        usual = [*cases.examples(subject), *usual]
        lengths = sorted(map(self._steps, usual))
        length = next((n for n in lengths if n > 1), lengths[0])
        if self._is_quantized:
            usual.append(cases.drawn(subject, 64, length))
        return usual, [], [] if self._own_measure else list(cases.scaled_draws(subject, length))

    def _with_data(self, data: Calibration) -> tuple[list[Case], list[Case], list[Case]]:
        subject = self.subject
        if self._own_measure:  # A generator judges row by row, slowly.
            return cases.sampled(subject, data, data.order[:4].tolist(), STREAM_FRAMES, 4), [], []
        weights, slowness = max(subject.model.count_params(), 1), 3 if subject.options.target else 1
        checked = int(np.clip(_PRODUCTS_CHECKED / weights / slowness, *_CHECKED))
        surveyed = int(np.clip(_PRODUCTS_SURVEYED / weights, *_SURVEYED))
        longest, shapes = max(STREAM_FRAMES, checked // 4), 4 if subject.reference.compiles else 100
        typical = data.some(checked, 4, longest).tolist()
        others = data.some(surveyed, 0, longest)[len(typical) : 20_000].tolist()
        usual = cases.sampled(subject, data, typical, longest, shapes)
        self._surveyed = [*usual, *cases.sampled(subject, data, others, longest, shapes)]
        if min(v.count for v in self._variations_of(self._surveyed).values()) < _FEWEST_VALUES:
            usual += cases.turned(subject, usual, _FEWEST_VALUES)
            self._surveyed = usual
        picked = self._picked(self._surveyed[len(usual) :], checked)
        extremes = [index for index in data.extremes if index not in typical or len(usual) == shapes]
        batches = batched([*picked, *data.take(extremes, longest)])
        notable = cases.answered(subject, sorted(batches, key=rows)[-shapes:], "`calibration`")
        quiet = cases.answered(
            subject, [*filter(None, [data.quiet()])], "`calibration`, faded to almost nothing"
        )
        return usual, [*notable, *cases.examples(subject)], quiet

    def _picked(self, pool: Sequence[Case], frames: int) -> list[Arrays]:
        """The sequences of `pool` that each output finds notable, up to so many frames."""
        places = [(case, row) for case in pool for row in range(rows(case.inputs))]
        ranks: dict[int, int] = {}
        for name, variation in self._variations.items() if pool else ():
            if all(case.expected[name].shape[:1] == (rows(case.inputs),) for case in pool):
                for rank, index in enumerate(variation.notable([case.expected[name] for case in pool])):
                    ranks[index] = min(rank, ranks.get(index, rank))
        picked = []
        for case, row in (places[index] for index in sorted(ranks, key=ranks.__getitem__)):
            if frames > 0:
                picked.append({name: value[row : row + 1] for name, value in case.inputs.items()})
                frames -= self._steps(case)
        return picked

    @functools.cached_property
    def _variations(self) -> dict[str, Variation]:
        return self._variations_of(self._surveyed if self._data else self._usual)

    def _variations_of(self, sample: Sequence[Case]) -> dict[str, Variation]:
        def channels(name: str) -> int:
            shapes = [(case.expected[name].shape, self._steps(case)) for case in sample]
            along_time = all(shape[-1:] == (length,) for shape, length in shapes) and (
                name in self.subject.sequence_outputs or not (self.subject.streaming or self.subject.length)
            )
            varies = len({shape[-1:] for shape, _ in shapes}) > 1
            return 1 if len(shapes[0][0]) < 2 or along_time or varies else shapes[0][0][-1]

        return {n: Variation([case.expected[n] for case in sample], channels(n)) for n in sample[0].expected}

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
        if errors[longest] is None or (free[longest] > self.tolerance and self.subject.signals):
            # Chaos hides the late steps. Strong inputs tame it, and so show those too.
            case = cases.drawn(self.subject, 2, self._steps(tried[longest]), 100)
            runs.append((case, run_file(self.subject, content, [case], self.opener)[0]))
            errors.append(measure.determined_error(*runs[-1]) if not self._own_measure else None)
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
        return [self._data.stream(start) if self._data else None for start in (0, 700, 1400)]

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
