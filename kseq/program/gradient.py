"""Reverse-mode differentiation of a program: one rule for each operation, and none for any cell."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kseq.program import nodes
from kseq.program.nodes import Matrix, Node, Program, apply, number

# The gradients of an operation's arguments, from its own gradient `d`, its value `y`, and the arguments.
_RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda d, y, a, b: (d, d),
    "subtract": lambda d, y, a, b: (d, -d),
    "multiply": lambda d, y, a, b: (d * b, d * a),
    "divide": lambda d, y, a, b: (d / b, -(d / b) * y),
    "power": lambda d, y, a, b: (
        d * b * apply("power", a, b - 1),
        d * y * apply("log", apply("select", apply("less", 0, a), a, 1)),
    ),
    "negate": lambda d, y, a: (-d,),
    "broadcast": lambda d, y, a: (d,),
    "select": lambda d, y, c, a, b: (None, apply("select", c, d, 0), apply("select", c, 0, d)),
    "exp": lambda d, y, a: (d * y,),
    "expm1": lambda d, y, a: (d * (y + 1),),
    "log": lambda d, y, a: (d / a,),
    "log1p": lambda d, y, a: (d / (a + 1),),
    "tanh": lambda d, y, a: (d * (1 - y * y),),
    "sigmoid": lambda d, y, a: (d * (y * (1 - y)),),
    "sqrt": lambda d, y, a: (d * (0.5 / y),),
    "erf": lambda d, y, a: (d * (2 / math.sqrt(math.pi)) * apply("exp", -(a * a)),),
    "sin": lambda d, y, a: (d * apply("cos", a),),
    "cos": lambda d, y, a: (-d * apply("sin", a),),
    "sum": lambda d, y, a: (nodes.widen(d, a.width),),
    "largest": lambda d, y, a: (apply("equal", a, y) * (d / nodes.reduce("sum", apply("equal", a, y))),),
    "matmul": lambda d, y, a: (nodes.matmul(d, y.detail._replace(transposed=True)),),
    "concatenate": lambda d, y, *_: [nodes.take(d, at, part.width) for at, part in nodes.placed(y)],
}


class Term(NamedTuple):
    """`value` is part of the gradient of `leaf`, from the column `start`."""

    leaf: Node
    start: int
    value: Node


class Outer(NamedTuple):
    """The outer product of `operand` and `gradient`, summed over rows and steps, is part of a matrix's."""

    matrix: Matrix
    operand: Node
    gradient: Node


class Gradient(NamedTuple):
    """One backward step, computed from `d_state` leaves and from the forward step's nodes."""

    d_state: tuple[Node, ...]  # Of the state before the step
    terms: tuple[Term, ...]  # One whole term for a sequence; any number, to be summed, for other leaves
    outers: tuple[Outer, ...]
    saved: tuple[Node, ...]  # The forward nodes that it is best to keep. The others are computed again.


def differentiate(program: Program, wanted: Collection[str] | None = None) -> Gradient:
    """The gradient for the state and for the tensors whose names are `wanted`: by default, all."""
    forward = nodes.ancestors(program.new_state)
    if wanted is None:
        wanted = {node.detail.name if node.op == "matmul" else node.detail for node in forward}
    pieces: dict[Node, dict[tuple[int, int], Node]] = defaultdict(dict)

    def add(node: Node, start: int, d: Node) -> None:
        known = pieces[node].get((start, d.width))
        pieces[node][start, d.width] = d if known is None else known + d

    for old, new in zip(program.state, program.new_state, strict=True):
        add(new, 0, nodes.leaf("d_state", old.detail, old.width))
    terms, outers = [], []
    for node in reversed(forward):
        if not pieces[node] or node.op in ("state", "number"):
            continue
        if node.op in ("row", "parameter"):
            terms += [Term(node, start, d) for (start, _), d in pieces[node].items() if node.detail in wanted]
            continue
        d = _joined(node.width, pieces[node])
        if node.op == "sequence" and node.detail in wanted:
            terms.append(Term(node, 0, d))
        elif node.op == "slice":
            add(node.args[0], node.detail, d)
        elif node.op in _RULES:
            if node.op == "matmul" and node.detail.name in wanted:
                outers.append(Outer(node.detail, node.args[0], d))
            for arg, d_arg in zip(node.args, _RULES[node.op](d, node, *node.args), strict=True):
                if d_arg is not None:
                    add(arg, 0, nodes.reduce("sum", d_arg) if arg.width == 1 else d_arg)
    d_state = tuple(_joined(state.width, pieces[state]) for state in program.state)
    roots = [*d_state, *(term.value for term in terms), *(part for outer in outers for part in outer[1:])]
    return Gradient(d_state, tuple(terms), tuple(outers), _worth_saving(forward, roots))


def _joined(width: int, pieces: dict[tuple[int, int], Node]) -> Node:
    """The sum of gradients that each cover some columns, with as few additions as a first fit finds."""
    layers: list[list[Node]] = [[]]
    for (start, _), piece in sorted(pieces.items(), key=lambda item: item[0]):
        layer = next((parts for parts in layers if sum(part.width for part in parts) <= start), None)
        if layer is None:
            layers.append(layer := [])
        layer += [*_zeros(start - sum(part.width for part in layer)), piece]
    wholes = [nodes.concatenate([*parts, *_zeros(width - sum(p.width for p in parts))]) for parts in layers]
    return sum(wholes[1:], wholes[0])


def _zeros(width: int) -> list[Node]:
    return [nodes.widen(number(0), width)] if width else []


def _worth_saving(forward: Sequence[Node], roots: Sequence[Node]) -> tuple[Node, ...]:
    """States, sums, and for each matrix product the last values that need it, such as a gate's activation.

    A function of those alone, such as the tanh of an LSTM's memory, costs less to compute than to keep.
    """
    kept = {node for node in forward if node.op in nodes.REDUCTIONS | {"state"}}
    from_product: set[Node] = set()
    for node in forward:
        if node not in kept and (node.op == "matmul" or from_product.intersection(node.args)):
            (kept if node.op in nodes.FUNCTIONS | {"power"} else from_product).add(node)
    kept |= from_product
    return tuple(node for node in nodes.ancestors(roots, stop=kept.__contains__) if node in kept)
