"""Whether an exported generator decoded as the model does.

Rounding can tip a near tie, after which two right decoders write different sentences. So where the tokens
differ, the model itself judges the file's.
"""

from typing import Any

import numpy as np
from keras import ops

from kseq.decoding import END, PAD, Beam, Sample
from kseq.decoding.strategy import restricted
from kseq.models.inputs import PREFIX


def error(generator: Any, inputs: dict[str, Any], expected: dict[str, Any], actual: dict[str, Any]) -> float:
    """Zero for equal outputs, and infinite for tokens that no decoder could have given."""
    if any(actual[name].shape != value.shape for name, value in expected.items()):
        return np.inf
    wanted, given = expected["output_0"], actual["output_0"]
    same = (wanted == given).all(-1)
    errors = [
        _difference(expected[name][same], actual[name][same]) for name in expected.keys() - {"output_0"}
    ]
    for place in zip(*np.nonzero(~same), strict=True):
        row = {name: value[place[0] : place[0] + 1] for name, value in inputs.items()}
        errors.append(_disagreement(generator, row, wanted[place], given[place]))
    return float(np.max(errors, initial=0))


def _difference(expected: np.ndarray, actual: np.ndarray) -> float:
    finite = np.isfinite(expected)
    return np.max(np.abs(expected[finite] - actual[finite]) / np.abs(expected[finite]).clip(1), initial=0)


def _disagreement(generator: Any, row: dict[str, Any], wanted: np.ndarray, given: np.ndarray) -> float:
    model, strategy = generator.model, generator.strategy
    length = np.append(np.flatnonzero(given == END) + 1, len(given))[0]
    tokens = given[:length]
    if (
        not wanted.any()
        or given[length:].any()
        or (tokens <= PAD).any()
        or (tokens >= model.target.size).any()
    ):
        return np.inf
    scores = _log_probabilities(generator, row, tokens)
    if not np.isfinite(scores[np.arange(length), tokens]).all():
        return np.inf
    if isinstance(strategy, Sample):
        return strategy.deviation(ops.convert_to_tensor(scores), tokens, row["noise"][0, :length]).max()
    chosen = scores[np.arange(length), tokens]
    if not isinstance(strategy, Beam):
        return _difference(scores.max(1), chosen)
    wanted = wanted[wanted != PAD]
    best = _log_probabilities(generator, row, wanted)[np.arange(len(wanted)), wanted]
    return _difference(*(np.array([s.sum() * strategy.discount(len(s))]) for s in (best, chosen)))


def _log_probabilities(generator: Any, row: dict[str, Any], tokens: np.ndarray) -> np.ndarray:
    """The distribution that each of `tokens` was chosen from, [length, vocabulary]."""
    model = generator.model
    start, context = model.begin({i.name: i.tamed(row[i.name]) for i in model.generator_inputs})
    previous = ops.convert_to_tensor(np.r_[np.asarray(start), tokens[:-1]][None], "int32")
    features = model.decoder.read(previous, previous > PAD, context).features[0]
    scores = np.asarray(ops.log_softmax(model.decoder.logits(features)), "float32")
    scores = np.pad(scores, ((0, 0), (1, 0)), constant_values=-np.inf)
    prefix = model.target.tamed(row[PREFIX][~np.isin(row[PREFIX], (PAD, END))]) if PREFIX in row else []
    forced = np.r_[np.asarray(prefix, "int32"), np.zeros_like(tokens)][: len(tokens), None]
    return np.asarray(restricted(scores, generator.forbidden, ops.convert_to_tensor(forced)))
