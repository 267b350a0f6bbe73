"""Connectionist temporal classification (Graves et al., 2006) for frames that have a mask.

A model gives each frame a score for each label and for the blank, which is 0. A path picks one of them in
each frame, and spells what is left once its repeats are merged and its blanks are dropped.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import positive_integer, register
from kseq.base.trees import Tensor
from kseq.private.keras import get_keras_mask

BLANK = 0
_NEVER = -1e9  # In place of minus infinity, of which the backends make NaN


@register
class CTC(keras.losses.Loss):
    """−log of the probability of all paths that spell a row's labels, as a mean over the rows.

    It takes logits of shape (batch, frames, 1 + labels), and rows of labels from 1 up, padded with zeros.
    Masked frames are skipped. A row with too few frames for its labels has an infinite loss and no gradient.
    """

    def __init__(self, name: str = "ctc", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if sample_weight is not None:  # Or a weight of 0 would turn an infinite loss into NaN.
            y_true = ops.where(ops.reshape(ops.not_equal(sample_weight, 0), (-1, 1)), y_true, BLANK)
        # Keras would lay a mask of frames over the losses, which are of rows.
        return super().__call__(y_true, _real_first(*_with_mask(y_pred, None)), sample_weight)

    def call(self, y_true: Tensor, y_pred: tuple[Tensor, Tensor]) -> Tensor:
        logits, frames = y_pred[0], ops.cast(y_pred[1], "int32")
        labels = ops.cast(y_true, "int32")
        if len(labels.shape) != 2:
            raise ValueError(
                f"The labels must have shape (batch, length). Received shape {tuple(labels.shape)}."
            )
        labels, lengths = _real_first(labels, ops.not_equal(labels, BLANK))
        repeats = ops.equal(labels[:, 1:], labels[:, :-1]) & ops.not_equal(labels[:, 1:], BLANK)
        is_possible = lengths + ops.sum(ops.cast(repeats, "int32"), 1) <= frames
        is_possible &= ops.all((labels >= 0) & (labels < logits.shape[2]), 1)
        labels, lengths = ops.clip(labels, 0, logits.shape[2] - 1), ops.where(is_possible, lengths, 0)
        return ops.where(is_possible, ops.ctc_loss(labels, logits, lengths, frames, BLANK), np.inf)


def ctc_decode(logits: Any, mask: Any = None, width: int = 1) -> list[list[int]]:
    """The labels of each row of logits, (batch, frames, 1 + labels).

    Args:
        mask: Which frames are real. By default, the Keras mask of `logits`, which `predict` does not keep.
        width: 1 spells the best path. More searches with a beam that wide for the labels whose paths together
            are the most probable.
    """
    logits, frames = _real_first(*_with_mask(logits, mask))
    strategy = "greedy" if positive_integer("width", width) == 1 else "beam_search"
    found, _ = ops.ctc_decode(ops.log_softmax(logits), frames, strategy, beam_width=width, mask_index=BLANK)
    return [[int(label) for label in row if label > BLANK] for row in ops.convert_to_numpy(found[0])]


def _with_mask(logits: Any, mask: Any) -> tuple[Tensor, Tensor]:
    mask = get_keras_mask(logits) if mask is None and ops.is_tensor(logits) else mask
    logits = ops.cast(ops.convert_to_tensor(logits), "float32")
    if len(logits.shape) != 3:
        raise ValueError(
            f"The logits must have shape (batch, frames, 1 + labels). Received shape {tuple(logits.shape)}. "
            "Give the recurrent layers `return_sequences=True`, and put a single clip in a batch of its own."
        )
    mask = (
        ops.ones(ops.shape(logits)[:2], "bool")
        if mask is None
        else ops.cast(ops.convert_to_tensor(mask), "bool")
    )
    if len(mask.shape) != 2:
        raise ValueError(
            f"`mask` must have a flag for each frame, (batch, frames). Received shape {tuple(mask.shape)}."
        )
    return ops.where(ops.expand_dims(mask, 2), ops.maximum(logits, _NEVER), 0.0), mask


def _real_first(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row with its real steps moved to the front, in order, and how many they are."""
    real, steps = ops.cast(mask, "int32"), ops.shape(mask)[1]
    order = ops.argsort(ops.arange(steps, dtype="int32") - real * steps, 1)
    order = ops.expand_dims(order, 2) if len(values.shape) == 3 else order
    return ops.take_along_axis(values, order, 1), ops.sum(real, 1)
