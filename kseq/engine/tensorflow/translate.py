"""Traces a cell's step with TensorFlow, and translates the graph into a program."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kseq.base.trees import Tensor, map_tensors, tensors_of, with_tensors
from kseq.engine.job import Job, Operands, settings_of
from kseq.engine.step import assemble, isolated_step, step_shapes
from kseq.program import Node, Program, Unsupported, composites, nodes
from kseq.program.composites import less, select
from kseq.program.nodes import Matrix, apply

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

_SAME = {
    "Add": "add",
    "AddV2": "add",
    "BiasAdd": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "LogicalAnd": "multiply",
    "RealDiv": "divide",
    "Neg": "negate",
    "Less": "less",
    "LessEqual": "less_equal",
    "Equal": "equal",
    "SelectV2": "select",
    "StopGradient": "stop_gradient",
} | {name.capitalize(): name for name in nodes.FUNCTIONS}

_COMPOSED: dict[str, Callable[..., Node]] = {
    "Identity": lambda a: a,
    "AddN": lambda first, *rest: sum(rest, first),
    "Square": lambda a: a * a,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Reciprocal": lambda a: 1 / a,
    "Rsqrt": lambda a: 1 / apply("sqrt", a),
    "DivNoNan": lambda a, b: select(b, a, 0) / select(b, b, 1),
    "Pow": composites.power,
    "Abs": composites.absolute,
    "Sign": composites.sign,
    "Ceil": lambda a: -apply("floor", -a),
    "Round": composites.round_to_even,
    "Maximum": composites.maximum,
    "Minimum": composites.minimum,
    "Greater": lambda a, b: less(b, a),
    "GreaterEqual": lambda a, b: apply("less_equal", b, a),
    "NotEqual": lambda a, b: 1 - apply("equal", a, b),
    "LogicalNot": lambda a: 1 - a,
    "LogicalOr": lambda a, b: select(a, 1, b),
    "Relu": composites.relu,
    "Relu6": lambda a: select(apply("less_equal", 6, a), 6, composites.relu(a)),
    "Elu": composites.elu,
    "Selu": lambda a: _SELU_SCALE * composites.elu(a, _SELU_ALPHA),
    "Softplus": composites.softplus,
    "Softsign": lambda a: a / (1 + composites.absolute(a)),
    "Erfc": lambda a: 1 - apply("erf", a),
    "ZerosLike": lambda a: nodes.number(0),
    "OnesLike": lambda a: nodes.number(1),
}
_ACROSS_A_ROW: dict[str, Callable[[Node], Node]] = {
    "Sum": lambda a: nodes.reduce("sum", a),
    "Mean": lambda a: nodes.reduce("sum", a) * (1 / a.width),
    "Max": lambda a: nodes.reduce("largest", a),
    "Min": lambda a: -nodes.reduce("largest", -a),
    "Softmax": composites.softmax,
    "LogSoftmax": composites.log_softmax,
}


class Traced(NamedTuple):
    """A step's program, or the reason that it has none."""

    program: Program | None
    # The program's derived operands, from the recurrent bias and the own weights.
    derive: Callable[[Sequence[Tensor]], list[Tensor]] | None
    reason: str
    self_contained: bool  # Whether the step reads nothing but what the engine gives it


def traced(job: Job, operands: Operands) -> Traced:
    """A program depends on the cell's settings, on which operands exist, and on the constants' shapes."""
    present = str(map_tensors(lambda _: 1, operands))
    shapes = tuple(tuple(constant.shape[1:]) for constant in operands.constants)
    settings = settings_of(job.cell)
    known_for, programs = job.cell.compiled.get("programs", (None, {}))
    if known_for != settings:
        programs = {}
        job.cell.compiled["programs"] = settings, programs
    # Only whether a constant is (batch, width) matters, so other shapes need not each be traced.
    key = job.training, present, tuple(shape if len(shape) == 1 else None for shape in shapes)
    if key not in programs:
        programs[key] = _trace(job, operands)
    return programs[key]


