"""From a traced graph to a TFLite file in float, of built-in operators only."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from kseq.export.errors import ExportError, ToolFailure
from kseq.export.network import flatbuffer, ir
from kseq.export.runtime.worker import isolated
from kseq.export.tflite import loop
from kseq.export.trace import spectra, substitutes
from kseq.export.trace.graph import Graph
from kseq.export.trace.subject import Subject
from kseq.private.tensorflow import ConverterError, convert_graphdef, graph_nodes

_PRODUCTS = "FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D"


def build(subject: Subject) -> bytes:
    return convert(
        subject.trace(loop.looped, has_shortcut=subject.streaming and not subject.length), subject.metadata
    )


def convert(graph: Graph, metadata: Mapping[str, Any] | None = None) -> bytes:
    """The file's inputs and outputs have the graph's names and order."""
    return isolated(_convert, graph, metadata)


def _convert(graph: Graph, metadata: Mapping[str, Any] | None) -> bytes:
    definition = graph.definition
    substitutes.substitute(definition, substitutes.FOR_TFLITE)
    for node in graph_nodes(definition):
        if node.op == "EnsureShape":  # It has done its work, and TFLite has no such operator.
            node.op = "Identity"
            del node.attr["shape"]
    _without_products_with_zero(definition.node, "")
    for function in definition.library.function:
        _without_products_with_zero(function.node_def, ":y:0")
    inputs = [
        tf.TensorSpec(port.shape, port.dtype, name.removesuffix(":0"))
        for port, name in zip(graph.inputs, graph.input_tensors, strict=True)
    ]
    outputs = [tf.TensorSpec(None, name=name.removesuffix(":0")) for name in graph.output_tensors]
    try:
        content = convert_graphdef(
            definition,
            inputs,
            outputs,
            target_ops={tf.lite.OpsSet.TFLITE_BUILTINS},
            enable_dynamic_update_slice=True,
            guarantee_all_funcs_one_use=True,
        )
    except ConverterError as error:
        raise _explained(str(error)) from error
    model = flatbuffer.read(content)
    for subgraph in model.subgraphs:
        _drop_names(model, subgraph)
    flatbuffer.sign(model, [port.name for port in graph.inputs], [port.name for port in graph.outputs])
    if metadata is not None:
        flatbuffer.set_metadata(model, metadata)
    return flatbuffer.write(model)


def _drop_names(model: Any, subgraph: Any) -> None:
    """They grow with each fusion, to more than the weights. Only the bases of transforms get a mark."""
    tensors, names, exact = subgraph.tensors, flatbuffer.operator_names(model), set()
    for operator in subgraph.operators or ():
        if names[operator.opcodeIndex] in _PRODUCTS:
            # A fusion may rename the weights, the result or both.
            weights, result = tensors[operator.inputs[1]], tensors[operator.outputs[0]]
            is_constant = ir.tensor_data(model, weights) is not None
            if is_constant and spectra.is_exact(*(x.name.decode() for x in (weights, result))):
                exact.add(operator.inputs[1])
    for index, tensor in enumerate(tensors):
        tensor.name = ir.EXACT if index in exact else None


def _without_products_with_zero(nodes: Any, suffix: str) -> None:
    """The converter folds `0 * x` to a constant, which is empty if a size of `x` is free."""
    products = [node for node in nodes if node.op == "Mul" and node.attr["T"].type == tf.float32]
    factors = {name.partition(":")[0] for node in products for name in node.input}
    constants = (node for node in nodes if node.op == "Const" and node.name in factors)
    zeros = {node.name for node in constants if not tf.make_ndarray(node.attr["value"].tensor).any()}
    for node in products:
        others = [place for place, name in enumerate(node.input[:2]) if name.partition(":")[0] not in zeros]
        if len(others) == 1:
            blank = nodes.add(name=f"{node.name}/zeros", op="ZerosLike", input=[node.input[others[0]]])
            blank.attr["T"].CopyFrom(node.attr["T"])
            node.op, node.input[others[0]] = "AddV2", blank.name + suffix


def _explained(message: str) -> ExportError:
    missing = dict(re.findall(r"loc\((?:fused\[\"\w+:\", )?\"([^\"]*)\".*?'tf\.(\w+)' op", message))
    if not missing:
        return ToolFailure("TFLite's converter failed")
    places = ", ".join(f"{kind} (in {place})" for place, kind in list(missing.items())[:5])
    return ExportError(
        f"TFLite has no built-in operator for {places}. Write that layer with other operations."
    )
