import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pooch
import pytest

import kseq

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
def run_example(tmp_path):
    """Runs examples/NAME.py with --quick in this process, and gives its `out` folder and `metrics`."""

    def run(name, *arguments):
        out = tmp_path / "out"
        with kseq.use_path("plain"):  # Compiling would take longer than a few steps do.
            importlib.import_module(name).main(["--out", str(out), "--quick", *map(str, arguments)])
        metrics = out / "metrics.json"
        return SimpleNamespace(
            out=out, metrics=json.loads(metrics.read_text("utf-8")) if metrics.exists() else None
        )

    return run
