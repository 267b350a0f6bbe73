"""One step of any kseq cell, in as few operators as its use of the gates allows.

An interpreter pays for each operator, and at small sizes for little else. So gates that `step` uses alike are
bundled: they share one product and one sum, and are split only after those.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.cells import products
from kseq.cells.gate import Bundle
from kseq.engine import Job, Operands
from kseq.engine.job import take_step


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
        # Input halves that `step` takes by themselves share nothing: that would cost a split and save none.
        self._bundles = [b for b in self._layout.bundles(fused=True) if b.group is not None]
        self._bundles += [b for b in self._layout.bundles(fused=False) if b.group is None]
        weights, groups = operands.weights, self._layout.groups
        self._recurrent = {
            b: products.columns(weights.recurrent[b.group], groups[b.group].gates, b.gates)
            for b in self._bundles
            if b.group is not None
        }

    def project(self, frames: Any) -> Any:
        (x, valid, noise), weights, gates = frames, self._operands.weights, self._layout.inputs

        def half(bundle: Bundle) -> Tensor:
            kernel, bias = (products.columns(w, gates, bundle.gates) for w in (weights.kernel, weights.bias))
            return tf.matmul(x, kernel) if bias is None else tf.matmul(x, kernel) + bias

        halves = [half(bundle) if bundle.has_input else None for bundle in self._bundles]
        valid = (valid, 1 - valid) if self._blend and valid is not None else valid
        return halves, x if self._layout.reads_x or not gates else None, valid, noise

    def step(self, state: Sequence[Tensor], frame: Any) -> tuple[tuple[Tensor, ...], Tensor | None]:
        projected, x, valid, noise = frame
        halves = dict(zip(self._bundles, projected, strict=True))

        def multiply(group: int, a: Tensor) -> list[Tensor]:
            found: dict[str, Tensor] = {}
            for bundle in (bundle for bundle in self._bundles if bundle.group == group):
                total = tf.matmul(a, self._recurrent[bundle])
                found |= products.by_gate(bundle.gates, total + halves[bundle] if bundle.has_input else total)
            return [found[gate] for gate in self._layout.groups[group].gates]

        inputs = {bundle.gates[0]: half for bundle, half in halves.items() if bundle.group is None}
        new, _ = take_step(self._job, self._operands, tuple(state), inputs, x, noise, multiply)
        if valid is not None:
            new = tuple(
                value * valid[0] + old * valid[1] if self._blend else tf.where(valid, value, old)
                for value, old in zip(new, state, strict=True)
            )
        return new, new[0] if self._job.sequences else None
