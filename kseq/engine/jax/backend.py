"""JAX as a `Backend`."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import keras
from jax import lax

from kseq.base.trees import Tensor
from kseq.engine import device
from kseq.engine.backend import Pull, Site
from kseq.engine.jax import custom_call, differentiable, gpu
from kseq.engine.jax import trace as tracing
from kseq.engine.job import Job, Operands, Result
from kseq.engine.passes import Ordinary, Passes
from kseq.engine.recompute import Recomputed
from kseq.engine.step import TracedStep
from kseq.private.jax import tracing_for_a_file

eagerly = jax.ensure_compile_time_eval
barrier = lax.optimization_barrier
launch, cpu_kernel, trace, logger = gpu.launch, custom_call.FfiCall, tracing.trace, tracing.logger


def site(tensors: Sequence[Tensor]) -> Site:
    if any(map(jax.export.is_symbolic_dim, tensors[0].shape)):
        return Site(only_plain="an exported graph must take any size")
    spread = "the model is distributed over devices" if keras.distribution.distribution() else ""
    if target := gpu.target(tensors[0]):
        spread = spread or ("an exported graph must run anywhere" if tracing_for_a_file() else "")
        failure = spread or ("" if device.assumed.get() else gpu.launch_failure(target))
        return Site(target, no_gpu_kernel=failure, joins_directions=True)
    if jax.default_backend() != "cpu":
        return Site(no_cpu_kernel="the layer may run on an accelerator")
    return Site(no_cpu_kernel=spread or custom_call.obstacle())


def xla_refusal(job: Job, operands: Operands) -> str:
    return ""  # Every path is compiled for each shape.


def run(step: TracedStep, passes: Passes, operands: Operands, ordinary: Ordinary) -> Result:
    if passes not in step.compiled:
        whole = Recomputed(passes, step.job) if step.job.recompute else passes
        # JAX keeps a trace while its function lives, so a trace that led back to the step would never go.
        weak = weakref.proxy(whole), weakref.proxy(ordinary)
        step.compiled[passes] = (
            jax.jit(lambda given: differentiable.run(weak[0], given, lambda o: weak[1](o))),
            whole,
            ordinary,
        )
    return step.compiled[passes][0](operands)


def require_batch(x: Tensor, size: int, message: str) -> Tensor:
    return x  # Only a symbolic tensor has an unknown size here.


def compile_call(
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    specs: Sequence[Any],
    variables: Sequence[Any],
    fuse: bool = False,
) -> Callable[[Sequence[Any]], list[Tensor]]:
    @jax.jit
    def pure(weights: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            return function(values)

    return lambda values: pure([variable.value for variable in variables], values)


def without_tf32() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")


def scan(step: Any, carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
    return lax.scan(step, carry, frames, reverse=reverse)


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Pull]:
    outputs, pull_all = jax.vjp(function, *primals)

    def pull(cotangents: Any, asked: Sequence[int]) -> list[Any]:
        found = pull_all(cotangents)  # The compiler drops the others.
        return [found[index] for index in asked]

    return outputs, pull


def repeat(body: Callable[[Tensor, Any], Any], carry: Any, count: int) -> Any:
    return lax.fori_loop(0, count, body, carry)


def frame(sequence: Tensor, index: Tensor, axis: int) -> Tensor:
    return lax.dynamic_index_in_dim(sequence, index, axis, keepdims=False, allow_negative_indices=False)


def overwrite(sequence: Tensor, part: Tensor, start: Tensor, axis: int) -> Tensor:
    return lax.dynamic_update_slice_in_dim(sequence, part, start, axis, allow_negative_indices=False)
