"""Checks on constructor arguments, and the config that saves them."""

import inspect
import numbers
import sys
from typing import Any, Self

import keras

from kseq.private.keras import children, is_saving_a_file, own_variable_count, show_to_checkpoints

register = keras.saving.register_keras_serializable("kseq")


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) <= 0:
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def rate(name: str, value: Any, allow_one: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1 or (value == 1 and not allow_one):
        top = "to 1" if allow_one else "up to, not including, 1"
        raise ValueError(f"`{name}` must be a number from 0 {top}. Received: {name}={value!r}")
    return float(value)


class _Arguments:
    """Holds a constructor's arguments where Keras does not track the layers among them."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class SavesArguments(keras.layers.Layer):
    """A layer whose config is the arguments that it was made with, so a subclass needs no `get_config`."""

    _arguments: _Arguments

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls, *args, **kwargs)
        given = dict(zip(_positional_names(cls), args, strict=False)) | kwargs
        object.__setattr__(layer, "_arguments", _Arguments(given))
        return layer

    def constructor_arguments(self) -> dict[str, Any]:
        """What would make this layer again. Subclasses add the options that can change afterwards."""
        return dict(self._arguments.values)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        weight = super().add_weight(*args, **kwargs)
        show_to_checkpoints(self, weight, f"weight_{own_variable_count(self)}")
        return weight

    def share_freezing(self) -> None:
        """Passes `trainable=False` on to the layers inside, which Keras's constructor does not."""
        if not self.trainable:
            for layer in children(self):
                layer.trainable = False

    def get_config(self) -> dict[str, Any]:
        common = super().get_config()
        given = self.constructor_arguments().items()
        return {name: _serialize(name, value) for name, value in given if name not in common} | common

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Self:
        known = _defined_classes(config) | (custom_objects or {})
        return construct(cls, {k: keras.saving.deserialize_keras_object(v, known) for k, v in config.items()})


def _positional_names(cls: type) -> list[str]:
    """The names of a constructor's positional arguments, following `*args` into the base classes."""
    names: dict[str, None] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            spec = inspect.getfullargspec(vars(base)["__init__"])
            names |= dict.fromkeys(spec.args[1:])
            if not spec.varargs:
                break
    return list(names)


def construct(cls: Any, arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(cls.__init__).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return cls(**arguments)
    layer = cls(**{name: value for name, value in arguments.items() if name in parameters})
    layer.dtype_policy = arguments.get("dtype", layer.dtype_policy)
    if not arguments.get("trainable", True):
        layer.trainable = False
    return layer


def _serialize(name: str, value: Any) -> Any:
    built_in = getattr(value, "__name__", "")
    if (
        name in ("activation", "recurrent_activation")
        and vars(keras.activations).get(built_in, name) is value
    ):
        return built_in
    if type(value) in (list, tuple):
        return type(value)(_serialize(name, item) for item in value)
    config = keras.saving.serialize_keras_object(value)
    if isinstance(value, keras.layers.Layer) and is_saving_a_file():
        # Keras marks a shared layer only when it meets it again, by when it has copied the first config.
        config["shared_object_id"] = id(value)
    return config


def _defined_classes(config: Any) -> dict[str, type]:
    """The users' cells that `config` names, which the program has defined but need not have registered.

    Nothing is imported, and only kseq's subclasses are found, so a file cannot reach other code this way.
    """
    if not isinstance(config, dict | list | tuple):
        return {}
    items = config.values() if isinstance(config, dict) else config
    found = {name: cls for item in items for name, cls in _defined_classes(item).items()}
    if isinstance(config, dict) and isinstance(name := config.get("class_name"), str):
        cls = getattr(sys.modules.get(config.get("module") or "__main__"), "__dict__", {}).get(name)
        unregistered = config.get("registered_name") == name and not keras.saving.get_registered_object(name)
        if unregistered and isinstance(cls, type) and issubclass(cls, SavesArguments):
            found[name] = cls
    return found
