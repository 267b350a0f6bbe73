"""The rule for each operation that works along time, or else the reason why it has none."""

import re
from collections.abc import Callable, Mapping, Sequence

from kseq.streaming.errors import CannotStream, Failed
from kseq.streaming.graph.nodes import TracedOp
from kseq.streaming.timing import attention, framewise, patterns, running, shapes, windows
from kseq.streaming.timing.chunk import Chunk
from kseq.streaming.timing.sizing import TIED_TO_LENGTH
from kseq.streaming.timing.values import Doubt, Pattern, PendingPad, Streamed, Timed, Whole

# By the operation's role. Each takes the chunk, the operation and its operands.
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
_IN_KERAS = re.compile("conv|pool|window", re.IGNORECASE)  # A backend's own forms of what has a rule


def along_time(chunk: Chunk, node: TracedOp, operands: Sequence[Streamed]) -> Sequence[Streamed]:
    if isinstance(operands[0], Pattern) and (pattern := patterns.summed(node, operands[0])):
        return [pattern]
    if node.role != "concatenate":
        require_no_summary(node, operands)
    is_waiting = any(isinstance(x, Whole) and x.waits_for for x in operands)
    operands = [_prepared(chunk, node, *each, is_waiting) for each in enumerate(operands)]
    if any(len(x.axes) > 1 for x in operands):
        return attention.over_keys(chunk, node, operands)
    waited = [] if node.role == "concatenate" else operands
    operands = [chunk.after(chunk.laid(x, x.delay), waited) if isinstance(x, Timed) else x for x in operands]
    sequences = [
        x.source if isinstance(x, PendingPad) else x for x in operands if isinstance(x, Timed | PendingPad)
    ]
    try:
        _require_a_rule(node, operands, sequences)
        doubt = _doubt_after(node, sequences)
        results = RULES[node.role](chunk, node, *operands)
        return [x.but(doubt=doubt) if isinstance(x, Timed) else x for x in results]
    except CannotStream as refusal:
        earlier = sequences[0].flattened_by
        if not earlier or earlier.place == node.place or isinstance(refusal, Failed):
            raise
        raise CannotStream(f"{refusal} The layer {earlier.place} laid the frames side by side.") from None


def _prepared(chunk: Chunk, node: TracedOp, place: int, x: Streamed, is_waiting: bool) -> Streamed:
    assert node.axes
    if isinstance(x, PendingPad) and node.role in _READ_PADDING and not is_waiting:
        return x
    if node.role == "sweep" and node.inputs[place].dtype == "bool":  # A mask may be made to a fixed length.
        x = framewise.beside_time(chunk, x, node.inputs[place], node.axes[place], {-1})
    return patterns.concrete(chunk, x)


def _require_a_rule(node: TracedOp, operands: Sequence[Streamed], sequences: Sequence[Timed]) -> None:
    assert node.axes
    if node.role not in RULES:
        reason = _REASONS.get(node.role, "works along time, and kseq has no rule for that")
        raise node.refusal(reason, "Write it with `keras.ops`." if _IN_KERAS.search(node.name) else "")
    if any(mapping[x.axes[0]] >= 0 for x, mapping in zip(operands, node.axes, strict=True) if x.axes):
        raise node.refusal("reads all frames for each frame, so it needs the future")
    if node.role not in ("sweep", "concatenate") and (len(sequences) > 1 or not operands[0].axes):
        raise node.refusal(windows.MIXES_ALL)
    if node.role != "reshape" and any(x.line.is_folded for x in sequences):
        raise node.refusal("works along an axis in which time is folded together with another")


def _doubt_after(node: TracedOp, sequences: Sequence[Timed]) -> Doubt | None:
    """Masked frames that a stream cannot know may be moved, but must not reach other frames."""
    doubt = next((x.doubt for x in sequences if x.doubt), None)
    if not doubt or (node.role == "sweep" and node.options["given"][1] is not None):
        return None
    if node.role in ("reshape", "slice", "pad", "concatenate"):
        return doubt
    raise doubt.node.refusal(
        f"gives a masked frame the mean of all frames, and the layer {node.place} reads masked frames",
        "Multiply the frames by their mask before that layer.",
    )


def require_no_summary(node: TracedOp, operands: Sequence[Streamed]) -> None:
    """What describes the frames so far is not yet what the model applies to them."""
    maker = next((x.summary for x in operands if isinstance(x, Whole) and x.summary), None)
    if maker is node:
        raise node.refusal(TIED_TO_LENGTH)
    if maker:
        user = f"`{node.name}`" + ("" if node.place == maker.place else f" of the layer {node.place}")
        reason = (
            f"describes the whole sequence, and {user} applies that to each frame, so it needs the future"
        )
        if maker.place.kind == "MelSpectrogram":
            raise maker.refusal(reason, "Pass `power_to_db=False`, and take the logarithm after it.")
        raise maker.refusal(
            reason, "Use a running sum (`keras.ops.cumsum`), or give the model whole sequences."
        )
