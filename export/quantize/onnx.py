"""Stores a float ONNX file's weights in 8 bits."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from kseq.export.onnx.graphs import bodies_of, copy_into_branches, nodes_of, share_with_branches, sort_nodes
from kseq.export.quantize import rounding
from kseq.export.trace import spectra


def with_int8_weights(content: bytes, sparing: rounding.Sparing) -> bytes:
    """ONNX Runtime multiplies in int8 for LSTM and MatMul. It has no such GRU, RNN or fast convolution."""
    from onnxruntime.quantization import quantize_dynamic  # Only the converter's process needs it.

    model = onnx.load_from_string(content)
    transforms = [node for node in nodes_of(model.graph) if spectra.is_exact(node.name)]
    exact = {name for node in transforms for name in node.input}
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer if tensor.name not in exact}
    is_worth = rounding.worth_rounding(shapes.values(), sparing)
    spared = {
        name for name, shape in shapes.items() if any(sparing) and len(shape) > 1 and not is_worth(shape)
    }
    excluded = [
        *(node.name for node in transforms),
        *_lookups_in_tied_tables(model.graph),
        *(node.name for node in nodes_of(model.graph) if spared.intersection(node.input[:2])),
    ]
    copy_into_branches(model.graph)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["LSTM", "MatMul", "Gather"],
            nodes_to_exclude=excluded,
            per_channel=True,
            reduce_range=True,  # Processors without VNNI overflow on full 8-bit weights.
            extra_options={"EnableSubgraph": True},
        )
        model = onnx.load(path)
    share_with_branches(model.graph)
    _shrink_the_rest(model.graph, is_worth, exact)
    sort_nodes(model.graph)  # The quantizer's order overlooks what loops read from outside.
    return model.SerializeToString()


def _lookups_in_tied_tables(graph: Any) -> list[str]:
    """The quantizer would give each a table of its own, beside the one that the other readers keep."""
    nodes = list(nodes_of(graph))
    shared = {name for node in nodes if node.op_type != "Gather" for name in node.input}
    return [node.name for node in nodes if node.op_type == "Gather" and node.input[0] in shared]


def _shrink_the_rest(graph: Any, is_worth: Callable[[Any], bool], exact: set[str]) -> None:
    """The runtime widens these once, on loading: they are a quarter the size, and as fast as float.

    That is done outside any loop. Inside one, OpenVINO fuses it into a product of the wrong shape.
    """
    taken = {}
    for owner in graph, *bodies_of(nodes_of(graph)):
        for index, tensor in reversed(list(enumerate(owner.initializer))):
            weights = numpy_helper.to_array(tensor)
            if weights.dtype == "float32" and is_worth(weights.shape) and tensor.name not in exact:
                taken[tensor.name] = weights
                del owner.initializer[index]
    for name, weights in taken.items():
        rows: Any = rounding.quantized(weights.reshape(-1, weights.shape[-1]), 0)
        graph.initializer.append(numpy_helper.from_array(rows.data.reshape(weights.shape), f"{name}/int8"))
        scales = rows.grid.scale.reshape(*weights.shape[:-1], 1)
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scale"))
        graph.node.append(
            helper.make_node("Cast", [f"{name}/int8"], [f"{name}/steps"], to=onnx.TensorProto.FLOAT)
        )
        graph.node.append(helper.make_node("Mul", [f"{name}/steps", f"{name}/scale"], [name]))
