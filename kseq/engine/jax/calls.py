"""Compiles a function for many small calls."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from kseq.base.trees import Tensor


def compile_call(
    function: Callable[[Sequence[Tensor]], list[Tensor]], specs: Sequence[Any], variables: Sequence[Any]
) -> Callable[[Sequence[Any]], list[Tensor]]:
    """`function`, for arrays or tensors that fit `specs`. It reads the `variables` anew at each call."""

    @jax.jit
    def pure(weights: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            return function(values)

    return lambda values: pure([variable.value for variable in variables], values)
