"""All that kseq uses of TensorFlow's private names, and all its patches of TensorFlow.

tests/test_private.py checks that each name still exists.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import (
    call_module,
    call_module_disable_check_platform,
    dynamic_update_slice,
    optimization_barrier,
)
from tensorflow.lite.python.convert import ConverterError, convert_graphdef
from tensorflow.python.distribute.mirrored_run import _MirroredReplicaThread
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.eager.record import could_possibly_record, should_record_backprop
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.op_callbacks import add_op_callback, remove_op_callback
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.pywrap_tfe import (
    TFE_Py_TapeSetIsStopped,
    TFE_Py_TapeSetRestartOnThread,
    TFE_Py_TapeSetStopOnThread,
)
from tensorflow.python.saved_model.save_context import in_save_context

from kseq.private.keras import EXPORTER
from kseq.private.patching import defined, is_called_from

__all__ = [
    "ConverterError",
    "call_module",
    "call_module_disable_check_platform",
    "convert_graphdef",
    "convert_variables_to_constants_v2",
    "could_possibly_record",
    "dynamic_update_slice",
    "optimization_barrier",
    "should_record_backprop",
]

INDEXING = defined(tf.Tensor, "__getitem__")
# The attributes of an operation that differ between two traces of the same function.
NAMES_OF_A_TRACE = "_gradient_op_type", "_user_specified_name", "_class"


def inside_xla() -> bool:
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def tracing_for_a_file() -> bool:
    # These exporters trace a model before TensorFlow's saving begins, and set no flag while they do.
    exporters = EXPORTER, "tensorflow.lite.", "tf2onnx."
    return not tf.executing_eagerly() and (in_save_context() or is_called_from(*exporters))


def on_replica_thread() -> bool:
    return isinstance(threading.current_thread(), _MirroredReplicaThread)


def has_tangent(tensors: Sequence[Any]) -> bool:
    """Whether a forward-mode accumulator follows any of the tensors or variables."""
    return could_possibly_record() and bool(pack_tangents(list(map(tf.convert_to_tensor, tensors))).tangents)


def is_watched(tensors: Sequence[Any]) -> bool:
    return should_record_backprop(tensors) or has_tangent(tensors)


@contextlib.contextmanager
def own_tape(persistent: bool = False) -> Iterator[tf.GradientTape]:
    """A tape that records even where `tf.init_scope` has paused them all. It would give zeros there."""
    paused = TFE_Py_TapeSetIsStopped()
    TFE_Py_TapeSetRestartOnThread()
    try:
        with tf.GradientTape(persistent, watch_accessed_variables=False) as tape:
            yield tape
    finally:
        if paused:
            TFE_Py_TapeSetStopOnThread()


@contextlib.contextmanager
def logging_operations() -> Iterator[list[Any]]:
    """Gives a list of the type, inputs, attributes and outputs of each eager operation on this thread."""
    log: list[Any] = []

    def note(*operation: Any, **_: Any) -> None:
        log.append(operation[:4])

    add_op_callback(note)
    try:
        yield log
    finally:
        remove_op_callback(note)


def parts_of_operation(op: tf.Operation) -> dict[str, list[Any]]:
    """The graphs of the functions that an operation calls, by the attribute that names them."""
    attributes = op.node_def.attr.items()
    named = {key: [v.func] if v.HasField("func") else v.list.func for key, v in attributes}
    return {key: [op.graph._get_function(f.name).graph for f in each] for key, each in named.items() if each}


def rewrite_serialized_graphs(rewrite: Callable[[Any], None]) -> None:
    """From now on `rewrite` edits each GraphDef that Python makes of a graph, to freeze or to save it."""
    original = tf.Graph._as_graph_def

    @functools.wraps(original)
    def as_graph_def(*args: Any, **kwargs: Any) -> Any:
        definition, version = original(*args, **kwargs)
        rewrite(definition)
        return definition, version

    tf.Graph._as_graph_def = as_graph_def


def eager_device_type() -> str | None:
    """What the innermost `tf.device` block outside any graph names."""
    return context().device_spec.device_type


def run_eagerly(operation: str, inputs: Sequence[Any], outputs: int, attributes: tuple[Any, ...]) -> Any:
    """Runs an operation that has no Python wrapper. `attributes` alternate names and values."""
    return execute(operation.encode(), outputs, list(inputs), attributes, context())


def flat_call(concrete: Any) -> Callable[[list[Any]], Any]:
    """The public call spends longer on matching its arguments than a small model spends on a frame."""
    captured = concrete.captured_inputs
    return lambda tensors: concrete._call_flat(tensors, captured)


def mark_stateless(concrete: Any) -> None:
    """Lets a graph prune a call of this function whose results nothing reads."""
    atomic = concrete._inference_function
    atomic._call_options = dataclasses.replace(atomic.call_options, is_stateful=False)


def drop_runtime_hints(nodes_and_functions: Iterable[Any]) -> None:
    """Converters need loops and branches whole, and other functions inlined."""
    for part in nodes_and_functions:
        for hint in "_lower_using_switch_merge", "_XlaMustCompile", "_noinline":
            part.attr.pop(hint, None)


def forget_shapes(nodes: Iterable[Any]) -> None:
    """They are inferred again when the graph is imported."""
    for node in nodes:
        node.attr.pop("_output_shapes", None)


def graph_nodes(definition: Any) -> list[Any]:
    return [
        *definition.node,
        *(node for function in definition.library.function for node in function.node_def),
    ]
