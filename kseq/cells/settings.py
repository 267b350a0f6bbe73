"""Finds the constructor arguments of a user's cell that have been changed on it, so that they are saved."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

_NUMERIC = np.ndarray, numbers.Real, list, tuple


def noting_settings(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps a constructor. When the outermost ends, it notes the arguments that the cell keeps as given."""

    @functools.wraps(init)
    def wrapped(cell: Any, *args: Any, **kwargs: Any) -> None:
        init(cell, *args, **kwargs)
        if type(cell).__init__ is wrapped:
            given = (_defaults(type(cell)) | cell._arguments.values).items()
            cell._progress.settings = {
                n: v for n, v in given if hasattr(cell, n) and _same(getattr(cell, n), v)
            }

    wrapped.__signature__ = inspect.signature(init)  # type: ignore[attr-defined]
    return wrapped


def changed(cell: Any) -> dict[str, Any]:
    now = {name: getattr(cell, name, old) for name, old in cell._progress.settings.items()}
    return {name: value for name, value in now.items() if not _same(value, cell._progress.settings[name])}


def _defaults(cls: type) -> dict[str, Any]:
    bases: list[Any] = [base for base in reversed(cls.__mro__) if hasattr(base, "step")]
    parameters = [each for base in bases for each in inspect.signature(base.__init__).parameters.values()]
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _same(kept: Any, given: Any) -> bool:
    """A number may have been rounded to the dtype that it is kept in."""
    if isinstance(kept, list | tuple) and isinstance(given, list | tuple):
        return len(kept) == len(given) and all(map(_same, kept, given))
    if isinstance(kept, np.ndarray | np.generic) and isinstance(given, _NUMERIC):
        return np.array_equal(kept, np.asarray(given, kept.dtype if kept.dtype.kind == "f" else None))
    simple = all(isinstance(value, numbers.Real | str) for value in (kept, given))
    return kept is given or (simple and bool(kept == given))
