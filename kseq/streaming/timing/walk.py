"""Takes one chunk through a model's graph, choosing the rule for each operation."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from kseq.base.trees import Tensor
from kseq.streaming.errors import CannotStream
from kseq.streaming.graph.nodes import Axes, TracedOp, TracedValue
from kseq.streaming.timing import attention, patterns, running, shapes, windows
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.sizing import TIED_TO_LENGTH
from kseq.streaming.timing.values import Padding, Pattern, Streamed, Timed, Whole

# By its role, what an operation does when it works along time.
RULES: Mapping[str, Callable[..., list[Streamed]]] = {
    "window": windows.window,
    "max_pool": windows.pooling,
    "average_pool": windows.pooling,
    "spread": windows.spread,
    "resize": windows.resize,
    "reshape": shapes.reshape,
    "slice": shapes.part,
    "pad": shapes.pad,
    "concatenate": shapes.concatenate,
    "sweep": running.sweep,
    "cumsum": running.cumsum,
    **dict.fromkeys(["sum", "mean", "max", "min"], running.reduction),
}
_READ_PADDING = "window", "max_pool", "average_pool"
_REASONS = {
    "softmax": "normalizes over all frames, so it needs the future",
    "flip": "reads the sequence backwards, so it needs the future",
    **dict.fromkeys(["dot", "transform", "sort"], windows.MIXES_ALL),
}
_REMEDIES = {
    "MelSpectrogram": "Its decibels are cut off below the loudest of all: pass `power_to_db=False`, and take the logarithm after it."
}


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
                results = self._results(node, [self._operand(value) for value in node.inputs])
            for value, result in zip(node.outputs, results, strict=True):
                self._keep(value, result)

    def result(self, value: TracedValue) -> Streamed:
        return self._concrete(self._operand(value))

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
        return self._keep(value, self._constant(value))

    def _constant(self, value: TracedValue) -> Whole:
        array, other = value.constant, value.twin.constant
        if not isinstance(array, np.ndarray):
            return Whole(array)
        if array.tobytes() == other.tobytes():
            is_known = array.size <= patterns.most_known(self._chunk) and "complex" not in value.dtype
            return Whole(
                ops.convert_to_tensor(array, value.dtype) if "complex" not in value.dtype else array,
                array.astype(float) if is_known else None,
            )
        # The model has read a size.
        pair, node = (array.item(), other.item()), self._chunk.node
        if pair[0] % 1 or pair[1] % 1:
            raise node.refusal(TIED_TO_LENGTH)
        for x in reversed(self._values.values()):
            first, second = x.sizes[x.axis].tolist() if isinstance(x, Timed) else (1, 0)
            if (
                isinstance(x, Timed)
                and pair[0] % first == 0
                and pair[0] // first * second == pair[1]
                and not (x.line.is_folded or x.limit)
            ):
                count = running.count(self._chunk, x) * (pair[0] // first)
                tensor = ops.cast(ops.reshape(count, value.shape), value.dtype)
                return Whole(tensor, summary=node, is_behind=x.is_behind or x.delay < 0 < x.line.surplus)
        size = ops.convert_to_tensor(self._chunk.sizing.needed(node, pair))
        return Whole(ops.cast(ops.reshape(size, value.shape), value.dtype))

    def _concrete(self, x: Streamed, delay: int = 0) -> Streamed:
        if isinstance(x, Pattern) and len(x.axes) == 1:
            return self._chunk.once(
                ("pattern", x, delay), lambda: patterns.as_sequence(self._chunk, x, delay)
            )
        return self._chunk.done(x) if isinstance(x, Padding) else x

    def _results(self, node: TracedOp, operands: list[Streamed]) -> Sequence[Streamed]:
        if "refusal" in node.options:
            raise node.refusal(node.options["refusal"])
        made = self._made_to_length(node, operands)
        if not made and not any(x.axes for x in operands):
            return self._without_time(node, operands)  # type: ignore[arg-type]
        if node.axes is None:
            raise node.refusal(
                "is an operation that kseq does not know", "Write it with other functions of `keras.ops`."
            )
        targets = made | {
            mapping[axis] for x, mapping in zip(operands, node.axes, strict=True) for axis in x.axes
        }
        if min(targets) < 0:
            return self._along_time(node, operands)
        self._require_no_summary(node, operands)
        parts = zip(operands, node.inputs, node.axes, strict=True)
        operands = [self._beside_time(node, *part, targets) for part in parts]
        targets |= {mapping[axis] for x, mapping in zip(operands, node.axes, strict=True) for axis in x.axes}
        if len(axes := tuple(sorted(targets))) > 2 or (len(axes) == 2 and len(node.outputs) > 1):
            raise node.refusal("relates every frame to every other, and kseq has no rule for that")
        if pattern := patterns.combined(node, operands, axes):
            return [pattern]
        if len(axes) == 2:
            return [
                attention.crossed(
                    node, [x if isinstance(x, Pattern) else self._concrete(x) for x in operands], axes
                )
            ]
        delay = max((x.delay for x in operands if isinstance(x, Timed)), default=0)
        return self._frame_by_frame(node, [self._concrete(x, delay) for x in operands], axes[0])

    def _made_to_length(self, node: TracedOp, operands: Sequence[Streamed]) -> set[int]:
        """The time axes that a broadcast or a range adds."""
        if node.role not in ("broadcast", "positions"):
            return set()
        old, new = node.inputs[0].sizes if operands else (), node.outputs[0].sizes
        stretched = [
            a for a in range(len(new)) if len(new) - a > len(old) or (old[a - len(new)] != new[a]).any()
        ]
        return {axis for axis in stretched if self._chunk.sizing.timeline_for(node, new[axis])}

    def _without_time(self, node: TracedOp, operands: Sequence[Whole]) -> list[Whole]:
        chunk, rank = self._chunk, len(node.outputs[0].shape)
        varies = {node.options["axis"]} if node.role == "positions" else set(range(rank))
        if node.role == "positions":
            tensors: Sequence[Tensor] = [self._positions(node, {})]
        else:
            tensors = chunk.again(node, [x.tensor for x in operands], {})
        if node.axes and (node.role in patterns.MOVES or min(sum(node.axes, ()), default=0) >= 0):
            # An axis that the operation itself adds, as `one_hot` does, is not known to repeat.
            varies = set() if node.role == "broadcast" else varies.difference(*node.axes)
            for x, value, mapping in zip(operands, node.inputs, node.axes, strict=True):
                varies |= {
                    t for a, t in enumerate(mapping) if a not in x.repeats_along and value.sizes[a].max() > 1
                }
        known = patterns.known_result(node, operands, patterns.most_known(chunk))
        summary = next((x.summary for x in operands if x.summary), None)
        chunk.suits_windows |= node.role == "sweep" and summary is not None
        repeats, is_behind = frozenset(range(rank)) - varies, any(x.is_behind for x in operands)
        return [Whole(tensor, known, repeats, summary, is_behind) for tensor in tensors]

    def _positions(self, node: TracedOp, extents: Mapping[int, Any]) -> Tensor:
        (result,), axis = node.outputs, node.options["axis"]
        shape = self._chunk.shape(result.sizes, extents)
        line = ops.cast(ops.arange(shape[axis]), result.dtype) * node.options["step"] + node.options["start"]
        column = ops.reshape(line, [-1 if each == axis else 1 for each in range(len(shape))])
        return ops.broadcast_to(column, shape) if len(shape) > 1 else column

    def _beside_time(
        self, node: TracedOp, x: Streamed, value: TracedValue, mapping: Axes, targets: set[int]
    ) -> Streamed:
        """An operand's own axis may meet time only if it repeats itself, or if it holds a known pattern."""
        met = [
            a
            for a, target in enumerate(mapping)
            if target in targets and a not in x.axes and value.sizes[a].max() > 1
        ]
        if not met:
            return x
        if isinstance(x, Whole) and x.repeats_along.issuperset(met):
            first = x.tensor[tuple(slice(1) if axis in met else slice(None) for axis in range(len(mapping)))]
            if x.number is not None or len(met) > 1:
                return (
                    dataclasses.replace(x, tensor=first)
                    if x.number is None
                    else Pattern(value, tuple(met), np.asarray(x.number))
                )
            return self._steady(node, first, value, met[0])
        if (
            isinstance(x, Whole)
            and (pattern := patterns.recognized(x, value))
            and set(met) <= set(pattern.axes)
        ):
            return pattern
        raise node.refusal(
            "has a value of its own for each position, so it takes only sequences of one length",
            "Leave that out, or give the model whole sequences.",
        )

    def _steady(self, node: TracedOp, tensor: Tensor, value: TracedValue, axis: int) -> Timed:
        line = self._chunk.sizing.timeline_at(node, value.sizes[axis])
        return Timed(tensor, value.sizes, axis, line, max(line.least_delay, 0), is_steady=True)

    def _frame_by_frame(self, node: TracedOp, operands: Sequence[Streamed], axis: int) -> list[Timed]:
        chunk, sequences = self._chunk, [x for x in operands if isinstance(x, Timed)]
        if not sequences:
            whole = self._positions(node, {axis: 1}) if node.role == "positions" else operands[0].tensor  # type: ignore[union-attr]
            return [self._steady(node, whole, node.outputs[0], axis)]
        aligned = dict(zip(sequences, chunk.aligned(sequences), strict=True))
        first = aligned[sequences[0]]
        if first.limit and (node.outputs[0].sizes[axis] != first.limit).any():
            raise node.refusal("repeats the first frame of the sequence, and kseq has no rule for that")
        tensors = [aligned.get(x, x).tensor for x in operands]  # type: ignore[arg-type, union-attr]
        extents = (
            {axis: chunk.extent(first.line, first.delay, first.extra)} if node.role in patterns.MOVES else {}
        )
        is_clean = first.delay <= 0 or (first.is_clean and node.role in patterns.MOVES)
        return [
            first.but(tensor=tensor, sizes=value.sizes, axis=axis, is_clean=is_clean)
            for value, tensor in zip(node.outputs, chunk.again(node, tensors, extents), strict=True)
        ]

    def _along_time(self, node: TracedOp, operands: list[Streamed]) -> Sequence[Streamed]:
        chunk, first = self._chunk, operands[0]
        if isinstance(first, Pattern) and (pattern := patterns.summed(node, first)):
            return [pattern]
        if node.role != "concatenate":
            self._require_no_summary(node, operands)
        operands = [
            x if isinstance(x, Padding) and node.role in _READ_PADDING else self._concrete(x)
            for x in operands
        ]
        if any(len(x.axes) > 1 for x in operands):
            return attention.over_keys(chunk, node, operands)
        if node.role == "sweep":  # A model of one length may have made its mask to size.
            parts = zip(operands, node.inputs, node.axes or (), strict=True)
            operands = [
                self._concrete(self._beside_time(node, *p, {-1})) if p[1].dtype == "bool" else p[0]
                for p in parts
            ]
        operands = [chunk.laid(x, x.delay) if isinstance(x, Timed) else x for x in operands]
        sequences = [
            x.source if isinstance(x, Padding) else x for x in operands if isinstance(x, Timed | Padding)
        ]
        try:
            self._require_a_rule(node, operands, sequences)
            return RULES[node.role](chunk, node, *operands)
        except CannotStream as refusal:
            if not (earlier := sequences[0].flattened_by) or earlier.place == node.place:
                raise
            raise CannotStream(f"{refusal} The layer {earlier.place} laid the frames side by side.") from None

    def _require_a_rule(
        self, node: TracedOp, operands: Sequence[Streamed], sequences: Sequence[Timed]
    ) -> None:
        assert node.axes
        if node.role not in RULES:
            raise node.refusal(
                _REASONS.get(node.role, "works along time, and kseq has no rule for that"),
                "Write it with `keras.ops`."
                if "conv" in node.name.lower() or "window" in node.name or "Pool" in node.name
                else "",
            )
        if any(mapping[x.axes[0]] >= 0 for x, mapping in zip(operands, node.axes, strict=True) if x.axes):
            raise node.refusal("reads all frames for each frame, so it needs the future")
        if node.role not in ("sweep", "concatenate") and (len(sequences) > 1 or not operands[0].axes):
            raise node.refusal(windows.MIXES_ALL)
        if node.role != "concatenate" and any(x.limit for x in sequences):
            raise node.refusal("takes only the first frames of the sequence, and kseq has no rule for that")
        if node.role != "reshape" and any(x.line.is_folded for x in sequences):
            raise node.refusal("works along an axis in which time is folded together with another")

    def _require_no_summary(self, node: TracedOp, operands: Sequence[Streamed]) -> None:
        if maker := next((x.summary for x in operands if isinstance(x, Whole) and x.summary), None):
            if maker is node:
                raise node.refusal(TIED_TO_LENGTH)
            user = f"`{node.name}`" + ("" if node.place == maker.place else f" of the layer {node.place}")
            raise maker.refusal(
                f"describes the whole sequence, and {user} applies that to each frame, so it needs the future",
                _REMEDIES.get(
                    maker.place.kind,
                    "Use a running sum (`keras.ops.cumsum`), or give the model whole sequences.",
                ),
            )
