"""Redirects methods of Keras's classes on one thread, so that a model can be run another way unchanged.

A subclassed model cannot be cloned with other layers, but its layers' calls can be answered differently.
"""

import contextlib
import contextvars
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Target = tuple[Any, str]  # A class or module, and the name of a function or property that it itself defines.
Replacements = Mapping[Target, Callable[..., Any]]

_active: contextvars.ContextVar[Replacements | None] = contextvars.ContextVar("kseq_redirects", default=None)
_lock = threading.Lock()
_originals: dict[Target, Any] = {}
_users: Counter[Target] = Counter()


@contextlib.contextmanager
def redirect(replacements: Replacements) -> Iterator[None]:
    """Within this block, on this thread, `replacement(original, instance, ...)` answers for each target.

    An inner block takes precedence over an outer one. Other threads see the originals' behaviour throughout.
    """
    with _lock:
        for target in replacements:
            if not _users[target]:
                _originals[target] = vars(target[0])[target[1]]
                setattr(*target, _switch(target, _originals[target]))
            _users[target] += 1
    token = _active.set({**(_active.get() or {}), **replacements})
    try:
        yield
    finally:
        _active.reset(token)
        with _lock:
            for target in replacements:
                _users[target] -= 1
                if not _users[target]:
                    setattr(*target, _originals.pop(target))


def defined(cls: type, name: str) -> Target:
    """The target for `cls.name`, wherever among the bases it is defined."""
    return next(base for base in cls.__mro__ if name in vars(base)), name


def _switch(target: Target, original: Any) -> Any:
    if isinstance(original, property):
        return original.getter(_switch(target, original.fget))

    @functools.wraps(original)
    def switch(*args: Any, **kwargs: Any) -> Any:
        replacement = (_active.get() or {}).get(target)
        return original(*args, **kwargs) if replacement is None else replacement(original, *args, **kwargs)

    return switch
