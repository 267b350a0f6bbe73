"""Rewrites a float network in the few operators that have integer kernels in both LiteRT and TFLite Micro.

What each runtime lacks was found by running every operator alone, in each type.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from kseq.export.network.ir import Network, Operator, Value, constant, options, reshape

COMPARISONS = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
RESHAPES = {"RESHAPE", "EXPAND_DIMS", "SQUEEZE"}
# Operators whose outputs are values of their inputs, so that all of those share one scale.
MOVERS = RESHAPES | {
    *("TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", "PACK", "CONCATENATION"),
    *(
        "PAD",
        "PADV2",
        "MIRROR_PAD",
        "TILE",
        "BROADCAST_TO",
        "FILL",
        "GATHER",
        "GATHER_ND",
        "EMBEDDING_LOOKUP",
    ),
    *("SELECT", "SELECT_V2", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D", "REVERSE_V2"),
    *("AVERAGE_POOL_2D", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "DYNAMIC_UPDATE_SLICE"),
}
INFINITE = 1e8
_NEVER = 40.0
_MOST_JOINED = 10  # The inputs of Micro's CONCATENATION.
_OPTIONS = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}


def lower(network: Network, micro: bool, integer: bool) -> Network:
    rules = _FOR_BOTH | (_FOR_MICRO if micro else {}) | (_FOR_INTEGERS if integer else {})
    if integer:
        rules |= _FOR_INTEGERS_ON_MICRO if micro else _FOR_INTEGERS_ON_LITERT
        _make_ids_integers(network)
        _tame_infinities(network)
    builder = _Builder()
    for operator in network.operators:
        rule, start = rules.get(operator.name), len(builder.operators)
        if rule and rule(builder, operator, *operator.inputs) is not None:
            builder.operators[-1].outputs = operator.outputs
        else:
            builder.operators[start:] = [operator]
    return _without_idle_reshapes(dataclasses.replace(network, operators=builder.operators)).pruned()


class _Builder:
    def __init__(self) -> None:
        self.operators: list[Operator] = []

    def __call__(self, name: str, *inputs: Any, like: Value | None = None, table: Any = None) -> Value:
        """Adds an operator whose output is shaped as its first input, or as `like`."""
        output = (like or inputs[0]).like()
        operands = [value if isinstance(value, Value) else constant(value) for value in inputs]
        table = table or (options(_OPTIONS[name]) if name in _OPTIONS else None)
        self.operators.append(Operator(name, operands, [output], table))
        return output


# A rule adds the operators that replace one, and returns the last one's output, or None to keep the original.
Rule = Callable[..., Value | None]


def _clip(add: _Builder, x: Value, low: float, high: float) -> Value:
    return add("MINIMUM", add("MAXIMUM", x, low) if low else add("RELU", x), high)


def _sum(add: _Builder, operator: Operator, total: Value, *terms: Value) -> Value:
    for term in terms:
        total = add("ADD", total, term)
    return total


def _squared_difference(add: _Builder, operator: Operator, a: Value, b: Value) -> Value:
    difference = add("SUB", a, b, like=operator.outputs[0])
    return add("MUL", difference, difference)


def _division(reciprocal: Callable[[_Builder, Value], Value]) -> Rule:
    """The integer DIV overflows on small numerators, so a quotient is a product."""

    def rule(add: _Builder, operator: Operator, a: Value, b: Value) -> Value:
        factor = reciprocal(add, b) if b.data is None else 1 / b.data
        return add("MUL", a, factor, table=options("Mul", **vars(operator.options)))

    return _in_float(rule)


def _reciprocal_by_root(add: _Builder, x: Value) -> Value:
    """Micro divides in 8 bits only, but its RSQRT is exact in 16."""
    root = add("RSQRT", add("ABS", x))
    size = add("MUL", root, root)
    return add("MUL", size, add("MUL", x, size))


def _square_root(add: _Builder, operator: Operator, x: Value) -> Value:
    return add("MUL", x, add("RSQRT", x))


def _inverse_root(add: _Builder, operator: Operator, x: Value) -> Value:
    """LiteRT's 16-bit RSQRT is a coarse table, which fails on small variances."""
    return add("DIV", 1.0, add("SQRT", x), like=x)


def _any(add: _Builder, operator: Operator, x: Value, axes: Value) -> Value:
    none = add("REDUCE_ALL", add("LOGICAL_NOT", x), axes, like=operator.outputs[0], table=operator.options)
    return add("LOGICAL_NOT", none)


def _select(add: _Builder, operator: Operator, condition: Value, a: Value, b: Value) -> Value | None:
    like = operator.outputs[0]
    if like.dtype == np.int32:  # Micro selects no int32, which is what Embedding does to its ids.
        flags = condition.like(dtype=like.dtype)
        chosen = add("MUL", a, add("CAST", condition, like=flags), like=like)
        return add(
            "ADD", chosen, add("MUL", b, add("CAST", add("LOGICAL_NOT", condition), like=flags), like=like)
        )
    return add("SELECT_V2", condition, a, b, like=like) if condition.shape == a.shape else None


def _tile(add: _Builder, operator: Operator, x: Value, counts: Value) -> Value | None:
    shape = operator.outputs[0].shape
    if any(size not in (1, wanted) for size, wanted in zip(x.shape, shape, strict=True)):
        return None
    return add("BROADCAST_TO", x, constant(shape, "int32"))


