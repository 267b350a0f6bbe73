"""Knows a step by its trace: whether it is pure, whether it has changed, and what its program is.

A step may read any attribute, global or closure, so it is traced at every call, and all that is compiled from
it is keyed on that trace. A graph takes milliseconds to build. So an eager call on TensorFlow only logs the
step's operations and their constants, and builds a graph when that log is new.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

from keras import ops

from kseq.base.errors import plain_message
from kseq.base.trees import map_tensors, names_of
from kseq.engine.backend import backend
from kseq.engine.job import Job, Operands, impure
from kseq.engine.step import Findings, StepInputs, TracedStep, isolated_step, step_shapes
from kseq.program import Unsupported

_KEPT = 16  # Fingerprints and logs, for each kind of call of a cell

_lock = threading.Lock()


@dataclasses.dataclass
class _History:
    """Of one kind of call of one cell."""

    log: Callable[[Callable[..., Any]], bytes | None]
    steps: dict[bytes, TracedStep | str] = dataclasses.field(default_factory=dict)  # The latest last
    literals: set[float] | None = None
    with_gradient: bool = False
    may_log: bool = False  # Running a step is safe, and shows all of it, only if its trace says so.

    def keep(self, key: bytes, step: TracedStep | str) -> TracedStep | str:
        with _lock:
            others = [entry for entry in self.steps.items() if entry[0] != key]
            self.steps = dict([*others, (key, step)][-_KEPT:])
        return step


def read(job: Job, operands: Operands) -> TracedStep | str:
    """The step as it is now, or the reason that only the plain loop can run it. Refuses an impure one."""
    specs = step_shapes(job, operands)
    kind = job, specs, names_of(operands._replace(mask=None))
    histories = job.cell.compiled
    history = histories.get(kind) or histories.setdefault(kind, _History(backend().logger(specs)))

    def log() -> bytes | None:
        observe = functools.partial(_observe, job, history.with_gradient)
        return history.log(observe) if history.may_log else None

    if (logged := log()) and (step := history.steps.get(logged)):
        return history.keep(logged, step)
    findings, with_gradient = _trace(job, specs)
    history.may_log = False
    if findings.impure:
        raise impure(job.cell)
    if findings.only_plain:
        return findings.only_plain
    if not (step := history.steps.get(findings.fingerprint)):
        if _trace(job, specs)[0].fingerprint != findings.fingerprint:  # Python's own randomness does this.
            raise impure(job.cell)
        step = _translated(job, operands, specs, findings, history)
    logged = logged if with_gradient == history.with_gradient else None
    history.may_log, history.with_gradient = not findings.branches, with_gradient
    if again := log():
        if logged not in (None, again):
            raise impure(job.cell)
        history.keep(again, step)
    return history.keep(findings.fingerprint, step)


def _observe(job: Job, with_gradient: bool, given: StepInputs) -> Any:
    if not with_gradient:
        return isolated_step(job, given)
    results, pull = backend().vjp(functools.partial(isolated_step, job), given)
    return results, pull(map_tensors(ops.sin, results), [0])


def _trace(job: Job, specs: StepInputs) -> tuple[Findings, bool]:
    """And whether the fingerprint covers the gradient, as it must if the step has a rule of its own."""
    try:
        findings = backend().trace(functools.partial(_observe, job, False), specs)
        if not findings.has_own_gradient:
            return findings, False
        more = backend().trace(functools.partial(_observe, job, True), specs)
        return findings._replace(fingerprint=more.fingerprint, only_plain=more.only_plain), True
    except Exception as error:  # If the step itself is at fault, the plain loop raises it again.
        cause = plain_message(error)[:200]
        return Findings(only_plain=f"`step` cannot be traced for any batch ({cause})"), False


def _translated(
    job: Job, operands: Operands, specs: StepInputs, findings: Findings, history: _History
) -> TracedStep | str:
    assert findings.translator is not None
    fingerprint, translator = findings.fingerprint, findings.translator()

    def confirm() -> None:
        if _trace(job, specs)[0].fingerprint != fingerprint:
            raise ValueError(
                f"Something that {type(job.cell).__name__}.step reads has changed since the layer was called "
                "or traced, so this gradient cannot be replayed. Take the gradient before the change, or "
                'call the layer within `kseq.use_path("plain")`.'
            )

    step = TracedStep(job, fingerprint, confirm)
    try:
        translator.translate(step, operands, history.literals)
        history.literals = translator.literals
    except Unsupported as error:
        step.no_program = str(error)
    return "`step` mixes the rows of a batch" if step.no_program and translator.mixes_rows() else step
