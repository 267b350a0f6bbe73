"""Chooses how TensorFlow runs a job: as a native kernel, a GPU kernel, an XLA loop or a plain loop."""

import os
from collections.abc import Sequence

import tensorflow as tf

from kseq.base.trees import map_tensors, tensors_of
from kseq.engine import plain
from kseq.engine.cpu.passes import CpuPasses, usable_cores
from kseq.engine.gpu import passes as kernel
from kseq.engine.job import Execution, Job, Operands, Result
from kseq.engine.passes import Passes
from kseq.engine.recompute import Recomputed
from kseq.engine.tensorflow import custom_op, differentiable, gpu, translate, xla
from kseq.private.tensorflow import inside_xla, tracing_for_a_file


def run_all(
    jobs: Sequence[Job], operands: Sequence[Operands], requested: str
) -> list[tuple[Result, Execution]]:
    operands = [map_tensors(tf.convert_to_tensor, given) for given in operands]  # Reads any variables.
    executions = [_choose(job, given, requested) for job, given in zip(jobs, operands, strict=True)]
    together = None
    if (paths := {execution.path for execution in executions}) in ({"xla"}, {"kernel"}):
        together = xla.run_pair(jobs, operands, _recipe(jobs[0], operands[0]) if "kernel" in paths else None)
    return list(zip(together or map(_run, jobs, operands, executions), executions, strict=True))


def _run(job: Job, operands: Operands, execution: Execution) -> Result:
    if execution.path == "plain":
        return plain.run(job, operands)
    passes: Passes
    if execution.path == "native":
        traced = translate.traced(job, operands)
        assert traced.program and traced.derive
        threads = _threads()
        passes = CpuPasses(
            job, traced.program, traced.derive, lambda plan, inputs: custom_op.call(plan, threads, inputs)
        )
    else:
        passes = xla.passes(job, _recipe(job, operands) if execution.path == "kernel" else None)
    return differentiable.run(job, Recomputed(passes, job) if job.recompute else passes, operands)


def _choose(job: Job, operands: Operands, requested: str) -> Execution:
    if tracing_for_a_file():
        return Execution("plain", "an exported graph must run without kseq")
    traced = translate.traced(job, operands)
    if not traced.self_contained:
        return Execution("plain", traced.reason)
    obstacles = {
        "it was asked for": requested == "xla",
        "the model is compiled with XLA": inside_xla(),
        "the layer runs on an accelerator": _on_accelerator(),
        "the native kernel is float32 only": any(
            t.dtype not in (tf.float32, tf.bool) for t in tensors_of(operands)
        ),
        "this build of TensorFlow takes no plug-ins": not custom_op.available(),
        traced.reason: traced.program is None,
    }
    reason = next((reason for reason, applies in obstacles.items() if applies), None)
    if reason is None:
        return Execution("native", "the default on a CPU")
    if refusal := xla.refusal(job, operands):
        return Execution("plain", f"{reason}, and {refusal}")
    if requested == "xla" or not (target := gpu.target()):
        return Execution("xla", reason)
    refusal = (
        traced.reason or kernel.refusal(job, operands, _recipe(job, operands)) or gpu.launch_failure(target)
    )
    return Execution("xla", refusal) if refusal else Execution("kernel", "the default on a GPU")


def _recipe(job: Job, operands: Operands) -> kernel.Recipe:
    traced, target = translate.traced(job, operands), gpu.target()
    assert traced.program and traced.derive and target
    return kernel.Recipe(traced.program, traced.derive, target)


def _threads() -> int:
    allowed = tf.config.threading.get_intra_op_parallelism_threads()
    return allowed or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or usable_cores()


def _on_accelerator() -> bool:
    present = any(device.device_type != "CPU" for device in tf.config.list_logical_devices())
    return bool(gpu.target()) or (present and not gpu.pinned_to_cpu())
