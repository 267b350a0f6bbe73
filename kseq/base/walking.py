"""Questions about a model as a tree of layers."""

import inspect
from typing import Any

from kseq.private.keras import children, layers_in


def layer_paths(layer: Any, prefix: str = "") -> dict[int, str]:
    """Each layer's first place below `layer`, by its id."""
    paths: dict[int, str] = {}
    for inner in children(layer):
        paths = {id(inner): prefix + inner.name} | layer_paths(inner, f"{prefix}{inner.name}/") | paths
    return paths


def any_layer_has(model: Any, option: str) -> bool:
    """Whether an option such as `stateful` or `unroll` is on anywhere in `model`."""
    return any(getattr(layer, option, False) for layer in layers_in(model))


def is_half_precision(model: Any) -> bool:
    return any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers_in(model))


def accepted(layer: Any, **arguments: Any) -> dict[str, Any]:
    """Those of the `arguments` that the layer's `call` names."""
    parameters = inspect.signature(layer.call).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def arguments_of(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All that a call gives a function, by name, with the defaults."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def call_for_inference(model: Any, inputs: Any) -> Any:
    return model(inputs, **accepted(model, training=False))


def describe(layer: Any) -> str:
    return f"{getattr(layer, 'name', 'the cell')!r} ({type(layer).__name__})"
