import dataclasses
import numbers
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Tensor
from kseq.decoding.loop import pick
from kseq.decoding.strategy import Step, Strategy, follow, is_finite_number

_ROUNDING = 1e-6  # A share that falls this much short of `top_p` was equal to it before rounding.


@arguments.register
@dataclasses.dataclass(frozen=True)
class Sample(Strategy):
    """Draws each token at random, by inverting the cumulative distribution at one uniform number.

    Args:
        temperature: Divides the logits. Below 1 it favours likely tokens; above 1, unlikely ones.
        top_k: Then keep only this many of the most probable tokens.
        top_p: Then keep only the fewest of them that hold this share of their probability.
        seed: With a seed, every call draws the same numbers.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not is_finite_number(self.temperature) or self.temperature <= 0:
            raise ValueError(
                f"`temperature` must be a number above 0. Received: temperature={self.temperature!r}. "
                "To take the most probable token every time, use `kseq.Greedy()`."
            )
        if self.top_k is not None:
            arguments.positive_integer("top_k", self.top_k)
        if self.top_p is not None and not (is_finite_number(self.top_p) and 0 < self.top_p <= 1):
            raise ValueError(f"`top_p` must be above 0 and at most 1. Received: top_p={self.top_p!r}")
        if self.seed is not None and not isinstance(self.seed, numbers.Integral):
            raise ValueError(f"`seed` must be an integer or None. Received: seed={self.seed!r}")

    def draw_noise(self, batch: Tensor, max_length: int) -> Tensor:
        """The numbers that decide the tokens, of shape (batch, max_length)."""
        seed = None if self.seed is None else int(self.seed)
        return keras.random.uniform((batch, max_length), dtype="float32", seed=seed)

    def _search(
        self, step: Step, tokens: Tensor, state: Any, max_length: int, end: int | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        noise = self.draw_noise(ops.shape(tokens)[0], max_length) if noise is None else noise
        noise = ops.cast(ops.convert_to_tensor(noise), "float32")
        if tuple(noise.shape[1:]) != (max_length,) or len({noise.shape[0], tokens.shape[0]} - {None}) > 1:
            raise ValueError(
                f"`noise` must have shape (batch, max_length), here {(tokens.shape[0], max_length)}. "
                f"Received shape {tuple(noise.shape)}."
            )
        by_step = ops.expand_dims(ops.transpose(noise), 2)  # [max_length, batch, 1]

        def choose(t: Tensor, scores: Tensor) -> Tensor:
            return self._draw(scores, ops.take(by_step, t, axis=0))

        return follow(choose, step, tokens, state, max_length, end)

    def deviation(
        self, log_probabilities: Tensor, tokens: np.ndarray, noise: np.ndarray | None
    ) -> np.ndarray:
        """How far the noise lies outside the interval that draws each token."""
        assert noise is not None
        weights, running, ids = self._candidates(log_probabilities)
        weights, running = np.asarray(weights), np.asarray(running)
        ids = np.arange(weights.shape[1]) if ids is None else np.asarray(ids)
        total, uniform = weights.sum(1, keepdims=True), noise[:, None]
        outside = np.maximum((running - weights) / total - uniform, uniform - running / total).clip(0)
        return np.where((ids == tokens[:, None]) & (weights > 0), outside, 1).min(1)

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weights to draw from, their running sum, and their ids unless they are in the order of id."""
        size, ids = scores.shape[1], None
        nucleus = self.top_p is not None and self.top_p < 1
        if nucleus or (self.top_k or size) < size:
            scores, ids = ops.top_k(scores, min(int(self.top_k or size), size))
        sharpness = float(np.clip(1 / float(self.temperature), 1e-30, 1e30))  # 0 times infinity is NaN.
        weights = ops.exp((scores - ops.max(scores, 1, keepdims=True)) * sharpness)
        weights = ops.where(scores > -np.inf, weights, 0.0)  # A runtime's exp need not reach exactly zero.
        running = ops.cumsum(weights, 1)
        if nucleus:
            enough = running[:, -1:] * ((self.top_p or 1) * (1 - _ROUNDING))
            weights = ops.where(running - weights < enough, weights, 0.0)
        return weights, running, ids

    def _draw(self, scores: Tensor, uniform: Tensor) -> Tensor:
        weights, running, ids = self._candidates(scores)
        places, possible = ops.arange(weights.shape[1], dtype="int32"), weights > 0
        past = possible & (running > uniform * ops.sum(weights, 1, keepdims=True))
        # Rounding can leave no place past the noise. The last possible one then serves.
        last = ops.max(ops.cast(possible, "int32") * places, 1, keepdims=True)
        place = ops.min(ops.where(past, places, last), 1, keepdims=True)
        return place if ids is None else pick(ids, place)
