"""Text in and out of an exported generator, with the vocabularies that its file holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kseq.base.ports import Arrays, Port
from kseq.models.inputs import PREFIX, Floats, Tokens, require_same_rows
from kseq.models.vocabulary import Vocabulary

_ROWS_AT_ONCE = 32


class TextGenerator:
    def __init__(self, inputs: Sequence[Port], metadata: Mapping[str, Any]) -> None:
        vocabularies = {
            key: Vocabulary.from_config(value)
            for key, value in metadata.items()
            if key.endswith("vocabulary")
        }
        target = vocabularies.get("target_vocabulary") or vocabularies.get("vocabulary")
        self._ports = {port.name: port for port in inputs}
        self._first = "prompt" if "prompt" in self._ports else "source"
        if not (target and self._first in self._ports) or "target" in self._ports:
            raise ValueError(
                "This file does not generate text. Export `model.generator(...)` of a model that was made "
                "with a `kseq.Vocabulary`, or call the file with token ids."
            )
        self._target = Tokens.of("target", "target_vocabulary", target)
        self._tokens = {name: self._target.as_beginning(name) for name in ("prompt", PREFIX)}
        if source := vocabularies.get("source_vocabulary"):
            self._tokens["source"] = Tokens.of("source", "source_vocabulary", source)

    def __call__(self, feed: Callable[[Arrays], Arrays], first: Any, seed: int | None, **others: Any) -> Any:
        given = {self._first: first, **others}
        batch = {name: self._checked(name, value) for name, value in given.items()}
        require_same_rows(batch)
        rows = len(batch[self._first])
        if PREFIX in self._ports:
            batch.setdefault(PREFIX, np.zeros((rows, 1), "int32"))
        if "noise" in self._ports and "noise" not in batch:
            batch["noise"] = np.random.default_rng(seed).random(self._ports["noise"].sized(rows), "float32")
        parts = (
            feed({name: value[row : row + _ROWS_AT_ONCE] for name, value in batch.items()})["output_0"]
            for row in range(0, rows, _ROWS_AT_ONCE)
        )
        assert self._target.vocabulary
        return [text for part in parts for text in self._target.vocabulary.decode(part)]

    def _checked(self, name: str, value: Any) -> np.ndarray:
        if name not in self._ports:
            raise ValueError(f"The file has no input {name!r}. It has {list(self._ports)}.")
        port = self._ports[name]
        if name in self._tokens:
            return self._tokens[name].checked(value)
        is_frames = len(port.shape) == 3
        return np.asarray(Floats(name, port.shape[-1], 3).checked(value) if is_frames else value)
