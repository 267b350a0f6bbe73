import common
import keras
import numpy as np
import pytest

from kseq import export


def test_the_loss_is_the_streaming_files_on_the_last_tenth(run_example, tmp_path):
    text = "".join(f"Line {n} of the café’s 菜单\n" for n in range(40))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    result = run_example("language_model", "--data", tmp_path / "book.txt", "--prompt", "Line 3")
    run = export.load(result.out / "next_token.tflite")
    tokens = run.metadata["vocabulary"]["tokens"]
    ids = [2 if character == "\n" else tokens.index(character) for character in text[len(text) * 9 // 10 :]]
    probabilities = run(np.array([[0, *ids[:-1]]]))[0, np.arange(len(ids)), ids]
    assert result.metrics["validation_loss"] == pytest.approx(-np.log(probabilities).mean(), abs=1e-4)
    assert (result.out / "samples.txt").read_text("utf-8").startswith("Line 3")
    assert keras.saving.load_model(result.out / "next_token.keras").vocabulary.tokens == tokens


def test_a_text_that_is_too_short_is_refused(run_example, tmp_path):
    (tmp_path / "note.txt").write_text("Hello.")
    with pytest.raises(common.InputError, match="6 characters"):
        run_example("language_model", "--data", tmp_path / "note.txt")
