"""Independent copies of layers: with weights of their own to draw, or with those of the original."""

import tempfile
from typing import Any

import keras
from keras import ops

from kseq.base.arguments import SavesArguments, construct
from kseq.base.walking import describe
from kseq.private.keras import lambda_output_shape, layers_in


def fresh_copy(value: Any, **changes: Any) -> Any:
    """A layer like `value`, with `changes` to its arguments, that will draw weights of its own.

    kseq's layers and cells are copied without a config, so they may hold lambdas and local classes.
    """
    if isinstance(value, SavesArguments):
        common = {"name": value.name, "trainable": value.trainable, "dtype": value.dtype_policy}
        return construct(type(value), fresh_copy(value.constructor_arguments() | common | changes))
    if isinstance(value, keras.layers.Layer):
        return _from_config(value, _unshared(value.get_config()))
    if isinstance(value, keras.initializers.Initializer):  # One instance always draws the same numbers.
        return type(value).from_config(value.get_config())
    if isinstance(value, dict):
        return {key: fresh_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(fresh_copy, value))
    return value


def copy_layer(layer: Any) -> Any:
    """A new layer or operation with the same config. `copy_variables` fills it once it is built."""
    try:
        copy = _from_config(layer, layer.get_config())
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot copy {describe(layer)}: its config does not rebuild it. Give it a `get_config` that "
            "returns its constructor's arguments."
        ) from error
    if isinstance(layer, keras.layers.Layer):
        copy.supports_masking = layer.supports_masking
    return copy


def copy_variables(source: Any, target: Any) -> None:
    """Gives `target` all that saving `source` would keep: weights, vocabularies, and which parts train."""
    if source.built and not target.built and (config := source.get_build_config()):
        target.build_from_config(config)
    if [weight.shape for weight in source.weights] != [weight.shape for weight in target.weights]:
        raise ValueError(
            f"Cannot copy {describe(source)}: rebuilt from its config, it has other weights. "
            "Make them in `build`, and return the constructor's arguments from `get_config`."
        )
    for old, new in zip(layers_in(source), layers_in(target), strict=True):
        store: dict[str, Any] = {}
        old.save_own_variables(store)
        new.load_own_variables({key: ops.convert_to_numpy(value) for key, value in store.items()})
        if hasattr(old, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)
        new.trainable = old.trainable


def _from_config(layer: Any, config: dict[str, Any]) -> Any:
    if type(layer) is keras.layers.Lambda:  # Its config holds bytecode, which Keras will not load.
        options = {"mask": layer.mask, "arguments": layer.arguments, "dtype": layer.dtype_policy}
        return keras.layers.Lambda(layer.function, lambda_output_shape(layer), name=layer.name, **options)
    # A user's layers, activations and regularizers need not be registered to be copied.
    held = [value for part in layers_in(layer) for value in (part, *vars(part).values()) if callable(value)]
    named = [value if hasattr(value, "__name__") else type(value) for value in held]
    own = {keras.saving.get_registered_name(value): value for value in named if not _is_from_keras(value)}
    with keras.saving.custom_object_scope(own):
        return type(layer).from_config(config)


def _is_from_keras(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("keras.")


def _unshared(config: Any) -> Any:
    """A config without the marks that would make a copy share the original's layers, or come out built."""
    if isinstance(config, dict):
        return {k: _unshared(v) for k, v in config.items() if k not in ("shared_object_id", "build_config")}
    return [_unshared(item) for item in config] if isinstance(config, list) else config


def common(layer: Any) -> dict[str, Any]:
    """The arguments that every Keras layer takes."""
    options = {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy}
    if layer.activity_regularizer is not None:
        options["activity_regularizer"] = layer.activity_regularizer
    return options
