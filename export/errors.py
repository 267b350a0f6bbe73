"""The error of every export that does not end in a verified file."""

import contextlib
from collections.abc import Iterator

from kseq.base.errors import plain_message


class ExportError(ValueError):
    """The model could not be exported, or the result did not match it. The destination is as it was."""


class ToolFailure(ExportError):
    """A converter or a runtime failed in words of its own, which are kept in the cause."""


@contextlib.contextmanager
def as_export_error(prefix: str = "") -> Iterator[None]:
    """Users' layers and the converters may raise anything."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(prefix + (plain_message(error) or type(error).__name__)) from error
