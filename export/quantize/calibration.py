"""Turns a user's `calibration` into the runs that calibrate and verify a quantized file."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kseq.base.ports import Arrays, by_name
from kseq.export.errors import ExportError
from kseq.export.trace.subject import Subject

MOST_SEQUENCES = 2000  # Those read from an iterable, which may have no end.
MOST_FRAMES = 12_000  # Those run, in sequences spread evenly over all that were read.
STREAM_FRAMES = 2000
_BATCH = 8


class Runs(NamedTuple):
    """Batches of inputs, each to be run from the initial state."""

    sequences: list[Arrays]
    stream: Arrays | None  # The sequences end to end, where the file can take that.


def read_runs(subject: Subject, calibration: Any, rows: int | None) -> Runs:
    """`rows` is the batch size that the file takes, if that is fixed."""
    try:
        batches = map(subject.named, _batches(subject, calibration))
        sequences = [s for s in itertools.islice(_rows(batches), MOST_SEQUENCES) if steps(subject, s)]
    except (TypeError, ValueError) as error:
        raise ExportError(
            f"`calibration` must be an array or an iterable of input sequences, with no labels. {error}"
        ) from error
    if not sequences:
        raise ExportError("`calibration` is empty. Pass some whole input sequences, like those in real use.")
    if not all(np.isfinite(value).all() for sequence in sequences for value in sequence.values()):
        raise ExportError("`calibration` holds NaN or infinity. Leave those sequences out.")
    length = subject.length
    if (
        subject.timed
        and all(steps(subject, sequence) == 1 for sequence in sequences)
        and (subject.streaming or length != 1)
    ):
        sequences = [_joined(subject, sequences)]  # Single frames would each meet only the initial state.
    if length and not subject.streaming:
        windows = _spread(subject, [window for s in sequences for window in _windows(subject, s, length)], 16)
        size = rows or _BATCH
        starts = range(0, len(windows), size)
        return Runs([_stacked([windows[(i + k) % len(windows)] for k in range(size)]) for i in starts], None)
    sequences = [
        _fitted(subject, s, min(steps(subject, s), MOST_FRAMES)) for s in _spread(subject, sequences, 1)
    ]
    stream = _fitted(subject, _joined(subject, sequences), STREAM_FRAMES) if subject.timed else None
    return Runs([_stacked([s] * (rows or 1)) for s in sequences], stream and _stacked([stream] * (rows or 1)))


def steps(subject: Subject, inputs: Arrays) -> int:
    return max((inputs[name].shape[1] for name in subject.timed), default=1)


def _batches(subject: Subject, calibration: Any) -> Iterator[Arrays]:
    """Takes what a model takes, with or without the batch's axis, or an iterable of that."""
    ports, names = subject.inputs, [port.name for port in subject.inputs]
    calibration = calibration() if callable(calibration) else calibration  # As TFLite's converter is given.

    def is_input(item: Any) -> bool:
        if isinstance(item, Mapping) or hasattr(item, "shape"):
            return getattr(item, "dtype", None) != np.dtype(object)
        return (
            isinstance(item, list | tuple)
            and len(item) == len(ports)
            and all(
                hasattr(x, "shape") and len(p.shape) - len(x.shape) in (0, 1)
                for x, p in zip(item, ports, strict=True)
            )
        )

    if isinstance(calibration, str | bytes):
        raise ValueError("Received text. Load a file with `numpy.load`.")
    for item in [calibration] if is_input(calibration) else calibration:
        values = by_name(names, item if is_input(item) or len(ports) > 1 else np.asarray(item))
        arrays = [np.asarray(values[name]) for name in names]
        alone = arrays[0].ndim == len(ports[0].shape) - 1
        yield {name: array[None] if alone else array for name, array in zip(names, arrays, strict=True)}


def _rows(batches: Iterator[Arrays]) -> Iterator[Arrays]:
    for batch in batches:
        for rows in zip(*batch.values(), strict=True):
            yield {name: row[None] for name, row in zip(batch, rows, strict=True)}


def _spread(subject: Subject, sequences: Sequence[Arrays], fewest: int) -> list[Arrays]:
    total = sum(steps(subject, sequence) for sequence in sequences)
    count = min(len(sequences), max(fewest, len(sequences) * MOST_FRAMES // total))
    # Shuffled, so that data sorted by class has every class in any part of it.
    return [sequences[index] for index in np.random.default_rng(0).permutation(len(sequences))[:count]]


def _joined(subject: Subject, sequences: Sequence[Arrays]) -> Arrays:
    return sequences[0] | {name: np.concatenate([s[name] for s in sequences], 1) for name in subject.timed}


def _fitted(subject: Subject, sequence: Arrays, count: int, start: int = 0) -> Arrays:
    """`count` frames, or the next number that the file can take. A short sequence starts over."""
    frames = np.arange(start, start + count + -count % (subject.length or 1))
    return sequence | {name: sequence[name].take(frames, 1, mode="wrap") for name in subject.timed}


def _windows(subject: Subject, sequence: Arrays, length: int) -> list[Arrays]:
    starts = range(0, max(steps(subject, sequence) - length, 0) + 1, length)
    return [_fitted(subject, sequence, length, start) for start in starts]


def _stacked(sequences: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([sequence[name] for sequence in sequences]) for name in sequences[0]}
