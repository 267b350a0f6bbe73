"""Runs a file in its real runtime, fed as a device feeds it."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.quantize.calibration import rows, steps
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
    chunks: Sequence[int] = MIXED  # The frames of each call, where a streaming file takes any number


class _Run(NamedTuple):
    inputs: Arrays
    cuts: Sequence[int]  # Where one call ends and the next begins
    timed: Sequence[str]
    joined: Sequence[str]  # The outputs that have a frame for each frame
    batch: int | None


def run_file(subject: Subject, content: bytes, cases: Sequence[Case], opener: Opener) -> list[Arrays]:
    """What the file gives for each case, from its initial state and on its own carried state."""
    return isolated(_run, content, [_run_of(subject, case) for case in cases], opener)


def _run_of(subject: Subject, case: Case) -> _Run:
    length, cuts, joined = steps(subject, case.inputs), [], subject.sequence_outputs
    # A runner loops by itself over a file that takes one block a call, but not for the outputs of a probe.
    if subject.streaming and (subject.probe or not subject.length):
        ends = itertools.accumulate(itertools.cycle([subject.length] if subject.length else case.chunks))
        cuts = list(itertools.takewhile(lambda end: end < length, ends))
    if subject.streaming and subject.probe:
        joined = [name for name, x in case.expected.items() if x.ndim > 1 and x.shape[1] == length]
    return _Run(case.inputs, cuts, subject.timed if cuts else (), joined if cuts else (), subject.batch)


def _run(content: bytes, runs: Sequence[_Run], opener: Opener) -> list[Arrays]:
    runner, results = opener(content), []
    for run in runs:
        count = rows(run.inputs)
        if run.batch in (None, 1, count):
            results.append(_streamed(runner, run))
            continue
        assert run.batch
        groups = [
            {name: value.take(range(i, i + run.batch), 0, mode="wrap") for name, value in run.inputs.items()}
            for i in range(0, count, run.batch)
        ]
        parts = [_streamed(runner, run._replace(inputs=group)) for group in groups]
        results.append({name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]})
    return results


def _streamed(runner: Runner, run: _Run) -> Arrays:
    runner.reset()
    pieces = []
    for start, stop in itertools.pairwise([0, *run.cuts, None]):
        outputs = runner.feed(run.inputs | {name: run.inputs[name][:, start:stop] for name in run.timed})
        pieces.append({name: outputs[name] for name in run.joined if name in outputs})
    return outputs | {name: np.concatenate([piece[name] for piece in pieces], 1) for name in pieces[0]}
