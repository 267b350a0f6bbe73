"""Sends each job to the path that runs it."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Sequence

from kseq.cells.cell import Cell
from kseq.engine import plain
from kseq.engine.backend import backend
from kseq.engine.job import Execution, Job, Operands, Result
from kseq.engine.probe import probe
from kseq.engine.recompute import with_segment_mask

JobRunner = Callable[[Job, Operands], Result]

PATHS = ("auto", "xla", "plain")

_runner: contextvars.ContextVar[JobRunner | None] = contextvars.ContextVar("kseq_runner", default=None)
_requested = [os.environ.get("KSEQ_PATH", "auto")]


@contextlib.contextmanager
def use_path(path: str) -> Iterator[None]:
    """Within this block, layers called or traced on any thread take the "xla" or the "plain" path."""
    _requested.append(path)
    try:
        _requested_path()
        yield
    finally:
        _requested.pop()


@contextlib.contextmanager
def override(runner: JobRunner) -> Iterator[None]:
    """Within this block, on this thread, `runner` runs every job. Exporters supply their own loops so."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def run_all(jobs: Sequence[Job], operands: Sequence[Operands]) -> list[tuple[Result, Execution | None]]:
    """Runs jobs that do not depend on each other, such as two directions, which a backend may join."""
    for job in jobs:
        if isinstance(job.cell, Cell):
            probe(job)
    if runner := _runner.get():
        return [(runner(job, given), None) for job, given in zip(jobs, operands, strict=True)]
    reasons = [_needs_plain_loop(job) for job in jobs]
    if not any(reasons):
        return backend().run_all(jobs, list(map(with_segment_mask, jobs, operands)), _requested_path())
    return [
        (plain.run(job, given), Execution("plain", reason)) if reason else run_all([job], [given])[0]
        for job, given, reason in zip(jobs, operands, reasons, strict=True)
    ]


def _requested_path() -> str:
    if _requested[-1] not in PATHS:
        raise ValueError(
            f"The path (`use_path` or KSEQ_PATH) must be one of {PATHS}. Received: {_requested[-1]!r}"
        )
    return _requested[-1]


def _needs_plain_loop(job: Job) -> str | None:
    if not isinstance(job.cell, Cell):
        return "the cell is not a kseq.Cell"
    if job.unroll:
        return "unroll=True"
    if probe(job).mixes_rows:
        return "`step` mixes the rows of a batch"
    return "it was asked for" if _requested_path() == "plain" else None
