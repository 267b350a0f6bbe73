"""The XLA loop or the GPU kernel on TensorFlow: in a model that is compiled whole, or compiled by itself.

XLA compiles for one shape at a time. By itself, the loop therefore pads the batch and the length to the next
of a few sizes, and takes the true length as its bound. Only a step with a program is known to keep rows
apart, so any other is compiled for each batch size.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor, map_tensors, tensors_of, with_tensors
from kseq.engine.gpu.passes import GpuPasses
from kseq.engine.job import Job, Operands, Result
from kseq.engine.passes import Passes
from kseq.engine.step import TracedStep
from kseq.engine.tensorflow import gpu
from kseq.engine.tensorflow.padding import Padding
from kseq.private.tensorflow import inside_xla, mark_stateless

# This many shapes that are known in a graph are compiled as they are.
_EXACT_SHAPES = 2
# Constants cannot be padded, since the cell would see it. This many shapes of them are compiled.
_CONSTANT_SHAPES = 4


def refusal(job: Job, operands: Operands) -> str:
    if inside_xla():
        return ""
    if not _is_available(gpu.pinned_to_cpu()):
        return "XLA is not available on this device"
    shapes = tuple(tuple(constant.shape[1:]) for constant in operands.constants)
    known = all(None not in shape for shape in shapes)
    if known and _among_first(job, "constant shapes", shapes, _CONSTANT_SHAPES):
        return ""
    return "the shape of a constant varies, and XLA would compile for each"


def compiled(step: TracedStep, passes: Passes) -> Passes:
    return _Compiled(step, passes) if inside_xla() else _Padded(step, _Compiled(step, passes))


@functools.cache
def _is_available(on_cpu: bool) -> bool:
    """A device from a plug-in, such as Apple's GPU, has no XLA."""
    try:
        with tf.init_scope(), tf.device("CPU" if on_cpu else ""):
            return tf.function(tf.negative, jit_compile=True)(tf.constant(1.0)).numpy() == -1
    except tf.errors.OpError:
        return False


def _among_first(job: Job, kind: str, value: Any, count: int) -> bool:
    seen = job.cell.compiled.setdefault(kind, set())
    if len(seen) < count:
        seen.add(value)
    return value in seen


class _Compiled:
    """Passes as compiled functions, which are traced once for a step."""

    def __init__(self, step: TracedStep, passes: Any) -> None:
        self._functions, self._passes = step.compiled, passes

    def forward(self, operands: Operands, save: bool, steps: Tensor | None = None) -> tuple[Result, Any]:
        def run(operands: Operands, steps: Tensor | None) -> Any:
            return self._passes.forward(operands, save, steps)

        return self._call(run, ("forward", save), operands, steps)

    def backward(
        self, operands: Operands, saved: Any, d_result: Result, wanted: Operands, steps: Tensor | None = None
    ) -> Operands:
        def run(operands: Operands, saved: Any, d_result: Result, steps: Tensor | None) -> Operands:
            return self._passes.backward(operands, saved, d_result, wanted, steps)

        return self._call(run, ("backward", *tensors_of(wanted)), operands, saved, d_result, steps)

    def _call(self, run: Callable[..., Any], purpose: tuple[Any, ...], *arguments: Any) -> Any:
        tensors = tensors_of(arguments)
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        signature = str(with_tensors(arguments, specs))
        key = self._passes, purpose, signature
        if key not in self._functions:
            blank, results = with_tensors(arguments, specs), []

            def flat(*tensors: Tensor) -> list[Tensor]:
                found = run(*with_tensors(blank, tensors))
                results.append(map_tensors(lambda _: True, found))
                return tensors_of(found)

            function = tf.function(flat, jit_compile=True, autograph=False).get_concrete_function(*specs)
            # TensorFlow takes a kernel's launch for a side effect, and would run a pass that nothing reads.
            mark_stateless(function)
            self._functions[key] = function, results[0]
        function, structure = self._functions[key]
        # A graph may be run on the CPU later, as in tf.data. A kernel must stay on its GPU even then.
        pinned = isinstance(self._passes, GpuPasses) and not inside_xla()
        with tf.device("GPU") if pinned else contextlib.nullcontext():
            return with_tensors(structure, function(*tensors))


class _Padded:
    def __init__(self, step: TracedStep, compiled: _Compiled) -> None:
        self._step, self._compiled = step, compiled

    def forward(self, operands: Operands, save: bool) -> tuple[Result, Any]:
        if self._is_exact(operands.x):
            return self._compiled.forward(operands, save)
        padding = Padding(operands.x, rows=self._step.program is not None)
        result, saved = self._compiled.forward(padding.operands(operands), save, padding.bound)
        outputs = map_tensors(padding.cut_sequence, result.outputs)
        return Result(outputs, map_tensors(padding.cut, result.state)), saved

    def backward(self, operands: Operands, saved: Any, d_result: Result, wanted: Operands) -> Operands:
        if self._is_exact(operands.x):
            return self._compiled.backward(operands, saved, d_result, wanted)
        padding = Padding(operands.x, rows=self._step.program is not None)
        d_outputs = map_tensors(lambda d: padding.with_steps(padding.with_zero_rows(d)), d_result.outputs)
        d_result = Result(d_outputs, map_tensors(padding.with_zero_rows, d_result.state))
        found = self._compiled.backward(padding.operands(operands), saved, d_result, wanted, padding.bound)
        state, constants = map_tensors(padding.cut, (found.state, found.constants))
        return found._replace(x=map_tensors(padding.cut_sequence, found.x), state=state, constants=constants)

    def _is_exact(self, x: Tensor) -> bool:
        in_graph = tf.is_symbolic_tensor(x) and x.shape.is_fully_defined()
        return in_graph and _among_first(self._step.job, "exact shapes", tuple(x.shape), _EXACT_SHAPES)
