"""Takes one chunk through a model's graph, choosing what each operation needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from kseq.streaming.graph.nodes import TracedOp, TracedValue
from kseq.streaming.timing import attention, framewise, patterns, rules, running
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.sizing import TIED_TO_LENGTH
from kseq.streaming.timing.values import Pattern, PendingPad, Streamed, Timed, Whole


class Walk:
    def __init__(
        self, chunk: Chunk, inputs: Mapping[TracedValue, Streamed], variables: Mapping[TracedValue, Any]
    ) -> None:
        self._chunk, self._variables = chunk, variables
        self._values: dict[TracedValue, Streamed] = {}
        for value, x in inputs.items():
            self._keep(value, x)

    def run(self, nodes: Sequence[TracedOp]) -> None:
        for node in nodes:
            self._chunk.node = node
            with node.scope():
                results = _results(self._chunk, node, [self._operand(value) for value in node.inputs])
            for value, result in zip(node.outputs, results, strict=True):
                self._keep(value, result)

    def result(self, value: TracedValue) -> Streamed:
        return patterns.concrete(self._chunk, self._operand(value))

    def _keep(self, value: TracedValue, x: Streamed) -> Streamed:
        if isinstance(x, Whole) or (isinstance(x, Timed) and not x.is_steady):
            self._chunk.sizing.note(x.tensor, value.sizes, x.axes)
        self._values[value] = x
        return x

    def _operand(self, value: TracedValue) -> Streamed:
        if value in self._values:
            return self._values[value]
        if value in self._variables:
            return self._keep(value, Whole(ops.convert_to_tensor(self._variables[value].value)))
        array = value.constant
        if not isinstance(array, np.ndarray) or "complex" in value.dtype:  # Keras has no type for these.
            return Whole(array)
        if array.tobytes() != value.twin.constant.tobytes():
            return self._keep(value, self._size(value))
        known = array.astype(float) if array.size <= patterns.most_known(self._chunk) else None
        return self._keep(value, Whole(ops.convert_to_tensor(array, value.dtype), known))

    def _size(self, value: TracedValue) -> Whole:
        """A number that the model read from a shape. A length is that of the frames so far."""
        chunk, (first, second) = self._chunk, (value.constant.item(), value.twin.constant.item())
        if first % 1 or second % 1:
            raise chunk.node.refusal(TIED_TO_LENGTH)
        for earlier, x in reversed(self._values.items()):
            if isinstance(x, PendingPad) or (isinstance(x, Timed) and not x.line.is_folded):
                times, rest = np.divmod([first, second], earlier.sizes[x.axes[0]])
                if not rest.any() and times[0] == times[1]:
                    y = chunk.done(x) if isinstance(x, PendingPad) else x
                    count = ops.reshape(running.count(chunk, y) * int(times[0]), value.shape)
                    is_behind = y.but(delay=max(y.delay, 0)).is_behind
                    return Whole(ops.cast(count, value.dtype), summary=chunk.node, is_behind=is_behind)
        size = ops.convert_to_tensor(chunk.sizing.needed(chunk.node, (first, second)))
        return Whole(ops.cast(ops.reshape(size, value.shape), value.dtype))


def _results(chunk: Chunk, node: TracedOp, operands: list[Streamed]) -> Sequence[Streamed]:
    if "refusal" in node.options:
        raise node.refusal(node.options["refusal"])
    made = _made_to_length(chunk, node)
    if not made and not any(x.axes for x in operands):
        return framewise.without_time(chunk, node, [x for x in operands if isinstance(x, Whole)])
    if node.axes is None:
        raise node.refusal(
            "is an operation that kseq does not know", "Write it with other functions of `keras.ops`."
        )
    targets = made | _time_axes(node, operands)
    if min(targets) < 0:
        return rules.along_time(chunk, node, operands)
    rules.require_no_summary(node, operands)
    parts = zip(operands, node.inputs, node.axes, strict=True)
    operands = [framewise.beside_time(chunk, *part, targets) for part in parts]
    axes = tuple(sorted(targets | _time_axes(node, operands)))
    if len(axes) > 2 or (len(axes) == 2 and len(node.outputs) > 1):
        raise node.refusal(attention.RELATES_ALL)
    if pattern := patterns.combined(node, operands, axes):
        return [pattern]
    if len(axes) == 2:
        operands = [x if isinstance(x, Pattern) else patterns.concrete(chunk, x) for x in operands]
        return [attention.crossed(node, operands, axes)]
    delay = max((x.delay for x in operands if isinstance(x, Timed)), default=0)
    return framewise.on_each(chunk, node, [patterns.concrete(chunk, x, delay) for x in operands], axes[0])


def _time_axes(node: TracedOp, operands: Sequence[Streamed]) -> set[int]:
    """What becomes of those of the operands."""
    return {mapping[axis] for x, mapping in zip(operands, node.axes or (), strict=True) for axis in x.axes}


def _made_to_length(chunk: Chunk, node: TracedOp) -> set[int]:
    """The time axes that a broadcast or a range adds."""
    if node.role not in ("broadcast", "positions"):
        return set()
    new = node.outputs[0].sizes
    old = np.ones_like(new)
    for value in node.inputs:
        old[len(new) - len(value.shape) :] = value.sizes
    return {
        a for a, size in enumerate(new) if (size != old[a]).any() and chunk.sizing.timeline_for(node, size)
    }
