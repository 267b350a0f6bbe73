"""The XLA loop: both passes of any cell, with only the recurrence left inside the loops.

The inputs of all steps are projected before the forward loop, which saves the states and the gates' sums. The
backward loop replays `step` on those and differentiates it, so a step costs one product for each group there
too. The gradients of the gates' weights and of the input are a few large products after the loop.

Sequences are [time, batch, width] here, or [2, time, batch, width] for a pair of directions (see pair.py).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import ops

from kseq.base.trees import Tensor, map_tensors, select, tensors_of
from kseq.cells import products
from kseq.cells.gate import Bundle
from kseq.engine.backend import ScanStep, backend
from kseq.engine.job import Operands, Result, dropped, take_step
from kseq.engine.step import TracedStep


class Tuning(NamedTuple):
    unroll: int  # Steps in one turn of the loop
    fused: bool  # Whether gates lie side by side in one array


# On a CPU, XLA does not vectorize a read of one step that it has fused with a split into gates.
FOR_CPU = Tuning(unroll=1, fused=False)
# On a GPU, each turn of the loop and each array written costs a launch.
FOR_GPU = Tuning(unroll=10, fused=True)


class _Frame(NamedTuple):
    """What one step reads, or the same for all steps."""

    values: tuple[Tensor | None, ...]  # For each bundle
    x: Tensor | None
    valid: Tensor | None
    noise: tuple[Tensor, ...]


@dataclasses.dataclass(unsafe_hash=True)
class XlaLoop:
    """The `Passes` of a job, for compiled code only. With `steps`, only that many first frames are real."""

    step: TracedStep
    tuning: Tuning
    paired: bool = False

    def __post_init__(self) -> None:
        self.job = self.step.job
        self.layout = self.job.cell.layout(self.job.training)
        self.bundles = self.layout.bundles(self.tuning.fused)
        self.directions = (2,) if self.paired else ()

    def forward(self, operands: Operands, save: bool, steps: Tensor | None = None) -> tuple[Result, Any]:
        self.step.confirm()
        operands = self._with_bias_by_row(operands)
        job, layout, weights = self.job, self.layout, operands.weights
        frames, x = self._frames(operands)

        def project(bundle: Bundle) -> Tensor:
            total = self._matmul(x, products.columns(weights.kernel, layout.inputs, bundle.gates))
            if weights.bias is not None:
                total += ops.expand_dims(products.columns(weights.bias, layout.inputs, bundle.gates), -2)
            return self._as_sequence(total, frames.x)

        def step(state: Any, frame: _Frame) -> tuple[Any, Any]:
            values = list(frame.values)

            def multiply(group: int, operand: Tensor) -> Sequence[Tensor]:
                product = self._rows_matmul(operand, weights.recurrent[group])
                for index in self._bundles_of(group):
                    part: Tensor = products.columns(
                        product, layout.groups[group].gates, self.bundles[index].gates
                    )
                    values[index] = part if values[index] is None else part + values[index]
                return self._products(group, values)

            new = self._stored(self._step(operands, state, frame, multiply))
            kept = tuple(None if b.group is None else v for b, v in zip(self.bundles, values, strict=True))
            return new, (new[0] if job.sequences else None, (state, kept) if save else None)

        projected = tuple(project(bundle) if bundle.has_input else None for bundle in self.bundles)
        frames = frames._replace(values=projected)
        state, (outputs, saved) = self._sweep(step, tuple(operands.state), frames, job.reverse, steps)
        if save:
            states, kept = saved
            saved = states, tuple(p if k is None else k for p, k in zip(projected, kept, strict=True))
        outputs = select(operands.mask if job.zero_masked else None, map_tensors(self._batch_major, outputs))
        return Result(outputs, state), saved

    def backward(
        self, operands: Operands, saved: Any, d_result: Result, wanted: Operands, steps: Tensor | None = None
    ) -> Operands:
        self.step.confirm()  # A backward pass may be traced long after the call.
        operands = self._with_bias_by_row(operands)
        job, layout, weights = self.job, self.layout, operands.weights
        frames, x = self._frames(operands)
        states, values = saved
        transposed = [ops.swapaxes(matrix, -1, -2) for matrix in weights.recurrent]
        # What every step reads. Only these gradients are summed inside the loop.
        shared = operands.constants, operands.own_weights, weights.recurrent_bias
        sought = wanted.constants, wanted.own_weights, wanted.weights.recurrent_bias
        shared_sought = map_tensors(lambda value, want: value if want else None, shared, sought)
        direct = bool(wanted.x) and layout.reads_x

        def step(carry: Any, frame: Any) -> tuple[Any, Any]:
            (d_state, d_shared), (frame, state, d_output) = carry, frame
            if d_output is not None:
                d_state = d_state[0] + d_output, *d_state[1:]
            is_state = []

            def replay(state: Any, rest: Any, *values: Tensor) -> Any:
                x, varied = rest
                constants, own, bias = map_tensors(lambda s, v: s if v is None else v, shared, varied)
                given = operands._replace(
                    constants=constants, own_weights=own, weights=weights._replace(recurrent_bias=bias)
                )
                seen = []

                def multiply(group: int, operand: Tensor) -> Sequence[Tensor]:
                    seen.append(operand)
                    is_state.append(next((i for i, s in enumerate(state) if s is operand), None))
                    return self._products(group, values)

                now = frame._replace(values=values, x=x if direct else frame.x)
                return self._step(given, state, now, multiply), tuple(seen)

            rest = frame.x if direct else None, shared_sought
            (_, seen), pull = backend().vjp(replay, state, rest, *frame.values)
            # A product affects later groups only, so each group's gradient is known once theirs are.
            d_seen, d_values = [ops.zeros_like(operand) for operand in seen], [None] * len(self.bundles)
            for group in [*reversed(range(len(seen))), None]:
                members = self._bundles_of(group)
                asked = [2 + index for index in members] + [1] * (group is None)
                found = pull((d_state, tuple(d_seen)), asked)
                for index, d in zip(members, found, strict=False):
                    d_values[index] = d
                if group is not None:
                    d_product = self._joined(layout.groups[group].gates, members, d_values)
                    d_seen[group] = self._rows_matmul(d_product, transposed[group])
            d_x, d_varied = found[-1]
            # Of several states, the first gets its gradient from a product, which is stored anyway.
            first = min(1, len(d_state) - 1)
            (d_state,) = pull(((*d_state[:first], *self._stored(d_state[first:])), tuple(d_seen)), [0])
            operand_states[:] = is_state
            fresh = tuple(o if i is None else None for o, i in zip(seen, is_state, strict=True))
            return (d_state, map_tensors(ops.add, d_shared, d_varied)), (tuple(d_values), fresh, d_x)

        operand_states: list[int | None] = []  # An operand that is a state has been saved already.
        d_outputs = select(operands.mask if job.zero_masked else None, d_result.outputs)
        read = frames._replace(values=values), states, map_tensors(self._time_major, d_outputs)
        start = tuple(d_result.state), map_tensors(ops.zeros_like, shared_sought)
        (d_state, d_shared), kept = self._sweep(step, start, read, not job.reverse, steps)
        d_values, fresh, d_x = map_tensors(self._flat, kept)

        def outer(operand: Tensor, gates: Sequence[str], members: Sequence[int]) -> Tensor:
            parts = {i: self._matmul(ops.swapaxes(operand, -1, -2), d_values[i]) for i in members}
            return self._joined(gates, members, parts)

        d_recurrent = tuple(
            outer(
                fresh[g] if i is None else self._flat(states[i]), layout.groups[g].gates, self._bundles_of(g)
            )
            if wanted.weights.recurrent[g]
            else None
            for g, i in enumerate(operand_states)
        )
        inputs = [index for index, bundle in enumerate(self.bundles) if bundle.has_input]
        d_kernel = outer(x, layout.inputs, inputs) if wanted.weights.kernel else None
        d_bias = None
        if wanted.weights.bias:
            d_bias = self._joined(layout.inputs, inputs, {i: ops.sum(d_values[i], -2) for i in inputs})
        d_x = (
            self._input_gradient(operands, frames.x, {i: d_values[i] for i in inputs}, d_x)
            if wanted.x
            else None
        )
        d_constants, d_own, d_row_biases = d_shared
        d_recurrent_bias = map_tensors(lambda rows: ops.sum(self._by_direction(rows), -2), d_row_biases)
        return map_tensors(lambda _: None, operands)._replace(
            x=d_x,
            state=d_state,
            constants=d_constants,
            weights=type(weights)(d_kernel, d_bias, d_recurrent, d_recurrent_bias),
            own_weights=d_own,
        )

    def _input_gradient(
        self, operands: Operands, like: Tensor, d_inputs: dict[int, Tensor], direct: Tensor | None
    ) -> Tensor:
        def restored(flat: Tensor) -> Tensor:
            return self._batch_major(self._as_sequence(flat, like))

        kernels = {
            i: products.columns(operands.weights.kernel, self.layout.inputs, self.bundles[i].gates)
            for i in d_inputs
        }
        terms = [self._matmul(d, ops.swapaxes(kernels[i], -1, -2)) for i, d in d_inputs.items()]
        total = restored(sum(terms[1:], terms[0])) if terms else ops.zeros_like(operands.x)
        total = dropped(total, operands)
        return select(operands.mask, total if direct is None else total + restored(direct))

    # One step.

    def _step(self, operands: Operands, state: Any, frame: _Frame, multiply: Any) -> Any:
        inputs: dict[str, Tensor] = {}
        for index in self._bundles_of(None):
            inputs |= products.by_gate(self.bundles[index].gates, frame.values[index])
        new, _ = take_step(self.job, operands, state, inputs, frame.x, frame.noise, multiply)
        return new if frame.valid is None else select(frame.valid[:, 0], new, tuple(state))

    def _stored(self, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Left to itself, XLA computes a state afresh in each later step of a turn, from the turn's start."""
        return tuple(backend().barrier(state) if self.tuning.unroll > 1 else state)

    def _with_bias_by_row(self, operands: Operands) -> Operands:
        """Each row gets a copy of its recurrent bias, so that no step has to sum a gradient over the rows."""
        if (bias := operands.weights.recurrent_bias) is None:
            return operands
        rows = ops.zeros_like(self._by_direction(operands.state[0][:, :1])) + ops.expand_dims(bias, -2)
        bias = ops.reshape(rows, (-1, bias.shape[-1]))
        return operands._replace(weights=operands.weights._replace(recurrent_bias=bias))

    def _by_direction(self, rows: Tensor) -> Tensor:
        return ops.reshape(rows, (*self.directions, -1, rows.shape[-1]))

    def _products(self, group: int, values: Sequence[Any]) -> list[Tensor]:
        return self._by_gate(self.layout.groups[group].gates, self._bundles_of(group), values)

    def _bundles_of(self, group: int | None) -> list[int]:
        return [index for index, bundle in enumerate(self.bundles) if bundle.group == group]

    def _by_gate(self, gates: Sequence[str], members: Sequence[int], values: Any) -> list[Tensor]:
        parts: dict[str, Tensor] = {}
        for index in members:
            parts |= products.by_gate(self.bundles[index].gates, values[index])
        return [parts[gate] for gate in gates]

    def _joined(self, gates: Sequence[str], members: Sequence[int], values: Any) -> Tensor:
        """The values of some bundles as one tensor, whose columns follow `gates`."""
        if tuple(gate for index in members for gate in self.bundles[index].gates) == tuple(gates):
            return products.side_by_side([values[index] for index in members])
        return products.side_by_side(self._by_gate(gates, members, values))

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return products.matmul(a, b, self.job.cell.compute_dtype)

    def _rows_matmul(self, rows: Tensor, matrix: Tensor) -> Tensor:
        if not self.directions:
            return self._matmul(rows, matrix)
        product = self._matmul(self._by_direction(rows), matrix)
        return ops.reshape(product, (-1, matrix.shape[-1]))

    # All steps.

    def _frames(self, operands: Operands) -> tuple[_Frame, Tensor]:
        """The sequences that steps read, and the input as the matrix that is projected."""
        # Zeroing the padding, rather than ignoring its results, keeps its NaNs out of the gradients too.
        x = select(operands.mask, operands.x)
        valid = None if operands.mask is None else ops.expand_dims(operands.mask, -1)
        frames = map_tensors(self._time_major, _Frame((), x, valid, tuple(operands.noise)))
        return frames, self._flat(self._time_major(dropped(x, operands)))

    def _time_major(self, sequence: Tensor) -> Tensor:
        if self.directions:
            rows, steps, width = ops.shape(sequence)
            sequence = ops.reshape(sequence, (2, rows // 2, steps, width))
        return ops.swapaxes(sequence, -2, -3)

    def _batch_major(self, sequence: Tensor) -> Tensor:
        sequence = ops.swapaxes(sequence, -2, -3)
        if self.directions:
            _, rows, steps, width = ops.shape(sequence)
            sequence = ops.reshape(sequence, (2 * rows, steps, width))
        return sequence

    def _flat(self, sequence: Tensor) -> Tensor:
        *_, steps, rows, width = ops.shape(sequence)
        return ops.reshape(sequence, (*self.directions, steps * rows, width))

    def _as_sequence(self, flat: Tensor, like: Tensor) -> Tensor:
        return ops.reshape(flat, (*ops.shape(like)[:-1], flat.shape[-1]))

    def _sweep(
        self, step: ScanStep, carry: Any, frames: Any, reverse: bool, steps: Tensor | None
    ) -> tuple[Any, Any]:
        """A `plain.Scan` that takes `tuning.unroll` steps a turn. Unvisited frames keep zeros."""
        axis, unroll, primitives = len(self.directions), self.tuning.unroll, backend()
        leading = ops.shape(tensors_of(frames)[0])[:-1]
        length = leading[axis]
        steps = length if steps is None else steps
        # A loop that never turns must still compile, so there is always one turn's worth of frames.
        extra = max(unroll - length, 0) if isinstance(length, int) else ops.maximum(unroll - length, 0)
        padding = [(0, 0)] * axis + [(0, extra), (0, 0), (0, 0)]
        frames = map_tensors(lambda sequence: ops.pad(sequence, padding), frames)

        def take(carry: Any, start: Tensor, size: int) -> tuple[Any, Any]:
            def rows(sequence: Tensor, t: int) -> Tensor:
                return ops.reshape(primitives.frame(sequence, start + t, axis), (-1, sequence.shape[-1]))

            def stacked(*values: Tensor) -> Tensor:
                return ops.stack(list(map(self._by_direction, values)), axis)

            kept = [None] * size
            for t in range(size)[:: -1 if reverse else 1]:
                carry, kept[t] = step(carry, map_tensors(lambda sequence, t=t: rows(sequence, t), frames))
            return carry, map_tensors(stacked, *kept)

        def run(carried: Any, first: Tensor, size: int, turns: Tensor) -> Any:
            def turn(index: Tensor, carried: Any) -> Any:
                done = first + index * size
                start = steps - done - size if reverse else done
                carry, kept = take(carried[0], start, size)
                return carry, map_tensors(
                    lambda a, v: primitives.overwrite(a, v, start, axis), carried[1], kept
                )

            none = isinstance(turns, int) and not turns
            return carried if none else primitives.repeat(turn, carried, turns)

        room = (*self.directions, length + extra, leading[-1])
        kept = take(carry, 0, 1)[1]  # For its structure and widths. The compiler drops the work.
        carried = carry, map_tensors(lambda value: ops.zeros((*room, value.shape[-1]), value.dtype), kept)
        carried = run(carried, 0, unroll, steps // unroll)
        if unroll > 1:
            carried = run(carried, steps - steps % unroll, 1, steps % unroll)
        return carried[0], map_tensors(lambda array: array[..., :length, :, :], carried[1])
