"""A language model that carries its state through a running text."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tiny_models import LINES, language_model, scrambled

import kseq

IDS = np.random.default_rng(0).integers(1, 5, 1100)


def perplexity(model, *rows):
    """Each row is read whole."""
    return np.exp(-np.sum(model.log_probability(list(rows))) / sum(map(len, rows)))


@pytest.mark.parametrize("length", [1, 512, 1100])
def test_a_corpus_scores_as_one_long_row(length):
    model = language_model(cell="lstm", num_layers=2)
    model.compile()
    for _ in range(2):
        found = model.evaluate(kseq.Corpus(IDS[:length]), return_dict=True, verbose=0)
        assert found["perplexity"] == pytest.approx(perplexity(model, IDS[:length]), 1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_training_carries_each_part_s_state_and_starts_each_epoch_afresh(jit_compile):
    model = language_model()
    model.compile(keras.optimizers.SGD(0.0), jit_compile=jit_compile)
    for rows in 3, 2:
        corpus, held_out = kseq.Corpus(IDS[:50], 4), kseq.Corpus(IDS[50:90])
        history = model.fit(corpus, batch_size=rows, epochs=2, validation_data=held_out, verbose=0).history
        assert history["perplexity"] == pytest.approx(
            [perplexity(model, *np.array_split(IDS[:50], rows))] * 2, 1e-5
        )
        assert history["val_perplexity"] == pytest.approx([perplexity(model, IDS[50:90])] * 2, 1e-5)


def test_the_gradient_stops_at_a_window_s_start():
    """By hand, with the cell stepped one token at a time."""
    model, twin, ids = language_model(), language_model(), IDS[:6]
    model.compile(keras.optimizers.SGD(0.5))
    model.fit(kseq.Corpus(ids, 3), batch_size=1, verbose=0)
    decoder, state = twin.decoder, [tf.zeros((1, 4))]
    for window in np.split(np.c_[np.r_[2, ids[:-1]], ids], 2):
        with tf.GradientTape() as tape:
            loss = 0
            for previous, token in window:
                output, state = decoder.recurrent[0].cell(decoder.embedding(np.array([previous])), state)
                loss -= tf.nn.log_softmax(decoder.logits(output))[0, token - 1] / 3
        keras.optimizers.SGD(0.5).apply(tape.gradient(loss, twin.trainable_weights), twin.trainable_weights)
    for found, wanted in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_lines_rows_and_one_text_are_the_ids_that_they_spell():
    vocabulary = kseq.Vocabulary.subwords(LINES, 290)
    model = scrambled(kseq.LanguageModel(vocabulary, 4))
    model.compile()
    rows, text = vocabulary.encode(LINES), "\n".join(LINES)
    for data, ids in (
        (LINES, rows[rows > 0]),
        (rows, rows[rows > 0]),
        (text, vocabulary.encode(text, False)[0]),
    ):
        assert model.evaluate(kseq.Corpus(data), verbose=0)[1] == pytest.approx(perplexity(model, ids), 1e-5)


def test_a_callback_may_score_a_corpus():
    model, corpus, scores = kseq.LanguageModel(5, 4), kseq.Corpus(IDS[:30]), []
    model.adapt(corpus)
    model.compile()
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: scores.append(model.evaluate(corpus, verbose=0))
    )
    model.fit([IDS[:9]], epochs=2, callbacks=[score], verbose=0)
    assert scores[1][1] == pytest.approx(perplexity(model, IDS[:30]), 1e-5)


def test_the_carried_state_is_not_saved(tmp_path):
    model = language_model()
    model.compile()
    before = len(model.variables)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    model.fit(kseq.Corpus(IDS[:40], 5), batch_size=2, callbacks=[checkpoint], verbose=0)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(model.variables) == len(loaded.variables) == before
    assert perplexity(loaded, IDS[:9]) == perplexity(model, IDS[:9])


@pytest.mark.parametrize(
    ("options", "data", "arguments", "message"),
    [
        ({}, IDS[:5], {}, "5 tokens, too few for a batch of 32"),
        ({}, [], {}, "0 tokens"),
        ({}, [3, 9], {}, "the id 9"),
        ({}, "text", {}, "no vocabulary"),
        ({}, IDS, {"validation_split": 0.1}, "hold out the end"),
        ({"condition_dim": 2}, IDS, {}, "no conditions"),
    ],
)
def test_bad_input(options, data, arguments, message):
    model = language_model(**options)
    model.compile()
    with pytest.raises(ValueError, match=message):
        model.fit(kseq.Corpus(data), **arguments)
