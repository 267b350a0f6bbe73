"""Chooses the path that runs each job."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kseq.base.trees import tensors_of
from kseq.cells.cell import Cell
from kseq.engine import pair, plain
from kseq.engine.backend import Site, backend
from kseq.engine.gpu.passes import GpuPasses
from kseq.engine.job import Execution, Job, Operands, Result
from kseq.engine.probe import probe
from kseq.engine.recompute import with_segment_mask
from kseq.engine.step import TracedStep
from kseq.engine.xla import loop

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
    site = backend().site(tensors_of(operands[0].x)[0])
    routes = [_choose(job, given, site) for job, given in zip(jobs, operands, strict=True)]
    paths = {route.execution.path for route in routes}
    if site.joins_directions and paths in ({"xla"}, {"kernel"}) and pair.can_pair(jobs):
        results = pair.part(_run(jobs[0], pair.join(*operands), routes[0], site, paired=True))
    else:
        results = [_run(*each, site) for each in zip(jobs, operands, routes, strict=True)]
    return [(result, route.execution) for result, route in zip(results, routes, strict=True)]


class _Route(NamedTuple):
    execution: Execution
    step: TracedStep | None = None  # None on the plain path


def _choose(job: Job, operands: Operands, site: Site) -> _Route:
    if reason := _needs_plain_loop(job) or site.only_plain:
        return _Route(Execution("plain", reason))
    step = backend().trace_step(job, operands)
    if step.only_plain:
        return _Route(Execution("plain", step.only_plain))
    if _requested_path() == "xla":
        reason = "it was asked for"
    elif job.cell.state_dtype != "float32":
        reason = "the kernels are float32 only"
    elif site.gpu:
        reason = step.no_program or _passes("kernel", step, site).refusal(operands) or site.no_gpu_kernel
    elif not (reason := site.no_cpu_kernel or step.no_program):
        return _Route(Execution("native", "the default on a CPU"), step)
    if refusal := backend().xla_refusal(step, operands):
        return _Route(Execution("plain", f"{reason}, and {refusal}" if reason else refusal))
    return _Route(Execution("xla", reason) if reason else Execution("kernel", "the default on a GPU"), step)


def _passes(path: str, step: TracedStep, site: Site, paired: bool = False) -> Any:
    if path == "native":
        from kseq.engine.cpu.passes import CpuPasses  # It loads LLVM.

        return CpuPasses(step, paired)
    if path == "kernel" and site.gpu:
        return GpuPasses(step, paired, site.gpu)
    return loop.XlaLoop(step.job, loop.FOR_GPU if site.gpu else loop.FOR_CPU, paired)


def _run(job: Job, operands: Operands, route: _Route, site: Site, paired: bool = False) -> Result:
    if route.step is None:
        return plain.run(job, operands)
    passes = _passes(route.execution.path, route.step, site, paired)
    ordinary = functools.partial(pair.run_plain if paired else plain.run, job)
    return backend().run(route.step, passes, with_segment_mask(job, operands), ordinary)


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
