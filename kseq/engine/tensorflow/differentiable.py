"""Ties a job's two passes into TensorFlow's differentiation."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor, at_tensors, map_tensors, tensors_of, with_tensors
from kseq.engine.job import Job, Operands, Result
from kseq.engine.passes import Passes, differentiable_operands
from kseq.private.tensorflow import could_possibly_record, should_record_backprop

Ordinary = Callable[[Operands], Result]


def run(job: Job, passes: Passes, operands: Operands, ordinary: Ordinary) -> Result:
    tensors, eager = tensors_of(operands), tf.executing_eagerly()
    possible = tensors_of(differentiable_operands(operands))
    watched = [can and should_record_backprop([t]) for can, t in zip(possible, tensors, strict=True)]
    if eager and not could_possibly_record():
        return passes.forward(operands, save=False)[0]
    # A graph may be differentiated later, by a tape that cannot be seen from here. So every gradient stays
    # available, and the graph prunes the passes that nothing reads.
    unwatched = [can and not seen for can, seen in zip(possible, watched, strict=True)]
    save = any(watched) or job.training
    structure: list[Result] = []

    @tf.custom_gradient
    def forward(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
        given = with_tensors(operands, tensors)
        result, saved = passes.forward(_hidden(given), save)
        structure.append(result)

        def backward(*upstream: Tensor) -> list[Tensor | None]:
            d_result = with_tensors(result, map(_dense, upstream, tensors_of(result)))
            kept = saved if save else passes.forward(_hidden(given), save=True)[1]
            gradients: list[Tensor | None] = [None] * len(tensors)
            for wanted in (watched,) if eager and any(watched) else (watched, unwatched):
                found = iter(
                    _wanted_gradients(ordinary, passes, given, kept, d_result, wanted) if any(wanted) else ()
                )
                gradients = [next(found) if want else d for want, d in zip(wanted, gradients, strict=True)]
            return gradients

        return tensors_of(result), backward

    outputs = forward(*tensors)
    return with_tensors(structure[0], outputs)


def _hidden(tree: Any) -> Any:
    """The same tensors, unseen by the tapes that are recording. A pass may still use tapes of its own."""
    return map_tensors(lambda t: tf.stop_gradient(t) if should_record_backprop([t]) else t, tree)


def _dense(gradient: Any, like: Tensor) -> Tensor:
    return tf.zeros_like(like) if gradient is None else tf.convert_to_tensor(gradient)


def _wanted_gradients(
    ordinary: Ordinary,
    passes: Passes,
    operands: Operands,
    saved: Any,
    d_result: Result,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The wanted gradients. Should those be differentiated in turn, `ordinary` serves."""
    arguments = operands, d_result

    def chosen(leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]

    @tf.custom_gradient
    def first_order(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
        given, d_given = _hidden(with_tensors(arguments, tensors))
        found = passes.backward(given, saved, d_given, with_tensors(given, wanted))
        gradients = list(map(_dense, chosen(at_tensors(given, found)), chosen(tensors_of(given))))

        def second_order(*upstream: Tensor) -> list[Tensor | None]:
            # One tensor may fill two places, as when both states start from the same zeros.
            copies = [tf.identity(tensor) for tensor in tensors]
            again, d_again = with_tensors(arguments, copies)
            with tf.GradientTape() as outer:
                outer.watch([copy for copy in copies if copy.dtype.is_floating])
                with tf.GradientTape() as inner:
                    inner.watch(chosen(tensors_of(again)))
                    outputs = tensors_of(ordinary(again))
                    total = tf.add_n(
                        [tf.reduce_sum(y * d) for y, d in zip(outputs, tensors_of(d_again), strict=True)]
                    )
                slopes = inner.gradient(total, chosen(tensors_of(again)))
                pairs = [(s, _dense(d, s)) for s, d in zip(slopes, upstream, strict=True) if s is not None]
                curvature = sum((tf.reduce_sum(s * d) for s, d in pairs), tf.zeros_like(total))
            found = iter(outer.gradient(curvature, [copy for copy in copies if copy.dtype.is_floating]))
            return [next(found) if copy.dtype.is_floating else None for copy in copies]

        return gradients, second_order

    return list(first_order(*tensors_of(arguments)))
