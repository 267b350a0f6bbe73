"""A job's two passes as native CPU kernels."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kseq.arguments import Tensor
from kseq.engine.job import Job, Operands, Result
from kseq.engine.native import plan as plans
from kseq.engine.native.plan import Form, Port
from kseq.engine.passes import tensors_of, with_tensors
from kseq.engine.program import Program
from kseq.engine.tensorflow import custom_op

_forward_plan = functools.lru_cache(256)(plans.forward)
_backward_plan = functools.lru_cache(256)(plans.backward)


class NativePasses:
    def __init__(
        self, job: Job, program: Program, derive: Callable[[Sequence[Tensor]], list[Tensor]]
    ) -> None:
        self._job, self._program, self._derive = job, program, derive
        self._threads = tf.config.threading.get_intra_op_parallelism_threads() or _usable_cores()

    def forward(self, operands: Operands, save: bool) -> tuple[Result, Any]:
        derived = self._derive(_sources(operands))
        plan = _forward_plan(self._program, self._form(operands, derived), save)
        outputs = custom_op.call(plan, self._threads, [*tensors_of(operands), *derived])
        history = outputs.pop() if save else None
        sequence = outputs.pop() if self._job.sequences else None
        return Result(sequence, tuple(outputs)), history

    def backward(self, operands: Operands, saved: Any, d_result: Result, wanted: Operands) -> Operands:
        tensors, sources = tensors_of(operands), _sources(operands)
        with tf.GradientTape() as tape:
            tape.watch([source for source in sources if source.dtype.is_floating])
            derived = self._derive(sources)
        wants = tensors_of(wanted) + [any(_sources(wanted))] * len(derived)
        chosen = frozenset(index for index, want in enumerate(wants) if want)
        plan, indices = _backward_plan(self._program, self._form(operands, derived), chosen)
        inputs = [*tensors, *derived, *d_result.state, *tensors_of(d_result.outputs), saved]
        found = dict(zip(indices, custom_op.call(plan, self._threads, inputs), strict=True))
        gradients = with_tensors(operands, map(found.get, range(len(tensors))))
        reached = [(value, found[i]) for i, value in enumerate(derived, len(tensors)) if i in found]
        if not reached:
            return gradients
        values, d_values = zip(*reached, strict=True)
        d_sources = tape.gradient(list(values), sources, list(d_values))
        bias, own = with_tensors((operands.weights.recurrent_bias, operands.own_weights), d_sources)
        return gradients._replace(weights=gradients.weights._replace(recurrent_bias=bias), own_weights=own)

    def _form(self, operands: Operands, derived: Sequence[Tensor]) -> Form:
        def ports(kind: str, leading: int, tree: Any) -> Any:
            return [Port(kind, tuple(tensor.shape[leading:])) for tensor in tensors_of(tree)]

        return Form(
            (
                Port("sequence", (self._job.cell.input_dim,)),
                *ports("mask", 2, operands.mask),
                *(Port("row", (width,)) for width in self._job.cell.state_size),
                *ports("row", 1, operands.constants),
                *ports("parameter", 0, (operands.weights, operands.own_weights)),
                *ports("row", 1, operands.dropout),
                *ports("sequence", 2, operands.noise),
                *ports("parameter", 0, derived),
            ),
            self._job.reverse,
            self._job.sequences,
            self._job.zero_masked and operands.mask is not None,
        )


def _sources(operands: Operands) -> list[Tensor]:
    """What the derived operands are computed from."""
    return tensors_of((operands.weights.recurrent_bias, operands.own_weights))


def _usable_cores() -> int:
    if count := int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)):
        return count
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
