"""Orders a step's stages in phases, and finds a place in memory for what they store.

A large matrix whose operand is known before the recurrence is better read once for several steps. So a run
takes a span of steps through one phase, multiplies ahead for all of them, and goes on to the next phase.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from kseq.export.c.graph import GIVEN, CNode, CStep, View
from kseq.export.c.stages import Fuser, Stage
from kseq.export.c.text import WIDEST_VECTOR
from kseq.export.c.tiles import tile_of

LONGEST_SPAN, _SHORTEST_SPAN = 16, 4
_SPAN_BYTES = 64 * 1024  # Of stack, for all the steps of a span
_LEAST_AHEAD = 1024  # Weights
_MOST_STAGES = 400  # A step of more is an unrolled window.
_ROOMY = 256  # A buffer of so many values is worth aligning.


class Spot(NamedTuple):
    array: str
    offset: int


@dataclasses.dataclass
class Schedule:
    """
    Attributes:
        ahead: For each stage, the operands that its products take before its phase starts.
        aliases: The nodes that are stored only in a state.
        places: Of the other nodes that are stored. "work" serves one step, and "passed" crosses phases.
        sizes: Of those arrays, by name and type.
    """

    stages: list[Stage]
    span: int
    ahead: dict[Stage, set[View]]
    aliases: dict[CNode, View]
    places: dict[CNode, Spot]
    sizes: dict[tuple[str, np.dtype], int]


def scheduled(step: CStep, is_stream: bool, stored_as: Callable[[CNode], np.dtype]) -> Schedule:
    fuser = Fuser(step)
    stages = [*fuser.stages, *fuser.updates, *fuser.results]
    ahead = _ahead(stages) if is_stream and len(stages) <= _MOST_STAGES else {}
    _set_phases(stages, ahead, fuser.results)
    widths = Counter[int]()
    for stage, views in ahead.items():
        widths[stage.phase] += width_ahead(stage, views)
    passed = _places(_in_order(stages), ahead, stored_as)[1]
    step_bytes = 4 * max(widths.values(), default=0) + sum(
        n * t.itemsize for (a, t), n in passed.items() if a == "passed"
    )
    span = (
        min(LONGEST_SPAN, _SPAN_BYTES // max(step_bytes, 1) // _SHORTEST_SPAN * _SHORTEST_SPAN)
        if ahead
        else 0
    )
    if not span:
        span, ahead = 1, {}
        _set_phases(stages, ahead, fuser.results)
    stages = _in_order(stages)
    aliases = _update_in_place(stages, fuser, ahead)
    return Schedule(stages, span, ahead, aliases, *_places(stages, ahead, stored_as, aliases))


def width_ahead(stage: Stage, ahead: set[View]) -> int:
    """The sums that are made ahead for a stage, in whole vectors."""
    width = sum(node.size for node in stage.products if ahead.intersection(node.operands))
    return width + -width % WIDEST_VECTOR


def _in_order(stages: list[Stage]) -> list[Stage]:
    return sorted(stages, key=lambda stage: stage.phase)


def _writers(stages: Iterable[Stage]) -> dict[CNode, list[Stage]]:
    writers = defaultdict(list)
    for stage in stages:
        for _, view in stage.stores:
            writers[view.node].append(stage)
    return writers


def _followers(stages: list[Stage]) -> dict[Stage, set[Stage]]:
    """Those that cannot be in an earlier phase. All that touch one state share a phase."""
    writers, followers = _writers(stages), defaultdict(set)
    for stage in stages:
        for view in [*stage.reads, *(view for _, view in stage.stores if view.node.op == "state")]:
            for writer in writers[view.node]:
                followers[writer].add(stage)
                followers[stage] |= {writer} if view.node.op == "state" else set()
    return followers


def _ahead(stages: list[Stage]) -> dict[Stage, set[View]]:
    writers, followers, ahead = _writers(stages), _followers(stages), {}
    for stage in (stage for stage in stages if stage.products and stage.is_loop):
        later, new = set(), {stage}
        while new:
            later |= new
            new = {other for one in new for other in followers[one]} - later
        sizes = Counter[View]()
        for node in stage.products:
            sizes.update({view: view.size * node.size for view in node.operands})
        views = {v for v, size in sizes.items() if size >= _LEAST_AHEAD and v.node.op != "state"}
        if views := {view for view in views if later.isdisjoint(writers[view.node])}:
            ahead[stage] = views
    return ahead


def _set_phases(stages: list[Stage], ahead: dict[Stage, set[View]], results: list[Stage]) -> None:
    writers = _writers(stages)
    gaps = [(a, b, 0) for a, others in _followers(stages).items() for b in others] if ahead else []
    gaps += [(a, b, 1) for b, views in ahead.items() for view in views for a in writers[view.node]]
    for stage in stages:
        stage.phase = 0
    while late := [(b, a.phase + gap) for a, b, gap in gaps if b.phase < a.phase + gap]:
        for stage, phase in late:
            stage.phase = max(stage.phase, phase)
    last = max(stage.phase for stage in stages)
    for stage in results:
        stage.phase = last


def _update_in_place(stages: list[Stage], fuser: Fuser, ahead: dict[Stage, set[View]]) -> dict[CNode, View]:
    """Where nothing needs the old state any more, a stage stores the new one over it, with no copy."""
    aliases: dict[CNode, View] = {}
    for update in fuser.updates:
        (source,), ((_, target),) = update.reads, update.stores
        node, maker = source.node, fuser.makers.get(source.node)
        if not (maker and source.is_whole and target.is_run and maker.is_loop) or node in aliases:
            continue
        later = stages[stages.index(maker) + 1 :]
        if (
            maker.phase == update.phase
            and maker.nodes[-1].op != "reduce"
            and not any(view.node is target.node for stage in later for view in stage.reads)
            and _reads_before_writing(maker, target)
        ):
            stages.remove(update)
            maker.stores.append((node, target))
            readers = [stage for stage in later if any(view.node is node for view in stage.reads)]
            if all(stage.phase == maker.phase for stage in readers):
                maker.stores.remove((node, node.view()))
                aliases[node] = target
    return aliases


def _reads_before_writing(stage: Stage, target: View) -> bool:
    """An operand is rounded before the first tile. One in float is read again for each."""
    for node in stage.nodes:
        for place, view in enumerate(node.operands):
            if view.node is not target.node:
                continue
            if node.op == "product":
                if node.data.matrices[place].scales is None and stage.size > tile_of(stage):
                    return False
            elif node.op == "lookup" or view.merged() != target.merged():
                return False
    return True


def _places(
    stages: list[Stage],
    ahead: dict[Stage, set[View]],
    stored_as: Callable[[CNode], np.dtype],
    aliases: Iterable[CNode] = (),
) -> tuple[dict[CNode, Spot], dict[tuple[str, np.dtype], int]]:
    """Each buffer takes the lowest place that is free from its first store to its last read."""
    touches = defaultdict(list)
    for index, stage in enumerate(stages):
        for view in (*stage.reads, *(view for _, view in stage.stores)):
            if view.node.op not in GIVEN and view.node not in aliases:
                touches[view.node].append(index)
    places, sizes = {}, dict[tuple[str, np.dtype], int]()
    taken: dict[tuple[str, np.dtype], list[tuple[int, int, int]]] = defaultdict(list)
    for node, (first, *_, last) in ((node, [at[0], *at]) for node, at in touches.items()):
        key = "work" if stages[first].phase == stages[last].phase else "passed", stored_as(node)
        taken[key] = live = sorted(buffer for buffer in taken[key] if buffer[2] >= first)
        offset, unit = 0, WIDEST_VECTOR if node.size >= _ROOMY else 1
        for start, end, _ in live:
            if offset + node.size <= start:
                break
            offset = max(offset, -(-end // unit) * unit)
        live.append((offset, offset + node.size, last))
        places[node], sizes[key] = Spot(key[0], offset), max(sizes.get(key, 0), offset + node.size)
    return places, sizes
