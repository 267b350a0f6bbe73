"""States a pass as the tensors that it takes and gives, and the writes that fill them."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from kseq.engine.cpu.code import FLOAT, LINE, ceil_divide
from kseq.program import Node, Program, differentiate, nodes
from kseq.program.gradient import Outer


class Argument(NamedTuple):
    """A tensor of a kernel. Its `kind` gives the axes that come before `shape`."""

    kind: str  # "parameter", "row", "sequence", "mask" or "history"
    shape: tuple[int, ...] = ()

    def full_shape(self, batch: Any, steps: Any) -> tuple[Any, ...]:
        return (*{"parameter": (), "row": (batch,)}.get(self.kind, (batch, steps)), *self.shape)


class Write(NamedTuple):
    """Puts or adds `value` into `place`, from the column `start`. A place is a leaf, or a node's buffer."""

    value: Node
    place: Node
    start: int = 0
    adds: bool = False


class Form(NamedTuple):
    """What, besides the program, fixes a job's kernels."""

    operands: tuple[Argument, ...]  # The first is the input sequence.
    reverse: bool
    sequences: bool
    zero_masked: bool


class CpuPlan(NamedTuple):
    """One pass. Leaves index the arguments: the inputs, and then the outputs."""

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    backward: bool
    reverse: bool
    history: tuple[
        Node, ...
    ]  # Nodes that the forward pass writes into the history arguments, for the backward pass
    carried: tuple[tuple[Node, Node], ...]  # Each carried leaf, and the value that it has when a step starts
    start: tuple[Write, ...]  # Once for each row
    carry: tuple[Write, ...]  # At each valid step: what the next step starts from
    valid: tuple[Write, ...]  # At each valid step: the rest
    masked: tuple[Write, ...]  # At each masked step
    outers: tuple[Outer, ...]  # The index of each matrix is the argument of its gradient.
    cost: int  # Of a row's forward step, in multiplications or their equal

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.inputs + self.outputs


def forward(program: Program, form: Form, save: bool) -> CpuPlan:
    """Outputs: each state, the output sequence if the form has one, and the history if `save`."""
    outputs = _Ports(len(form.operands))
    finals = [outputs.add("row", state.width) for state in program.state]
    history = _history(program, form) if save else ()
    valid, masked = [], []
    if form.sequences:
        sequence = outputs.add("sequence", finals[0].width)
        valid.append(Write(program.new_state[0], sequence))
        masked.append(_cleared(sequence) if form.zero_masked else Write(finals[0], sequence))
    return CpuPlan(
        inputs=form.operands,
        outputs=(*outputs.arguments, *map(_history_port, history)),
        backward=False,
        reverse=form.reverse,
        history=history,
        carried=tuple(zip(program.state, finals, strict=True)),
        start=tuple(
            Write(nodes.leaf("row", s.detail, s.width), f) for s, f in zip(program.state, finals, strict=True)
        ),
        carry=tuple(map(Write, program.new_state, finals)),
        valid=tuple(valid),
        masked=tuple(masked),
        outers=(),
        cost=_cost(program),
    )


def backward(program: Program, form: Form, wanted: Collection[int]) -> tuple[CpuPlan, list[int]]:
    """The plan, and the operand whose gradient each output is.

    Inputs: the operands, the gradient of each output of the forward pass, and its history.
    """
    gradient, history = differentiate(program, wanted), _history(program, form)
    inputs = _Ports(len(form.operands))
    d_finals = [inputs.add("row", state.width) for state in program.state]
    d_sequence = inputs.add("sequence", d_finals[0].width) if form.sequences else None
    outputs = _Ports(len(form.operands) + len(inputs.arguments) + len(history))
    indices = [state.detail for state in program.state]
    indices += sorted(
        {term.leaf.detail for term in gradient.terms} | {o.matrix.index for o in gradient.outers}
    )
    places = {index: outputs.like(form.operands[index]) for index in indices}
    d_states = [places[state.detail] for state in program.state]
    arriving, masked = list(d_states), []
    if d_sequence is not None:
        arriving[0] = d_states[0] + d_sequence
        if not form.zero_masked:
            masked.append(Write(arriving[0], d_states[0]))
    zeroed = [_cleared(place) for place in places.values() if place not in d_states]
    plan = CpuPlan(
        inputs=(*form.operands, *inputs.arguments, *map(_history_port, history)),
        outputs=tuple(outputs.arguments),
        backward=True,
        reverse=form.reverse,
        history=history,
        carried=tuple(
            (nodes.leaf("d_state", s.detail, s.width), d)
            for s, d in zip(program.state, arriving, strict=True)
        ),
        start=(*map(Write, d_finals, d_states), *(write for write in zeroed if write.place.op == "row")),
        carry=tuple(map(Write, gradient.d_state, d_states)),
        valid=tuple(
            Write(term.value, places[term.leaf.detail], term.start, term.leaf.op != "sequence")
            for term in gradient.terms
        ),
        masked=(*masked, *(write for write in zeroed if write.place.op == "sequence")),
        outers=tuple(
            o._replace(matrix=o.matrix._replace(index=places[o.matrix.index].detail)) for o in gradient.outers
        ),
        cost=_cost(program),
    )
    return plan, indices


class _Ports:
    def __init__(self, first: int) -> None:
        self.arguments: list[Argument] = []
        self._first = first

    def add(self, kind: str, width: int) -> Node:
        return self.like(Argument(kind, (width,)))

    def like(self, argument: Argument) -> Node:
        self.arguments.append(argument)
        return nodes.leaf(argument.kind, self._first + len(self.arguments) - 1, math.prod(argument.shape))


def _cleared(place: Node) -> Write:
    return Write(nodes.widen(nodes.number(0), place.width), place)


def _history(program: Program, form: Form) -> tuple[Node, ...]:
    """Enough for any choice of wanted gradients, so that one forward pass serves them all."""
    return differentiate(program, range(len(form.operands))).saved


def _history_port(node: Node) -> Argument:
    """Each node has its own tensor: an allocator reuses small blocks where it strands a large one."""
    if node.width == 1 and node.op != "matmul":
        return Argument("history", (1,))
    # Whole cache lines, and never so many that a column would fall into a few of the cache's sets.
    lines = ceil_divide(node.width * FLOAT, LINE)
    return Argument("history", ((lines + (lines % 8 == 0)) * LINE // FLOAT,))


def _cost(program: Program) -> int:
    every = nodes.ancestors(program.new_state)
    return sum(
        node.width * (node.args[0].width if node.op == "matmul" else nodes.effort(node)) for node in every
    )
