"""A model's variables as they were when its export began, and a scope in which it runs on copies of them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kseq import engine
from kseq.engine.dispatch import JobRunner
from kseq.export.errors import ExportError
from kseq.layers import reset_states
from kseq.private.keras import all_in_float32, layers_in
from kseq.private.patching import redirect

MAX_BYTES = 2**31 - 2**24  # A flatbuffer or a protobuf holds 2 GB, and the graph needs some of that.


def check_weights(model: Any) -> None:
    if not model.built and not model.weights:
        raise ExportError(
            f"The model {model.name!r} is not built, so it has no weights. Train or call it first."
        )
    size = sum(4 * math.prod(weight.shape) for weight in model.weights)
    if size > MAX_BYTES:
        raise ExportError(
            f"The weights of {model.name!r} take {size / 2**30:.2f} GB in float32, and a TFLite or ONNX file "
            "holds at most 2 GB. Export the model in parts, or make it smaller."
        )
    for weight in model.weights:
        if "float" in weight.dtype and not np.isfinite(keras.ops.convert_to_numpy(weight)).all():
            raise ExportError(
                f"The weight {weight.path!r} holds NaN or infinity, as happens when training diverges. Go "
                "back to an earlier checkpoint, or train with a lower learning rate or `clipnorm`."
            )


def variables_of(model: Any) -> list[Any]:
    """Keras leaves what its stateful layers carry out of `model.variables`."""
    stock = [layer for layer in layers_in(model, keras.layers.RNN) if layer.stateful]
    return [*model.variables, *keras.tree.flatten([layer.states or [] for layer in stock])]


def initial_values(model: Any, variables: Sequence[Any]) -> list[np.ndarray]:
    """The values of `variables`, with the state that a stateful layer has at the start of a sequence."""
    with keras.StatelessScope():
        reset_states(model)
        return [np.asarray(keras.ops.convert_to_numpy(variable)) for variable in variables]


@contextlib.contextmanager
def running_on(variables: Sequence[Any], values: Sequence[Any], runner: JobRunner) -> Iterator[None]:
    """Variables read as `values`, what is assigned to them is thrown away, and `runner` runs every cell."""
    with (
        redirect(all_in_float32()),
        engine.override(runner),
        keras.StatelessScope(list(zip(variables, values, strict=True)), initialize_variables=False),
    ):
        yield
