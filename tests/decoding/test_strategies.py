"""The strategies on a step function that is small enough to check by brute force."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from scipy.special import log_softmax, softmax

import kseq

SIZE = 5
# The logits depend on the last two tokens, so a beam that mixes up its states goes wrong.
TABLE = np.random.default_rng(3).normal(0, 1.5, (SIZE * SIZE, SIZE)).astype("float32")
BEFORE = np.arange(SIZE, dtype="int32")


def step(tokens, state):
    return ops.take(TABLE, state["before"] * SIZE + tokens, axis=0), {"before": tokens, "unused": None}


def decode(strategy, max_length, before=BEFORE, **options):
    def run(before):
        state = {"before": before, "unused": None}
        return strategy.decode(step, state, max_length, return_scores=True, **options)

    compiled = tf.function(run, input_signature=[tf.TensorSpec([None], "int32")], autograph=False)
    return [value.numpy() for value in compiled(before)]


def next_scores(before, last):
    return np.r_[-np.inf, log_softmax(TABLE[before * SIZE + last, 1:].astype("float64"))]


def score(before, sentence):
    history = [before, 2, *sentence]
    return sum(next_scores(*history[t : t + 2])[token] for t, token in enumerate(sentence))


def sentences(max_length):
    for length in range(max_length + 1):
        for words in itertools.product([1, 3, 4], repeat=length):
            yield words if length == max_length else (*words, 2)


def unpadded(row):
    return tuple(np.trim_zeros(row, "b"))


@pytest.mark.parametrize(
    "strategy", [kseq.Greedy(), kseq.Beam(1, 0), kseq.Sample(top_k=1), kseq.Sample(1e-40)]
)
def test_the_narrowest_searches_take_the_most_probable_token(strategy):
    tokens, scores = decode(strategy, 7)
    for before, row, found in zip(BEFORE, tokens, scores, strict=True):
        history = [before, 2]
        while len(history) == 2 or (len(history) < 9 and history[-1] != 2):
            history.append(next_scores(*history[-2:]).argmax())
        assert unpadded(row) == tuple(history[2:])
        assert found == pytest.approx(score(before, history[2:]), abs=1e-5)


@pytest.mark.parametrize("penalty", [0, 0.6, 2])
def test_a_wide_beam_returns_the_best_sentences_in_order(penalty):
    tokens, scores = decode(kseq.Beam(121, penalty, n_best=6), 4)
    for before in BEFORE:
        ranks = {s: score(before, s) / ((5 + len(s)) / 6) ** penalty for s in sentences(4)}
        best = sorted(ranks, key=ranks.get, reverse=True)[:6]
        assert [unpadded(row) for row in tokens[before]] == best
        np.testing.assert_allclose(scores[before], [ranks[s] for s in best], atol=1e-5)


def test_a_beam_with_too_few_sentences_leaves_the_rest_empty():
    tokens, scores = decode(kseq.Beam(6, n_best=6), 1)
    assert (np.sort(tokens[:, :, 0]) == [0, 0, 1, 2, 3, 4]).all()
    assert np.isfinite(scores[:, :4]).all() and (scores[:, 4:] == -np.inf).all()


def test_a_beams_row_does_not_depend_on_the_batch():
    together = decode(kseq.Beam(2, 1.0), 12)[0]
    state = {"before": BEFORE[3:4], "unused": None}
    np.testing.assert_array_equal(kseq.Beam(2, 1.0).decode(step, state, 12)[0], together[3])


def test_sample_frequencies_match_the_probabilities():
    count = 40_000
    tokens, scores = decode(kseq.Sample(seed=0), 3, np.ones(count, "int32"))
    rows, first, counts = np.unique(tokens, axis=0, return_index=True, return_counts=True)
    seen = dict(zip(map(unpadded, rows), counts, strict=True))
    assert set(seen) <= set(sentences(3))
    for sentence in sentences(3):
        expected = np.exp(score(1, sentence)) * count
        assert abs(seen.get(sentence, 0) - expected) < 4 * np.sqrt(expected) + 1
    np.testing.assert_allclose(scores[first], [score(1, unpadded(row)) for row in rows], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 0.5}, [1, 2, 3, 4]),
        ({"temperature": 1e35}, [1, 2, 3, 4]),
        ({"top_k": 2}, [2, 4]),
        ({"top_k": 99}, [1, 2, 3, 4]),
        ({"top_p": 0.75}, [1, 2, 4]),
        ({"top_p": 1e-9}, [4]),
        ({"top_k": 3, "top_p": 0.75}, [2, 4]),
    ],
)
def test_sample_shapes_the_distribution(options, kept):
    logits = np.log([9.0, 0.2, 0.3, 0.1, 0.4]).astype("float32")
    noise = np.linspace(0, 1, 2001)[:, None]  # With both ends, which must not give an excluded token.
    tokens = kseq.Sample(**options).decode(lambda _, s: (s, s), np.tile(logits, (2001, 1)), 1, noise=noise)
    expected = np.zeros(SIZE)
    expected[kept] = softmax(logits[kept] / options.get("temperature", 1))
    assert set(np.unique(tokens)) == set(kept)
    np.testing.assert_allclose(np.bincount(np.ravel(tokens), minlength=SIZE) / 2001, expected, atol=1e-3)


def test_a_seed_repeats_the_draw():
    def draw(seed):
        state = {"before": BEFORE, "unused": None}
        return np.asarray(kseq.Sample(seed=seed).decode(step, state, 6, end=None))

    assert (draw(1) == draw(1)).all() and (draw(1) != draw(2)).any() and (draw(None) != draw(None)).any()


@pytest.mark.parametrize("strategy", [kseq.Greedy(), kseq.Sample(seed=0), kseq.Beam(3)])
def test_long_rows_cross_the_nested_buffers(strategy):
    tokens, scores = decode(strategy, 150, end=None)
    assert tokens.shape == (SIZE, 150) and tokens.all()
    penalty = (155 / 6) ** getattr(strategy, "length_penalty", 0)
    np.testing.assert_allclose(scores * penalty, list(map(score, BEFORE, tokens)), rtol=1e-5)


@pytest.mark.parametrize("strategy", [kseq.Greedy(), kseq.Sample(), kseq.Beam(2)])
def test_decoding_stops_when_every_row_has_ended(strategy):
    calls = []

    def countdown(tokens, left):
        calls.append(tokens)
        return 200 * ops.one_hot(ops.where(left > 0, 3, 2), SIZE), left - 1

    tokens = strategy.decode(countdown, np.array([2, 0]), 5000)
    assert [unpadded(row) for row in np.asarray(tokens)] == [(3, 3, 2), (2,)]
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: kseq.Sample(temperature=0), "Greedy"),
        (lambda: kseq.Sample(temperature=-1), "temperature"),
        (lambda: kseq.Sample(temperature=np.nan), "temperature"),
        (lambda: kseq.Sample(top_k=0), "top_k"),
        (lambda: kseq.Sample(top_p=1.5), "top_p"),
        (lambda: kseq.Beam(0), "width"),
        (lambda: kseq.Beam(10**6), "at most 10,000"),
        (lambda: kseq.Beam(2, n_best=3), "n_best"),
        (lambda: kseq.Beam(2, -1), "length_penalty"),
        (lambda: kseq.Greedy().decode(step, BEFORE, 0), "max_length"),
        (lambda: kseq.Greedy().decode(step, None, 3), "`start`"),
        (lambda: kseq.Greedy().decode(lambda t, s: (s, s), BEFORE, 3), "logits of shape"),
        (lambda: kseq.Sample().decode(step, BEFORE, 3, noise=np.zeros((5, 2))), "`noise` must have shape"),
    ],
)
def test_bad_arguments_name_the_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_strategies_are_saved_by_keras():
    for strategy in kseq.Greedy(), kseq.Sample(0.5, 3, 0.9, 7), kseq.Beam(5, 0.1, 2):
        assert (
            keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(strategy)) == strategy
        )
