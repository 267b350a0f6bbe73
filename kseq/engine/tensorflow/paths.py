"""Chooses how TensorFlow runs a job: as a native kernel, as an XLA loop, or as a plain loop."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from kseq.engine import plain
from kseq.engine.job import Execution, Job, Operands, Result, map_tensors, settings_of
from kseq.engine.passes import Passes, tensors_of
from kseq.engine.recompute import Recomputed
from kseq.engine.tensorflow import custom_op, differentiable, translate, xla
from kseq.engine.tensorflow.native import NativePasses


def run_all(
    jobs: Sequence[Job], operands: Sequence[Operands], requested: str
) -> list[tuple[Result, Execution]]:
    operands = [map_tensors(tf.convert_to_tensor, given) for given in operands]  # Reads any variables.
    executions = [_choose(job, given, requested) for job, given in zip(jobs, operands, strict=True)]
    joinable = (
        len(jobs) == 2 and all(e.path == "xla" for e in executions) and not any(j.recompute for j in jobs)
    )
    results = (joinable and xla.run_pair(jobs, operands)) or map(_run, jobs, operands, executions)
    return list(zip(results, executions, strict=True))


def _run(job: Job, operands: Operands, execution: Execution) -> Result:
    if execution.path == "plain":
        return plain.run(job, operands)
    passes: Passes
    if execution.path == "native":
        traced = _traced(job, operands)
        assert traced.program and traced.derive
        passes = NativePasses(job, traced.program, traced.derive)
    else:
        passes = xla.passes(job)
    return differentiable.run(job, Recomputed(passes, job) if job.recompute else passes, operands)


def _choose(job: Job, operands: Operands, requested: str) -> Execution:
    if save_context.in_save_context():
        return Execution("plain", "a SavedModel must run without kseq")
    traced = _traced(job, operands)
    if not traced.self_contained:
        return Execution("plain", traced.reason)
    obstacles = {
        "it was asked for": requested == "xla",
        "the model is compiled with XLA": not tf.executing_eagerly() and _inside_xla(),
        "the layer runs on an accelerator": _on_accelerator(operands.x),
        "the native kernel is float32 only": any(
            t.dtype not in (tf.float32, tf.bool) for t in tensors_of(operands)
        ),
        "this build of TensorFlow takes no plug-ins": not custom_op.available(),
        traced.reason: traced.program is None,
    }
    reason = next((reason for reason, applies in obstacles.items() if applies), None)
    return Execution("xla", reason) if reason else Execution("native", "the default on a CPU")


def _inside_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def _on_accelerator(x: tf.Tensor) -> bool:
    if all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        return False
    return tf.DeviceSpec.from_string(tf.identity(x).device).device_type != "CPU"


def _traced(job: Job, operands: Operands) -> translate.Traced:
    """A program depends on the cell's settings, on which operands exist, and on the constants' shapes."""
    present = str(map_tensors(lambda _: 1, operands))
    shapes = tuple(tuple(constant.shape[1:]) for constant in operands.constants)
    settings = settings_of(job.cell)
    known_for, programs = job.cell.compiled.get("programs", (None, {}))
    if known_for != settings:
        programs = {}
        job.cell.compiled["programs"] = settings, programs
    # Only whether a constant is (batch, width) matters, so other shapes need not each be traced.
    key = job.training, present, tuple(shape if len(shape) == 1 else None for shape in shapes)
    if key not in programs:
        programs[key] = translate.trace(job, operands)
    return programs[key]
