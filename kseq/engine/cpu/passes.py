"""A job's two passes as native CPU kernels."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kseq.base.trees import Tensor, tensors_of, with_tensors
from kseq.engine.backend import backend
from kseq.engine.cpu import plan as plans
from kseq.engine.cpu.plan import Argument, CpuPlan, Form
from kseq.engine.job import Job, Operands, Result
from kseq.program import Program

_forward_plan = functools.lru_cache(256)(plans.forward)
_backward_plan = functools.lru_cache(256)(plans.backward)


class CpuPasses:
    """`call(plan, inputs)` is the backend's way to run a kernel."""

    def __init__(
        self,
        job: Job,
        program: Program,
        derive: Callable[[Sequence[Tensor]], list[Tensor]],
        call: Callable[[CpuPlan, Sequence[Tensor]], list[Tensor]],
    ) -> None:
        self._job, self._program, self._derive, self._call = job, program, derive, call

    def forward(self, operands: Operands, save: bool) -> tuple[Result, Any]:
        derived = self._derive(_sources(operands))
        plan = _forward_plan(self._program, self._form(operands, derived), save)
        outputs = self._call(plan, [*tensors_of(operands), *derived])
        states, given = len(operands.state), len(outputs) - len(plan.history)
        sequence = outputs[states] if self._job.sequences else None
        return Result(sequence, tuple(outputs[:states])), outputs[given:]

    def backward(self, operands: Operands, saved: Any, d_result: Result, wanted: Operands) -> Operands:
        tensors = tensors_of(operands)
        derived, pull = backend().vjp(self._derive, _sources(operands))
        wants = tensors_of(wanted) + [any(_sources(wanted))] * len(derived)
        chosen = frozenset(index for index, want in enumerate(wants) if want)
        plan, indices = _backward_plan(self._program, self._form(operands, derived), chosen)
        inputs = [*tensors, *derived, *d_result.state, *tensors_of(d_result.outputs), *saved]
        found = dict(zip(indices, self._call(plan, inputs), strict=True))
        gradients = with_tensors(operands, map(found.get, range(len(tensors))))
        if not (derived and any(_sources(wanted))):
            return gradients
        d_derived = [
            found[i] if i in found else ops.zeros_like(v) for i, v in enumerate(derived, len(tensors))
        ]
        (d_sources,) = pull(d_derived, [0])
        bias, own = with_tensors((operands.weights.recurrent_bias, operands.own_weights), d_sources)
        return gradients._replace(weights=gradients.weights._replace(recurrent_bias=bias), own_weights=own)

    def _form(self, operands: Operands, derived: Sequence[Tensor]) -> Form:
        def arguments(kind: str, leading: int, tree: Any) -> Any:
            return [Argument(kind, tuple(tensor.shape[leading:])) for tensor in tensors_of(tree)]

        return Form(
            (
                Argument("sequence", (self._job.cell.input_dim,)),
                *arguments("mask", 2, operands.mask),
                *(Argument("row", (width,)) for width in self._job.cell.state_size),
                *arguments("row", 1, operands.constants),
                *arguments("parameter", 0, (operands.weights, operands.own_weights)),
                *arguments("row", 1, operands.dropout),
                *arguments("sequence", 2, operands.noise),
                *arguments("parameter", 0, derived),
            ),
            self._job.reverse,
            self._job.sequences,
            self._job.zero_masked and operands.mask is not None,
        )


def _sources(operands: Operands) -> list[Tensor]:
    """What the derived operands are computed from."""
    return tensors_of((operands.weights.recurrent_bias, operands.own_weights))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
