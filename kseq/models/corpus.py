"""A running text, cut in windows through which a language model carries its state."""

from typing import Any

import keras
import numpy as np

from kseq.base import arguments
from kseq.decoding import PAD
from kseq.models.inputs import BEFORE, Tokens
from kseq.models.rows import is_text, unboxed

_LINES_AT_ONCE = 256  # They are padded to the longest.
_SCORED_AT_ONCE = 512


class Corpus:
    """One running text, for a `LanguageModel`'s `fit`, `evaluate` and `validation_data`.

    `fit` cuts it in `batch_size` parts, and reads them side by side, `length` tokens a step. The state is
    carried from step to step, and the gradient is not. `evaluate` reads it in one part, from start to end.

    Args:
        data: A text or a row of ids, as it stands; or lines of text, each of which gets an end mark; or rows
            of ids, which are joined without their padding.
        length: How many tokens back the gradient reaches, at most.
    """

    def __init__(self, data: Any, length: int = 35) -> None:
        self.data, self.length = data, arguments.positive_integer("length", length)

    def windows(self, tokens: Tokens, rows: int | None) -> dict[str, np.ndarray]:
        """The batches one after another: of that many rows to train on, or else of one row to score."""
        ids = self._ids(tokens)
        if len(ids) < (rows or 1):
            raise ValueError(
                f"The corpus has {len(ids)} tokens, too few for a batch of {rows or 1}. Give it more text, "
                "or use a smaller `batch_size`."
            )
        parts = np.array_split(ids, rows or 1)
        length = min(self.length if rows else _SCORED_AT_ONCE, len(parts[0]))
        steps = -(-len(parts[0]) // length)
        whole = np.stack([np.pad(part, (1, steps * length - len(part))) for part in parts])
        windows = whole[:, 1:].reshape(-1, steps, length).swapaxes(0, 1)
        return {tokens.name: windows.reshape(-1, length), BEFORE: whole[:, :-1:length].T.ravel()}

    def _ids(self, tokens: Tokens) -> np.ndarray:
        data = unboxed(self.data)
        if isinstance(data, str | bytes):
            batches = [tokens.as_beginning(tokens.name).checked([data])]
        elif is_text(data) or (len(data) and np.ndim(data[0])):
            batches = [
                tokens.checked(data[i : i + _LINES_AT_ONCE]) for i in range(0, len(data), _LINES_AT_ONCE)
            ]
        else:
            batches = [tokens.checked([data])]
        return np.concatenate([ids[ids != PAD] for ids in batches])


class CarriedStates:
    """The states between two windows. Keras neither tracks nor saves them, since they are no weights."""

    def __init__(self) -> None:
        self.by_training: dict[bool, list[keras.Variable]] = {}  # Validation must not disturb training.
        self.in_use = False

    def make_room(self, training: bool, rows: int, widths: list[int], dtype: str) -> bool:
        """Whether new variables were needed."""
        if (known := self.by_training.get(training)) and known[0].shape[0] == rows:
            return False
        zeros = (np.zeros((rows, width), dtype) for width in widths)
        self.by_training[training] = [
            keras.Variable(z, dtype=dtype, trainable=False, autocast=False) for z in zeros
        ]
        return True

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for group in self.by_training.values() for variable in group] if self.in_use else []