def _transpose(add: _Builder, operator: Operator, x: Value, order: Value) -> Value | None:
    if order.data is None or not x.is_static:
        return None
    moved = [axis for axis in order.data if x.shape[axis] != 1]
    return add("RESHAPE", x, constant(operator.outputs[0].shape, "int32")) if moved == sorted(moved) else None


def _concatenation(add: _Builder, operator: Operator, *parts: Value) -> Value:
    axis, rest = operator.options.axis, list(parts)
    while len(rest) > _MOST_JOINED:
        some, shape = rest[:_MOST_JOINED], list(rest[0].shape)
        shape[axis] = sum(part.shape[axis] for part in some)
        like = some[0].like(shape=tuple(shape), signature=None)
        rest[:_MOST_JOINED] = [add("CONCATENATION", *some, like=like, table=operator.options)]
    return add("CONCATENATION", *rest, table=operator.options)


def _in_float(rule: Rule) -> Rule:
    return lambda add, operator, x, *rest: rule(add, operator, x, *rest) if x.is_float else None


_FOR_BOTH: dict[str, Rule] = {
    "RELU_0_TO_1": lambda add, _, x: _clip(add, x, 0, 1),
    "RELU_N1_TO_1": lambda add, _, x: _clip(add, x, -1, 1),
    "TRANSPOSE": _transpose,
}
_FOR_MICRO: dict[str, Rule] = {
    "REDUCE_ANY": _any,
    "SELECT": _select,
    "SELECT_V2": _select,
    "TILE": _tile,
    "CONCATENATION": _concatenation,
}
_FOR_INTEGERS: dict[str, Rule] = {
    "NEG": _in_float(lambda add, _, x: add("MUL", x, -1.0)),
    "ZEROS_LIKE": _in_float(lambda add, _, x: add("MUL", x, 0.0)),
    "SQUARE": _in_float(lambda add, _, x: add("MUL", x, x)),
    "RELU6": lambda add, _, x: _clip(add, x, 0, 6),  # Micro's ignores the output's scale.
    "HARD_SWISH": lambda add, _, x: add("MUL", x, _clip(add, add("ADD", add("MUL", x, 1 / 6), 0.5), 0, 1)),
    "PRELU": lambda add, _, x, slope: add("ADD", add("RELU", x), add("MUL", add("MINIMUM", x, 0.0), slope)),
    "SQUARED_DIFFERENCE": _in_float(_squared_difference),
    "ADD_N": _in_float(_sum),
}
_FOR_INTEGERS_ON_MICRO: dict[str, Rule] = {"SQRT": _square_root, "DIV": _division(_reciprocal_by_root)}
_FOR_INTEGERS_ON_LITERT: dict[str, Rule] = {
    "RSQRT": _inverse_root,
    "DIV": _division(lambda add, x: add("DIV", 1.0, x, like=x)),
}


def _make_ids_integers(network: Network) -> None:
    """Keras's inputs are float unless told otherwise. One that is only ever cast to ids becomes int32."""
    for port in network.inputs.values():
        carriers, readers = {port}, []
        for operator in network.operators if port.is_float else ():
            if carriers.intersection(operator.inputs):
                moves = operator.name in MOVERS and all(x in carriers for x in operator.inputs if x.is_float)
                carriers.update(operator.outputs if moves else ())
                readers += [] if moves else [operator]
        casts = [op for op in readers if op.name == "CAST" and op.outputs[0].dtype.kind == "i"]
        tests = [op for op in readers if op.name in COMPARISONS and _is_whole(op.inputs[1])]
        if (
            casts
            and len(casts) + len(tests) == len(readers)
            and carriers.isdisjoint(network.outputs.values())
        ):
            for tensor in carriers:
                tensor.dtype = np.dtype("int32")
            for operator in tests:
                operator.inputs[1] = constant(operator.inputs[1].data, "int32")


def _tame_infinities(network: Network) -> None:
    """A score of -1e9 or -inf stands for "never", which a number that leaves room for the others does too."""
    for operator in network.operators:
        if operator.name in ("ADD", "SUB", "MUL", "SELECT", "SELECT_V2", "PADV2", "FULLY_CONNECTED"):
            for index, x in enumerate(operator.inputs):
                if x and x.is_float and x.data is not None and (huge := np.abs(x.data) >= INFINITE).any():
                    operator.inputs[index] = constant(np.where(huge, np.sign(x.data) * _NEVER, x.data))


def _is_whole(tensor: Value) -> bool:
    return tensor.data is not None and bool((tensor.data % 1 == 0).all())


def _without_idle_reshapes(network: Network) -> Network:
    """Each operator and tensor costs arena on a microcontroller, whether or not it does anything."""
    sources: dict[Value, Value] = {}  # What a reshaped tensor was at first.
    same: dict[Value, Value] = {}
    operators = []
    for operator in network.operators:
        operator = dataclasses.replace(operator, inputs=[same.get(x, x) for x in operator.inputs])
        first, output = operator.inputs[0], operator.outputs[0]
        idle_cast = operator.name == "CAST" and first.dtype == output.dtype
        if idle_cast:
            same[output] = first
        elif operator.name in RESHAPES and first.is_static and output.is_static:
            sources[output] = source = sources.get(first, first)
            same |= {output: source} if source.shape == output.shape else {}
            operator = reshape(source, output)
        elif operator.name == "FULLY_CONNECTED" and not operator.options.keepNumDims:
            operator.inputs[0] = sources.get(first, first)  # It flattens its input anyway.
        operators.append(operator)
    outputs = {name: same.get(tensor, tensor) for name, tensor in network.outputs.items()}
    return dataclasses.replace(network, operators=operators, outputs=outputs)
