"""A user's `calibration`, read a piece at a time and cut to what the file takes."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kseq.base.ports import Arrays, by_name
from kseq.export.errors import ExportError
from kseq.export.trace.subject import Subject

# An iterable that is no list may have no end. It is read until it has given so many of any of these.
MOST_SEQUENCES, MOST_FRAMES, MOST_VALUES = 20_000, 500_000, 50_000_000
_STREAM_BLOCKS = 2000
_PIECE = 2_000_000  # Values
_FEW = 100  # Windows
_QUIET = 0.003


class Calibration:
    """Sequences, known by their indices. An array stays where it is: only a piece of it is ever copied.

    Attributes:
        stream_frames: The length of a long run.
        lengths: The steps of each sequence.
        order: The indices, shuffled, so that data sorted by class has every class in any part of it.
        extremes: The sequences with the greatest and the least mean and value, and the quietest one.
    """

    def __init__(self, subject: Subject, given: Any) -> None:
        self._subject, self.stream_frames = subject, _STREAM_BLOCKS * subject.block
        try:
            self._batches = self._with_history([b for b in _bounded(subject, given) if _size(b)])
        except (TypeError, ValueError) as error:
            raise ExportError(
                f"`calibration` must be an array or an iterable of input sequences, with no labels. {error}"
            ) from error
        if not self._batches:
            raise ExportError(
                "`calibration` is empty. Pass some whole input sequences, like those in real use."
            )
        counts = [rows(batch) for batch in self._batches]
        self._starts = np.cumsum([0, *counts])
        self.lengths = np.repeat([steps(subject, batch) for batch in self._batches], counts)
        self.order = np.random.default_rng(0).permutation(len(self.lengths))
        self.extremes = self._extremes()

    def __str__(self) -> str:
        return f"{len(self.lengths):,} sequences, {self.lengths.sum():,} frames"

    def pieces(self) -> Iterator[list[Arrays]]:
        """All the data, in batches of one shape each."""
        return (self.take(indices) for indices in self._in_pieces())

    def take(self, indices: Iterable[int], longest: int | None = None) -> list[Arrays]:
        """Batches that the file can take. Of a sequence past `longest`, they hold the loudest stretch."""
        sequences = (self._sequence(index) for index in indices)
        return batched([fit for s in sequences for fit in self._fitted(self._cut(s, longest))])

    def some(self, frames: int, fewest: int, longest: int | None = None) -> np.ndarray:
        """The first indices of `order`, which hold about so many frames."""
        total = np.cumsum(np.minimum(self.lengths[self.order], longest or math.inf))
        return self.order[: max(fewest, int(np.searchsorted(total, frames, "right")))]

    @functools.cached_property
    def calls(self) -> int:
        """How often a file of one row is called for all the data."""
        return int(np.maximum(self.lengths // self._subject.call_frames, 1).sum())

    def stream(self, start: int = 0) -> Arrays | None:
        """The sequences end to end, where the file can take that."""
        subject, frames = self._subject, self.stream_frames
        if not subject.timed or (subject.length and not subject.streaming):
            return None
        sequences = [self._sequence(index) for index in self.some(start + frames, 0).tolist()]
        sequences += [self._sequence(self.order[len(sequences) % len(self.order)])]
        joined = sequences[0] | {
            name: np.concatenate([s[name][:, : start + frames] for s in sequences], 1)
            for name in subject.timed
        }
        return self._window(joined, start, frames + -frames % subject.call_frames)

    def steady(self, stream: Arrays) -> Arrays:
        """Streams on which a slow state goes far: one loud frame held, and extreme clips repeated."""
        first = stream[self._subject.timed[0]][0].astype("float64")
        distances = np.square(first - first.mean(0)).reshape(len(first), -1).sum(1)
        frames = np.full(len(first), np.argsort(distances)[len(first) * 9 // 10])
        held = stream | {name: stream[name][:, frames] for name in self._subject.timed}
        repeated = [self._window(self._sequence(index), 0, len(first)) for index in self.extremes[:4]]
        return batched([held, *repeated])[0]

    def overlapping(self) -> list[Arrays]:
        """More windows, at other offsets, where there are too few to show what the end of one can hold."""
        subject, count = self._subject, len(self.order)
        if (
            subject.streaming
            or not (subject.timed and subject.length)
            or self.lengths.sum() > _FEW * subject.length
        ):
            return []
        sequences = [self._sequence(index) for index in self.order]
        joined = {name: np.concatenate([s[name] for s in sequences], 1) for name in subject.timed}
        starts = np.unique(np.linspace(0, self.lengths.sum() - 1, _FEW).astype(int))
        return batched(
            [self._window(sequences[i % count] | joined, t, subject.length) for i, t in enumerate(starts)]
        )

    def quiet(self, shortest: int = 0) -> Arrays | None:
        """A few sequences that fade halfway to almost nothing, or to their mean if they are never near 0."""
        names = [name for name in self._subject.signals if name in self._subject.timed]
        batch = max(self.take(self.order[:3], max(self.stream_frames // 10, shortest)), key=rows)
        for name in names:
            x = batch[name] = batch[name].copy()
            rest = np.where((x.min((0, 1)) <= 0) & (x.max((0, 1)) >= 0), 0, x.mean((0, 1)))
            late = x[:, x.shape[1] // 2 :]
            late[:] = np.where(late == self._subject.padding, late, rest + _QUIET * (late - rest))
        return batch if names else None

    def _sequence(self, index: int) -> Arrays:
        owner = int(np.searchsorted(self._starts, index, "right")) - 1
        row = index - self._starts[owner]
        return self._checked({name: value[row : row + 1] for name, value in self._batches[owner].items()})

    def _checked(self, batch: Arrays) -> Arrays:
        try:
            return self._subject.named(batch)
        except ValueError as error:
            raise ExportError(f"`calibration` does not fit the model. {error}") from error

    def _in_pieces(self) -> list[np.ndarray]:
        sizes = np.repeat([_size(batch) // rows(batch) for batch in self._batches], np.diff(self._starts))
        pieces = np.cumsum(sizes[self.order]) // _PIECE
        return np.split(self.order, np.flatnonzero(np.diff(pieces)) + 1)

    def _extremes(self) -> list[int]:
        measures = []
        for batch in self._batches:
            count = max(1, _PIECE * rows(batch) // _size(batch))
            for start in range(0, rows(batch), count):
                piece = self._checked({name: value[start : start + count] for name, value in batch.items()})
                flat = [x.reshape(len(x), -1).astype("float32", copy=False) for x in piece.values() if x.size]
                if not all(np.isfinite(x).all() for x in flat):
                    raise ExportError("`calibration` holds NaN or infinity. Leave those sequences out.")
                measures.append(
                    np.transpose(
                        [m for x in flat for m in (x.mean(1), -x.mean(1), x.max(1), -x.min(1), -x.std(1))]
                    )
                )
        return list(dict.fromkeys(np.concatenate(measures).argmax(0).tolist()))

    def _with_history(self, batches: list[Arrays]) -> list[Arrays]:
        """Single frames would each meet only the initial state, so they are taken for one sequence."""
        subject = self._subject
        if not (batches and subject.timed and (subject.streaming or subject.length != 1)):
            return batches
        if any(steps(subject, batch) > 1 for batch in batches):
            return batches
        first = {name: value[:1] for name, value in batches[0].items()}
        return [first | {n: np.concatenate([b[n] for b in batches]).swapaxes(0, 1) for n in subject.timed}]

    def _cut(self, sequence: Arrays, longest: int | None) -> Arrays:
        length = steps(self._subject, sequence)
        if longest is None or length <= (longest := max(longest, self._subject.length or 0)):
            return sequence
        first = sequence[self._subject.timed[0]][0].astype("float32", copy=False)
        peak = int(np.abs(first - first.mean(0)).reshape(len(first), -1).max(1).argmax())
        return self._window(sequence, min(max(peak - longest // 2, 0), length - longest), longest)

    def _fitted(self, sequence: Arrays) -> list[Arrays]:
        size, length = self._subject.length, steps(self._subject, sequence)
        if self._subject.streaming:
            fitting = self._subject.fitting(length)
            return [sequence if fitting == length else self._window(sequence, 0, fitting)]
        if not size or all(sequence[name].shape[1] == size for name in self._subject.timed):
            return [sequence]
        last = max(length - size, 0)
        return [self._window(sequence, start, size) for start in (*range(0, last, size), last)]

    def _window(self, sequence: Arrays, start: int, count: int) -> Arrays:
        """A sequence that is too short starts over."""
        frames = np.arange(start, start + count)
        return sequence | {name: sequence[name].take(frames, 1, mode="wrap") for name in self._subject.timed}


def steps(subject: Subject, inputs: Arrays) -> int:
    return max((inputs[name].shape[1] for name in subject.timed), default=1)


def rows(inputs: Arrays) -> int:
    return len(next(iter(inputs.values())))


def batched(sequences: Sequence[Arrays]) -> list[Arrays]:
    """Those of one shape together, the longest first."""
    alike = defaultdict(list)
    for sequence in sequences:
        alike[tuple(value.shape[1:] for value in sequence.values())].append(sequence)
    return [
        {name: np.concatenate([sequence[name] for sequence in group]) for name in group[0]}
        for _, group in sorted(alike.items(), reverse=True)
    ]


def _size(batch: Arrays) -> int:
    return sum(value.size for value in batch.values())


def _bounded(subject: Subject, given: Any) -> Iterator[Arrays]:
    """Takes what a model takes, with or without the batch's axis, or an iterable of that."""
    ports, names = subject.inputs, [port.name for port in subject.inputs]
    given = given() if callable(given) else given  # As TFLite's converter is given.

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

    given = list(given) if isinstance(given, tf.RaggedTensor) else given
    if isinstance(given, str | bytes):
        raise ValueError("Received text. Load a file with `numpy.load`.")
    items, taken = [given] if is_input(given) else given, np.zeros(3)
    is_whole = isinstance(items, list | tuple | np.ndarray)
    for item in items:
        values = by_name(names, item if is_input(item) or len(ports) > 1 else np.asarray(item))
        # A generator may fill one buffer again and again.
        arrays = [np.array(values[name], copy=None if is_whole else True) for name in names]
        alone = arrays[0].ndim == len(ports[0].shape) - 1
        batch = {name: array[None] if alone else array for name, array in zip(names, arrays, strict=True)}
        if len({value.shape[:1] for value in batch.values()}) > 1 or any(
            batch[port.name].ndim != len(port.shape) for port in ports
        ):
            shapes = {name: array.shape for name, array in zip(names, arrays, strict=True)}
            raise ValueError(
                f"The model takes { {port.name: port.shape for port in ports} }. Received {shapes}."
            )
        yield batch
        taken += max(rows(batch), 1), rows(batch) * steps(subject, batch) / subject.block, _size(batch)
        if not is_whole and (taken >= (MOST_SEQUENCES, MOST_FRAMES, MOST_VALUES)).any():
            return
