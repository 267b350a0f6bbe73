"""Chooses how TensorFlow runs a job."""

from collections.abc import Sequence

from kseq.engine import plain
from kseq.engine.job import Execution, Job, Operands, Result


def run_all(
    jobs: Sequence[Job], operands: Sequence[Operands], requested: str
) -> list[tuple[Result, Execution]]:
    return [
        (plain.run(job, given), Execution("plain", "")) for job, given in zip(jobs, operands, strict=True)
    ]
