"""Every function that a step may use, as nodes, with its names in TensorFlow's graphs and in jaxprs.

Each keeps NaN a NaN, and at a kink has the slope that its backend gives it.
"""

import functools
import math
from collections.abc import Callable

from kseq.program import nodes
from kseq.program.nodes import Node, NodeOrNumber, apply

Composite = Callable[..., Node]

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def less(a: NodeOrNumber, b: NodeOrNumber) -> Node:
    return apply("less", a, b)


def where(condition: Node, a: NodeOrNumber, b: NodeOrNumber) -> Node:
    return apply("select", condition, a, b)


def maximum(a: Node, b: Node) -> Node:
    return _unless_nan(b, where(less(a, b), b, a))


def minimum(a: Node, b: Node) -> Node:
    return _unless_nan(b, where(less(b, a), b, a))


def sign(a: Node) -> Node:
    return apply("stop_gradient", where(less(0, a), 1, where(less(a, 0), -1, a)))


def absolute(a: Node) -> Node:
    return a * sign(a)


def relu(a: Node, below: NodeOrNumber = 0) -> Node:
    return where(apply("less_equal", a, 0), below, a)


def elu(a: Node, alpha: float = 1) -> Node:
    return where(less(a, 0), alpha * apply("expm1", where(less(a, 0), a, 0)), a)


def _sharing_ties(extreme: Composite) -> Composite:
    return lambda a, b: where(apply("equal", a, b), 0.5 * a + 0.5 * b, extreme(a, b))


def softplus(a: Node) -> Node:
    positive = less(0, a)
    return where(positive, a, 0) + apply("log1p", apply("exp", where(positive, -a, a)))


def soft_sign(a: Node) -> Node:
    """As JAX's: ±1 at the infinities, and a slope that keeps its digits far from 0."""
    is_large, scale = less(1, absolute(a)), 1 / (1 + absolute(a))
    return where(is_large, sign(a) * (1 - scale), where(is_large, 0, a) * scale)


def hypot(a: Node, b: Node) -> Node:
    """Scaled, so that the squares neither overflow nor vanish."""
    size = minimum(maximum(absolute(a) + absolute(b), nodes.number(2**-75)), nodes.number(2**75))
    size = apply("stop_gradient", size)
    a, b = a / size, b / size
    return size * apply("sqrt", a * a + b * b)


def polynomial(a: Node, *coefficients: Node) -> Node:
    """The constant term comes first."""
    return functools.reduce(lambda higher, term: higher * a + term, reversed(coefficients))


def log_softmax(a: Node) -> Node:
    shifted = a - apply("stop_gradient", nodes.reduce("largest", a))
    return shifted - apply("log", nodes.reduce("sum", apply("exp", shifted)))


def softmax(a: Node) -> Node:
    powers = apply("exp", a - apply("stop_gradient", nodes.reduce("largest", a)))
    return powers * (1 / nodes.reduce("sum", powers))


def power(a: Node, b: Node) -> Node:
    if b.op == "number" and b.detail in (1, 2, 3, 4):
        return a if b.detail == 1 else a * power(a, nodes.number(b.detail - 1))
    return apply("power", a, b)


def _unless_nan(a: Node, otherwise: Node) -> Node:
    return otherwise if a.op == "number" else where(apply("equal", a, a), otherwise, a)


def round_to_even(a: Node) -> Node:
    up = apply("floor", a + 0.5)
    odd = up - 2 * apply("floor", up * 0.5)
    return up - apply("equal", up - a, 0.5) * odd


def _primitive(op: str) -> Composite:
    return functools.partial(apply, op)


