"""JAX as a `Backend`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import keras
from jax import lax

from kseq.base.trees import Tensor
from kseq.engine.backend import Pull, Site
from kseq.engine.jax import custom_call, differentiable, gpu, translate
from kseq.engine.job import Operands, Result
from kseq.engine.passes import Passes
from kseq.engine.recompute import Recomputed
from kseq.engine.step import TracedStep

eagerly = jax.ensure_compile_time_eval
barrier = lax.optimization_barrier
launch, call_cpu_kernel, trace_step = gpu.launch, custom_call.call, translate.trace_step


def site(x: Tensor) -> Site:
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return Site(only_plain="an exported graph must take any size")
    spread = "the model is distributed over devices" if keras.distribution.distribution() else ""
    if target := gpu.target(x):
        return Site(target, no_gpu_kernel=spread, joins_directions=True)
    if jax.default_backend() != "cpu":
        return Site(no_cpu_kernel="the layer may run on an accelerator")
    return Site(
        no_cpu_kernel=spread or ("" if custom_call.available() else "the native kernel needs POSIX threads")
    )


def xla_refusal(step: TracedStep, operands: Operands) -> str:
    return ""  # Every path is compiled for each shape.


def run(
    step: TracedStep, passes: Passes, operands: Operands, ordinary: Callable[[Operands], Result]
) -> Result:
    if passes not in step.compiled:
        whole = Recomputed(passes, step.job) if step.job.recompute else passes
        step.compiled[passes] = jax.jit(lambda given: differentiable.run(whole, given, ordinary))
    return step.compiled[passes](operands)


def require_batch(x: Tensor, size: int, message: str) -> Tensor:
    return x  # Only a symbolic tensor has an unknown size here.


def compile_call(
    function: Callable[[Sequence[Tensor]], list[Tensor]], specs: Sequence[Any], variables: Sequence[Any]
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
