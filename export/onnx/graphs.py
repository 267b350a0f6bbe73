"""Walks and rewrites ONNX graphs, with the loops and branches inside them."""

import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

_MOST_COPIED = 4096  # Values in a constant that each loop may have a copy of


def bodies_of(nodes: Iterable[Any]) -> list[Any]:
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def nodes_of(graph: Any) -> Iterator[Any]:
    """Every node, those inside loops and branches too."""
    for node in graph.node:
        yield node
        for body in bodies_of([node]):
            yield from nodes_of(body)


def sort_nodes(graph: Any) -> None:
    """Puts each node after those that it reads, counting what its bodies read."""
    for body in bodies_of(graph.node):
        sort_nodes(body)
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        index: sorted(makers[name] for name in _needed_by(node) if name in makers)
        for index, node in enumerate(graph.node)
    }
    order = list(graphlib.TopologicalSorter(needs).static_order())
    graph.node.extend([graph.node[index] for index in order])
    del graph.node[: len(order)]


def guard_recurrences(graph: Any) -> None:
    """Keeps RNN, GRU and LSTM nodes off the paths on which OpenVINO is wrong. No value changes."""
    for body in bodies_of(graph.node):
        guard_recurrences(body)
    read = _names_read(graph)
    for node in [node for node in graph.node if node.op_type in ("RNN", "GRU", "LSTM")]:
        if node.input[4] and read.intersection(node.output[2:]):
            # Its fused kernel ignores the lengths, and is not used where there is a clip.
            node.attribute.append(helper.make_attribute("clip", float(np.finfo("float32").max)))
        if node.output[0] in read:
            _turn_output(graph, node)


def _turn_output(graph: Any, node: Any) -> None:
    """Passes the output, [time, 1, batch, units], through a transposition that moves nothing.

    Without one, at a fixed length, OpenVINO reorders the node's input, and does so for its other readers too.
    """
    name, place = node.output[0], list(graph.node).index(node) + 1
    node.output[0], turned, squeezed = f"{name}/own", f"{name}/turned", f"{name}/squeezed"
    graph.initializer.extend(
        numpy_helper.from_array(np.array([axis], "int64"), f"{name}/{axis}") for axis in (0, 1)
    )
    graph.node.insert(place, helper.make_node("Transpose", node.output[:1], [turned], perm=[1, 0, 2, 3]))
    graph.node.insert(place + 1, helper.make_node("Squeeze", [turned, f"{name}/0"], [squeezed]))
    graph.node.insert(place + 2, helper.make_node("Unsqueeze", [squeezed, f"{name}/1"], [name]))


def tidy_loops(graph: Any) -> None:
    """Rewrites tf2onnx's loops so that OpenVINO runs them rightly, and ONNX Runtime no more slowly."""
    _stop_carrying_invariants(graph)
    _fold_square_transposes(graph, {})
    _move_constants_inside(graph)


def _stop_carrying_invariants(graph: Any) -> None:
    """A body reads what it never changes from the scope around it. OpenVINO loads no loop that carries it."""
    for node in list(graph.node):
        for body in bodies_of([node]):
            _stop_carrying_invariants(body)
            if node.op_type == "Loop":
                _stop_carrying(graph, node, body)


def _stop_carrying(graph: Any, loop: Any, body: Any) -> None:
    copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    # Before the carried values, a loop and its body take a count and a condition; the body gives a condition.
    for index in reversed(range(len(loop.input) - 2)):
        inner, source = body.input[2 + index].name, body.output[1 + index].name
        while source in copies:
            source = copies[source]
        if source != inner:
            continue
        outer, result = loop.input[2 + index], loop.output[index]
        del loop.input[2 + index], loop.output[index], body.input[2 + index], body.output[1 + index]
        _redirect(body, inner, outer)
        graph.node.insert(list(graph.node).index(loop), helper.make_node("Identity", [outer], [result]))
    _prune(body)
    _prune(graph)


def _fold_square_transposes(graph: Any, outer: Mapping[str, Any]) -> None:
    """Where a square matrix and its transpose both multiply, OpenVINO takes one for the other."""
    constants = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    for node in list(graph.node):
        tensor = constants.get(node.input[0]) if node.op_type == "Transpose" else None
        if tensor is not None and len(tensor.dims) == 2 and tensor.dims[0] == tensor.dims[1]:
            order = node.attribute[0].ints if node.attribute else None
            values = numpy_helper.to_array(tensor).transpose(order)
            graph.initializer.append(numpy_helper.from_array(values, f"{node.output[0]}/folded"))
            node.CopyFrom(helper.make_node("Identity", [f"{node.output[0]}/folded"], node.output))
            _redirect(graph, node.output[0], node.input[0])
    for body in bodies_of(graph.node):
        _fold_square_transposes(body, constants)
    _prune(graph)


def _move_constants_inside(graph: Any) -> None:
    """ONNX Runtime is slower on a body that reads constants from outside, and does not quantize those."""
    bodies = bodies_of(graph.node)
    read_here = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    read_inside = [_names_read(body) for body in bodies]
    for tensor in graph.initializer:
        readers = [body for body, names in zip(bodies, read_inside, strict=True) if tensor.name in names]
        if len(readers) + (tensor.name in read_here) == 1 or math.prod(tensor.dims) <= _MOST_COPIED:
            for body in readers:
                body.initializer.append(tensor)
                body.initializer[-1].name = f"{body.name}/{tensor.name}"
                _redirect(body, tensor.name, body.initializer[-1].name)
    _prune(graph)
    for body in bodies_of(graph.node):
        _move_constants_inside(body)


def _names_read(graph: Any) -> set[str]:
    return {name for node in nodes_of(graph) for name in node.input} | {value.name for value in graph.output}


def _needed_by(node: Any) -> set[str]:
    return set(node.input).union(*map(_names_read, bodies_of([node])))


def _redirect(graph: Any, old: str, new: str) -> None:
    for node in nodes_of(graph):
        if old in node.input:
            node.input[:] = [new if name == old else name for name in node.input]


def _prune(graph: Any) -> None:
    """Drops the copies and the constants that nothing reads."""
    needed = {value.name for value in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Identity" and node.output[0] not in needed:
            del graph.node[index]
        else:
            needed |= _needed_by(node)
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name not in needed:
            del graph.initializer[index]


def share_with_branches(graph: Any) -> None:
    """A branch reads from the graph around it the weights that it has a copy of."""

    def content(tensor: Any) -> Any:
        return tensor.data_type, tuple(tensor.dims), tensor.raw_data

    names = {content(tensor): tensor.name for tensor in graph.initializer if _is_large(tensor)}
    for branch in _branches(graph):
        for tensor in branch.initializer:
            if name := names.get(content(tensor)):
                _redirect(branch, tensor.name, name)
        _prune(branch)


def copy_into_branches(graph: Any) -> None:
    """The reverse, since ONNX Runtime quantizes only a graph's own weights."""
    for branch in _branches(graph):
        read = _names_read(branch)
        for tensor in (tensor for tensor in graph.initializer if tensor.name in read and _is_large(tensor)):
            branch.initializer.append(tensor)
            branch.initializer[-1].name = f"{branch.name}/{tensor.name}"
            _redirect(branch, tensor.name, branch.initializer[-1].name)
    _prune(graph)


def _is_large(tensor: Any) -> bool:
    return len(tensor.raw_data) > _MOST_COPIED // 4


def _branches(graph: Any) -> list[Any]:
    return bodies_of(node for node in graph.node if node.op_type == "If")
