"""Rewrites a float network in the few operators that have integer kernels in both LiteRT and TFLite Micro.

These rewrites change what is computed, so they come before calibration. Those that only change how, for a
board that lacks some type, come last: see `micro.substitutes`.
"""

import dataclasses
import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kseq.export.network import ids
from kseq.export.network.building import Builder, Rule, applied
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


def lower(network: Network, micro: bool, integer: bool) -> Network:
    rules = _FOR_BOTH | (_FOR_MICRO if micro else {}) | (_FOR_INTEGERS if integer else {})
    if integer:
        rules |= {"GELU": _gelu} if micro else {}
        _make_ids_integers(network)
        _tame_infinities(network)
    if micro:
        _narrow_int64(network)
        network = ids.within_tables(network, integer)
    operators = [new for operator in network.operators for new in applied(rules.get(operator.name), operator)]
    return _without_idle_reshapes(dataclasses.replace(network, operators=operators)).pruned()


def _clip(add: Builder, x: Value, low: float, high: float) -> Value:
    return add("MINIMUM", add("MAXIMUM", x, low) if low else add("RELU", x), high)


def _sum(add: Builder, operator: Operator, total: Value, *terms: Value) -> Value:
    for term in terms:
        total = add("ADD", total, term)
    return total


def _squared_difference(add: Builder, operator: Operator, a: Value, b: Value) -> Value:
    difference = add("SUB", a, b, like=operator.outputs[0])
    return add("MUL", difference, difference)


def _division(add: Builder, operator: Operator, a: Value, b: Value) -> Value | None:
    """Few runtimes divide integers. By a constant, there is no need to."""
    if b.data is None:
        return None
    return add("MUL", a, 1 / b.data, table=options("Mul", **vars(operator.options)))


def _gelu(add: Builder, operator: Operator, x: Value) -> Value:
    """Micro has none. This form is within 0.0005 of it, which is below what 8-bit weights cost."""
    near = _clip(add, x, -5, 5)
    slope = add("ADD", add("MUL", add("MUL", near, near), 0.0713548), 1.5957691)
    return add("MUL", x, add("LOGISTIC", add("MUL", near, slope)))


def _select(add: Builder, operator: Operator, condition: Value, a: Value, b: Value) -> Value:
    if len(condition.shape) == 1:  # SELECT takes that to be a flag for each row.
        condition = add.reshape(condition, (*condition.shape, *[1] * (len(a.shape) - 1)))
    return add("SELECT_V2", condition, a, b, like=a)


def _least(add: Builder, operator: Operator, x: Value, axes: Value) -> Value:
    most = add("REDUCE_MAX", add("MUL", x, -1.0), axes, like=operator.outputs[0], table=operator.options)
    return add("MUL", most, -1.0)


def _matrix_product(add: Builder, operator: Operator, a: Value, b: Value) -> Value | None:
    """Arduino's library has no BATCH_MATMUL. A dense product for each matrix needs no more memory."""
    output = operator.outputs[0]
    count, (rows, columns) = math.prod(output.shape[:-2]), output.shape[-2:]

    def matrices(x: Value, flip: bool) -> list[Value]:
        number, height, width = math.prod(x.shape[:-2]), *x.shape[-2:]
        if x.data is not None:
            stack = x.data.reshape(number, height, width)
            return [dataclasses.replace(constant(m.T if flip else m), is_exact=x.is_exact) for m in stack]
        if flip:
            x, height, width = add.reshape(x, (number, height, width)), width, height
            x = add("TRANSPOSE", x, constant([0, 2, 1], "int32"), shape=(number, height, width))
        return add.split(add.reshape(x, (number * height, width)), 0, number)

    lefts, rights = matrices(a, operator.options.adjX), matrices(b, not operator.options.adjY)
    picks = (
        np.broadcast_to(np.arange(len(some)).reshape(x.shape[:-2]), output.shape[:-2]).ravel()
        for x, some in ((a, lefts), (b, rights))
    )
    results = [
        add("FULLY_CONNECTED", lefts[i], rights[j], None, shape=(rows, columns))
        for i, j in zip(*picks, strict=True)
    ]
    return add.reshape(add.join(results, 0) if count > 1 else results[0], output.shape)


def _transpose(add: Builder, operator: Operator, x: Value, order: Value) -> Value | None:
    if order.data is None or not x.is_static:
        return None
    moved = [axis for axis in order.data if x.shape[axis] != 1]
    return add("RESHAPE", x, constant(operator.outputs[0].shape, "int32")) if moved == sorted(moved) else None


def _in_float(rule: Rule) -> Rule:
    return lambda add, operator, x, *rest: rule(add, operator, x, *rest) if x.is_float else None


_FOR_BOTH: dict[str, Rule] = {
    "RELU_0_TO_1": lambda add, _, x: _clip(add, x, 0, 1),
    "RELU_N1_TO_1": lambda add, _, x: _clip(add, x, -1, 1),
    "TRANSPOSE": _transpose,
}
_FOR_MICRO: dict[str, Rule] = {
    "SELECT": _select,
    "REDUCE_MIN": _in_float(_least),
    "BATCH_MATMUL": _in_float(_matrix_product),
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
    "DIV": _in_float(_division),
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


def _narrow_int64(network: Network) -> None:
    """Micro can do next to nothing with int64, in which ids often come."""
    limits = np.iinfo("int32")
    for operator in network.operators:
        for x in (*operator.inputs, *operator.outputs):
            if x and x.dtype == np.int64:
                x.dtype = np.dtype("int32")
                x.data = x.data if x.data is None else np.array(x.data.clip(limits.min, limits.max), "int32")
        if operator.name in ("ARG_MAX", "ARG_MIN"):
            operator.options.outputType = schema.TensorType.INT32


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
