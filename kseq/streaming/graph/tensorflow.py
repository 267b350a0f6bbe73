"""Reads a model's graph on TensorFlow."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from kseq.base.trees import Tensor
from kseq.private.tensorflow import parts_of_operation, run_eagerly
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
    **dict.fromkeys(["Add", "AddV2"], "add"),
    **dict.fromkeys(["Mul", "MulNoNan"], "multiply"),
    **dict.fromkeys(["RealDiv", "DivNoNan"], "divide"),
    **{
        "Sub": "subtract",
        "Neg": "negative",
        "SelectV2": "where",
        "FloorDiv": "floor_divide",
        "FloorMod": "mod",
    },
    **{
        name: re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
        for name in """Abs Cast Equal Exp Floor Greater GreaterEqual Less LessEqual LogicalAnd LogicalNot
        LogicalOr Maximum Minimum NotEqual Sign Square""".split()  # noqa: SIM905
    },
}
_ON_EACH_ENTRY = {
    *_ROLES,
    *"""Acos Acosh AddN Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e Bitcast
    BitwiseAnd BitwiseOr BitwiseXor Bucketize Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma
    Div Elu Erf Erfc Erfinv Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel Imag Invert IsFinite IsInf IsNan LeakyRelu LeftShift Lgamma Log
    Log1p Mod Pow Real Reciprocal Relu Relu6 RightShift Rint Round Rsqrt Selu Sigmoid Sin Sinh Softplus
    Softsign Sqrt SquaredDifference Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy""".split(),  # noqa: SIM905
}
_UNCHANGED = "Identity IdentityN StopGradient PreventGradient EnsureShape Snapshot CheckNumerics".split()  # noqa: SIM905
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "max", "Any": "max", "Min": "min", "All": "min"}
_REDUCTIONS |= dict.fromkeys(["Prod", "ArgMax", "ArgMin", "EuclideanNorm"], "")
# How many of the last axes of each operand it works along.
_ON_LAST_AXES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["LogSoftmax", "TopKV2", "LRN", "FFT", "IFFT", "RFFT", "IRFFT", "MatrixDiagV3"], (1,)),
    **dict.fromkeys(["FFT2D", "IFFT2D", "MatrixInverse", "MatrixDeterminant", "MatrixDiagPartV3"], (2,)),
    **dict.fromkeys(["Cholesky", "LogMatrixDeterminant", "Qr", "SelfAdjointEigV2", "Svd"], (2,)),
    **dict.fromkeys(["ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"], (3,)),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth", "MaxPool", "AvgPool"], (3,)),
    **{"Cross": (1, 1), "MatrixSolve": (2, 2), "MatrixTriangularSolve": (2, 2), "MatrixSetDiagV3": (2, 1)},
}
_SOURCES = "Range", "Fill", "BroadcastTo", "Tile"
_RANDOM = re.compile("Random|TruncatedNormal|Multinomial|Rng")
_MOST_SIZES = 16  # In a vector that could be a shape


class GraphTracer:
    def __init__(self) -> None:
        self._marked: dict[str, tuple[int, Sequence[Tensor], Sequence[Tensor]]] = {}
        self._graph: Any = None

    @property
    def is_innermost(self) -> bool:
        return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is self._graph

    def mark(self, index: int, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        outputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in like]
        given = list(map(tf.identity, inputs))  # A variable or an eager tensor becomes one of the graph's.
        self._marked[tf.no_op().name] = index, given, outputs
        return outputs

    def trace(self, function: Callable[..., Sequence[Tensor]], specs: Sequence[TracedValue]) -> Any:
        def flat(*tensors: Tensor) -> Sequence[Tensor]:
            self._graph = tf.compat.v1.get_default_graph()
            return function(*tensors)

        with tf.init_scope():
            return tf.compat.v1.wrap_function(flat, [tf.TensorSpec(x.shape, x.dtype) for x in specs]).graph

    def read(self, traced: Any, recording: Recording) -> None:
        with tf.init_scope():
            reader = _Reader(recording, self._marked)
            for outer, inner in traced.captures:
                is_data = outer.dtype != tf.resource
                reader.values[inner.ref()] = (
                    constant(outer.numpy()) if is_data else TracedValue((), "handle", outer)
                )
            recording.outputs = reader.read(traced, recording.inputs)


class _Reader:
    def __init__(self, recording: Recording, marked: dict[str, Any]) -> None:
        self._recording, self._marked = recording, marked
        self.values: dict[Any, TracedValue] = {}

    def read(self, graph: Any, inputs: Sequence[TracedValue]) -> list[TracedValue]:
        self.values |= {tensor.ref(): value for tensor, value in zip(graph.inputs, inputs, strict=False)}
        for op in graph.get_operations():
            scope = op.name.rpartition("/")[0]
            self._recording.scope = (
                functools.partial(tf.name_scope, f"{scope}/") if scope else contextlib.nullcontext
            )
            if op.type == "NoOp" and op.name in self._marked:
                index, given, tensors = self._marked[op.name]
                results: Sequence[TracedValue] = list(map(_value_like, tensors))
                self._recording.add_mark(index, list(map(self._operand, given)), results)
            elif op.type == "Placeholder" or not op.outputs:
                continue
            else:
                tensors, results = op.outputs, self._results(op)
            self.values |= {tensor.ref(): value for tensor, value in zip(tensors, results, strict=False)}
        return list(map(self._operand, graph.outputs))

    def _operand(self, tensor: Tensor) -> TracedValue:
        return self._recording.operand(self.values[tensor.ref()])

    def _results(self, op: Any) -> Sequence[TracedValue]:
        if op.type == "Const":
            return [constant(tf.make_ndarray(op.get_attr("value")))]
        if op.type in _UNCHANGED:
            return [self.values[x.ref()] for x in op.inputs]
        if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
            (graph,) = parts_of_operation(op)["f"]
            return _Reader(self._recording, {}).read(graph, [self.values[x.ref()] for x in op.inputs])
        given = [self.values[x.ref()] for x in op.inputs]
        if op.type.endswith("While") and (results := self._unrolled(op, given)):
            return results
        if not all(x.shape.is_fully_defined() for x in op.outputs) and not self._shapes_follow(op):
            return self._unknown(op, "gives a result whose size depends on the values")
        if op.type in ("Shape", "Size", "Rank"):
            facts = {"Shape": given[0].shape, "Size": math.prod(given[0].shape), "Rank": len(given[0].shape)}
            return [constant(facts[op.type], op.outputs[0].dtype.name)]
        if _RANDOM.search(op.type):
            return self._unknown(op, "is random at inference, as dropout is with `training=True`")
        if parts_of_operation(op) or "PyFunc" in op.type:
            return self._unknown(op, "is a loop, a branch or a call of Python, which kseq cannot look into")
        if op.type not in _SOURCES and _can_evaluate(op) and all(map(_is_sizes, given)):
            return list(map(constant, self._evaluated(op)))
        try:
            return self._known(op) or self._node(op, None)
        except _NotConstant:
            return self._node(op, None)

    def _unrolled(self, op: Any, carried: Sequence[TracedValue]) -> Sequence[TracedValue] | None:
        """A short loop whose count is a constant."""
        (condition,), (body,) = (parts_of_operation(op)[part] for part in ("cond", "body"))
        for _ in range(MOST_UNROLLED + 1):
            (goes_on,) = _Reader(self._recording, {}).read(condition, carried)
            if goes_on.constant is None or not goes_on.constant:
                return None if goes_on.constant is None else carried
            carried = _Reader(self._recording, {}).read(body, carried)
        return None

    def _shapes_follow(self, op: Any) -> bool:
        """TensorFlow loses a shape that is computed by arithmetic, and all those that follow from it."""
        graph = tf.Graph()
        with graph.as_default():
            stand_ins = []
            for x in op.inputs:
                value = self.values[x.ref()]
                known = self._number(x) if len(value.shape) < 3 and x.dtype.is_integer else None
                stand_ins.append(
                    tf.compat.v1.placeholder(x.dtype, value.shape)
                    if known is None
                    else tf.constant(known, x.dtype)
                )
            if parts_of_operation(op):
                return False
            for x, again in zip(op.outputs, _again(op.type, _attributes(op), *stand_ins), strict=True):
                x.set_shape(again.shape)
        return op.outputs[0].shape.is_fully_defined()

    def _evaluated(self, op: Any) -> list[np.ndarray]:
        attributes = tuple(part for attr in op.op_def.attr for part in (attr.name, op.get_attr(attr.name)))
        inputs = [tf.constant(self._number(x), x.dtype) for x in op.inputs]
        return [x.numpy() for x in run_eagerly(op.type, inputs, len(op.outputs), attributes)]

    def _number(self, tensor: Tensor) -> np.ndarray | None:
        """The value of a short tensor that no input and no weight goes into."""
        value, op = self.values[tensor.ref()], tensor.op
        if value.constant is not None:
            return value.constant
        if not _can_evaluate(op) or math.prod(value.shape) > _MOST_SIZES:
            return None
        return (
            None
            if any(self._number(x) is None for x in op.inputs)
            else self._evaluated(op)[tensor.value_index]
        )

    def _setting(self, tensor: Tensor) -> Any:
        if (number := self._number(tensor)) is None:
            raise _NotConstant
        return np.asarray(number).tolist()

    def _unknown(self, op: Any, reason: str) -> Sequence[TracedValue]:
        inputs, outputs = list(map(self._operand, op.inputs)), list(map(_value_like, op.outputs))
        return self._recording.add(TracedOp(op.type, "", inputs, outputs, options={"refusal": reason}))

    def _node(
        self, op: Any, axes: Sequence[Axes] | None, role: str = "", first: int = 0, **options: Any
    ) -> Sequence[TracedValue]:
        """The inputs from `first` on, one for each of the `axes`, are operands. The others are settings."""
        data = range(len(op.inputs)) if axes is None else range(first, first + len(axes))
        settings = [(self._setting(x), x.dtype) for place, x in enumerate(op.inputs) if place not in data]
        kind, attributes = op.type, _attributes(op)

        def apply(*tensors: Tensor) -> Sequence[Tensor]:
            fixed = [tf.constant(*setting) for setting in settings]
            return _again(kind, attributes, *fixed[:first], *tensors, *fixed[first:])

        inputs = [self._operand(op.inputs[place]) for place in data]
        outputs = list(map(_value_like, op.outputs))
        return self._recording.add(
            TracedOp(kind, role, inputs, outputs, axes, apply, options, (settings, attributes))
        )

    def _known(self, op: Any) -> Sequence[TracedValue] | None:
        inputs, result = [self.values[x.ref()] for x in op.inputs], _value_like(op.outputs[0])
        if op.type in _ON_EACH_ENTRY:
            return self._node(op, alike(inputs, len(result.shape)), _ROLES.get(op.type, ""))
        if op.type in _REDUCTIONS:
            worked = np.ravel(self._setting(op.inputs[1])).tolist()
            axes = along(len(inputs[0].shape), worked, stays=len(inputs[0].shape) == len(result.shape))
            return self._node(op, [axes], _REDUCTIONS[op.type])
        if op.type in _ON_LAST_AXES:
            return self._node(op, nodes.last_axes(inputs, _ON_LAST_AXES[op.type]))
        return (
            self._resized(op, result)
            or self._rearranged(op, inputs, result)
            or self._product(op, inputs, result)
        )

    def _resized(self, op: Any, result: TracedValue) -> Sequence[TracedValue] | None:
        """The operations that are told the sizes of their result."""
        recording, name, shape = self._recording, op.type, result.shape
        match name:
            case "Reshape" | "ExpandDims" | "Squeeze":
                return [recording.reshape(name, self._operand(op.inputs[0]), shape)]
            case "BroadcastTo":
                return [recording.broadcast(name, self._operand(op.inputs[0]), shape)]
            case "Fill":
                return [recording.filled(self._operand(op.inputs[1]), shape)]
            case "ZerosLike" | "OnesLike":
                return [recording.broadcast(name, constant(name == "OnesLike", result.dtype), shape)]
            case "Tile":
                sizes = zip(self.values[op.inputs[0].ref()].shape, shape, strict=True)
                if repeated := [axis for axis, (old, new) in enumerate(sizes) if old not in (1, new)]:
                    return self._node(op, [along(len(shape), repeated)])
                return [recording.broadcast(name, self._operand(op.inputs[0]), shape)]
            case "Range":
                start, _, step = map(self._setting, op.inputs)
                return [recording.positions(name, result, 0, start, step)]
            case "Slice":
                starts = self._setting(op.inputs[1])
                ranges = [range(start, start + size) for start, size in zip(starts, shape, strict=True)]
                return [recording.slice(name, self._operand(op.inputs[0]), ranges)]
            case "StridedSlice":
                ranges = self._ranges(op)
                return [
                    recording.reshape(name, recording.slice(name, self._operand(op.inputs[0]), ranges), shape)
                ]
            case "MatrixBandPart":
                return [self._band(op, result)]
        return None

    def _ranges(self, op: Any) -> list[range]:
        def has(mask: str, place: int) -> bool:
            return bool(op.get_attr(f"{mask}_mask") >> place & 1)

        parts = list(enumerate(zip(*map(self._setting, op.inputs[1:]), strict=True)))
        parts = [(place, part) for place, part in parts if not has("new_axis", place)]
        shape, slices = self.values[op.inputs[0].ref()].shape, []
        for place, (start, stop, step) in parts:
            if has("ellipsis", place):
                slices += [slice(None)] * (len(shape) - len(parts) + 1)
            elif has("shrink_axis", place):
                slices.append(slice(start, start + 1 or None))
            else:
                slices.append(
                    slice(None if has("begin", place) else start, None if has("end", place) else stop, step)
                )
        slices += [slice(None)] * (len(shape) - len(slices))
        return [range(size)[part] for size, part in zip(shape, slices, strict=True)]

    def _band(self, op: Any, result: TracedValue) -> TracedValue:
        def each(role: str, dtype: str, *inputs: TracedValue) -> TracedValue:
            def apply(*tensors: Tensor) -> list[Tensor]:
                return [getattr(ops, role)(*tensors)]

            axes = alike(inputs, len(result.shape))
            return self._recording.add(
                TracedOp(op.type, role, inputs, [TracedValue(result.shape, dtype)], axes, apply)
            )[0]

        rank, x = len(result.shape), self._operand(op.inputs[0])
        places = [
            self._recording.positions(op.type, TracedValue(result.shape, "int32"), rank - a) for a in (2, 1)
        ]
        for limit, order in zip(map(self._setting, op.inputs[1:]), (1, -1), strict=True):
            if limit >= 0:
                distance = each("subtract", "int32", *places[::order])
                inside = each("less_equal", "bool", distance, constant(limit, "int32"))
                x = each("where", x.dtype, inside, x, constant(0, x.dtype))
        return x

    def _rearranged(
        self, op: Any, inputs: Sequence[TracedValue], result: TracedValue
    ) -> Sequence[TracedValue] | None:
        rank = len(inputs[0].shape) if inputs else 0
        match op.type:
            case "Transpose":
                return self._node(op, [tuple(np.argsort(self._setting(op.inputs[1])).tolist())], "transpose")
            case "ConcatV2":
                axes = along(rank, [self._setting(op.inputs[-1])])
                return self._node(op, [axes] * (len(inputs) - 1), "concatenate")
            case "Pack" | "OneHot":
                new = op.get_attr("axis") % (rank + 1)
                axes = tuple(axis + (axis >= new) for axis in range(rank))
                return self._node(op, [axes] * (len(inputs) if op.type == "Pack" else 1))
            case "Unpack":
                return self._node(op, [along(rank, [op.get_attr("axis")], stays=False)])
            case "Split":
                return self._node(op, [along(len(result.shape), [self._setting(op.inputs[0])])], first=1)
            case "SplitV" | "Roll" | "ReverseV2" | "Cumprod":
                worked = np.ravel(self._setting(op.inputs[-1])).tolist()
                return self._node(op, [along(rank, worked)], "flip" if op.type == "ReverseV2" else "")
            case "Cumsum":
                role = "flip" if op.get_attr("reverse") else "cumsum"
                axes = along(rank, [self._setting(op.inputs[1])])
                return self._node(op, [axes], role, exclusive=op.get_attr("exclusive"))
            case "XlaDynamicUpdateSlice":
                return self._node(op, nodes.overwritten(inputs[0], inputs[1], inputs[2:]))
            case "Softmax":
                return self._node(op, [along(rank, [-1])], "softmax")
            case "Pad" | "PadV2" | "MirrorPad":
                widths = self._setting(op.inputs[1])
                axes = along(rank, [axis for axis, width in enumerate(widths) if any(width)])
                mode = op.get_attr("mode").decode().lower() if op.type == "MirrorPad" else "constant"
                value = self._setting(op.inputs[2]) if op.type == "PadV2" else 0
                return self._node(op, [axes], "pad", widths=widths, mode=mode, value=value)
            case "GatherV2":
                axis, shared, count = (
                    self._setting(op.inputs[2]) % rank,
                    op.get_attr("batch_dims"),
                    len(inputs[1].shape),
                )
                table = (*range(axis), -1, *range(axis + count - shared, len(result.shape)))
                return self._node(op, [table, (*range(shared), *range(axis, axis + count - shared))])
        return None

    def _product(
        self, op: Any, inputs: Sequence[TracedValue], result: TracedValue
    ) -> Sequence[TracedValue] | None:
        rank = len(result.shape)
        match op.type:
            case "Einsum":
                return self._node(
                    op, nodes.by_equation(op.get_attr("equation").decode(), inputs, result), "dot"
                )
            case "MatMul" | "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3":
                flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
                a, b = (
                    term[:: -1 if op.get_attr(f) else 1] for term, f in zip(("ij", "jk"), flags, strict=True)
                )
                return self._node(op, nodes.by_equation(f"...{a},...{b}->...ik", inputs, result), "dot")
            case "BiasAdd" | "FusedBatchNormV3" if not (op.type != "BiasAdd" and op.get_attr("is_training")):
                channels = 1 if op.get_attr("data_format").startswith(b"NC") else rank - 1
                return self._node(op, [tuple(range(rank)), *[(channels,)] * (len(inputs) - 1)])
            case "Conv2D" | "Conv3D" | "DepthwiseConv2dNative" if op.get_attr("data_format").endswith(b"C"):
                spans = zip(inputs[1].shape[:-2], op.get_attr("strides")[1:], strict=False)
                worked = [axis for axis, span in enumerate(spans, 1) if span != (1, 1)]
                return self._node(op, [along(rank, [*worked, -1]), unrelated(inputs[1])])
        return None


class _NotConstant(Exception):
    """An input that says what an operation does, such as an axis, is known only when the model runs."""


def _value_like(tensor: Tensor) -> TracedValue:
    shape = tensor.shape.as_list() if tensor.shape.rank is not None else []
    return TracedValue(tuple(size or 0 for size in shape), tensor.dtype.name)


def _can_evaluate(op: Any) -> bool:
    is_pure = not (op.op_def.is_stateful or parts_of_operation(op) or _RANDOM.search(op.type))
    return bool(op.inputs) and is_pure and all(x.dtype.is_numeric or x.dtype.is_bool for x in op.outputs)


def _is_sizes(value: TracedValue) -> bool:
    return (
        value.constant is not None
        and ("int" in value.dtype or value.dtype == "bool")
        and len(value.shape) < 2
        and math.prod(value.shape) <= _MOST_SIZES
    )


def _attributes(op: Any) -> dict[str, Any]:
    return {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}


def _again(kind: str, attributes: dict[str, Any], *inputs: Tensor) -> Sequence[Tensor]:
    return (
        tf.compat.v1.get_default_graph()
        .create_op(kind, list(map(tf.convert_to_tensor, inputs)), attrs=attributes)
        .outputs
    )
