import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kseq.base.arguments import register
from kseq.base.trees import Tensor
from kseq.cells import Cell
from kseq.decoding import END, PAD, Strategy
from kseq.models.decoder import Context, with_padding
from kseq.models.generator import Generator
from kseq.models.inputs import Floats, Input, Tokens
from kseq.models.token_model import TokenModel, after_end_mark, optional_size
from kseq.models.vocabulary import Vocabulary


@register
class LanguageModel(TokenModel):
    """P(sentence) = P(y¹) P(y² | y¹) ... P(end mark | y¹ ... yᵀ).

        model = kseq.LanguageModel(vocabulary_size, 128)
        model.compile("adam")
        model.fit(tokens)

    A row of `tokens` is a sentence, then the end mark (2), then zeros. Calling the model gives the next
    token's probabilities after each token, (batch, length, vocabulary). Padding changes nothing, so a row
    that begins with 0 begins with the probabilities of a sentence's first token.

    Args:
        vocabulary_size: How many ids there are, 0, 1 and 2 included; or a `Vocabulary`.
        condition_dim: The width of a vector that every step sees. Data is then `(tokens, condition)`.

    The other arguments are those of `TokenModel`.
    """

    def __init__(
        self,
        vocabulary_size: int | Vocabulary,
        units: int,
        cell: str | type[Cell] = "gru",
        num_layers: int = 1,
        *,
        condition_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            Tokens.of("tokens", "vocabulary_size", vocabulary_size), units, cell, num_layers, **kwargs
        )
        self.vocabulary_size, self.vocabulary = self.target.size, self.target.vocabulary
        self.condition_dim = optional_size("condition_dim", condition_dim)
        self._add_decoder()
        if self.condition_dim:
            self.conditioning = keras.layers.Dense(
                self.embedding_dim, name="conditioning", dtype=self.dtype_policy
            )
            self.conditioning.build((None, self.condition_dim))
        self._finish_building()

    def log_probability(self, tokens: Any, condition: Any = None) -> Tensor:
        """The natural log of each row's probability, with its end mark if it has one. It has gradients."""
        self._check_condition(condition)
        return self._log_probability({"tokens": tokens, "condition": condition})

    def generate(
        self,
        prompt: Any,
        max_length: int = 50,
        strategy: Strategy | None = None,
        *,
        condition: Any = None,
        return_scores: bool = False,
    ) -> Any:
        """The tokens that follow each prompt, (batch, max_length), with zeros after the end mark.

        Prompts are padded with zeros; shape (batch, 0) starts from nothing. Text gives text. The strategy is
        `Greedy` by default. With `return_scores`, the result is (tokens, scores).
        """
        self._check_condition(condition)
        values = [prompt] if condition is None else [prompt, condition]
        return self._generators.run(self, values, max_length, strategy, return_scores, False)

    def generator(
        self, max_length: int = 50, strategy: Strategy | None = None, *, return_scores: bool = False
    ) -> Generator:
        """A Keras model whose call is `generate`, for export."""
        return Generator(self, max_length, strategy, return_scores)

    @property
    def data_inputs(self) -> Sequence[Input]:
        if self.condition_dim:
            return self.target, Floats("condition", self.condition_dim, 2)
        return (self.target,)

    @property
    def generator_inputs(self) -> Sequence[Input]:
        return [dataclasses.replace(self.target, name="prompt", whole=False), *self.data_inputs[1:]]

    def context(self, batch: Mapping[str, Tensor], training: bool = False) -> Context:
        return Context(offset=self.conditioning(batch["condition"]) if self.condition_dim else None)

    def begin(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Context]:
        tokens, context = after_end_mark(batch["prompt"]), self.context(batch)
        real = ops.cast(ops.not_equal(tokens, PAD), "int32")
        last = real * ops.cast(ops.equal(ops.cumsum(real, 1), ops.sum(real, 1, keepdims=True)), "int32")
        states = self.decoder.read(tokens, real > last, context).states
        return ops.sum(tokens * last, 1), context._replace(states=states)

    def probabilities(self, batch: dict[str, Any], training: bool) -> Tensor:
        batch = self.tamed(self.require_all(batch))
        tokens, context = batch["tokens"], self.context(batch)
        # The first input is a step of its own, so that a stream can start from its result.
        started = self.decoder.step(ops.full((1,), END, "int32"), context).states
        rows = ops.zeros((ops.shape(tokens)[0], 1), started[0][0].dtype)
        context = context._replace(states=keras.tree.map_structure(lambda state: state + rows, started))
        mask = ops.not_equal(tokens, PAD)
        features = self.decoder.read(tokens, mask, context, training, held=True).features
        return with_padding(ops.softmax(self.decoder.logits(features, training)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "vocabulary_size": self.target.config,
            "condition_dim": self.condition_dim,
        }

    def _check_condition(self, condition: Any) -> None:
        if self.condition_dim and condition is None:
            raise ValueError(
                f"This model is conditioned: pass `condition`, of shape (batch, {self.condition_dim})."
            )
        if condition is not None and not self.condition_dim:
            raise ValueError("This model takes no `condition`. For one that does, set `condition_dim`.")
