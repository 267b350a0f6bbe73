"""Rounds weights to 8 bits."""

import math
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from kseq.export.network.ir import Grid, Value, constant

_BLOCK = 64
_FEWEST, _FEWEST_IF_SPARING = 32, 1024  # Fewer than 32 save less than the extra tensor costs.


def quantized(weights: np.ndarray, axis: int | None, gram: tuple[np.ndarray, int] | None = None) -> Value:
    """`weights` in int8, with one scale for each index of `axis`, or one for all."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    largest = np.abs(weights).max(axis=others, keepdims=True)
    # A dead channel's scale must still be large enough for its bias to fit in 32 bits.
    scale = (np.maximum(largest, largest.max() / 1000 or 1.0) / 127).astype("float32")
    steps = np.round(weights / scale) if gram is None else _rounded_with_feedback(weights / scale, *gram)
    return constant(steps, "int8", Grid(8, scale.ravel(), 0, axis or 0))


def one_scale_error(weights: np.ndarray) -> float:
    """The rounding error of a typical row, relative to its size, if all rows share a scale."""
    rounding = np.abs(weights).max() / 127 / np.sqrt(12)
    return float(rounding / max(np.quantile(np.sqrt(np.mean(weights**2, axis=1)), 0.25), 1e-20))


class Sparing(NamedTuple):
    """Which matrices to leave in float. They save little, and may cost much."""

    small: bool = False  # All that are narrow or small
    input_widths: Container[int] = ()  # Those with a side of this size, unless they are the widest


def worth_rounding(shapes: Iterable[Any], sparing: Sparing) -> Callable[[Any], bool]:
    """Says which matrices among `shapes` to round."""
    widest = max(map(_width, shapes), default=0)
    narrowest, fewest = (widest // 2 + 1, _FEWEST_IF_SPARING) if sparing.small else (2, _FEWEST)

    def is_worth(shape: Any) -> bool:
        reads_input = any(size in sparing.input_widths and size != widest for size in shape)
        return _width(shape) >= narrowest and math.prod(shape) >= fewest and not reads_input

    return is_worth


def _width(shape: Any) -> int:
    """The shorter side of a matrix, or of the one that a kernel of more axes amounts to."""
    return 0 if shape is None or len(shape) < 2 else min(max(shape), math.prod(shape) // max(*shape, 1))


def _rounded_with_feedback(steps: np.ndarray, gram: np.ndarray, count: int) -> np.ndarray:
    """Rounds column by column, and has the later columns make up for each one's error (Frantar et al., 2023).

    Inputs that move together, as frames and states do, then cancel much of the error in the product.
    """
    width = len(gram)
    damping = np.diag(gram).mean() * (0.01 + 0.1 * width / count)  # The fewer inputs seen, the less trust.
    if not damping > 0:
        return np.round(steps)
    spread = np.linalg.cholesky(np.linalg.inv(gram + damping * np.eye(width))).T
    spread /= np.diag(spread)[:, None].copy()
    columns = steps.T.astype("float64", order="C")
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        errors = np.empty_like(columns[start:stop])
        for k in range(start, stop):
            wanted = columns[k] - spread[start:k, k] @ errors[: k - start]
            columns[k] = np.clip(np.round(wanted), -127, 127)
            errors[k - start] = wanted - columns[k]
        columns[stop:] -= spread[start:stop, stop:].T @ errors
    return columns.T
