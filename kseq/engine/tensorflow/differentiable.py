"""Ties a job's two passes into TensorFlow's differentiation."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kseq.base.interrupts import uninterrupted
from kseq.base.trees import Tensor, at_tensors, map_tensors, tensors_of, with_tensors
from kseq.engine.job import Job, Operands, Result
from kseq.engine.passes import Ordinary, Passes, differentiable_operands
from kseq.private.tensorflow import could_possibly_record, has_tangent, own_tape, should_record_backprop

GradientFunction = Callable[..., list[Tensor | None]]


def run(job: Job, passes: Passes, operands: Operands, ordinary: Ordinary) -> Result:
    tensors, eager = tensors_of(operands), tf.executing_eagerly()
    if eager and not could_possibly_record():
        return passes.forward(operands, save=False)[0]
    possible = tensors_of(differentiable_operands(operands))
    watched = [can and should_record_backprop([t]) for can, t in zip(possible, tensors, strict=True)]
    # A graph may be differentiated later, by a tape that cannot be seen from here. So every gradient stays
    # available, and the graph prunes the passes that nothing reads.
    unwatched = [can and not seen for can, seen in zip(possible, watched, strict=True)]
    save = any(watched) or job.training
    structure: list[Result] = []

    @_custom_gradient
    def forward(*tensors: Tensor) -> tuple[list[Tensor], GradientFunction]:
        given = with_tensors(operands, tensors)
        result, saved = _hidden(passes.forward(_hidden(given), save))
        structure.append(result)

        def backward(*upstream: Tensor) -> list[Tensor | None]:
            d_result = with_tensors(result, map(_dense, upstream, tensors_of(result)))
            if has_tangent(tensors_of(d_result)):
                return _pulled(ordinary, given, d_result, possible)
            kept = saved if save else _hidden(passes.forward(_hidden(given), save=True)[1])
            gradients: list[Tensor | None] = [None] * len(tensors)
            for wanted in filter(any, (watched,) if eager and any(watched) else (watched, unwatched)):
                found = iter(_wanted_gradients(ordinary, passes, given, kept, d_result, wanted))
                gradients = [next(found) if want else d for want, d in zip(wanted, gradients, strict=True)]
            return gradients

        return tensors_of(result), backward

    outputs = forward(*tensors)
    return with_tensors(structure[0], outputs)


def _wanted_gradients(
    ordinary: Ordinary, passes: Passes, operands: Operands, saved: Any, d_result: Result, wanted: list[bool]
) -> list[Tensor]:
    """The wanted gradients. Should those be differentiated in turn, `ordinary` serves."""
    arguments = operands, d_result

    def chosen(leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]

    @_custom_gradient
    def first_order(*tensors: Tensor) -> tuple[list[Tensor], GradientFunction]:
        given, d_given = _hidden(with_tensors(arguments, tensors))
        found = passes.backward(given, saved, d_given, with_tensors(given, wanted))
        gradients = _hidden(list(map(_dense, chosen(at_tensors(given, found)), chosen(tensors_of(given)))))

        def second_order(*upstream: Tensor) -> list[Tensor | None]:
            return _pulled(
                lambda both: chosen(_pulled(ordinary, both[0], both[1], wanted)),
                with_tensors(arguments, tensors),
                list(map(_dense, upstream, gradients)),
                [tensor.dtype.is_floating for tensor in tensors],
            )

        return gradients, second_order

    # The gradient of a function's gradient can reach the tensors of this graph, but not of the forward one.
    local = [tf.identity(t) if tf.is_symbolic_tensor(t) else t for t in tensors_of(arguments)]
    return list(first_order(*local))


def _pulled(function: Callable[[Any], Any], tree: Any, d_outputs: Any, wanted: list[bool]) -> list[Any]:
    """The gradient through `function(tree)` of each of the tree's tensors that is wanted, and else None."""
    copies = list(map(tf.identity, tensors_of(tree)))  # One tensor may fill two places, as zero states do.
    sources = [copy for copy, want in zip(copies, wanted, strict=True) if want]

    def total() -> Tensor:
        pairs = zip(tensors_of(function(with_tensors(tree, copies))), tensors_of(d_outputs), strict=True)
        return sum(tf.reduce_sum(output * d) for output, d in pairs)

    if tf.executing_eagerly():
        with own_tape() as tape:
            tape.watch(sources)
            target = total()
        found = map(_dense, tape.gradient(target, sources), sources)
    else:  # A tape records nothing while a forward-mode accumulator differentiates a function.
        found = map(_dense, tf.gradients(total(), sources), sources)
    return [next(found) if want else None for want in wanted]


def _custom_gradient(function: Callable[..., tuple[list[Tensor], GradientFunction]]) -> Callable[..., Any]:
    """In a graph, TensorFlow keeps a custom gradient for ever, and all it refers to. So it gets a proxy."""

    def forward(*tensors: Tensor) -> tuple[list[Tensor], GradientFunction]:
        outputs, backward = function(*tensors)
        backward = uninterrupted()(backward)
        if tf.executing_eagerly():
            return outputs, backward
        graph, proxy = tf.compat.v1.get_default_graph(), weakref.proxy(backward)
        graph.kseq_gradients = backward, getattr(graph, "kseq_gradients", None)
        return outputs, lambda *upstream: proxy(*upstream)

    return tf.custom_gradient(forward)


def _hidden(tree: Any) -> Any:
    """The same tensors, unseen by any tape, now or later. A pass may still use tapes of its own."""
    return map_tensors(
        lambda t: tf.stop_gradient(t) if tf.is_symbolic_tensor(t) or should_record_backprop([t]) else t, tree
    )


def _dense(gradient: Any, like: Tensor) -> Tensor:
    return tf.zeros_like(like) if gradient is None else tf.convert_to_tensor(gradient)
