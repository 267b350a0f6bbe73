"""Translates the TensorFlow graph of a step into a program."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.engine.step import StepInputs, Translator
from kseq.program import Node, Unsupported, nodes
from kseq.program.operations import BY_ELEMENT, BY_ROW, relu, where

_RESHAPES = "Reshape", "ExpandDims", "Squeeze", "EnsureShape"


class GraphTranslator(Translator):
    """A tensor whose first axis is unknown has a row for each sequence. All rows share any other."""

    def __init__(self, function: Any, given: StepInputs, results: Any) -> None:
        super().__init__(given, results)
        self._function = function
        self._of_rows = {t.name for t in function.graph.inputs if t.shape.rank and t.shape[0] is None}
        self._of_weights = {weight.name for weight in self.weights}
        for op in function.graph.get_operations():
            for names in self._of_rows, self._of_weights:
                if any(tensor.name in names for tensor in op.inputs):
                    names.update(tensor.name for tensor in op.outputs)

    def key(self, tensor: Tensor) -> str:
        return tensor.name

    def node(self, tensor: Tensor) -> Node:
        if tensor.name not in self.known:
            if tensor.dtype not in (tf.float32, tf.bool):
                raise Unsupported(f"`step` computes in {tensor.dtype.name}")
            if tensor.name in self._of_rows:
                self.known[tensor.name] = nodes.widen(self._translate(tensor), _row_width(tensor))
            elif tensor.shape.num_elements() == 1 and tensor.name not in self._of_weights:
                self.known[tensor.name] = self.number(float(self._static(tensor).item()))
            else:
                shape = [None] if tensor.shape.rank is None else tensor.shape.as_list()
                self.known[tensor.name] = self.parameter(tensor, shape)
        return self.known[tensor.name]

    def mixes_rows(self) -> bool:
        graph = self._function.graph
        values = {tensor.name for tensor in graph.inputs} & self._of_rows  # But not the rows' shape
        for op in graph.get_operations():
            if op.type not in ("Shape", "Size") and any(tensor.name in values for tensor in op.inputs):
                if op.type != "IdentityN" and any(tensor.shape.is_fully_defined() for tensor in op.outputs):
                    return True
                values.update(tensor.name for tensor in op.outputs)
        return False

    def evaluator(self, keys: Sequence[str]) -> Callable[..., Sequence[Tensor]]:
        return self._function.prune(self.weights, list(map(self._function.graph.get_tensor_by_name, keys)))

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
        if kind in BY_ELEMENT:
            if any(t.name in self._of_rows and t.shape.rank != tensor.shape.rank for t in inputs):
                raise Unsupported(f"`step` uses {kind} on tensors of different ranks")
            return BY_ELEMENT[kind](*map(self.node, inputs))
        if kind in BY_ROW and inputs[0].shape.rank == 2:
            for axis in inputs[1:]:
                self._require_last_axis(op, axis)
            return BY_ROW[kind](self.node(inputs[0]))
        if kind == "LeakyRelu":
            return relu(self.node(inputs[0]), self.number(op.get_attr("alpha")) * self.node(inputs[0]))
        if kind == "Cast":
            value = self.node(inputs[0])
            return where(value, 1, 0) if tensor.dtype == tf.bool else value
        if kind in _RESHAPES and _row_width(inputs[0]) == _row_width(tensor):
            return self.node(inputs[0])
        if kind in ("Fill", "BroadcastTo") and tensor.shape.rank == 2:
            source = inputs[kind == "Fill"]
            if source.name not in self._of_rows or source.shape.rank == 2:
                return self.node(source)
        if kind == "MatMul" and inputs[1].name not in self._of_rows and not op.get_attr("transpose_a"):
            return self.product(
                self.node(inputs[0]), inputs[1], op.get_attr("transpose_b"), _row_width(tensor)
            )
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
        if kind == "IdentityN" and is_swish(op):
            return self.node(inputs[0])
        raise Unsupported(f"`step` uses the operation {kind}")

    def _first_column(self, op: tf.Operation) -> int | None:
        """Where a slice starts, if it takes every row and a run of columns."""
        begin, _, strides = (self._static(tensor).tolist() for tensor in list(op.inputs)[1:])
        open_ended = op.get_attr("begin_mask") & op.get_attr("end_mask") & 1
        whole_rows = op.get_attr("ellipsis_mask") == 1 or open_ended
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


def is_swish(op: tf.Operation) -> bool:
    """TensorFlow's swish has a custom gradient only to save memory. Any other one must be obeyed."""
    if len(op.inputs) != 3 or op.inputs[0].op.type != "Mul":
        return False
    (x, gate), beta = op.inputs[0].op.inputs, op.inputs[2]
    return (
        x is op.inputs[1]
        and gate.op.type == "Sigmoid"
        and any(t is beta for t in gate.op.inputs[0].op.inputs)
    )
