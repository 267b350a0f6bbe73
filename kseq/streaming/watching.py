"""Notes what each layer of a model takes and gives, so that a refusal can name the one at fault."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras

from kseq.base.trees import Tensor
from kseq.base.walking import layer_paths
from kseq.layers.recurrent import Recurrent
from kseq.private.keras import ANY_CALL
from kseq.private.patching import redirect

# What happens inside these is not along the model's time axis, or is rerouted as a whole.
_OPAQUE = Recurrent, keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed


class Observed(NamedTuple):
    operation: Any
    inputs: list[Tensor]
    outputs: list[Tensor] | None  # None if it raised.


@contextlib.contextmanager
def watching(
    model: Any, enter: Callable[[str, Any], None] = lambda *_: None
) -> Iterator[dict[tuple[str, int], Observed]]:
    """Gives the calls within this block in the order that they end, by the layer's path and their count.

    `enter(path, layer)` is told each time that a layer starts, or goes on after one inside it.
    """
    calls: dict[tuple[str, int], Observed] = {}
    counts: Counter[str] = Counter()
    callers, trail, paths = [model], [model.name], layer_paths(model)

    def record(original: Any, operation: Any, *args: Any, **kwargs: Any) -> Any:
        named = isinstance(operation, keras.layers.Layer) or isinstance(callers[-1], keras.Model)
        if not named or any(isinstance(caller, _OPAQUE) for caller in callers):
            return original(operation, *args, **kwargs)
        # An operation that a subclassed model makes anew in each call has another name each time.
        is_layer = isinstance(operation, keras.layers.Layer)
        path = paths.get(id(operation), operation.name) if is_layer else type(operation).__name__.lower()
        counts[path] += 1
        key, outputs = (path, counts[path]), None
        callers.append(operation)
        trail.append(path)
        enter(path, operation)
        try:
            _require_a_whole_window(operation, path, _tensors(args))
            result = original(operation, *args, **kwargs)
            outputs = _tensors(result)
            return result
        finally:
            del callers[-1], trail[-1]
            enter(trail[-1], callers[-1])
            calls[key] = Observed(operation, _tensors(args), outputs)

    with redirect({ANY_CALL: record}):
        yield calls


def layer_outputs(calls: Mapping[tuple[str, int], Observed]) -> dict[str, Any]:
    """Each tensor that a layer gave, under a name that starts with the layer's path and a `#`."""
    return {
        f"{path}#{count}.{index}": tensor
        for (path, count), call in calls.items()
        for index, tensor in enumerate(call.outputs or ())
    }


def _require_a_whole_window(operation: Any, path: str, inputs: list[Tensor]) -> None:
    """On less, TensorFlow logs an error, or with oneDNN gives steps that hold anything."""
    if isinstance(operation, keras.layers.STFTSpectrogram) and operation.padding == "valid":
        length = inputs[0].shape[1 if operation.data_format == "channels_last" else 2]
        if length is not None and length < operation.frame_length:
            raise ValueError(f"The layer {path!r} leaves nothing of {length} samples.")
    has_window = hasattr(operation, "kernel_size") or hasattr(operation, "pool_size")
    if has_window and type(operation).__module__.startswith("keras.") and not isinstance(operation, _OPAQUE):
        shape = tuple(inputs[0].shape) if inputs else (None, None)
        if None not in shape[1:] and 0 in operation.compute_output_shape(shape)[1:]:
            raise ValueError(f"The layer {path!r} leaves nothing of an input of shape {shape}.")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(tree) if keras.ops.is_tensor(leaf)]
