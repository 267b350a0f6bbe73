"""The ways to make an integer file, from the cheapest to the most exact, and what each leaves in float."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from kseq.export.network.ir import Network, Operator, Value
from kseq.export.quantize import rounding
from kseq.export.quantize.observing import states_of
from kseq.export.quantize.ranges import PRODUCTS

INTEGER, UP_TO_WEIGHTS, WITH_WEIGHTS = range(3)  # How much of one end of a network stays in float
_LOOKUPS = {"GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"}


class Plan(NamedTuple):
    """The bits of the inputs and outputs, of what meets the weights, and of everything else."""

    ports: int
    products: int
    rest: int  # 32 is float.
    front: int = INTEGER
    back: int = INTEGER
    wide_outputs: bool = False  # Whether the outputs have 16 bits, whatever the inputs have
    sparing: bool = False  # Whether narrow and small weights stay in float


_IN_FLOAT = [
    *(
        Plan(16, 16, 16, front, back)
        for front in (UP_TO_WEIGHTS, WITH_WEIGHTS)
        for back in (UP_TO_WEIGHTS, WITH_WEIGHTS)
    ),
    Plan(16, 16, 32, UP_TO_WEIGHTS, UP_TO_WEIGHTS),
    Plan(16, 16, 32, WITH_WEIGHTS, WITH_WEIGHTS),
    Plan(16, 16, 32, UP_TO_WEIGHTS, UP_TO_WEIGHTS, sparing=True),
]
# Those that give the file that was asked for, and then the repairs.
PLANS = {
    "int8": (
        [Plan(8, 8, 8), Plan(8, 8, 16), Plan(8, 16, 16)],
        [Plan(8, 16, 16, wide_outputs=True), Plan(16, 16, 16), *_IN_FLOAT],
    ),
    "int16x8": ([Plan(16, 16, 16)], _IN_FLOAT),
}


def in_float(network: Network, plan: Plan) -> set[Operator]:
    """The operators that the plan leaves in float."""
    weighted = [op for op in network.operators if has_weights(op)]
    later = _reached(network, (x for op in weighted for x in op.outputs), forward=True)
    earlier = _reached(network, (op.inputs[0] for op in weighted), forward=False)
    front = {op for op in network.operators if later.isdisjoint(op.inputs)}
    back = {op for op in network.operators if earlier.isdisjoint(op.outputs)}
    lookups = {op for op in weighted if op.name in _LOOKUPS}
    chosen = set(network.operators).difference(weighted) if plan.rest == 32 else set()
    for end, depth in (front, max(plan.front, tests_padding(network))), (back, plan.back):
        if depth:
            chosen |= end.difference(weighted if depth == UP_TO_WEIGHTS else lookups)
    if plan.sparing:
        shapes = {
            op: next(x.shape for x in op.inputs if x.is_float and x.data is not None) for op in weighted
        }
        is_worth = rounding.worth_rounding(shapes.values(), rounding.Sparing(small=True))
        chosen |= {op for op, shape in shapes.items() if not is_worth(shape)}
    return chosen


def with_neighbours(network: Network, floats: set[Operator]) -> set[Operator]:
    """Adds the small number that guards a root, a quotient or a `log`, and the products of what those give.

    No grid holds both that number and the usual values, or both 1 / sqrt(epsilon) and the usual factors.
    """
    guarded = {op.inputs[-1] for op in floats}
    found, wide = set(floats), {op.outputs[0] for op in floats}
    for op in network.operators:
        if op.name in ("ADD", "MAXIMUM") and op.outputs[0] in guarded and op.inputs[1].data is not None:
            found.add(op)
        elif op.name == "MUL" and not wide.isdisjoint(op.inputs):
            found.add(op)
            wide.add(op.outputs[0])
    return found


def tests_padding(network: Network) -> bool:
    """Whether inputs are compared with a value, as by `Masking`. Quiet frames would round to it."""
    weighted = (x for op in network.operators if has_weights(op) for x in op.outputs)
    later = _reached(network, weighted, forward=True)
    return any(
        op.name in ("EQUAL", "NOT_EQUAL") and op.inputs[0].is_float and later.isdisjoint(op.inputs)
        for op in network.operators
    )


def has_weights(op: Operator) -> bool:
    if op.name in _LOOKUPS:
        return op.inputs[op.name == "EMBEDDING_LOOKUP"].data is not None and op.outputs[0].is_float
    fixed = all(x is None or x.data is not None for x in op.inputs[1:])
    return op.name in PRODUCTS and fixed and not is_transform(op)


def is_transform(op: Operator) -> bool:
    return op.name in PRODUCTS and op.inputs[1].is_exact


def around_transforms(network: Network) -> set[Operator]:
    """Fourier transforms and all between them and the nearest weights. No grid holds a spectrum."""
    rest = dataclasses.replace(network, operators=[op for op in network.operators if not has_weights(op)])
    results = [op.outputs[0] for op in rest.operators if is_transform(op)]
    near = _reached(rest, results, forward=True) | _reached(rest, results, forward=False)
    return {op for op in rest.operators if any(x.is_float and x in near for x in op.outputs)}


def _reached(network: Network, start: Iterable[Value], forward: bool) -> set[Value]:
    """`start` and all values that are computed from it, or that it is computed from, across calls too."""
    carried = [
        ([network.outputs[after]], [network.inputs[before]]) for before, after in states_of(network).items()
    ]
    links = [(op.inputs, op.outputs) for op in network.operators if op.name != "SHAPE"] + carried
    links = links if forward else [(b, a) for a, b in reversed(links)]
    found, count = {x for x in start if x.data is None}, -1
    while count < (count := len(found)):
        for sources, targets in links:
            if not found.isdisjoint(sources):
                found.update(x for x in targets if x is not None and x.data is None)
    return found
