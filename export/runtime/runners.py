"""Runs an exported file of any format: NumPy in and out, in float, with the state carried."""

import copy
import functools
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from kseq.base.blocks import Blocks, Pace
from kseq.base.ports import STATE_IN, STATE_OUT, Arrays, Checker, Port, arguments_by_name
from kseq.export.errors import ExportError
from kseq.export.runtime.compiled import CSession, is_c
from kseq.export.runtime.sessions import Session, open_session
from kseq.export.runtime.text import TextGenerator


class Runner:
    """Call it as the model is called: with an array, a list or a dict of them, or by keyword.

    A streaming file's state is carried from call to call until `reset()`. Several threads may share a runner
    that does not stream.

    Attributes:
        inputs, outputs: The model's own, in the file's types.
        states: The state's inputs, under their bare names.
        metadata: What the model had stored with it, such as a vocabulary.
    """

    _raw_state: Arrays
    _rows: int | None

    def __init__(self, session: Session) -> None:
        self.session = session
        pairs = state_pairs(*([port.name for port in side] for side in (session.inputs, session.outputs)))
        self.states = [
            p._replace(name=p.name.removeprefix(STATE_IN)) for p in session.inputs if p.name in pairs
        ]
        self._carried = list(pairs.items())
        hidden = {name for pair in self._carried for name in pair}
        self.inputs = [port for port in session.inputs if port.name not in hidden]
        self.outputs = [port for port in session.outputs if port.name not in hidden]
        self.metadata = session.metadata.get("model", {})
        self._names = [port.name for port in self.inputs]
        self._structure = session.metadata.get("structure", "array" if len(self.outputs) == 1 else "dict")
        self._timed = session.metadata.get("timed", ())
        # Where a file is fixed at one row or one frame, as for a microcontroller, this class loops.
        first = next((port for port in self.inputs if port.name in self._timed), None)
        self._frames = (
            first.shape[1]
            if first and (self.states or session.metadata["sequence_outputs"] or "block" in session.metadata)
            else None
        )
        size = self._frames or session.metadata.get("block", 1)
        self._blocks = Blocks(size, self._timed, paces_of(session.metadata), self.outputs)
        self._one_row = bool(session.metadata) and all(port.shape[:1] == (1,) for port in session.inputs)
        self._integer = any(port.scale for port in (*self.inputs, *self.outputs))
        self._checker = Checker(
            [self._as_accepted(port) for port in self.inputs],
            self._timed if self.streaming else (),
            session.metadata.get("may_be_empty", ()),
            batch_first=bool(session.metadata),
        )
        self.reset()

    @property
    def streaming(self) -> bool:
        return bool(self.states) or not self._blocks.is_plain

    @property
    def block(self) -> int:
        """As `kseq.Stream`'s. For a file of one length, it is that length."""
        return self._blocks.size

    @property
    def rate(self) -> Any:
        return self._blocks.rate

    @property
    def delay(self) -> Any:
        return self._blocks.delay

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        outputs = self.feed(arguments_by_name(self._names, inputs, named))
        if self._structure == "dict":
            return outputs
        return next(iter(outputs.values())) if self._structure == "array" else list(outputs.values())

    def generate(self, texts: Any, *, seed: int | None = None, **inputs: Any) -> Any:
        """For a generator's file: a text for each source or prompt, as the model's `generate` gives.

        `inputs` are any `prefix` or `condition`. With `Sample`, `seed` decides the draws.
        """
        return self._text_generator(self.feed, texts, seed, **inputs)

    @functools.cached_property
    def _text_generator(self) -> TextGenerator:
        return TextGenerator(self.inputs, self.metadata)

    def feed(self, inputs: Mapping[str, Any]) -> Arrays:
        """One call, with inputs and outputs under their names in the file."""
        arrays = self._checker(inputs, self._rows)
        if self._blocks.is_plain:
            return self._run(arrays)
        outputs, self._rows = self._blocks.feed(arrays, self._run), len(arrays[self._timed[0]])
        return outputs

    def _run(self, arrays: Arrays) -> Arrays:
        feed = {p.name: _encoded(p, arrays[p.name]) for p in self.inputs} if self._integer else arrays
        rows = len(feed[self._names[0]]) if self.states or self._one_row else 0
        state = self._raw_state or self._initial(rows)
        if self._one_row and rows > 1:
            results = [self._advance(_row(feed, i), _row(state, i)) for i in range(rows)]
            outputs, state = (_joined(parts, 0) for parts in zip(*results, strict=True))
        else:
            outputs, state = self._advance(feed, state)
        if state:
            self._raw_state, self._rows = state, rows
        return {port.name: _decoded(port, outputs[port.name]) for port in self.outputs}

    def reset(self) -> None:
        """Starts a new stream, which may have another batch size."""
        self._raw_state, self._rows = {}, None
        self._blocks.reset()

    @property
    def state(self) -> Arrays:
        """The carried state in float, by name: empty at the start. It can be set, to resume a stream."""
        if not self._rows:
            return {}
        raw = self._raw_state or self._initial(self._rows)
        return {p.name: _decoded(p, raw[STATE_IN + p.name]) for p in self.states} | self._blocks.state(
            self._rows
        )

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if not values:
            return self.reset()
        blocks = copy.copy(self._blocks)
        arrays = Checker([self._as_accepted(port) for port in self.states])(blocks.resumed(values))
        self._raw_state = {STATE_IN + port.name: _encoded(port, arrays[port.name]) for port in self.states}
        self._blocks, self._rows = blocks, len(next(iter(values.values())))

    def _advance(self, feed: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        length = feed[self._timed[0]].shape[1] if self._frames else None
        if length == self._frames:
            outputs = self.session.run(feed | state)
            return outputs, {before: outputs[after] for before, after in self._carried}
        assert length and self._frames
        pieces = []
        for t in range(0, length, self._frames):
            frames = {name: feed[name][:, t : t + self._frames] for name in self._timed}
            outputs, state = self._advance(feed | frames, state)
            pieces.append({name: outputs[name] for name in self._blocks.paces})
        return outputs | _joined(pieces, 1), state

    def _initial(self, rows: int) -> Arrays:
        return {STATE_IN + p.name: np.full(p.sized(rows), p.zero_point, p.dtype) for p in self.states}

    def _as_accepted(self, port: Port) -> Port:
        port = port.resized(0, None) if self._one_row else port
        return port.resized(1, None) if self._frames and port.name in self._timed else port


def load(path: str | os.PathLike[str], threads: int = 1) -> Runner:
    """Opens a .tflite or .onnx file, whose runtime may use that many `threads`, or a .c file.

    A .c file is a program, which this compiles and runs: load only one that you would build yourself.
    """
    content = read(path)
    try:
        return open_bytes(content, threads)
    except ExportError as error:
        raise ExportError(f"Cannot load {os.fspath(path)!r}. {error}") from None
    except Exception as error:  # Each runtime has its own errors.
        raise ExportError(
            f"{os.fspath(path)!r} is not a whole, valid TFLite or ONNX model. It may be cut short, or be "
            f"another kind of file; export it again. The runtime says: {str(error).strip()[:300]}"
        ) from error


def read(path: str | os.PathLike[str]) -> bytes:
    """Only a name that ends in .c gives C, so that code cannot pass for a model that is only data."""
    content, name, suffix = Path(path).read_bytes(), os.fspath(path), Path(path).suffix.lower()
    if not is_c(content) and suffix in (".c", ".h"):
        raise ExportError(f"{name!r} is not a file that `to_c` wrote, so it is not compiled.")
    if is_c(content) and suffix == ".h":
        raise ExportError(
            f"{name!r} is only the header. The model is in {Path(path).with_suffix('.c').name!r}."
        )
    if is_c(content) and suffix != ".c":
        raise ExportError(f"{name!r} holds C, which is compiled and run only from a name that ends in .c.")
    return content


def state_pairs(inputs: Iterable[str], outputs: Container[str]) -> dict[str, str]:
    """For the name of each state's input, that of its output."""
    pairs = {name: STATE_OUT + name.removeprefix(STATE_IN) for name in inputs if name.startswith(STATE_IN)}
    return {before: after for before, after in pairs.items() if after in outputs}


def paces_of(metadata: Mapping[str, Any]) -> dict[str, Pace]:
    """A file that states none gives a frame for each frame, at once."""
    rates, delays = metadata.get("rates", {}), metadata.get("delays", {})
    names = metadata.get("sequence_outputs", ())
    return {name: Pace(Fraction(*rates.get(name, [1])), delays.get(name, 0)) for name in names}


def open_bytes(content: bytes, threads: int = 1) -> Runner:
    return Runner(open_session(content, threads))


def open_c(compiler: Sequence[str], content: bytes) -> Runner:
    """The child process that verifies would not see a `CC` that was set after it started."""
    return Runner(CSession(content, compiler))


def _encoded(port: Port, value: np.ndarray) -> np.ndarray:
    if not port.scale:
        return value
    limits = np.iinfo(port.dtype)
    value = value.astype("float64") if limits.bits > 16 else value
    with np.errstate(over="ignore"):
        levels = np.rint(np.nan_to_num(value) / port.scale) + port.zero_point
    return np.clip(levels, limits.min, limits.max).astype(port.dtype)


def _decoded(port: Port, value: np.ndarray) -> np.ndarray:
    return (value.astype("float32") - port.zero_point) * np.float32(port.scale) if port.scale else value


def _row(arrays: Arrays, index: int) -> Arrays:
    return {name: value[index : index + 1] for name, value in arrays.items()}


def _joined(parts: Sequence[Arrays], axis: int) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}
