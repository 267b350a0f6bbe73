"""A C file that kseq wrote, compiled for this machine and called like any other runtime."""

import ctypes
import functools
import hashlib
import importlib.util
import itertools
import json
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kseq.base.ports import STATE_IN, STATE_OUT, Arrays, Port
from kseq.export.errors import ExportError
from kseq.export.network.ids import check_ids

FIRST_LINE = "/* A model in plain C, written by kseq. */\n"
OWN_FIRST_LINE = re.compile(re.escape(FIRST_LINE.strip().encode()))
_MARK = b"\n/* For export.load: "
_SEAL = re.compile(rb"(.*) ([0-9a-f]{64}) \*/\s*", re.DOTALL)
_FORMAT = 1
_ALIGNMENT = 64
_FAST_MATH = {"-ffast-math", "-Ofast", "-funsafe-math-optimizations"}


class Description(NamedTuple):
    """What the file's last line says of it. Shapes are those of one step."""

    name: str
    inputs: list[Port]
    outputs: list[Port]
    states: list[Port]
    metadata: dict[str, Any]
    id_limits: dict[str, int]
    figures: dict[str, int]
    operators: dict[str, int]

    def sealed(self, code: str) -> bytes:
        """With no slash, no user's text can end the comment, and with no question mark none is a trigraph."""
        text = (
            json.dumps({"format": _FORMAT, **self._asdict()}).replace("/", r"\u002f").replace("?", r"\u003f")
        )
        content = code.encode() + _MARK + text.encode()
        return content + f" {hashlib.sha256(content).hexdigest()} */\n".encode()


def shape_of(port: Port) -> tuple[int, ...]:
    """No size in a description is free."""
    return tuple(size or 0 for size in port.shape)


def size_of(port: Port) -> int:
    return math.prod(shape_of(port))


def is_c(content: bytes) -> bool:
    return bool(OWN_FIRST_LINE.match(content[:100].removeprefix(b"\xef\xbb\xbf")))


def description_of(content: bytes) -> Description:
    """Runs nothing."""
    content = _as_written(content)
    code, _, last = content.rpartition(_MARK)
    seal = _SEAL.fullmatch(last)
    if not seal or hashlib.sha256(code + _MARK + seal[1]).hexdigest().encode() != seal[2]:
        raise ExportError(
            "This C file was changed or cut short after kseq wrote it, so it is not run. Export it again."
        )
    fields = json.loads(seal[1])
    if fields.pop("format") > _FORMAT:
        raise ExportError("This C file is from a later kseq. Upgrade kseq to open it.")
    for side in "inputs", "outputs", "states":
        fields[side] = [Port(name, tuple(shape), *rest) for name, shape, *rest in fields[side]]
    return Description(**fields)


def compiler() -> list[str]:
    """The one that `CC` names, the system's, or that of the `c` extra."""
    try:
        command = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ExportError(f"`CC` is not a command: {error}. Correct or unset it.") from None
    if command:
        if not shutil.which(command[0]):
            raise ExportError(
                f"`CC` names the compiler {command[0]!r}, which is not there. Correct or unset it."
            )
        return command
    if found := next(filter(shutil.which, ("cc", "gcc", "clang")), None):
        return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise ExportError(
        'C is verified and run with a compiler, and there is none. Install one with `pip install "kseq[c]"`.'
    )


class Described:
    """A session that cannot run. As in any streaming file, states are ports and the length is free."""

    def __init__(self, description: Description) -> None:
        self.description, self.metadata = description, dict(description.metadata)
        self._timed = self.metadata["timed"] if "block" in self.metadata else []
        if self._timed:
            self.metadata["block"] = next(p.shape[1] for p in description.inputs if p.name in self._timed)
        self.inputs, self.outputs = (
            [port.resized(1, None) if port.name in free else port for port in ports]
            + [port._replace(name=prefix + port.name) for port in description.states]
            for ports, free, prefix in (
                (description.inputs, self._timed, STATE_IN),
                (description.outputs, self.metadata["sequence_outputs"], STATE_OUT),
            )
        )

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        raise ExportError("This C file was not compiled. Open it with `export.load`.")


