"""Decides how each matrix is stored."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kseq.export.c.graph import CMatrix
from kseq.export.network.ir import Network, Operator, Value, constant, options
from kseq.export.quantize import rounding
from kseq.export.quantize.observing import Gram
from kseq.export.quantize.plans import has_weights

DEEPEST = 512  # So many products of 8 and 16 bits cannot overflow 32.
_COARSE_FROM = 128  # In depth and in columns. Below it, 8-bit operands save a PC next to nothing.
_SHALLOWEST = 4  # Fewer weights take no more room in float than with their scale.
_UNEVEN = 1 / 8  # Of the largest weight: an operand whose weights all lie below it would be starved.


class Precision(NamedTuple):
    """How a file rounds."""

    mode: str | None = None
    coarse: bool = False  # Whether the operands of large products have 8 bits
    ports: int = 16
    state: int = 16
    sparing: bool = False  # Whether narrow and small weights stay as they are


class Weigher:
    """Each step of a window meets the same weights, which are rounded once."""

    def __init__(self, network: Network, precision: Precision, grams: Mapping[Value, Gram]) -> None:
        self._precision, self._grams = precision, grams
        weighted = filter(has_weights, network.operators)
        shapes = [x.shape for op in weighted for x in op.inputs[:2] if x.is_float and x.data is not None]
        self._is_worth = rounding.worth_rounding(shapes, rounding.Sparing(precision.sparing))
        self.matrix, self.table = functools.cache(self._matrix), functools.cache(self._table)

    def rounds(self, weights: Value) -> bool:
        if not self._precision.mode or weights.is_exact or not np.isfinite(weights.data).all():  # type: ignore[arg-type]
            return False
        is_deep = weights.data.size >= _SHALLOWEST * weights.shape[0]  # type: ignore[union-attr]
        return self._is_worth(weights.shape) and is_deep

    def has_kernel(self, weights: Value) -> bool:
        """Integers multiply weights that are not rounded one by one."""
        return self._precision.mode != "int8" or self.rounds(weights)

    def _matrix(self, weights: Value, start: int, stop: int, is_input: bool) -> CMatrix:
        """The weights that meet these values of the operand. Nothing bounds the scales of an input."""
        assert weights.data is not None
        values = weights.data.reshape(weights.shape[0], -1)[:, start:stop]
        if not self.rounds(weights):
            return CMatrix(values)
        gram = self._grams.get(weights)
        rounded = rounding.quantized(values, 0, gram and (gram[0][start:stop, start:stop], gram[1]))
        assert rounded.data is not None and rounded.grid
        is_coarse = self._precision.coarse and min(values.shape) >= _COARSE_FROM and not is_input
        return CMatrix(rounded.data, rounded.grid.scale, is_coarse)

    def _table(self, table: Value, axis: int) -> Value:
        assert table.data is not None
        return rounding.quantized(table.data, axis)


def with_even_operands(network: Network) -> Network:
    """A feature of a large scale has small weights. They are enlarged, and the feature is shrunk first."""
    evened, operators = functools.cache(_evened), []
    for op in network.operators:
        if op.name in ("FULLY_CONNECTED", "CONV_2D") and has_weights(op):
            x, weights = op.inputs[:2]
            if x.shape[-1] == weights.shape[-1] and (new := evened(weights)):
                operators.append(Operator("MUL", [x, new[0]], [x := x.like()], options("Mul")))
                op = dataclasses.replace(op, inputs=[x, new[1], *op.inputs[2:]])
        operators.append(op)
    return dataclasses.replace(network, operators=operators)


def _evened(weights: Value) -> tuple[Value, Value] | None:
    assert weights.data is not None
    sizes = np.abs(weights.data).reshape(-1, weights.shape[-1]).max(0)
    if not np.isfinite(sizes).all() or not sizes.min() < _UNEVEN * sizes.max():
        return None
    shares = sizes / sizes.max()
    return constant(shares), constant(weights.data / np.where(shares > 0, shares, 1))
