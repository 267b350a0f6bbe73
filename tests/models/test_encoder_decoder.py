import keras
import numpy as np
import pytest
from scipy.special import softmax
from tiny_models import SOURCE, TARGET, every_sentence, scrambled, translator

import kseq
from kseq.layers.attention import Attention, EncodedSource

FRAMES = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("float32") * (SOURCE > 0)[:, :, None]


@pytest.mark.parametrize("score", ["dot", "additive"])
def test_attention_matches_its_equations(score):
    queries, mask = np.random.default_rng(1).normal(size=(3, 2, 5)).astype("float32"), SOURCE > 0
    layer = Attention(score)
    layer.build(queries.shape, EncodedSource(None, FRAMES.shape, None))
    weights = scrambled(layer).get_weights()
    keys = FRAMES @ weights[0]
    if score == "dot":
        energies = np.einsum("bqd,bsd->bqs", queries, keys) / 5**0.25
    else:
        _, bias, query, energy = weights
        energies = np.tanh((queries @ query)[:, :, None] + keys[:, None] + bias) @ energy[:, 0]
    expected = softmax(np.where(mask[:, None], energies, -np.inf), 2)
    averages, found = layer(queries, layer.encode(FRAMES, mask))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_allclose(averages, expected @ FRAMES, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"attention": False, "cell": "lstm", "num_layers": 2},
        {"attention": "additive", "cell": "simplified_gru", "source": None, "feature_dim": 2},
        {"cell": "lstm", "num_layers": 2, "encoder_units": 3, "tie_embeddings": True},
    ],
)
def test_probabilities_sum_to_one_and_a_wide_beam_finds_the_best(options):
    model, rows = translator(**options), every_sentence(3)
    source = FRAMES if "feature_dim" in options else SOURCE
    scores = model.log_probability(np.repeat(source, len(rows), 0), np.tile(rows, (3, 1)))
    scores = np.reshape(scores, (3, -1))
    np.testing.assert_allclose(np.exp(scores).sum(1), 1, atol=1e-5)
    assert np.abs(scores[0] - scores[1]).max() > 1e-2
    tokens, found = model.generate(source, 3, kseq.Beam(len(rows), 0, n_best=3), return_scores=True)
    np.testing.assert_array_equal(tokens, rows[np.argsort(-scores)[:, :3]])
    np.testing.assert_allclose(found, -np.sort(-scores)[:, :3], atol=1e-5)


def test_it_learns_to_reverse_and_attends_to_the_mirrored_place():
    words = np.random.default_rng(0).integers(3, 13, (6400, 6))
    source, target = (np.pad(rows, ((0, 0), (0, 1)), constant_values=2) for rows in (words, words[:, ::-1]))
    model = kseq.EncoderDecoder(13, 13, 24)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(source[64:], target[64:], verbose=0)
    tokens, weights = model.generate(source[:64], 9, kseq.Beam(2, n_best=2), return_attention=True)
    assert (tokens[:, 0, :7] == target[:64]).all(1).mean() > 0.95
    assert weights.shape == (64, 2, 9, 7)
    np.testing.assert_allclose(weights.sum(3), tokens > 0, atol=1e-5)
    assert (np.abs(weights[:, 0, :6].mean(0).argmax(1) - np.arange(6)[::-1]) <= 1).all()


def test_frames_build_the_model_and_only_zeros_at_the_ends_are_padding(tmp_path):
    model = kseq.EncoderDecoder(None, 5, 4, cell=kseq.GRUCell, cell_options={"reset_after": True})
    model.compile("adam")
    model.fit(FRAMES, TARGET, verbose=0)
    scrambled(model).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    expected = model.log_probability(FRAMES, TARGET)
    padded = np.pad(FRAMES, ((0, 0), (2, 3), (0, 0)))
    np.testing.assert_allclose(loaded.log_probability(padded, TARGET), expected, atol=1e-5)
    assert np.abs(loaded.log_probability(np.insert(FRAMES, 1, 0, 1), TARGET) - expected).min() > 1e-4


def test_a_generator_is_generate_and_is_saved(tmp_path):
    model, strategy = translator(), kseq.Sample(seed=3)
    model.generator(4, strategy).save(tmp_path / "generator.keras")
    generator = keras.saving.load_model(tmp_path / "generator.keras")
    inputs = {"source": SOURCE * [[1], [0], [1]], "noise": strategy.draw_noise(3, 4)}
    np.testing.assert_array_equal(generator(inputs), model.generate(SOURCE, 4, strategy) * [[1], [0], [1]])


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda m: m.generate(SOURCE * [[1], [0], [1]]), "Row 1 of `source` is empty"),
        (lambda m: m.log_probability(SOURCE[:, :0], TARGET), "empty"),
        (lambda m: m.generate(SOURCE + 1), "`source` has the id 6"),
        (lambda m: m.log_probability(SOURCE, SOURCE), "`target` has the id 5"),
        (lambda m: m.log_probability(SOURCE, TARGET[:2]), "same number of rows"),
        (lambda m: m.generate(FRAMES), r"\(batch, length\)"),
        (lambda m: m.fit(SOURCE), "`target` is missing"),
        (lambda m: m.generator(5, kseq.Sample())(SOURCE), r"takes \(source, noise\)"),
        (lambda m: translator(attention=False).generate(SOURCE, return_attention=True), "with attention"),
        (lambda m: translator(attention="luong"), "`attention`"),
        (lambda m: kseq.EncoderDecoder(None, 5, 4).generator(), "feature_dim"),
    ],
)
def test_bad_input_names_the_cause(misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse(translator())
