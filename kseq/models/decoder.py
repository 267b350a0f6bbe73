"""From the tokens so far to the logits of the next one: a whole sequence at once, or a step at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from kseq.base.trees import Tensor
from kseq.decoding import PAD
from kseq.layers.attention import Attention, EncodedSource
from kseq.models.cells import CellRecipe

States = list[list[Tensor]]  # For each layer, its cell's states


class Context(NamedTuple):
    """All that a decoder knows of a row besides its tokens."""

    states: States | None = None
    offset: Tensor | None = None  # [batch, embedding], added to every embedding
    encoded: EncodedSource | None = None


class Reading(NamedTuple):
    features: Tensor  # What `Decoder.logits` takes
    states: States
    attention: Tensor | None


class Embedding(keras.layers.Layer):
    """A vector for every id but padding.

    The table is stored at the scale of an output kernel, so that it can be one, and is read magnified. By the
    usual square root of the width, it would saturate the gates once training had made it grow.
    """

    def __init__(self, size: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        initializer = keras.initializers.RandomNormal(stddev=width**-0.5)
        self.table = self.add_weight(name="table", shape=(size - 1, width), initializer=initializer)
        self.built = True

    def call(self, ids: Tensor) -> Tensor:
        # The reshape sums TensorFlow's sparse gradient once. An optimizer would do so for each use of it.
        table = ops.reshape(self.table, self.table.shape)
        return ops.take(table, ops.maximum(ids - 1, 0), axis=0) * self.table.shape[1] ** 0.25


class Decoder(keras.layers.Layer):
    """An embedding, recurrent layers, a head and an output layer.

    Each recurrent layer's outputs are attention's queries, and what they read goes to the layer above, or
    to the head. No layer depends on a later one's past, so each runs over the whole sequence in one call.
    Layers after the first are residual.
    """

    def __init__(
        self,
        size: int,
        recipe: CellRecipe,
        units: int,
        num_layers: int,
        embedding_dim: int,
        head_units: Sequence[int],
        tied: bool,
        dropout: float,
        attention: str | None,
        source_width: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        common = {"dtype": self.dtype_policy}
        self.embedding = Embedding(size, embedding_dim, name="embedding", **common)
        self.dropout = keras.layers.Dropout(dropout, name="dropout", **common)
        self.recurrent = [recipe.layer(units, name=f"rnn_{index}", **common) for index in range(num_layers)]
        width = self.recurrent[0].cell.output_size
        self.attention = None
        if attention:
            self.attention = Attention(attention, name="attention", **common)
            self.attention.build((None, None, width), EncodedSource(None, (None, None, source_width), None))
        for index, layer in enumerate(self.recurrent):
            layer.build((None, None, width + source_width if index else embedding_dim))
        # Attention needs one layer to mix what it read with the state.
        sizes = head_units or ([embedding_dim if tied else width] if attention else [])
        self.head = [keras.layers.Dense(n, "tanh", name=f"head_{i}", **common) for i, n in enumerate(sizes)]
        if tied and [width, *sizes][-1] != embedding_dim:
            self.head.append(keras.layers.Dense(embedding_dim, name="to_embedding", **common))
        width += source_width
        for dense in self.head:
            dense.build((None, width))
            width = dense.units
        self.kernel = None if tied else self.add_weight(name="kernel", shape=(width, size - 1))
        self.bias = self.add_weight(name="bias", shape=(size - 1,), initializer="zeros")
        self.built = True

    def read(
        self, tokens: Tensor, mask: Tensor, context: Context, training: bool = False, held: bool = False
    ) -> Reading:
        """Runs over tokens of shape (batch, length).

        With `held`, a layer outputs its initial state before a row's first token, rather than zeros.
        """

        def run(layer: Any, x: Tensor, state: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
            output, *final = layer(x, initial_state=state, mask=mask, training=training)
            if held and state:
                unread = ops.equal(ops.max(ops.abs(output), 2, keepdims=True), 0) & ~ops.expand_dims(mask, 2)
                output = ops.where(unread, ops.cast(ops.expand_dims(state[0], 1), output.dtype), output)
            return output, final

        offset = None if context.offset is None else ops.expand_dims(context.offset, 1)
        return self._stack(tokens, context._replace(offset=offset), run, self.attention, training)

    def step(self, tokens: Tensor, context: Context, copies: int = 1) -> Reading:
        """Reads one token a row. Each row of the source serves `copies` neighbouring rows of the rest."""

        def run(layer: Any, x: Tensor, state: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
            return layer.cell(x, state or layer.get_initial_state(ops.shape(x)[0]), training=False)

        def attend(queries: Tensor, encoded: EncodedSource) -> tuple[Tensor, None]:
            assert self.attention is not None
            averages, _ = self.attention(ops.reshape(queries, (-1, copies, queries.shape[-1])), encoded)
            return ops.reshape(averages, (-1, averages.shape[-1])), None

        return self._stack(tokens, context, run, attend, False)

    def logits(self, features: Tensor, training: bool = False) -> Tensor:
        """The logits of the ids from 1 up. Padding has none, and so exactly no probability."""
        for dense in self.head:
            features = dense(features)
        features = self.dropout(features, training=training)
        kernel = ops.transpose(self.embedding.table) if self.kernel is None else self.kernel
        logits = ops.matmul(features, ops.cast(kernel, self.compute_dtype))
        return ops.cast(logits, self.variable_dtype) + ops.cast(self.bias, self.variable_dtype)

    def _stack(self, tokens: Tensor, context: Context, run: Callable, attend: Any, training: bool) -> Reading:
        x = self.embedding(tokens)
        x = x if context.offset is None else x + context.offset
        states, averages, weights = [], None, None
        for index, layer in enumerate(self.recurrent):
            inputs = x if averages is None else ops.concatenate([x, averages], -1)
            initial = context.states[index] if context.states else None
            output, state = run(layer, self.dropout(inputs, training=training), initial)
            x = x + output if index else output
            states.append(list(state))
            if context.encoded is not None:
                averages, weights = attend(x, context.encoded)
        return Reading(x if averages is None else ops.concatenate([x, averages], -1), states, weights)


def with_padding(scores: Tensor) -> Tensor:
    """Scores of the ids from 1 up, with a zero put in front for padding."""
    return ops.pad(scores, [(0, 0)] * (len(scores.shape) - 1) + [(PAD + 1, 0)])
