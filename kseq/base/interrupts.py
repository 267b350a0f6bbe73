"""Keeps Ctrl-C out of work that cannot stop halfway."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C within this block takes effect when it ends. A second one takes effect at once.

    TensorFlow, JAX and LLVM run Python from native code and finalizers, where the interrupt would be lost or
    become another error.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []

    def hold(*given: Any) -> None:
        held.append(given)
        if len(held) > 1:
            held.clear()
            handler(*given)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
