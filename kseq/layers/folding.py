"""Sequences of shape (batch, ..., time, features), run with all axes before time folded into one."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

from keras import ops

from kseq.base.trees import Tensor, map_tensors

_under_way: contextvars.ContextVar["Folding | None"] = contextvars.ContextVar("kseq_folding", default=None)


class Folding:
    """Turns tensors that start with the leading axes of `sequences` into ones of a row each, and back."""

    def __init__(self, sequences: Tensor) -> None:
        self.sizes = tuple(ops.shape(sequences))[:-2]  # Each an int, or a tensor where the size is free
        self._rows = math.prod(self.sizes[1:], start=self.sizes[0])

    def fold(self, tree: Any) -> Any:
        return map_tensors(lambda x: _reshape(x, (self._rows, *ops.shape(x)[len(self.sizes) :])), tree)

    def unfold(self, tree: Any) -> Any:
        return map_tensors(lambda x: _reshape(x, (*self.sizes, *ops.shape(x)[1:])), tree)

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        token = _under_way.set(self)
        try:
            yield
        finally:
            _under_way.reset(token)


def leading_sizes(folded: Tensor) -> tuple[Any, ...]:
    """The sizes of the axes that the rows of a tensor in a sweep stand for: the batch's, then any others."""
    folding = _under_way.get()
    return folding.sizes if folding else (ops.shape(folded)[0],)


def _reshape(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    known = [size for size in sizes if isinstance(size, int)]
    # A constant shape spares an exported file the arithmetic. Beside a size of 0, a -1 would be ambiguous.
    if len(known) == len(sizes) - 1 and all(known):
        sizes = [size if isinstance(size, int) else -1 for size in sizes]
    return ops.reshape(x, tuple(sizes))
