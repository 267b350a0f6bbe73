"""States a pass as the tensors that it takes and gives, and the writes that fill them."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from kseq.engine.cpu.code import FLOAT, LINE, ceil_divide
from kseq.engine.kernels import OUTPUTS, Form, final, gradient_of, saved_name
from kseq.program import Node, Program, differentiate, nodes
from kseq.program.gradient import Outer


class Argument(NamedTuple):
    """A tensor of a kernel. Its `kind` gives the axes that come before `shape`."""

    name: str
    kind: str  # "parameter", "row", "sequence", "mask" or "history"
    shape: tuple[int, ...] = ()

    @property
    def leaf(self) -> Node:
        return nodes.leaf(self.kind, self.name, math.prod(self.shape))

    def full_shape(self, batch: Any, steps: Any) -> tuple[Any, ...]:
        return (*{"parameter": (), "row": (batch,)}.get(self.kind, (batch, steps)), *self.shape)


class Write(NamedTuple):
    """Puts or adds `value` into `place`, from the column `start`. A place is a leaf, or a node's buffer."""

    value: Node
    place: Node
    start: int = 0
    adds: bool = False


class CpuPlan(NamedTuple):
    """One pass. Its first input is the input sequence, which gives the batch size and the length."""

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    backward: bool
    reverse: bool
    history: tuple[Node, ...]  # What the forward pass saves for the backward pass
    carried: tuple[tuple[Node, Node], ...]  # Each carried leaf, and the value that it has when a step starts
    start: tuple[Write, ...]  # Once for each row
    carry: tuple[Write, ...]  # At each valid step: what the next step starts from
    valid: tuple[Write, ...]  # At each valid step: the rest
    masked: tuple[Write, ...]  # At each masked step
    outers: tuple[Outer, ...]  # Each matrix has the name of its gradient.
    cost: int  # Of a row's forward step, in multiplications or their equal

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.inputs + self.outputs


def forward(program: Program, form: Form, save: bool) -> CpuPlan:
    history = differentiate(program).saved if save else ()
    results = _results(program, form)
    finals = [results[final(state)].leaf for state in program.state]
    starts = [nodes.leaf("row", state.detail, state.width) for state in program.state]
    valid, masked = [], []
    if form.sequences:
        sequence = results[OUTPUTS].leaf
        valid.append(Write(program.new_state[0], sequence))
        masked.append(_cleared(sequence) if form.zero_masked else Write(finals[0], sequence))
    return CpuPlan(
        inputs=tuple(_operands(program, form).values()),
        outputs=(*results.values(), *_saved(history)),
        backward=False,
        reverse=form.reverse,
        history=history,
        carried=tuple(zip(program.state, finals, strict=True)),
        start=tuple(map(Write, starts, finals)),
        carry=tuple(map(Write, program.new_state, finals)),
        valid=tuple(valid),
        masked=tuple(masked),
        outers=(),
        cost=_cost(program),
    )


def backward(program: Program, form: Form, wanted: Collection[str]) -> CpuPlan:
    # The history is enough for any choice of wanted gradients, so that one forward pass serves them all.
    gradient, history = differentiate(program, wanted), differentiate(program).saved
    operands = _operands(program, form)
    given = {name: _gradient(argument) for name, argument in _results(program, form).items()}
    found = {leaf.detail for leaf in (*program.state, *(term.leaf for term in gradient.terms))}
    found |= {outer.matrix.name for outer in gradient.outers}
    outputs = {name: _gradient(argument) for name, argument in operands.items() if name in found}
    d_finals = [given[final(state)].leaf for state in program.state]
    d_states = [outputs[state.detail].leaf for state in program.state]
    arriving, masked = list(d_states), []
    if form.sequences:
        arriving[0] = d_states[0] + given[OUTPUTS].leaf
        if not form.zero_masked:
            masked.append(Write(arriving[0], d_states[0]))
    zeroed = [_cleared(output.leaf) for output in outputs.values() if output.leaf not in d_states]
    carried = [nodes.leaf("d_state", state.detail, state.width) for state in program.state]
    terms = [
        Write(t.value, outputs[t.leaf.detail].leaf, t.start, t.leaf.op != "sequence") for t in gradient.terms
    ]
    return CpuPlan(
        inputs=(*operands.values(), *given.values(), *_saved(history)),
        outputs=tuple(outputs.values()),
        backward=True,
        reverse=form.reverse,
        history=history,
        carried=tuple(zip(carried, arriving, strict=True)),
        start=(*map(Write, d_finals, d_states), *(write for write in zeroed if write.place.op == "row")),
        carry=tuple(map(Write, gradient.d_state, d_states)),
        valid=tuple(terms),
        masked=(*masked, *(write for write in zeroed if write.place.op == "sequence")),
        outers=tuple(o._replace(matrix=_gradient(o.matrix)) for o in gradient.outers),
        cost=_cost(program),
    )


def _operands(program: Program, form: Form) -> dict[str, Argument]:
    found = [Argument("x", "sequence", (form.features,)), *[Argument("mask", "mask")] * form.masked]
    for node in nodes.ancestors([*program.state, *program.new_state]):
        if node.op == "matmul":
            found.append(Argument(node.detail.name, "parameter", (node.detail.rows, node.detail.columns)))
        elif not node.args and node.op != "number":
            found.append(Argument(node.detail, "row" if node.op == "state" else node.op, (node.width,)))
    return {argument.name: argument for argument in found}


def _results(program: Program, form: Form) -> dict[str, Argument]:
    found = [Argument(final(state), "row", (state.width,)) for state in program.state]
    found += [Argument(OUTPUTS, "sequence", found[0].shape)] * form.sequences
    return {argument.name: argument for argument in found}


def _gradient(tensor: Any) -> Any:
    return tensor._replace(name=gradient_of(tensor.name))


def _cleared(place: Node) -> Write:
    return Write(nodes.widen(nodes.number(0), place.width), place)


def _saved(history: Sequence[Node]) -> Iterator[Argument]:
    """Each node has its own tensor: an allocator reuses small blocks where it strands a large one."""
    for index, node in enumerate(history):
        # Whole cache lines, and never so many that a column would fall into a few of the cache's sets.
        lines = ceil_divide(node.width * FLOAT, LINE)
        width = 1 if node.width == 1 and node.op != "matmul" else (lines + (lines % 8 == 0)) * LINE // FLOAT
        yield Argument(saved_name(index), "history", (width,))


def _cost(program: Program) -> int:
    every = nodes.ancestors(program.new_state)
    return sum(
        node.width * (node.args[0].width if node.op == "matmul" else nodes.effort(node)) for node in every
    )


class Recipe(NamedTuple):
    """All that a kernel is made from. One for a backward pass names the `wanted` gradients."""

    program: Program
    form: Form
    save: bool
    wanted: Sequence[str] | None = None

    def plan(self) -> CpuPlan:
        return (
            forward(self.program, self.form, self.save)
            if self.wanted is None
            else backward(self.program, self.form, self.wanted)
        )
