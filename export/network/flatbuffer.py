"""Reads and writes TFLite files as objects."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SIGNATURE = "serving_default"
_METADATA = b"kseq"
_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class _AlignedBuffer:
    """A buffer whose data starts at a multiple of 16 bytes, which the schema's Python writer omits."""

    def __init__(self, data: Any) -> None:
        self.data = b"" if data is None else bytes(data)

    def Pack(self, builder: Any) -> int:
        if self.data:
            builder.Prep(16, len(self.data))
            vector = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        if self.data:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def is_tflite(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def read(content: bytes) -> Any:
    return schema.ModelT.InitFromPackedBuf(bytearray(content), 0)


def write(model: Any) -> bytes:
    buffers = model.buffers
    model.buffers = [_AlignedBuffer(buffer.data) for buffer in buffers]
    try:
        builder = flatbuffers.Builder(1024)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    finally:
        model.buffers = buffers
    return bytes(builder.Output())


def sign(model: Any, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    """Names the first subgraph's inputs and outputs, in their order, and makes them the only signature."""
    graph = model.subgraphs[0]
    graph.outputs = list(graph.outputs)
    for place, index in enumerate(graph.outputs):
        if index in (*graph.inputs, *graph.outputs[:place]):  # One tensor cannot have two names.
            graph.outputs[place] = _copy(model, graph, index)

    def entries(names: Sequence[str], indices: Sequence[int]) -> list[Any]:
        for name, index in zip(names, indices, strict=True):
            graph.tensors[index].name = name.encode()
        return [schema.TensorMapT(name.encode(), int(i)) for name, i in zip(names, indices, strict=True)]

    outputs = entries(output_names, graph.outputs)
    model.signatureDefs = [
        schema.SignatureDefT(entries(input_names, graph.inputs), outputs, SIGNATURE.encode(), 0)
    ]


def operator_index(model: Any, code: int) -> int:
    """The place of a built-in operator among the model's codes, where it is added if need be."""
    model.operatorCodes = model.operatorCodes or []
    known = [max(entry.builtinCode, entry.deprecatedBuiltinCode) for entry in model.operatorCodes]
    if code not in known:
        model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, 1, code))
    return [*known, code].index(code)


def _copy(model: Any, graph: Any, index: int) -> int:
    graph.tensors.append(copy.copy(graph.tensors[index]))
    graph.tensors[-1].buffer = 0
    operator = schema.OperatorT(operator_index(model, schema.BuiltinOperator.CONCATENATION))
    operator.inputs, operator.outputs = [index], [len(graph.tensors) - 1]
    operator.builtinOptionsType = schema.BuiltinOptions.ConcatenationOptions
    operator.builtinOptions = schema.ConcatenationOptionsT()
    graph.operators = [*(graph.operators or ()), operator]
    return len(graph.tensors) - 1


def set_metadata(model: Any, metadata: Mapping[str, Any]) -> None:
    set_entry(model, _METADATA, json.dumps(metadata).encode())


def metadata_of(content: bytes) -> dict[str, Any]:
    return json.loads(entry_of(content, _METADATA) or "{}")


def set_entry(model: Any, name: bytes, data: bytes) -> None:
    model.buffers.append(schema.BufferT(np.frombuffer(data, np.uint8)))
    others = [entry for entry in model.metadata or () if entry.name != name]
    model.metadata = [*others, schema.MetadataT(name, len(model.buffers) - 1)]


def entry_of(content: bytes, name: bytes) -> bytes:
    """What the file's metadata holds under `name`, if anything."""
    model = schema.Model.GetRootAs(content)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == name:
            return model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
    return b""


def operator_names(model: Any) -> list[str]:
    """The name of each of the model's operator codes."""
    return [
        code.customCode.decode()
        if code.customCode
        else _OPERATOR_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        for code in model.operatorCodes or ()
    ]
