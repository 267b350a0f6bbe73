"""A child process for converters and runtimes, which print freely and can crash.

It is kept between exports, since importing TensorFlow takes seconds, and ends with its parent or when idle.
"""

import atexit
import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any, TypeVar

from kseq.export.errors import ExportError

T = TypeVar("T")

IDLE_SECONDS = 300
_ROUTINE = re.compile(r"[IW]\d{4} |INFO|WARNING|To enable")

# The channel is taken off standard output before anything is imported that might print.
_BOOTSTRAP = """
import os, pickle, sys
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from kseq.export.runtime.worker import serve
serve(sys.stdin.buffer, answers)
"""


class _Child:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the child.)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"},
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        self.send(pickle.dumps(sys.path))

    def send(self, message: bytes) -> None:
        assert self.process.stdin is not None
        self.process.stdin.write(message)
        self.process.stdin.flush()

    def ask(self, message: bytes) -> tuple[bool, Any]:
        assert self.process.stdout is not None
        self.log.seek(0)
        self.log.truncate()
        self.send(message)
        return pickle.load(self.process.stdout)

    def last_words(self) -> str:
        code = self.process.wait()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return "\n".join([f"({cause})", *self.logged()])

    def logged(self) -> list[str]:
        """The end of what it printed for the latest question, where runtimes put the cause of an error."""
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        return [line[:300] for line in lines if not _ROUTINE.match(line)][-5:]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in self.process.stdin, self.process.stdout, self.log:
            with contextlib.suppress(OSError):
                assert stream is not None
                stream.close()


class _Keeper:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.child: _Child | None = None
        self.timer: threading.Timer | None = None

    def start(self) -> _Child:
        with self.lock:
            if self.child and self.child.parent != os.getpid():
                self.child = None  # A fork's copy of its parent's.
            if self.child and self.child.process.poll() is not None:
                self.stop()
            self.child = self.child or _Child()
            self.postpone_stop()
            return self.child

    def postpone_stop(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = threading.Timer(IDLE_SECONDS, self.stop_if_idle)
        self.timer.daemon = True
        self.timer.start()

    def stop_if_idle(self) -> None:
        with self.lock:
            if self.timer is threading.current_thread():
                self.stop()

    def stop(self) -> None:
        if self.child and self.child.parent == os.getpid():
            self.child.close()
        self.child = None


_keeper = _Keeper()
atexit.register(_keeper.stop)
_serving = threading.Event()


def start() -> None:
    """Starts the child now, so that it imports TensorFlow while this process traces."""
    if not _serving.is_set():
        _keeper.start()


def isolated(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, run in the child. A module-level function and its arguments are sent by pickle."""
    if _serving.is_set():
        return function(*args)
    message = pickle.dumps((function, args))
    with _keeper.lock:
        child = _keeper.start()
        try:
            succeeded, value = child.ask(message)
        except (EOFError, OSError, pickle.UnpicklingError):
            words = child.last_words()
            _keeper.stop()
            raise ExportError(f"The converter or the runtime crashed on this model {words}") from None
        except BaseException:  # After Ctrl-C, its answer would be taken for the next question's.
            _keeper.stop()
            raise
        _keeper.postpone_stop()
        if not succeeded:
            message, explained, trace = value
            cause = RuntimeError(f"In the converter's process:\n{trace}")
            raise ExportError("\n".join([message, *([] if explained else child.logged())])) from cause
    return value


def serve(questions: IO[bytes], answers: IO[bytes]) -> None:
    _serving.set()
    with contextlib.suppress(EOFError):
        while True:
            function, args = pickle.load(questions)
            try:
                answer = pickle.dumps((True, function(*args)))
            except Exception as error:
                answer = pickle.dumps(
                    (
                        False,
                        (str(error) or repr(error), isinstance(error, ExportError), traceback.format_exc()),
                    )
                )
            answers.write(answer)
            answers.flush()
