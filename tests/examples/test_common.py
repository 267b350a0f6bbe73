import common
import numpy as np
import pooch
import pytest

PAIRS = [("Hello, Tom.", "Salut, Tom !"), ('He said "no".', "Il a dit « non »."), ("Well; yes", "Ça, oui")]
TABS = "".join(f"{a}\t{b}\n" for a, b in PAIRS)
COMMAS = '"Hello, Tom.","Salut, Tom !"\n"He said ""no"".",Il a dit « non ».\nWell; yes,"Ça, oui"\n'


@pytest.mark.parametrize(
    "content",
    [
        TABS.encode(),
        TABS.encode("utf-8-sig"),
        TABS.encode("utf-16"),
        TABS.replace("\n", "\r\n").encode(),
        TABS.replace("\n", "\r").encode(),
        TABS.replace("\n", "\t\n\n\t\n").encode(),
        TABS.replace("\n", "\tCC-BY 2.0 (France) Attribution: tatoeba.org\n").encode(),
        TABS.replace('He said "no".', '"He said ""no""."').encode(),
        TABS.replace("Ç", "C\u0327").encode(),
        ("My sentences\n\nEnglish\tFRENCH\n" + TABS).encode(),
        COMMAS.encode(),
        ("Target\tSource\n" + "".join(f"{b}\t{a}\n" for a, b in PAIRS)).encode(),
        (
            "\tsource\ttarget\tnote\n"
            + "".join(f"{n}\t{a}\t{b}\t{'x' * n}\n" for n, (a, b) in enumerate(PAIRS))
        ).encode(),
        ("source,target\n" + COMMAS + ",\n").encode(),
        'Hello, Tom.;Salut, Tom !\n"He said ""no"".";Il a dit « non ».\n"Well; yes";Ça, oui\n'.encode(),
    ],
)
def test_pairs_as_people_save_them(tmp_path, content):
    (tmp_path / "pairs").write_bytes(content)
    assert common.read_pairs(tmp_path / "pairs") == PAIRS


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_word_that_translates_to_itself_is_no_header(place):
    pairs = [*PAIRS[:place], ("Text", "Text"), *PAIRS[place:]]
    assert common.parse_pairs("".join(f"{a}\t{b}\n" for a, b in pairs), "x") == pairs


def test_a_header_is_never_skipped_in_silence(capsys):
    assert common.parse_pairs("Pairs\t2024\nEnglish\tFrench\n" + TABS, "x") == PAIRS
    assert "line 2 is taken for the header" in capsys.readouterr().out


def test_stray_quotes_and_rare_line_breaks_join_or_split_no_rows():
    assert common.parse_pairs('"a\t1\nb\x85c"\t0\n', "x") == [('"a', "1"), ('b\x85c"', "0")]


def test_a_spreadsheet_cell_may_hold_tabs_and_line_breaks():
    assert common.parse_pairs('"a\nb\tc"\t1\nd\t0\n', "x") == [("a\nb\tc", "1"), ("d", "0")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not have two columns"),
        (b'a\nb\n"c, d"\n', "does not have two columns"),
        (b"text,label\n", "a header and no rows"),
        (b"a,1\nb, c,0\n", "line 2: expected 2 columns, found 3"),
        (b"text,label\na,1\nb, c,0\n", "line 3: expected 2 columns, found 3"),
        (b"a\t1\nb\t\n", "line 2: expected 2 columns, found 1"),
        ("a\t1\ncafé\t0\n".encode("cp1252"), "line 2: the text is not UTF-8"),
    ],
)
def test_unreadable_pairs_name_the_cause(tmp_path, content, message):
    (tmp_path / "pairs").write_bytes(content)
    with pytest.raises(common.InputError, match=message):
        common.read_pairs(tmp_path / "pairs")


def test_a_failed_download_says_which_file_to_put_where(data_folder):
    with pytest.raises(SystemExit) as stop:
        common.run(lambda: common.fetch("set/a.txt", "ADDRESS", "0123"))
    assert "ADDRESS" in stop.value.code and str(data_folder / "set/a.txt") in stop.value.code
    (data_folder / "set").mkdir()
    (data_folder / "set/a.txt").write_text("here")
    assert common.fetch("set/a.txt", "ADDRESS", "0123").read_text() == "here"


def test_downloads_are_hashed_and_cached(monkeypatch, tmp_path):
    calls = []
    monkeypatch.delenv("KSEQ_DATA")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path)
    monkeypatch.setattr(pooch, "retrieve", lambda *arguments, **_: calls.append(arguments) or "file")
    common.fetch("set/a.txt", "ADDRESS", "0123")
    assert calls == [("ADDRESS", "sha256:0123", "a.txt", tmp_path / "set")]


def test_batches_hold_each_row_once():
    lengths = np.random.randint(1, 90, 200)
    batches = common.batches_by_length(lengths, 64)
    assert sorted(np.concatenate(batches)) == list(range(200))
    assert max(lengths[rows].sum() for rows in batches) < 64 + 90


def test_an_unknown_word_keeps_its_known_parts():
    vocabulary = common.make_feature_vocabulary([["walking"]])
    known, unknown = common.encode_words(["walking", "jumping"], vocabulary)
    shared = [f for f, a, b in zip(common.word_features("jumping"), known, unknown, strict=True) if a == b]
    assert shared == ["shape:xx", "last1:g", "last2:ng", "last3:ing"]
    assert unknown[0] == 1 and known.min() > common.WORD_FEATURES
