"""A traced model with its weights frozen in, in a form that can be sent to another process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from kseq.ports import Port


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


def nodes_of(definition: Any) -> list[Any]:
    return [
        *definition.node,
        *(node for function in definition.library.function for node in function.node_def),
    ]


def freeze(function: Callable[[dict[str, Any]], Mapping[str, Any]], inputs: Sequence[Port]) -> Graph:
    """Traces a function from named tensors to named tensors."""
    outputs: list[Port] = []

    def flat(*tensors: Any) -> list[Any]:
        named = function({port.name: tensor for port, tensor in zip(inputs, tensors, strict=True)})
        outputs[:] = [Port(name, tuple(x.shape.as_list()), x.dtype.name) for name, x in named.items()]
        return list(named.values())

    specs = [tf.TensorSpec(port.shape, port.dtype, f"kseq_input_{i}") for i, port in enumerate(inputs)]
    traced = tf.function(flat, autograph=False).get_concrete_function(*specs)
    if traced.captured_inputs:  # Tensors and variables that are not Keras's.
        traced = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    definition = traced.graph.as_graph_def(add_shapes=True)
    for node in nodes_of(definition):
        node.attr.pop("_lower_using_switch_merge", None)  # Converters need loops and branches whole.
    return Graph(
        definition.SerializeToString(),
        list(inputs),
        outputs,
        [tensor.name for tensor in traced.inputs],
        [tensor.name for tensor in traced.outputs],
    )
