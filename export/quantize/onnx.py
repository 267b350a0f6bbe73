"""Stores a float ONNX file's weights in 8 bits."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from kseq.export.onnx.converter import nodes_of
from kseq.export.quantize import rounding

_SMALLEST = 32


def with_int8_weights(content: bytes, spare_narrow: bool) -> bytes:
    """ONNX Runtime multiplies in int8 for LSTM and MatMul. It has no such GRU, RNN or fast convolution."""
    from onnxruntime.quantization import quantize_dynamic  # Only the converter's process needs it.

    model = onnx.load_from_string(content)
    _move_weights_into_loops(model.graph)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["LSTM", "MatMul", "Gather"],
            per_channel=True,
            reduce_range=True,  # Processors without VNNI overflow on full 8-bit weights.
            extra_options={"EnableSubgraph": True},
        )
        model = onnx.load(path)
    for graph in model.graph, *_bodies(nodes_of(model.graph)):
        _shrink_the_rest(graph)
    return model.SerializeToString()


def _bodies(nodes: Iterable[Any]) -> list[Any]:
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def _move_weights_into_loops(graph: Any) -> None:
    """The quantizer sees only the weights that a body holds itself."""
    bodies = _bodies(graph.node)
    read_here = {name for node in graph.node for name in node.input}
    read_inside = [{name for node in nodes_of(body) for name in node.input} for body in bodies]
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        readers = [body for body, names in zip(bodies, read_inside, strict=True) if tensor.name in names]
        if len(tensor.dims) > 1 and len(readers) == 1 and tensor.name not in read_here:
            readers[0].initializer.append(tensor)
            del graph.initializer[index]
    for body in bodies:
        _move_weights_into_loops(body)


def _shrink_the_rest(graph: Any) -> None:
    """The runtime widens these once, on loading: they are a quarter the size, and as fast as float."""
    nodes, initializers = [], []
    for tensor in graph.initializer:
        weights, name = numpy_helper.to_array(tensor), tensor.name
        if weights.dtype != "float32" or weights.size < _SMALLEST or weights.size in weights.shape:
            initializers.append(tensor)
            continue
        rows: Any = rounding.quantized(weights.reshape(-1, weights.shape[-1]), 0)
        initializers += [
            numpy_helper.from_array(rows.data.reshape(weights.shape), f"{name}/int8"),
            numpy_helper.from_array(rows.grid.scale.reshape(*weights.shape[:-1], 1), f"{name}/scale"),
        ]
        nodes += [
            helper.make_node("Cast", [f"{name}/int8"], [f"{name}/steps"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}/steps", f"{name}/scale"], [name]),
        ]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    graph.CopyFrom(
        helper.make_graph(
            graph.node, graph.name, graph.input, graph.output, initializers, value_info=graph.value_info
        )
    )
