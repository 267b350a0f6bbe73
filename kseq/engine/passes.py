"""A way to run a job as a forward and a backward pass, which a backend ties into its differentiation."""

from typing import Any, Protocol

import keras

from kseq.arguments import Tensor
from kseq.engine.job import Operands, Result, map_tensors


class Passes(Protocol):
    def forward(self, operands: Operands, save: bool) -> tuple[Result, Any]:
        """The result and, if `save`, a tree of the tensors that `backward` needs."""

    def backward(self, operands: Operands, saved: Any, d_result: Result, wanted: Operands) -> Operands:
        """The gradients, in the structure of `operands`.

        `wanted` has that structure too, with a bool for each tensor. Where it is False, None will do.
        """


def differentiable_operands(operands: Operands) -> Operands:
    """True for each tensor that can have a gradient."""
    fixed = map_tensors(lambda _: False, operands)
    free = map_tensors(lambda _: True, operands)
    return free._replace(mask=fixed.mask, dropout=fixed.dropout, noise=fixed.noise)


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
