"""The nodes of a program. Each stands for `width` float32 numbers of one row of the batch, at one step.

Leaves, whose `detail` is the name of a tensor, such as "state/0" or "weights/bias":
    state, sequence, row    a tensor of shape (batch, width), (batch, time, width), or (batch, width) again
    parameter               a vector that all rows share
    d_state                 the gradient that reaches a new state, in a backward pass
    number                  a literal, which is the `detail`
Element-wise, where an argument of width 1 is broadcast:
    add, subtract, multiply, divide, power, negate, broadcast, stop_gradient, select, the `FUNCTIONS`, and the
    comparisons less, less_equal and equal, which give 0 or 1
Across a row:
    slice (from `detail`), concatenate, sum, largest, and matmul (by the `Matrix` in `detail`)

Equal nodes are one object, so common subexpressions are shared.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

FUNCTIONS = frozenset(
    {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt", "erf", "sin", "cos", "floor"}
)
COMPARISONS = frozenset({"less", "less_equal", "equal"})
REDUCTIONS = frozenset({"sum", "largest"})
ELEMENTWISE = FUNCTIONS | COMPARISONS | {"add", "subtract", "multiply", "divide", "power", "negate", "select"}
ELEMENTWISE |= {"broadcast", "stop_gradient"}


class Unsupported(Exception):
    """The step does something that a program cannot express. The message says what."""


class Matrix(NamedTuple):
    """The tensor called `name`, of shape (rows, columns), or its transpose."""

    name: str
    rows: int
    columns: int
    transposed: bool = False


class Node:
    op: str
    args: tuple["Node", ...]
    width: int
    detail: Any

    _interned: "weakref.WeakValueDictionary[Any, Node]" = weakref.WeakValueDictionary()

    def __new__(cls, op: str, args: Sequence["Node"], width: int, detail: Any = None) -> "Node":
        node = super().__new__(cls)
        node.op, node.args, node.width, node.detail = op, tuple(args), width, detail
        return cls._interned.setdefault((op, node.args, width, repr(detail)), node)

    def __add__(self, other: "NodeOrNumber") -> "Node":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Node":
        return apply("add", other, self)

    def __sub__(self, other: "NodeOrNumber") -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("subtract", other, self)

    def __mul__(self, other: "NodeOrNumber") -> "Node":
        return apply("multiply", self, other)

    def __rmul__(self, other: float) -> "Node":
        return apply("multiply", other, self)

    def __truediv__(self, other: "NodeOrNumber") -> "Node":
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("divide", other, self)

    def __neg__(self) -> "Node":
        return apply("negate", self)


NodeOrNumber = Node | float


def leaf(kind: str, name: str, width: int) -> Node:
    return Node(kind, (), width, name)


def number(value: float) -> Node:
    return Node("number", (), 1, float(value))


def apply(op: str, *values: NodeOrNumber) -> Node:
    """An element-wise operation."""
    args = [value if isinstance(value, Node) else number(value) for value in values]
    return Node(op, args, max(arg.width for arg in args))


def widen(value: Node, width: int) -> Node:
    return value if value.width == width else Node("broadcast", (value,), width)


def reduce(op: str, value: Node) -> Node:
    return value if value.width == 1 else Node(op, (value,), 1)


def matmul(value: Node, matrix: Matrix) -> Node:
    return Node("matmul", (value,), matrix.rows if matrix.transposed else matrix.columns, matrix)


def concatenate(parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Node("concatenate", parts, sum(part.width for part in parts))


def take(value: Node, start: int, width: int) -> Node:
    """A slice, pushed down to where the numbers come from, so that element-wise work around it can fuse."""
    done: dict[Node, Node] = {}

    def push(node: Node) -> Node:
        if node.width in (1, width):
            return node
        if node not in done:
            done[node] = (
                Node(node.op, [push(a) for a in node.args], width) if node.op in ELEMENTWISE else cut(node)
            )
        return done[node]

    def cut(node: Node) -> Node:
        if node.op == "slice":
            return take(node.args[0], node.detail + start, width)
        if node.op == "concatenate":
            spans = [(p, max(start - at, 0), min(start + width - at, p.width)) for at, p in placed(node)]
            return concatenate([take(part, a, b - a) for part, a, b in spans if a < b])
        return Node("slice", (node,), width, start)

    return push(value)


def placed(concatenation: Node) -> list[tuple[int, Node]]:
    """Each part of a concatenation, with its first column."""
    parts = concatenation.args
    return [(sum(before.width for before in parts[:index]), part) for index, part in enumerate(parts)]


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and all that they are computed from, arguments first. Nodes that `stop` count as leaves."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded or stop(node):
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(order)


def effort(node: Node) -> int:
    """Roughly how many instructions one element of an element-wise node takes."""
    return 20 if node.op in FUNCTIONS | {"power"} else 4 if node.op == "divide" else 1


class Program(NamedTuple):
    """One step of one row."""

    state: tuple[Node, ...]
    new_state: tuple[Node, ...]


def rewritten(root: Node, replacement: Callable[[Node], Node | None]) -> Node:
    """`root`, with each node that has a replacement replaced."""
    done: dict[Node, Node] = {}
    for node in ancestors([root], stop=lambda node: replacement(node) is not None):
        if new := replacement(node):
            done[node] = new
        elif node.op == "slice":
            done[node] = take(done[node.args[0]], node.detail, node.width)
        else:
            done[node] = Node(node.op, [done[arg] for arg in node.args], node.width, node.detail)
    return done[root]


def listing(program: Program) -> list[Any]:
    """The program as plain data: its nodes, each with the places of its arguments, then its two ends."""
    places = {node: place for place, node in enumerate(ancestors([*program.state, *program.new_state]))}
    lines = [(node.op, [places[arg] for arg in node.args], node.width, node.detail) for node in places]
    return [lines, *([places[node] for node in end] for end in program)]


def from_listing(lines: Sequence[Any], *ends: Sequence[int]) -> Program:
    made: list[Node] = []
    for op, args, width, detail in lines:
        made.append(Node(op, [made[at] for at in args], width, Matrix(*detail) if op == "matmul" else detail))
    return Program(*(tuple(made[at] for at in end) for end in ends))
