"""Rules for what gathers the whole past in a state: recurrent layers, running sums, and pooling over time."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor, select, tensors_of, with_tensors
from kseq.streaming.graph.nodes import TracedOp
from kseq.streaming.timing.chunk import Chunk, cut
from kseq.streaming.timing.values import Streamed, Timed, Whole


def sweep(chunk: Chunk, node: TracedOp, *operands: Timed | Whole) -> list[Streamed]:
    """The frames from before the start of the sequence move no state."""
    run, blank = node.options["sweep"], node.options["given"]
    if run is None or run.job.reverse:
        raise node.refusal(
            "reads the sequence backwards (by Bidirectional or `go_backwards`), so it needs the future",
            "Use a forward layer, or give the model whole sequences.",
        )
    count = len(tensors_of(blank[:2]))  # The input and the mask
    given, rest = [x for x in operands[:count] if isinstance(x, Timed) and x.axis == 1], operands[count:]
    if len(given) < count or any(x.axes for x in rest):
        raise node.refusal("reads all frames at each of its steps, so it needs the future")
    given = [chunk.in_order(x) for x in chunk.aligned(given)]
    x, mask, state, constants = with_tensors(blank, [each.tensor for each in (*given, *rest)])
    first = given[0]
    chunk.recurrent_rates.append(first.line.rate)
    valid, carried = chunk.valid(first.but(sizes=first.sizes[:2])), _OfLayer(chunk, node, first.sizes[0])
    if valid is not None and first.tensor.shape[1] == 1:  # That costs less than a mask does.
        carried.has_started, valid = valid, None
    elif valid is not None:
        valid = ops.broadcast_to(valid, ops.shape(first.tensor)[:2])
    output, state = run.run(x, mask, state, constants, carried, valid)
    sequences = tensors_of(output) if run.job.sequences else []
    return [
        chunk.timed(value, tensor, 1, first.line.rate, first.delay)
        if place < len(sequences)
        else Whole(tensor, summary=node, is_behind=first.is_behind)
        for place, (value, tensor) in enumerate(zip(node.outputs, tensors_of((output, state)), strict=True))
    ]


class _OfLayer:
    """The states of one recurrent layer, whose `rows` may hold more than the batch."""

    def __init__(self, chunk: Chunk, node: TracedOp, rows: np.ndarray) -> None:
        self._state, self._node, self._rows = chunk.state, node, rows
        self.has_started: Tensor | None = None  # For each row. Until then, its states stay zeros.

    def write(self, slot: Any, value: Tensor) -> None:
        self._state.write(slot, select(self.has_started, value))

    def read(self, name: str, shape: Sequence[int], dtype: Any) -> tuple[Any, Tensor]:
        sizes = np.array([self._rows, *([size, size] for size in shape)])
        return self._state.read(self._node, f"{self._node.options['path']}_{name}", sizes, dtype)


def totals(chunk: Chunk, x: Timed, name: str = "sum") -> Tensor:
    """For each frame, the sum up to it and with it."""
    x = chunk.cleaned(x)
    slot, before = chunk.kept(x, name, 1)
    dtype = keras.backend.standardize_dtype(x.tensor.dtype)
    sums = before + (x.tensor if x.tensor.shape[x.axis] == 1 else ops.cumsum(x.tensor, x.axis, dtype))
    chunk.state.write(slot, _last(sums, x.axis))
    return sums


def cumsum(chunk: Chunk, node: TracedOp, x: Timed) -> list[Streamed]:
    x = chunk.in_order(x)
    sums = totals(chunk, x)
    sums = sums - x.tensor if node.options.get("exclusive") else sums
    return [chunk.timed(node.outputs[0], sums, x.axis, x.line.rate, x.delay)]


def reduction(chunk: Chunk, node: TracedOp, x: Timed) -> list[Streamed]:
    """Time is reduced to one frame, and the operation itself then does the other axes."""
    assert node.apply
    x, chunk.suits_windows = chunk.in_order(x), True
    dtype = keras.backend.standardize_dtype(x.tensor.dtype)
    if dtype in ("bool", "float16", "bfloat16"):
        x = x.but(tensor=ops.cast(x.tensor, "float32"))
    frame = _extreme(chunk, x, node.role) if node.role in ("max", "min") else _total(chunk, x, "sum")
    if node.role == "mean":
        frame /= ops.cast(ops.maximum(count(chunk, x), 1), frame.dtype)
    return [Whole(node.apply(ops.cast(frame, dtype))[0], summary=node, is_behind=x.is_behind)]


def count(chunk: Chunk, x: Timed) -> Tensor:
    """How many frames `x` has had, as a scalar."""
    one = x.but(tensor=ops.ones((1,), "float32"), sizes=x.sizes[x.axis : x.axis + 1], axis=0, is_steady=True)
    return _total(chunk, chunk.laid(one, max(x.delay, 0), 0), "count")[0]


def _total(chunk: Chunk, x: Timed, name: str) -> Tensor:
    slot, before = chunk.kept(x, name, 1)
    frames = chunk.cleaned(x).tensor
    total = before + (frames if frames.shape[x.axis] == 1 else ops.sum(frames, x.axis, keepdims=True))
    chunk.state.write(slot, total)
    return total


def _extreme(chunk: Chunk, x: Timed, kind: str) -> Tensor:
    """The state is taken for one more frame, before the chunk's. The last one stands in for any gap."""
    slot, before = chunk.kept(x, kind, 1)
    frames = x.but(tensor=ops.concatenate([before, x.tensor], x.axis), extra=1)
    extreme = getattr(ops, kind)(chunk.filled(frames, _last(x.tensor, x.axis)), x.axis, keepdims=True)
    chunk.state.write(slot, extreme)
    return extreme


def _last(tensor: Tensor, axis: int) -> Tensor:
    return tensor if tensor.shape[axis] == 1 else cut(tensor, axis, -1)
