import itertools
import subprocess
import sys
import zipfile

import common
import pytest
import translate
import translation

SUBJECTS = {"The man": "L’homme", "Tom": "Tom", "She, too,": "Elle aussi", "A friend": "Un ami"}
VERBS = {"eats": "mange", "sleeps": "dort", "sings": "chante", "reads": "lit", "writes": "écrit"}
PAIRS = [(f"{a} {b}!", f"{SUBJECTS[a]} {VERBS[b]}\u202f!") for a, b in itertools.product(SUBJECTS, VERBS)]
TIMES = {"Today": "ce jour", "At night": "la nuit", "Often": "souvent", "Now": "maintenant", "Later": "après"}
# The time comes first in one language and last in the other, so word for word is not enough.
TIMED_PAIRS = [
    (f"{time} {a}", b.replace("\u202f", f" {TIMES[time]}\u202f")) for time in TIMES for a, b in PAIRS
]


def test_a_users_file_ends_in_a_translator_that_needs_only_litert(run_example, tmp_path):
    rows = "".join(f'"{source}",{target}\r\n\r\n' for source, target in TIMED_PAIRS)
    (tmp_path / "pairs.csv").write_bytes(f"English,French\r\n{rows}".encode("utf-8-sig"))
    result = run_example("translation", "--data", tmp_path / "pairs.csv", QUICK_UNITS=32, QUICK_UPDATES=300)
    assert result.metrics["test_sentences"] == 10 and result.metrics["bleu"] > 80
    for name in "translator.keras", "learning_curve.png", "attention.png":
        assert (result.out / name).stat().st_size
    sentence, found = (result.out / "samples.txt").read_text("utf-8").split("\n")[:2]
    script = (
        "import runpy, sys; sys.modules.update(tensorflow=None, keras=None, kseq=None); "
        f"runpy.run_path({translate.__file__!r}, run_name='__main__')"
    )
    command = [sys.executable, "-X", "utf8", "-c", script, result.out / "translator.tflite"]
    output = subprocess.run(
        command, input=f"{sentence}\n\n§ 你\n", capture_output=True, encoding="utf-8", check=True
    )
    lines = output.stdout.split("\n")
    assert lines[:2] == [found.removeprefix("  translation: "), ""] and len(lines) == 4


def test_tatoeba_is_filtered_by_words_and_split_by_english_sentence(data_folder):
    long = [("a b c d e f g h i j ?", "ten"), ("a b c d e f g h i j k", "eleven")]
    pairs = [*PAIRS, *((source.upper(), f"{target} bis") for source, target in PAIRS), *long]
    (data_folder / "tatoeba-en-fr").mkdir()
    with zipfile.ZipFile(data_folder / translation.TATOEBA[0], "w") as archive:
        archive.writestr("fra-eng/fra.txt", "".join(f"{source}\t{target}\n" for source, target in pairs))
    kept = translation.read_pairs(None, None)
    assert len(kept) == 41 and kept[0] == ("The man eats!", "L'homme mange !")
    splits = translation.split_by_source(kept)
    assert sum(map(len, splits)) == len(set().union(*splits)) == 21
    assert (
        splits[2]
        and translation.bleu([targets[-1].lower() for targets in splits[0].values()], splits[0]) > 99.9
    )
    with pytest.raises(common.InputError, match="at least 10"):
        translation.split_by_source(kept[:5])


@pytest.mark.parametrize(
    "text", ["Qu'est-ce que l'homme a dit ?", "I'm sure it's 3.5%, isn't it?", "你好，世界。", "नमस्ते दुनिया"]
)
def test_pieces_spell_any_language_and_give_it_back(text):
    for size in 2, 100:
        pieces = translate.Pieces(translation.learn_vocabulary([text] * 3, size).tokens)
        assert pieces.decode(pieces.encode(text)) == text
    assert len(pieces.encode(text)) == len(translate.split_words(text)) + 1


def test_a_foreign_file_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("not a model")
    with pytest.raises(SystemExit, match="not a file that translation"):
        translate.main([str(tmp_path / "notes.txt"), "Hello."])
