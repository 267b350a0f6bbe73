import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kseq.base.arguments import positive_integer, register
from kseq.base.trees import Tensor
from kseq.cells import Cell
from kseq.decoding import END, PAD, Strategy
from kseq.models.corpus import CarriedStates, Corpus
from kseq.models.decoder import Context, Reading, with_padding
from kseq.models.generating import LoopOptions
from kseq.models.generator import Generator
from kseq.models.inputs import BEFORE, Floats, Input, Tokens
from kseq.models.token_model import TokenModel, optional_size, preceded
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
        self._carried = CarriedStates()
        self._add_decoder()
        if self.condition_dim:
            self.conditioning = keras.layers.Dense(
                self.embedding_dim, name="conditioning", dtype=self.dtype_policy
            )
            self.conditioning.build((None, self.condition_dim))
        self._finish_building()

    def fit(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As Keras's. `x` and `validation_data` may each be a `Corpus`."""
        if isinstance(x, Corpus):
            if kwargs.get("validation_split") or kwargs.get("sample_weight") is not None:
                raise ValueError(
                    "A corpus takes no `sample_weight` or `validation_split`. To validate, hold out the end "
                    "of the text, and pass it as `validation_data=kseq.Corpus(...)`."
                )
            batch_size = positive_integer("batch_size", 32 if batch_size is None else batch_size)
            x, kwargs["shuffle"] = self._windows(x, batch_size), False
        if isinstance(held_out := kwargs.get("validation_data"), Corpus):
            kwargs |= {"validation_data": (self._windows(held_out, None),), "validation_batch_size": 1}
        with self._carrying():
            return super().fit(x, y, batch_size, *args, **kwargs)

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As Keras's. A `Corpus` is read in one row with the state carried, whatever `batch_size` is."""
        if isinstance(x, Corpus):
            x, batch_size = self._windows(x, None), 1
        with self._carrying():
            return super().evaluate(x, y, batch_size, *args, **kwargs)

    def adapt(self, x: Any, y: Any = None) -> None:
        super().adapt(x.windows(self.target, None) if isinstance(x, Corpus) else x, y)

    def log_probability(self, tokens: Any, condition: Any = None) -> Tensor:
        """The natural log of each row's probability, with its end mark if it has one. It has gradients."""
        self._check_condition(condition)
        return self._log_probability(self.by_name({"tokens": tokens, "condition": condition}))

    def generate(
        self,
        prompt: Any,
        max_length: int = 50,
        strategy: Strategy | None = None,
        *,
        condition: Any = None,
        forbidden: Sequence[int] = (),
        batch_size: int | None = None,
        return_scores: bool = False,
    ) -> Any:
        """The tokens that follow each prompt, (batch, max_length), with zeros after the end mark.

        Prompts are padded with zeros; shape (batch, 0) starts from nothing. Text gives text. The strategy is
        `Greedy` by default, and never picks a `forbidden` id. At most `batch_size` rows are decoded at once.
        With `return_scores`, the result is (tokens, scores).
        """
        self._check_condition(condition)
        options = LoopOptions(max_length, strategy, forbidden)
        return self._generators.run(
            self, {"prompt": prompt, "condition": condition}, options, batch_size, return_scores
        )

    def generator(
        self,
        max_length: int = 50,
        strategy: Strategy | None = None,
        *,
        forbidden: Sequence[int] = (),
        return_scores: bool = False,
    ) -> Generator:
        """A Keras model whose call is `generate`, for export."""
        return Generator(self, max_length, strategy, return_scores, forbidden=forbidden)

    @property
    def data_inputs(self) -> Sequence[Input]:
        if self.condition_dim:
            return self.target, Floats("condition", self.condition_dim, 2)
        return (self.target,)

    @property
    def generator_inputs(self) -> Sequence[Input]:
        return [self.target.as_beginning("prompt"), *self.data_inputs[1:]]

    def context(self, batch: Mapping[str, Tensor], training: bool = False) -> Context:
        return Context(offset=self.conditioning(batch["condition"]) if self.condition_dim else None)

    def begin(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Context]:
        tokens, context = preceded(batch["prompt"]), self.context(batch)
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

    # A corpus.

    @property
    def variables(self) -> list[keras.Variable]:
        """On JAX, a step can change only what is listed here."""
        return [*super().variables, *self._carried.variables]

    def _windows(self, corpus: Corpus, rows: int | None) -> dict[str, Any]:
        if self.condition_dim:
            raise ValueError("A corpus has no conditions. Train a conditioned model on rows of tokens.")
        if rows and self._make_room(True, rows):
            self.train_function = None  # It would read the old variables.
        return corpus.windows(self.target, rows)

    def _make_room(self, training: bool, rows: int) -> bool:
        cells = [layer.cell for layer in self.decoder.recurrent]
        widths = [width for cell in cells for width in cell.state_size]
        return self._carried.make_room(training, rows, widths, cells[0].state_dtype)

    @contextlib.contextmanager
    def _carrying(self) -> Iterator[None]:
        self._make_room(False, 1)  # A callback may score a corpus, and by then the variables are fixed.
        before, self._carried.in_use = self._carried.in_use, True
        try:
            yield
        finally:
            self._carried.in_use = before

    def _taught(self, batch: Mapping[str, Tensor], training: bool) -> Reading:
        if BEFORE not in batch:
            return super()._taught(batch, training)
        before, variables = ops.expand_dims(batch[BEFORE], 1), self._carried.by_training[training]
        is_first, kept = ops.equal(before, PAD), iter(variables)
        states = [
            [
                ops.where(is_first, start, next(kept).value)
                for start in layer.get_initial_state(ops.shape(before)[0])
            ]
            for layer in self.decoder.recurrent
        ]
        reading = self.teach(batch["tokens"], Context(states), training, ops.where(is_first, END, before))
        for variable, state in zip(variables, keras.tree.flatten(reading.states), strict=True):
            variable.assign(state)
        return reading

    def _check_condition(self, condition: Any) -> None:
        if self.condition_dim and condition is None:
            raise ValueError(
                f"This model is conditioned: pass `condition`, of shape (batch, {self.condition_dim})."
            )
        if condition is not None and not self.condition_dim:
            raise ValueError("This model takes no `condition`. For one that does, set `condition_dim`.")
