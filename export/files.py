"""Writes files whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from kseq.export.errors import ExportError


def check_writable(path: Path) -> None:
    """Fails now, rather than after the work of converting."""
    with _reported(path):
        if path.exists() and not path.is_file():
            raise OSError("it is a folder" if path.is_dir() else "it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError("it is read-only")
        if not path.resolve().parent.is_dir():
            raise OSError(f"there is no folder {str(path.parent)!r}")
        draft = _draft(path)
        draft.touch(exist_ok=False)
        draft.unlink()


def write_all(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are on the disk."""
    drafts = {path: _draft(path) for path in contents}
    try:
        for path, draft in drafts.items():
            check_writable(path)
            with _reported(path), draft.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
                if path.exists():
                    shutil.copymode(path, draft)
        for path, draft in drafts.items():
            with _reported(path):
                os.replace(draft, path.resolve())
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _draft(path: Path) -> Path:
    return path.resolve().with_name(f".kseq-{secrets.token_hex(8)}.part")


class WriteError(ExportError, OSError):
    """The destination could not be written."""


@contextlib.contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. Nothing was changed."
        ) from error
