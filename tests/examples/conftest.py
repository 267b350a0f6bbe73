import importlib
import itertools
import json
import math
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pooch
import pytest

# As under `python examples/NAME.py`, the examples import each other by their bare names.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    """An empty KSEQ_DATA for the test to fill. Every download fails, without touching the network."""

    def refuse(url, *args, **kwargs):
        raise ConnectionError("no network in tests")

    folder = tmp_path / "data"
    folder.mkdir()
    monkeypatch.setenv("KSEQ_DATA", str(folder))
    monkeypatch.setattr(pooch, "retrieve", refuse)
    return folder


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs examples/NAME.py with --quick in this process, and gives its `out` folder and `metrics`.

    Keywords replace the script's constants, since --quick alone trains too little for most models to learn.
    """

    def run(name, *arguments, **constants):
        script, out = importlib.import_module(name), tmp_path / "out"
        for constant, value in constants.items():
            monkeypatch.setattr(script, constant, value)
        script.main(["--out", str(out), "--quick", *map(str, arguments)])
        metrics = out / "metrics.json"
        return SimpleNamespace(
            out=out, metrics=json.loads(metrics.read_text("utf-8")) if metrics.exists() else None
        )

    return run


@pytest.fixture
def memoryless_loss():
    """The lowest loss on a text, in nats a character, of any model that sees only the last character."""

    def loss(text):
        pairs, firsts = Counter(itertools.pairwise(text)), Counter(text[:-1])
        return -sum(n * math.log(n / firsts[first]) for (first, _), n in pairs.items()) / pairs.total()

    return loss
