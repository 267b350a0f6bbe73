"""Attention over an encoded source, for any number of queries at once."""

from typing import Any, NamedTuple

import keras
from keras import ops

from kseq.base.arguments import SavesArguments, register
from kseq.base.trees import Shape, Tensor

SCORES = ("dot", "additive")


class EncodedSource(NamedTuple):
    """The part of attention that depends on the source alone, so that decoding computes it once."""

    keys: Tensor  # [batch, width, source] for "dot", and [batch, 1, source, width] for "additive"
    values: Tensor  # [batch, source, features]
    real: Tensor  # [batch, 1, source]: 1 at a source's steps and 0 at its padding


@register
class Attention(SavesArguments):
    """Averages the values v with the weights softmax(e), for each query q of width d.

        "dot" (Luong et al., 2015):         e = q · W_k v / d^(1/4)
        "additive" (Bahdanau et al., 2015): e = w · tanh(W_q q + W_k v + b)

    Call it with queries of shape (batch, queries, d) and the result of `encode`. It returns the averages
    and the weights, (batch, queries, source). Padding has weight zero, and an empty source averages to zero.
    """

    def __init__(self, score: str = "dot", **kwargs: Any) -> None:
        if score not in SCORES:
            raise ValueError(f"`score` must be one of {SCORES}. Received: score={score!r}")
        super().__init__(**{"autocast": False, **kwargs})
        self.score = score
        self.supports_masking = True

    def build(self, queries_shape: Shape, encoded_shape: Any) -> None:
        width, additive = queries_shape[-1], self.score == "additive"
        self.key = keras.layers.Dense(width, use_bias=additive, dtype=self.dtype_policy, name="key")
        self.key.build(encoded_shape.values)
        if additive:
            self.query = keras.layers.Dense(width, use_bias=False, dtype=self.dtype_policy, name="query")
            self.energy = keras.layers.Dense(1, use_bias=False, dtype=self.dtype_policy, name="energy")
            self.query.build(queries_shape)
            self.energy.build(queries_shape)

    def encode(self, values: Tensor, mask: Tensor) -> EncodedSource:
        keys = self.key(values)
        if self.score == "dot":
            # Queries are bounded, so the usual square root would keep the weights flat for long.
            keys = ops.transpose(keys, (0, 2, 1)) * self.key.units**-0.25
        else:
            keys = ops.expand_dims(keys, 1)
        return EncodedSource(keys, values, ops.expand_dims(ops.cast(mask, "float32"), 1))

    def call(self, queries: Tensor, encoded: EncodedSource) -> tuple[Tensor, Tensor]:
        if self.score == "dot":
            energies = ops.matmul(queries, encoded.keys)
        else:
            sums = ops.expand_dims(self.query(queries), 2) + encoded.keys  # [batch, queries, source, width]
            energies = ops.squeeze(self.energy(ops.tanh(sums)), 3)
        weights = ops.softmax(ops.cast(energies, "float32") + (encoded.real - 1) * 1e9) * encoded.real
        return ops.matmul(ops.cast(weights, encoded.values.dtype), encoded.values), weights

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None