_ELEMENTWISE: list[tuple[Composite, str, str]] = [
    *((_primitive(name), name.capitalize(), name) for name in nodes.FUNCTIONS - {"sigmoid"}),
    (_primitive("sigmoid"), "Sigmoid", "logistic"),
    (lambda first, *rest: sum(rest, first), "Add AddV2 AddN BiasAdd", "add"),
    (_primitive("subtract"), "Sub", "sub"),
    (_primitive("multiply"), "Mul LogicalAnd", "mul and"),
    (_primitive("divide"), "RealDiv", "div"),
    (_primitive("negate"), "Neg", "neg"),
    (_primitive("stop_gradient"), "StopGradient", "stop_gradient"),
    (lambda a: a, "Identity", "copy"),
    (lambda a: nodes.number(0), "ZerosLike", ""),
    (lambda a: nodes.number(1), "OnesLike", ""),
    (lambda a: a * a, "Square", "square"),
    (lambda a, b: (a - b) * (a - b), "SquaredDifference", ""),
    (lambda a: 1 / a, "Reciprocal", ""),
    (lambda a: 1 / apply("sqrt", a), "Rsqrt", "rsqrt"),
    (lambda a, b: where(b, a, 0) / where(b, b, 1), "DivNoNan", ""),
    (lambda a: 1 - apply("erf", a), "Erfc", "erfc"),
    (lambda a: -apply("floor", -a), "Ceil", "ceil"),
    (round_to_even, "Round", "round_to_even"),
    (power, "Pow", "pow"),
    (absolute, "Abs", ""),
    (lambda a: where(less(a, 0), -a, a), "", "abs"),
    (sign, "Sign", "sign"),
    (maximum, "Maximum", ""),
    (minimum, "Minimum", ""),
    (_sharing_ties(maximum), "", "max"),
    (_sharing_ties(minimum), "", "min"),
    (less, "Less", "lt"),
    (lambda a, b: less(b, a), "Greater", "gt"),
    (_primitive("less_equal"), "LessEqual", "le"),
    (lambda a, b: apply("less_equal", b, a), "GreaterEqual", "ge"),
    (_primitive("equal"), "Equal", "eq"),
    (lambda a, b: 1 - apply("equal", a, b), "NotEqual", "ne"),
    (lambda a: 1 - a, "LogicalNot", "not"),
    (lambda a, b: where(a, 1, b), "LogicalOr", "or"),
    (where, "SelectV2", ""),
    (lambda which, a, b: where(which, b, a), "", "select_n"),
    (relu, "Relu", "relu"),
    (lambda a: where(apply("less_equal", 6, a), 6, relu(a)), "Relu6", "relu6"),
    (elu, "Elu", ""),
    (lambda a: _SELU_SCALE * elu(a, _SELU_ALPHA), "Selu", ""),
    (softplus, "Softplus", ""),
    (lambda a, b: b + softplus(a - b), "", "logaddexp"),
    (lambda a: a / (1 + absolute(a)), "Softsign", ""),
    (soft_sign, "", "soft_sign_and_scale"),
    (hypot, "", "hypot"),
    (polynomial, "", "polynomial"),
    (lambda a: apply("log", a) * (1 / math.log(2)), "", "log2"),
    (lambda a, b, c: a * b + c, "", "fmuladd"),
    (lambda a: (1 - a) * (1 + a), "", "one_minus_square"),
]
_ACROSS_A_ROW: list[tuple[Composite, str, str]] = [
    (lambda a: nodes.reduce("sum", a), "Sum", "reduce_sum"),
    (lambda a: nodes.reduce("sum", a) * (1 / a.width), "Mean", ""),
    (lambda a: nodes.reduce("largest", a), "Max", "reduce_max"),
    (lambda a: -nodes.reduce("largest", -a), "Min", "reduce_min"),
    (softmax, "Softmax", ""),
    (log_softmax, "LogSoftmax", ""),
]
# TensorFlow's names start with a capital and JAX's do not, so one mapping serves both.
BY_ELEMENT, BY_ROW = (
    {name: build for build, *names in table for name in " ".join(names).split()}
    for table in (_ELEMENTWISE, _ACROSS_A_ROW)
)
