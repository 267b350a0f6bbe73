import json

import common
import keras
import numpy as np
import pytest
import tagging

SENTENCES = """\
# text = "I don't #
1\t"\t"\tPUNCT\t_\t_\t0\t_\t_\t_
2-3\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
2\tdo\tdo\tAUX\t_\t_\t0\t_\t_\t_
3\tn't\tnot\tPART\t_\t_\t0\t_\t_\t_
3.1\tgo\tgo\tVERB\t_\t_\t_\t_\t_\t_
4\t#\t#\tSYM\t_\t_\t0\t_\t_\t_

1\tHi\thi\tINTJ\t_\t_\t0\t_\t_\t_

"""
PARSED = [(['"', "do", "n't", "#"], ["PUNCT", "AUX", "PART", "SYM"]), (["Hi"], ["INTJ"])]
# A word is a noun as often as a verb, and only the word before it tells which.
AMBIGUOUS = [
    ([first, word], tags)
    for word in ("fish", "walk", "book", "play", "cook")
    for first, tags in (("the", ["DET", "NOUN"]), ("we", ["PRON", "VERB"]))
]


def to_conllu(sentences):
    rows = (enumerate(zip(*sentence, strict=True), 1) for sentence in sentences)
    return "".join(f"{n}\t{word}\t_\t{tag}\n" for row in rows for n, (word, tag) in row)


@pytest.mark.parametrize(
    "text",
    [
        SENTENCES,
        "\ufeff" + SENTENCES.replace("\n", "\r\n"),
        SENTENCES.strip(),
        SENTENCES.replace("\n", "\n\n"),
    ],
)
def test_reads_conllu(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode())
    assert tagging.read_conllu(tmp_path / "a") == PARSED


@pytest.mark.parametrize("text", [SENTENCES.replace("\t", " "), SENTENCES.replace("PUNCT", "_")])
def test_other_formats_name_the_line(tmp_path, text):
    (tmp_path / "a").write_text(text)
    with pytest.raises(common.InputError, match="line 2: expected CoNLL-U"):
        tagging.read_conllu(tmp_path / "a")


def test_context_is_learned_and_the_score_is_the_saved_models_without_padding(run_example, data_folder):
    (data_folder / "ud-ewt").mkdir()
    # The tags of PARSED are never trained on, so the test score has mistakes to count.
    splits = {"train": AMBIGUOUS * 4, "dev": AMBIGUOUS, "test": AMBIGUOUS + PARSED}
    for split, sentences in splits.items():
        (data_folder / f"ud-ewt/en_ewt-ud-{split}.conllu").write_text(to_conllu(sentences))
    result = run_example("tagging", QUICK_EPOCHS=40)
    assert result.metrics["validation_accuracy"] > 0.9  # Without context, the best is 0.75.
    model = keras.saving.load_model(result.out / "tagger.keras")
    vocabulary = json.loads((result.out / "vocabulary.json").read_text("utf-8"))
    right = 0
    for words, tags in splits["test"]:
        logits = model(common.encode_words(words, vocabulary["features"])[None])[0]
        right += np.sum(np.take(vocabulary["tags"], np.argmax(logits, -1)) == tags)
    assert result.metrics["accuracy"] == pytest.approx(right / 25)
    assert (
        (result.out / "samples.txt").read_text("utf-8").startswith("the/DET fish/NOUN\nwe/PRON fish/VERB\n")
    )
