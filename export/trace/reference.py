"""What the user's own model computes, called plainly on whole sequences: the standard for its files."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kseq.base.ports import Arrays, in_groups, name_outputs
from kseq.base.walking import any_layer_has, arguments_of, call_for_inference, is_half_precision, layer_paths
from kseq.engine.backend import backend
from kseq.export.errors import ExportError, as_export_error
from kseq.export.trace.graph import dtype_in_file
from kseq.layers import reset_states
from kseq.private.keras import (
    CONV_TRANSPOSE,
    all_in_float32,
    fewer_checks,
    layers_in,
    seeds_of,
    without_cudnn,
)
from kseq.private.patching import redirect
from kseq.streaming.framing import spread_frames
from kseq.streaming.inputs import ModelInputs
from kseq.streaming.timing.plan import Chunked
from kseq.streaming.watching import layer_outputs, watching

# On TensorFlow a step of a Keras layer takes milliseconds. After so many, it is run as `predict` runs it.
_MOST_EAGER_STEPS = 256
_WIDE_STRIDE, _MOST_SLOW_FRAMES = 16, 16


class Reference:
    """Runs batches of any size from the model's initial state, and leaves the model as it was.

    For a streaming file that takes `block` frames at a time, it gives just the frames that the file gives.

    Attributes:
        compiles: Whether each new shape of the inputs costs a compilation.
    """

    def __init__(self, inputs: ModelInputs, chunked: Chunked | None, block: int) -> None:
        self._chunked, self._block = chunked, block
        self._inputs, self._model = inputs, inputs.model
        self._values = [_value_of(weight) for weight in self._model.weights]
        self._random = np.random.default_rng(0)
        on_tensorflow = keras.backend.backend() == "tensorflow"
        self.unrolls = any_layer_has(self._model, "unroll")
        by_step = self.unrolls or bool(layers_in(self._model, keras.layers.TimeDistributed))
        self.compiles = by_step or not on_tensorflow
        self._slow_layers = 0 if self.compiles else len(layers_in(self._model, keras.layers.RNN))
        self._eager_steps, self._longest = 0, 0
        self._traces: dict[Any, Any] = {}

    def __call__(self, inputs: Arrays, noise: float = 0.0) -> Arrays:
        """`noise` disturbs each weight by that share."""
        values = [self._disturbed(value, noise) for value in self._values] if noise else self._values
        outputs = self._in_groups(inputs, lambda arrays: name_outputs(self._runner(arrays)(arrays, values)))
        for name, (rate, delay) in self._chunked.paces.items() if self._chunked else ():
            outputs[name] = outputs[name][:, : max(int(self._streamed(inputs) * rate) - delay, 0)]
        return outputs

    def unless_too_short(self, inputs: Arrays) -> Arrays:
        """Raises if a front end leaves a sequence with no steps, which each runtime treats in its own way."""
        with watching(self._model) as calls:
            outputs = self(inputs)
        for (path, _), call in calls.items():
            if any(len(x.shape) > 2 and x.shape[1] == 0 for x in call.outputs or ()):
                raise ExportError(
                    f"The layer {path!r} leaves no steps of the inputs that were to "
                    "verify the model. Pass `example_inputs` that are long enough."
                )
        return outputs

    def by_layer(self, inputs: Arrays) -> Arrays:
        """What each layer gives, in the order in which they end."""

        def call(arrays: Sequence[np.ndarray]) -> Mapping[str, Any]:
            with watching(self._model) as calls:
                self._call(arrays, self._values)
            return layer_outputs(calls)

        return self._in_groups(inputs, call)

    def _in_groups(self, inputs: Arrays, call: Callable[[list[np.ndarray]], Mapping[str, Any]]) -> Arrays:
        """A stateful model takes its own batch size and no other."""
        names, size = self._inputs.names, self._inputs.ports[0].shape[0]
        if chunked := self._chunked:  # The frames that are added come after all that a stream reads.
            frames = np.arange(chunked.only_length or self._streamed(inputs) + chunked.phase)
            inputs = inputs | {name: inputs[name].take(frames, 1, mode="wrap") for name in chunked.timed}
        with as_export_error(f"The model {self._model.name!r} failed on the inputs that were to verify it: "):
            return in_groups(lambda group: _as_arrays(call([group[name] for name in names])), inputs, size)

    def _streamed(self, inputs: Arrays) -> int:
        assert self._chunked
        return inputs[self._chunked.timed[0]].shape[1] // self._block * self._block

    def _runner(self, arrays: Sequence[np.ndarray]) -> Callable[..., Any]:
        steps = max((x.shape[1] for x in arrays if x.ndim > 1), default=1)
        is_first, self._eager_steps = not self._eager_steps, self._eager_steps + steps * self._slow_layers
        if is_first or self._eager_steps <= _MOST_EAGER_STEPS:
            return self._call
        # The trace is given the length, which the model may ask for, unless it has been given a greater one.
        ports = self._inputs.ports
        shapes = tuple((port.shape[0], *x.shape[1:]) for port, x in zip(ports, arrays, strict=True))
        if shapes not in self._traces and steps < self._longest:
            shapes = tuple(
                tuple(size if size == given else None for size, given in zip(port.shape, shape, strict=True))
                for port, shape in zip(ports, shapes, strict=True)
            )
        self._longest = max(self._longest, steps)
        if shapes not in self._traces:
            specs = [tf.TensorSpec(shape, port.dtype) for shape, port in zip(shapes, ports, strict=True)]
            weights = [tf.TensorSpec(value.shape, value.dtype) for value in self._values]
            self._traces[shapes] = tf.function(self._call, autograph=False).get_concrete_function(
                specs, weights
            )
        return self._traces[shapes]

    def _call(self, arrays: Sequence[Any], values: Sequence[Any]) -> Any:
        with self._as_given(values) as scope:
            tensors = dict(zip(self._inputs.names, map(keras.ops.convert_to_tensor, arrays), strict=True))
            outputs = call_for_inference(self._model, self._inputs.packed(tensors))
        self._require_no_draws(scope)
        return outputs

    @contextlib.contextmanager
    def _as_given(self, values: Sequence[Any]) -> Iterator[Any]:
        # Half precision is a way to train. The file computes in float32, and so does its standard.
        widened = all_in_float32() if is_half_precision(self._model) else {}
        with (
            redirect({**without_cudnn(), **fewer_checks(), **widened, CONV_TRANSPOSE: _quickly_transposed}),
            backend().without_tf32(),
            keras.StatelessScope(list(zip(self._model.weights, values, strict=True))) as scope,
        ):
            reset_states(self._model)
            yield scope

    def _require_no_draws(self, scope: Any) -> None:
        # Keras's recurrent layers draw masks that they then do not use. `Rerouting` reads theirs.
        stock = {id(x) for layer in layers_in(self._model, keras.layers.RNN) for x in layers_in(layer)}
        for layer in layers_in(self._model):
            if id(layer) not in stock and any(
                scope.get_current_value(s) is not None for s in seeds_of(layer)
            ):
                raise ExportError(
                    f"The layer {layer_paths(self._model).get(id(layer), layer.name)!r} is random at "
                    "inference, as dropout is when it is called with `training=True`, and a file has no "
                    "randomness. Leave `training=True` out, or make the noise an input of the model."
                )

    def _disturbed(self, value: np.ndarray, noise: float) -> np.ndarray:
        if value.dtype.kind != "f":
            return value
        return np.asarray(value * (1 + noise * self._random.standard_normal(value.shape)), value.dtype)


def _quickly_transposed(original: Any, x: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow takes 13 ms for each frame of DTLN's last layer. Short runs still go through its own."""
    settings = arguments_of(original, (x, kernel, *args), kwargs)
    stride, size = int(np.max(settings["strides"])), kernel.shape[0]
    is_usual = settings["data_format"] == "channels_last" and settings["output_padding"] is None
    is_long = len(x.shape) == 3 and stride >= _WIDE_STRIDE and (x.shape[1] or np.inf) > _MOST_SLOW_FRAMES
    if not (is_usual and is_long and np.max(settings["dilation_rate"]) == 1):
        return original(x, kernel, *args, **kwargs)
    spare = max(size - stride, 0) if settings["padding"] == "same" else 0
    return spread_frames(x, keras.ops.convert_to_tensor(kernel), stride)[
        :, spare // 2 : spare // 2 - spare or None
    ]


def _value_of(weight: Any) -> np.ndarray:
    dtype = "float32" if weight.dtype in ("float16", "bfloat16") else weight.dtype
    return np.asarray(keras.ops.convert_to_numpy(weight), dtype)


def _as_arrays(tensors: Mapping[str, Any]) -> Arrays:
    arrays = {name: keras.ops.convert_to_numpy(value) for name, value in tensors.items()}
    return {name: np.asarray(value, dtype_in_file(value)) for name, value in arrays.items()}
