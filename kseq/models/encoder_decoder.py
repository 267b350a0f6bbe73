from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.arguments import register
from kseq.base.trees import Tensor
from kseq.cells import Cell
from kseq.decoding import END, PAD, Strategy
from kseq.layers import Bidirectional, Stacked
from kseq.layers.attention import SCORES
from kseq.models.decoder import Context, Embedding, with_padding
from kseq.models.generating import LoopOptions
from kseq.models.generator import Generator
from kseq.models.inputs import FRAME_MASK, PREFIX, Floats, Input, Tokens
from kseq.models.rows import known
from kseq.models.token_model import TokenModel, optional_size
from kseq.models.trainer import SCORED
from kseq.models.vocabulary import Vocabulary
from kseq.private.keras import get_keras_mask


@register
class EncoderDecoder(TokenModel):
    """P(target | source), for sequences of different lengths.

        model = kseq.EncoderDecoder(source_vocabulary_size, target_vocabulary_size, 128)
        model.compile("adam")
        model.fit(source, target)

    A row of tokens is a sentence, then the end mark (2), then zeros. Calling the model on (source, target)
    gives the probabilities that each target token was to be chosen from, (batch, length, vocabulary); on a
    source alone, those of the first token.

    Args:
        source_vocabulary_size: How many ids there are, 0, 1 and 2 included; or a `Vocabulary`; or None for
            a source of frames, (batch, length, features). Their Keras mask says which are padding. Without
            one, all-zero frames at either end are.
        target_vocabulary_size: How many ids there are, or a `Vocabulary`.
        attention: "dot" (or True) or "additive" attend to a bidirectional encoder. With False, the encoder
            reads forward, and hands over only its last state.
        feature_dim: The width of a frame. Without it, the first data decides.
        encoder_units: The width of each encoder layer, in each direction; `units` by default.
        encoder_layers: `num_layers` by default.

    The other arguments are those of `TokenModel`.
    """

    def __init__(
        self,
        source_vocabulary_size: int | Vocabulary | None,
        target_vocabulary_size: int | Vocabulary,
        units: int,
        cell: str | type[Cell] = "gru",
        attention: bool | str = True,
        num_layers: int = 1,
        *,
        feature_dim: int | None = None,
        encoder_units: int | None = None,
        encoder_layers: int | None = None,
        **kwargs: Any,
    ) -> None:
        if attention not in (True, False, None, *SCORES):
            raise ValueError(f"`attention` must be True, False or one of {SCORES}. Received: {attention!r}")
        target = Tokens.of("target", "target_vocabulary_size", target_vocabulary_size)
        super().__init__(target, units, cell, num_layers, **kwargs)
        self.source: Input = Floats("source", optional_size("feature_dim", feature_dim), 3)
        if source_vocabulary_size is not None:
            if feature_dim:
                raise ValueError(
                    "`feature_dim` is for a source of frames: set `source_vocabulary_size=None`."
                )
            self.source = Tokens.of("source", "source_vocabulary_size", source_vocabulary_size)
        self.source_vocabulary = self.source.vocabulary if isinstance(self.source, Tokens) else None
        self.target_vocabulary = target.vocabulary
        self.attention = attention if isinstance(attention, str) else "dot" if attention else None
        self.encoder_units = optional_size("encoder_units", encoder_units) or self.units
        self.encoder_layers = optional_size("encoder_layers", encoder_layers) or self.num_layers
        if self.source.size:
            self._add_layers()

    def log_probability(self, source: Any, target: Any) -> Tensor:
        """The natural log of each target's probability, with its end mark if it has one. It has gradients."""
        return self._log_probability(self._checked_source(source) | {"target": target})

    def generate(
        self,
        source: Any,
        max_length: int = 50,
        strategy: Strategy | None = None,
        *,
        prefix: Any = None,
        forbidden: Sequence[int] = (),
        batch_size: int | None = None,
        return_scores: bool = False,
        return_attention: bool = False,
    ) -> Any:
        """A target for each source, (batch, max_length), with zeros after the end mark. Text gives text.

        Each target starts with its row of `prefix`. The strategy is `Greedy` by default, and never picks a
        `forbidden` id. At most `batch_size` rows are decoded at once. If asked for, the scores and then the
        attention weights, (batch, max_length, source length), follow the tokens in a tuple.
        """
        given = self._checked_source(source) | {"source": source, PREFIX: prefix}
        options = LoopOptions(max_length, strategy, forbidden, return_attention)
        return self._generators.run(self, given, options, batch_size, return_scores)

    def generator(
        self,
        max_length: int = 50,
        strategy: Strategy | None = None,
        *,
        prefix: bool = False,
        forbidden: Sequence[int] = (),
        return_scores: bool = False,
        return_attention: bool = False,
    ) -> Generator:
        """A Keras model whose call is `generate`, for export. With `prefix=True`, that is an input too."""
        if not isinstance(prefix, bool):
            raise ValueError(
                "Pass `prefix=True` here, and the prefixes themselves when you call the generator."
            )
        further = [PREFIX] * prefix
        return Generator(self, max_length, strategy, return_scores, return_attention, forbidden, further)

    @property
    def data_inputs(self) -> Sequence[Input]:
        return self.source, self.target

    @property
    def generator_inputs(self) -> Sequence[Input]:
        return (self.source,)

    def source_mask(self, batch: Mapping[str, Tensor]) -> Tensor:
        source = batch["source"]
        if FRAME_MASK in batch:
            return ops.cast(batch[FRAME_MASK], "bool")
        if isinstance(self.source, Tokens):
            return ops.not_equal(source, PAD)
        filled = ops.cast(ops.any(ops.not_equal(source, 0), 2), "int32")
        so_far = ops.cumsum(filled, 1)
        return (so_far > 0) & (so_far - filled < ops.sum(filled, 1, keepdims=True))

    def context(self, batch: Mapping[str, Tensor], training: bool = False) -> Context:
        x, mask = batch["source"], self.source_mask(batch)
        if isinstance(self.source, Tokens):
            x = self.decoder.dropout(self.source_embedding(x), training=training)
        outputs, *final = self.encoder(x, mask=mask, training=training)
        if self.bridge is not None:
            top = final[-len(self.encoder.layers[-1].state_names) :]
            hidden = top[:: len(self.decoder.recurrent[0].state_names)]  # One for each direction
            widths = [width for layer in self.decoder.recurrent for width in layer.cell.state_size]
            joined = ops.cast(self.bridge(ops.concatenate(hidden, 1)), final[0].dtype)
            final = [
                joined[:, end - width : end] for width, end in zip(widths, np.cumsum(widths), strict=True)
            ]
        rest = iter(final)
        states = [[next(rest) for _ in layer.state_names] for layer in self.decoder.recurrent]
        attention = self.decoder.attention
        return Context(states, encoded=None if attention is None else attention.encode(outputs, mask))

    def begin(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Context]:
        return ops.full(ops.shape(batch["source"])[:1], END, "int32"), self.context(batch)

    def probabilities(self, batch: dict[str, Any], training: bool) -> Tensor:
        if "source" in batch and "target" not in batch:
            batch = batch | {"target": ops.full((ops.shape(batch["source"])[0], 1), END, "int32")}
        batch = self.tamed(self.require_all(batch))
        features = self._taught(batch, training).features
        return with_padding(ops.softmax(self.decoder.logits(features, training)))

    def build(self, input_shape: Any) -> None:
        """Only a model of frames that was made without `feature_dim` has anything left to build."""
        if self.source.size is None:
            while isinstance(input_shape, dict) or isinstance(input_shape[0], list | tuple):
                key = (
                    0 if not isinstance(input_shape, dict) else SCORED if SCORED in input_shape else "source"
                )
                input_shape = input_shape[key]
            self.source.checked(keras.KerasTensor(input_shape))
            self.source = Floats("source", input_shape[-1], 3)
            self._add_layers()

    def get_config(self) -> dict[str, Any]:
        tokens = self.source if isinstance(self.source, Tokens) else None
        return super().get_config() | {
            "source_vocabulary_size": tokens and tokens.config,
            "target_vocabulary_size": self.target.config,
            "attention": self.attention or False,
            "feature_dim": None if tokens else self.source.size,
            "encoder_units": self.encoder_units,
            "encoder_layers": self.encoder_layers,
        }

    def _add_layers(self) -> None:
        width, common = self.source.size, {"dtype": self.dtype_policy}
        if isinstance(self.source, Tokens):
            width = self.embedding_dim
            self.source_embedding = Embedding(self.source.size, width, name="source_embedding", **common)
        layers: list[Any] = [
            self.recipe.layer(self.encoder_units, name=f"encoder_{index}", **common)
            for index in range(self.encoder_layers)
        ]
        if self.attention:
            layers = [Bidirectional(layer, name=f"both_{layer.name}") for layer in layers]
        shape = None, None, width
        residual = len(layers) > 1 or (self.attention and layers[0].output_shape_for(shape, True) == shape)
        self.encoder = Stacked(layers, residual=bool(residual), dropout=self.dropout, name="encoder")
        self.encoder.build(shape)
        width = self.encoder.output_shape_for(shape, True)[-1]
        self._add_decoder(self.attention, width if self.attention else 0)
        self.bridge = None
        if self.attention or (self.encoder_units, self.encoder_layers) != (self.units, self.num_layers):
            states = sum(sum(layer.cell.state_size) for layer in self.decoder.recurrent)
            self.bridge = keras.layers.Dense(states, "tanh", name="bridge", **common)
            self.bridge.build((None, width))
        self._finish_building()

    def _checked_source(self, source: Any) -> dict[str, Any]:
        batch = self.frame_mask(get_keras_mask(source) if ops.is_tensor(source) else None)
        source = batch["source"] = self.source.checked(source)
        if (values := known(batch.get(FRAME_MASK, source))) is not None:
            empty = np.flatnonzero(~values.any(tuple(range(1, values.ndim))))
            if len(empty):
                raise ValueError(
                    f"Row {empty[0]} of `source` is empty: it has no steps, or only padding. Leave the row "
                    "out. An empty sentence is the end mark (2) alone."
                )
        if not self.built:
            self.build(tuple(source.shape))
        return batch
