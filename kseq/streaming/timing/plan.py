"""A model as a function from a chunk and a state to outputs and the next state."""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import keras
from keras import ops

from kseq.base.blocks import Pace
from kseq.base.ports import Port, name_outputs
from kseq.base.trees import Tensor, with_tensors
from kseq.streaming.errors import CannotStream
from kseq.streaming.graph import reading
from kseq.streaming.graph.nodes import TracedOp, TracedValue
from kseq.streaming.inputs import ModelInputs
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.sizing import Sizing
from kseq.streaming.timing.state import StreamState, Warmup
from kseq.streaming.timing.values import Streamed, Timed, Whole, size_of
from kseq.streaming.timing.walk import Walk


class Chunked:
    """The streaming form of a model, from two traces of it whose lengths differ by a multiple of `unit`.

    Attributes:
        timed: The inputs that have a time axis. The others are given whole with every chunk.
        block: A chunk has a multiple of so many frames.
        paces: Those of the outputs that are sequences. The others describe all frames so far.
        outputs: The shapes of all of them.
        states: Each of shape (batch, width), and zeros at the start.
        lead: The input frames before every layer has had a frame.
        phase: The remainder by `block` of the lengths whose padding the stream follows.
        only_length, only_batch: The size that the model is written for, if it takes no other.
        most_steps: Those that a recurrent layer takes for one block.
        structure: That of the outputs, with 0 for each.
        suits_windows: Whether all frames are pooled, or a recurrent layer decodes a summary of them.
    """

    def __init__(
        self,
        inputs: ModelInputs,
        timed: Sequence[str],
        traces: Sequence[reading.ModelTrace],
        unit: int,
        is_probe: bool,
    ) -> None:
        self._inputs, self.timed, self.unit, self._is_probe = inputs, timed, unit, is_probe
        self._graph, (self._nodes, self._flaw) = traces[0], reading.pair(*traces)
        self._first = self._graph.inputs[inputs.names.index(timed[0])]
        self._batches, self._lengths = map(size_of, self._first.sizes[:2])
        self.only_batch, self.only_length = (a if a == b else None for a, b in (self._batches, self._lengths))
        self.structure = self._graph.structure
        self._widths: dict[Fraction, int] = {}
        shapes = [
            (*value.shape[:1], unit, *value.shape[2:]) if name in timed else value.shape
            for name, value in zip(inputs.names, self._graph.inputs, strict=False)
        ]
        reading.outlined(reading.tracer(), self._survey, inputs, shapes)

    def __call__(
        self, values: Mapping[str, Tensor], state: Mapping[str, Tensor], is_warm: bool = False
    ) -> tuple[Any, dict[str, Tensor]]:
        """The model's outputs, in its own structure, and the next state. It does less if it `is_warm`."""
        _, outputs, after = self._advance(values, state, is_warm)
        return with_tensors(self.structure, [x and x.tensor for x in outputs]), after

    @property
    def warms_up(self) -> bool:
        """Whether the first steps differ from the later ones."""
        return bool(self._widths)

    @property
    def looks_up(self) -> bool:
        """Whether the model reads a table by index."""
        return any("gather" in node.name.lower() for node in self._nodes)

    def is_warm(self, state: Mapping[str, Tensor]) -> Tensor:
        """Whether those are over, as a scalar."""
        return Warmup(self._widths, state, None, False).has_ended()

    def _survey(self, *tensors: Tensor) -> list[Tensor]:
        chunk, outputs, after = self._advance(dict(zip(self._inputs.names, tensors, strict=True)), None)
        self.block, self.lead, self.suits_windows = chunk.sizing.block, chunk.lead, chunk.suits_windows
        self.states = [
            Port(name, (None, value.shape[1]), keras.backend.standardize_dtype(value.dtype))
            for name, value in after.items()
        ]
        named = dict(zip(self._names, zip(outputs, self._graph.outputs, strict=True), strict=True))
        self.paces = {
            name: Pace(x.line.rate, x.delay) for name, (x, _) in named.items() if isinstance(x, Timed)
        }
        self.outputs = [
            Port(name, tuple(a if a == b else None for a, b in value.sizes.tolist()), value.dtype)
            for name, (x, value) in named.items()
            if x
        ]
        self.most_steps = int(max(chunk.recurrent_rates, default=0) * self.block)
        self.phase = self._lengths[0] % self.block
        summary = next((x.summary for x in outputs if isinstance(x, Whole) and x.summary), None)
        if not (self.paces or summary or self._is_probe):
            raise CannotStream(f"No output of {self._inputs.model.name!r} depends on {list(self.timed)}.")
        if self.phase and summary and not self._is_probe:
            raise summary.refusal(
                f"describes {self._lengths[0]} frames, and a stream takes whole blocks of {self.block}",
                f"Give the model's input a length that is a multiple of {self.block}, or None.",
            )
        return []

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(name_outputs(self.structure))

    def _advance(
        self, values: Mapping[str, Tensor], before: Mapping[str, Tensor] | None, is_warm: bool = False
    ) -> tuple[Chunk, list[Timed | Whole | None], dict[str, Tensor]]:
        rows, frames = ops.shape(values[self.timed[0]])[:2]
        warmup = Warmup(self._widths, before, rows, is_warm)

        def walked(is_last: bool) -> tuple[Chunk, list[Timed | Whole | None]]:
            state = StreamState(before, rows, self._batches)
            chunk = Chunk(Sizing(self._lengths, self.unit, frames), state, warmup, is_last)
            return chunk, self._outputs(chunk, values)

        chunk, outputs = walked(is_last=False)
        if any(isinstance(x, Whole) and x.is_behind for x in outputs):
            # Such an output is what the model would give if the sequence ended here, which it may not.
            outputs = [
                last if isinstance(x, Whole) else x for x, last in zip(outputs, walked(True)[1], strict=True)
            ]
        new_frames = {rate: chunk.sizing.count(rate) for rate in self._widths}
        return chunk, outputs, chunk.state.after | warmup.after(new_frames)

    def _outputs(self, chunk: Chunk, values: Mapping[str, Tensor]) -> list[Timed | Whole | None]:
        chunk.node = self._start
        given: dict[TracedValue, Streamed] = {
            value: chunk.timed(value, values[name], 1, Fraction(1), 0)
            if name in self.timed
            else Whole(values[name])
            for name, value in zip(self._inputs.names, self._graph.inputs, strict=False)
        }
        weights = zip(self._graph.inputs[len(given) :], self._inputs.model.variables, strict=True)
        walk = Walk(chunk, given, dict(weights))
        walk.run(self._nodes)
        if self._flaw:
            raise self._flaw
        makers = {value: node for node in self._nodes for value in node.outputs}
        outputs = [
            self._as_output(walk, makers.get(value, self._start), value) for value in self._graph.outputs
        ]
        sequences = [x for x in outputs if isinstance(x, Timed)]
        for place, (x, value) in enumerate(zip(outputs, self._graph.outputs, strict=True)):
            if isinstance(x, Timed):  # Outputs of one rate come in step.
                alike = [x] if self._is_probe else [y for y in sequences if y.line.rate == x.line.rate]
                outputs[place] = chunk.laid(
                    x, max(0, *(y.delay for y in alike)), owner=makers.get(value, self._start)
                )
        return outputs

    def _as_output(self, walk: Walk, maker: TracedOp, value: TracedValue) -> Timed | Whole | None:
        x = walk.result(value)
        if (isinstance(x, Whole) and not x.waits_for) or (
            isinstance(x, Timed) and x.axis == 1 and not x.line.is_folded
        ):
            return x
        if self._is_probe:
            return None
        if isinstance(x, Whole):
            raise maker.refusal(
                "gives what it makes of the first frames alone, and kseq has no rule for that"
            )
        if not isinstance(x, Timed):
            raise maker.refusal("gives an output with two time axes", "Leave that output out.")
        raise maker.refusal(
            "gives an output whose time is not axis 1 alone",
            "End the model with a `Permute` or a `Reshape`, to (batch, time, ...).",
        )

    @functools.cached_property
    def _start(self) -> TracedOp:
        node = TracedOp("input", "", (), (), index=len(self._nodes))
        node.place = self._graph.model
        return node
