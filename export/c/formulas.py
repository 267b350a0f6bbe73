"""TFLite's operators that have no weights, in the few operations that C is printed for."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kseq.export.c.graph import REAL, View, each, known, reduced, shaped
from kseq.export.c.moving import looked_up
from kseq.export.network.ir import Operator

Formula = Callable[..., View]  # Takes the operator and a view of each input

_CURVES = "FLOOR EXP LOG SQRT RSQRT SIN COS TANH LOGISTIC ATAN2"
_SAME = f"ADD SUB MUL DIV MINIMUM MAXIMUM ABS {_CURVES}"
_OF_REALS = {*_CURVES.split(), "CEIL", "ROUND", "ELU", "GELU", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"}
_OF_REALS |= {"HARD_SWISH", "LEAKY_RELU"}
_REDUCERS = {"SUM": "add", "REDUCE_PROD": "mul", "REDUCE_MAX": "maximum", "REDUCE_MIN": "minimum"}
_REDUCERS |= {"REDUCE_ANY": "maximum", "REDUCE_ALL": "minimum"}
_HIGHEST_POWER = 8  # That is written as products


def activated(table: Any, x: View) -> View:
    """With the function that is fused into an operator."""
    code = getattr(table, "fusedActivationFunction", 0)
    return FORMULAS[("RELU", "RELU_N1_TO_1", "RELU6", "TANH")[code - 1]](None, x) if code else x


def cast(x: View, dtype: np.dtype) -> View:
    if dtype.kind == "b":
        return each("not_equal", x, 0)
    return x if x.node.dtype == dtype else each("cast", x, dtype=dtype)


def _plain(name: str, _: Operator, *operands: View) -> View:
    return each(name, *operands)


def _clip(x: View, low: float, high: float) -> View:
    return each("minimum", each("maximum", x, low), high)


def _negative(x: View) -> View:
    return each("mul", x, -1)


def _square(x: View) -> View:
    return each("mul", x, x)


def _where_negative(x: View, instead: View) -> View:
    return each("select", each("less", x, 0), instead, x)


def _floor_div(_: Operator, a: View, b: View) -> View:
    return each("floor", each("div", a, b)) if a.node.is_real else each("floor_div", a, b)


def _round(_: Operator, x: View) -> View:
    """Halves go to the even side."""
    low = each("floor", x)
    rest, is_odd = each("sub", x, low), each("sub", low, each("mul", each("floor", each("mul", x, 0.5)), 2))
    return each("add", low, each("select", each("equal", rest, 0.5), is_odd, each("less", 0.5, rest)))


def _elu(_: Operator, x: View) -> View:
    """exp(x) − 1 in a form that keeps the digits of a small x."""
    half = each("tanh", each("mul", each("minimum", x, 0), 0.5))
    return _where_negative(x, each("div", each("add", half, half), each("sub", 1, half)))


def _gelu(op: Operator, x: View) -> View:
    if op.options and op.options.approximate:
        near = _clip(x, -12, 12)
        slope = each("mul", each("add", each("mul", _square(near), 0.044715), 1), math.sqrt(8 / math.pi))
        return each("mul", x, each("logistic", each("mul", near, slope)))
    return each("mul", x, each("add", each("mul", each("erf", each("mul", x, 0.5**0.5)), 0.5), 0.5))


def _small_power(op: Operator) -> int:
    """The exponent of a POW that is written as products, or else 0."""
    powers = np.unique(0 if op.inputs[1].data is None else op.inputs[1].data)
    return int(powers[0]) if len(powers) == 1 and powers[0] in range(1, _HIGHEST_POWER + 1) else 0


def _power(op: Operator, x: View, exponent: View) -> View:
    if power := _small_power(op):
        return functools.reduce(functools.partial(each, "mul"), [x.broadcast(op.outputs[0].shape)] * power)
    return each("pow", x, exponent)


def needs_reals(op: Operator) -> bool:
    return op.name in _OF_REALS or (op.name == "POW" and not _small_power(op))


def _below_top(x: View) -> View:
    """The `minimum` tells the integers' bounds what the subtraction does not."""
    return each("minimum", each("sub", x, reduced("maximum", x, [-1])), 0)


def _softmax(op: Operator, x: View) -> View:
    powers = each("exp", _below_top(x if op.options.beta == 1 else each("mul", x, op.options.beta)))
    return each("mul", powers, each("div", 1, _total(powers)))


def _log_softmax(_: Operator, x: View) -> View:
    x = _below_top(x)
    return each("sub", x, each("log", _total(each("exp", x))))


def _total(powers: View) -> View:
    return each("maximum", reduced("add", powers, [-1]), 1)


def _normalized(_: Operator, x: View) -> View:
    return each("div", x, each("maximum", each("sqrt", reduced("add", _square(x), [-1])), 1e-6))


def _reduction(name: str, op: Operator, x: View, _: View) -> View:
    return reduced(name, x, op.inputs[1].data.ravel())


def _mean(op: Operator, x: View, axes: View) -> View:
    total = _reduction("add", op, x, axes)
    count = x.size // total.size
    return each("mul", total, 1 / count) if x.node.is_real else each("div", total, count)


def _place_of(name: str, op: Operator, x: View, _: View) -> View:
    axis = op.inputs[1].data.item() % len(x.shape)
    count = x.shape[axis]
    places = known(np.arange(count).reshape(-1, *[1] * (len(x.shape) - 1 - axis)))
    found = each("select", each("equal", x, reduced(name, x, [axis])), places, count - 1)
    return cast(reduced("minimum", found, [axis]), op.outputs[0].dtype)


