"""Checks on constructor arguments, and the config that saves them."""

import inspect
import numbers
from typing import Any, Self

import keras

# A backend's tensor. TensorFlow and JAX share no base class.
Tensor = Any
Shape = tuple[int | None, ...]

register = keras.saving.register_keras_serializable("kseq")


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) <= 0:
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def rate(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(
            f"`{name}` must be a number from 0 up to, not including, 1. Received: {name}={value!r}"
        )
    return float(value)


class _Arguments:
    """Holds a constructor's arguments where Keras does not track the layers among them."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class SavesArguments(keras.layers.Layer):
    """A layer whose config is the arguments that it was made with, so a subclass needs no `get_config`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls, *args, **kwargs)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        object.__setattr__(layer, "_arguments", _Arguments(dict(zip(names, args, strict=False)) | kwargs))
        return layer

    def get_config(self) -> dict[str, Any]:
        given = {name: keras.saving.serialize_keras_object(v) for name, v in self._arguments.values.items()}
        return given | super().get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Self:
        arguments = {
            name: keras.saving.deserialize_keras_object(value, custom_objects=custom_objects)
            for name, value in config.items()
        }
        parameters = inspect.signature(cls.__init__).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        return cls(**arguments)
