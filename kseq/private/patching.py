"""Redirects methods of Keras's classes on one thread, so that a model can be run another way unchanged.

A subclassed model cannot be cloned with other layers, but its layers' calls can be answered differently.
"""

import contextlib
import contextvars
import functools
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Attribute = tuple[Any, str]  # A class or module, and a function or property that it itself defines
Replacements = Mapping[Attribute, Callable[..., Any]]

_active: contextvars.ContextVar[Replacements | None] = contextvars.ContextVar("kseq_redirects", default=None)
_lock = threading.Lock()
_originals: dict[Attribute, Any] = {}
_users: Counter[Attribute] = Counter()


@contextlib.contextmanager
def redirect(replacements: Replacements) -> Iterator[None]:
    """Within this block, on this thread, `replacement(original, instance, ...)` answers for each attribute.

    An inner block takes precedence over an outer one. Other threads see the originals' behaviour throughout.
    """
    with _lock:
        for attribute in replacements:
            if not _users[attribute]:
                _originals[attribute] = vars(attribute[0])[attribute[1]]
                setattr(*attribute, _switch(attribute, _originals[attribute]))
            _users[attribute] += 1
    token = _active.set({**(_active.get() or {}), **replacements})
    try:
        yield
    finally:
        _active.reset(token)
        with _lock:
            for attribute in replacements:
                _users[attribute] -= 1
                if not _users[attribute]:
                    setattr(*attribute, _originals.pop(attribute))


def defined(cls: type, name: str) -> Attribute:
    """The attribute for `cls.name`, wherever among the bases it is defined."""
    return next(base for base in cls.__mro__ if name in vars(base)), name


def _switch(attribute: Attribute, original: Any) -> Any:
    if isinstance(original, property):
        return original.getter(_switch(attribute, original.fget))

    @functools.wraps(original)
    def switch(*args: Any, **kwargs: Any) -> Any:
        replacement = (_active.get() or {}).get(attribute)
        return original(*args, **kwargs) if replacement is None else replacement(original, *args, **kwargs)

    return switch


def is_called_from(*modules: str) -> bool:
    """Whether code of a module whose name starts so is on the stack."""
    return any(
        frame.f_globals.get("__name__", "").startswith(modules) for frame, _ in traceback.walk_stack(None)
    )
