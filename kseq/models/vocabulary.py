"""Text to token ids and back."""

import functools
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import register
from kseq.decoding import END, PAD, UNKNOWN
from kseq.engine.backend import backend

_SEPARATORS = {"whitespace": " ", "character": ""}


@register
class Vocabulary:
    """The tokens of a `keras.layers.TextVectorization`, with the end mark put in at id 2.

    A model that is given one in place of a vocabulary size takes text, and keeps the tokens when it is saved
    or exported. The layer must split by "whitespace" or by "character", and it needs TensorFlow installed.
    """

    def __init__(self, layer: keras.layers.TextVectorization) -> None:
        config = layer.get_config() if isinstance(layer, keras.layers.TextVectorization) else {}
        if (
            config.get("split") not in _SEPARATORS
            or config["output_mode"] != "int"
            or config["ngrams"]
            or callable(config["standardize"])
        ):
            raise ValueError(
                '`layer` must be a keras.layers.TextVectorization with split="whitespace" or "character", '
                "integer output and no n-grams. Functions cannot be exported, so apply your own to the text "
                f"beforehand. Received: layer={layer!r}"
            )
        words = [str(word) for word in layer.get_vocabulary(include_special_tokens=False)]
        if not words:
            raise ValueError("`layer` has no vocabulary yet. Call its `adapt` on the training text first.")
        self.tokens = ["", "[UNK]", "[END]", *words]
        self.split, self.standardize = config["split"], config["standardize"]

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, texts: Any, end: bool = True) -> Any:
        """A padded row of ids for each text. Pass `end=False` for prompts. It also works in `tf.data`."""
        ids = ops.cast(
            self._layer(texts if ops.is_tensor(texts) else np.array(texts, object, ndmin=1)), "int32"
        )
        ids = ids + ops.cast(ids > UNKNOWN, "int32")
        if end:
            ids = ops.pad(ids, ((0, 0), (0, 1)))
            padding = ops.cast(ops.equal(ids, PAD), "int32")
            ids = ops.where(ops.equal(ops.cumsum(padding, 1), 1), END, ids)
        return ids if ops.is_tensor(texts) else ops.convert_to_numpy(ids)

    def decode(self, ids: Any) -> Any:
        """The text of a row of ids, up to its end mark. More axes give nested lists of texts."""
        ids = np.asarray(ids)
        if ids.ndim > 1:
            return [self.decode(row) for row in ids]
        if ((ids < 0) | (ids >= len(self))).any():
            raise ValueError(f"Token ids must be from 0 to {len(self) - 1}. Received: {ids}")
        words = ids[(np.cumsum(ids == END) == 0) & (ids != PAD)]
        return _SEPARATORS[self.split].join(self.tokens[word] for word in words)

    def get_config(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "split": self.split, "standardize": self.standardize}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(_vectorizer(**config))

    @functools.cached_property
    def _layer(self) -> keras.layers.TextVectorization:
        with backend().eagerly():
            return _vectorizer(**self.get_config())


def _vectorizer(tokens: list[str], **options: Any) -> keras.layers.TextVectorization:
    return keras.layers.TextVectorization(vocabulary=tokens[END + 1 :], **options)
