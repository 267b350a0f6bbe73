"""A child process for converters and runtimes, which print freely and can crash.

It is kept between exports, since importing TensorFlow takes seconds, and ends with its parent or when idle.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any

from kseq.export.errors import ExportError, ToolFailure

IDLE_SECONDS = 300
MOST_SECONDS = 600  # For one question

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
        self.parent, self.is_late = os.getpid(), False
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
        watchdog = threading.Timer(MOST_SECONDS, self.give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            self.send(message)
            return pickle.load(self.process.stdout)
        finally:
            watchdog.cancel()

    def give_up(self) -> None:
        self.is_late = True
        self.kill()

    def kill(self) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Its own children too, where there are groups.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def death(self) -> ExportError:
        if self.is_late:
            return ExportError(
                f"The converter or the runtime was stopped after {MOST_SECONDS} seconds. The model may hold "
                "an endless loop. If it is only large, pass a shorter `length` or export it in parts."
            )
        code = self.process.wait()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ToolFailure(f"The converter or the runtime crashed ({cause})")

    def logged(self, trace: str = "") -> Exception:
        """For a report of a bug: the end of what it printed for the latest question."""
        self.log.seek(0)
        return RuntimeError(
            f"In the child process:\n{trace}{self.log.read()[-1500:].decode(errors='replace')}"
        )

    def close(self) -> None:
        if self.process.poll() is None:
            self.kill()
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


def isolated[T](function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, run in the child. A module-level function and its arguments are sent by pickle."""
    if _serving.is_set():
        return function(*args)
    message = pickle.dumps((function, args))
    with _keeper.lock:
        child = _keeper.start()
        try:
            succeeded, value = child.ask(message)
        except (EOFError, OSError, pickle.UnpicklingError):
            failure, cause = child.death(), child.logged()
            _keeper.stop()
            raise failure from cause
        except BaseException:  # After Ctrl-C, its answer would be taken for the next question's.
            _keeper.stop()
            raise
        _keeper.postpone_stop()
        if not succeeded:
            explained, trace = value
            if explained and not isinstance(explained, ToolFailure):
                raise explained from RuntimeError(f"In the child process:\n{trace}")
            raise explained or ToolFailure("The converter or the runtime failed") from child.logged(trace)
    return value


def serve(questions: IO[bytes], answers: IO[bytes]) -> None:
    _serving.set()
    with contextlib.suppress(EOFError):
        while True:
            function, args = pickle.load(questions)
            try:
                answer = pickle.dumps((True, function(*args)))
            except Exception as error:
                explained = error if isinstance(error, ExportError) else None
                answer = pickle.dumps((False, (explained, traceback.format_exc())))
            answers.write(answer)
            answers.flush()
