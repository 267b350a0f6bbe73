"""Traces a model at given sizes, and pairs two such traces."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kseq import engine
from kseq.base.errors import plain_message
from kseq.base.trees import Tensor, map_tensors, tensors_of, with_tensors
from kseq.base.walking import call_for_inference, layer_paths
from kseq.cells import Cell
from kseq.private.keras import inner_scope
from kseq.private.patching import redirect
from kseq.streaming.errors import CannotStream, Failed
from kseq.streaming.graph.marking import BackendTracer, Marking
from kseq.streaming.graph.nodes import Axes, LayerName, Recording, TracedOp, TracedValue
from kseq.streaming.inputs import ModelInputs, stepwise
from kseq.streaming.watching import layer_outputs, watching

Shapes = Sequence[tuple[int, ...]]  # Of each input
_TRACERS = {"tensorflow": "GraphTracer", "jax": "JaxprTracer"}


class ModelTrace(NamedTuple):
    """A model's operations. Its inputs are the model's, and then its variables.

    If the model raised an `error`, they are those that led up to it.
    """

    nodes: list[TracedOp]
    inputs: list[TracedValue]
    outputs: list[TracedValue]
    structure: Any  # That of the outputs, with 0 for each tensor
    error: Failed | None
    model: LayerName


def tracer() -> BackendTracer:
    name = keras.backend.backend()
    return getattr(importlib.import_module(f"kseq.streaming.graph.{name}"), _TRACERS[name])()


def read(
    inputs: ModelInputs, shapes: Shapes, cells: Mapping[int, Cell], probed: Sequence[str] = ()
) -> ModelTrace:
    """With `probed`, the outputs are those of `layer_outputs` that have these names."""
    recording, backend, model = Recording(), tracer(), inputs.model
    marking = Marking(backend, recording, cells, layer_paths(model))
    error: Failed | None = None
    structure, whole = None, LayerName(model.name, type(model).__name__)

    def enter(path: str, layer: Any) -> None:
        marking.enter(LayerName(path, type(layer).__name__))

    def call(*tensors: Tensor) -> list[Tensor]:
        nonlocal structure, error
        named = dict(zip(inputs.names, tensors, strict=False))
        marking.enter(whole)
        try:
            with redirect(marking.replacements()), watching(model, enter) as calls:
                outputs = call_for_inference(model, inputs.packed(named))
        except CannotStream as refusal:
            raise CannotStream(plain_message(refusal)) from None
        except Exception as raised:  # A layer that is tied to one length may raise anything.
            failed = [(path, call) for (path, _), call in calls.items() if call.outputs is None]
            name = next((LayerName(path, type(call.operation).__name__) for path, call in failed), whole)
            error = Failed(
                f"The layer {name} cannot stream: it does not take inputs of other sizes. On the shapes "
                f"{list(shapes)} it raised: {plain_message(raised)}"
            )
            return [*marking.outputs, *(x for _, call in failed for x in call.inputs)]
        if probed:
            outputs = {name: tensor for name, tensor in layer_outputs(calls).items() if name in probed}
        structure = with_tensors(outputs, [0] * len(tensors_of(outputs)))
        return list(map(ops.convert_to_tensor, tensors_of(outputs)))

    recording.inputs, traced = outlined(backend, call, inputs, shapes)
    backend.read(traced, recording)
    nodes = _needed(recording.nodes, recording.outputs)
    if error:
        error.progress = len(nodes)
    return ModelTrace(nodes, recording.inputs, recording.outputs, structure, error, whole)


def outlined(
    backend: BackendTracer, function: Callable[..., Sequence[Tensor]], inputs: ModelInputs, shapes: Shapes
) -> tuple[list[TracedValue], Any]:
    """Traces a function of the model's inputs, knowing nothing of the weights and taking no step in time."""
    variables = inputs.model.variables
    specs = [TracedValue(shape, port.dtype) for port, shape in zip(inputs.ports, shapes, strict=True)]
    specs += [TracedValue(tuple(variable.shape), variable.dtype) for variable in variables]

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        with (
            inner_scope(list(zip(variables, tensors[len(shapes) :], strict=True))),
            engine.override(_outline),
        ):
            return function(*tensors[: len(shapes)])

    return specs, backend.trace(call, specs)


