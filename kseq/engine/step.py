"""Builds the program of one step. The gates' products are made here; a backend translates the rest.

A backend traces `step` alone, as a function of the state, the gates' halves and the cell's own weights, and
translates what it traced into nodes. Whatever depends on the own weights only, such as a row of a matrix,
it computes outside the loop: those tensors are the program's `derived` operands.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from kseq.base.trees import Tensor, tensors_of, with_tensors
from kseq.engine.job import Job, Operands, take_step
from kseq.program import nodes
from kseq.program.nodes import Matrix, Node, Program, Unsupported


class StepInputs(NamedTuple):
    """What a backend traces `isolated_step` with: tensors, or the nodes that stand for them."""

    state: tuple[Any, ...]
    x: Any
    constants: tuple[Any, ...]
    noise: tuple[Any, ...]
    inputs: tuple[Any, ...]  # The input halves
    products: tuple[tuple[Any, ...], ...]  # The recurrent halves of each group, with no bias
    recurrent_bias: Any
    own_weights: tuple[Any, ...]


def step_shapes(
    job: Job, operands: Operands, spec: Callable[[tuple[int | None, ...], Any], Any]
) -> StepInputs:
    """`spec(shape, dtype)` for each input of `isolated_step`, with None for the batch."""
    cell, layout = job.cell, job.cell.layout(job.training)

    def rows(*shape: int | None) -> Any:
        return spec((None, *shape), cell.state_dtype)

    bias = operands.weights.recurrent_bias
    return StepInputs(
        tuple(rows(width) for width in cell.state_size),
        rows(cell.input_dim),
        tuple(rows(*constant.shape[1:]) for constant in operands.constants),
        tuple(rows(width) for _, width in layout.noise),
        tuple(rows(cell.units) for _ in layout.inputs),
        tuple(tuple(rows(cell.units) for _ in group.gates) for group in layout.groups),
        None if bias is None else spec(tuple(bias.shape), bias.dtype),
        tuple(spec(tuple(weight.shape), weight.dtype) for weight in operands.own_weights),
    )


def isolated_step(job: Job, given: StepInputs) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The new state, and the operand of each group, with the products given instead of computed."""
    seen = {}

    def multiply(group: int, operand: Tensor) -> Sequence[Tensor]:
        seen[group] = operand
        return given.products[group]

    blank = Operands(None, None, None, given.constants, own_weights=given.own_weights)
    blank = blank._replace(weights=blank.weights._replace(recurrent_bias=given.recurrent_bias))
    inputs = dict(zip(job.cell.layout(job.training).inputs, given.inputs, strict=True))
    state, _ = take_step(job, blank, given.state, inputs, given.x, given.noise, multiply)
    return state, tuple(seen[group] for group in range(len(given.products)))


def assemble(
    job: Job,
    operands: Operands,
    traced: StepInputs,
    results: tuple[Sequence[Any], Sequence[Any]],
    bind: Callable[[Any, Node], None],
    translate: Callable[[Any], Node],
) -> Program:
    """The program of `isolated_step`, which a backend traced from `traced` to `results`.

    `bind(value, node)` tells the backend what a traced input stands for, and `translate(value)` asks it for
    the node of a traced result. The backend itself handles `recurrent_bias` and `own_weights`.
    """
    cell, layout = job.cell, job.cell.layout(job.training)
    if any(len(c.shape) != 2 or c.shape[1] is None for c in keras.tree.flatten(operands.constants)):
        raise Unsupported("a constant is not of shape (batch, width)")
    index = with_tensors(operands, range(len(tensors_of(operands))))

    def bind_all(values: Sequence[Any], made: Sequence[Node]) -> None:
        for value, node in zip(values, made, strict=True):
            bind(value, node)

    def halves(operand: Node, dropout: int | None, kernel: int, bias: int | None, count: int) -> list[Node]:
        if dropout is not None:
            operand = operand * nodes.leaf("row", dropout, operand.width)
        total = nodes.matmul(operand, Matrix(kernel, operand.width, count * cell.units))
        if bias is not None:
            total = total + nodes.leaf("parameter", bias, total.width)
        return [nodes.take(total, gate * cell.units, cell.units) for gate in range(count)]

    state = tuple(
        nodes.leaf("state", i, width) for i, width in zip(index.state, cell.state_size, strict=True)
    )
    x = nodes.leaf("sequence", index.x, cell.input_dim)
    constants = zip(index.constants, operands.constants, strict=True)
    noise = zip(index.noise, layout.noise, strict=True)
    bind_all((*traced.state, traced.x), (*state, x))
    bind_all(traced.constants, [nodes.leaf("row", i, constant.shape[1]) for i, constant in constants])
    bind_all(traced.noise, [nodes.leaf("sequence", i, width) for i, (_, width) in noise])
    weights, dropout = index.weights, index.dropout
    if layout.inputs:
        bind_all(traced.inputs, halves(x, dropout.input, weights.kernel, weights.bias, len(layout.inputs)))
    new_state, group_operands = results
    for group, products in enumerate(traced.products):
        operand = nodes.widen(translate(group_operands[group]), layout.groups[group].width)
        mask = dropout.operands[group] if dropout.operands else None
        bind_all(products, halves(operand, mask, weights.recurrent[group], None, len(products)))
    return Program(
        state, tuple(nodes.widen(translate(v), s.width) for v, s in zip(new_state, state, strict=True))
    )
