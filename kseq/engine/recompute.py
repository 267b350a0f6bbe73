"""Trades time for memory: keeps only the state between segments, and runs each one again going backward."""

from collections.abc import Callable
from typing import Any

from keras import ops

from kseq.base.trees import Tensor, at_tensors, map_tensors, tensors_of, with_tensors
from kseq.engine.backend import backend
from kseq.engine.job import Job, Operands, Result
from kseq.engine.passes import Passes

SEGMENT = 256  # Steps


def with_segment_mask(job: Job, operands: Operands) -> Operands:
    """The last segment is padded, so a job that recomputes has a mask from the start."""
    if not job.recompute or operands.mask is not None:
        return operands
    return operands._replace(mask=ops.ones(ops.shape(operands.x)[:2], "bool"))


class Recomputed:
    def __init__(self, passes: Passes, job: Job) -> None:
        self._passes, self._job = passes, job

    def forward(self, operands: Operands, save: bool) -> tuple[Result, Any]:
        if not save or _is_short(operands):
            return self._passes.forward(operands, save)

        def run_segment(state: Any, index: Tensor) -> tuple[Any, Any]:
            result, _ = self._passes.forward(_segment(operands, index, state), save=False)
            return result.state, (result.outputs, state)

        state, (outputs, starts) = backend().scan(
            run_segment, operands.state, _indices(operands.x), self._job.reverse
        )
        return Result(_joined(outputs, operands.x), state), starts

    def backward(self, operands: Operands, saved: Any, d_result: Result, wanted: Operands) -> Operands:
        if _is_short(operands):
            return self._passes.backward(operands, saved, d_result, wanted)
        wanted_of_part = wanted._replace(state=(True,) * len(operands.state))
        # The gradients that add up over the segments.
        summed = map_tensors(lambda tensor, want: tensor if want else None, operands, wanted)
        summed = summed._replace(x=None, state=None)

        def run_segment(carry: Any, frame: Any) -> tuple[Any, Any]:
            (d_state, totals), (index, start) = carry, frame
            part = _segment(operands, index, start)
            d_part = Result(map_tensors(_cutter(index), d_result.outputs), d_state)
            found = self._passes.backward(
                part, self._passes.forward(part, save=True)[1], d_part, wanted_of_part
            )
            more = at_tensors(summed, found._replace(x=None, state=None))
            totals = [total if d is None else total + d for total, d in zip(totals, more, strict=True)]
            return (found.state, totals), found.x if wanted.x else None

        start = d_result.state, [ops.zeros_like(tensor) for tensor in tensors_of(summed)]
        (d_state, totals), d_x = backend().scan(
            run_segment, start, (_indices(operands.x), saved), not self._job.reverse
        )
        return with_tensors(summed, totals)._replace(x=_joined(d_x, operands.x), state=d_state)


def _is_short(operands: Operands) -> bool:
    return operands.x.shape[1] is not None and operands.x.shape[1] <= SEGMENT


def _indices(x: Tensor) -> Tensor:
    return ops.arange((ops.shape(x)[1] + SEGMENT - 1) // SEGMENT, dtype="int32")


def _cutter(index: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes one segment of a sequence. Past the end, it is zeros or False."""

    def cut(sequence: Tensor) -> Tensor:
        steps, length = index * SEGMENT + ops.arange(SEGMENT, dtype="int32"), ops.shape(sequence)[1]
        inside = ops.reshape(steps < length, (1, SEGMENT, *[1] * (len(sequence.shape) - 2)))
        taken = ops.take(sequence, ops.minimum(steps, length - 1), axis=1)
        return ops.where(inside, taken, ops.zeros((), taken.dtype))

    return cut


def _segment(operands: Operands, index: Tensor, state: Any) -> Operands:
    x, mask, noise = map_tensors(_cutter(index), (operands.x, operands.mask, operands.noise))
    return operands._replace(x=x, mask=mask, noise=noise, state=state)


def _joined(segments: Tensor | None, like: Tensor) -> Tensor | None:
    """[segments, batch, SEGMENT, width] as [batch, time, width]."""
    if segments is None:
        return None
    (batch, steps), width = ops.shape(like)[:2], segments.shape[-1]
    whole = ops.reshape(
        ops.transpose(segments, (1, 0, 2, 3)), (batch, ops.shape(segments)[0] * SEGMENT, width)
    )
    return whole[:, :steps]
