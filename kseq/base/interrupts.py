"""Keeps Ctrl-C out of work that cannot stop halfway."""

import _thread
import contextlib
import functools
import signal
import sys
import threading
import time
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
    _resend_swallowed_interrupts()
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


@functools.cache
def _resend_swallowed_interrupts() -> None:
    """Python drops an interrupt that lands in a finalizer, and collecting old graphs runs many of those."""
    report = sys.unraisablehook

    def resend() -> None:
        time.sleep(0.01)
        _thread.interrupt_main()

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            _thread.start_new_thread(resend, ())  # `threading` takes locks, which a finalizer must not.
        else:
            report(unraisable)

    sys.unraisablehook = hook
