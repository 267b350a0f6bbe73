"""Writes the operators that replace one."""

from collections.abc import Callable, Sequence
from typing import Any

from kseq.export.network.ir import Operator, Value, constant, options

_OPTIONS = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div", "FULLY_CONNECTED": "FullyConnected"}


class Builder:
    def __init__(self) -> None:
        self.operators: list[Operator] = []

    def __call__(
        self, name: str, *inputs: Any, like: Value | None = None, table: Any = None, **changes: Any
    ) -> Value:
        """Adds an operator whose output is as its first input, or as `like`, but for the `changes`."""
        output = _like(like or inputs[0], **changes)
        operands = [x if x is None or isinstance(x, Value) else constant(x) for x in inputs]
        table = table or (options(_OPTIONS[name]) if name in _OPTIONS else None)
        self.operators.append(Operator(name, operands, [output], table))
        return output

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self("RESHAPE", x, constant(shape, "int32"), shape=tuple(shape))

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        if count == 1:
            return [x]
        parts = [_like(x, shape=_resized(x, axis, x.shape[axis] // count)) for _ in range(count)]
        table = options("Split", numSplits=count)
        self.operators.append(Operator("SPLIT", [constant(axis, "int32"), x], parts, table))
        return parts

    def join(self, parts: Sequence[Value], axis: int) -> Value:
        shape = _resized(parts[0], axis, sum(part.shape[axis] for part in parts))
        return self("CONCATENATION", *parts, shape=shape, table=options("Concatenation", axis=axis))


# A rule takes a builder, the operator and its inputs. It adds the operators that replace that one and returns
# what stands for its output, or a list for its outputs. It returns None to keep the original.
Rule = Callable[..., Value | list[Value] | None]


def applied(rule: Rule | None, operator: Operator) -> list[Operator]:
    """The rule's operators, which write the outputs of the original."""
    add = Builder()
    results = rule(add, operator, *operator.inputs) if rule else None
    if results is None:
        return [operator]
    final = dict(zip(results if isinstance(results, list) else [results], operator.outputs, strict=True))
    for new in add.operators:
        new.inputs, new.outputs = ([final.get(x, x) for x in side] for side in (new.inputs, new.outputs))
    return add.operators


def _like(x: Value, **changes: Any) -> Value:
    return x.like(**{"grid": x.grid} | ({"signature": None} if "shape" in changes else {}) | changes)


def _resized(x: Value, axis: int, size: int) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[axis] = size
    return tuple(shape)
