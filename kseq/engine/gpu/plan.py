"""States each pass of a job as a sweep over one row: what it carries from step to step, and what it writes.

The products that need no recurrence, which are the input's projection and the matrices' gradients, are left
to the caller. So leaves may also name the `PROJECTED` input, and the mask as numbers, `VALID`.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

from kseq.engine.kernels import OUTPUTS, Form, final, gradient_of, saved_name
from kseq.program import Node, Program, differentiate, nodes
from kseq.program.gradient import Term
from kseq.program.operations import where

PROJECTED, VALID, INPUT_KERNEL = "projected", "valid", "weights/kernel"
_IS_VALID = nodes.leaf("sequence", VALID, 1)


class Carry(NamedTuple):
    leaf: Node
    start: Node
    update: Node


class GpuPlan(NamedTuple):
    """The outputs are the last value of each carry, and then a sequence for each write."""

    carries: tuple[Carry, ...]
    writes: tuple[Node, ...]
    reverse: bool


class Backward(NamedTuple):
    """A plan whose first carries are the states' gradients, and what its other outputs are."""

    plan: GpuPlan
    totals: tuple[Term, ...]  # For each further carry, where its sum over the steps belongs
    sequences: dict[str, int]  # For an operand that is a sequence, the write that is its gradient
    # For each part of a matrix's gradient: its name, then the places of both factors among the saved
    # sequences and the writes, in that order.
    outers: tuple[tuple[str, int, int], ...]


@functools.lru_cache(64)
def forward(program: Program, form: Form, save: bool) -> GpuPlan:
    program = _prepared(program, form)
    starts = [nodes.leaf("row", state.detail, state.width) for state in program.state]
    outputs = [_unless_masked(program.new_state[0], form)] * form.sequences
    saved = [nodes.concatenate(group) for group in _history(program)] * save
    return GpuPlan(
        tuple(map(Carry, program.state, starts, program.new_state)), (*outputs, *saved), form.reverse
    )


@functools.lru_cache(64)
def backward(program: Program, form: Form, wanted: Collection[str] | None) -> Backward:
    program = _prepared(program, form)
    gradient, history = differentiate(program, wanted), _history(program)
    d_states = [nodes.leaf("d_state", state.detail, state.width) for state in program.state]
    starts = [nodes.leaf("row", gradient_of(final(state)), state.width) for state in program.state]
    known = {}
    if form.sequences:
        d_output = nodes.leaf("sequence", gradient_of(OUTPUTS), d_states[0].width)
        known[d_states[0]] = d_states[0] + _unless_masked(d_output, form)
    for index, group in enumerate(history):
        whole, at = nodes.leaf("sequence", saved_name(index), sum(node.width for node in group)), 0
        for node in group:
            known[node], at = nodes.take(whole, at, node.width), at + node.width

    def replayed(node: Node) -> Node:
        return nodes.rewritten(node, known.get)

    places = [group[0] if len(group) == 1 else None for group in history]

    def place(node: Node) -> int:
        if node not in places:
            places.append(node)
        return places.index(node)

    outers = tuple((o.matrix.name, place(o.operand), place(o.gradient)) for o in gradient.outers)
    sequences = {t.leaf.detail: place(t.value) for t in gradient.terms if t.leaf.op == "sequence"}
    totals = tuple(term for term in gradient.terms if term.leaf.op != "sequence")
    carries = list(map(Carry, d_states, starts, map(replayed, gradient.d_state)))
    for number, term in enumerate(totals):
        total = nodes.leaf("total", str(number), term.value.width)
        carries.append(Carry(total, nodes.widen(nodes.number(0), total.width), total + replayed(term.value)))
    writes = tuple(replayed(node) for node in places[len(history) :] if node)
    return Backward(GpuPlan(tuple(carries), writes, not form.reverse), totals, sequences, outers)


def _prepared(program: Program, form: Form) -> Program:
    """The program with its input already projected, and with the mask in it."""

    def projected(node: Node) -> Node | None:
        is_projection = node.op == "matmul" and node.detail.name == INPUT_KERNEL
        return nodes.leaf("sequence", PROJECTED, node.width) if is_projection else None

    new_state = [nodes.rewritten(new, projected) for new in program.new_state]
    if form.masked:
        new_state = [where(_IS_VALID, *both) for both in zip(new_state, program.state, strict=True)]
    return Program(program.state, tuple(new_state))


def _unless_masked(output: Node, form: Form) -> Node:
    return where(_IS_VALID, output, 0) if form.zero_masked else output


def _history(program: Program) -> list[list[Node]]:
    """What is saved, by array. A factor of a matrix's gradient has an array to itself."""
    gradient = differentiate(program)
    factors = {outer.operand for outer in gradient.outers}
    rest = [node for node in gradient.saved if node not in factors]
    return [[node] for node in gradient.saved if node in factors] + [rest] * bool(rest)
