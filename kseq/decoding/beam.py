import dataclasses
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Tensor
from kseq.decoding.loop import pick, record_steps, repeat_rows, take_rows
from kseq.decoding.strategy import Step, Strategy, forbidding, is_finite_number

MAX_WIDTH = 10_000


class _Hypotheses(NamedTuple):
    finished: Tensor  # [batch, n_best]: scores over the length penalty, best first
    live: Tensor  # [batch, width]: log probabilities, best first
    tokens: Tensor  # [batch * width]: the live ones' latest
    state: Any  # Each [batch * width, ...]


@arguments.register
@dataclasses.dataclass(frozen=True)
class Beam(Strategy):
    """Beam search, with finished hypotheses kept apart from the `width` live ones.

    A hypothesis finishes when its end mark is among the step's `width` best candidates. The search stops
    once no live hypothesis could still win, so a row's result does not depend on the rest of the batch.

    Args:
        width: How many unfinished hypotheses to keep.
        length_penalty: Hypotheses rank by log probability / ((5 + length) / 6) ** length_penalty
            (Wu et al., 2016). The length counts the end mark. 0 ranks by probability alone.
        n_best: Above 1, results gain an axis after the batch, best first. Where there are too few
            sentences to fill it, the rest are zeros, with a score of minus infinity.
    """

    width: int = 4
    length_penalty: float = 0.6
    n_best: int = 1

    def __post_init__(self) -> None:
        if arguments.positive_integer("width", self.width) > MAX_WIDTH:
            raise ValueError(f"`width` can be at most {MAX_WIDTH:,}. Received: width={self.width}")
        if arguments.positive_integer("n_best", self.n_best) > self.width:
            raise ValueError(
                f"`n_best` can be at most the beam's `width`, {self.width}. Received: n_best={self.n_best}"
            )
        if not is_finite_number(self.length_penalty) or self.length_penalty < 0:
            raise ValueError(
                f"`length_penalty` must be 0 or more. Received: length_penalty={self.length_penalty!r}"
            )

    @property
    def copies(self) -> int:
        return int(self.width)

    def _search(
        self, step: Step, tokens: Tensor, state: Any, max_length: int, end: int | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        width, n_best, batch = self.copies, int(self.n_best), ops.shape(tokens)[0]
        first_rows = ops.expand_dims(ops.arange(batch, dtype="int32"), 1) * width
        longest = self.discount(float(max_length))

        def advance(t: Tensor, old: _Hypotheses) -> tuple[_Hypotheses, Tensor]:
            log_probabilities, state = step(old.tokens, old.state)
            size = log_probabilities.shape[1]
            totals = ops.reshape(old.live, (-1, 1)) + log_probabilities  # [batch * width, vocabulary]
            ending = ops.full_like(old.live, -np.inf)
            if end is not None:
                ending = ops.reshape(totals[:, end], (-1, width))
                totals = totals + forbidding(end, size)
            live, chosen = ops.top_k(ops.reshape(totals, (-1, width * size)), width)
            parents = chosen // size
            tokens = chosen - parents * size
            bar = ops.top_k(ops.concatenate([live, ending], 1), width)[0][:, -1:]
            ending = ops.where(ending >= bar, ending * self.discount(ops.cast(t + 1, "float32")), -np.inf)
            finished, origins = ops.top_k(ops.concatenate([old.finished, ending], 1), n_best)
            # Slots hold the finished hypotheses, then the live ones. Each notes its last slot and its token.
            marks = ops.cast(origins >= n_best, "int32") * (end or 0)
            record = ops.concatenate([origins, parents + n_best, marks, tokens], 1)
            state = take_rows(state, ops.reshape(first_rows + parents, (-1,)))
            return _Hypotheses(finished, live, ops.reshape(tokens, (-1,)), state), ops.reshape(record, (-1,))

        def unfinished(now: _Hypotheses) -> Tensor:
            return ops.any(now.live[:, :1] * longest > now.finished[:, -1:])

        only_first = ops.convert_to_tensor(np.where(np.arange(width), -np.inf, 0), "float32")
        start = _Hypotheses(
            ops.full((batch, n_best), -np.inf, "float32"),
            ops.zeros((batch, 1), "float32") + only_first,
            *repeat_rows((tokens, state), width),
        )
        slots = n_best + width
        blank = ops.zeros((batch * 2 * slots,), "int32")
        steps, last, records = record_steps(advance, unfinished, start, blank, max_length, max_length)
        scores, winners = ops.top_k(ops.concatenate([last.finished, last.live * longest], 1), n_best)
        tokens = _trace_back(records, steps, winners, slots)
        tokens = tokens * ops.cast(ops.expand_dims(scores, 2) > -np.inf, "int32")
        return (tokens, scores) if n_best > 1 else (tokens[:, 0], scores[:, 0])

    def discount(self, length: Tensor) -> Tensor:
        """What the log probability of `length` tokens is multiplied by, to give their score."""
        return (6 / (5 + length)) ** float(self.length_penalty) if self.length_penalty else 1.0


def _trace_back(records: Tensor, steps: Tensor, winners: Tensor, slots: int) -> Tensor:
    """The tokens, [batch, n_best, max_length], of the hypotheses that ended in the slots `winners`."""
    max_length, n_best = records.shape[0], winners.shape[1]

    def back(i: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
        record = ops.reshape(ops.take(records, steps - 1 - i, axis=0), (-1, 2 * slots))
        return pick(record, slot), ops.reshape(pick(record, slot + slots), (-1,))

    blank = ops.reshape(ops.zeros_like(winners), (-1,))
    _, _, backwards = record_steps(back, lambda _: True, winners, blank, steps, max_length)
    # Past `steps` the index is negative, and counts from the end, where the zeros are.
    forwards = ops.take(backwards, steps - 1 - ops.arange(max_length, dtype="int32"), axis=0)
    return ops.reshape(ops.transpose(forwards), (-1, n_best, max_length))
