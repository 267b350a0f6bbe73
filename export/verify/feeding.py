"""Runs a file in its real runtime, fed as a device feeds it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kseq.base.ports import Arrays, in_groups
from kseq.export.quantize.calibration import steps
from kseq.export.runtime.runners import Runner
from kseq.export.runtime.worker import isolated
from kseq.export.trace.subject import Subject

Opener = Callable[[bytes], Runner]

MIXED = 1, 3, 1, 16, 2, 35, 150


class Case(NamedTuple):
    """A batch of whole sequences, and what the model gives for it."""

    inputs: Arrays
    expected: Arrays
    label: str  # What the inputs are, for a refusal
    chunks: Sequence[int] = MIXED  # The blocks of each call, where a streaming file takes any number


class _Feeding(NamedTuple):
    inputs: Arrays
    cuts: Sequence[int]  # Where one call ends and the next begins
    timed: Sequence[str]
    joined: Sequence[str]  # The outputs that have a time axis
    batch: int | None


def run_file(subject: Subject, content: bytes, cases: Sequence[Case], opener: Opener) -> list[Arrays]:
    """What the file gives for each case, from its initial state and on its own carried state."""
    return isolated(_run, content, [_run_of(subject, case) for case in cases], opener)


def _run_of(subject: Subject, case: Case) -> _Feeding:
    length, cuts, joined = steps(subject, case.inputs), [], subject.sequence_outputs
    if subject.streaming and not subject.length:  # A runner loops by itself over a file of one length.
        ends = itertools.accumulate(subject.block * count for count in itertools.cycle(case.chunks))
        cuts = list(itertools.takewhile(lambda end: end < length, ends))
    return _Feeding(case.inputs, cuts, subject.timed if cuts else (), joined if cuts else (), subject.batch)


def _run(content: bytes, runs: Sequence[_Feeding], opener: Opener) -> list[Arrays]:
    runner = opener(content)
    # A runner itself loops over a file of one row.
    return [
        in_groups(
            functools.partial(_streamed, runner, run), run.inputs, None if run.batch == 1 else run.batch
        )
        for run in runs
    ]


def _streamed(runner: Runner, run: _Feeding, inputs: Arrays) -> Arrays:
    runner.reset()
    pieces = []
    for start, stop in itertools.pairwise([0, *run.cuts, None]):
        outputs = runner.feed(inputs | {name: inputs[name][:, start:stop] for name in run.timed})
        pieces.append({name: outputs[name] for name in run.joined if name in outputs})
    return outputs | {name: np.concatenate([piece[name] for piece in pieces], 1) for name in pieces[0]}
