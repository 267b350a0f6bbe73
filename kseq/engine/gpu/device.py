"""Lets a program for a GPU be traced on a machine that has none."""

import contextlib
import contextvars
from collections.abc import Iterator

assumed = contextvars.ContextVar("kseq_gpu", default=False)


@contextlib.contextmanager
def assume() -> Iterator[None]:
    """Within this block, on this thread, layers are traced as for a GPU."""
    token = assumed.set(True)
    try:
        yield
    finally:
        assumed.reset(token)
