import re

import common
import keras
import numpy as np
import pytest

from kseq import export


def test_a_text_is_learned_and_scored_on_its_last_tenth(run_example, memoryless_loss, tmp_path):
    text = "".join(f"Line {n % 4} of the café’s 菜单\n" for n in range(40))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    arguments = "--data", tmp_path / "book.txt", "--prompt", "Line 3", "--temperature", 0.1
    result = run_example("language_model", *arguments, QUICK_UNITS=32, QUICK_UPDATES=200)
    assert result.metrics["validation_loss"] < memoryless_loss(text) / 2
    run = export.load(result.out / "next_token.tflite")
    tokens = run.metadata["vocabulary"]["tokens"]
    ids = [2 if character == "\n" else tokens.index(character) for character in text[len(text) * 9 // 10 :]]
    probabilities = run(np.array([[0, *ids[:-1]]]))[0, np.arange(len(ids)), ids]
    assert result.metrics["validation_loss"] == pytest.approx(-np.log(probabilities).mean(), abs=1e-4)
    samples = (result.out / "samples.txt").read_text("utf-8")
    assert re.match(r"Line 3 of the café’s 菜单\n(Line \d of the café’s 菜单\n){2}", samples)
    assert keras.saving.load_model(result.out / "next_token.keras").vocabulary.tokens == tokens


def test_a_text_that_is_too_short_is_refused(run_example, tmp_path):
    (tmp_path / "note.txt").write_text("Hello.")
    with pytest.raises(common.InputError, match="6 characters"):
        run_example("language_model", "--data", tmp_path / "note.txt")
