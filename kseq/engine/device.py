"""The GPU that a program is being traced for."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

# The most shared memory that a block may have, in KiB, from the table of compute capabilities in NVIDIA's
# CUDA programming guide. Any other GPU has at least the default.
_SHARED = {
    (7, 0): 96,
    (7, 5): 64,
    (8, 0): 163,
    (8, 6): 99,
    (8, 9): 99,
    (9, 0): 227,
    (10, 0): 227,
    (12, 0): 99,
}


class Gpu(NamedTuple):
    capability: tuple[int, int] | None  # None if it is not NVIDIA's

    @property
    def shared_bytes(self) -> int:
        return _SHARED.get(self.capability or (0, 0), 48) * 1024


assumed: contextvars.ContextVar[Gpu | None] = contextvars.ContextVar("kseq_gpu", default=None)


@contextlib.contextmanager
def assume(gpu: Gpu) -> Iterator[None]:
    """Within this block, layers are traced for `gpu`, so that a program can be made to run elsewhere."""
    token = assumed.set(gpu)
    try:
        yield
    finally:
        assumed.reset(token)