def _outline(job: engine.Job, operands: engine.Operands) -> engine.Result:
    """Results of the right shapes."""
    batch, steps = tensors_of(operands.x)[0].shape[:2]
    if isinstance(job.cell, Cell):
        result = engine.Result(operands.state[0][:, None], operands.state)
    else:
        x, mask = map_tensors(lambda value: value[:, :1], (operands.x, operands.mask))
        result = stepwise(job, operands._replace(x=x, mask=mask))
    outputs = map_tensors(lambda y: ops.broadcast_to(y, (batch, steps, *y.shape[2:])), result.outputs)
    return result._replace(outputs=outputs if job.sequences else None)


def _needed(nodes: Sequence[TracedOp], outputs: Sequence[TracedValue]) -> list[TracedOp]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def pair(first: ModelTrace, second: ModelTrace) -> tuple[list[TracedOp], CannotStream | None]:
    """Gives the nodes and values of `first` their twins, as far as both agree, and says why they part."""
    error = first.error or second.error
    _join(first.inputs, second.inputs)
    nodes, others = first.nodes, second.nodes
    for index, (node, other) in enumerate(zip(nodes, others, strict=False)):
        if _outward(node) != _outward(other) or not all(map(_agrees, node.inputs, other.inputs)):
            return nodes[:index], error or _does_something_else(node)
        node.index, node.twin = index, other
        _join([*node.inputs, *node.outputs], [*other.inputs, *other.outputs])
        if node.role in ("reshape", "slice"):
            node.axes = [_left_whole(node)]
    if error or len(nodes) != len(others) or not all(map(_agrees, first.outputs, second.outputs)):
        return nodes[: len(others)], error or _does_something_else(max(nodes, others, key=len)[-1])
    _join(first.outputs, second.outputs)
    return nodes, None


def _join(values: Sequence[TracedValue], twins: Sequence[TracedValue]) -> None:
    for value, twin in zip(values, twins, strict=True):
        value.twin = twin


def _does_something_else(node: TracedOp) -> CannotStream:
    return node.refusal(
        "changes with the length or the batch size, as it does after a loop or a branch in Python, or with "
        "an array that NumPy makes to size",
        "Write it with `keras.ops` alone, so that it is the same program at every size.",
    )


def _outward(node: TracedOp) -> Any:
    ranks = [len(value.shape) for value in (*node.inputs, *node.outputs)]
    return node.name, node.role, len(node.inputs), ranks, node.settings


def _agrees(value: TracedValue, other: TracedValue) -> bool:
    """A lone number may differ: it may be a size."""
    if not (isinstance(value.constant, np.ndarray) and isinstance(other.constant, np.ndarray)):
        return value.constant is other.constant and (value.constant is not None or value.twin is other)
    return value.constant.size == other.constant.size == 1 or (
        value.shape == other.shape and value.constant.tobytes() == other.constant.tobytes()
    )


def _left_whole(node: TracedOp) -> Axes:
    """Where the axes go that a reshape or a slice does not touch."""
    old, new = node.inputs[0].sizes, node.outputs[0].sizes
    if node.role == "slice":
        ranges = zip(node.options["ranges"], node.twin.options["ranges"], strict=True)
        whole = [list(both) == list(map(range, sizes)) for both, sizes in zip(ranges, old, strict=True)]
        return tuple(axis if whole[axis] else -1 - axis for axis in range(len(old)))
    places = {(*new[:axis].prod(0), *new[axis]): axis for axis in reversed(range(len(new)))}
    return tuple(places.get((*old[:axis].prod(0), *old[axis]), -1 - axis) for axis in range(len(old)))
