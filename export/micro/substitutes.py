"""Replaces operators that some board lacks by others that give the same values, in the same types.

This comes last, after quantization, so no stage before it needs to know of the detours.
"""

import copy
import dataclasses
import math
from typing import Any

import numpy as np

from kseq.export.micro.boards import MOST_JOINED, lacks, same_padding
from kseq.export.network.building import Builder, Rule, applied
from kseq.export.network.ir import Grid, Network, Operator, Value, constant, options
from kseq.export.network.lowering import COMPARISONS, MOVERS

_FLAGS = Grid(8, 0.5)  # Flags as the codes 0 and 1. Comparisons need a scale below 1.
_RELU = 1
_VALID_PADDING = 1
_DEEPEST = 5  # Substitutes may need substitutes, and of too high a rank they would go in a circle.
# Where the values are, among the inputs of an operator that also takes axes, sizes or ids.
_VALUES = {"SPLIT": [1], "FILL": [1], "SELECT_V2": [1, 2], "PADV2": [0, 2]}
_ALL_VALUES = COMPARISONS | {
    *("ADD", "SUB", "MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "PACK", "CONCATENATION", "ADD_N")
}
_WHOLE_IN_FLOAT = MOVERS | {
    *("ADD", "SUB", "ABS", "NEG", "SUM", "CUMSUM", "FLOOR_DIV", "FLOOR_MOD", "ARG_MAX", "ARG_MIN", "ADD_N")
}


def portable(network: Network) -> Network:
    """With each operator that can be replaced, replaced. `unsupported` gives the others."""
    operators = [new for operator in network.operators for new in substitutes(operator)]
    return dataclasses.replace(network, operators=operators)


def unsupported(network: Network) -> list[Operator]:
    """The operators that some board lacks, and that have no substitute."""
    return [operator for operator in network.operators if any(map(lacks, substitutes(operator)))]


def substitutes(operator: Operator, depth: int = _DEEPEST) -> list[Operator]:
    """Operators that all boards have, or else the operator itself."""
    if depth and lacks(operator) and operator.inputs and all(x.is_static for x in operator.outputs):
        for rule in _RULES.get(operator.name), _in_another_type:
            if (found := applied(rule, operator)) != [operator]:
                found = [each for new in found for each in substitutes(new, depth - 1)]
                if not any(map(lacks, found)):
                    return found
    return [operator]


def _cast(add: Builder, x: Value, dtype: Any, grid: Grid | None = None) -> Value:
    """The same codes in another type."""
    if x.data is not None:
        return constant(x.data, dtype, grid)
    return add("CAST", x, dtype=np.dtype(dtype), grid=grid)


def _in_another_type(add: Builder, op: Operator, *inputs: Value) -> list[Value] | None:
    """Flags move as int8, and 16-bit codes are compared as int32. Float is exact for int32 up to 2²⁴."""
    given = op.operand.dtype.name
    if given == "bool" and op.name in MOVERS:
        dtype, grid = "int8", _FLAGS
    elif given == "int16" and op.name in COMPARISONS | {"MAXIMUM", "MINIMUM"}:
        if len({x.grid for x in (*inputs, *op.outputs) if x.dtype != bool}) > 1:
            return None
        dtype, grid = "int32", None
    elif given == "int32" and op.name in _WHOLE_IN_FLOAT:
        dtype, grid = "float32", None
    else:
        return None
    places = range(len(inputs)) if op.name in _ALL_VALUES else _VALUES.get(op.name, [0])
    operands = [_cast(add, x, dtype, grid) if i in places else x for i, x in enumerate(inputs)]
    changes = op.name not in COMPARISONS | {"ARG_MAX", "ARG_MIN"}
    outputs = [y.like(dtype=np.dtype(dtype), grid=grid) if changes else y.like() for y in op.outputs]
    add.operators.append(Operator(op.name, operands, outputs, op.options))
    return [_cast(add, y, given) for y in outputs] if changes else outputs


def _cast_of_flags(add: Builder, op: Operator, x: Value) -> Value | None:
    output = op.outputs[0]
    if output.dtype == bool and x.dtype != bool:
        x = x if x.dtype.itemsize == 4 or x.grid == _FLAGS else _cast(add, x, "int32")
        return add("NOT_EQUAL", x, constant(0, x.dtype, x.grid), like=output)
    if x.dtype != bool or output.dtype == bool:
        return None
    dtype, grid = ("int8", _FLAGS) if output.dtype == np.int32 else (output.dtype, output.grid)
    chosen = add(
        "SELECT_V2", x, *(constant(n, dtype, grid) for n in (1, 0)), dtype=np.dtype(dtype), grid=grid
    )
    return _cast(add, chosen, "int32") if output.dtype == np.int32 else chosen


def _any(add: Builder, op: Operator, x: Value, axes: Value) -> Value:
    codes = _cast(add, x, "int8", _FLAGS)
    return _cast(add, add("REDUCE_MAX", codes, axes, shape=op.outputs[0].shape, table=op.options), bool)


def _all(add: Builder, op: Operator, x: Value, axes: Value) -> Value:
    return add("LOGICAL_NOT", _any(add, op, add("LOGICAL_NOT", x), axes))


def _largest_of_all(add: Builder, op: Operator, x: Value, axes: Value) -> Value | None:
    if math.prod(op.outputs[0].shape) > 1 or len(x.shape) < 3:
        return None
    row, table = add.reshape(x, (1, math.prod(x.shape))), options("Reducer", keepDims=False)
    largest = add("REDUCE_MAX", row, constant([1], "int32"), shape=(1,), table=table)
    return add.reshape(largest, op.outputs[0].shape)


def _relu(add: Builder, op: Operator, x: Value) -> Value | None:
    table = options("Add", fusedActivationFunction=_RELU, potScaleInt16=False)
    return add("ADD", x, constant(0, x.dtype, x.grid), like=op.outputs[0], table=table) if x.grid else None


def _concatenation(add: Builder, op: Operator, *parts: Value) -> Value | None:
    axis, shape = op.options.axis % op.rank, op.outputs[0].shape
    if op.options.fusedActivationFunction:
        return None
    if len(parts) > MOST_JOINED:
        groups = (parts[i : i + MOST_JOINED] for i in range(0, len(parts), MOST_JOINED))
        return add.join([add.join(group, axis) if group[1:] else group[0] for group in groups], axis)
    return _side_by_side(add, parts, axis, shape) if op.rank > 4 else None


def _pack(add: Builder, op: Operator, *parts: Value) -> Value:
    shape = op.outputs[0].shape
    axis = op.options.axis % len(shape)
    if axis < len(parts[0].shape):
        return add.reshape(add.join(parts, axis), shape)
    return _side_by_side(add, parts, axis, shape)


def _side_by_side(add: Builder, parts: tuple[Value, ...], axis: int, shape: tuple[int, ...]) -> Value:
    rows = math.prod(shape[:axis])
    return add.reshape(
        add.join([add.reshape(x, (rows, math.prod(x.shape) // rows)) for x in parts], 1), shape
    )


def _unpack(add: Builder, op: Operator, x: Value) -> list[Value]:
    axis, count, shape = op.options.axis % len(x.shape), len(op.outputs), op.outputs[0].shape
    if axis == len(shape):
        return [add.reshape(part, shape) for part in add.split(x, axis, count)]
    return add.split(add.reshape(x, (*shape[:axis], count * shape[axis], *shape[axis + 1 :])), axis, count)


def _reverse(add: Builder, op: Operator, x: Value, axes: Value) -> Value | None:
    if axes.data is None:
        return None
    strides, whole = np.ones(len(x.shape), "int32"), 2 ** len(x.shape) - 1
    strides[axes.data] = -1
    unread, table = constant(0 * strides, "int32"), options("StridedSlice", beginMask=whole, endMask=whole)
    return add("STRIDED_SLICE", x, unread, unread, constant(strides, "int32"), table=table)


def _tile(add: Builder, op: Operator, x: Value, counts: Value) -> Value:
    shape = op.outputs[0].shape
    for axis, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        x = add.join([x] * (wanted // size), axis) if 1 < size < wanted else x
    return add("BROADCAST_TO", x, constant(shape, "int32"), shape=shape)


def _flat_softmax(add: Builder, op: Operator, x: Value) -> Value | None:
    if len(x.shape) == 2:
        return None
    rows = add.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return add.reshape(add("SOFTMAX", rows, grid=op.outputs[0].grid, table=op.options), x.shape)


def _padded(add: Builder, x: Value, sides: Any) -> Value:
    """`sides` are for the axes after the first."""
    sides = np.pad(sides, [(1, len(x.shape) - 1 - len(sides)), (0, 0)])
    return add("PAD", x, constant(sides, "int32"), shape=tuple((x.shape + sides.sum(1)).tolist()))


def _convolution(add: Builder, op: Operator, x: Value, *weights: Value) -> Value | None:
    if op.options.padding == _VALID_PADDING:
        return None
    table = copy.copy(op.options)
    table.padding = _VALID_PADDING
    return add(op.name, _padded(add, x, same_padding(op)), *weights, like=op.outputs[0], table=table)


def _space_to_batch(add: Builder, op: Operator, x: Value, block: Value, sides: Value) -> Value | None:
    if sides.data is None or not sides.data.any():
        return None
    none = constant(0 * sides.data, "int32")
    return add(op.name, _padded(add, x, sides.data), block, none, like=op.outputs[0])


_RULES: dict[str, Rule] = {
    "CAST": _cast_of_flags,
    "CONCATENATION": _concatenation,
    "CONV_2D": _convolution,
    "PACK": _pack,
    "REDUCE_ALL": _all,
    "REDUCE_ANY": _any,
    "REDUCE_MAX": _largest_of_all,
    "RELU": _relu,
    "REVERSE_V2": _reverse,
    "SOFTMAX": _flat_softmax,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "TILE": _tile,
    "UNPACK": _unpack,
}
