"""Runs a whole model chunk by chunk."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kseq import engine
from kseq.base.blocks import Blocks
from kseq.base.ports import Arrays, Checker, arguments_by_name
from kseq.base.trees import Tensor, tensors_of, with_tensors
from kseq.engine.backend import backend
from kseq.streaming.hooks import HasStandIn
from kseq.streaming.inputs import ModelInputs, stepwise
from kseq.streaming.timing.analysis import analyse
from kseq.streaming.timing.plan import Chunked

_MOST_UNROLLED = 4  # Steps. A few are sooner taken than a kernel is called.
_LARGEST_FUSED = 2**14  # Values in the state of one row


class Stream:
    """Takes frames, shaped (batch, frames, ...), and gives the frames of `model`'s output that are now known.

        stream = kseq.Stream(model)
        for chunk in chunks:
            outputs = stream(chunk)
        stream.reset()

    The outputs, joined, are the first frames of what the model gives for the whole sequence. An output with
    no time axis describes the whole blocks so far. A layer that needs all of the future is refused by name.
    The stream has a state of its own, so one model can serve many streams; it reads the model's weights as
    they are at each call. Inputs and outputs are NumPy arrays, in the model's structure.

    Args:
        example_inputs: A batch of inputs, where the shapes are not known.
    """

    def __init__(self, model: Any, example_inputs: Any = None) -> None:
        if not isinstance(model, keras.layers.Layer):
            raise ValueError(f"`model` must be a Keras model or layer. Received a {type(model).__name__}.")
        self.model = model.export_model(True) if isinstance(model, HasStandIn) else model
        self._chunked: Chunked | None = None
        self._calls: dict[bool, Callable[[Sequence[Any]], list[Tensor]]] = {}
        self._state: list[Any] = []
        self._rows: int | None = None
        if example_inputs is not None or ModelInputs.are_known(self.model):
            self._prepare(example_inputs)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        chunked = self._chunked or self._prepare(named or (inputs[0] if len(inputs) == 1 else list(inputs)))
        values = self._checker(arguments_by_name(self._checker.names, inputs, named), self._rows)
        outputs = self._advance(values) if self._blocks.is_plain else self._blocks.feed(values, self._advance)
        if chunked.states or not self._blocks.is_plain:
            self._rows = len(values[chunked.timed[0]])
        arrays = list(outputs.values())
        return arrays[0] if chunked.structure == 0 else with_tensors(chunked.structure, arrays)

    @property
    def block(self) -> int:
        """The input frames to one step. Fewer are held back until the block is full."""
        return self._prepared().size

    @property
    def rate(self) -> Any:
        """The output frames for each input frame, a Fraction. A dict by output, if they differ."""
        return self._prepared().rate

    @property
    def delay(self) -> Any:
        """How many output frames the stream trails its input by. A dict by output, if they differ."""
        return self._prepared().delay

    def reset(self) -> None:
        """Starts a new sequence, which may have another batch size."""
        self._state, self._rows = [], None
        if self._chunked:
            self._blocks.reset()

    @property
    def state(self) -> Arrays:
        """The carried state, by name: empty at the start. It can be set, to resume a stream."""
        if not (self._chunked and self._rows):
            return {}
        values = zip(self._chunked.states, self._state or self._zeros(self._rows), strict=True)
        return {port.name: np.array(value) for port, value in values} | self._blocks.state(self._rows)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if not values:
            return self.reset()
        blocks = copy.copy(self._prepared())
        assert self._chunked
        self._state = list(Checker(self._chunked.states)(blocks.resumed(values)).values())
        self._blocks, self._rows = blocks, len(next(iter(values.values())))

    def _prepared(self) -> Blocks:
        if not self._chunked:
            raise ValueError("The shapes of the model's inputs are not known yet. Pass `example_inputs`.")
        return self._blocks

    def _prepare(self, examples: Any) -> Chunked:
        if not self.model.built and examples is not None:
            self.model(keras.tree.map_structure(keras.ops.convert_to_tensor, examples))
        inputs = ModelInputs(self.model, examples)
        chunked = analyse(inputs)
        ports = [port.resized(1, None) if port.name in chunked.timed else port for port in inputs.ports]
        self._checker = Checker([port.resized(0, chunked.only_batch) for port in ports], chunked.timed)
        self._blocks = Blocks(chunked.block, chunked.timed, chunked.paces, chunked.outputs)
        self._chunked = chunked
        return chunked

    def _zeros(self, rows: int) -> list[np.ndarray]:
        assert self._chunked
        return [np.zeros(port.sized(rows), port.dtype) for port in self._chunked.states]

    def _advance(self, values: Arrays) -> Arrays:
        assert self._chunked
        rows, frames = values[self._chunked.timed[0]].shape[:2]
        state, is_one_block = self._state or self._zeros(rows), frames == self._chunked.block
        results = (self._calls.get(is_one_block) or self._compile(is_one_block))([*values.values(), *state])
        self._state = results[: len(state)]
        return {
            p.name: np.asarray(x).copy()
            for p, x in zip(self._chunked.outputs, results[len(state) :], strict=True)
        }

    def _compile(self, is_one_block: bool) -> Callable[[Sequence[Any]], list[Tensor]]:
        """A single block has a function of its own, of fixed sizes."""
        assert self._chunked
        chunked, names = self._chunked, self._checker.names
        is_brief = is_one_block and chunked.most_steps <= _MOST_UNROLLED

        def advance(tensors: Sequence[Tensor]) -> list[Tensor]:
            state = {
                port.name: value for port, value in zip(chunked.states, tensors[len(names) :], strict=True)
            }
            with engine.override(stepwise) if is_brief else contextlib.nullcontext():
                outputs, after = chunked(dict(zip(names, tensors, strict=False)), state)
            return [*after.values(), *tensors_of(outputs)]

        ports = [
            p.resized(1, chunked.block) if is_one_block and p.name in chunked.timed else p
            for p in self._checker.ports
        ]
        # XLA would clamp an id that is out of range, and its larger depthwise convolutions are slow.
        is_small = sum(port.shape[1] or 0 for port in chunked.states) <= _LARGEST_FUSED
        fuse = is_brief and is_small and not chunked.looks_up and all(all(port.shape[1:]) for port in ports)
        self._calls[is_one_block] = backend().compile_call(
            advance, [*ports, *chunked.states], self.model.weights, fuse
        )
        return self._calls[is_one_block]
