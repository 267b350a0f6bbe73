"""The matrix products behind the gates, in ordinary Keras operations."""

from collections.abc import Sequence

from keras import ops

from kseq.base.trees import Tensor


def matmul(a: Tensor, b: Tensor, compute_dtype: str) -> Tensor:
    """a @ b, multiplied in `compute_dtype` and returned in the dtype of the weights `b`."""
    return ops.cast(ops.matmul(ops.cast(a, compute_dtype), ops.cast(b, compute_dtype)), b.dtype)


def split(fused: Tensor, count: int) -> list[Tensor]:
    """The `count` gates that lie side by side along the last axis."""
    return [fused] if count == 1 else list(ops.split(fused, count, axis=-1))


def by_gate(gates: Sequence[str], fused: Tensor | None) -> dict[str, Tensor]:
    return {} if fused is None else dict(zip(gates, split(fused, len(gates)), strict=True))
