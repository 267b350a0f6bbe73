"""All that kseq uses of tf2onnx's private names. Only the converter's process imports this."""

from typing import Any

from tf2onnx import optimizer
from tf2onnx.optimizer.transpose_optimizer import TransposeOptimizer, invert_perm


class _Transposes(TransposeOptimizer):
    def _mul_handler(self, trans: Any, node: Any) -> bool:
        """tf2onnx moves a transposition past `x * x` but keeps the product's shape, and reshapes by that."""
        graph, is_square = node.graph, node.input[0] == node.input[1]
        shape = graph.get_shape(node.output[0])
        moved = super()._mul_handler(trans, node)
        if moved and is_square and shape:
            graph.set_shape(node.output[0], [shape[i] for i in invert_perm(trans.get_attr_value("perm"))])
        return moved


def optimized(graph: Any) -> Any:
    passes = optimizer._get_optimizers() | {"optimize_transpose": _Transposes}
    return optimizer.optimize_graph(graph, catch_errors=False, optimizers=passes)
