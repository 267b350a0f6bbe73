"""The options of `generate`, against a search through every sentence."""

import keras
import numpy as np
import pytest
from keras import ops
from tiny_models import SOURCE, every_sentence, language_model, translator

import kseq

PREFIXES = [[4, 1], [2], [0, 3, 2]]


def test_a_wide_beam_finds_the_best_sentence_that_is_allowed():
    model, sentences = translator(), every_sentence(4)
    found, scores = model.generate(
        SOURCE, 4, kseq.Beam(40, length_penalty=0), prefix=PREFIXES, forbidden=[1, 4], return_scores=True
    )
    for source, prefix, row, score in zip(SOURCE, PREFIXES, found, scores, strict=True):
        prefix = [token for token in prefix if token not in (0, 2)]
        starts, rests = np.split(sentences, [len(prefix)], 1)
        allowed = sentences[(starts == prefix).all(1) & ~np.isin(rests, [1, 4]).any(1)]
        wanted = np.asarray(model.log_probability([source] * len(allowed), allowed))
        assert (row.tolist(), score) == (allowed[wanted.argmax()].tolist(), pytest.approx(wanted.max(), 1e-5))


@pytest.mark.parametrize("strategy", [kseq.Greedy(), kseq.Sample(3.0, top_k=2, seed=0)])
def test_the_scores_stay_the_model_s_own(strategy):
    model, source = translator(), np.tile(SOURCE, (20, 1))
    found, scores = model.generate(source, 6, strategy, prefix=[[4]] * 60, forbidden=[4], return_scores=True)
    assert (found[:, 0] == 4).all() and (found[:, 1:] != 4).all()
    np.testing.assert_allclose(scores, model.log_probability(source, found), 1e-5)


def test_forbidding_the_end_mark_fills_every_row():
    assert language_model().generate([[3], [1]], 9, forbidden=[2]).min() > 0


def test_batch_size_bounds_the_rows_at_once_and_changes_no_result(monkeypatch):
    model, source, sample = translator(), np.tile(SOURCE, (3, 1))[:7], kseq.Sample(seed=1)
    wanted, sizes, predict = model.generate(source, 5, sample), [], keras.Model.predict_on_batch
    monkeypatch.setattr(
        keras.Model, "predict_on_batch", lambda m, x: sizes.append(len(x[0])) or predict(m, x)
    )
    np.testing.assert_array_equal(model.generate(source, 5, sample, batch_size=3), wanted)
    assert sizes == [3, 3, 3]


def test_generate_follows_a_model_that_was_changed_and_compiled_again():
    model = language_model(head_units=4)
    before = model.generate([[3]], 4, return_scores=True)[1]
    head = model.decoder.head[0]
    head.enable_lora(2)
    head.lora_kernel_b.assign(head.lora_kernel_b + 1)
    model.compile()
    found, scores = model.generate([[3]], 4, return_scores=True)
    wanted = model.log_probability(np.c_[[3], found]) - model.log_probability([[3]])
    assert scores == pytest.approx(wanted.numpy(), 1e-4) and abs(scores - before) > 0.01


@pytest.mark.parametrize(("top_p", "size", "kept"), [(0.5, 4, 2), (0.3, 10, 3), (0.7, 10, 7), (0.51, 4, 3)])
def test_top_p_keeps_the_fewest_tokens_that_hold_its_share(top_p, size, kept):
    drawn = kseq.Sample(top_p=top_p, seed=0).decode(
        lambda _, state: (state, state), ops.zeros((500, size + 1)), 1
    )
    assert len(np.unique(drawn)) == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forbidden": [5]}, "ids from 0 to 4"),
        ({"forbidden": 1}, "a list of ids"),
        ({"forbidden": [1, 2, 3, 4]}, "every id"),
        ({"prefix": [[3]]}, "same number of rows"),
        ({"prefix": [[3] * 5] * 3}, "has 5 tokens"),
        ({"prefix": [[7]] * 3}, "`prefix` has the id 7"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        translator().generate(SOURCE, 4, **options)
