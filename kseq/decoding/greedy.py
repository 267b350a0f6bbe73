import dataclasses
from typing import Any

from keras import ops

from kseq.base.arguments import register
from kseq.base.trees import Tensor
from kseq.decoding.strategy import Step, Strategy, follow


@register
@dataclasses.dataclass(frozen=True)
class Greedy(Strategy):
    """Takes the most probable token at every step."""

    def _search(
        self, step: Step, tokens: Tensor, state: Any, max_length: int, end: int | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # Keras's `argmax` reads sign bits, which ONNX cannot.
        return follow(lambda _, scores: ops.top_k(scores, 1)[1], step, tokens, state, max_length, end)
