import common
import pytest
import sentiment

ROWS = [(f"{word} thing {n}", label) for n in range(20) for word, label in (("good", "Pos"), ("bad", "neg"))]
LABELLED = {sentence: [label.lower()] for sentence, label in ROWS}


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{a}\t{b}\n" for a, b in rows), encoding="utf-8")
    return path


def test_words_and_chinese_characters():
    assert sentiment.tokenize("Didn’t like iPhone手机!") == ["did", "n't", "like", "iphone", "手", "机", "!"]


@pytest.mark.parametrize(
    "rows", [[("Comment", "Mood"), *ROWS], [row[::-1] for row in ROWS], [*ROWS, ("GOOD  thing 0", "pos")]]
)
def test_headers_swapped_columns_and_repeats_change_nothing(tmp_path, rows):
    assert sentiment.read_labelled([write(tmp_path / "a", rows)]) == LABELLED


def test_a_file_without_labels_is_refused(tmp_path):
    with pytest.raises(common.InputError, match="labels that recur"):
        sentiment.read_labelled([write(tmp_path / "a", [(n, -n) for n in range(30)])])


def test_both_languages_learn_and_export(run_example, data_folder):
    for name in sentiment.REVIEW_SHA256:
        write(data_folder / "uci-sentiment" / name, ROWS)
    write(
        data_folder / sentiment.CHINESE[0],
        [(f"{w}{n}", c) for n in range(9) for w, c in (("高兴", "5"), ("滚", "1, 3"))],
    )
    result = run_example("sentiment")
    assert result.metrics["accuracy"] > 0.9 and result.metrics["commonest_label_accuracy"] == 0.5
    assert result.metrics["chinese_accuracy"] > 0.9
    glad, angry = (result.out / "chinese/samples.txt").read_text("utf-8").splitlines()
    assert glad == "我很高兴见到你\t5" and angry in ("滚开\t1", "滚开\t3")
