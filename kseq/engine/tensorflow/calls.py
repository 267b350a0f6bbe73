"""Compiles a function for many small calls."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.private.tensorflow import flat_call


def compile_call(
    function: Callable[[Sequence[Tensor]], list[Tensor]], specs: Sequence[Any], variables: Sequence[Any]
) -> Callable[[Sequence[Any]], list[Tensor]]:
    """`function`, for arrays or tensors that fit `specs`. It reads the `variables` anew at each call."""
    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    call = flat_call(tf.function(function, autograph=False).get_concrete_function(signature))
    return lambda values: call([v if isinstance(v, tf.Tensor) else tf.constant(v) for v in values])
