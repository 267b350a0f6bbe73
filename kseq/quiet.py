"""Keeps TensorFlow's start-up log out of the `kseq` command's output.

The command's code can run only after `kseq` has imported Keras, which is too late. So the package imports
this module first, and it acts only in a process that is that command.
"""

import os
import sys
from pathlib import Path
from types import TracebackType


def _is_the_command() -> bool:
    program = Path(sys.argv[0]).name if sys.argv else ""
    arguments = sys.orig_argv[len(sys.orig_argv) - len(sys.argv) :]
    return program in ("kseq", "kseq.exe") or (program == "-m" and arguments[:1] == ["kseq"])


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if issubclass(kind, KeyboardInterrupt):
        print("kseq: interrupted.", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


if _is_the_command():
    # Native code writes to descriptor 2. Python's own messages go on to where that led.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.excepthook = _report
