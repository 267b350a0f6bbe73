"""Compiles a function for many small calls."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor


def compile_call(
    function: Callable[[Sequence[Tensor]], list[Tensor]], specs: Sequence[Any], variables: Sequence[Any]
) -> Callable[[Sequence[Any]], list[Tensor]]:
    """`function`, for arrays or tensors that fit `specs`. It reads the `variables` anew at each call."""
    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    traced = tf.function(function, autograph=False).get_concrete_function(signature)
    captured = traced.captured_inputs

    def call(values: Sequence[Any]) -> list[Tensor]:
        # The public call spends longer on matching its arguments than a small model spends on a frame.
        tensors = [value if isinstance(value, tf.Tensor) else tf.constant(value) for value in values]
        return traced._call_flat(tensors, captured)

    return call
