"""The plain loop: any cell, in ordinary operations that the backend differentiates and converters accept."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kseq.base.trees import Tensor, map_tensors, select, swap_time_and_batch
from kseq.base.walking import accepted
from kseq.cells import products
from kseq.cells.cell import Cell
from kseq.engine.backend import ScanStep, backend
from kseq.engine.job import Job, Operands, Result, take_step
from kseq.private.keras import inner_scope, layers_in

Scan = Callable[[ScanStep, Any, Any, bool], tuple[Any, Any]]  # As `Backend.scan`
# Is called within each step of a kseq cell, with what its gates recorded.
Observe = Callable[[dict[str, Tensor]], None]


def run(job: Job, operands: Operands, scan: Scan | None = None, observe: Observe | None = None) -> Result:
    scan = scan or (unrolled if job.unroll else backend().scan)
    if isinstance(job.cell, Cell):
        return _run_cell(job, operands, scan, observe)
    return _run_keras_cell(job, operands, scan)


def unrolled(step: ScanStep, carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
    """A `Scan` with no loop in it, for a known, non-zero length."""
    leaves = keras.tree.flatten(frames)
    steps = next(leaf for leaf in leaves if leaf is not None).shape[0]
    columns = [[None] * steps if leaf is None else ops.unstack(leaf, num=steps) for leaf in leaves]
    kept = [None] * steps
    for t in range(steps)[:: -1 if reverse else 1]:
        carry, kept[t] = step(carry, keras.tree.pack_sequence_as(frames, [column[t] for column in columns]))
    return carry, map_tensors(lambda *values: ops.stack(values), *kept)


def _run_cell(job: Job, operands: Operands, scan: Scan, observe: Observe | None) -> Result:
    layout = job.cell.layout(job.training)
    # Zeroing the padding, rather than ignoring its results, keeps its NaNs out of the gradients too.
    x, mask, noise = swap_time_and_batch((select(operands.mask, operands.x), operands.mask, operands.noise))
    projected = job.cell.input_halves(x, operands.weights, operands.dropout.input)  # All gates side by side

    def step(state: Any, frame: Any) -> tuple[Any, Any]:
        projected, x, valid, noise = frame
        new, records = take_step(job, operands, state, products.by_gate(layout.inputs, projected), x, noise)
        if observe:
            observe(records)
        new = select(valid, new, state)
        return new, new[0] if job.sequences else None

    frames = projected, x if layout.reads_x or projected is None else None, mask, noise
    state, outputs = scan(step, tuple(operands.state), frames, job.reverse)
    return Result(select(operands.mask if job.zero_masked else None, swap_time_and_batch(outputs)), state)


def _run_keras_cell(job: Job, operands: Operands, scan: Scan) -> Result:
    cell = job.cell
    options = accepted(cell, training=job.training) if isinstance(cell, keras.layers.Layer) else {}
    if operands.constants:
        options["constants"] = list(operands.constants)

    def call(x: Any, state: Any) -> tuple[Any, Any]:
        output, new = (cell if callable(cell) else cell.call)(x, state, **options)
        new = keras.tree.pack_sequence_as(state, keras.tree.flatten(new))
        return output, map_tensors(lambda value, old: ops.cast(value, old.dtype), new, state)

    # JAX's loop cannot assign, so it carries what a cell may: its seeds and moving averages.
    assigns = job.training and keras.backend.backend() == "jax"
    carried = getattr(cell, "non_trainable_variables", []) if assigns else []

    def step(carry: Any, frame: Any) -> tuple[Any, Any]:
        (x, valid), old, values = frame, carry[:2], carry[2]
        with inner_scope(list(zip(carried, values, strict=True))) if carried else contextlib.nullcontext():
            new = select(valid, call(x, old[1]), old)
            return (*new, [variable.value for variable in carried]), new[0] if job.sequences else None

    # This first call gives the output's shape, and has Keras's cells draw their dropout outside the loop.
    blank = map_tensors(lambda x: ops.zeros((ops.shape(x)[0], *ops.shape(x)[2:]), x.dtype), operands.x)
    try:
        zeros = map_tensors(ops.zeros_like, call(blank, operands.state)[0])
        frames = swap_time_and_batch((select(operands.mask, operands.x), operands.mask))
        start = zeros, operands.state, [variable.value for variable in carried]
        (last, state, values), outputs = scan(step, start, frames, job.reverse)
    finally:
        _forget_dropout(cell)
    for variable, value in zip(carried, values, strict=True):
        variable.assign(value)
    return Result(
        select(operands.mask if job.zero_masked else None, swap_time_and_batch(outputs)), state, last
    )


def _forget_dropout(cell: Any) -> None:
    for layer in layers_in(cell):
        if hasattr(layer, "reset_dropout_mask"):
            layer.reset_dropout_mask()
            layer.reset_recurrent_dropout_mask()
