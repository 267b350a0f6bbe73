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
from kseq.models.generating import Generators
from kseq.models.inputs import FRAME_MASK, Input, Tokens, alone_or_together, require_same_rows
from kseq.models.rows import known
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
        label_smoothing: The share of each target's probability that the loss spreads over all ids.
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
        label_smoothing: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(loss_per, label_smoothing, **kwargs)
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

    @property
    def output_bias(self) -> keras.Variable:
        return self.decoder.bias

    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)
        self._generators = Generators()  # The layers may have changed.

    # Scoring.

    def call(self, inputs: Any, training: bool = False, mask: Any = None) -> Any:
        training = bool(training)
        if not (isinstance(inputs, dict) and SCORED in inputs):
            return self.probabilities(self.by_name(inputs) | self.frame_mask(mask), training)
        batch = self.tamed(inputs[SCORED])
        tokens, features = batch[self.target.name], self._taught(batch, training).features
        if not self._wants_probabilities:
            return self._scores(features, tokens, training, compiled=self.jit_compile)
        logits = self.decoder.logits(features, training)
        return self._cross_entropies(tokens, logits) | {"probabilities": with_padding(ops.softmax(logits))}

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The result runs along the tokens, whatever mask the frames had."""

    def frame_mask(self, masks: Any) -> dict[str, Tensor]:
        """The entry of a batch for a source of frames that has a Keras mask, from those of all inputs."""
        first = self.data_inputs[0]
        mask = masks.get(first.name) if isinstance(masks, dict) else keras.tree.flatten(masks)[0]
        return {FRAME_MASK: mask} if first.rank == 3 and mask is not None else {}

    def teach(self, tokens: Tensor, context: Context, training: bool = False, first: Any = END) -> Reading:
        """The decoder's reading just before each of `tokens`. The end mark doubles as the `first` input."""
        real = ops.cast(ops.not_equal(tokens, PAD), "int32")
        to_come = ops.sum(real, 1, keepdims=True) - ops.cumsum(real, 1) + real
        previous = preceded(tokens, first)[:, :-1]
        return self.decoder.read(previous, ops.not_equal(previous, PAD) & (to_come > 0), context, training)

    def tamed(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {**batch} | {i.name: i.tamed(batch[i.name]) for i in self.data_inputs if i.name in batch}

    def _taught(self, batch: Mapping[str, Tensor], training: bool) -> Reading:
        return self.teach(batch[self.target.name], self.context(batch, training), training)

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
        features = self._taught(batch, False).features
        return -ops.sum(self._scores(features, batch[self.target.name], False, compiled=traced)["nats"], 1)

    def _scores(self, features: Tensor, tokens: Tensor, training: bool, compiled: bool) -> dict[str, Tensor]:
        if compiled or keras.backend.backend() != "tensorflow":  # XLA needs shapes that ignore the values.
            return self._cross_entropies(tokens, self.decoder.logits(features, training))
        # The output layer is most of the work, so only real tokens go through it.
        flat = ops.reshape(tokens, (-1,))
        places = ops.nonzero(flat)[0]
        features = ops.take(ops.reshape(features, (-1, features.shape[-1])), places, axis=0)
        scores = self._cross_entropies(
            ops.take(flat, places, axis=0), self.decoder.logits(features, training)
        )
        return {
            name: ops.reshape(
                ops.scatter(ops.expand_dims(places, 1), score, ops.shape(flat)), ops.shape(tokens)
            )
            for name, score in scores.items()
        }

    def _cross_entropies(self, tokens: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """For each token, −log p as "nats", and with label smoothing, "smoothed" too. Padding has zeros."""
        labels = ops.maximum(tokens - 1, 0)
        scores = {"nats": ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)}
        if self.label_smoothing:
            own = ops.take_along_axis(logits, ops.expand_dims(labels, -1), -1)[..., 0]
            scores["smoothed"] = scores["nats"] + self.label_smoothing * (own - ops.mean(logits, -1))
        return {name: ops.where(ops.equal(tokens, PAD), 0.0, score) for name, score in scores.items()}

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
            "label_smoothing",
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


def preceded(tokens: Tensor, first: Any = END) -> Tensor:
    """The tokens after one more: the same for all rows, or a column of them."""
    return ops.concatenate([ops.zeros((ops.shape(tokens)[0], 1), "int32") + first, tokens], 1)


def optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else arguments.positive_integer(name, value)
