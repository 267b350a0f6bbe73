"""What Keras's recurrent layers really do with masks, for copies that must give the same numbers.

It differs between Keras's releases, so each difference is found by running a tiny layer.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import SavesArguments, register
from kseq.base.trees import Shape, Tensor, select
from kseq.convert.twin import directions
from kseq.layers import Recurrent
from kseq.layers.bidirectional import MERGES
from kseq.private.keras import built_shape

# The ways in which a Keras layer may differ from its twin, and how a warning words each.
QUIRKS = {
    "drops_mask": "passes no mask on to later layers",
    "ignores_mask": "ignores its input's mask when it is given an `initial_state`",
    "unreversed_mask": "reverses its output but not the mask",
    "zeroes_last": "outputs zeros for a row whose last step is masked",
    "zeroes_mirrored": "zeroes the mirror image of the masked steps when it is unrolled backwards",
}


def without_mask(x: Tensor) -> Tensor:
    return ops.multiply(x, 1)  # A new tensor: the mask is an attribute of the old one.


@register
class DropMask(SavesArguments):
    """Passes its input on without the mask."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def call(self, inputs: Tensor) -> Tensor:
        return without_mask(inputs)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@register
class KerasMasks(SavesArguments):
    """Runs the kseq `layer` with the mask handling of the Keras layer that it replaces.

    `quirks` names the differences, from `QUIRKS`. Use `layer` alone to be rid of them.
    """

    def __init__(self, layer: Recurrent, quirks: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, "dtype": layer.dtype_policy, **kwargs})
        self.layer, self.quirks = layer, tuple(quirks)
        if "zeroes_mirrored" in quirks:  # Keras holds these outputs, and zeroes them afterwards.
            for part in directions(layer):
                part.zero_output_for_mask = not part.go_backwards
        if layer.built:
            self.build(built_shape(layer))

    def build(self, sequences_shape: Shape) -> None:
        if not self.layer.built:
            self.layer.build(sequences_shape)

    # With the very signature of Keras's layers, it is handed the masks that they would be.
    def call(
        self, sequences: Tensor, initial_state: Any = None, mask: Tensor | None = None, training: bool = False
    ) -> Any:
        layer, mask = self.layer, keras.tree.flatten(mask)[0]
        mask = None if mask is None else layer.checked_mask(mask, sequences)
        if mask is not None and "zeroes_mirrored" in self.quirks:
            return _zeroed_by_mirror(layer, sequences, initial_state, mask, training)
        outputs = layer(without_mask(sequences), initial_state=initial_state, mask=mask, training=training)
        if mask is not None and "zeroes_last" in self.quirks:
            valid = mask[:, 0 if layer.go_backwards else -1]
            outputs = (
                (select(valid, outputs[0]), *outputs[1:]) if layer.return_state else select(valid, outputs)
            )
        return keras.tree.map_structure(without_mask, outputs)

    def compute_mask(self, sequences: Tensor, mask: Any) -> Any:
        if "drops_mask" in self.quirks or not self.layer.return_sequences:
            return None
        return [keras.tree.flatten(mask)[0]] * self.layer.output_count

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Any = None) -> Any:
        return self.layer.compute_output_shape(sequences_shape)

    def compute_output_spec(
        self, sequences: Any, initial_state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return self.layer.compute_output_spec(sequences, initial_state)

    def reset_state(self, rows: Any = None) -> None:
        self.layer.reset_state(rows)


def _zeroed_by_mirror(layer: Any, sequences: Tensor, initial_state: Any, mask: Tensor, training: bool) -> Any:
    state = layer.checked_state(initial_state, sequences.shape[0])
    outputs, states = [], []
    for part, initial in zip(directions(layer), layer.states_by_part(state) or [state], strict=True):
        output, final = part.sweep(sequences, initial, mask, (), bool(training), True)
        outputs.append(select(mask, output))
        states += final
    merged = MERGES[layer.merge_mode](outputs[0], ops.flip(outputs[1], 1)) if layer.parts else outputs[0]
    return layer.packed(merged, states)


def value_quirks(layer: Any) -> set[str]:
    """The quirks by which a Keras layer gives other numbers than its twin does for the same mask."""
    found = set()
    for part in directions(layer):
        if part.zero_output_for_mask and not part.return_sequences and _zeroes_last(part.unroll):
            found.add("zeroes_last")
        unrolled_backwards = part.return_sequences and part.unroll and part.go_backwards
        if part.zero_output_for_mask and unrolled_backwards and _zeroes_mirrored():
            found.add("zeroes_mirrored")
    return found


def quirks_of(layer: Any, beside_state: bool) -> set[str]:
    """All the quirks of a Keras layer that a mask reaches, perhaps on an input beside an `initial_state`."""
    found = value_quirks(layer)
    if beside_state and _ignores_mask():
        found.add("ignores_mask")
    if layer.return_sequences and not layer.supports_masking:
        found.add("drops_mask")
    elif layer.return_sequences and directions(layer)[0].go_backwards and _unreversed_mask():
        found.add("unreversed_mask")
    return found


_ONES = np.ones((1, 2, 1), "float32")
_PADDED = np.array([[True, False]])


def _probe(**options: Any) -> keras.layers.SimpleRNN:
    layer = keras.layers.SimpleRNN(
        1,
        kernel_initializer="ones",
        recurrent_initializer="ones",
        seed=0,
        name="probe",
        dtype="float32",
        **options,
    )
    layer.supports_masking = True
    return layer


@functools.cache
def _zeroes_last(unroll: bool) -> bool:
    return not ops.any(_probe(zero_output_for_mask=True, unroll=unroll)(_ONES, mask=_PADDED))


@functools.cache
def _zeroes_mirrored() -> bool:
    layer = _probe(zero_output_for_mask=True, unroll=True, go_backwards=True, return_sequences=True)
    return not ops.any(layer(_ONES, mask=_PADDED)[0, 1])


@functools.cache
def _unreversed_mask() -> bool:
    layer = _probe(go_backwards=True, return_sequences=True)
    return bool(layer.compute_mask(_ONES, ops.convert_to_tensor(_PADDED))[0, 0])


@functools.cache
def _ignores_mask() -> bool:
    masked = keras.layers.Masking(1.0, name="probe", dtype="float32")(_ONES)
    return bool(ops.any(_probe()(masked, initial_state=[ops.ones((1, 1), "float32")])))
