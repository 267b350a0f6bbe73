"""The loop over time for ONNX: a native operator where the cell fits one, and `Loop` otherwise."""

import json
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor, map_tensors, swap_time_and_batch, tensors_of, with_tensors
from kseq.engine import Job, Operands, Result, plain
from kseq.export.onnx.cells import Native, native_form

MARKER = "PyFuncStateless"  # Any inputs, any outputs, and a string: it stands in for the native operator.


def run(job: Job, operands: Operands) -> Result:
    native = native_form(job.cell)
    if native is None:
        return plain.run(job, operands, _scan)
    if operands.mask is not None:
        return _run_masked(native, job, operands)
    x = swap_time_and_batch(operands.x)
    # ONNX Runtime's GRU ends the process on a sequence of no steps, unless it is told the lengths.
    lengths = tf.fill(tf.shape(x)[1:2], tf.shape(x)[0]) if x.shape[0] is None and _is_shortened(x) else None
    outputs, state = _operator(native, x, lengths, operands.state, job.reverse)
    return Result(swap_time_and_batch(outputs) if job.sequences else None, state)


def _is_shortened(x: Tensor) -> bool:
    """Whether `x` comes through a slice or a pooling, which may leave nothing of a short input."""
    pending, seen = [x.op], {x.op}
    while pending:
        op = pending.pop()
        if op.type.endswith(("Slice", "Pool")):
            return True
        # Sequences, and the lists in which loops gather them. Slices of shapes say nothing.
        sources = {v.op for v in op.inputs if v.shape.rank not in (0, 1) or v.dtype == tf.variant} - seen
        seen |= sources
        pending += sources
    return False


def _run_masked(native: Native, job: Job, operands: Operands) -> Result:
    """The operators know lengths, not masks. So each row's valid steps are moved to its front, and back."""
    batch, steps = tf.unstack(tf.shape(operands.x)[:2])
    valid = tf.cast(operands.mask, tf.int32)
    lengths = tf.reduce_sum(valid, 1)
    rank = tf.range(steps) if job.reverse else steps - 1 - tf.range(steps)
    order = tf.math.top_k(tf.cast(valid * steps + rank, tf.float32), steps).indices  # [batch, time]
    rows = tf.range(batch)[:, None]
    frames = tf.reshape(operands.x, [-1, operands.x.shape[2]])
    outputs, state = _operator(
        native, tf.gather(frames, tf.transpose(rows * steps + order)), lengths, operands.state
    )

    def after(counts: Tensor, before: Tensor) -> Tensor:
        """Each row's outputs after so many of its steps."""
        table = tf.reshape(tf.concat([before[None], outputs], 0), [-1, outputs.shape[2]])
        return tf.gather(table, counts * batch + rows)

    # OpenVINO's final states run on past the lengths. `guard_recurrences` sees to the LSTM's second.
    state = tf.squeeze(after(lengths[:, None], operands.state[0]), 1), *state[1:]
    if not job.sequences:
        return Result(None, state)
    taken = tf.cumsum(valid, 1, reverse=job.reverse)
    if job.zero_masked:
        return Result(after(taken * valid, tf.zeros_like(operands.state[0])), state)
    return Result(after(taken, operands.state[0]), state)


def _operator(
    native: Native, x: Tensor, lengths: Tensor | None, state: tuple[Tensor, ...], reverse: bool = False
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The outputs [time, batch, units] and the final states, from `x` [time, batch, features]."""
    weights = [native.kernel, native.recurrent_kernel, native.bias]
    inputs = [x, *(tf.constant(w[None]) for w in weights), lengths, *(value[None] for value in state)]
    if native.peepholes is not None:
        inputs.append(tf.constant(native.peepholes[None]))
    description = {
        "operator": native.operator,
        "attributes": native.attributes | {"direction": "reverse" if reverse else "forward"},
        "absent": [index for index, value in enumerate(inputs) if value is None],
    }
    outputs, *final = tf.raw_ops.PyFuncStateless(
        input=tensors_of(inputs), token=json.dumps(description), Tout=[tf.float32] * (1 + len(state))
    )
    units = native.recurrent_kernel.shape[1]
    shape = [1, x.shape[1], units]  # The first axis is for directions.
    outputs = tf.squeeze(tf.ensure_shape(outputs, [x.shape[0], *shape]), 1)
    final = [tf.squeeze(tf.ensure_shape(value, shape), 0) for value in final]
    if lengths is not None:  # A row with no steps comes back as zeros, where it should keep its state.
        final = [tf.where(lengths[:, None] > 0, new, old) for new, old in zip(final, state, strict=True)]
    return outputs, tuple(final)


def place_operator(graph: Any, node: Any, name: str, args: Any) -> None:
    """tf2onnx's handler of the marker."""
    description = json.loads(node.get_attr_str("token"))
    node.attr.clear()
    node.type = description["operator"]
    for key, value in description["attributes"].items():
        node.set_attr(key, value)
    inputs = list(node.input)
    for index in description["absent"]:
        inputs.insert(index, "")
    graph.replace_inputs(node, inputs)


def _scan(step: plain.ScanStep, carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
    """tf2onnx makes a scan output of a `TensorArray`, and takes it to be written from first to last."""
    if reverse:
        carry, kept = _scan(step, carry, _flipped(frames), False)
        return carry, _flipped(kept)
    first = tensors_of(frames)[0]
    steps = tf.shape(first)[0]
    kept = step(carry, map_tensors(lambda value: value[0], frames))[1]  # For its shapes. The work is pruned.

    def body(t: Tensor, carried: list[Tensor], arrays: list[Any]) -> tuple[Any, ...]:
        new, values = step(
            with_tensors(carry, carried), map_tensors(lambda value: tf.gather(value, t), frames)
        )
        new = [tf.ensure_shape(value, old.shape) for value, old in zip(tensors_of(new), carried, strict=True)]
        return t + 1, new, [a.write(t, value) for a, value in zip(arrays, tensors_of(values), strict=True)]

    arrays = [tf.TensorArray(value.dtype, steps, element_shape=value.shape) for value in tensors_of(kept)]
    _, carried, arrays = tf.while_loop(lambda t, *_: t < steps, body, (0, tensors_of(carry), arrays))
    stacked = [tf.ensure_shape(array.stack(), [first.shape[0], *array.element_shape]) for array in arrays]
    if first.shape[0] is None and _is_shortened(first):  # A loop that never runs forgets the batch size.
        stacked = [
            tf.ensure_shape(tf.reshape(value, [steps, tf.shape(first)[1], *value.shape[2:]]), value.shape)
            if value.shape[2:].is_fully_defined()
            else value
            for value in stacked
        ]
    return with_tensors(carry, carried), with_tensors(kept, stacked)


def _flipped(tree: Any) -> Any:
    def flipped(value: Tensor) -> Tensor:
        steps = tf.shape(value)[0]
        return tf.gather(value, steps - 1 - tf.range(steps))  # ONNX Runtime fails on a range down to 0.

    return map_tensors(flipped, tree)
