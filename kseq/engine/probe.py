"""Runs a step on made-up numbers, to learn what the fast paths may assume of it."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor
from kseq.cells.store import GateWeights
from kseq.engine.backend import backend
from kseq.engine.job import Job

_ROWS = 32


class Findings(NamedTuple):
    mixes_rows: (
        bool  # Whether a row's result depends on the other rows, so the batch cannot be split or padded
    )


def probe(job: Job) -> Findings:
    """Refuses a step that would give other numbers when the backward pass replays it."""
    key = "findings", job.training
    if key not in job.cell.compiled:
        with backend().eagerly():
            job.cell.compiled[key] = _probe(job)
    return job.cell.compiled[key]


def _probe(job: Job) -> Findings:
    cell, layout, random = job.cell, job.cell.layout(job.training), np.random.default_rng(0)

    def draw(*shape: int | None, dtype: str = cell.state_dtype) -> Tensor:
        return ops.cast(random.uniform(0.1, 0.9, [2 if size is None else size for size in shape]), dtype)

    half, x = draw(_ROWS, cell.units), draw(_ROWS, cell.input_dim)
    state = [draw(_ROWS, width) for width in cell.state_size]
    constants = [draw(_ROWS, *shape[1:]) for shape in cell.constant_shapes]
    noise = {name: draw(_ROWS, width) for name, width in layout.noise}

    def step(rows: int) -> np.ndarray:
        def multiply(group: int, a: Tensor) -> Sequence[Tensor]:
            return [half[:rows] * a[:, :1]] * len(layout.groups[group].gates)

        gate = cell.make_gate(
            GateWeights(None, None, (), None),
            dict.fromkeys(layout.inputs, half[:rows]),
            x=x[:rows],
            constants=[constant[:rows] for constant in constants],
            noise={name: value[:rows] for name, value in noise.items()},
            training=job.training,
            multiply=multiply,
        )
        new = cell.step(gate, tuple(value[:rows] for value in state))
        return np.concatenate([ops.convert_to_numpy(value) for value in new], axis=1)

    own = [(weight, draw(*weight.shape, dtype=weight.dtype)) for weight in cell.own_weights]
    seeds = [(v, ops.zeros(v.shape, v.dtype)) for v in cell.variables if "seed_generator_state" in v.name]
    with keras.StatelessScope(own + seeds, initialize_variables=False) as scope:
        before = dict(scope.state_mapping)
        first, again, fewer = step(_ROWS), step(_ROWS), step(2)
    assigns = any(before.get(key) is not value for key, value in scope.state_mapping.items())
    if assigns or not np.allclose(first, again, rtol=1e-6, atol=0, equal_nan=True):
        raise ValueError(
            f"{type(cell).__name__}.step is not pure: it draws random numbers or assigns to a variable, so "
            "the backward pass could not replay it. Take randomness from `gate.noise(name, width)`, or use "
            "the cell's `dropout` and `recurrent_dropout`."
        )
    # A matrix product rounds differently for another batch size, most of all on a GPU.
    return Findings(mixes_rows=not np.allclose(first[:2], fewer, rtol=5e-3, atol=1e-4, equal_nan=True))
