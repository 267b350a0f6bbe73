"""A layer that reads a sequence in both directions."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kseq import engine
from kseq.base.arguments import register
from kseq.base.copying import fresh_copy
from kseq.base.trees import Shape, Tensor
from kseq.layers.recurrent import Recurrent
from kseq.layers.rnn import RNN

MERGES: dict[str | None, Callable[[Tensor, Tensor], Any]] = {
    "concat": lambda forward, backward: ops.concatenate([forward, backward], axis=-1),
    "sum": lambda forward, backward: forward + backward,
    "mul": lambda forward, backward: forward * backward,
    "ave": lambda forward, backward: (forward + backward) / 2,
    None: lambda forward, backward: (forward, backward),
}


@register
class Bidirectional(Recurrent):
    """Runs fresh copies of `layer` forward and backward, and merges their outputs step by step.

    Args:
        layer: A kseq `RNN`, `SimpleRNN`, `SimplifiedGRU`, `GRU` or `LSTM`.
        merge_mode: "concat", "sum", "mul", "ave", or None for both outputs apart.
        weights: Weights to start from, the forward layer's first.
        backward_layer: The layer for the other direction, if it is not to be a copy.

    A returned sequence is zero at masked steps. States are the forward layer's, then the backward layer's.
    """

    def __init__(
        self,
        layer: RNN,
        merge_mode: str | None = "concat",
        weights: Sequence[Any] | None = None,
        backward_layer: RNN | None = None,
        **kwargs: Any,
    ) -> None:
        for name, given in ("layer", layer), ("backward_layer", backward_layer or layer):
            if not isinstance(given, RNN):
                raise ValueError(
                    f"`{name}` must be a kseq layer that runs one cell, such as kseq.LSTM(8). "
                    f"Received: {given!r}. Convert a Keras layer with `kseq.from_keras`; for depth, put "
                    "Bidirectional layers in Stacked."
                )
        if merge_mode not in list(MERGES):
            raise ValueError(
                f"`merge_mode` must be one of {list(MERGES)}. Received: merge_mode={merge_mode!r}"
            )
        super().__init__(**{"dtype": layer.dtype_policy, **kwargs})
        self.merge_mode = merge_mode
        name = layer.name.removeprefix("forward_")
        self.forward_layer = fresh_copy(layer, name=f"forward_{name}")
        self.backward_layer = backward_layer or fresh_copy(
            layer, name=f"backward_{name}", go_backwards=not layer.go_backwards
        )
        if self.dtype_policy.name != layer.dtype_policy.name:
            self.share_policy()
        if self.forward_layer.go_backwards == self.backward_layer.go_backwards:
            raise ValueError(
                "`layer` and `backward_layer` must differ in `go_backwards`: set it on one of them."
            )
        for option in "stateful", "return_sequences", "return_state":
            if getattr(layer, option) != getattr(self.backward_layer, option):
                raise ValueError(f"`layer` and `backward_layer` must have the same `{option}`.")
            setattr(self, option, getattr(layer, option))
        for part in self.parts:
            part.zero_output_for_mask = True
        self.share_freezing()
        self._first_weights = weights

    def current_options(self) -> dict[str, Any]:
        layers = {"layer": self.forward_layer, "backward_layer": self.backward_layer}
        return layers | {"merge_mode": self.merge_mode, "weights": None}

    @property
    def parts(self) -> Sequence[RNN]:
        return self.forward_layer, self.backward_layer

    @property
    def takes_vectors(self) -> bool:
        return any(part.takes_vectors for part in self.parts)

    def build(
        self, sequences_shape: Shape, initial_state_shape: Any = None, constants_shape: Any = None
    ) -> None:
        sequences_shape, constants_shape = self.folded_shapes(sequences_shape, constants_shape)
        for part in self.parts:
            part.build(sequences_shape, constants_shape=constants_shape)
        self.output_shape_for(sequences_shape, self.return_sequences)
        if self._first_weights:
            self.set_weights(self._first_weights)
            self._first_weights = None

    def output_shape_for(self, sequences_shape: Shape, return_sequences: bool) -> Any:
        forward, backward = (part.output_shape_for(sequences_shape, return_sequences) for part in self.parts)
        if self.merge_mode is None:
            return forward, backward
        if self.merge_mode == "concat":
            return (*forward[:-1], forward[-1] + backward[-1])
        if forward != backward:
            raise ValueError(
                f"merge_mode={self.merge_mode!r} needs outputs of one width. The directions have "
                f'{forward[-1]} and {backward[-1]}: use "concat" or None.'
            )
        return forward

    def output_mask_for(self, mask: Tensor | None) -> Tensor | None:
        return self.forward_layer.output_mask_for(mask)

    def sweep(
        self,
        sequences: Tensor,
        state: Sequence[Any] | None,
        mask: Tensor | None,
        constants: Sequence[Tensor],
        training: bool,
        return_sequences: bool,
    ) -> tuple[Any, list[Any]]:
        pending = [
            part.prepare(sequences, initial, mask, constants, training, return_sequences)
            for part, initial in zip(self.parts, self.states_by_part(state), strict=True)
        ]
        results = engine.run_all([run.job for run in pending], [run.operands for run in pending])
        outputs, states = [], []
        for part, run, result in zip(self.parts, pending, results, strict=True):
            output, final = part.finish(run, *result)
            self.regularize(part, output)
            if return_sequences and self.forward_layer.go_backwards:
                output = ops.flip(output, 1)
            outputs.append(ops.cast(output, self.compute_dtype))
            states += final
        return MERGES[self.merge_mode](*outputs), states

    @property
    def output_count(self) -> int:
        return 2 if self.merge_mode is None else 1
