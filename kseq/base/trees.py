"""Tensors, and trees of them in which `None` marks one that is absent."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

# A backend's tensor. TensorFlow and JAX share no base class.
Tensor = Any
Shape = tuple[int | None, ...]


def map_tensors(function: Callable[..., Tensor], *trees: Any) -> Any:
    return keras.tree.map_structure(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(tree) if leaf is not None]


def with_tensors(tree: Any, tensors: Any) -> Any:
    """`tree` with `tensors` in the places of its own."""
    rest = iter(tensors)
    leaves = [None if leaf is None else next(rest) for leaf in keras.tree.flatten(tree)]
    return keras.tree.pack_sequence_as(tree, leaves)


def at_tensors(tree: Any, other: Any) -> list[Any]:
    """The leaves of `other`, None or not, at the places where `tree` has a tensor."""
    pairs = zip(keras.tree.flatten(tree), keras.tree.flatten(other), strict=True)
    return [leaf for place, leaf in pairs if place is not None]


def swap_time_and_batch(tree: Any) -> Any:
    return map_tensors(lambda value: ops.transpose(value, (1, 0, *range(2, len(value.shape)))), tree)


def select(valid: Tensor | None, new: Any, old: Any = None) -> Any:
    """`new` where `valid`, and `old` or zeros elsewhere. `valid` has the leading axes of the tensors."""
    if valid is None:
        return new

    def choose(chosen: Tensor, other: Tensor = None) -> Tensor:
        wide = valid
        for _ in range(len(chosen.shape) - len(valid.shape)):
            wide = ops.expand_dims(wide, -1)
        return ops.where(wide, chosen, ops.zeros((), chosen.dtype) if other is None else other)

    return map_tensors(choose, new) if old is None else map_tensors(choose, new, old)


def names_of(tree: Any, path: str = "") -> Any:
    """Nested tuples and lists with each tensor's name in its place: its fields and indices, joined by "/"."""
    if not isinstance(tree, tuple | list):
        return None if tree is None else path
    keys = getattr(tree, "_fields", range(len(tree)))
    names = [names_of(part, f"{path}/{key}".lstrip("/")) for key, part in zip(keys, tree, strict=True)]
    return type(tree)(*names) if hasattr(tree, "_fields") else type(tree)(names)


def named_tensors(tree: Any, path: str = "") -> dict[str, Tensor]:
    return dict(zip(tensors_of(names_of(tree, path)), tensors_of(tree), strict=True))
