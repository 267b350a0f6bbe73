"""Two directions as one job, so that a GPU takes each step of both with the same launches.

In a pair's operands, the rows of the second job follow those of the first, and the weights have a first axis
of two. Time runs the first job's way for both.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras import ops

from kseq.base.trees import Tensor, map_tensors, names_of
from kseq.cells.store import GateWeights
from kseq.engine import plain
from kseq.engine.job import Job, Operands, Result


def can_pair(steps: Sequence[Any], operands: Sequence[Operands]) -> bool:
    """Whether these traced steps are opposite directions that differ in the gates' weights alone."""
    if len(steps) != 2:
        return False
    first, second = (step.job for step in steps)
    return (
        dataclasses.replace(second, cell=first.cell, reverse=not second.reverse) == first
        and steps[0].fingerprint == steps[1].fingerprint
        and steps[0].program is not None
        and names_of(operands[0]) == names_of(operands[1])
        and first.cell.compute_dtype == second.cell.compute_dtype
        and not (first.cell.own_weights or first.recompute)
    )


def join(first: Operands, second: Operands) -> Operands:
    rows = map_tensors(lambda *both: ops.concatenate(both), *(_rows_of(o) for o in (first, _flipped(second))))
    return rows._replace(weights=map_tensors(lambda *both: ops.stack(both), first.weights, second.weights))


def part(result: Result) -> list[Result]:
    first, second = (map_tensors(lambda rows, i=i: _half(rows, i), result) for i in range(2))
    return [first, second._replace(outputs=map_tensors(_flip, second.outputs))]


def run_plain(job: Job, operands: Operands) -> Result:
    """What a pair computes, in ordinary operations."""

    def half(index: int) -> Result:
        rows = map_tensors(lambda rows: _half(rows, index), _rows_of(operands))
        return plain.run(job, rows._replace(weights=map_tensors(lambda both: both[index], operands.weights)))

    return map_tensors(lambda *both: ops.concatenate(both), half(0), half(1))


def _rows_of(operands: Operands) -> Operands:
    return operands._replace(weights=GateWeights(None, None, (), None))


def _half(rows: Tensor, index: int) -> Tensor:
    count = ops.shape(rows)[0] // 2
    return ops.reshape(rows, (2, count, *ops.shape(rows)[1:]))[index]


def _flip(sequence: Tensor) -> Tensor:
    return ops.flip(sequence, 1)


def _flipped(operands: Operands) -> Operands:
    x, mask, noise = map_tensors(_flip, (operands.x, operands.mask, operands.noise))
    return operands._replace(x=x, mask=mask, noise=noise)
