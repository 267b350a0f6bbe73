"""What the model as given computes: the standard that a file is held to.

Keras's recurrent layers run their own cells and loops here, and kseq's the engine's plain loop, so that
little is shared with the trace that becomes the file.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kseq.base.ports import Arrays, Port, name_outputs
from kseq.base.walking import any_layer_has, call_for_inference, is_half_precision
from kseq.engine import plain
from kseq.export.errors import as_export_error
from kseq.export.trace.graph import dtype_in_file
from kseq.export.trace.weights import initial_values, running_on, variables_of
from kseq.private.keras import TIME_DISTRIBUTED_CALL, fewer_checks, without_cudnn
from kseq.private.patching import redirect
from kseq.streaming.inputs import ModelInputs
from kseq.streaming.rerouting import Rerouting


class Reference:
    """Runs whole sequences that fit `ports`, but for their batch size, from the model's initial state."""

    def __init__(self, inputs: ModelInputs, ports: Sequence[Port]) -> None:
        self._inputs, self._model, self._ports = inputs, inputs.model, ports
        self._variables = variables_of(self._model)
        self._values = initial_values(self._model, self._variables)
        self._random = np.random.default_rng(0)
        self._traces: dict[Any, Any] = {}
        self.unrolls = any_layer_has(self._model, "unroll")

    def __call__(self, inputs: Arrays, noise: float = 0.0, eagerly: bool = False) -> Arrays:
        """`noise` disturbs each weight by that share. `eagerly` is slow, but involves no trace at all."""
        size, rows = self._ports[0].shape[0], len(inputs[self._ports[0].name])
        if size not in (None, rows):  # A stateful model takes its own batch size and no other.
            assert size
            groups = [
                self(
                    {k: v.take(range(i, i + size), 0, mode="wrap") for k, v in inputs.items()}, noise, eagerly
                )
                for i in range(0, rows, size)
            ]
            return {name: np.concatenate([group[name] for group in groups])[:rows] for name in groups[0]}
        arrays = [inputs[port.name] for port in self._ports]
        values = [self._disturbed(value, noise) for value in self._values] if noise else self._values
        failure = f"The model {self._model.name!r} failed on the inputs that were to verify it: "
        with as_export_error(failure), tf.device("CPU"):
            if eagerly:
                return as_arrays(name_outputs(self._call(list(map(tf.constant, arrays)), values)))
            shapes = [each.shape for each in (arrays if self.unrolls else self._ports)]
            return as_arrays(name_outputs(self._traced(shapes)(arrays, values)))

    def _call(self, tensors: Sequence[Any], values: Sequence[Any]) -> Any:
        replacements = {**without_cudnn(), **fewer_checks()}
        if not tf.executing_eagerly():  # Keras would trace the inner layer once for each step.
            replacements[TIME_DISTRIBUTED_CALL] = Rerouting({}).replacements()[TIME_DISTRIBUTED_CALL]
        named = {port.name: tensor for port, tensor in zip(self._ports, tensors, strict=True)}
        # Half precision is a way to train. The file computes in float32, and so does its standard.
        with (
            running_on(self._variables, values, plain.run, is_half_precision(self._model)),
            redirect(replacements),
        ):
            return call_for_inference(self._model, self._inputs.packed(named))

    def _traced(self, shapes: Sequence[Any]) -> Any:
        if tuple(shapes) not in self._traces:
            specs = [
                tf.TensorSpec(shape, port.dtype) for shape, port in zip(shapes, self._ports, strict=True)
            ]
            function = tf.function(self._call, autograph=False)
            weights = [tf.TensorSpec(value.shape, value.dtype) for value in self._values]
            self._traces[tuple(shapes)] = function.get_concrete_function(specs, weights)
        return self._traces[tuple(shapes)]

    def _disturbed(self, value: np.ndarray, noise: float) -> np.ndarray:
        if value.dtype.kind != "f":
            return value
        return np.asarray(value * (1 + noise * self._random.standard_normal(value.shape)), value.dtype)


def as_arrays(tensors: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(value, dtype_in_file(value)) for name, value in tensors.items()}
