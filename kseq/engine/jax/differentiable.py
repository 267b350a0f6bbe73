"""Ties a job's two passes into JAX's differentiation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.custom_derivatives import SymbolicZero

from kseq.arguments import Tensor
from kseq.engine.job import Operands, Result
from kseq.engine.passes import Passes, at_tensors, differentiable_operands, tensors_of, with_tensors


@functools.partial(jax.tree_util.register_dataclass, data_fields=["tensors", "saved"], meta_fields=["wanted"])
@dataclasses.dataclass
class _Residuals:
    tensors: list[Tensor]
    saved: Any
    wanted: tuple[bool, ...]


def run(passes: Passes, operands: Operands) -> Result:
    possible = tensors_of(differentiable_operands(operands))
    blank = with_tensors(operands, possible)

    @jax.custom_vjp
    def call(tensors: list[Tensor]) -> Result:
        return passes.forward(with_tensors(blank, tensors), save=False)[0]

    def forward(primals: list[Any]) -> tuple[Result, _Residuals]:
        tensors = [primal.value for primal in primals]
        wanted = tuple(can and primal.perturbed for can, primal in zip(possible, primals, strict=True))
        result, saved = passes.forward(with_tensors(blank, tensors), save=True)
        return result, _Residuals(tensors, saved, wanted)

    def backward(kept: _Residuals, d_result: Result) -> tuple[list[Tensor | None]]:
        given = with_tensors(blank, kept.tensors)
        d_result = with_tensors(d_result, map(_dense, tensors_of(d_result)))
        found = passes.backward(given, kept.saved, d_result, with_tensors(blank, kept.wanted))
        return ([d if want else None for d, want in zip(at_tensors(given, found), kept.wanted, strict=True)],)

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(tensors_of(operands))


def gradients(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of the scalar `function(*tensors)` for each tensor."""
    return jax.grad(lambda given: function(*given))(list(tensors))


def _dense(gradient: Any) -> Tensor:
    return jnp.zeros(gradient.shape, gradient.dtype) if isinstance(gradient, SymbolicZero) else gradient