class CSession(Described):
    def __init__(self, content: bytes, command: Sequence[str] = ()) -> None:
        super().__init__(described := description_of(content))
        self._call, size = _compiled(
            _as_written(content),
            described.name,
            len(described.inputs + described.outputs),
            tuple(command or compiler()),
        )
        memory = np.zeros(size + _ALIGNMENT, "uint8")
        state = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        self._address, self._memory, self._lock = state.ctypes.data, memory, threading.Lock()
        ends = itertools.accumulate(size_of(p) * np.dtype(p.dtype).itemsize for p in described.states)
        self._states = [
            (STATE_IN + port.name, STATE_OUT + port.name, part.view(port.dtype).reshape(shape_of(port)))
            for port, part in zip(described.states, np.split(state, list(ends)), strict=False)
        ]
        self._inputs = [
            (p.name, np.dtype(p.dtype), size_of(p), p.name in self._timed) for p in described.inputs
        ]
        sequences = self.metadata["sequence_outputs"]
        self._outputs = [
            (p.name, np.dtype(p.dtype), shape_of(p), p.name in sequences) for p in described.outputs
        ]

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        check_ids(feed, self.description.id_limits)
        steps = feed[self._timed[0]].shape[1] // self.metadata["block"] if self._timed else 1
        arrays, results = [], {}
        for name, dtype, size, is_timed in self._inputs:
            x = np.ascontiguousarray(feed[name] if is_timed else feed[name].repeat(steps, 0), dtype)
            if x.size != steps * size:
                raise ValueError(f"The input {name!r} takes {size} values a step. Received shape {x.shape}.")
            arrays.append(x)
        for name, dtype, shape, is_sequence in self._outputs:
            arrays.append(
                np.empty((1, steps * shape[1], *shape[2:]) if is_sequence else (steps, *shape), dtype)
            )
            results[name] = arrays[-1] if is_sequence else arrays[-1][-1]
        with self._lock:
            for before, _, part in self._states:
                part[...] = feed[before]
            self._call(self._address, *map(_pointer, arrays), steps)
            for _, after, part in self._states:
                results[after] = part.copy()
        return results


def _pointer(array: Any) -> Any:
    """The quick way takes only what can be written."""
    return ctypes.byref(ctypes.c_char.from_buffer(array)) if array.flags.writeable else array.ctypes


def _as_written(content: bytes) -> bytes:
    """Git and editors may change its line ends, and mark its encoding."""
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


@functools.lru_cache(maxsize=2)  # An export opens one file several times.
def _compiled(content: bytes, name: str, arrays: int, command: tuple[str, ...]) -> tuple[Any, int]:
    """The file's `run`, and the size of its state."""
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-O2"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, library = (
            Path(folder, "model.c"),
            Path(folder, "model.dll" if os.name == "nt" else "model.so"),
        )
        size_of_state = f"size_t {name}_state_size(void) {{ return sizeof({name}_state); }}\n"
        source.write_bytes(content + b'#ifdef __cplusplus\nextern "C"\n#endif\n' + size_of_state.encode())
        # Flags that come with `CC` are the last, so that they hold.
        program = list(itertools.takewhile(lambda word: word == "-m" or not word.startswith("-"), command))
        flags = command[len(program) :]
        if not _FAST_MATH.isdisjoint(flags):  # Its start-up code would flush denormals in all of Python.
            flags += ("-nostartfiles",)
        arguments = ["-O2", native, "-shared", "-fPIC", *flags, str(source), "-o", str(library), "-lm"]
        done = subprocess.run([*program, *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ExportError(
                f"The compiler {shlex.join(command)} failed. Name another in `CC`. It says: "
                f"{done.stderr.strip()[:600]}"
            )
        try:
            loaded = ctypes.CDLL(str(library))
        except OSError as error:
            raise ExportError(
                f"What the compiler {shlex.join(command)} built does not load on this machine. `CC` must not "
                f"name a cross compiler, and `TMPDIR` must be a folder whose programs may run. {error}"
            ) from None
    run, size = loaded[f"{name}_run"], loaded[f"{name}_state_size"]
    run.argtypes, size.restype = [ctypes.c_void_p] * (1 + arrays) + [ctypes.c_size_t], ctypes.c_size_t
    return run, size()
