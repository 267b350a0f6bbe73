"""Independent copies of the layers that need no conversion."""

import tempfile
from typing import Any

import keras
from keras import ops


def copy_layer(layer: Any) -> Any:
    """A new layer or operation with the same config. `copy_variables` fills it once it is built."""
    try:
        copy = _from_config(layer)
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
    for old, new in zip(source._flatten_layers(), target._flatten_layers(), strict=True):
        store: dict[str, Any] = {}
        old.save_own_variables(store)
        new.load_own_variables({key: ops.convert_to_numpy(value) for key, value in store.items()})
        if hasattr(old, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)
        new.trainable = old.trainable


def describe(layer: Any) -> str:
    return f"{getattr(layer, 'name', 'the cell')!r} ({type(layer).__name__})"


def _from_config(layer: Any) -> Any:
    if type(layer) is keras.layers.Lambda:  # Its config holds bytecode, which Keras will not load.
        options = {"mask": layer.mask, "arguments": layer.arguments, "dtype": layer.dtype_policy}
        return keras.layers.Lambda(layer.function, layer._output_shape, name=layer.name, **options)
    parts = layer._flatten_layers() if isinstance(layer, keras.layers.Layer) else ()
    # A user's layers, activations and regularizers need not be registered to be copied.
    held = [value for part in parts for value in (part, *vars(part).values()) if callable(value)]
    named = [value if hasattr(value, "__name__") else type(value) for value in held]
    own = {keras.saving.get_registered_name(value): value for value in named if not _is_from_keras(value)}
    with keras.saving.custom_object_scope(own):
        return type(layer).from_config(layer.get_config())


def _is_from_keras(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("keras.")
