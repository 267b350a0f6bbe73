"""Recurrent layers on top of each other."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Shape, Tensor, select
from kseq.cells.cell import Cell, State
from kseq.cells.gate import Gate
from kseq.layers.bidirectional import Bidirectional
from kseq.layers.recurrent import Recurrent
from kseq.layers.rnn import RNN
from kseq.private.keras import show_to_checkpoints


class _Skip(Cell):
    """Outputs its input, so that a skip connection treats masked steps as the layer beside it does."""

    def step(self, gate: Gate, state: State) -> State:
        return (gate.x,)


@arguments.register
class Stacked(Recurrent):
    """Feeds each layer the whole output sequence of the one before.

    Args:
        layers: kseq recurrent layers, the first one first. `Bidirectional` ones are allowed.
        residual: Add a layer's input to its output, wherever their widths agree.
        dropout: The rate of dropout between layers.
        return_sequences: By default, the last layer's.
        return_state: By default, whether any layer has it.

    `initial_state` and the returned states are one flat list, the first layer's first. Every layer is given
    the `constants`.
    """

    def __init__(
        self,
        layers: Sequence[Recurrent],
        residual: bool = False,
        dropout: float = 0.0,
        *,
        return_sequences: bool | None = None,
        return_state: bool | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if (
            not isinstance(layers, list | tuple)
            or not layers
            or not all(isinstance(x, Recurrent) for x in layers)
        ):
            raise ValueError(
                "`layers` must be a list of kseq recurrent layers, such as [kseq.LSTM(8), kseq.GRU(8)]. "
                f"Received: layers={layers!r}. Convert a Keras layer with `kseq.from_keras`."
            )
        if any(layer.output_count > 1 for layer in layers):
            raise ValueError("A layer in `layers` has merge_mode=None, and so two outputs. Merge them.")
        super().__init__(**{"dtype": layers[-1].dtype_policy, **kwargs})
        self.layers = list(layers)
        for index, layer in enumerate(layers):
            show_to_checkpoints(self, layer, f"layer_{index}")
        if self.dtype_policy.name != layers[-1].dtype_policy.name:
            self.share_policy()
        self.residual = residual
        self.dropout = arguments.rate("dropout", dropout)
        self.return_sequences = layers[-1].return_sequences if return_sequences is None else return_sequences
        any_returns_state = any(layer.return_state for layer in layers)
        self.return_state = any_returns_state if return_state is None else return_state
        self.stateful = any(layer.stateful for layer in layers)
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.skips: dict[str, RNN] = {}
        self.share_freezing()

    def current_options(self) -> dict[str, Any]:
        names = "residual", "dropout", "return_sequences", "return_state"
        return {"layers": list(self.layers)} | {name: getattr(self, name) for name in names}

    @property
    def parts(self) -> Sequence[Recurrent]:
        return self.layers

    @property
    def takes_vectors(self) -> bool:
        return self.layers[0].takes_vectors

    def build(
        self, sequences_shape: Shape, initial_state_shape: Any = None, constants_shape: Any = None
    ) -> None:
        if self.built:
            return
        sequences_shape, constants_shape = self.folded_shapes(sequences_shape, constants_shape)
        shape = tuple(sequences_shape)
        for index, layer in enumerate(self.layers):
            layer.build(shape, constants_shape=constants_shape)
            output_shape = tuple(layer.output_shape_for(shape, True))
            if self.residual and output_shape == shape:
                self.skips[str(index)] = _skip_beside(layer, shape)
            shape = output_shape
        if self.residual and not self.skips:
            raise ValueError(
                f"`residual=True`, but no layer of {self.name!r} has an output as wide as its input. "
                "Give neighbouring layers the same number of units."
            )

    def output_shape_for(self, sequences_shape: Shape, return_sequences: bool) -> Any:
        for layer in self.layers[:-1]:
            sequences_shape = layer.output_shape_for(sequences_shape, True)
        return self.layers[-1].output_shape_for(sequences_shape, return_sequences)

    def output_mask_for(self, mask: Tensor | None) -> Tensor | None:
        for layer in self.layers:
            mask = layer.output_mask_for(mask)
        return mask

    def sweep(
        self,
        sequences: Tensor,
        state: Sequence[Any] | None,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        x, states = sequences, list[Any]()
        for index, (layer, initial) in enumerate(zip(self.layers, self.states_by_part(state), strict=True)):
            whole = return_sequences or index < len(self.layers) - 1
            dropped = x
            if index and training and self.dropout:
                dropped = keras.random.dropout(x, self.dropout, seed=self.seed_generator)
            output, final = layer.sweep(dropped, initial, mask, constants, training, whole)
            self.regularize(layer, output)
            if skip := self.skips.get(str(index)):
                output = output + ops.cast(_skipped(skip, x, mask, whole), output.dtype)
            x, states, mask = output, states + final, layer.output_mask_for(mask)
        return ops.cast(x, self.compute_dtype), states


def _skip_beside(layer: Any, shape: Any) -> RNN:
    like = layer.forward_layer if isinstance(layer, Bidirectional) else layer
    skip = RNN(
        _Skip(shape[-1], dtype=layer.dtype_policy),
        go_backwards=getattr(like, "go_backwards", False),
        zero_output_for_mask=getattr(like, "zero_output_for_mask", False),
        name=f"{layer.name}_skip",
    )
    skip.build(shape)
    return skip


def _skipped(skip: RNN, x: Tensor, mask: Tensor | None, whole: bool) -> Tensor:
    if whole and not skip.go_backwards and (mask is None or skip.zero_output_for_mask):
        return select(mask, x)
    return skip.sweep(x, None, mask, (), False, whole)[0]
