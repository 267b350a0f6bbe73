"""The GPU that a program is being traced for."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

# The most shared memory that a block may have, in KiB, from the table of compute capabilities in NVIDIA's
# CUDA programming guide. Any other GPU has at least the default.
_SHARED = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (9, 0): 227}
_SHARED |= {(10, 0): 227, (12, 0): 99, (12, 1): 99}

Capability = tuple[int, int] | None  # None for a GPU that is not NVIDIA's


class Gpu(NamedTuple):
    """What all of the cards that a program may run on have. A newer one may have less shared memory."""

    capability: Capability
    others: frozenset[Capability] = frozenset()

    @classmethod
    def of(cls, capabilities: Collection[Any]) -> "Gpu":
        return cls(None if None in capabilities else min(capabilities), frozenset(capabilities))

    @property
    def shared_bytes(self) -> int:
        return min(_SHARED.get(each or (0, 0), 48) for each in (self.capability, *self.others)) * 1024


assumed: contextvars.ContextVar[Gpu | None] = contextvars.ContextVar("kseq_gpu", default=None)


@contextlib.contextmanager
def assume(gpu: Gpu) -> Iterator[None]:
    """Within this block, layers are traced for `gpu`, so that a program can be made to run elsewhere."""
    token = assumed.set(gpu)
    try:
        yield
    finally:
        assumed.reset(token)
