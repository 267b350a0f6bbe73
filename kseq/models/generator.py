"""A model's decoding loop as a Keras model of its own, which compiles and exports."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq import engine
from kseq.base.arguments import register
from kseq.base.trees import Tensor
from kseq.decoding import PAD, Greedy, Sample, Strategy
from kseq.decoding.loop import repeat_rows
from kseq.decoding.strategy import checked_length
from kseq.engine import plain
from kseq.models import agreement
from kseq.models.decoder import Context, with_padding
from kseq.models.inputs import Tokens, alone_or_together, is_text, known, require_same_rows

_KEPT_GENERATORS = 8
_MOST_ROWS = 256
_VALUES_AT_ONCE = 2**24


@register
class Generator(keras.Model):
    """Gives what `model.generate` gives. `model.generator(...)` makes one, which shares the model's weights.

    Its inputs, as a tuple or by name, are `source`, or `prompt` and any `condition`. With `Sample` there
    follows `noise`, uniform and of shape (batch, max_length), which alone decides the draws.
    """

    def __init__(
        self,
        model: Any,
        max_length: int = 50,
        strategy: Strategy | None = None,
        return_scores: bool = False,
        return_attention: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if not model.built:
            raise ValueError("The model has not seen frames yet. Train it, or make it with `feature_dim`.")
        if return_attention and model.decoder.attention is None:
            raise ValueError("`return_attention` needs an EncoderDecoder that was made with attention.")
        self.model, self.max_length, self.strategy = model, checked_length(max_length), _checked(strategy)
        self.return_scores, self.return_attention = return_scores, return_attention
        self.built = True
        # XLA takes a step several times faster than TensorFlow's own loop does.
        self.jit_compile = True

    @property
    def input_names(self) -> list[str]:
        noise = ["noise"] if isinstance(self.strategy, Sample) else []
        return [given.name for given in self.model.generator_inputs] + noise

    def call(self, inputs: Any) -> Any:
        names, decoder = self.input_names, self.model.decoder
        parts = [*map(inputs.get, names)] if isinstance(inputs, dict) else keras.tree.flatten(inputs)
        if len(parts) != len(names) or any(part is None for part in parts):
            raise ValueError(f"This generator takes ({', '.join(names)}), in a tuple or a dict.")
        batch = dict(zip(names, parts, strict=True))
        batch |= {i.name: i.tamed(i.checked(batch[i.name])) for i in self.model.generator_inputs}
        start, context = self.model.begin(batch)

        def step(tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
            states, offset = state
            reading = decoder.step(tokens, Context(states, offset, context.encoded), self.strategy.copies)
            return with_padding(decoder.logits(reading.features)), (reading.states, offset)

        tokens, scores = self.strategy.decode(
            step,
            (context.states, context.offset),
            self.max_length,
            start=start,
            noise=batch.get("noise"),
            return_scores=True,
        )
        if "source" in batch:  # Compiled code cannot refuse an empty source, so it gives no tokens for one.
            filled = ops.cast(ops.any(self.model.source_mask(batch["source"]), 1), "int32")
            tokens = tokens * ops.reshape(filled, (-1, *[1] * (len(tokens.shape) - 1)))
        outputs = [tokens, scores] if self.return_scores else [tokens]
        return alone_or_together(
            [*outputs, self._attention(tokens, context)] if self.return_attention else outputs
        )

    def _attention(self, tokens: Tensor, context: Context) -> Tensor:
        """Reads the result again, which costs less than to carry the weights through the search."""
        n_best = tokens.shape[1] if len(tokens.shape) == 3 else 1
        rows = ops.reshape(tokens, (-1, self.max_length))
        context = Context(repeat_rows(context.states, n_best), None, repeat_rows(context.encoded, n_best))
        weights = self.model.teach(rows, context).attention
        weights = weights * ops.expand_dims(ops.cast(ops.not_equal(rows, PAD), "float32"), 2)
        return ops.reshape(weights, (*ops.shape(tokens), -1)) if n_best > 1 else weights

    def get_config(self) -> dict[str, Any]:
        options = "model", "max_length", "strategy", "return_scores", "return_attention"
        own = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in options}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> "Generator":
        return cls(**{k: keras.saving.deserialize_keras_object(v, custom_objects) for k, v in config.items()})

    # For the exporter.

    def export_inputs(self) -> Any:
        inputs = [given.placeholder() for given in self.model.generator_inputs]
        noise = [keras.Input((self.max_length,), name="noise")] if "noise" in self.input_names else []
        return alone_or_together(inputs + noise)

    def export_examples(self, random: np.random.Generator, batch: int, length: int) -> Any:
        inputs = [given.example(random, batch, length) for given in self.model.generator_inputs]
        noise = [random.random((batch, self.max_length), "float32")] if "noise" in self.input_names else []
        return alone_or_together(inputs + noise)

    def export_empty_inputs(self) -> list[str]:
        return [name for name in self.input_names if name == "prompt"]

    def export_error(self, inputs: dict[str, Any], expected: dict[str, Any], actual: dict[str, Any]) -> float:
        return agreement.error(self.model, self.strategy, inputs, expected, actual)

    def export_metadata(self) -> dict[str, Any]:
        return self.model.export_metadata()


class Generators:
    """Runs a model's `generate`, and keeps its latest compiled loops where Keras does not track them."""

    def __init__(self) -> None:
        self._kept: dict[tuple, Generator] = {}
        self._lock = threading.Lock()

    def run(
        self,
        model: Any,
        values: Sequence[Any],
        max_length: int,
        strategy: Strategy | None,
        return_scores: bool,
        return_attention: bool,
    ) -> Any:
        strategy = _checked(strategy)
        batch = {i.name: i.checked(value) for i, value in zip(model.generator_inputs, values, strict=True)}
        require_same_rows(batch)
        generator = self._find(model, checked_length(max_length), strategy, bool(return_attention))
        inputs = list(batch.values())
        if isinstance(strategy, Sample):
            rows = inputs[0].shape[0] or ops.shape(inputs[0])[0]
            inputs.append(strategy.draw_noise(rows, generator.max_length))
        arrays = [array for array in map(known, inputs) if array is not None]
        if len(arrays) < len(inputs):
            tokens, scores, *attention = generator(inputs)
        else:
            tokens, scores, *attention = _predict(generator, arrays)
            if not np.isfinite(scores.reshape(len(scores), -1)[:, 0]).all():
                raise ValueError(
                    "The model's probabilities are NaN: its weights or its inputs are not finite."
                )
            target: Tokens = model.target
            if is_text(values[0]) and target.vocabulary:
                tokens = target.vocabulary.decode(tokens)
        return alone_or_together([tokens, *[scores] * bool(return_scores), *attention])

    def _find(self, model: Any, max_length: int, strategy: Strategy, return_attention: bool) -> Generator:
        if isinstance(strategy, Sample):
            strategy = dataclasses.replace(strategy, seed=None)  # The noise is an input.
        key = max_length, strategy, return_attention
        with self._lock:
            found = self._kept.pop(key, None) or Generator(
                model, max_length, strategy, True, return_attention
            )
            self._kept = dict([*self._kept.items(), (key, found)][-_KEPT_GENERATORS:])
        return found


