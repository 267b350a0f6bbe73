"""From Keras's recurrent layers to kseq's."""

import warnings
from collections import Counter
from typing import Any

import keras

from kseq.base.walking import describe
from kseq.convert import cells, masks, rebuilding
from kseq.convert.cells import twin_cell
from kseq.convert.twin import STOCK_LAYERS, twin


def from_keras(layer_or_model: Any, *, masked_inputs: bool = False, keep_masks: bool = False) -> Any:
    """A copy of a Keras layer, cell, or Sequential or functional model, made of kseq layers.

    The copy has the same weights, carried state, names and outputs. Where Keras loses or misorders a mask,
    the copy does too, in a `DropMask` or `KerasMasks` layer, and a warning says where.

    Args:
        layer_or_model: What to copy. It is left unchanged.
        masked_inputs: Whether the model will be called on sequences that already carry masks.
        keep_masks: Treat masks as kseq does instead. The outputs then differ from Keras's at those places.
    """
    importer = _Importer(masked_inputs, keep_masks, alone=not rebuilding.is_graph(layer_or_model))
    copy = importer.run(layer_or_model)
    if importer.notes:
        warnings.warn(
            f"In Keras {keras.__version__}, {'; '.join(importer.notes)}. The copy does the same, so that "
            "its outputs match. To keep masks instead, pass `keep_masks=True` and train again.",
            stacklevel=2,
        )
    return copy


class _Importer(rebuilding.Rebuilder):
    def __init__(self, masked_inputs: bool, keep_masks: bool, alone: bool) -> None:
        super().__init__(masked_inputs)
        self.notes: list[str] = []
        self._keep_masks, self._alone = keep_masks, alone
        self._dropped: dict[int, set[str]] = {}  # The quirks that a DropMask beside a layer reproduces.
        self._drops: Counter[str] = Counter()

    def replaces(self, layer: Any) -> bool:
        return isinstance(layer, STOCK_LAYERS) or cells.kseq_class(layer) is not None

    def replace(self, layer: Any) -> Any:
        if not isinstance(layer, STOCK_LAYERS):
            return twin_cell(layer)
        new = twin(layer, self.done)
        if self._keep_masks or id(layer) not in self.reached:
            return new
        quirks = masks.value_quirks(layer) if self._alone else masks.quirks_of(layer, self.reached[id(layer)])
        if quirks:
            self.notes.append(f"{describe(layer)} {' and '.join(masks.QUIRKS[q] for q in sorted(quirks))}")
        passes_mask_on = layer.return_sequences and "drops_mask" not in quirks
        if quirks - {"drops_mask", "ignores_mask"} or (quirks and passes_mask_on):
            return masks.KerasMasks(new, sorted(quirks), name=layer.name, trainable=layer.trainable)
        self._dropped[id(layer)] = quirks
        return new

    def in_sequence(self, layer: Any) -> list[Any]:
        new = self.convert(layer)
        return [new, self._drop(layer)] if self._dropped.get(id(layer)) else [new]

    def call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        new, quirks = self.convert(operation), self._dropped.get(id(operation), set())
        if "ignores_mask" in quirks and rebuilding.hides_mask(args, kwargs):
            sequences = args[0] if args else kwargs.pop("sequences")
            return new(self._drop(operation)(sequences), *args[1:], **kwargs)
        outputs = new(*args, **kwargs)
        if "drops_mask" not in quirks:
            return outputs
        flat, count = keras.tree.flatten(outputs), new.output_count
        return keras.tree.pack_sequence_as(
            outputs, [self._drop(operation)(y) for y in flat[:count]] + flat[count:]
        )

    def _drop(self, layer: Any) -> masks.DropMask:
        self._drops[layer.name] += 1
        suffix = "" if self._drops[layer.name] == 1 else f"_{self._drops[layer.name]}"
        return masks.DropMask(name=f"{layer.name}_drop_mask{suffix}", dtype=layer.dtype_policy)
