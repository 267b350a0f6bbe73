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
    outputs, state = _operator(native, x, None, operands.state, job.reverse)
    return Result(swap_time_and_batch(outputs) if job.sequences else None, state)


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
    # A row with no steps comes back as zeros, where it should keep its state.
    state = tuple(
        tf.where(lengths[:, None] > 0, new, old) for new, old in zip(state, operands.state, strict=True)
    )
    if not job.sequences:
        return Result(None, state)
    taken = tf.cumsum(valid, 1, reverse=job.reverse)
    before = tf.zeros_like(operands.state[0]) if job.zero_masked else operands.state[0]
    table = tf.reshape(tf.concat([before[None], outputs], 0), [-1, outputs.shape[2]])
    return Result(tf.gather(table, (taken * valid if job.zero_masked else taken) * batch + rows), state)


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
    return outputs, tuple(tf.squeeze(tf.ensure_shape(value, shape), 0) for value in final)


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
    return with_tensors(carry, carried), with_tensors(kept, stacked)


def _flipped(tree: Any) -> Any:
    def flipped(value: Tensor) -> Tensor:
        steps = tf.shape(value)[0]
        return tf.gather(value, steps - 1 - tf.range(steps))  # ONNX Runtime fails on a range down to 0.

    return map_tensors(flipped, tree)
