"""Chooses how JAX runs a job."""

from collections.abc import Sequence

import jax

from kseq.engine import loop, pair
from kseq.engine.jax import differentiable
from kseq.engine.job import Execution, Job, Operands, Result, settings_of
from kseq.engine.passes import Passes
from kseq.engine.recompute import Recomputed


def run_all(
    jobs: Sequence[Job], operands: Sequence[Operands], requested: str
) -> list[tuple[Result, Execution]]:
    if pair.can_pair(jobs):
        result, execution = _run(jobs[0], pair.join(*operands), requested, paired=True)
        return [(part, execution) for part in pair.part(result)]
    return [_run(job, given, requested, paired=False) for job, given in zip(jobs, operands, strict=True)]


def _run(job: Job, operands: Operands, requested: str, paired: bool) -> tuple[Result, Execution]:
    tuning = loop.FOR_CPU if jax.default_backend() == "cpu" else loop.FOR_GPU
    key = "jax", job, settings_of(job.cell), tuning, paired
    if key not in job.cell.compiled:
        passes: Passes = loop.Loop(job, tuning, paired)
        passes = Recomputed(passes, job) if job.recompute else passes
        job.cell.compiled[key] = jax.jit(lambda given: differentiable.run(passes, given))
    return job.cell.compiled[key](operands), Execution("xla", "the default on JAX")
