import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from support import MinimalGatedUnit
from tiny_models import CONDITION, TARGET, every_sentence, language_model

import kseq


class UnregisteredCell(MinimalGatedUnit):
    pass


def test_log_probability_matches_pytorch():
    model = language_model(cell="lstm", tie_embeddings=True)
    gates, lstm = (
        model.decoder.recurrent[0].cell.get_gate_weights(),
        torch.nn.LSTM(4, 4).requires_grad_(False),
    )
    kernel = torch.tensor(np.concatenate([gates[f"W_{gate}"] for gate in "ufco"]))
    lstm.weight_hh_l0[:], lstm.weight_ih_l0[:], lstm.bias_hh_l0[:] = kernel[:, :4], kernel[:, 4:], 0
    lstm.bias_ih_l0[:] = torch.tensor(np.concatenate([gates[f"b_{gate}"] for gate in "ufco"]))
    table, bias = (
        torch.tensor(model.decoder.embedding.table.numpy()),
        torch.tensor(model.decoder.bias.numpy()),
    )
    for row, found in zip(TARGET, model.log_probability(TARGET), strict=True):
        ids = torch.tensor([2, *row[row > 0]]).long() - 1
        logits = lstm(table[ids[:-1]] * 4**0.25)[0] @ table.T + bias
        expected = -torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
        assert float(found) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"cell": "rnn", "head_units": [3, 6], "tie_embeddings": True},
        {"cell": "lstm", "num_layers": 2, "embedding_dim": 3, "dropout": 0.5},
        {"cell": MinimalGatedUnit, "condition_dim": 2},
    ],
)
def test_probabilities_sum_to_one_and_a_wide_beam_finds_the_best(options):
    model, rows = language_model(**options), every_sentence(4)

    def condition(count):
        return CONDITION[[1] * count] if model.condition_dim else None

    scores = np.asarray(model.log_probability(rows, condition(len(rows))))
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-5)
    beam = kseq.Beam(len(rows), length_penalty=0, n_best=5)
    tokens, found = model.generate(np.zeros((1, 0)), 4, beam, condition=condition(1), return_scores=True)
    best = np.argsort(-scores)[:5]
    np.testing.assert_array_equal(tokens[0], rows[best])
    np.testing.assert_allclose(found[0], scores[best], atol=1e-5)


def test_sample_frequencies_match_the_probabilities():
    model, rows, count = language_model(), every_sentence(3), 10_000
    drawn = model.generate(np.zeros((count, 0), "int32"), 3, kseq.Sample(seed=1))
    seen = (drawn[:, None] == rows).all(2).sum(0)
    expected = np.exp(model.log_probability(rows)) * count
    assert seen.sum() == count
    assert (np.abs(seen - expected) < 4 * np.sqrt(expected) + 1).all()


def test_prompts_of_any_padding_continue_as_the_next_token_probabilities_say():
    model = language_model(cell="lstm", num_layers=2)
    prompts = np.array([[3, 4, 0], [0, 3, 4], [3, 0, 4], [0, 0, 0], [1, 1, 3]])
    tokens, scores = model.generate(prompts, 6, return_scores=True)
    joined = np.concatenate([prompts, tokens], 1)
    np.testing.assert_allclose(
        scores, model.log_probability(joined) - model.log_probability(prompts), atol=1e-5
    )
    probabilities = np.asarray(model(joined))[:, 2:-1]
    np.testing.assert_array_equal(probabilities.argmax(2) * (tokens > 0), tokens)
    chosen = np.take_along_axis(probabilities, tokens[:, :, None], 2)[:, :, 0]
    np.testing.assert_allclose(np.where(tokens > 0, chosen, 1).prod(1), np.exp(scores), rtol=1e-4)
    assert not probabilities[:, :, 0].any()


