"""TensorFlow as a `Backend`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor, map_tensors, tensors_of, with_tensors
from kseq.engine import device, plain
from kseq.engine.backend import Pull, Site
from kseq.engine.cpu.passes import CpuPasses
from kseq.engine.job import Operands, Result
from kseq.engine.passes import Ordinary, Passes
from kseq.engine.recompute import Recomputed
from kseq.engine.step import TracedStep
from kseq.engine.tensorflow import custom_op, differentiable, gpu, xla
from kseq.engine.tensorflow import trace as tracing
from kseq.private.tensorflow import (
    dynamic_update_slice,
    flat_call,
    has_tangent,
    inside_xla,
    on_replica_thread,
    optimization_barrier,
    own_tape,
    tracing_for_a_file,
)

eagerly, launch, cpu_kernel = tf.init_scope, gpu.launch, custom_op.OpCall
trace, logger, xla_refusal = tracing.trace, tracing.logger, xla.refusal


def site(tensors: Sequence[Tensor]) -> Site:
    if tracing_for_a_file():
        return Site(only_plain="an exported graph must run without kseq")
    if has_tangent(tensors):
        return Site(only_plain="a forward-mode derivative is being taken")
    devices, target = tf.config.list_logical_devices(), gpu.target()
    site = Site(target, joins_directions=inside_xla(), on_replica_thread=on_replica_thread())
    # Under this strategy each worker traces for itself. In any other cluster, one process sends its graphs.
    own_graphs = isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy)
    if len({each.name.partition("/device:")[0] for each in devices}) > 1 and not own_graphs:
        remote = "the graph may run in another process"
        return site._replace(no_cpu_kernel=remote, no_gpu_kernel=remote)
    if target:
        return site if device.assumed.get() else site._replace(no_gpu_kernel=gpu.launch_failure(target))
    if inside_xla():
        return site._replace(no_cpu_kernel="the model is compiled with XLA")
    if any(each.device_type != "CPU" for each in devices) and not gpu.pinned_to_cpu():
        return site._replace(no_cpu_kernel="the layer runs on an accelerator")
    return site._replace(no_cpu_kernel=custom_op.obstacle())


def run(step: TracedStep, passes: Passes, operands: Operands, ordinary: Ordinary) -> Result:
    operands = map_tensors(tf.convert_to_tensor, operands)  # Reads any variables.
    passes = passes if isinstance(passes, CpuPasses) else xla.compiled(step, passes)
    return differentiable.run(
        step.job, Recomputed(passes, step.job) if step.job.recompute else passes, operands, ordinary
    )


def compile_call(
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    specs: Sequence[Any],
    variables: Sequence[Any],
    fuse: bool = False,
) -> Callable[[Sequence[Any]], list[Tensor]]:
    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    compiled = tf.function(function, autograph=False, jit_compile=fuse or None).get_concrete_function(
        signature
    )
    call = flat_call(compiled)
    if fuse:
        try:
            call([tf.zeros([size or 1 for size in spec.shape], spec.dtype) for spec in specs])
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):  # XLA lacks an operation.
            return compile_call(function, specs, variables)
    return lambda values: call([v if isinstance(v, tf.Tensor) else tf.constant(v) for v in values])


def without_tf32() -> AbstractContextManager[Any]:
    return tf.device("CPU")  # The switch for TF32 is the whole process's, and compiled code ignores it.


def require_batch(x: Tensor, size: int, message: str) -> Tensor:
    with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(x)[0], size, message)]):
        checked = tf.identity(x)
    # XLA drops assertions, but not this, whose name then has to say what is wrong.
    return tf.ensure_shape(checked, [size, *x.shape[1:]], name=f"stateful_layer_needs_a_batch_of_{size}")


def scan(step: Any, carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
    sequences = tensors_of(frames)
    length = sequences[0].shape[0] if sequences[0].shape[0] is not None else tf.shape(sequences[0])[0]
    blank = map_tensors(lambda value: tf.zeros(tf.shape(value)[1:], value.dtype), frames)
    blank = map_tensors(lambda zeros, value: tf.ensure_shape(zeros, value.shape[1:]), blank, frames)
    _, kept = probed = step(carry, blank)  # For its structure and shapes. A graph prunes the work.
    if isinstance(length, int) and length and has_tangent(tensors_of((sequences, probed))):
        return plain.unrolled(step, carry, frames, reverse)  # TensorFlow has no forward mode for its loops.
    arrays = [tf.TensorArray(value.dtype, length, element_shape=value.shape) for value in tensors_of(kept)]
    # The gradient of an indexed read would be as large as the whole sequence, at every step.
    readers = [tf.TensorArray(s.dtype, length, element_shape=s.shape[1:]).unstack(s).read for s in sequences]

    def body(i: Tensor, carried: list[Tensor], arrays: list[tf.TensorArray]) -> tuple:
        t = length - 1 - i if reverse else i
        new, values = step(with_tensors(carry, carried), with_tensors(frames, [read(t) for read in readers]))
        written = [array.write(t, value) for array, value in zip(arrays, tensors_of(values), strict=True)]
        return i + 1, _shaped_like(carried, new), written

    start = tf.constant(0), tensors_of(carry), arrays
    _, carried, arrays = tf.while_loop(lambda i, *_: i < length, body, start, maximum_iterations=length)
    stacked = [_stacked(a, length, like) for a, like in zip(arrays, tensors_of(kept), strict=True)]
    return with_tensors(carry, carried), with_tensors(kept, stacked)


def _stacked(array: tf.TensorArray, length: Tensor, like: Tensor) -> Tensor:
    """An array with no elements does not know their shape by itself."""
    if tf.executing_eagerly():
        return tf.reshape(array.stack(), [length, *like.shape])
    if like.shape.is_fully_defined():
        return array.stack()
    whole = tf.raw_ops.TensorListStack(
        input_handle=array.flow, element_shape=tf.shape(like), element_dtype=like.dtype
    )
    return tf.ensure_shape(whole, [length if isinstance(length, int) else None, *like.shape])


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Pull]:
    primals = map_tensors(tf.identity, primals)  # One tensor may fill two places.
    with own_tape(persistent=True) as tape:
        tape.watch(tensors_of(primals))
        outputs = function(*primals)
        targets = [tf.identity(output) for output in tensors_of(outputs)]

    def pull(cotangents: Any, asked: Sequence[int]) -> list[Any]:
        sources = [primals[index] for index in asked]
        found = tape.gradient(targets, tensors_of(sources), tensors_of(cotangents), "zero")
        return with_tensors(
            sources, _shaped_like(tensors_of(sources), list(map(tf.convert_to_tensor, found)))
        )

    return outputs, pull


def repeat(body: Callable[[Tensor, Any], Any], carry: Any, count: Tensor) -> Any:
    def turn(index: Tensor, carried: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return index + 1, _shaped_like(carried, body(index, with_tensors(carry, carried)))

    _, carried = tf.while_loop(lambda index, _: index < count, turn, (tf.constant(0), tensors_of(carry)))
    return with_tensors(carry, carried)


def barrier(values: Sequence[Tensor]) -> Sequence[Tensor]:
    return _shaped_like(values, optimization_barrier(*values))


def frame(sequence: Tensor, index: Tensor, axis: int) -> Tensor:
    return tf.gather(sequence, index, axis=axis)


def overwrite(sequence: Tensor, part: Tensor, start: Tensor, axis: int) -> Tensor:
    corner = tf.stack([start if other == axis else 0 for other in range(sequence.shape.rank)])
    return dynamic_update_slice(sequence, part, corner)


def _shaped_like(tensors: Sequence[Tensor], tree: Any) -> list[Tensor]:
    pairs = zip(tensors_of(tree), tensors, strict=True)
    return [
        new if new.shape.is_subtype_of(old.shape) else tf.ensure_shape(new, old.shape) for new, old in pairs
    ]