def _checked(strategy: Strategy | None) -> Strategy:
    if not isinstance(strategy, Strategy | None):
        raise ValueError(
            "`strategy` must be kseq.Greedy(), kseq.Sample(...) or kseq.Beam(...). "
            f"Received: strategy={strategy!r}"
        )
    return strategy or Greedy()


def _predict(generator: Generator, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Runs a generator on shapes rounded up to powers of two, since XLA compiles each shape anew."""
    rows, length = arrays[0].shape[:2]
    strategy, model = generator.strategy, generator.model
    padded = _power_of_two(max(length, 8))
    values = max(strategy.copies * max(model.target.size, generator.max_length), padded * model.units)
    size = min(_power_of_two(rows), _MOST_ROWS, _power_of_two(_VALUES_AT_ONCE // values))
    first = np.zeros((rows, padded, *arrays[0].shape[2:]), arrays[0].dtype)
    first[:, :length] = arrays[0]
    parts = []
    with engine.override(plain.run):  # The whole call is compiled, and it needs no gradient.
        for row in range(0, rows, size):
            chosen = np.arange(row, row + size).clip(max=rows - 1)
            parts.append(generator.predict_on_batch(tuple(array[chosen] for array in (first, *arrays[1:]))))
    tokens, scores, *attention = (np.concatenate(part)[:rows] for part in zip(*parts, strict=True))
    return [tokens, scores, *(weights[..., :length] for weights in attention)]


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
