"""Refuses a step that would give other numbers when the backward pass replays it."""

import keras
import numpy as np
from keras import ops

from kseq.arguments import Tensor
from kseq.cells.store import GateWeights
from kseq.engine.backend import backend
from kseq.engine.job import Job

_ROWS = 32


def require_pure(job: Job) -> None:
    cell = job.cell
    if cell.compiled.get(("pure", job.training)):
        return
    layout, random = cell.layout(job.training), np.random.default_rng(0)

    def draw(*shape: int | None, dtype: str = cell.state_dtype) -> Tensor:
        return ops.cast(random.uniform(0.1, 0.9, [2 if size is None else size for size in shape]), dtype)

    with backend().eagerly():
        own = [(weight, draw(*weight.shape, dtype=weight.dtype)) for weight in cell.own_weights]
        seeds = [
            (v, ops.zeros(v.shape, v.dtype))
            for v in cell.variables
            if v.path.endswith("seed_generator_state")
        ]
        half, x = draw(_ROWS, cell.units), draw(_ROWS, cell.input_dim)
        state = tuple(draw(_ROWS, width) for width in cell.state_size)
        constants = [draw(_ROWS, *shape[1:]) for shape in cell.constant_shapes]
        noise = {name: draw(_ROWS, width) for name, width in layout.noise}
        results = []
        with keras.StatelessScope(own + seeds, initialize_variables=False) as scope:
            before = dict(scope.state_mapping)
            for _ in range(2):
                gate = cell.make_gate(
                    GateWeights(None, None, (), None),
                    dict.fromkeys(layout.inputs, half),
                    x=x,
                    constants=constants,
                    noise=noise,
                    training=job.training,
                    multiply=lambda group, a: (
                        [half * ops.mean(a, -1, keepdims=True)] * len(layout.groups[group].gates)
                    ),
                )
                results.append(
                    np.concatenate([ops.convert_to_numpy(s) for s in cell.step(gate, state)], axis=1)
                )
    assigns = any(before.get(key) is not value for key, value in scope.state_mapping.items())
    if assigns or not np.allclose(*results, rtol=1e-6, atol=0, equal_nan=True):
        raise ValueError(
            f"{type(cell).__name__}.step is not pure: it draws random numbers or assigns to a variable, so the "
            "backward pass could not replay it. Take randomness from `gate.noise(name, width)`, or use the "
            "cell's `dropout` and `recurrent_dropout`."
        )
    cell.compiled["pure", job.training] = True
