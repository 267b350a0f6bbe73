"""Ties a job's two passes into JAX's differentiation."""

import dataclasses
import functools
from typing import Any

import jax
from jax import numpy as jnp
from jax.custom_derivatives import SymbolicZero

from kseq.base.interrupts import uninterrupted
from kseq.base.trees import Tensor, at_tensors, tensors_of, with_tensors
from kseq.engine.job import Operands, Result
from kseq.engine.passes import Ordinary, Passes, differentiable_operands


@functools.partial(jax.tree_util.register_dataclass, data_fields=["tensors", "saved"], meta_fields=["wanted"])
@dataclasses.dataclass
class _Residuals:
    tensors: list[Tensor]
    saved: Any
    wanted: tuple[bool, ...]


def run(passes: Passes, operands: Operands, ordinary: Ordinary) -> Result:
    """`ordinary` is the same computation in ordinary operations. It gives the passes' own derivatives."""
    possible = tensors_of(differentiable_operands(operands))
    blank = with_tensors(operands, possible)

    @jax.custom_jvp
    def saving(given: Operands) -> tuple[Result, Any]:
        return passes.forward(given, save=True)

    @saving.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        result, saved = saving(*primals)
        return (result, saved), (jax.jvp(ordinary, primals, tangents)[1], jax.tree.map(jnp.zeros_like, saved))

    @jax.custom_vjp
    def call(tensors: list[Tensor]) -> Result:
        return passes.forward(with_tensors(blank, tensors), save=False)[0]

    @uninterrupted()
    def forward(primals: list[Any]) -> tuple[Result, _Residuals]:
        tensors = [primal.value for primal in primals]
        wanted = tuple(can and primal.perturbed for can, primal in zip(possible, primals, strict=True))
        result, saved = saving(with_tensors(blank, tensors))
        return result, _Residuals(tensors, saved, wanted)

    @uninterrupted()
    def backward(kept: _Residuals, d_result: Result) -> tuple[list[Tensor | None]]:
        def chosen(found: Operands) -> list[Tensor | None]:
            return [
                d if want else None for d, want in zip(at_tensors(blank, found), kept.wanted, strict=True)
            ]

        @jax.custom_jvp
        def first_order(given: Operands, d_result: Result, saved: Any) -> list[Tensor | None]:
            found = chosen(passes.backward(given, saved, d_result, with_tensors(blank, kept.wanted)))
            gaps = zip(found, kept.wanted, tensors_of(given), strict=True)
            return [jnp.zeros_like(like) if want and d is None else d for d, want, like in gaps]

        @first_order.defjvp
        def _(primals: Any, tangents: Any) -> Any:
            def pulled(given: Operands, d_result: Result) -> list[Tensor | None]:
                return chosen(*jax.vjp(ordinary, given)[1](d_result))

            return first_order(*primals), jax.jvp(pulled, primals[:2], tangents[:2])[1]

        d_result = with_tensors(d_result, map(_dense, tensors_of(d_result)))
        return (first_order(with_tensors(blank, kept.tensors), d_result, kept.saved),)

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(tensors_of(operands))


def _dense(gradient: Any) -> Tensor:
    return jnp.zeros(gradient.shape, gradient.dtype) if isinstance(gradient, SymbolicZero) else gradient
