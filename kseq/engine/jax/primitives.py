"""The control flow and differentiation that the engine needs. TensorFlow's versions describe them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax

from kseq.base.trees import Tensor

eagerly = jax.ensure_compile_time_eval
barrier = lax.optimization_barrier


def without_tf32() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")


def scan(step: Any, carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
    return lax.scan(step, carry, frames, reverse=reverse)


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any, Sequence[int]], list[Any]]]:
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
