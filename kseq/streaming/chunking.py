"""A model as a function from a chunk and a state to outputs and the next state, checked to be faithful.

`Stream` and streaming export both run this function.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kseq import engine
from kseq.base.errors import plain_message
from kseq.base.ports import Arrays, Port, name_outputs, relative_errors
from kseq.base.trees import Tensor
from kseq.base.walking import call_for_inference, is_half_precision, layer_paths
from kseq.cells import Cell
from kseq.engine.backend import backend
from kseq.private.patching import redirect
from kseq.streaming.inputs import ModelInputs, stepwise
from kseq.streaming.rerouting import CannotStream, Rerouting, StreamState
from kseq.streaming.watching import Observed, watching

_CHUNKS = slice(0, 3), slice(3, 4), slice(4, 7)
_FRAMES = 7


class _Attempt(NamedTuple):
    outputs: Arrays | None  # None if the model raised.
    state: dict[str, Tensor]
    calls: dict[tuple[str, int], Observed]
    error: Exception | None = None


class Chunked:
    """The streaming form of a model. Making one tries a short sequence, and refuses what does not agree.

    Attributes:
        timed: The inputs that have a time axis. The others are given whole with every chunk.
        states: Each of shape (batch, width), and zeros at the start.
        sequence_outputs: The outputs that have a frame for each frame. The others describe all frames so far.
    """

    def __init__(self, inputs: ModelInputs, cells: Mapping[int, Cell] | None = None) -> None:
        self._inputs, self._cells = inputs, cells or {}
        self._paths = layer_paths(inputs.model)
        self._tolerance = 3e-2 if is_half_precision(inputs.model) else 1e-4
        refusals = []
        for timed in inputs.time_axes():
            try:
                self.states, self.sequence_outputs = self._examine(timed)
            except CannotStream as refusal:
                refusals.append(refusal)
            else:
                self.timed = timed
                return
        raise refusals[0] if refusals else CannotStream(f"No input of {inputs.model.name!r} has a time axis.")

    def __call__(
        self, values: Mapping[str, Tensor], state: Mapping[str, Tensor] | None
    ) -> tuple[Any, dict[str, Tensor]]:
        """The model's outputs, in its own structure, and the next state. None is the state at the start."""
        carried = StreamState(self._paths, state)
        return self._run(values, carried), carried.after

    def _run(self, values: Mapping[str, Tensor], carried: StreamState) -> Any:
        with redirect(Rerouting(self._cells, carried).replacements()):
            return call_for_inference(self._inputs.model, self._inputs.packed(values))

    def _examine(self, timed: Sequence[str]) -> tuple[list[Port], list[str]]:
        values = self._inputs.draw(np.random.default_rng(0), 4, _FRAMES, timed)
        whole, parts, state = self._try(values, None), [], None
        for chunk in _CHUNKS:
            parts.append(self._try({k: v[:, chunk] if k in timed else v for k, v in values.items()}, state))
            state = parts[-1].state
        kinds = {
            name: self._kind(output, [(part.outputs or {}).get(name) for part in parts])
            for name, output in (whole.outputs or {}).items()
        }
        if not kinds or not set(kinds.values()) <= {"sequence", "summary"}:
            raise self._refusal(whole, parts) from next((t.error for t in (whole, *parts) if t.error), None)
        states = [
            Port(name, (None, value.shape[1]), keras.backend.standardize_dtype(value.dtype))
            for name, value in whole.state.items()
        ]
        return states, [name for name, kind in kinds.items() if kind == "sequence"]

    def _try(self, values: Arrays, state: Mapping[str, Tensor] | None) -> _Attempt:
        carried = StreamState(self._paths, state)
        tensors = {name: ops.convert_to_tensor(value) for name, value in values.items()}
        try:
            with (
                backend().without_tf32(),
                keras.StatelessScope(),
                engine.override(stepwise),
                watching(self._inputs.model) as calls,
            ):
                outputs = self._run(tensors, carried)
        except CannotStream as refusal:
            raise CannotStream(plain_message(refusal)) from None
        except Exception as error:  # A layer that is tied to one length may raise anything.
            return _Attempt(None, carried.after, calls, error)
        return _Attempt(
            {name: ops.convert_to_numpy(x) for name, x in name_outputs(outputs).items()}, carried.after, calls
        )

    def _kind(self, whole: Tensor, parts: Sequence[Tensor | None]) -> str | None:
        """How chunks give `whole`: side by side ("sequence"), by the last one ("summary"), or not at all."""
        if any(part is None for part in parts):
            return None
        whole, *parts = map(ops.convert_to_numpy, (whole, *parts))
        kind, found = "summary", parts[-1]
        # Left padding lengthens every chunk by the same history.
        extra = whole.shape[1] - _FRAMES if whole.ndim > 1 else -1
        shapes = (
            [(len(whole), c.stop - c.start + extra, *whole.shape[2:]) for c in _CHUNKS] if extra >= 0 else []
        )
        if [part.shape for part in parts] == shapes:
            kind = "padded" if extra else "sequence"
            found = np.concatenate([parts[0], *(part[:, extra:] for part in parts[1:])], axis=1)
        return kind if relative_errors(whole, found).max(initial=0) <= self._tolerance else None

    def _refusal(self, whole: _Attempt, parts: Sequence[_Attempt]) -> CannotStream:
        """Names the first layer at which the chunks part ways with the whole sequence."""
        culprit = self._inputs.model
        for key, call in whole.calls.items():
            pieces = [part.calls[key] for part in parts if key in part.calls]
            if len(pieces) < len(parts) or not self._agree(call.outputs, [piece.outputs for piece in pieces]):
                sound = len(pieces) < len(parts) or self._agree(
                    call.inputs, [piece.inputs for piece in pieces]
                )
                culprit = call.operation if sound else call.caller
                break
        remedy = "Give the model whole sequences instead, or leave that work to the caller."
        pads = getattr(culprit, "padding", None) in ("valid", "same", "causal")
        if pads and hasattr(culprit, "kernel_size"):
            remedy = 'A Conv1D streams with `padding="causal"` and a stride of 1.'
        error = next((trial.error for trial in (whole, *parts) if trial.error), None)
        return CannotStream(
            f"The layer {self._paths.get(id(culprit), culprit.name)!r} ({type(culprit).__name__}) cannot "
            "stream: it needs the future, or the whole sequence at once, so chunks would not give what the "
            "sequence "
            f"gives. {remedy}" + (f" On a chunk, the model raised: {plain_message(error)}" if error else "")
        )

    def _agree(self, whole: Sequence[Tensor] | None, parts: Sequence[Sequence[Tensor] | None]) -> bool:
        if whole is None or any(part is None or len(part) != len(whole) for part in parts):
            return False
        return all(self._kind(x, [part[index] for part in parts if part]) for index, x in enumerate(whole))
