"""The decoding loop inside TFLite and ONNX files, run by the real runtimes."""

import keras
import numpy as np
import pytest
from tiny_models import CONDITION, SOURCE, TARGET, language_model, scrambled, translator

import kseq
from kseq import export

FORMATS = pytest.mark.parametrize("suffix", ["tflite", "onnx"])


def exported(model, path, **options):
    (export.to_tflite if path.suffix == ".tflite" else export.to_onnx)(model, path, **options)
    return export.load(path)


@FORMATS
def test_the_exported_beam_search_returns_the_same_tokens(suffix, tmp_path):
    model, beam = translator(cell="lstm", tie_embeddings=True), kseq.Beam(3, 1.5, n_best=2)
    extras = {"return_scores": True, "return_attention": True}
    run = exported(model.generator(70, beam, **extras), tmp_path / f"beam.{suffix}")
    for source in SOURCE, SOURCE[1:2, :2]:
        (tokens, *rest), (expected_tokens, *expected) = (
            run(source),
            model.generate(source, 70, beam, **extras),
        )
        np.testing.assert_array_equal(tokens, expected_tokens)
        for found, wanted in zip(rest, expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert not run(SOURCE * 0)[0].any()
    np.testing.assert_array_equal(run(np.array([[99, -4, 2]]))[0], run(np.array([[1, 1, 2]]))[0])


@FORMATS
def test_the_noise_decides_an_exported_sample(suffix, tmp_path):
    model, sample = language_model(condition_dim=2), kseq.Sample(1.5, top_p=0.9, seed=4)
    run = exported(model.generator(6, sample), tmp_path / f"sample.{suffix}")
    for prompt in TARGET[:, :0], SOURCE[:, 2:3] % 5:
        tokens = run({"prompt": prompt, "condition": CONDITION, "noise": np.asarray(sample.draw_noise(3, 6))})
        np.testing.assert_array_equal(tokens, model.generate(prompt, 6, sample, condition=CONDITION))


@FORMATS
def test_a_language_model_streams_next_token_probabilities_and_holds_its_vocabulary(suffix, tmp_path):
    layer = keras.layers.TextVectorization(split="character", vocabulary=["你", "好"])
    model = scrambled(kseq.LanguageModel(kseq.Vocabulary(layer), 4, "lstm", num_layers=2))
    run = exported(model, tmp_path / f"stream.{suffix}", streaming=True)
    total, previous = 0, 0
    for token in TARGET[1]:
        total += np.log(run(np.array([[previous]]))[0, 0, token])
        previous = token
    assert total == pytest.approx(float(model.log_probability(TARGET)[1]), abs=1e-4)
    assert run.metadata["vocabulary"]["tokens"] == ["", "[UNK]", "[END]", "你", "好"]


@pytest.mark.parametrize("strategy", [kseq.Greedy(), kseq.Sample(top_k=3), kseq.Beam(2)])
def test_verification_passes_a_tipped_tie_and_nothing_worse(strategy):
    model = language_model()
    model.decoder.kernel.assign(np.zeros(model.decoder.kernel.shape))
    model.decoder.bias.assign(np.log([0.15, 0.05, 0.4, 0.4]))  # Ids 3 and 4 tie, and part at 0.4 / 0.95.
    inputs = {"prompt": TARGET[:1, :1], "noise": np.full((1, 2), 0.4 / 0.95, "float32")}

    def error(tokens):
        expected, actual = ({"output_0": np.array([row])} for row in ([3, 3], tokens))
        return model.generator(2, strategy).export_error(inputs, expected, actual)

    assert error([3, 3]) == 0 and error([3, 4]) < 1e-6
    assert error([3, 1]) > 0.1 and error([2, 0]) > 0.1
    assert error([3, 0]) == error([2, 3]) == error([3, 5]) == np.inf
