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


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=-1)


def columns(fused: Tensor | None, gates: Sequence[str], chosen: Sequence[str]) -> Tensor | None:
    """Of a tensor whose columns follow `gates`, those of the `chosen` ones."""
    if fused is None or tuple(chosen) == tuple(gates):
        return fused
    parts = by_gate(gates, fused)
    return side_by_side([parts[gate] for gate in chosen])
