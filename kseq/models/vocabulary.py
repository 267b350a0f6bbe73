"""Text to token ids and back."""

import base64
import functools
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import positive_integer, register
from kseq.base.trees import Tensor
from kseq.decoding import END, PAD, UNKNOWN
from kseq.engine.backend import backend
from kseq.models.rows import known, padded, texts_of
from kseq.models.subwords import BYTES, Speller

_MARKS = "", "[UNK]", "[END]"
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
        self.tokens = [*_MARKS, *words]
        self.split, self.standardize = config["split"], config["standardize"]

    @staticmethod
    def subwords(texts: Iterable[str], size: int) -> "Vocabulary":
        """Learns at most `size` pieces of words. Any text can be spelled in them, and decodes to itself."""
        if positive_integer("size", size) <= END + BYTES:
            raise ValueError(
                f"`size` must be above {END + 1 + BYTES}: each byte has an id, besides 0, 1 and 2. "
                f"Received: size={size}"
            )
        return Subwords(Speller.learned(texts_of(texts, "texts"), int(size)))

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, texts: Any, end: bool = True) -> Any:
        """A padded row of ids for each text. Pass `end=False` for prompts. It also works in `tf.data`."""
        if is_traced_text(texts):
            return self._encoded_in_graph(texts, end)
        ids = self._encoded(texts_of(texts, "texts"), end)
        return ops.convert_to_tensor(ids) if ops.is_tensor(texts) else ids

    def decode(self, ids: Any) -> Any:
        """The text of a row of ids, up to its end mark. More axes give nested lists of texts."""
        ids = np.asarray(ids)
        if ids.ndim > 1:
            return [self.decode(row) for row in ids]
        if ((ids < 0) | (ids >= len(self))).any():
            raise ValueError(f"Token ids must be from 0 to {len(self) - 1}. Received: {ids}")
        return self._joined(ids[(np.cumsum(ids == END) == 0) & (ids != PAD)].astype(int).tolist())

    def get_config(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "split": self.split, "standardize": self.standardize}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Vocabulary":
        if "sentencepiece" in config:
            return Subwords(Speller(base64.b64decode(config["sentencepiece"])))
        return cls(_vectorizer(**config))

    def _encoded(self, texts: list[str], end: bool) -> np.ndarray:
        return ops.convert_to_numpy(self._looked_up(np.array(texts, object), end))

    def _encoded_in_graph(self, texts: Tensor, end: bool) -> Tensor:
        if keras.backend.backend() == "tensorflow":
            return self._looked_up(texts, end)
        return _ids_in_graph(self, texts, end)

    def _joined(self, ids: list[int]) -> str:
        return _SEPARATORS[self.split].join(self.tokens[word] for word in ids)

    def _looked_up(self, texts: Any, end: bool) -> Tensor:
        ids = ops.cast(self._layer(texts), "int32")
        ids = ids + ops.cast(ids > UNKNOWN, "int32")
        if end:
            ids = ops.pad(ids, ((0, 0), (0, 1)))
            padding = ops.cast(ops.equal(ids, PAD), "int32")
            ids = ops.where(ops.equal(ops.cumsum(padding, 1), 1), END, ids)
        return ids

    @functools.cached_property
    def _layer(self) -> keras.layers.TextVectorization:
        with backend().eagerly():
            return _vectorizer(**self.get_config())


@register
class Subwords(Vocabulary):
    """What `Vocabulary.subwords` gives."""

    def __init__(self, speller: Speller) -> None:
        self._speller, self.tokens = speller, [*_MARKS, *speller.pieces]

    def get_config(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "sentencepiece": base64.b64encode(self._speller.model).decode()}

    def _encoded(self, texts: list[str], end: bool) -> np.ndarray:
        return padded([self._speller.encode(text) + [END] * end for text in texts], "int32")

    def _encoded_in_graph(self, texts: Tensor, end: bool) -> Tensor:
        return _ids_in_graph(self, texts, end)

    def _joined(self, ids: list[int]) -> str:
        return self._speller.decode(ids)


def is_traced_text(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "name", None) == "string" and known(value) is None


def tf_data() -> ModuleType:
    """On JAX, TensorFlow is imported only once data comes from it."""
    return importlib.import_module("kseq.engine.tensorflow.datasets")


def _ids_in_graph(vocabulary: Vocabulary, texts: Tensor, end: bool) -> Tensor:
    return tf_data().ids_in_graph(functools.partial(vocabulary.encode, end=end), texts)


def _vectorizer(tokens: list[str], **options: Any) -> keras.layers.TextVectorization:
    return keras.layers.TextVectorization(vocabulary=tokens[END + 1 :], **options)
