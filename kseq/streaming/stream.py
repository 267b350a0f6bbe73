"""Runs a whole model chunk by chunk."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kseq import engine
from kseq.base.ports import Arrays, Checker, arguments_by_name
from kseq.base.trees import Tensor
from kseq.engine.backend import backend
from kseq.streaming.chunking import Chunked
from kseq.streaming.hooks import HasStandIn
from kseq.streaming.inputs import ModelInputs, stepwise


class Stream:
    """Takes frames, shaped (batch, frames, ...), and gives what `model` would for the sequence so far.

        stream = kseq.Stream(model)
        for chunk in chunks:
            outputs = stream(chunk)
        stream.reset()

    The model may hold kseq's or Keras's recurrent layers, causal convolutions and masks. A layer that needs
    the future is refused by name. The stream has a state of its own, so one model can serve many streams; it
    reads the model's weights as they are at each call. Inputs and outputs are NumPy arrays, in the model's
    structure.

    Args:
        example_inputs: A batch of inputs, where the shapes are not known or random values would not do.
    """

    def __init__(self, model: Any, example_inputs: Any = None) -> None:
        if not isinstance(model, keras.layers.Layer):
            raise ValueError(f"`model` must be a Keras model or layer. Received a {type(model).__name__}.")
        self.model = model.export_model(True) if isinstance(model, HasStandIn) else model
        self._chunked: Chunked | None = None
        self._calls: dict[bool, Callable[[Sequence[Any]], list[Tensor]]] = {}
        self._state: list[Any] = []
        if example_inputs is not None or ModelInputs.are_known(self.model):
            self._prepare(example_inputs)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        chunked = self._chunked or self._prepare(named or (inputs[0] if len(inputs) == 1 else list(inputs)))
        rows = self._state[0].shape[0] if self._state else None
        values = self._checker(arguments_by_name(self._checker.names, inputs, named), rows)
        rows, frames = values[chunked.timed[0]].shape[:2]
        state = self._state or [np.zeros(port.sized(rows), port.dtype) for port in chunked.states]
        call = self._calls.get(frames == 1) or self._compile(frames == 1)
        results = call([*values.values(), *state])
        self._state = results[: len(state)]
        outputs = [np.array(output) for output in results[len(state) :]]
        return outputs[0] if self._structure == 0 else keras.tree.pack_sequence_as(self._structure, outputs)

    def reset(self) -> None:
        """Starts a new sequence, which may have another batch size."""
        self._state = []

    @property
    def state(self) -> Arrays:
        """The carried state, by name: empty at the start. It can be set, to resume a stream."""
        ports = self._chunked.states if self._chunked and self._state else []
        return {port.name: np.array(value) for port, value in zip(ports, self._state, strict=True)}

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        ports = self._chunked.states if self._chunked else []
        self._state = list(Checker(ports)(values).values()) if values else []

    def _prepare(self, examples: Any) -> Chunked:
        if not self.model.built and examples is not None:
            self.model(keras.tree.map_structure(keras.ops.convert_to_tensor, examples))
        inputs = ModelInputs(self.model, examples)
        self._chunked = chunked = Chunked(inputs)
        ports = [port.resized(1, None) if port.name in chunked.timed else port for port in inputs.ports]
        self._checker = Checker([port.resized(0, None) for port in ports], chunked.timed)
        return chunked

    def _compile(self, one_frame: bool) -> Callable[[Sequence[Any]], list[Tensor]]:
        """A single frame has a function of its own, with no loop in it."""
        assert self._chunked is not None
        chunked, names = self._chunked, self._checker.names

        def advance(tensors: Sequence[Tensor]) -> list[Tensor]:
            state = {
                port.name: value for port, value in zip(chunked.states, tensors[len(names) :], strict=True)
            }
            with engine.override(stepwise) if one_frame else contextlib.nullcontext():
                outputs, after = chunked(dict(zip(names, tensors, strict=False)), state)
            self._structure = keras.tree.map_structure(lambda _: 0, outputs)
            return [*after.values(), *keras.tree.flatten(outputs)]

        ports = [p.resized(1, 1) if one_frame and p.name in chunked.timed else p for p in self._checker.ports]
        self._calls[one_frame] = backend().compile_call(
            advance, [*ports, *chunked.states], self.model.weights
        )
        return self._calls[one_frame]
