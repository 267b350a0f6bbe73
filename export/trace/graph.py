"""A traced model with its weights frozen in, in a form that can be sent to another process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kseq.base.ports import Port
from kseq.private.tensorflow import convert_variables_to_constants_v2, drop_runtime_hints, graph_nodes


@dataclass(frozen=True)
class Graph:
    serialized: bytes
    inputs: list[Port]
    outputs: list[Port]
    input_tensors: list[str]  # The ports' names within the graph, where users' names might not be allowed.
    output_tensors: list[str]

    @property
    def definition(self) -> Any:
        return tf.compat.v1.GraphDef.FromString(self.serialized)


def dtype_in_file(value: Any) -> str:
    dtype = tf.as_dtype(value.dtype)
    return "float32" if dtype.is_floating else dtype.name


def sizes_of(value: Any) -> list[Any]:
    """An int for each axis of known size, and a tensor for each other."""
    return [tf.shape(value)[axis] if size is None else size for axis, size in enumerate(value.shape)]


def freeze(function: Callable[[dict[str, Any]], Mapping[str, Any]], inputs: Sequence[Port]) -> Graph:
    """Traces a function from named tensors to named tensors."""
    outputs: list[Port] = []

    def flat(*tensors: Any) -> list[Any]:
        named = function({port.name: tensor for port, tensor in zip(inputs, tensors, strict=True)})
        outputs[:] = [Port(name, tuple(x.shape.as_list()), x.dtype.name) for name, x in named.items()]
        return list(named.values())

    specs = [tf.TensorSpec(port.shape, port.dtype, f"kseq_input_{i}") for i, port in enumerate(inputs)]
    traced = tf.function(flat, autograph=False).get_concrete_function(*specs)
    if any(value.dtype == tf.resource for value in traced.captured_inputs):  # Variables that are not Keras's.
        traced = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    definition = traced.graph.as_graph_def(add_shapes=True)
    captured = {placeholder.op.name: value for value, placeholder in traced.graph.captures}
    for node in definition.node:
        if node.name in captured:
            node.op = "Const"
            node.attr.clear()
            node.attr["dtype"].type = captured[node.name].dtype.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(captured[node.name]))
    drop_runtime_hints([*graph_nodes(definition), *definition.library.function])
    return Graph(
        definition.SerializeToString(),
        list(inputs),
        outputs,
        [tensor.name for tensor in traced.inputs[: len(inputs)]],
        [tensor.name for tensor in traced.outputs],
    )
