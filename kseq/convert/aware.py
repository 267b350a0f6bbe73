"""Quantization-aware training: recurrent layers that meet int8's rounding while they can still adapt."""

import math
from typing import Any

import keras
from keras import ops

from kseq.base.arguments import register
from kseq.base.copying import common, copy_variables, fresh_copy
from kseq.base.trees import Shape, Tensor, map_tensors
from kseq.base.walking import describe
from kseq.cells import Cell, Gate
from kseq.cells.cell import State
from kseq.cells.store import GateWeights
from kseq.cells.wrapper import Wrapper
from kseq.convert import rebuilding
from kseq.convert.importing import from_keras
from kseq.convert.masks import KerasMasks
from kseq.convert.twin import directions
from kseq.layers import RNN, Bidirectional, Recurrent, Stacked
from kseq.private.keras import built_shape, layers_in

_STEPS = 127


@register
class QuantizationAware(Wrapper):
    """`cell`, with each state held within a learned limit, and in training rounded as int8 would.

        s' = limit * round(127 * clip(step(s) / limit, −1, 1)) / 127

    The gates' weights are rounded too. Gradients pass straight through the rounding, and reach the limits.
    """

    def __init__(self, cell: Cell, limit: float = 4.0, **kwargs: Any) -> None:
        if not 0 < limit < float("inf"):
            raise ValueError(f"`limit` must be a number above 0. Received: limit={limit!r}")
        super().__init__(cell, **kwargs)
        self.limit = limit

    def build(self, input_shape: Shape) -> None:
        start = keras.initializers.Constant(math.log(self.limit))
        self.log_limits = self.add_weight((len(self.state_names),), start, name="log_limits")
        super().build(input_shape)

    def step(self, gate: Gate, state: State) -> State:
        def held(index: int, value: Tensor) -> Tensor:
            limit = ops.exp(self.log_limits[index : index + 1])
            value = ops.maximum(ops.minimum(value, limit), -limit)
            return _rounded(value, limit) if gate.training else value

        return tuple(held(index, value) for index, value in enumerate(self.cell.step(gate, state)))

    def fused_weights(self, training: bool) -> GateWeights:
        weights = super().fused_weights(training)
        if not training:
            return weights
        kernel, recurrent = map_tensors(
            lambda w: _rounded(w, ops.stop_gradient(ops.max(ops.abs(w), axis=0)) + 1e-12),
            (weights.kernel, weights.recurrent),
        )
        return weights._replace(kernel=kernel, recurrent=recurrent)


def _rounded(value: Tensor, limit: Tensor) -> Tensor:
    steps = value * (_STEPS / limit)
    return (steps + ops.stop_gradient(ops.round(steps) - steps)) * (limit / _STEPS)


def quantization_aware(model: Any, limit: float = 4.0) -> Any:
    """A copy of a Sequential or functional model whose recurrent layers simulate int8 in `fit`.

    Train it for a while, then export it with `quantize="int8"`: the file has 8 bits throughout, and each
    state has the range that was learned. `limit` is where those ranges start.
    """
    if layers_in(model, keras.layers.RNN):
        model = from_keras(model)
    return _Rewrapper(limit).run(model)


class _Rewrapper(rebuilding.Rebuilder):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self._limit = limit

    def survey(self, layer: Any, masked: bool) -> None:
        """Masks go where they went."""

    def replaces(self, layer: Any) -> bool:
        return isinstance(layer, Recurrent | KerasMasks)

    def replace(self, layer: Any) -> Any:
        if isinstance(layer, KerasMasks):
            return KerasMasks(self.replace(layer.layer), layer.quirks, name=layer.name)
        new = self._unbuilt(layer)
        if layer.built:
            new.build(built_shape(layer), constants_shape=list(_runs(layer)[0].cell.constant_shapes))
            for old, aware in zip(_runs(layer), _runs(new), strict=True):
                copy_variables(old.cell, aware.cell.cell)
                for source, target in zip(old.start.learned, aware.start.learned, strict=True):
                    target.assign(source)
        return new

    def _unbuilt(self, layer: Any) -> Any:
        if isinstance(layer, Stacked):
            return fresh_copy(layer, layers=[self._unbuilt(part) for part in layer.layers])
        if isinstance(layer, Bidirectional):
            forward, backward = map(self._unbuilt, directions(layer))
            return fresh_copy(layer, layer=forward, backward_layer=backward)
        if not isinstance(layer.cell, Cell) or isinstance(layer.cell, QuantizationAware):
            raise ValueError(
                f"{describe(layer)} must run a `kseq.Cell` that is not quantization-aware already."
            )
        options = RNN.current_options(layer) | common(layer)
        return RNN(QuantizationAware(fresh_copy(layer.cell), self._limit), **options)


def _runs(layer: Any) -> list[Any]:
    """The layers inside `layer` that each run one cell."""
    return [run for part in layer.parts for run in _runs(part)] or [layer]
