"""Runs an exported file of either format: NumPy in and out, in float, with the state carried."""

import os
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kseq.base.ports import Arrays, Checker, Port, arguments_by_name
from kseq.export.errors import ExportError
from kseq.export.runtime.sessions import Session, open_session

STATE_IN, STATE_OUT = "state_in_", "state_out_"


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
        returned = {port.name for port in session.outputs}
        bare = [port._replace(name=port.name.removeprefix(STATE_IN)) for port in session.inputs]
        self.states = [port for port in bare if STATE_OUT + port.name in returned]
        self._carried = [(STATE_IN + port.name, STATE_OUT + port.name) for port in self.states]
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
            first.shape[1] if first and (self.states or session.metadata["sequence_outputs"]) else None
        )
        self._one_row = bool(session.metadata) and all(port.shape[:1] == (1,) for port in session.inputs)
        self._integer = any(port.scale for port in (*self.inputs, *self.outputs))
        self._checker = Checker(
            [self._as_accepted(port) for port in self.inputs],
            self._timed if self.states else (),
            session.metadata.get("may_be_empty", ()),
            batch_first=bool(session.metadata),
        )
        self.reset()

    @property
    def streaming(self) -> bool:
        return bool(self.states)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        outputs = self.feed(arguments_by_name(self._names, inputs, named))
        if self._structure == "dict":
            return outputs
        return next(iter(outputs.values())) if self._structure == "array" else list(outputs.values())

    def feed(self, inputs: Mapping[str, Any]) -> Arrays:
        """One call, with inputs and outputs under their names in the file."""
        arrays = self._checker(inputs, self._rows)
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

    @property
    def state(self) -> Arrays:
        """The carried state in float, by name: empty at the start. It can be set, to resume a stream."""
        return {
            p.name: _decoded(p, self._raw_state[STATE_IN + p.name]) for p in self.states if self._raw_state
        }

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self.reset()
        if values:
            arrays = Checker([self._as_accepted(port) for port in self.states])(values)
            self._raw_state = {
                STATE_IN + port.name: _encoded(port, arrays[port.name]) for port in self.states
            }
            self._rows = len(arrays[self.states[0].name])

    def _advance(self, feed: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        length = feed[self._timed[0]].shape[1] if self._frames else None
        if length == self._frames:
            outputs = self.session.run(feed | state)
            return outputs, {before: outputs[after] for before, after in self._carried}
        assert length and self._frames
        if length % self._frames:
            raise ValueError(f"The file takes {self._frames} frames at a time. Received {length}.")
        pieces = []
        for t in range(0, length, self._frames):
            frames = {name: feed[name][:, t : t + self._frames] for name in self._timed}
            outputs, state = self._advance(feed | frames, state)
            pieces.append({name: outputs[name] for name in self.session.metadata["sequence_outputs"]})
        return outputs | _joined(pieces, 1), state

    def _initial(self, rows: int) -> Arrays:
        return {STATE_IN + p.name: np.full(p.sized(rows), p.zero_point, p.dtype) for p in self.states}

    def _as_accepted(self, port: Port) -> Port:
        port = port.resized(0, None) if self._one_row else port
        return port.resized(1, None) if self._frames and port.name in self._timed else port


def load(path: str | os.PathLike[str], threads: int = 1) -> Runner:
    """Opens a .tflite or .onnx file, whose runtime may use that many `threads`."""
    content = Path(path).read_bytes()
    try:
        return open_bytes(content, threads)
    except Exception as error:  # Each runtime has its own errors.
        raise ExportError(
            f"{os.fspath(path)!r} is not a whole, valid TFLite or ONNX model. It may be cut short, or be "
            f"another kind of file; export it again. The runtime says: {str(error).strip()[:300]}"
        ) from error


def state_pairs(inputs: Iterable[str], outputs: Container[str]) -> dict[str, str]:
    """For the name of each state's input, that of its output."""
    pairs = {name: STATE_OUT + name.removeprefix(STATE_IN) for name in inputs if name.startswith(STATE_IN)}
    return {before: after for before, after in pairs.items() if after in outputs}


def open_bytes(content: bytes, threads: int = 1) -> Runner:
    return Runner(open_session(content, threads))


def _encoded(port: Port, value: np.ndarray) -> np.ndarray:
    if not port.scale:
        return value
    limits = np.iinfo(port.dtype)
    levels = np.rint(np.nan_to_num(value) / port.scale) + port.zero_point
    return np.clip(levels, limits.min, limits.max).astype(port.dtype)


def _decoded(port: Port, value: np.ndarray) -> np.ndarray:
    return (value.astype("float32") - port.zero_point) * np.float32(port.scale) if port.scale else value


def _row(arrays: Arrays, index: int) -> Arrays:
    return {name: value[index : index + 1] for name, value in arrays.items()}


def _joined(parts: Sequence[Arrays], axis: int) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}
