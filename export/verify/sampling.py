"""Chooses the cases for one export: from draws, or a small part of the user's data that stands for all."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.quantize.calibration import Calibration, batched, rows, steps
from kseq.export.trace.subject import Subject
from kseq.export.verify import cases
from kseq.export.verify.feeding import Case
from kseq.export.verify.variation import Variation

# The blocks that the model is run on, to learn how its outputs vary, and those that a file is run on.
_SURVEYED, _CHECKED = (2000, 400_000), (1000, 20_000)
_PRODUCTS_SURVEYED, _PRODUCTS_CHECKED = 2e10, 8e8  # Within those limits, so many multiplications decide.
_MOST_VALUES = 8_000_000  # In the inputs and outputs that are held
_FIRST_STEPS = 32  # The model's first run is never compiled.
_FEWEST_VALUES = 16  # Of a channel, to tell how it varies


class Selection(NamedTuple):
    usual: list[Case]
    notable: Sequence[Case] = ()  # Real but rare, and so left out of averages
    hard: Sequence[Case] = ()  # Made up
    variations: Mapping[str, Variation] = {}  # For a quantized file
    shortest: int = 0  # A length that the model is known to take, and so any greater one


def from_draws(subject: Subject, is_quantized: bool) -> Selection:
    usual = [*cases.usual_draws(subject)]
    lengths = sorted(steps(subject, case.inputs) for case in usual)
    least = subject.fitting(1) if subject.streaming and not subject.length else 1
    length = next((n for n in lengths if n > least), lengths[0])
    usual, hard = [*cases.examples(subject), *usual], list(cases.scaled_draws(subject, length))
    if not is_quantized:
        return Selection(usual, hard=hard)
    usual.append(cases.drawn(subject, 64, length))
    is_one_sided = subject.examples and rows(subject.examples) < _FEWEST_VALUES
    return Selection(usual, (), hard, _variations(subject, usual + hard if is_one_sided else usual))


def from_data(subject: Subject, data: Calibration) -> Selection:
    weights, slowness = max(subject.model.count_params(), 1), 3 if subject.options.target else 1
    first = _first(subject, data)
    shortest = steps(subject, first.inputs)
    values = sum(x.size for x in (*first.inputs.values(), *first.expected.values()))
    most = _MOST_VALUES * rows(first.inputs) * steps(subject, first.inputs) / values
    checked = int(min(subject.block * np.clip(_PRODUCTS_CHECKED / weights / slowness, *_CHECKED), most / 2))
    surveyed = int(min(subject.block * np.clip(_PRODUCTS_SURVEYED / weights, *_SURVEYED), most))
    longest, shapes = (
        max(data.stream_frames, checked // 4, shortest),
        4 if subject.reference.compiles else 100,
    )

    typical = data.some(checked, 4, longest).tolist()
    others = data.some(surveyed, 0, longest)[len(typical) : 20_000].tolist()
    usual, pool = (cases.sampled(subject, data, some, longest, shapes) for some in (typical, others))
    extremes = [index for index in data.extremes if index not in typical or len(usual) == shapes]
    variations = _variations(subject, usual + pool)
    if min(variation.count for variation in variations.values()) < _FEWEST_VALUES:
        usual += cases.turned(subject, usual, _FEWEST_VALUES)
        variations = _variations(subject, usual + pool)

    batches = batched([*_notable(subject, pool, variations, checked), *data.take(extremes, longest)])
    notable = cases.answered(subject, sorted(batches, key=rows)[-shapes:], "`calibration`")
    faded = cases.answered(
        subject, [*filter(None, [data.quiet(shortest)])], "`calibration`, faded to almost nothing"
    )
    return Selection(
        usual,
        [*notable, *([] if subject.placeholders else cases.examples(subject))],
        faded,
        variations,
        shortest,
    )


def _first(subject: Subject, data: Calibration) -> Case:
    """The start of one sequence or, if a wide front end needs that, all of it."""
    (inputs,) = data.take(data.order[:1], _FIRST_STEPS * subject.block)
    with contextlib.suppress(ExportError):
        return Case(inputs, subject.reference.unless_too_short(inputs), "`calibration`")
    return cases.answered(subject, data.take(data.order[:1]), "`calibration`")[0]


def _notable(
    subject: Subject, pool: Sequence[Case], variations: Mapping[str, Variation], frames: int
) -> list[Arrays]:
    """The sequences of `pool` that each output finds notable, up to so many frames."""
    places = [(case, row) for case in pool for row in range(rows(case.inputs))]
    ranks: dict[int, int] = {}
    for name, variation in variations.items() if pool else ():
        if all(case.expected[name].shape[:1] == (rows(case.inputs),) for case in pool):
            for rank, index in enumerate(variation.notable([case.expected[name] for case in pool])):
                ranks[index] = min(rank, ranks.get(index, rank))
    picked = []
    for case, row in (places[index] for index in sorted(ranks, key=ranks.__getitem__)):
        if frames > 0:
            picked.append({name: value[row : row + 1] for name, value in case.inputs.items()})
            frames -= steps(subject, case.inputs)
    return picked


def _variations(subject: Subject, sample: Sequence[Case]) -> dict[str, Variation]:
    def channels(name: str) -> int:
        shapes = [(case.expected[name].shape, steps(subject, case.inputs)) for case in sample]
        if subject.streaming:
            along_time = name in subject.sequence_outputs and len(shapes[0][0]) == 2
        else:
            along_time = not subject.length and all(shape[-1:] == (length,) for shape, length in shapes)
        varies = len({shape[-1:] for shape, _ in shapes}) > 1
        return 1 if len(shapes[0][0]) < 2 or along_time or varies else shapes[0][0][-1]

    return {n: Variation([case.expected[n] for case in sample], channels(n)) for n in sample[0].expected}