def test_generating_follows_new_weights_and_works_in_a_graph():
    model = language_model()
    model.generate(TARGET[:, :1], 3)
    model.decoder.bias.assign([0, 0, 0, 99])
    assert (model.generate(TARGET[:, :1], 3) == 4).all()
    assert (tf.function(lambda prompt: model.generate(prompt, 3))(tf.constant(TARGET)).numpy() == 4).all()
    model.decoder.bias.assign([0, 0, 0, np.nan])
    with pytest.raises(ValueError, match="NaN"):
        model.generate(TARGET[:, :1], 3)


def test_a_condition_chooses_the_sentence():
    model = kseq.LanguageModel(5, 16, condition_dim=2)
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(tf.data.Dataset.from_tensors((TARGET, CONDITION)).repeat(60), verbose=0, shuffle=False)
    np.testing.assert_array_equal(model.generate(TARGET[:, :0], 5, condition=CONDITION), TARGET)
    assert model.evaluate((TARGET, CONDITION), verbose=0, return_dict=True)["perplexity"] < 1.05


@pytest.mark.parametrize(
    ("split", "texts"), [("whitespace", ["the cat sat", "a dog"]), ("character", ["你好，世界", "再\n见"])]
)
def test_text_goes_in_and_out_and_is_saved_with_the_model(split, texts, tmp_path):
    layer = keras.layers.TextVectorization(split=split, standardize=None)
    layer.adapt(texts)
    model = kseq.LanguageModel(kseq.Vocabulary(layer), 16, cell=UnregisteredCell)
    model.compile(keras.optimizers.Adam(0.03), metrics=["perplexity"])
    model.fit(texts * 40, batch_size=2, validation_data=texts, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"UnregisteredCell": UnregisteredCell})
    separator = " " if split == "whitespace" else ""
    words = [text.split() if separator else list(text) for text in texts]
    assert loaded.generate([w[0] for w in words], 8) == [separator.join(w[1:]) for w in words]
    np.testing.assert_array_equal(loaded.vocabulary.encode(["§", ""]), [[1, 2], [2, 0]])
    assert int(loaded.optimizer.iterations) == 40
    (encoded,) = tf.data.Dataset.from_tensors(texts).map(loaded.vocabulary.encode)
    assert loaded.vocabulary.decode(encoded) == texts


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda m: m.log_probability([[3, 5, 2]]), "id 5 in row 0, outside the vocabulary of 5"),
        (lambda m: m.generate([[3], [-1]]), "id -1 in row 1"),
        (lambda m: m(np.array([[7]])), "id 7"),
        (lambda m: m.fit(np.array([[3.5, 2]])), "whole numbers"),
        (lambda m: m.fit(TARGET, validation_data=(TARGET + 1,)), "id 5"),
        (
            lambda m: m.fit(tf.data.Dataset.from_tensors(TARGET - 1), verbose=0, shuffle=False),
            "7 token ids outside",
        ),
        (lambda m: m.fit(TARGET, TARGET), "takes no `y`"),
        (lambda m: m.generate([3, 4]), "batch of its own"),
        (lambda m: m.generate(TARGET[:0]), "at least one"),
        (lambda m: m.generate(["text"]), "no vocabulary"),
        (lambda m: m.generate(TARGET, strategy="beam"), "`strategy`"),
        (lambda m: m.generate(TARGET, condition=CONDITION), "condition_dim"),
        (lambda m: language_model(condition_dim=2).generate(TARGET), "pass `condition`"),
        (lambda m: language_model(condition_dim=3).log_probability(TARGET, CONDITION), r"\(batch, 3\)"),
        (lambda m: kseq.LanguageModel(2, 4), "at least 3"),
        (lambda m: kseq.LanguageModel(5, 4, cell=kseq.GRUCell(4)), "Pass the class"),
        (lambda m: kseq.Vocabulary(keras.layers.TextVectorization()), "adapt"),
        (lambda m: kseq.Vocabulary(keras.layers.TextVectorization(ngrams=2)), "n-grams"),
    ],
)
def test_bad_input_names_the_cause(misuse, cause):
    model = language_model()
    model.compile()
    with pytest.raises(ValueError, match=cause):
        misuse(model)
