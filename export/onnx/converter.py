"""From a traced graph to an ONNX file in float, by way of tf2onnx."""

import json
from collections.abc import Mapping
from typing import Any

import onnx
import tensorflow as tf

from kseq.export.errors import ExportError
from kseq.export.onnx import loop
from kseq.export.onnx.graphs import guard_recurrences, nodes_of, share_with_branches, tidy_loops
from kseq.export.runtime.worker import isolated
from kseq.export.trace import substitutes
from kseq.export.trace.graph import Graph
from kseq.export.trace.subject import Subject
from kseq.private.tensorflow import forget_shapes, graph_nodes

OPSET = 18
# TensorFlow's optimizer regroups chains of these to broadcast less, and leaves them their old shapes.
_REGROUPED = "Add", "AddV2", "Sub", "Mul", "RealDiv"


def build(subject: Subject) -> bytes:
    # ONNX Runtime's recurrences need no shortcut. Working out the sizes for strides and delays does.
    chunked = subject.chunked
    has_shortcut = bool(chunked and not subject.length and (chunked.warms_up or chunked.block > 1))
    graph = subject.trace(loop.run, has_shortcut=has_shortcut)
    if shared := {port.name for port in graph.inputs} & {port.name for port in graph.outputs}:
        raise ExportError(
            f"In ONNX an input and an output cannot share a name, as {sorted(shared)} do. Rename one."
        )
    return isolated(_convert, graph, subject.metadata)


def _convert(graph: Graph, metadata: Mapping[str, Any]) -> bytes:
    from tf2onnx import tf_loader, tfonnx  # Only the converter's process needs it.

    from kseq.private.tf2onnx import optimized

    tensors, ports = graph.input_tensors + graph.output_tensors, graph.inputs + graph.outputs
    definition = graph.definition
    substitutes.substitute(definition, substitutes.FOR_ONNX)
    with tf.Graph().as_default():
        definition = tf_loader.tf_optimize(graph.input_tensors, graph.output_tensors, definition)
    for function in definition.library.function:
        _part_results(function)
    forget_shapes(node for node in graph_nodes(definition) if node.op in _REGROUPED)
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(definition, name="")
        converted = tfonnx.process_tf_graph(
            imported,
            opset=OPSET,
            input_names=graph.input_tensors,
            output_names=graph.output_tensors,
            custom_op_handlers={loop.MARKER: (loop.place_operator, [])},
            custom_rewriter=[_keep_selections],
            tensors_to_rename={tensor: port.name for tensor, port in zip(tensors, ports, strict=True)},
        )
        model = optimized(converted).make_model("")
    missing = {
        node.op_type: node.name
        for node in nodes_of(model.graph)
        if not onnx.defs.has(node.op_type, OPSET, node.domain)
    }
    if missing:
        places = ", ".join(f"{kind} (in {place})" for kind, place in missing.items())
        raise ExportError(f"ONNX has no operator for {places}. Write that layer with other operations.")
    guard_recurrences(model.graph)
    tidy_loops(model.graph)
    share_with_branches(model.graph)
    _declare_shapes(model, graph)
    model.producer_name, model.producer_version = "kseq", metadata["kseq"]
    onnx.helper.set_model_props(model, {"kseq": json.dumps(metadata)})
    return model.SerializeToString()


def _part_results(function: Any) -> None:
    """tf2onnx fails on a branch that gives one tensor twice."""
    given = set()
    for result in function.signature.output_arg:
        if (source := function.ret[result.name]) in given:
            copy = function.node_def.add(name=f"{result.name}_again", op="Identity", input=[source])
            copy.attr["T"].type = result.type
            function.ret[result.name] = f"{copy.name}:output:0"
        given.add(source)


def _keep_selections(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx would weigh the branches by 0 and 1, and let through a NaN or infinity that is not chosen."""
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) == onnx.TensorProto.FLOAT:
            node.set_attr("handles_nan", True)
    return nodes


def _declare_shapes(model: Any, graph: Graph) -> None:
    """Runtimes take sizes of one name to be equal, so only the inputs' batch shares one."""
    for values, ports in (model.graph.input, graph.inputs), (model.graph.output, graph.outputs):
        for value, port in zip(values, ports, strict=True):
            names = [f"{port.name}_axis_{axis}" for axis in range(len(port.shape))]
            names[:1] = ["batch"] if port in graph.inputs else names[:1]
            shape = [names[axis] if size is None else size for axis, size in enumerate(port.shape)]
            value.CopyFrom(
                onnx.helper.make_tensor_value_info(port.name, value.type.tensor_type.elem_type, shape)
            )
