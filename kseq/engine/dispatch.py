"""Chooses the path that runs each job."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kseq.base.interrupts import uninterrupted
from kseq.base.trees import tensors_of
from kseq.cells.cell import Cell
from kseq.engine import pair, plain
from kseq.engine.backend import Site, backend
from kseq.engine.gpu.passes import GpuPasses
from kseq.engine.job import Execution, Job, Operands, Result
from kseq.engine.reading import read
from kseq.engine.recompute import with_segment_mask
from kseq.engine.step import TracedStep
from kseq.engine.xla import loop

JobRunner = Callable[[Job, Operands], Result]

PATHS = ("auto", "xla", "plain")

_runner: contextvars.ContextVar[JobRunner | None] = contextvars.ContextVar("kseq_runner", default=None)
_requested: contextvars.ContextVar[str | None] = contextvars.ContextVar("kseq_path", default=None)
_open_requests: dict[object, str] = {}  # Of all threads, the latest last


@contextlib.contextmanager
def use_path(path: str) -> Iterator[None]:
    """Within this block, layers called or traced on this thread take the "xla" or the "plain" path.

    So do those on the threads of a `tf.distribute` strategy's replicas. Other threads are not affected.
    """
    token = _requested.set(_checked(path))
    _open_requests[id(token)] = path
    try:
        yield
    finally:
        del _open_requests[id(token)]
        _requested.reset(token)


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
    if runner := _runner.get():
        return [(runner(job, given), None) for job, given in zip(jobs, operands, strict=True)]
    with uninterrupted():
        site = backend().site(tensors_of(list(operands)))
        routes = [_choose(job, given, site) for job, given in zip(jobs, operands, strict=True)]
    paths, steps = {route.execution.path for route in routes}, [route.step for route in routes]
    if site.joins_directions and paths in ({"xla"}, {"kernel"}) and pair.can_pair(steps, operands):
        results = pair.part(_run(jobs[0], pair.join(*operands), routes[0], site, paired=True))
    else:
        results = [_run(*each, site) for each in zip(jobs, operands, routes, strict=True)]
    return [(result, route.execution) for result, route in zip(results, routes, strict=True)]


class _Route(NamedTuple):
    execution: Execution
    step: TracedStep | None = None  # None on the plain path


def _choose(job: Job, operands: Operands, site: Site) -> _Route:
    borrowed = list(_open_requests.values()) if site.on_replica_thread else []
    requested = _requested.get() or _checked([os.environ.get("KSEQ_PATH", "auto"), *borrowed][-1])
    step = _needs_plain_loop(job, operands, requested) or site.only_plain or read(job, operands)
    if isinstance(step, str):
        return _Route(Execution("plain", step))
    if requested == "xla":
        reason = "it was asked for"
    elif job.cell.state_dtype != "float32":
        reason = "the kernels are float32 only"
    elif site.gpu:
        reason = step.no_program or _passes("kernel", step, site).refusal(operands) or site.no_gpu_kernel
    elif not (reason := site.no_cpu_kernel or step.no_program):
        return _Route(Execution("native", "the default on a CPU"), step)
    if refusal := backend().xla_refusal(job, operands):
        return _Route(Execution("plain", f"{reason}, and {refusal}" if reason else refusal))
    return _Route(Execution("xla", reason) if reason else Execution("kernel", "the default on a GPU"), step)


def _needs_plain_loop(job: Job, operands: Operands, requested: str) -> str:
    if not isinstance(job.cell, Cell):
        return "the cell is not a kseq.Cell"
    if job.unroll:
        return "unroll=True"
    if requested == "plain":
        return "it was asked for"
    # No kernel takes such a constant, so a shape that XLA refuses need not be traced.
    return backend().xla_refusal(job, operands) if any(len(c.shape) != 2 for c in operands.constants) else ""


def _passes(path: str, step: TracedStep, site: Site, paired: bool = False) -> Any:
    if path == "native":
        from kseq.engine.cpu.passes import CpuPasses  # It loads LLVM.

        return CpuPasses(step, paired)
    if path == "kernel" and site.gpu:
        return GpuPasses(step, paired, site.gpu)
    return loop.XlaLoop(step, loop.FOR_GPU if site.gpu else loop.FOR_CPU, paired)


def _run(job: Job, operands: Operands, route: _Route, site: Site, paired: bool = False) -> Result:
    if (step := route.step) is None:
        return plain.run(job, operands)

    def ordinary(given: Operands) -> Result:
        step.confirm()
        return (pair.run_plain if paired else plain.run)(job, given)

    with uninterrupted():
        passes = _passes(route.execution.path, step, site, paired)
        return backend().run(step, passes, with_segment_mask(job, operands), ordinary)


def _checked(path: str) -> str:
    if path not in PATHS:
        raise ValueError(f"The path (`use_path` or KSEQ_PATH) must be one of {PATHS}. Received: {path!r}")
    return path
