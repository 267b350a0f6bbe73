"""A model's decoding loop as a Keras model of its own, which compiles and exports."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import register
from kseq.base.trees import Tensor
from kseq.decoding import PAD, Greedy, Sample, Strategy
from kseq.decoding.loop import repeat_rows
from kseq.decoding.strategy import checked_ids, checked_length
from kseq.models import agreement
from kseq.models.decoder import Context, with_padding
from kseq.models.inputs import FRAME_MASK, PREFIX, Input, alone_or_together


@register
class Generator(keras.Model):
    """Gives what `model.generate` gives. `model.generator(...)` makes one, which shares the model's weights.

    Its inputs, as a tuple or by name, are `source` and any `prefix`, or `prompt` and any `condition`. With
    `Sample` there follows `noise`, uniform and of shape (batch, max_length), which alone decides the draws.
    """

    def __init__(
        self,
        model: Any,
        max_length: int = 50,
        strategy: Strategy | None = None,
        return_scores: bool = False,
        return_attention: bool = False,
        forbidden: Sequence[int] = (),
        further_inputs: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if not model.built:
            raise ValueError("The model has not seen frames yet. Train it, or make it with `feature_dim`.")
        if return_attention and model.decoder.attention is None:
            raise ValueError("`return_attention` needs an EncoderDecoder that was made with attention.")
        self.model, self.max_length, self.strategy = (
            model,
            checked_length(max_length),
            checked_strategy(strategy),
        )
        self.return_scores, self.return_attention = return_scores, return_attention
        self.forbidden, self.further_inputs = checked_ids(forbidden, model.target.size), tuple(further_inputs)
        self.built = True
        # XLA takes a step several times faster than TensorFlow's own loop does.
        self.jit_compile = True

    @property
    def checked_inputs(self) -> list[Input]:
        """Those of tokens, frames or conditions."""
        prefix = [self.model.target.as_beginning(PREFIX)] if PREFIX in self.further_inputs else []
        return [*self.model.generator_inputs, *prefix]

    @property
    def input_names(self) -> list[str]:
        noise = ["noise"] if isinstance(self.strategy, Sample) else []
        mask = [FRAME_MASK] if FRAME_MASK in self.further_inputs else []
        return [given.name for given in self.checked_inputs] + mask + noise

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The results do not run along the frames."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        names, decoder = self.input_names, self.model.decoder
        parts = [*map(inputs.get, names)] if isinstance(inputs, dict) else keras.tree.flatten(inputs)
        if len(parts) != len(names) or any(part is None for part in parts):
            raise ValueError(f"This generator takes ({', '.join(names)}), in a tuple or a dict.")
        batch = dict(zip(names, parts, strict=True)) | self.model.frame_mask(mask)
        batch |= {i.name: i.tamed(i.checked(batch[i.name])) for i in self.checked_inputs}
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
            prefix=batch.get(PREFIX),
            forbidden=self.forbidden,
            noise=batch.get("noise"),
            return_scores=True,
        )
        if "source" in batch:  # Compiled code cannot refuse an empty source, so it gives no tokens for one.
            filled = ops.cast(ops.any(self.model.source_mask(batch), 1), "int32")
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
        options = (
            "model",
            "max_length",
            "strategy",
            "return_scores",
            "return_attention",
            "forbidden",
            "further_inputs",
        )
        own = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in options}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> "Generator":
        return cls(**{k: keras.saving.deserialize_keras_object(v, custom_objects) for k, v in config.items()})

    # For the exporter.

    def export_inputs(self) -> Any:
        inputs = [given.placeholder() for given in self.checked_inputs]
        noise = [keras.Input((self.max_length,), name="noise")] if "noise" in self.input_names else []
        return alone_or_together(inputs + noise)

    def export_examples(self, random: np.random.Generator, batch: int, length: int) -> Any:
        inputs = [given.example(random, batch, length) for given in self.model.generator_inputs]
        if PREFIX in self.further_inputs:  # Short ones, so that the search has work to do
            inputs.append(
                self.checked_inputs[-1].example(random, batch, min(length, 1 + self.max_length // 3))
            )
        noise = [random.random((batch, self.max_length), "float32")] if "noise" in self.input_names else []
        return alone_or_together(inputs + noise)

    def export_empty_inputs(self) -> list[str]:
        return [name for name in self.input_names if name in ("prompt", PREFIX)]

    def export_error(self, inputs: dict[str, Any], expected: dict[str, Any], actual: dict[str, Any]) -> float:
        return agreement.error(self, inputs, expected, actual)

    def export_metadata(self) -> dict[str, Any]:
        return self.model.export_metadata()


def checked_strategy(strategy: Strategy | None) -> Strategy:
    if not isinstance(strategy, Strategy | None):
        raise ValueError(
            "`strategy` must be kseq.Greedy(), kseq.Sample(...) or kseq.Beam(...). "
            f"Received: strategy={strategy!r}"
        )
    return strategy or Greedy()
