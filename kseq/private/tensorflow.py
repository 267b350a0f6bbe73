"""All that kseq uses of TensorFlow's private names, and all its patches of TensorFlow.

tests/test_private.py checks that each name still exists.
"""

import dataclasses
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import (
    call_module,
    call_module_disable_check_platform,
    dynamic_update_slice,
    optimization_barrier,
)
from tensorflow.lite.python.convert import ConverterError, convert_graphdef
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.eager.record import could_possibly_record, should_record_backprop
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.saved_model.save_context import in_save_context

from kseq.private.keras import EXPORTER
from kseq.private.patching import defined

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


def inside_xla() -> bool:
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def tracing_for_a_file() -> bool:
    if tf.executing_eagerly():
        return False
    # These exporters trace a model before TensorFlow's saving begins, and set no flag while they do.
    exporters = EXPORTER, "tensorflow.lite.", "tf2onnx."
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return in_save_context() or any(name.startswith(exporters) for name in callers)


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