def _trace(job: Job, operands: Operands) -> Traced:
    specs = step_shapes(job, operands, lambda shape, dtype: tf.TensorSpec(shape, dtype))
    structures: list[Any] = []

    def step(*tensors: Tensor) -> list[Tensor]:
        structures.extend([with_tensors(specs, tensors), isolated_step(job, with_tensors(specs, tensors))])
        return tensors_of(structures[1])

    function = tf.compat.v1.wrap_function(step, tensors_of(specs))
    given, results = structures
    if any(t.dtype == tf.resource or tf.is_symbolic_tensor(t) for t in function.graph.external_captures):
        return Traced(None, None, "`step` reads a variable or a tensor that is not the cell's own", False)
    weights = tensors_of((given.recurrent_bias, given.own_weights))
    translator = _Translator(function, weights, len(tensors_of(operands)))
    try:
        program = assemble(job, operands, given, results, translator.bind, translator.node)
    except Unsupported as error:
        return Traced(None, None, str(error), True)
    return Traced(program, translator.derivation(), "", True)


class _Translator:
    """A tensor whose first axis is unknown has a row for each sequence. All rows share any other."""

    def __init__(self, function: Any, weights: Sequence[Tensor], first_derived: int) -> None:
        self._function, self._weights, self._first_derived = function, weights, first_derived
        self._nodes: dict[str, Node] = {}
        self._derived: dict[tuple[str, bool | None], Tensor] = {}
        self._of_rows = {t.name for t in function.graph.inputs if t.shape.rank and t.shape[0] is None}
        self._of_weights = {weight.name for weight in weights}
        for op in function.graph.get_operations():
            for names in self._of_rows, self._of_weights:
                if any(tensor.name in names for tensor in op.inputs):
                    names.update(tensor.name for tensor in op.outputs)

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[tensor.name] = node

    def node(self, tensor: Tensor) -> Node:
        if tensor.name not in self._nodes:
            if tensor.dtype not in (tf.float32, tf.bool):
                raise Unsupported(f"`step` computes in {tensor.dtype.name}")
            if tensor.name in self._of_rows:
                self._nodes[tensor.name] = nodes.widen(self._translate(tensor), _row_width(tensor))
            else:
                self._nodes[tensor.name] = self._shared(tensor)
        return self._nodes[tensor.name]

    def derivation(self) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """Matrices come out as (rows, columns), and all else flat."""
        if not self._derived:
            return lambda weights: []
        pruned, forms = self._function.prune(self._weights, list(self._derived.values())), list(self._derived)

        def shaped(value: Tensor, transposed: bool | None) -> Tensor:
            if transposed is None:
                return tf.reshape(tf.cast(value, tf.float32), [-1])
            return tf.transpose(value) if transposed else value

        return lambda weights: [shaped(v, form[1]) for v, form in zip(pruned(*weights), forms, strict=True)]

    def _shared(self, tensor: Tensor) -> Node:
        if not tensor.shape.is_fully_defined() or math.prod(tensor.shape[:-1]) != 1:
            raise Unsupported(f"`step` combines rows with a tensor of shape {tensor.shape}")
        width = math.prod(tensor.shape)
        if width == 1 and tensor.name not in self._of_weights:
            return nodes.number(self._static(tensor).item())
        return nodes.leaf("parameter", self._derive(tensor, None), width)

    def _derive(self, tensor: Tensor, transposed: bool | None) -> int:
        self._derived.setdefault((tensor.name, transposed), tensor)
        return self._first_derived + list(self._derived).index((tensor.name, transposed))

    def _static(self, tensor: Tensor) -> np.ndarray:
        if tensor.name in self._of_rows | self._of_weights:
            raise Unsupported("`step` computes an index or an axis")
        if (value := tf.get_static_value(tensor)) is None:
            with tf.init_scope():
                value = self._function.prune([], tensor)()
        return np.asarray(value)

    def _require_last_axis(self, op: tf.Operation, axis: Tensor) -> None:
        if self._static(axis).ravel().tolist() not in ([1], [-1]) or op.outputs[0].shape[0] is not None:
            raise Unsupported(f"`step` uses {op.type} across the batch")

    def _translate(self, tensor: Tensor) -> Node:
        op, kind = tensor.op, tensor.op.type
        inputs = list(op.inputs)
        if kind in _SAME or kind in _COMPOSED:
            if any(t.name in self._of_rows and t.shape.rank != tensor.shape.rank for t in inputs):
                raise Unsupported(f"`step` uses {kind} on tensors of different ranks")
            args = [self.node(t) for t in inputs]
            return apply(_SAME[kind], *args) if kind in _SAME else _COMPOSED[kind](*args)
        if kind in _ACROSS_A_ROW and inputs[0].shape.rank == 2:
            for axis in inputs[1:]:
                self._require_last_axis(op, axis)
            return _ACROSS_A_ROW[kind](self.node(inputs[0]))
        if kind == "LeakyRelu":
            return composites.relu(self.node(inputs[0]), op.get_attr("alpha") * self.node(inputs[0]))
        if kind == "Cast":
            value = self.node(inputs[0])
            return select(value, 1, 0) if tensor.dtype == tf.bool else value
        if kind in ("Reshape", "ExpandDims", "Squeeze", "EnsureShape") and _row_width(
            inputs[0]
        ) == _row_width(tensor):
            return self.node(inputs[0])
        if kind in ("Fill", "BroadcastTo") and tensor.shape.rank == 2:
            source = inputs[kind == "Fill"]
            if source.name not in self._of_rows or source.shape.rank == 2:
                return self.node(source)
        if kind == "MatMul" and inputs[1].name not in self._of_rows and not op.get_attr("transpose_a"):
            operand, index = self.node(inputs[0]), self._derive(inputs[1], op.get_attr("transpose_b"))
            return nodes.matmul(operand, Matrix(index, operand.width, _row_width(tensor)))
        if kind == "ConcatV2":
            self._require_last_axis(op, inputs.pop())
            return nodes.concatenate([self.node(t) for t in inputs])
        if kind in ("Split", "SplitV"):
            whole, axis = (inputs[1], inputs[0]) if kind == "Split" else (inputs[0], inputs[2])
            self._require_last_axis(op, axis)
            start = sum(_row_width(part) for part in op.outputs[: tensor.value_index])
            return nodes.take(self.node(whole), start, _row_width(tensor))
        if kind == "StridedSlice" and (first := self._first_column(op)) is not None:
            return nodes.take(self.node(inputs[0]), first, _row_width(tensor))
        if kind == "IdentityN" and _is_swish(op):
            return self.node(inputs[0])
        raise Unsupported(f"`step` uses the operation {kind}")

    def _first_column(self, op: tf.Operation) -> int | None:
        """Where a slice starts, if it takes every row and a run of columns."""
        begin, _, strides = (self._static(tensor).tolist() for tensor in list(op.inputs)[1:])
        whole_rows = (
            op.get_attr("ellipsis_mask") == 1 or op.get_attr("begin_mask") & op.get_attr("end_mask") & 1
        )
        if (
            not whole_rows
            or strides != [1, 1]
            or op.get_attr("new_axis_mask") & 1
            or op.get_attr("ellipsis_mask") > 1
        ):
            return None
        from_start = (op.get_attr("begin_mask") | op.get_attr("new_axis_mask")) & 2
        return 0 if from_start else slice(begin[1], None).indices(op.inputs[0].shape[1])[0]


def _row_width(tensor: Tensor) -> int:
    shape = tensor.shape
    if shape.rank not in (1, 2) or shape[0] is not None or not shape[1:].is_fully_defined() or 0 in shape[1:]:
        raise Unsupported(f"`step` makes a tensor of shape {shape}, not (batch, width)")
    return math.prod(shape[1:])


def _is_swish(op: tf.Operation) -> bool:
    """TensorFlow's swish has a custom gradient only to save memory. Any other one must be obeyed."""
    if len(op.inputs) != 3 or op.inputs[0].op.type != "Mul":
        return False
    (x, gate), beta = op.inputs[0].op.inputs, op.inputs[2]
    return (
        x is op.inputs[1]
        and gate.op.type == "Sigmoid"
        and any(t is beta for t in gate.op.inputs[0].op.inputs)
    )
