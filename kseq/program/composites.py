"""Common functions in a program's operations. Each keeps NaN a NaN, and splits ties as TensorFlow does."""

from kseq.program import nodes
from kseq.program.nodes import Node, Value, apply


def less(a: Value, b: Value) -> Node:
    return apply("less", a, b)


def select(condition: Node, a: Value, b: Value) -> Node:
    return apply("select", condition, a, b)


def maximum(a: Node, b: Node) -> Node:
    return _unless_nan(b, select(less(a, b), b, a))


def minimum(a: Node, b: Node) -> Node:
    return _unless_nan(b, select(less(b, a), b, a))


def sign(a: Node) -> Node:
    return apply("stop_gradient", select(less(0, a), 1, select(less(a, 0), -1, a)))


def absolute(a: Node) -> Node:
    return a * sign(a)


def relu(a: Node, below: Value = 0) -> Node:
    return select(apply("less_equal", a, 0), below, a)


def elu(a: Node, alpha: float = 1) -> Node:
    return relu(a, alpha * apply("expm1", select(less(0, a), 0, a)))


def softplus(a: Node) -> Node:
    positive = less(0, a)
    return select(positive, a, 0) + apply("log1p", apply("exp", select(positive, -a, a)))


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
    return otherwise if a.op == "number" else select(apply("equal", a, a), otherwise, a)


def round_to_even(a: Node) -> Node:
    up = apply("floor", a + 0.5)
    odd = up - 2 * apply("floor", up * 0.5)
    return up - apply("equal", up - a, 0.5) * odd
