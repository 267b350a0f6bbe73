"""Chooses how JAX runs a job: as a native kernel, as a GPU kernel, as an XLA loop, or as a plain loop."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import keras

from kseq.base.trees import tensors_of
from kseq.engine import pair, plain
from kseq.engine.cpu.passes import CpuPasses
from kseq.engine.gpu import passes as kernel
from kseq.engine.gpu.device import Gpu
from kseq.engine.jax import custom_call, differentiable, gpu
from kseq.engine.jax.translate import TracedStep
from kseq.engine.job import Execution, Job, Operands, Result
from kseq.engine.passes import Passes
from kseq.engine.recompute import Recomputed
from kseq.engine.xla import loop
from kseq.program import Unsupported


class _Setting(NamedTuple):
    requested: str
    target: Gpu | None
    distributed: bool
    paired: bool


def run_all(
    jobs: Sequence[Job], operands: Sequence[Operands], requested: str
) -> list[tuple[Result, Execution]]:
    if any(map(jax.export.is_symbolic_dim, operands[0].x.shape)):
        exported = Execution("plain", "an exported graph must take any size")
        return [(plain.run(job, given), exported) for job, given in zip(jobs, operands, strict=True)]
    target = gpu.target(operands[0].x)
    steps = list(map(TracedStep, jobs, operands))
    paired = bool(target and pair.can_pair(jobs) and steps[0].fingerprint == steps[1].fingerprint is not None)
    setting = _Setting(requested, target, keras.distribution.distribution() is not None, paired)
    if paired:
        result, execution = _run(jobs[0], pair.join(*operands), steps[0], setting)
        return [(part, execution) for part in pair.part(result)]
    return [_run(*each, setting) for each in zip(jobs, operands, steps, strict=True)]


def _run(job: Job, operands: Operands, step: TracedStep, setting: _Setting) -> tuple[Result, Execution]:
    if step.fingerprint is None:
        reason = "`step` reads a traced value that is not the cell's own"
        return plain.run(job, operands), Execution("plain", reason)
    key = "jax", job, setting, jax.tree.structure(operands), operands.x.shape
    if job.cell.compiled.get(key, [None])[0] != step.fingerprint:
        passes, execution = _choose(job, operands, step, setting)
        passes = Recomputed(passes, job) if job.recompute else passes
        reference = functools.partial(pair.run_plain if setting.paired else plain.run, job)
        run = jax.jit(lambda given: differentiable.run(passes, given, reference))
        job.cell.compiled[key] = step.fingerprint, run, execution
    _, run, execution = job.cell.compiled[key]
    return run(operands), execution


def _choose(job: Job, operands: Operands, step: TracedStep, setting: _Setting) -> tuple[Passes, Execution]:
    def xla(reason: str) -> tuple[Passes, Execution]:
        tuning = loop.FOR_GPU if setting.target else loop.FOR_CPU
        return loop.XlaLoop(job, tuning, setting.paired), Execution("xla", reason)

    if setting.requested == "xla":
        return xla("it was asked for")
    if setting.distributed:
        return xla("the model is distributed over devices")
    if any(tensor.dtype not in ("float32", "bool") for tensor in tensors_of(operands)):
        return xla("the kernels are float32 only")
    try:
        program, derive = step.translate(operands)
    except Unsupported as error:
        return xla(str(error))
    if setting.target:
        recipe = kernel.Recipe(program, derive, setting.target)
        if reason := kernel.refusal(job, operands, recipe):
            return xla(reason)
        return kernel.GpuPasses(job, recipe, setting.paired), Execution("kernel", "the default on a GPU")
    if jax.default_backend() != "cpu":
        return xla("the layer may run on an accelerator")
    if not custom_call.available():
        return xla("the native kernel needs POSIX threads")
    return CpuPasses(job, program, derive, custom_call.call), Execution("native", "the default on a CPU")
