"""A way to run a job as a forward and a backward pass, which a backend ties into its differentiation."""

from collections.abc import Callable
from typing import Any, Protocol

from kseq.base.trees import map_tensors
from kseq.engine.job import Operands, Result

Ordinary = Callable[[Operands], Result]  # What the passes compute, in ordinary operations


class Passes(Protocol):
    """Equal passes compute the same for one traced step, so they are keys for what is compiled."""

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
