"""Rewrites a float network's products for a microcontroller, where all rows of a matrix share a scale."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np

from kseq.export.network.ir import Network, Operator, Value, constant, options, reshape
from kseq.export.quantize import rounding
from kseq.export.quantize.plans import has_weights

_NO_ACTIVATION, _RELU = 0, 1
_STARVED = 0.05  # The rounding error of a small row at which it is worth one more operator
_LEAST_SHARE = 1 / 32  # A row is enlarged by no more than this, or its bias would take the range.


def fused(network: Network) -> Network:
    """W x + U h becomes [W U] [x h], which saves a call and an addition in each step."""
    network = _with_shaped_operands(network)
    uses = Counter(x for op in network.operators for x in op.inputs) + Counter(network.outputs.values())
    plain = {op.outputs[0]: op for op in network.operators if _is_product(op) and not _activation(op)}
    sums = {
        op: [plain[x] for x in op.inputs]
        for op in network.operators
        if op.name == "ADD"
        and all(x in plain and uses[x] == 1 and x.shape == op.outputs[0].shape for x in op.inputs)
    }
    # The first step of a window has no state. It reads zeros, or its weights would be stored twice.
    partners: dict[Value, tuple[int, Value]] = {}
    for a, b in sums.values():
        partners |= {a.inputs[1]: (0, b.inputs[1]), b.inputs[1]: (1, a.inputs[1])}
    joined, operators = functools.cache(_joined), []
    for op in network.operators:
        if op in sums:
            operators += _as_one([product.inputs for product in sums[op]], op, joined)
        elif _is_product(op) and op.inputs[1] in partners:
            place, other = partners[op.inputs[1]]
            halves = [op.inputs, [constant(np.zeros((*op.outputs[0].shape[:-1], other.shape[1]))), other]]
            operators += _as_one(halves[:: -1 if place else 1], op, joined)
        else:
            operators.append(op)
    return dataclasses.replace(network, operators=operators).pruned()


def with_even_rows(network: Network) -> Network:
    """Where some rows are too small for one scale, they are enlarged, and their results shrunk again."""
    evened, operators = functools.cache(_evened), []
    for op in network.operators:
        if _is_product(op) and _activation(op) in (_NO_ACTIVATION, _RELU) and (new := evened(*op.inputs[1:])):
            enlarged = op.outputs[0].like()
            operators.append(Operator(op.name, [op.inputs[0], *new[1:]], [enlarged], op.options))
            operators.append(Operator("MUL", [enlarged, new[0]], op.outputs, options("Mul")))
        else:
            operators.append(op)
    return dataclasses.replace(network, operators=operators)


def _with_shaped_operands(network: Network) -> Network:
    """A product flattens its operand by itself, and a concatenation does not."""
    operators: list[Operator] = []
    shaped: dict[tuple[Value, tuple[int, ...]], Value] = {}
    for op in network.operators:
        x = op.inputs[0]
        if _is_product(op) and x.shape != (shape := (*op.outputs[0].shape[:-1], op.inputs[1].shape[1])):
            if (x, shape) not in shaped:
                operators.append(reshape(x, shaped.setdefault((x, shape), Value(shape, x.dtype))))
            op = dataclasses.replace(op, inputs=[shaped[x, shape], *op.inputs[1:]])
        operators.append(op)
    return dataclasses.replace(network, operators=operators)


def _as_one(halves: list[list[Any]], result: Operator, joined: Any) -> list[Operator]:
    biases = [half[2] if len(half) > 2 else None for half in halves]
    weights, bias, factors = joined(halves[0][1], halves[1][1], *biases)
    operators, parts, leading = [], [], result.outputs[0].shape[:-1]
    for (x, *_), factor in zip(halves, factors, strict=True):
        if x.data is not None:
            x = constant(factor * x.data.reshape(*leading, -1))
        elif factor != 1:
            operators.append(Operator("MUL", [x, constant(factor)], [x := x.like()], options("Mul")))
        parts.append(x)
    both = Value((*leading, weights.shape[1]), weights.dtype)
    table = options(
        "FullyConnected", keepNumDims=len(leading) != 1, fusedActivationFunction=_activation(result)
    )
    return [
        *operators,
        Operator("CONCATENATION", parts, [both], options("Concatenation", axis=len(leading))),
        Operator("FULLY_CONNECTED", [both, weights, bias], result.outputs, table),
    ]


def _joined(a: Any, b: Any, *biases: Any) -> tuple[Value, Value | None, list[float]]:
    """The weights and the bias of both, and a factor for each operand that brings its weights to one size."""
    ratio = (np.abs(b.data).max() or 1) / (np.abs(a.data).max() or 1)
    factor = 1.0 if 1 / 2.5 < ratio < 2.5 else float(ratio)
    given = [bias.data for bias in biases if bias]
    return (
        constant(np.hstack([a.data, b.data / factor])),
        constant(sum(given)) if given else None,
        [1.0, factor],
    )


def _evened(weights: Any, bias: Any = None) -> tuple[Value, Value, Value | None] | None:
    if rounding.one_scale_error(weights.data) < _STARVED:
        return None
    sizes = np.abs(weights.data).max(1)
    shares = np.maximum(sizes / (sizes.max() or 1), _LEAST_SHARE)
    return constant(shares), constant(weights.data / shares[:, None]), bias and constant(bias.data / shares)


def _is_product(op: Operator) -> bool:
    return op.name == "FULLY_CONNECTED" and has_weights(op)


def _activation(op: Operator) -> int:
    return op.options.fusedActivationFunction
