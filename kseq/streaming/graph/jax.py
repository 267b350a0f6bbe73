"""Reads a model's jaxpr."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from kseq.base.trees import Tensor
from kseq.private.jax import Jaxpr, Literal, current_trace, opaque, plain_jaxpr, scan_counts
from kseq.streaming.graph import nodes
from kseq.streaming.graph.nodes import (
    MOST_UNROLLED,
    Axes,
    Recording,
    TracedOp,
    TracedValue,
    alike,
    along,
    constant,
    unrelated,
)

_ROLES = {
    **{name: name for name in ("abs", "add", "exp", "floor", "sign", "square")},
    **{"sub": "subtract", "mul": "multiply", "neg": "negative", "max": "maximum", "min": "minimum"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal", "convert_element_type": "cast"},
}
_ROLES_BY_KIND = {("div", "f"): "divide"} | {(name, "b"): f"logical_{name}" for name in ("and", "or", "not")}
_ON_EACH_ENTRY = {
    *_ROLES,
    *"""acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj cos cosh cospi digamma div eq_to erf erf_inv erfc
    exp2 exp2m1 expm1 fma fmuladd igamma igammac imag integer_pow is_finite le_to lgamma log log1p log2 log2p1
    logistic lt_to mulhi nextafter not one_minus_square or polygamma polynomial population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sin sinh sinpi sqrt tan tanh tanpi xor zeta""".split(),  # noqa: SIM905
}
_UNCHANGED = "copy", "stop_gradient", "device_put", "name", "sharding_constraint", "optimization_barrier"
_CALLS = "jit", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"
_WHOLE_FUNCTIONS = {"floor_divide": "floor_divide", "remainder": "mod"}  # Their parts would hide a pattern.
_ON_MATRICES = "cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_or": "max", "reduce_min": "min"}
_REDUCTIONS |= {"reduce_and": "min", "reduce_prod": "", "argmax": "", "argmin": ""}


class JaxprTracer:
    def __init__(self) -> None:
        self._trace: Any = None

    @property
    def is_innermost(self) -> bool:
        return current_trace() == self._trace

    def mark(self, index: int, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        return opaque.bind(*inputs, index=index, results=tuple(map(jax.typeof, like)))

    def trace(self, function: Callable[..., Sequence[Tensor]], specs: Sequence[TracedValue]) -> Any:
        def flat(*tensors: Tensor) -> Sequence[Tensor]:
            self._trace = current_trace()
            return function(*tensors)

        return plain_jaxpr(flat, *(jax.ShapeDtypeStruct(x.shape, _held(x.dtype)) for x in specs))

    def read(self, traced: Any, recording: Recording) -> None:
        with jax.ensure_compile_time_eval():
            recording.outputs = list(map(recording.operand, _read(recording, traced, recording.inputs)))


def _held(dtype: str) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype)


def _read(recording: Recording, jaxpr: Any, inputs: Sequence[TracedValue]) -> list[TracedValue]:
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= dict(zip(jaxpr.constvars, map(constant, jaxpr.consts), strict=True))

    def value_of(atom: Any) -> TracedValue:
        return constant(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _results(recording, equation, list(map(value_of, equation.invars)))
        values |= dict(zip(equation.outvars, results, strict=True))
    return list(map(value_of, jaxpr.outvars))


def _results(recording: Recording, equation: Any, given: list[TracedValue]) -> Sequence[TracedValue]:
    primitive, params, name = equation.primitive, equation.params, equation.primitive.name
    outputs = [TracedValue(x.aval.shape, x.aval.dtype.name) for x in equation.outvars]
    inner = [value for value in jax.tree.leaves(params) if isinstance(value, Jaxpr)]
    if name in _UNCHANGED:
        return given
    if name in _CALLS and params.get("name") in _WHOLE_FUNCTIONS:
        return _whole_function(recording, _WHOLE_FUNCTIONS[params["name"]], given, outputs[0])
    if name == "scan" and params["length"] <= MOST_UNROLLED:
        count, sequences = scan_counts(params)
        if not sequences:  # It only repeats, as `fori_loop` does.
            fixed, carried = given[:count], given[count:]
            for _ in range(params["length"]):
                carried = _read(recording, inner[0], fixed + carried)
            return carried
    if name in _CALLS:
        return _read(recording, inner[0], given)
    are_numbers = all(x.constant is not None and not x.shape for x in given)
    if name in _ON_EACH_ENTRY and are_numbers and "int" in given[-1].dtype:  # An index is made ready so.
        return [constant(primitive.bind(*(x.constant for x in given), **params))]
    inputs = list(map(recording.operand, given))
    if primitive is opaque:
        recording.add_mark(params["index"], inputs, outputs)
        return outputs
    if resized := _resized(recording, name, params, inputs, outputs[0] if outputs else None):
        return [resized]

    def apply(*tensors: Tensor, **changes: Any) -> Sequence[Tensor]:
        results = primitive.bind(*tensors, **params | changes)
        return results if primitive.multiple_results else [results]

    node = TracedOp(name, "", inputs, outputs, apply=apply, settings=repr(params))
    if "random" in name or "threefry" in name:
        node.options["refusal"] = "is random at inference, as dropout is with `training=True`"
    elif name in ("scan", "while", "cond") or "callback" in name:
        node.options["refusal"] = "is a loop, a branch or a call of Python, which kseq cannot look into"
    elif name == "gather":
        _describe_gather(node, params, apply)
    else:
        _describe(node, params, apply)
    if "refusal" in node.options:
        node.settings = None
    return recording.add(node)


def _whole_function(
    recording: Recording, name: str, given: Sequence[TracedValue], result: TracedValue
) -> Sequence[TracedValue]:
    def apply(*tensors: Tensor) -> list[Tensor]:
        return [getattr(jax.numpy, name)(*(jax.numpy.asarray(x, result.dtype) for x in tensors))]

    inputs = list(map(recording.operand, given))
    return recording.add(TracedOp(name, name, inputs, [result], alike(inputs, len(result.shape)), apply))


def _resized(
    recording: Recording, name: str, params: Any, inputs: list[TracedValue], result: Any
) -> TracedValue | None:
    """The operations that are told the sizes of their result."""
    match name:
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return recording.reshape(name, inputs[0], result.shape)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], inputs[0].shape, strict=True))
            x = recording.reshape(name, inputs[0], [sizes.get(axis, 1) for axis in range(len(result.shape))])
            return recording.broadcast(name, x, result.shape)
        case "tile" if all(old in (1, new) for old, new in zip(inputs[0].shape, result.shape, strict=True)):
            return recording.broadcast(name, inputs[0], result.shape)
        case "empty":
            zero = recording.operand(constant(np.zeros([1] * len(result.shape), result.dtype)))
            return recording.broadcast(name, zero, result.shape)
        case "iota":
            return recording.positions(name, result, params["dimension"])
        case "slice":
            steps = params["strides"] or [1] * len(result.shape)
            ranges = list(map(range, params["start_indices"], params["limit_indices"], steps))
            return recording.slice(name, inputs[0], ranges)
        case "dynamic_slice" if all(x.constant is not None for x in inputs[1:]):
            parts = zip(inputs[1:], inputs[0].shape, result.shape, strict=True)
            starts = [int(np.clip(start.constant, 0, old - new)) for start, old, new in parts]
            return recording.slice(name, inputs[0], list(map(range, starts, np.add(starts, result.shape))))
    return None


def _describe(node: TracedOp, params: Any, apply: Callable[..., Sequence[Tensor]]) -> None:
    name, inputs = node.name, node.inputs
    rank = len(inputs[0].shape) if inputs else 0
    axes: Sequence[Axes] | None = None
    match name:
        case "select_n" if inputs[0].dtype == "bool":
            node.role, node.inputs = "where", [inputs[0], inputs[2], inputs[1]]
            node.apply = lambda condition, chosen, other: apply(condition, other, chosen)
            axes = alike(node.inputs, len(node.outputs[0].shape))
        case _ if name in _ON_EACH_ENTRY:
            kind = node.outputs[0].dtype[0] if node.outputs[0].dtype != "bfloat16" else "f"
            node.role = _ROLES.get(name) or _ROLES_BY_KIND.get((name, kind), "")
            axes = alike(inputs, len(node.outputs[0].shape))
        case _ if name in _REDUCTIONS:
            node.role, axes = _REDUCTIONS[name], [along(rank, params["axes"], stays=False)]
        case _ if name in _ON_MATRICES:
            axes = nodes.last_axes(inputs, [2] * len(inputs))
        case _ if name.startswith("scatter"):
            axes = _axes_of_scatter(inputs, params["dimension_numbers"])
            node.settings = repr({key: value for key, value in params.items() if "update" not in key})
        case "dynamic_update_slice":
            axes = nodes.overwritten(inputs[0], inputs[1], inputs[2:])
        case "transpose":
            node.role, axes = name, [tuple(np.argsort(params["permutation"]).tolist())]
        case "concatenate" | "sort":
            node.role, axes = name, [along(rank, [params["dimension"]])] * len(inputs)
        case "stack":
            axes = [tuple(axis + (axis >= params["axis"]) for axis in range(rank))] * len(inputs)
        case "unstack":
            axes = [along(rank, [params["axis"]], stays=False)]
        case "split" | "top_k" | "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp":
            node.role = "flip" if params.get("reverse") else "cumsum" if name == "cumsum" else ""
            axes = [along(rank, [params.get("axis", -1)])]
        case "rev":
            node.role, axes = "flip", [along(rank, params["dimensions"])]
        case "tile":
            axes = [along(rank, [axis for axis, count in enumerate(params["reps"]) if count != 1])]
        case "fft":
            axes = [along(rank, range(-len(params["fft_lengths"]), 0))]
        case "pad":
            config = params["padding_config"]
            axes = [along(rank, [axis for axis, widths in enumerate(config) if any(widths)]), ()]
            if inputs[1].constant is not None and all(min(a, b) >= 0 == gaps for a, b, gaps in config):
                node.role = name
                node.options = {
                    "widths": [w[:2] for w in config],
                    "mode": "constant",
                    "value": inputs[1].constant,
                }
        case "reduce_window_max" | "reduce_window_min" | "reduce_window_sum":
            spans = zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True)
            axes = [along(rank, [axis for axis, span in enumerate(spans) if span != (1, 1, (0, 0))])]
        case "conv_general_dilated":
            given, kernel, result = params["dimension_numbers"]
            moves = zip(
                kernel[2:], params["window_strides"], params["lhs_dilation"], params["padding"], strict=True
            )
            kept = [True, False, *((inputs[1].shape[k], *rest) == (1, 1, 1, (0, 0)) for k, *rest in moves)]
            places = {old: new for old, new, keep in zip(given, result, kept, strict=True) if keep}
            axes = [tuple(places.get(axis, -1 - axis) for axis in range(rank)), unrelated(inputs[1])]
        case "dot_general":
            summed, shared = params["dimension_numbers"]
            terms = [[(side, axis) for axis in range(len(x.shape))] for side, x in enumerate(inputs)]
            for left, right in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
                terms[1][right] = terms[0][left]
            free = [letter for side in (0, 1) for letter in terms[side] if letter not in terms[1 - side]]
            node.role, axes = "dot", nodes.by_letters(terms, [*(terms[0][axis] for axis in shared[0]), *free])
    node.axes = axes


def _axes_of_scatter(inputs: Sequence[TracedValue], numbers: Any) -> list[Axes]:
    x, indices, update = inputs
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip(numbers.update_window_dims, (a for a in range(len(x.shape)) if a not in gone), strict=True)
    kept = {own: axis for own, axis in windows if update.shape[own] == x.shape[axis]}
    worked = [axis for axis in range(len(x.shape)) if axis not in kept.values()]
    return [
        along(len(x.shape), worked),
        unrelated(indices),
        tuple(kept.get(a, -50 - a) for a in range(len(update.shape))),
    ]


def _describe_gather(node: TracedOp, params: Any, apply: Callable[..., Sequence[Tensor]]) -> None:
    (table, indices), numbers, sizes = node.inputs, params["dimension_numbers"], params["slice_sizes"]
    rows = [axis for axis in range(len(node.outputs[0].shape)) if axis not in numbers.offset_dims]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    places = dict(zip((a for a in range(len(sizes)) if a not in gone), numbers.offset_dims, strict=True))
    whole = [a for a in places if a not in numbers.start_index_map and sizes[a] == table.shape[a]]
    kept = {axis: places[axis] for axis in whole} | {
        axis: rows[other]
        for axis, other in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        )
    }
    node.axes = [
        tuple(kept.get(axis, -1 - axis) for axis in range(len(sizes))),
        (*rows, -100)[: len(indices.shape)],
    ]
    fixed = [None if axis in whole else size for axis, size in enumerate(sizes)]
    node.settings = repr(params | {"slice_sizes": fixed})
    node.apply = functools.partial(_gather, apply, fixed)


def _gather(apply: Callable[..., Any], fixed: Sequence[int | None], table: Tensor, indices: Tensor) -> Any:
    sizes = tuple(whole if size is None else size for size, whole in zip(fixed, table.shape, strict=True))
    return apply(table, indices, slice_sizes=sizes)
