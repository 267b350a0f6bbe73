"""The kinds of input that the models take, each with its checks and its example values."""

import dataclasses
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Tensor
from kseq.decoding import END, UNKNOWN
from kseq.models.rows import is_text, known, padded, texts_of, unboxed
from kseq.models.vocabulary import Vocabulary, is_traced_text

# What a batch may hold besides a model's inputs: the Keras mask of frames; the tokens that a target is to
# start with; and, for a window of a corpus, the token before each row, or 0 where a row starts afresh.
FRAME_MASK, PREFIX, BEFORE = "frame_mask", "prefix", "before"


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Token ids of shape (batch, length)."""

    name: str
    size: int
    vocabulary: Vocabulary | None = None
    whole: bool = True  # Whether text gets an end mark.
    rank: ClassVar[int] = 2

    @classmethod
    def of(cls, name: str, argument: str, size: int | Vocabulary) -> Self:
        if isinstance(size, Vocabulary):
            return cls(name, len(size), size)
        if isinstance(size, keras.layers.Layer):
            raise ValueError(f"Wrap the layer for `{argument}`, as in `kseq.Vocabulary(layer)`.")
        if arguments.positive_integer(argument, size) <= END:
            raise ValueError(
                f"`{argument}` must be at least 3: ids 0, 1 and 2 are padding, the unknown word and the end "
                f"mark. Received: {argument}={size}"
            )
        return cls(name, int(size))

    @property
    def config(self) -> Any:
        return keras.saving.serialize_keras_object(self.vocabulary or self.size)

    def as_beginning(self, name: str) -> Self:
        """Tokens of the same vocabulary that more are to follow."""
        return dataclasses.replace(self, name=name, whole=False)

    def placeholder(self) -> keras.KerasTensor:
        return keras.Input((None,), dtype="int32", name=self.name)

    def example(self, random: np.random.Generator, batch: int, length: int) -> np.ndarray:
        ids = random.integers(UNKNOWN, self.size, (batch, length), dtype="int32")
        ids[ids == END] = UNKNOWN
        last = np.r_[length, random.integers(1, max(length, 1) + 1, batch - 1)][:, None] - 1
        if self.whole:
            ids[np.arange(length) == last] = END
        return ids * (np.arange(length) <= last)

    def checked(self, value: Any) -> Any:
        """Ids from ids, lists of any lengths, or text. A traced tensor has no values to check."""
        value = value.to_tensor() if hasattr(value, "row_lengths") else unboxed(value)  # A ragged tensor
        if is_traced_text(value) or is_text(value):
            if self.vocabulary is None:
                raise ValueError(
                    f"`{self.name}` is text, but the model has no vocabulary for it. Pass token ids, or make "
                    "the model with a `kseq.Vocabulary` in place of the vocabulary size."
                )
            texts = value if is_traced_text(value) else texts_of(value, self.name)
            return self.vocabulary.encode(texts, end=self.whole)
        if isinstance(value, list | tuple) and len(value) and all(np.ndim(row) == 1 for row in value):
            value = padded(value)
        ids = known(value)
        shape = tuple((value if ids is None else ids).shape)
        if len(shape) != 2:
            raise ValueError(
                f"`{self.name}` must be token ids of shape (batch, length). Received shape {shape}. Put a "
                "single sentence in a batch of its own."
            )
        if ids is None:
            return value
        if ids.dtype.kind not in "biuf":
            raise ValueError(
                f"Each row of `{self.name}` must be one text or a list of ids, and these have several texts. "
                "Join the words of a row with spaces, or pick one column of the table."
            )
        if len(strays := np.argwhere((ids < 0) | (ids >= self.size) | (ids % 1 != 0))):
            raise ValueError(
                f"`{self.name}` has the id {ids[tuple(strays[0])]} in row {strays[0][0]}, outside the "
                f"vocabulary of {self.size}: ids are whole numbers from 0 to {self.size - 1}. Map unknown "
                "words to 1, or make the model with a larger vocabulary."
            )
        return ids.astype("int32", copy=False)

    def strays(self, ids: Tensor) -> Tensor:
        return (ids < 0) | (ids >= self.size)

    def tamed(self, ids: Tensor) -> Tensor:
        """Compiled code cannot raise an error, so it reads an id outside the vocabulary as unknown."""
        ids = ops.cast(ids, "int32")
        return ops.where(self.strays(ids), UNKNOWN, ids)


@dataclasses.dataclass(frozen=True)
class Floats:
    """Vectors of shape (batch, size), or frames of shape (batch, length, size)."""

    name: str
    size: int | None
    rank: int

    def placeholder(self) -> keras.KerasTensor:
        return keras.Input((*[None] * (self.rank - 2), self.size), dtype="float32", name=self.name)

    def example(self, random: np.random.Generator, batch: int, length: int) -> np.ndarray:
        values = random.uniform(size=(batch, *[length] * (self.rank - 2), self.size or 1)).astype("float32")
        if self.rank == 3:
            values[1::2, length // 2 + 1 :] = 0
        return values

    def checked(self, value: Any) -> Any:
        value = unboxed(value)
        if self.rank == 3 and isinstance(value, list | tuple) and value:
            if len(shapes := {np.shape(clip)[1:] for clip in value}) > 1:
                raise ValueError(
                    f"Each clip of `{self.name}` must have shape (length, features), with the same number of "
                    f"features. Received frames of shapes {sorted(shapes)}."
                )
            value = padded(value, "float32") if shapes != {()} else value
        value = (
            value
            if ops.is_tensor(value) or isinstance(value, keras.KerasTensor)
            else np.asarray(value, "float32")
        )
        if len(value.shape) != self.rank or self.size not in (None, value.shape[-1]):
            axes = "batch, length" if self.rank == 3 else "batch"
            raise ValueError(
                f"`{self.name}` must have shape ({axes}, {self.size or 'features'}). "
                f"Received shape {tuple(value.shape)}."
            )
        return value

    def tamed(self, values: Tensor) -> Tensor:
        return ops.convert_to_tensor(values)


Input = Tokens | Floats


def require_same_rows(batch: dict[str, Any]) -> None:
    rows = {name: value.shape[0] for name, value in batch.items() if value.shape[0] is not None}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        raise ValueError(f"The inputs must have the same number of rows, and at least one. They have {rows}.")


def alone_or_together(values: list[Any]) -> Any:
    return tuple(values) if len(values) > 1 else values[0]
