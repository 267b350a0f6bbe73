"""All that kseq uses of Keras's private names, and all its patches of Keras.

tests/test_private.py checks that each name still exists. A patch holds on one thread, within `redirect`.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.models.functional import Functional
from keras.src.utils import python_utils
from keras.src.utils.tracking import DotNotTrackScope

from kseq.private.patching import Replacements, defined

__all__ = ["Functional", "get_keras_mask", "set_keras_mask"]

EXPORTER = "keras.src.export."  # The modules in which `model.export` traces
_SCOPE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.>-]*")  # What TensorFlow allows within a graph


# Layers.


def layers_in(layer: Any, kind: Any = object) -> list[Any]:
    """`layer` and all layers below it, each once, that are of some `kind`. A cell need not be a layer."""
    found = layer._flatten_layers() if isinstance(layer, keras.layers.Layer) else []
    return [each for each in found if isinstance(each, kind)]


def children(layer: Any) -> list[Any]:
    """The layers directly inside `layer`, without the functional model that a Sequential one keeps."""
    return [inner for inner in layer._layers if inner is not getattr(layer, "_functional", None)]


def built_shape(layer: Any) -> Any:
    """The shape, or the tree of them, of the first argument that a layer was built for. None if unknown."""
    return next(iter((layer._build_shapes_dict or {}).values()), None)


def seeds_of(layer: Any) -> list[Any]:
    """The variables that move on when the layer itself draws a random number."""
    return [generator.state for generator in layer._seed_generators]


def own_variable_count(layer: Any) -> int:
    return len(layer._trainable_variables) + len(layer._non_trainable_variables)


def show_to_checkpoints(layer: Any, part: Any, key: str) -> None:
    """TensorFlow's checkpoints and SavedModels find attributes, but nothing in a list or a store."""
    if keras.backend.backend() == "tensorflow":
        with DotNotTrackScope():  # Or Keras would take a carried state for a weight.
            layer._track_trackable(part, f"kseq_{key}")


def set_own_trainable(layer: Any, trainable: bool) -> None:
    """The public setter would overwrite that of each layer inside."""
    layer._trainable = trainable


def never_autocast(variable: Any) -> None:
    variable._autocast = False


def lambda_output_shape(layer: Any) -> Any:
    return layer._output_shape


def is_saving_a_file() -> bool:
    return global_state.get_global_attribute("shared_objects/id_to_config_map") is not None


def share_of_loss(model: Any, loss: Any) -> Any:
    """Divides a loss among a strategy's replicas."""
    return model._aggregate_additional_loss(loss)


def inner_scope(values: Sequence[tuple[Any, Any]]) -> Any:
    """A `StatelessScope` in which other variables keep the values that the scope around it gives them."""
    scope, outer = keras.StatelessScope(values, initialize_variables=False), get_stateless_scope()
    scope.state_mapping = (outer.state_mapping if outer else {}) | scope.state_mapping
    return scope


def is_unseeded_draw(error: Exception) -> bool:
    return "[JAX RNG]" in str(error)


# Graphs of layers.


def graph_of(layer: Any) -> Any:
    """The functional model behind a functional or Sequential one. None if there is none, or none yet."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, Functional) else None


def run_functional(model: Any, inputs: Any, call: Callable[..., Any]) -> Any:
    return model._run_through_graph(inputs, operation_fn=lambda operation: operation, call_fn=call)


def is_optional(symbolic_input: Any) -> bool:
    return getattr(symbolic_input._keras_history.operation, "optional", False)


def saved_name(symbolic_input: Any) -> str:
    """The name that an input has once its model is saved and loaded."""
    return symbolic_input._keras_history.operation.name


def calls_after(symbolic: Any) -> list[tuple[Any, list[Any], list[Any]]]:
    """Each operation that reads an output of the one that made `symbolic`, with its inputs and outputs."""
    nodes = symbolic._keras_history.operation._outbound_nodes
    return [(node.operation, node.input_tensors, node.outputs) for node in nodes]


def trace_symbolically(function: Callable[..., Any], inputs: Any) -> None:
    backend.compute_output_spec(function, inputs)


# Patches. A replacement takes the original and then its arguments.

ANY_CALL = keras.Operation, "__call__"
RNN_CALL = keras.layers.RNN, "call"
TIME_DISTRIBUTED_CALL = keras.layers.TimeDistributed, "call"
DUMP_LAMBDA, LOAD_LAMBDA = (python_utils, "func_dump"), (python_utils, "func_load")
_NUMPY = getattr(backend, "ops", backend).numpy  # Keras 3.16 moved it.
ARGMAX, ARGMIN = (_NUMPY, "argmax"), (_NUMPY, "argmin")
PAD, RESIZE = (_NUMPY, "pad"), (getattr(backend, "ops", backend).image, "resize")
_NN = getattr(backend, "ops", backend).nn
CONVOLUTIONS = [(_NN, name) for name in ("conv", "depthwise_conv", "separable_conv")]
CONV_TRANSPOSE, MAX_POOL, AVERAGE_POOL = (
    (_NN, name) for name in ("conv_transpose", "max_pool", "average_pool")
)
_MATH = getattr(backend, "ops", backend).math
FRAMING, STFT, ISTFT = ((_MATH, name) for name in ("extract_sequences", "stft", "istft"))
FFT, FFT2, RFFT, IRFFT = ((_MATH, name) for name in ("fft", "fft2", "rfft", "irfft"))
MEL_SPECTROGRAM_CALL = keras.layers.MelSpectrogram, "call"
MEL_FILTERS = keras.layers.MelSpectrogram, "linear_to_mel_weight_matrix"
STFT_SPECTROGRAM_CALL = keras.layers.STFTSpectrogram, "call"


def without_cudnn() -> Replacements:
    """Keeps Keras's layers on their own generic loop, on a machine with a GPU too."""
    fused = [name for name in vars(keras.layers.Bidirectional) if name.startswith("_can_attempt_fused")]

    def generic(original: Any, *args: Any, **kwargs: Any) -> Any:
        return keras.layers.RNN.inner_loop(*args, **kwargs)

    return {(keras.layers.Bidirectional, name): lambda *_, **__: False for name in fused} | {
        (kind, "inner_loop"): generic for kind in (keras.layers.LSTM, keras.layers.GRU)
    }


def fewer_checks() -> Replacements:
    """Lets a model that declares a fixed length take another, and a layer of any name be traced."""

    def check(original: Any, layer: Any, *args: Any) -> None:
        if not isinstance(layer, keras.Model):
            original(layer, *args)

    def scope(original: Any, layer: Any) -> Any:
        return original(layer) if _SCOPE_NAME.fullmatch(layer.name) else contextlib.nullcontext()

    return {
        (keras.layers.Layer, "_assert_input_compatibility"): check,
        (keras.layers.Layer, "_open_name_scope"): scope,
    }


def all_in_float32() -> Replacements:
    """Every policy, variable and symbolic tensor of another float type says that it is float32."""

    def widened(original: Any, owner: Any) -> Any:
        dtype = original(owner)
        return "float32" if dtype in ("float16", "bfloat16", "float64") else dtype

    dtypes = [(keras.DTypePolicy, name) for name in ("compute_dtype", "variable_dtype")]
    dtypes += [defined(kind, "dtype") for kind in (keras.Variable, keras.KerasTensor)]
    return dict.fromkeys(dtypes, widened)
