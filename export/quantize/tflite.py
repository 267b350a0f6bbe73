"""Stores a float TFLite file's weights in fewer bits. Its loops, inputs and outputs stay as they are."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kseq.export.network import flatbuffer, ir, versions
from kseq.export.network.ir import Value
from kseq.export.quantize import rounding
from kseq.export.quantize.ranges import grid_for

_HYBRID = ("FULLY_CONNECTED", "CONV_2D")  # Those with float input and a scale for each row.


def with_small_weights(mode: str, content: bytes, sparing: rounding.Sparing) -> bytes:
    model = flatbuffer.read(content)
    names = flatbuffer.operator_names(model)
    tensors = [t for graph in model.subgraphs for t in graph.tensors if ir.tensor_data(model, t) is not None]
    tensors = [t for t in tensors if t.name != ir.EXACT]
    editor = _Editor(model, len(names), rounding.worth_rounding([t.shape for t in tensors], sparing))
    for graph in model.subgraphs:
        editor.enter(graph)
        operators = []
        for operator in graph.operators or ():
            operator.inputs, operator.outputs = list(operator.inputs), list(operator.outputs)
            name = names[operator.opcodeIndex]
            operators += editor.in_float16(operator) if mode == "float16" else editor.in_int8(operator, name)
        graph.operators = operators
    editor.finish()
    return versions.declared(flatbuffer.write(model))


class _Editor:
    def __init__(self, model: Any, code_count: int, is_worth: Callable[[Any], bool]) -> None:
        self._model, self._dequantize, self._is_worth = model, code_count, is_worth
        self._graph: Any = None
        self._added: dict[tuple[int, str], int] = {}
        self._buffers: dict[bytes, int] = {}

    def enter(self, graph: Any) -> None:
        self._graph, self._added = graph, {}

    def in_float16(self, operator: Any) -> list[Any]:
        before = []
        for position, index in enumerate(operator.inputs):
            weights = self._weights(index)
            if weights is not None and np.abs(weights).max() <= np.finfo("float16").max:
                if (index, "float16") not in self._added:
                    self._added[index, "float16"] = widened = self._add(Value(weights.shape, weights.dtype))
                    before.append(self._dequantizing(self._add(ir.constant(weights, "float16")), widened))
                operator.inputs[position] = self._added[index, "float16"]
        return [*before, operator]

    def in_int8(self, operator: Any, name: str) -> list[Any]:
        position = 0 if name == "GATHER" else 1
        weights = self._weights(operator.inputs[position]) if name in (*_HYBRID, "GATHER") else None
        if weights is None:
            return [operator]
        key, grid = (
            (operator.inputs[position], name),
            grid_for(weights.min(), weights.max(), 8, symmetric=True),
        )
        if key not in self._added:
            table = ir.constant(grid.encode(weights), "int8", grid)
            self._added[key] = self._add(table if name == "GATHER" else rounding.quantized(weights, 0))
        operator.inputs[position] = self._added[key]
        if name == "GATHER":  # Only the rows that are looked up are widened.
            (output,), floats = (
                operator.outputs,
                ir.read_tensor(self._model, self._graph.tensors[operator.outputs[0]]),
            )
            operator.outputs = [self._add(floats.like(dtype=grid.dtype, grid=grid))]
            return [operator, self._dequantizing(operator.outputs[0], output)]
        if name == "FULLY_CONNECTED":
            operator.builtinOptions.asymmetricQuantizeInputs = True
        return [operator]

    def finish(self) -> None:
        """Lets go of the float weights that nothing reads any more."""
        model, kept = self._model, {entry.buffer for entry in self._model.metadata or ()}
        for graph in model.subgraphs:
            read = {*graph.outputs, *(index for operator in graph.operators for index in operator.inputs)}
            for index, tensor in enumerate(graph.tensors):
                if index not in read and ir.tensor_data(model, tensor) is not None:
                    tensor.buffer, tensor.shape = 0, [0]
                kept.add(tensor.buffer)
        model.buffers = [
            buffer if index in kept else schema.BufferT() for index, buffer in enumerate(model.buffers)
        ]

    def _weights(self, index: int) -> np.ndarray | None:
        tensor = self._graph.tensors[index]
        if index < 0 or tensor.type != schema.TensorType.FLOAT32 or tensor.name == ir.EXACT:
            return None
        data = ir.tensor_data(self._model, tensor)
        return data if data is not None and self._is_worth(data.shape) else None

    def _add(self, tensor: Value) -> int:
        buffer = 0
        if tensor.data is not None:  # Several loops read the same weights.
            buffer = self._buffers.setdefault(content := tensor.data.tobytes(), len(self._model.buffers))
            if buffer == len(self._model.buffers):
                self._model.buffers.append(schema.BufferT(np.frombuffer(content, "uint8")))
        self._graph.tensors.append(ir.write_tensor(tensor, buffer))
        return len(self._graph.tensors) - 1

    def _dequantizing(self, source: int, target: int) -> Any:
        if len(self._model.operatorCodes) == self._dequantize:
            self._model.operatorCodes.append(ir.operator_code("DEQUANTIZE"))
        return schema.OperatorT(self._dequantize, [source], [target])
