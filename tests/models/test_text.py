"""Subwords, and text in the forms in which users hold it."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny_models import LINES, scrambled

import kseq
from kseq import export

SUBWORDS = kseq.Vocabulary.subwords([*LINES, "déjà vu\n\tl'été"] * 3, 300)
WORDS = kseq.Vocabulary(keras.layers.TextVectorization(vocabulary=["to", "be", "not"]))
BOTH = pytest.mark.parametrize("vocabulary", [SUBWORDS, WORDS], ids=["subwords", "words"])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text() | st.text(" \t\r\n\0▁tobe<>[]/s"))
@example("  to  be ▁ <s></s> <unk> [END] <0x41> \ufeff e\u0301 ﬁ \ufffd ")
def test_any_text_decodes_to_itself(text):
    ids = SUBWORDS.encode([text])
    assert SUBWORDS.decode(ids) == [text]
    assert (ids[0, :-1] > 2).all() and ids[0, -1] == 2


@pytest.mark.parametrize("texts", [["anna", "bob"], ["你好世界" * 200] * 30 + ["a b"]])
def test_a_space_survives_however_rare_it_was(texts):
    vocabulary = kseq.Vocabulary.subwords(tf.data.Dataset.from_tensor_slices(texts).batch(8), 300)
    assert vocabulary.decode(vocabulary.encode([" a  b "])) == [" a  b "]


def test_a_bare_column_validates_and_a_ragged_tensor_holds_ids():
    model, column = scrambled(kseq.LanguageModel(WORDS, 4)), pd.Series(LINES)
    model.compile(keras.optimizers.SGD(0.0))
    history = model.fit(column, validation_data=column, sample_weight=[2, 2, 2, 2], verbose=0).history
    assert history["loss"][0] == pytest.approx(2 * history["val_loss"][0], 1e-5)
    rows = [[3, 2], [4, 5, 2]]
    np.testing.assert_array_equal(
        model.log_probability(tf.ragged.constant(rows)), model.log_probability(rows)
    )
    with pytest.raises(ValueError, match="Join the words"):
        model.log_probability([["to", "be"], ["not"]])


def test_a_long_text_without_spaces_is_learned_from():
    assert kseq.Vocabulary.subwords(["xy" * 70_000], 270).encode("xy" * 8).size < 4


def test_common_words_become_one_piece():
    assert len(SUBWORDS) <= 300
    assert [SUBWORDS.tokens[piece] for piece in SUBWORDS.encode(" be")[0]] == [" be", "[END]"]


@pytest.mark.parametrize(
    ("texts", "size", "message"),
    [
        ([" "], 300, "no text"),
        (LINES, 100, "above 259"),
        (LINES, 262, r"at least \d+"),
        (["a", None], 300, "Row 1"),
    ],
)
def test_subwords_that_cannot_be_learned(texts, size, message):
    with pytest.raises(ValueError, match=message):
        kseq.Vocabulary.subwords(texts, size)


@BOTH
def test_every_holder_of_text_gives_the_same_result(vocabulary):
    model = scrambled(kseq.EncoderDecoder(vocabulary, vocabulary, 4))
    scores, found = model.log_probability(LINES, LINES), model.generate(LINES, 3)
    column = pd.Series(LINES, index=[7, 3, 9, 1])
    for texts in column, column.astype("string"), column.to_frame(), np.array(LINES), tf.constant(LINES):
        np.testing.assert_array_equal(model.log_probability(texts, texts), scores)
        assert model.generate(texts, 3) == found
    ids = pd.Series([np.trim_zeros(row) for row in vocabulary.encode(LINES)])
    np.testing.assert_array_equal(model.log_probability(ids, ids), scores)
    with pytest.raises(ValueError, match=r"Row 0 of `source` is .*dropna"):
        model.generate(pd.Series([None, "to be"]))


@BOTH
def test_text_in_tf_data(vocabulary):
    model, weights = (
        scrambled(kseq.EncoderDecoder(vocabulary, vocabulary, 4)),
        np.arange(4.0, dtype="float32"),
    )
    model.compile(keras.optimizers.SGD(0.0), jit_compile=True)
    targets, dataset = LINES[::-1], tf.data.Dataset.from_tensor_slices
    wanted = model.evaluate(LINES, targets, verbose=0)
    for data in (LINES, targets), {"source": LINES, "target": vocabulary.encode(targets)}:
        batches = dataset(data).batch(4)
        history = model.fit(batches, validation_data=batches, shuffle=False, verbose=0).history
        assert [*history["loss"], *history["val_perplexity"]] == pytest.approx(wanted, 1e-5)
    assert model.evaluate(dataset((LINES, targets, weights)).batch(4), verbose=0) == pytest.approx(
        model.evaluate(LINES, targets, sample_weight=weights, verbose=0), 1e-5
    )
    with pytest.raises(ValueError, match="Batch it"):
        model.fit(dataset((LINES, targets)))


@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
def test_a_saved_model_and_an_exported_file_turn_text_into_text(suffix, tmp_path):
    model, path = scrambled(kseq.EncoderDecoder(WORDS, SUBWORDS, 4)), tmp_path / f"model.{suffix}"
    options = {"max_length": 6, "strategy": kseq.Beam(2), "forbidden": range(3, 259)}
    prefixes = ["to be", "", "é", ""]
    wanted = model.generate(LINES, prefix=prefixes, **options)
    assert all(map(str.startswith, wanted, prefixes))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    getattr(export, f"to_{suffix}")(loaded.generator(prefix=True, **options), path)
    run = export.load(path)
    assert run.generate(LINES * 9, prefix=prefixes * 9) == wanted * 9
    assert run.generate(LINES) == model.generate(LINES, **options)


def test_an_exported_language_model_samples_text(tmp_path):
    model = scrambled(kseq.LanguageModel(WORDS, 4))
    export.to_tflite(model.generator(9, kseq.Sample()), tmp_path / "sample.tflite")
    run = export.load(tmp_path / "sample.tflite")
    noise = np.random.default_rng(3).random((2, 9), "float32")
    wanted = WORDS.decode(model.generator(9, kseq.Sample())((WORDS.encode(["", "to"], end=False), noise)))
    assert run.generate(["", "to"], seed=3) == wanted
    export.to_tflite(model, tmp_path / "scores.tflite")
    with pytest.raises(ValueError, match="does not generate text"):
        export.load(tmp_path / "scores.tflite").generate(["to"])
