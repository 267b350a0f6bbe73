"""A model's `generate`: it checks the inputs, and calls a compiled generator on batches of a few shapes."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kseq import engine
from kseq.base.arguments import positive_integer
from kseq.decoding import END, PAD, Sample, Strategy
from kseq.decoding.strategy import checked_ids, checked_length
from kseq.engine import plain
from kseq.models.generator import Generator, checked_strategy
from kseq.models.inputs import FRAME_MASK, PREFIX, Tokens, alone_or_together, require_same_rows
from kseq.models.rows import is_text, known

_KEPT_GENERATORS = 8
_MOST_ROWS = 256
_VALUES_AT_ONCE = 2**24


class LoopOptions(NamedTuple):
    """The options of `generate` that a compiled loop holds."""

    max_length: int
    strategy: Strategy | None
    forbidden: Sequence[int]
    return_attention: bool = False


class Generators:
    """Keeps a model's latest compiled loops where Keras does not track them."""

    def __init__(self) -> None:
        self._kept: dict[tuple, Generator] = {}
        self._lock = threading.Lock()

    def run(
        self,
        model: Any,
        given: Mapping[str, Any],
        options: LoopOptions,
        batch_size: int | None,
        return_scores: bool,
    ) -> Any:
        """`given` has the inputs by name. None stands for one that is absent."""
        further = tuple(name for name in (PREFIX, FRAME_MASK) if given.get(name) is not None)
        generator = self._find(model, options, further)
        batch = {i.name: i.checked(given[i.name]) for i in generator.checked_inputs}
        batch |= {FRAME_MASK: given[FRAME_MASK]} if FRAME_MASK in further else {}
        require_same_rows(batch)
        first = model.generator_inputs[0].name
        if isinstance(options.strategy, Sample):
            rows = batch[first].shape[0] or ops.shape(batch[first])[0]
            batch["noise"] = options.strategy.draw_noise(rows, generator.max_length)
        arrays = {name: array for name, value in batch.items() if (array := known(value)) is not None}
        if len(arrays) < len(batch):
            tokens, scores, *attention = generator(batch)
        else:
            _require_room_for_prefix(arrays, generator.max_length)
            tokens, scores, *attention = _predict(generator, arrays, batch_size)
            if not np.isfinite(scores.reshape(len(scores), -1)[:, 0]).all():
                raise ValueError(
                    "The model's probabilities are NaN: its weights or its inputs are not finite."
                )
            target: Tokens = model.target
            if target.vocabulary and is_text(given[first]):
                tokens = target.vocabulary.decode(tokens)
        return alone_or_together([tokens, *[scores] * bool(return_scores), *attention])

    def _find(self, model: Any, options: LoopOptions, further: tuple[str, ...]) -> Generator:
        strategy = checked_strategy(options.strategy)
        if isinstance(strategy, Sample):
            strategy = dataclasses.replace(strategy, seed=None)  # The noise is an input.
        forbidden = checked_ids(options.forbidden, model.target.size)
        key = (
            checked_length(options.max_length),
            strategy,
            True,
            bool(options.return_attention),
            forbidden,
            further,
        )
        with self._lock:
            found = self._kept.pop(key, None) or Generator(model, *key)
            self._kept = dict([*self._kept.items(), (key, found)][-_KEPT_GENERATORS:])
        return found


def _require_room_for_prefix(arrays: Mapping[str, np.ndarray], max_length: int) -> None:
    if PREFIX in arrays and (longest := (~np.isin(arrays[PREFIX], (PAD, END))).sum(1).max()) > max_length:
        raise ValueError(
            f"A `prefix` has {longest} tokens. They count towards `max_length`, so raise that from "
            f"{max_length}."
        )


def _predict(generator: Generator, arrays: dict[str, np.ndarray], batch_size: int | None) -> list[np.ndarray]:
    """Runs a generator on shapes rounded up to powers of two, since XLA compiles each shape anew."""
    strategy, model = generator.strategy, generator.model
    first = model.generator_inputs[0].name
    rows, length = arrays[first].shape[:2]
    for name in {first, PREFIX, FRAME_MASK} & arrays.keys():
        old = arrays[name]
        arrays[name] = np.zeros((rows, _power_of_two(max(old.shape[1], 8)), *old.shape[2:]), old.dtype)
        arrays[name][:, : old.shape[1]] = old
    if batch_size is None:
        a_row = (
            strategy.copies * max(model.target.size, generator.max_length),
            arrays[first].shape[1] * model.units,
        )
        batch_size = min(_MOST_ROWS, _power_of_two(_VALUES_AT_ONCE // max(a_row)))
    size, parts = min(_power_of_two(rows), positive_integer("batch_size", batch_size)), []
    with engine.override(plain.run):  # The whole call is compiled, and it needs no gradient.
        for row in range(0, rows, size):
            chosen = np.arange(row, row + size).clip(max=rows - 1)
            parts.append(
                generator.predict_on_batch(tuple(arrays[name][chosen] for name in generator.input_names))
            )
    tokens, scores, *attention = (np.concatenate(part)[:rows] for part in zip(*parts, strict=True))
    return [tokens, scores, *(weights[..., :length] for weights in attention)]


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
