"""One step of any kseq cell, in as few operators as its use of the gates allows.

An interpreter pays for each operator, and at small sizes for little else. So gates that `step` uses alike are
bundled: they share one product and one sum, and are split only after those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.cells import products
from kseq.cells.gate import Gate, Layout
from kseq.engine import Job, Operands


class _Use(NamedTuple):
    """How a gate is used. Gates with equal uses form a bundle."""

    group: int | None  # Of its recurrent half, if that is used.
    input: bool  # Whether its input half is added.
    recurrent_bias: bool = False
    alone: str = ""  # The gate's name, if sharing would cost a split and save nothing.


class _BundlingGate(Gate):
    """Asks `compute(use, name, operand)` for each value."""

    def __init__(
        self,
        layout: Layout,
        compute: Callable[..., Tensor],
        x: Tensor,
        operands: Operands,
        noise: Sequence[Tensor],
    ) -> None:
        self.x, self.constants, self.training = x, operands.constants, False
        self._calls, self._compute = iter(layout.calls), compute
        self._noise = {name: value for (name, _), value in zip(layout.noise, noise, strict=True)}

    def __call__(self, name: str, a: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        total = self._compute(_Use(next(self._calls), True), name, a)
        return total if activation is None else activation(total)

    def input(self, name: str) -> Tensor:
        return self._compute(_Use(None, True, alone=name), name, None)

    def recurrent(self, name: str, a: Tensor, bias: bool = False) -> Tensor:
        return self._compute(_Use(next(self._calls), False, bias), name, a)

    def noise(self, name: str, width: int) -> Tensor:
        return self._noise[name]


class Stepper:
    """`project` does the work on `frames` that needs no state; `step` takes one frame of that.

    With `blend`, a mask weighs the new and the old state by 0 and 1, since XNNPACK cannot select.
    """

    def __init__(self, job: Job, operands: Operands, blend: bool) -> None:
        self._blend = blend
        self._job, self._operands, self._layout = job, operands, job.cell.layout(False)
        mask = None if operands.mask is None else tf.expand_dims(operands.mask, 2)
        # Zeros in place of the padding keep its NaNs out of the sums below.
        x = operands.x if mask is None else tf.where(mask, operands.x, 0.0)
        valid = tf.cast(mask, tf.float32) if blend and mask is not None else mask
        self.frames = x, valid, operands.noise
        self._bundles = self._survey()
        self._weights = {use: self._weights_of(use, gates) for use, gates in self._bundles.items()}

    def project(self, frames: Any) -> Any:
        x, valid, noise = frames
        halves = [_affine(x, kernel, bias) for use, (kernel, _, bias) in self._weights.items() if use.input]
        needs_x = self._layout.reads_x or not halves
        return (
            halves,
            x if needs_x else None,
            (valid, 1 - valid) if self._blend and valid is not None else valid,
            noise,
        )

    def step(self, state: Sequence[Tensor], frame: Any) -> tuple[tuple[Tensor, ...], Tensor | None]:
        projected, x, valid, noise = frame
        halves = dict(zip((use for use in self._bundles if use.input), projected, strict=True))
        known: dict[_Use, Mapping[str, Tensor]] = {}

        def compute(use: _Use, name: str, a: Tensor) -> Tensor:
            if use not in known:
                _, kernel, bias = self._weights[use]
                if use.group is None:
                    total = halves[use]
                else:
                    total = tf.matmul(a, kernel) + halves[use] if use.input else _affine(a, kernel, bias)
                known[use] = products.by_gate(self._bundles[use], total)
            return known[use][name]

        new = self._run(compute, state, x, noise)
        if valid is not None:
            new = tuple(
                value * valid[0] + old * valid[1] if self._blend else tf.where(valid, value, old)
                for value, old in zip(new, state, strict=True)
            )
        return new, new[0] if self._job.sequences else None

    def _run(
        self, compute: Callable[..., Tensor], state: Sequence[Tensor], x: Tensor, noise: Any
    ) -> tuple[Tensor, ...]:
        gate = _BundlingGate(self._layout, compute, x, self._operands, noise)
        return tuple(tf.cast(value, tf.float32) for value in self._job.cell.step(gate, tuple(state)))

    def _survey(self) -> dict[_Use, tuple[str, ...]]:
        """Traces a step that nothing reads, to see how it uses the gates."""
        uses: dict[_Use, dict[str, None]] = {}
        blank = tf.zeros([tf.shape(self._operands.x)[0], self._job.cell.units])

        def note(use: _Use, name: str, a: Tensor) -> Tensor:
            uses.setdefault(use, {})[name] = None
            return blank

        x, _, noise = self.frames
        self._run(note, self._operands.state, x[:, 0], [value[:, 0] for value in noise])
        return {use: tuple(gates) for use, gates in uses.items()}

    def _weights_of(self, use: _Use, gates: Sequence[str]) -> tuple[Tensor | None, ...]:
        """A bundle's input kernel, recurrent kernel and bias."""

        def columns(fused: Tensor | None, order: Sequence[str]) -> Tensor | None:
            parts = products.by_gate(order, fused)
            return tf.concat([parts[gate] for gate in gates], -1) if parts else None

        layout, weights = self._layout, self._operands.weights
        recurrent = (
            None
            if use.group is None
            else columns(weights.recurrent[use.group], layout.groups[use.group].gates)
        )
        if use.input:
            return columns(weights.kernel, layout.inputs), recurrent, columns(weights.bias, layout.inputs)
        return (
            None,
            recurrent,
            columns(weights.recurrent_bias, layout.recurrent_biases) if use.recurrent_bias else None,
        )


def _affine(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    return tf.matmul(x, kernel) if bias is None else tf.matmul(x, kernel) + bias
