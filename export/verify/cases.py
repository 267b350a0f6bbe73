"""The inputs that a file is tried on, each with the model's own answer."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.quantize.calibration import Calibration, batched, rows, steps
from kseq.export.trace.subject import Subject
from kseq.export.verify.feeding import MIXED, Case

_SIZES = (5, 7), (1, 1), (2, 37), (1, 300)  # Batch and length.
_LONGER = (3, 1201), (1, 4800), (2, 20_001)  # For a model that takes no short sequence
# Examples say what is usual, so less is asked of a model that comes with them.
_SCALES, _SCALES_OF_EXAMPLES = (0.01, 10, 100), (0.05, 4)
_MOST_VALUES = 20_000_000  # In the inputs and outputs of one run.
_MOST_EXAMPLES = 256  # Rows


def examples(subject: Subject) -> Iterator[Case]:
    """The user's own, as given, if the file can take that length."""
    if not subject.examples:
        return
    count = min(_MOST_EXAMPLES, max(1, _MOST_VALUES // sum(x[0].size for x in subject.examples.values())))
    inputs = {name: value[:count] for name, value in subject.examples.items()}
    lengths = [inputs[name].shape[1] for name in subject.timed]
    if subject.streaming:
        fits = all(subject.fitting(whole := n - n % subject.call_frames) == whole for n in lengths)
    else:
        fits = not subject.length or all(n == subject.length for n in lengths)
    if fits:
        yield Case(inputs, subject.reference(inputs), "`example_inputs`")


def usual_draws(subject: Subject) -> Iterator[Case]:
    """Inputs of several sizes. A size that the model refuses is left out."""
    values_per_step, failure = 0.0, None
    brief = subject.reference.unrolls or (subject.length and not subject.streaming)
    sizes, count = list(_SIZES[:-1] if brief else _SIZES), 0
    window = subject.window or 0
    lead = subject.chunked.lead if subject.chunked else 0
    sizes = [(batch, lead + blocks * subject.block) for batch, blocks in sizes]
    own = [(1, window)] if subject.streaming and window > sizes[-1][1] else []
    for batch, length in (*sizes, *own, *([] if subject.length else _LONGER)):
        if count > 1 and (batch, length) in _LONGER:
            break
        length = min(
            length, max(lead + 8 * subject.block, int(_MOST_VALUES / batch / (values_per_step or 1)))
        )
        try:
            case = drawn(subject, batch, length, chunks=(1,) if batch == 2 else MIXED)
        except ExportError as error:
            failure = error
            continue
        if all(value.size for value in case.expected.values()):
            size = sum(value.size for value in (*case.inputs.values(), *case.expected.values()))
            values_per_step = size / rows(case.inputs) / steps(subject, case.inputs)
            count += 1
            yield case
    if not values_per_step:
        raise failure or ExportError(
            f"The outputs of {subject.model.name!r} are empty. Pass `example_inputs`."
        )


def scaled_draws(subject: Subject, length: int) -> Iterator[Case]:
    for scale in (_SCALES_OF_EXAMPLES if subject.examples else _SCALES) if subject.signals else ():
        with contextlib.suppress(ExportError):  # The model itself may refuse such values.
            yield drawn(subject, 4, length, scale)


def drawn(subject: Subject, batch: int, length: int, scale: float = 1, chunks: Sequence[int] = MIXED) -> Case:
    if subject.streaming:
        length = subject.fitting(max(length, 2 * subject.call_frames) if length > 1 else 1)
    elif subject.length:
        length = subject.length
    inputs = subject.draw(subject.batch or batch, length, scale)
    label = "`example_inputs`, cut and repeated" if subject.examples else "random inputs"
    label += f" at {scale:g} times their usual size" if scale != 1 else ""
    expected = subject.reference.unless_too_short(inputs)
    if not subject.examples and subject.signals and any(np.isnan(x).any() for x in expected.values()):
        # It may take a root or a logarithm, as of a spectrum.
        inputs |= {
            n: np.where(inputs[n] == subject.padding, inputs[n], abs(inputs[n])) for n in subject.signals
        }
        expected = subject.reference(inputs)
    return Case(inputs, expected, label, chunks)


def answered(subject: Subject, batches: Sequence[Arrays], label: str) -> list[Case]:
    return [Case(batch, subject.reference(batch), label) for batch in batches]


def sampled(
    subject: Subject, data: Calibration, indices: Sequence[int], longest: int, most_shapes: int
) -> list[Case]:
    """These sequences, or those of the commonest shapes among them."""
    batches = data.take(indices, longest)
    kept = sorted(range(len(batches)), key=lambda index: -rows(batches[index]))[:most_shapes]
    return answered(subject, [batches[index] for index in sorted(kept)], "`calibration`")


def turned(subject: Subject, cases: Sequence[Case], count: int) -> list[Case]:
    """About `count` more sequences, made by starting those of `cases` elsewhere."""
    random, sequences = np.random.default_rng(0), []
    for case in itertools.islice(itertools.cycle(cases), -(-count // rows(cases[0].inputs))):
        shift = random.integers(steps(subject, case.inputs))
        sequences.append(case.inputs | {name: np.roll(case.inputs[name], shift, 1) for name in subject.timed})
    return answered(subject, batched(sequences), "`calibration`, started elsewhere")
