"""Reads a step on TensorFlow: from its graph, or from a log of its eager operations."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kseq.base.trees import Tensor, map_tensors, tensors_of, with_tensors
from kseq.engine.step import Findings, StepInputs
from kseq.engine.tensorflow.translate import GraphTranslator, is_swish
from kseq.private.tensorflow import NAMES_OF_A_TRACE, is_watched, logging_operations, parts_of_operation

_IMPURE = re.compile("Random|TruncatedNormal|Multinomial|Rng|Stateful(?!Part)|Assign|ResourceScatter")
_BRANCHING = re.compile("(Stateless)?(If|While|Case)$")


def trace(function: Callable[[StepInputs], Any], specs: StepInputs) -> Findings:
    structures: list[Any] = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        structures.extend([given := with_tensors(specs, tensors), function(given)])
        return tensors_of(structures[1])

    wrapped = tf.compat.v1.wrap_function(flat, [tf.TensorSpec(s.shape, s.dtype) for s in tensors_of(specs)])
    digest, graph = hashlib.sha256(), wrapped.graph
    operations = list(_walk(graph, digest))
    # A call, a branch or a loop is as stateful as the operations inside it.
    effects = {op.type for op in operations if op.op_def.is_stateful and not parts_of_operation(op)}
    effects |= {op.type for op in operations if "PyFunc" in op.type}
    only_plain = f"`step` uses {min(effects)}, which acts outside the step" if effects else ""
    for captured in graph.external_captures:
        if tf.is_symbolic_tensor(captured) or captured.dtype == tf.resource or is_watched([captured]):
            only_plain = "`step` reads a variable or a tensor that is not the cell's own"
        else:
            digest.update(tf.make_tensor_proto(captured).SerializeToString())
    return Findings(
        digest.digest(),
        functools.partial(GraphTranslator, wrapped, *structures),
        impure=any(map(_IMPURE.search, effects)),
        only_plain=only_plain,
        has_own_gradient=any(op.type == "IdentityN" and not is_swish(op) for op in operations),
        branches=any(_BRANCHING.match(op.type) for op in operations),
    )


def _walk(graph: Any, digest: Any) -> Iterator[tf.Operation]:
    """Every operation, those of inner functions too. `digest` is given all about them but their names."""
    places = {op: place for place, op in enumerate(graph.get_operations())}
    for op in places:
        yield op
        digest.update(repr((op.type, [(places[t.op], t.value_index) for t in op.inputs])).encode())
        parts = parts_of_operation(op)
        for name, value in sorted(op.node_def.attr.items()):
            if name in parts:
                for part in parts[name]:
                    yield from _walk(part, digest)
            elif name not in NAMES_OF_A_TRACE:
                digest.update(value.SerializeToString(deterministic=True))
    digest.update(repr([(places[t.op], t.value_index) for t in graph.outputs]).encode())


def logger(specs: StepInputs) -> Callable[[Callable[..., Any]], bytes | None]:
    @functools.cache
    def made_up() -> StepInputs:
        """One row. No two inputs are alike, so a copy of one, which no operation shows, is known by value."""
        draw: Any = functools.partial(np.random.default_rng(0).uniform, 0.1, 0.9)
        return map_tensors(lambda s: tf.constant(draw([n or 1 for n in s.shape]).astype(s.dtype)), specs)

    def log(function: Callable[..., Any]) -> bytes | None:
        if not tf.executing_eagerly():
            return None
        try:
            with tf.device("CPU"):
                given = made_up()  # Once: threads that race to make it each get their own.
                with logging_operations() as operations:
                    results = tensors_of(function(given))
            return _digest(tensors_of(given), [*operations, ("results", results, (), ())])
        except Exception:  # The graph will show what is the matter.
            return None

    return log


def _digest(given: list[Tensor], operations: list[Any]) -> bytes | None:
    places, digest = {id(tensor): place for place, tensor in enumerate(given)}, hashlib.sha256(b"log")
    for kind, inputs, attributes, outputs in operations:
        digest.update(repr((kind, attributes, [places.get(id(tensor)) for tensor in inputs])).encode())
        for constant in (tensor for tensor in inputs if id(tensor) not in places):
            if constant.dtype in (tf.resource, tf.string) or is_watched([constant]):
                return None
            value = np.asarray(constant)
            digest.update(repr((value.shape, value.dtype.char)).encode() + value.tobytes())
        for output in outputs:
            places.setdefault(id(output), len(places))
    return digest.digest()
