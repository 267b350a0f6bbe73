"""Gives each gate a product of its own, with all its terms, so that one loop can do a cell's whole step."""

import dataclasses
from collections import defaultdict

import numpy as np

from kseq.export.c.graph import CNode, CStep, View, Weights

_MOST_GATES = 8


def separate(step: CStep) -> None:
    """What is only ever read in equal slices becomes a node for each. Then sums of products become one."""
    nodes = step.nodes()
    readers = _readers(nodes)
    for node in reversed(nodes):
        views = [reader.operands[place] for reader, place in readers[node]]
        if (size := _slice_size(node, views)) and not any(
            reader.op == "lookup" for reader, _ in readers[node]
        ):
            parts = {start: _part(node, start, size) for start in {view.offset for view in views}}
            for (reader, place), view in zip(readers[node], views, strict=True):
                reader.operands[place] = view._replace(node=parts[view.offset], offset=0)
            for place, view in enumerate(node.operands):
                readers[view.node].remove((node, place))
                readers[view.node] += [(part, place) for part in parts.values()]
    nodes = step.nodes()
    readers = _readers(nodes)
    for node in nodes:
        if node.op == "add" and node.is_real:
            _absorb(node, [view for view in node.operands if len(readers[view.node]) == 1 and view.is_whole])


def is_row_product(node: CNode) -> bool:
    return node.op == "product" and node.size == len(node.data.bias)


def _readers(nodes: list[CNode]) -> dict[CNode, list[tuple[CNode, int]]]:
    readers = defaultdict(list)
    for node in nodes:
        for place, view in enumerate(node.operands):
            readers[view.node].append((node, place))
    return readers


def _slice_size(node: CNode, views: list[View]) -> int:
    is_flat = node.is_elementwise and node.op != "lookup" and not any(view.cuts for view in node.operands)
    if not views or not (is_flat or is_row_product(node)):
        return 0
    size = views[0].size
    are_slices = all(view.is_run and view.size == size and view.offset % size == 0 for view in views)
    return size if are_slices and size < node.size <= _MOST_GATES * size else 0


def _part(node: CNode, start: int, size: int) -> CNode:
    if node.op == "product":
        columns = slice(start, start + size)
        weights = Weights([matrix.part(columns) for matrix in node.data.matrices], node.data.bias[columns])
        return dataclasses.replace(node, size=size, operands=list(node.operands), data=weights)
    return dataclasses.replace(node, size=size, operands=[x.sliced(0, start, size) for x in node.operands])


def _absorb(total: CNode, own: list[View]) -> None:
    products = [view.node for view in own if is_row_product(view.node) and view.size == total.size]
    biases = [x.node.data[x.places()].ravel() for x in total.operands if x.node.op == "constant"]
    if products and len(products) + len(biases) == 2:
        terms = [term for p in products for term in p.terms]
        terms.sort(key=lambda term: term[0].node.op != "input")  # What needs no state is done meanwhile.
        total.op, total.operands = "product", [view for view, _ in terms]
        total.data = Weights(
            [matrix for _, matrix in terms], np.sum([*(p.data.bias for p in products), *biases], 0)
        )