def _one_hot(op: Operator, ids: View, _: View, on: View, off: View) -> View:
    shape = op.outputs[0].shape
    axis, axes = op.options.axis % len(shape), list(range(len(ids.shape)))
    places = known(np.arange(shape[axis]).reshape(-1, *[1] * (len(axes) - axis)), ids.node.dtype)
    return each("select", each("equal", ids.transposed([*axes[:axis], None, *axes[axis:]]), places), on, off)


def _select(_: Operator, flags: View, a: View, b: View) -> View:
    """Flags of one axis are for the rows."""
    return each(
        "select", flags.transposed([*range(len(flags.shape)), *[None] * len(a.shape)][: len(a.shape)]), a, b
    )


def gathered(table: View, ids: View, axis: int, batch_axes: int = 0) -> View:
    rank, own = len(table.shape), len(ids.shape) - batch_axes
    first = table.transposed([*range(axis), *[None] * own, *range(axis + 1, rank)])
    spread = [*range(batch_axes), *[None] * (axis - batch_axes), *range(batch_axes, len(ids.shape))]
    return looked_up(
        first, ids.transposed(spread + [None] * (rank - axis - 1)), table.strides[axis], table.shape[axis]
    )


def _gather(op: Operator, table: View, ids: View) -> View:
    batch_axes = op.options.batchDims
    return gathered(
        table, ids, op.options.axis % len(table.shape), batch_axes + len(ids.shape) * (batch_axes < 0)
    )


def _gather_nd(_: Operator, table: View, ids: View) -> View:
    count = ids.shape[-1]
    strides = known(table.node.view(table.shape[:count]).strides, ids.node.dtype)
    rows = shaped(reduced("add", each("mul", ids, strides), [-1]), ids.shape[:-1])
    return gathered(shaped(table, (math.prod(table.shape[:count]), *table.shape[count:])), rows, 0)


def matrix_product(a: View, b: View) -> View:
    """Of [..., rows, depth] and [..., columns, depth], value by value."""
    a = a.transposed([*range(len(a.shape) - 1), None, -1])
    b = b.transposed([*range(len(b.shape) - 2), None, -2, -1])
    total = reduced("add", each("mul", a, b), [-1])
    return shaped(total, total.shape[:-1])


def _sign(op: Operator, x: View) -> View:
    return cast(each("sub", each("less", 0, x), each("less", x, 0)), x.node.dtype)


FORMULAS: dict[str, Formula] = {
    **{name: functools.partial(_plain, name.lower()) for name in _SAME.split()},
    **{
        name: functools.partial(_plain, name.lower()) for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL")
    },
    **{name: functools.partial(_reduction, op) for name, op in _REDUCERS.items()},
    "GREATER": lambda _, a, b: each("less", b, a),
    "GREATER_EQUAL": lambda _, a, b: each("less_equal", b, a),
    "LOGICAL_AND": functools.partial(_plain, "minimum"),
    "LOGICAL_OR": functools.partial(_plain, "maximum"),
    "LOGICAL_NOT": lambda _, x: each("sub", 1, x),
    "SELECT": _select,
    "SELECT_V2": functools.partial(_plain, "select"),
    "CAST": lambda op, x: cast(x, op.outputs[0].dtype),
    "ZEROS_LIKE": lambda _, x: known(np.zeros(x.shape), x.node.dtype),
    "SHAPE": lambda op, x: known(x.shape, op.outputs[0].dtype),
    "ADD_N": lambda _, *terms: functools.reduce(functools.partial(each, "add"), terms),
    "NEG": lambda _, x: _negative(x),
    "SIGN": _sign,
    "SQUARE": lambda _, x: _square(x),
    "SQUARED_DIFFERENCE": lambda _, a, b: _square(each("sub", a, b)),
    "POW": _power,
    "CEIL": lambda _, x: _negative(each("floor", _negative(x))),
    "ROUND": _round,
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": lambda op, a, b: each("sub", a, each("mul", _floor_div(op, a, b), b)),
    "RELU": lambda _, x: each("maximum", x, 0),
    "RELU6": lambda _, x: _clip(x, 0, 6),
    "RELU_0_TO_1": lambda _, x: _clip(x, 0, 1),
    "RELU_N1_TO_1": lambda _, x: _clip(x, -1, 1),
    "LEAKY_RELU": lambda op, x: _where_negative(x, each("mul", x, op.options.alpha)),
    "PRELU": lambda _, x, slope: _where_negative(x, each("mul", x, slope)),
    "HARD_SWISH": lambda _, x: each("mul", x, _clip(each("add", each("mul", x, 1 / 6), 0.5), 0, 1)),
    "ELU": _elu,
    "GELU": _gelu,
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": _log_softmax,
    "L2_NORMALIZATION": _normalized,
    "MEAN": _mean,
    "ARG_MAX": functools.partial(_place_of, "maximum"),
    "ARG_MIN": functools.partial(_place_of, "minimum"),
    "ONE_HOT": _one_hot,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "EMBEDDING_LOOKUP": lambda _, ids, table: gathered(table, ids, 0),
}
# The second input of these must be a constant.
WITH_AXES = {*_REDUCERS, "MEAN", "ARG_MAX", "ARG_MIN", "ONE_HOT", "CUMSUM", "RESIZE_BILINEAR"}


def kind_of(dtype: np.dtype) -> np.dtype:
    """The type that a tensor's values are computed in."""
    return REAL if dtype.kind == "b" else dtype
