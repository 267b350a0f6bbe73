"""What `LanguageModel` and `EncoderDecoder` share: a decoder, and the scoring of tokens with it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Tensor
from kseq.cells import Cell
from kseq.decoding import END, PAD
from kseq.models.cells import CellRecipe
from kseq.models.decoder import Context, Decoder, Reading, with_padding
from kseq.models.generator import Generators
from kseq.models.inputs import Input, Tokens, alone_or_together, known, require_same_rows
from kseq.models.trainer import SCORED, TokenTrainer

_LOGITS_AT_ONCE = 2**25


class TokenModel(TokenTrainer):
    """A model of the probability of each token, given those before it and a context.

    Args:
        units: The width of each recurrent layer.
        cell: "rnn", "simplified_gru", "gru", "lstm" or a `Cell` class.
        num_layers: How many recurrent layers. Those after the first are residual.
        cell_options: More arguments for each cell, such as {"recurrent_dropout": 0.1}.
        embedding_dim: The width of a token's vector; `units` by default.
        tie_embeddings: Use the embedding as the output layer's kernel.
        head_units: The width, or widths, of tanh layers before the output layer.
        dropout: The rate of dropout before each recurrent layer and before the output layer.
        loss_per: "token" averages the cross-entropy over real tokens. "sentence" sums it over time, and
            averages over sentences.
    """

    trainable: bool

    def __init__(
        self,
        target: Tokens,
        units: int,
        cell: str | type[Cell],
        num_layers: int,
        *,
        cell_options: Mapping[str, Any] | None = None,
        embedding_dim: int | None = None,
        tie_embeddings: bool = False,
        head_units: int | Sequence[int] | None = None,
        dropout: float = 0.0,
        loss_per: str = "token",
        **kwargs: Any,
    ) -> None:
        super().__init__(loss_per, **kwargs)
        self.target = target
        self.units = arguments.positive_integer("units", units)
        self.recipe = CellRecipe(cell, cell_options)
        self.num_layers = arguments.positive_integer("num_layers", num_layers)
        self.embedding_dim = optional_size("embedding_dim", embedding_dim) or self.units
        self.tie_embeddings = bool(tie_embeddings)
        widths = (
            () if head_units is None else head_units if isinstance(head_units, Sequence) else [head_units]
        )
        self.head_units = tuple(arguments.positive_integer("head_units", width) for width in widths)
        self.dropout = arguments.rate("dropout", dropout)
        self._generators = Generators()

    # What each kind of model supplies, besides `data_inputs`.

    @property
    def generator_inputs(self) -> Sequence[Input]:
        raise NotImplementedError

    def context(self, batch: Mapping[str, Tensor], training: bool = False) -> Context:
        raise NotImplementedError

    def begin(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Context]:
        """The token that decoding reads first, and the context just before it, with its states."""
        raise NotImplementedError

    def probabilities(self, batch: dict[str, Any], training: bool) -> Tensor:
        """The result of calling the model."""
        raise NotImplementedError

    # Scoring.

    def call(self, inputs: Any, training: bool = False) -> Any:
        training = bool(training)
        if not (isinstance(inputs, dict) and SCORED in inputs):
            return self.probabilities(self.by_name(inputs), training)
        batch = self.tamed(inputs[SCORED])
        tokens = batch[self.target.name]
        features = self.teach(tokens, self.context(batch, training), training).features
        if not self._wants_probabilities:
            return {"nats": self._nats(features, tokens, training, compiled=self.jit_compile)}
        logits = self.decoder.logits(features, training)
        return {"nats": _cross_entropy(tokens, logits), "probabilities": with_padding(ops.softmax(logits))}

    def teach(self, tokens: Tensor, context: Context, training: bool = False) -> Reading:
        """The decoder's reading just before each of `tokens`. The end mark doubles as the first input."""
        real = ops.cast(ops.not_equal(tokens, PAD), "int32")
        to_come = ops.sum(real, 1, keepdims=True) - ops.cumsum(real, 1) + real
        previous = after_end_mark(tokens)[:, :-1]
        return self.decoder.read(previous, ops.not_equal(previous, PAD) & (to_come > 0), context, training)

    def tamed(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            given.name: given.tamed(batch[given.name]) for given in self.data_inputs if given.name in batch
        }

    def _log_probability(self, batch: dict[str, Any]) -> Tensor:
        batch = self.require_all(batch)
        require_same_rows(batch)
        rows, length = batch[self.target.name].shape
        traced = known(batch[self.target.name]) is None
        size = max(1, _LOGITS_AT_ONCE // (max(length or 0, 1) * max(self.target.size, 8 * self.units)))
        if not traced and rows > size:
            parts = ({name: v[row : row + size] for name, v in batch.items()} for row in range(0, rows, size))
            return ops.concatenate([self._log_probability(part) for part in parts])
        batch = self.tamed(batch)
        tokens = batch[self.target.name]
        features = self.teach(tokens, self.context(batch)).features
        return -ops.sum(self._nats(features, tokens, False, compiled=traced), 1)

    def _nats(self, features: Tensor, tokens: Tensor, training: bool, compiled: bool) -> Tensor:
        """−log p of each token, and zero for padding."""
        if compiled or keras.backend.backend() != "tensorflow":  # XLA needs shapes that ignore the values.
            return _cross_entropy(tokens, self.decoder.logits(features, training))
        # The output layer is most of the work, so only real tokens go through it.
        flat = ops.reshape(tokens, (-1,))
        places = ops.nonzero(flat)[0]
        features = ops.take(ops.reshape(features, (-1, features.shape[-1])), places, axis=0)
        nats = _cross_entropy(ops.take(flat, places, axis=0), self.decoder.logits(features, training))
        return ops.reshape(ops.scatter(ops.expand_dims(places, 1), nats, ops.shape(flat)), ops.shape(tokens))

    # Building and saving.

    def _add_decoder(self, attention: str | None = None, source_width: int = 0) -> None:
        self.decoder = Decoder(
            self.target.size,
            self.recipe,
            self.units,
            self.num_layers,
            self.embedding_dim,
            self.head_units,
            self.tie_embeddings,
            self.dropout,
            attention,
            source_width,
            name="decoder",
            dtype=self.dtype_policy,
        )

    def _finish_building(self) -> None:
        self.built = True
        if not self.trainable:
            self.trainable = False  # Passes it on to the layers.

    def get_config(self) -> dict[str, Any]:
        options = (
            "units",
            "num_layers",
            "embedding_dim",
            "tie_embeddings",
            "head_units",
            "dropout",
            "loss_per",
        )
        cell_options = keras.saving.serialize_keras_object(self.recipe.options)
        own = {name: getattr(self, name) for name in options}
        return super().get_config() | own | {"cell": self.recipe.name, "cell_options": cell_options}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Self:
        return cls(**{k: keras.saving.deserialize_keras_object(v, custom_objects) for k, v in config.items()})

    def get_build_config(self) -> None:
        """The config alone fixes every weight."""

    # For the exporter.

    def export_inputs(self) -> Any:
        return alone_or_together([given.placeholder() for given in self.data_inputs])

    def export_examples(self, random: np.random.Generator, batch: int, length: int) -> Any:
        return alone_or_together([given.example(random, batch, length) for given in self.data_inputs])

    def export_metadata(self) -> dict[str, Any]:
        return {
            "vocabulary"
            if given.name == "tokens"
            else f"{given.name}_vocabulary": given.vocabulary.get_config()
            for given in self.data_inputs
            if isinstance(given, Tokens) and given.vocabulary
        }


def after_end_mark(tokens: Tensor) -> Tensor:
    return ops.concatenate([ops.full((ops.shape(tokens)[0], 1), END, "int32"), tokens], 1)


def optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else arguments.positive_integer(name, value)


def _cross_entropy(tokens: Tensor, logits: Tensor) -> Tensor:
    nats = ops.sparse_categorical_crossentropy(ops.maximum(tokens - 1, 0), logits, from_logits=True)
    return ops.where(ops.equal(tokens, PAD), 0.0, nats)
