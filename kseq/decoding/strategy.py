"""What the decoding strategies share: the token ids, the checks, and the step that they search over."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Tensor
from kseq.decoding.loop import pick, record_steps

PAD, UNKNOWN, END = 0, 1, 2
MAX_LENGTH = 1_000_000

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]
# choose(t, log_probabilities [batch, vocabulary]) -> ids [batch, 1]
Choose = Callable[[Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Strategy:
    """The base of `Greedy`, `Sample` and `Beam`."""

    @property
    def copies(self) -> int:
        """How many rows `step` sees for each row of the batch. They lie next to each other."""
        return 1

    def decode(
        self,
        step: Step,
        state: Any,
        max_length: int,
        *,
        start: Any = END,
        end: int | None = END,
        prefix: Tensor | None = None,
        forbidden: Sequence[int] = (),
        noise: Tensor | None = None,
        return_scores: bool = False,
    ) -> Any:
        """Generates int32 tokens of shape (batch, max_length), with zeros after the end mark.

        Args:
            step: `step(tokens, state) -> (logits, state)`, in Keras operations, for tokens of shape (rows,)
                and logits of shape (rows, vocabulary). Id 0 pads, so it is never chosen.
            state: Any tree of tensors with the batch as their first axis. A beam repeats and reorders their
                rows, so whatever differs from row to row belongs here.
            max_length: The most tokens in a row, the end mark included.
            start: The tokens that the first step reads: one id, or one for each row.
            end: The id that ends a row, or None for rows that always have `max_length` tokens.
            prefix: Padded rows of the tokens that the results start with. They count in the scores.
                An end mark among them is skipped.
            forbidden: Ids that are never chosen, though a prefix may hold them.
            noise: For `Sample`: uniform numbers of shape (batch, max_length), in place of its own.
            return_scores: Also return each row's natural log probability, over a beam's length penalty.
        """
        max_length = checked_length(max_length)
        if end is not None:
            arguments.positive_integer("end", end)
        leaves = [ops.convert_to_tensor(leaf) for leaf in keras.tree.flatten(state) if leaf is not None]
        tokens = ops.cast(ops.convert_to_tensor(start), "int32")
        if any(not len(leaf.shape) for leaf in leaves) or not (leaves or len(tokens.shape)):
            raise ValueError(
                "Every tensor in `state` must have the batch as its first axis. With no state, pass `start` "
                f"with one id for each row. Received state shapes {[tuple(leaf.shape) for leaf in leaves]}."
            )
        if leaves:
            tokens = tokens + ops.zeros(ops.shape(leaves[0])[:1], "int32")
        step = _constrained(_normalized(step, state, end), forbidden, prefix is not None)
        if prefix is not None:
            prefix = ops.pad(
                ops.cast(ops.convert_to_tensor(prefix), "int32"), ((0, 0), (0, 1))
            )  # Never empty
            prefix = ops.where(ops.equal(prefix, end or PAD), PAD, prefix)
            leaves += [prefix, ops.cumsum(ops.cast(ops.not_equal(prefix, PAD), "int32"), 1)]
        result = self._search(step, tokens, leaves, max_length, end, noise)
        return result if return_scores else result[0]

    def _search(
        self, step: Step, tokens: Tensor, state: Any, max_length: int, end: int | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The tokens and their scores, from a `step` that gives log probabilities."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


def follow(
    choose: Choose, step: Step, tokens: Tensor, state: Any, max_length: int, end: int | None
) -> tuple[Tensor, Tensor]:
    """The search that keeps one hypothesis for each row, and extends it with what `choose` gives."""

    def advance(t: Tensor, carry: tuple) -> tuple[tuple, Tensor]:
        ended, score, tokens, state = carry
        log_probabilities, state = step(tokens, state)
        chosen = choose(t, log_probabilities)
        score = score + ops.where(ended, 0.0, ops.reshape(pick(log_probabilities, chosen), (-1,)))
        tokens = ops.reshape(chosen, (-1,))
        record = ops.where(ended, PAD, tokens)
        return (ended if end is None else ended | ops.equal(tokens, end), score, tokens, state), record

    blank = ops.zeros_like(tokens)
    carry = blank > 0, ops.cast(blank, "float32"), tokens, state
    _, carry, records = record_steps(advance, lambda c: ops.any(~c[0]), carry, blank, max_length, max_length)
    return ops.transpose(records), carry[1]


def checked_length(max_length: Any) -> int:
    if arguments.positive_integer("max_length", max_length) > MAX_LENGTH:
        raise ValueError(f"`max_length` can be at most {MAX_LENGTH:,}. Received: max_length={max_length}")
    return int(max_length)


def is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def checked_ids(forbidden: Any, size: int) -> tuple[int, ...]:
    """The ids in order, each once."""
    ids: list[Any] = list(forbidden) if np.iterable(forbidden) and not isinstance(forbidden, str) else [None]
    if not all(isinstance(each, numbers.Integral) and 0 <= int(each) < size for each in ids):
        raise ValueError(
            f"`forbidden` must be a list of ids from 0 to {size - 1}, such as [1] for the unknown word. "
            f"Received: forbidden={forbidden!r}"
        )
    if len({PAD, *ids}) == size:
        raise ValueError("`forbidden` holds every id, so nothing could be generated. Leave one out.")
    return tuple(sorted(set(map(int, ids))))


def forbidding(ids: int | Sequence[int], size: int) -> Tensor:
    """What to add to scores over a vocabulary of `size`, so that these ids have probability zero."""
    return ops.convert_to_tensor(np.where(np.isin(np.arange(size), ids), -np.inf, 0).astype("float32"))


def restricted(scores: Tensor, forbidden: Sequence[int], forced: Tensor | None) -> Tensor:
    """Leaves a row only its `forced` id, [rows, 1], or where that is 0, all but the `forbidden`."""
    size = scores.shape[1]
    free = scores + forbidding(checked_ids(forbidden, size), size) if len(forbidden) else scores
    if forced is None:
        return free
    only = ops.where(ops.equal(forced, np.arange(size, dtype="int32")), scores, -np.inf)
    return ops.where(ops.equal(forced, PAD), free, only)


def _constrained(step: Step, forbidden: Sequence[int], has_prefix: bool) -> Step:
    """With a prefix, the last two states are its tokens, and in how many steps each of them is due."""

    def constrained(tokens: Tensor, leaves: Any) -> tuple[Tensor, Any]:
        if not has_prefix:
            scores, leaves = step(tokens, leaves)
            return restricted(scores, forbidden, None), leaves
        *leaves, prefix, due = leaves
        scores, leaves = step(tokens, leaves)
        forced = ops.sum(prefix * ops.cast(ops.equal(due, 1), "int32"), 1, keepdims=True)
        return restricted(scores, forbidden, forced), [*leaves, prefix, due - 1]

    return constrained


def _normalized(step: Step, like: Any, end: int | None) -> Step:
    """`step` on a flat list of states, giving float32 log probabilities in which padding is impossible."""

    def normalized(tokens: Tensor, leaves: Any) -> tuple[Tensor, Any]:
        rest = iter(leaves)
        state = [None if leaf is None else next(rest) for leaf in keras.tree.flatten(like)]
        logits, state = step(tokens, keras.tree.pack_sequence_as(like, state))
        logits = ops.cast(logits, "float32")
        if len(logits.shape) != 2 or (logits.shape[1] or 0) <= (end or 1):
            raise ValueError(
                "`step` must return logits of shape (rows, vocabulary), with a fixed vocabulary that holds "
                f"the padding (0) and the end mark ({end}). Received shape {tuple(logits.shape)}."
            )
        new = [leaf for leaf in keras.tree.flatten(state) if leaf is not None]
        if len(new) != len(leaves):
            raise ValueError(f"`step` was given {len(leaves)} state tensor(s), but returned {len(new)}.")
        new = [ops.cast(value, old.dtype) for value, old in zip(new, leaves, strict=True)]
        return ops.log_softmax(logits + forbidding(PAD, logits.shape[1])), new

    return normalized
