"""Orders a plan into matrix products and fused element-wise loops, and decides which nodes get a buffer.

A kernel takes the valid steps of some rows a chunk at a time. Work that does not depend on the carried state
runs BEFORE the chunk's steps, on all of them at once; work that the carried state does not depend on runs
AFTER them. Only the rest runs DURING each step.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from kseq.engine.cpu.plan import CpuPlan, Write
from kseq.program import Node, nodes
from kseq.program.gradient import Outer

BEFORE, DURING, AFTER = range(3)

# The place of a write that only makes a loop compute its value, which has a buffer and so is kept.
KEEP = Node("keep", (), 1)

# A node that a later loop needs again gets a buffer if computing it takes more instructions than this.
_CHEAPER_THAN_MEMORY = 2


class Level(NamedTuple):
    phase: int
    products: int  # How many matrix products, one after another, come first in this phase
    loops: int  # How many loops, one after another, come first since the last of those


class FusedLoop(NamedTuple):
    """One pass over `width` columns of each row."""

    width: int
    writes: tuple[Write, ...]
    stored: frozenset[Node]  # The nodes whose buffers are filled by now


Task = FusedLoop | Node | Outer  # A node is a matrix product.


class CpuSchedule(NamedTuple):
    phases: tuple[list[Task], ...]
    buffered: list[Node]
    lasting: set[Node]  # Buffers that outlive a step, and so have a row for each of the chunk's steps


def loops_for(writes: Sequence[Write]) -> list[FusedLoop]:
    by_width = defaultdict(list)
    for write in writes:
        by_width[write.value.width].append(write)
    return [FusedLoop(width, tuple(group), frozenset()) for width, group in by_width.items()]


def computed_by(loop: FusedLoop, stored: Container[Node]) -> list[Node]:
    """The nodes that a loop computes or loads, arguments first. A slice loads from its source's memory."""
    return nodes.ancestors(
        [write.value for write in loop.writes], stop=lambda n: n in stored or n.op == "slice"
    )


def schedule(plan: CpuPlan) -> CpuSchedule:
    given = set(plan.history) if plan.backward else set()
    ordered, multiplied = _ordered(plan, given)
    loops = [task for _, task in ordered if isinstance(task, FusedLoop)]
    filled = [place for loop in loops for place in _own_places(loop)]
    buffered = dict.fromkeys([*plan.history, *multiplied, *filled])
    buffered |= dict.fromkeys(_shared(loops, {*given, *filled, *(n for n in multiplied if n.op == "matmul")}))
    phases: tuple[list[Task], ...] = ([], [], [])
    stored, used_in = set(given), defaultdict(set)
    for phase, task in ordered:
        if isinstance(task, FusedLoop):
            task = task._replace(stored=frozenset(stored))
            made = [*computed_by(task, stored), *_own_places(task)]
            read = [node.args[0] for node in made if node.op == "slice"]
        elif isinstance(task, Node):
            made, read = [task], list(task.args)
        else:
            made, read = [], [task.operand, task.gradient]
        stored.update(node for node in made if node in buffered)
        for node in (*made, *read):
            used_in[node].add(phase)
        phases[phase].append(task)
    return CpuSchedule(phases, list(buffered), {n for n in buffered if used_in[n] != {DURING}})


def _own_places(loop: FusedLoop) -> list[Node]:
    return [
        write.place for write in loop.writes if write.place.op not in ("row", "sequence", "parameter", "keep")
    ]


def _shared(loops: Sequence[FusedLoop], in_memory: set[Node]) -> list[Node]:
    """The nodes that several loops need and that cost more to compute again than to load."""
    shared: list[Node] = []
    costly: set[Node] = set()
    for loop in loops:
        efforts: dict[Node, int] = {}
        for node in computed_by(loop, in_memory | costly):
            if node in costly:
                shared.append(node)
            elif node.op in nodes.ELEMENTWISE and node not in in_memory:
                efforts[node] = nodes.effort(node) + sum(efforts.get(arg, 0) for arg in node.args)
        costly.update(node for node, effort in efforts.items() if effort > _CHEAPER_THAN_MEMORY)
    return shared


def _ordered(plan: CpuPlan, given: set[Node]) -> tuple[list[tuple[int, Task]], list[Node]]:
    """Every task as early as it can run, with its phase; and the nodes that products read or write."""
    carried = dict(plan.carried)
    outer_parts = [part for outer in plan.outers for part in (outer.operand, outer.gradient)]
    roots = [*(write.value for write in (*plan.carry, *plan.valid)), *outer_parts]
    feeds_state = set(nodes.ancestors([write.value for write in plan.carry], stop=given.__contains__))
    writes: dict[Level, list[Write]] = defaultdict(list)
    products: dict[Level, list[Node]] = defaultdict(list)
    ready: dict[Node, Level] = {}
    operands: dict[Node, None] = {}

    def fill(node: Node, parts: Sequence[tuple[int, Node]], levels: Sequence[Level]) -> Level:
        for (start, value), level in zip(parts, levels, strict=True):
            writes[level].append(Write(value, node, start))
        return max(levels)._replace(loops=max(levels).loops + 1)

    def give_buffer(node: Node) -> None:
        has_one = node in given or node in carried or node.op in nodes.REDUCTIONS | {"matmul", "concatenate"}
        if not has_one and node not in operands:
            writes[ready[node]].append(Write(node, KEEP))
        operands[node] = None

    for node in nodes.ancestors(roots, stop=given.__contains__):
        if node in given:
            ready[node] = Level(BEFORE, 0, 0)
        elif node in carried:
            ready[node] = fill(node, [(0, carried[node])], [Level(DURING, 0, 0)])
        elif node.op == "concatenate":
            ready[node] = fill(node, nodes.placed(node), [ready[part] for part in node.args])
        elif node.op in nodes.REDUCTIONS:
            ready[node] = fill(node, [(0, node.args[0])], [ready[node.args[0]]])
        elif node.op == "matmul":
            give_buffer(node.args[0])
            operands[node] = None
            level = ready[node.args[0]]
            if level.phase == DURING and node not in feeds_state:
                level = Level(AFTER, 0, 0)
            ready[node] = Level(level.phase, level.products + 1, 0)
            products[ready[node]].append(node)
        else:
            ready[node] = max((ready[arg] for arg in node.args), default=Level(BEFORE, 0, 0))
    for part in outer_parts:
        give_buffer(part)
    for write in (*plan.carry, *plan.valid):
        writes[max(ready[write.value], Level(DURING, 0, 1))].append(write)

    ordered: list[tuple[int, Task]] = []
    for level in sorted({*writes, *products}):
        tasks: list[Task] = [*products[level], *loops_for(writes[level])]
        ordered += [(level.phase, task) for task in tasks]
    return ordered + [(AFTER, outer) for outer in plan.outers], list(operands)
