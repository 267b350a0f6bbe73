"""Prints a function for each kind of stage, and the calls that make a run."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kseq.export.c import loops, products
from kseq.export.c.arithmetic import Arithmetic
from kseq.export.c.functions import CFunction
from kseq.export.c.graph import CNode, CStep
from kseq.export.c.schedule import Schedule, width_ahead
from kseq.export.c.stages import Stage
from kseq.export.c.text import ConstantPool, block, loop, offset, times
from kseq.export.headers import c_type

_LONGEST_ROUND, _FEWEST_ROUNDS = 48, 3


class StageCall(NamedTuple):
    function: str
    bases: tuple[str, ...]
    offsets: tuple[int, ...]
    guard: str = ""

    def line(self, moves: Sequence[int] = ()) -> str:
        terms = itertools.zip_longest(self.bases, self.offsets, moves, fillvalue=0)
        arguments = ", ".join(offset(str(base), at, times("round", move)) for base, at, move in terms)
        return f"if ({self.guard}) " * bool(self.guard) + f"{self.function}({arguments});"


class Printer:
    """
    Attributes:
        functions: The name of each function, by its parameters and body.
        stack: The most bytes that one of them has in arrays.
    """

    def __init__(
        self, step: CStep, schedule: Schedule, arithmetic: Arithmetic, constants: ConstantPool
    ) -> None:
        self._schedule, self._arithmetic, self._constants = schedule, arithmetic, constants
        self.functions: dict[tuple[tuple[str, ...], tuple[str, ...]], str] = {}
        self.stack = 0
        self._ports = {node: f"input_{n}" for n, node in enumerate(step.inputs.values())}
        self._ports |= {node: f"output_{n}" for n, (node, _) in enumerate(step.outputs.values())}
        states = [state for state, _ in step.states.values()]
        self._states = dict(
            zip(states, itertools.accumulate((s.size for s in states), initial=0), strict=False)
        )
        self._widths = Counter[int]()
        self._starts: dict[Stage, int] = {}
        for stage, views in schedule.ahead.items():
            self._starts[stage] = self._widths[stage.phase]
            self._widths[stage.phase] += width_ahead(stage, views)

    def span(self) -> list[str]:
        """Takes `count` steps, from the step `done` on."""
        schedule = self._schedule
        sizes = {f"passed_{t.name}": (t, n) for (array, t), n in schedule.sizes.items() if array == "passed"}
        lines = [f"{c_type(t)} {name}[KSEQ_SPAN * {n}] KSEQ_ALIGNED;" for name, (t, n) in sizes.items()]
        if schedule.ahead:
            lines.append(
                f"kseq_sum ahead[KSEQ_SPAN > 1 ? KSEQ_SPAN * {max(self._widths.values())} : 1] KSEQ_ALIGNED;"
            )
        for _, group in itertools.groupby(schedule.stages, lambda stage: stage.phase):
            stages = list(group)
            lines += [self._ahead(stage).line() for stage in stages if stage in schedule.ahead]
            lines += loop("t", "count", _rolled(list(map(self._call, stages))))
        return lines

    def _call(self, stage: Stage) -> StageCall:
        function, ahead, extras = self._function(), self._schedule.ahead.get(stage, set()), []
        if not stage.products:
            function.lines = loops.loops(function, stage)
        else:
            function.lines = (
                products.fused(function, stage, ahead) if stage.is_loop else products.alone(function, stage)
            )
        if ahead:
            function.extras.append("const kseq_sum *ahead")
            place = offset(times("t", self._widths[stage.phase]), self._starts[stage])
            extras.append(f"ahead + (KSEQ_SPAN > 1 ? {place} : 0)")
        if products.zigzags(stage, ahead):
            function.extras.append("int is_odd")
            extras.append("(int)(done + (size_t)t) & 1")
        self.stack = max(self.stack, function.stack)
        outputs = [self._ports[view.node] for _, view in stage.stores if view.node.op == "output"]
        return self._called(function, "t", extras)._replace(guard="".join(outputs))

    def _ahead(self, stage: Stage) -> StageCall:
        function = self._function()
        function.extras += ["kseq_sum *y", "int rows"]
        function.lines = products.ahead_of(
            function, stage, self._schedule.ahead[stage], self._step_of, self._widths[stage.phase]
        )
        y = offset("ahead", f"(KSEQ_SPAN > 1 ? {self._starts[stage]} : 0)" * bool(self._starts[stage]))
        return self._called(function, "", [y, "count"])._replace(guard="KSEQ_SPAN > 1")

    def _function(self) -> CFunction:
        return CFunction(self._arithmetic, self._constants, self._schedule.aliases)

    def _called(self, function: CFunction, t: str, extras: Sequence[str]) -> StageCall:
        name = self.functions.setdefault(
            (tuple(function.parameters), tuple(function.lines)), f"kseq_stage_{len(self.functions)}"
        )
        places = [
            (base, start + at) for node, at in function.pointers for base, start in [self._place(node, t)]
        ]
        places += [(extra, 0) for extra in extras]
        return StageCall(name, tuple(base for base, _ in places), tuple(at for _, at in places))

    def _place(self, node: CNode, t: str) -> tuple[str, int]:
        if node in self._ports:
            return offset(self._ports[node], times(f"(done + (size_t){t})" if t else "done", node.size)), 0
        if node in self._states:
            return "state->carried", self._states[node]
        if node.op == "constant":
            return self._constants("values", self._arithmetic.data(node) if node.is_real else node.data), 0
        array, start = self._schedule.places[node]
        name = f"{array}_{self._arithmetic.stored_as(node).name}"
        return f"state->{name}" if array == "work" else offset(name, times(t, self._step_of(node))), start

    def _step_of(self, node: CNode) -> int:
        return (
            node.size
            if node in self._ports
            else self._schedule.sizes["passed", self._arithmetic.stored_as(node)]
        )

    def definitions(self) -> list[str]:
        return [
            "\n".join(block(f"KSEQ_STAGE void {name}({', '.join(parameters)})", lines))
            for (parameters, lines), name in self.functions.items()
        ]


def _rolled(calls: list[StageCall]) -> list[str]:
    """Calls that come round again, with their pointers moved on evenly, become a loop."""
    lines, start = [], 0
    while start < len(calls):
        rounds = {period: _rounds(calls, start, period) for period in range(1, _LONGEST_ROUND + 1)}
        period = max(rounds, key=lambda period: period * rounds[period] * (rounds[period] >= _FEWEST_ROUNDS))
        if rounds[period] < _FEWEST_ROUNDS:
            lines.append(calls[start].line())
            start += 1
        else:
            body = [calls[at].line(_moves(calls, at, period) or ()) for at in range(start, start + period)]
            lines += loop("round", rounds[period], body)
            start += period * rounds[period]
    return lines


def _moves(calls: list[StageCall], at: int, period: int) -> list[int] | None:
    if at + period >= len(calls) or calls[at]._replace(offsets=()) != calls[at + period]._replace(offsets=()):
        return None
    return [b - a for a, b in zip(calls[at].offsets, calls[at + period].offsets, strict=True)]


def _rounds(calls: list[StageCall], start: int, period: int) -> int:
    at = start
    while (moves := _moves(calls, at, period)) is not None and (
        at < start + period or moves == _moves(calls, at - period, period)
    ):
        at += 1
    return (at - start) // period + 1
