import importlib
import io
import sys

import numpy as np
import pytest
from matplotlib import pyplot
from support import normal, ready

import kseq

TEXT = ["$a_$", r"\x", "_b"]  # None of it may be read as a formula.


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def seen():
    return kseq.trace(ready(kseq.GRU(4)), normal(2, 3, 3), mask=np.array([[1, 1, 1], [1, 1, 0]]))


def drawn(figure):
    figure.savefig(io.BytesIO(), dpi=20)
    return figure


def test_gates_are_heat_maps_with_masked_steps_left_out(seen):
    figure = drawn(kseq.plot.gates(seen, row=1, labels=TEXT))
    images = {axes.get_title("left"): axes.images[0] for axes in figure.axes if axes.images}
    assert list(images) == ["gate u", "gate r", "gate c", "state hidden"]
    assert np.array_equal(images["gate r"].get_array()[:, :2], seen["r"][1, :2].T)
    assert images["gate r"].get_array().mask[:, 2].all()
    assert (images["gate r"].get_clim(), images["gate c"].get_clim()) == ((0, 1), (-1, 1))


def test_attention_drops_the_padding():
    weights = np.arange(20).reshape(1, 4, 5) / 20
    axes = drawn(kseq.plot.attention(weights, TEXT, ["x", "y"])).axes[0]
    assert np.array_equal(axes.images[0].get_array(), weights[0, :2, :3])
    assert [label.get_text() for label in axes.get_xticklabels()] == TEXT


def test_gradients_are_lines_on_a_log_scale():
    axes = drawn(kseq.plot.gradients({name: [1, 0.5, 0] for name in TEXT})).axes[0]
    assert axes.get_yscale() == "log" and list(axes.lines[2].get_ydata()) == [1, 0.5, 0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == TEXT


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda seen: kseq.plot.gates(seen["u"]), "kseq.trace"),
        (lambda seen: kseq.plot.gates(seen, names=["f"]), "`names`.*'hidden'"),
        (lambda seen: kseq.plot.gates(seen, row=2), "`row`"),
        (lambda seen: kseq.plot.gates(seen, labels="ab"), "`labels`"),
        (lambda seen: kseq.plot.attention(seen["u"]), "Pick a row"),
        (lambda seen: kseq.plot.attention(np.eye(2), TEXT), "`source`"),
        (lambda seen: kseq.plot.gradients(seen), "gradient_sizes"),
    ],
)
def test_an_error_names_its_cause(seen, draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw(seen)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "kseq.plot", raising=False)
    with pytest.raises(ImportError, match=r"kseq\[plot\]"):
        importlib.import_module("kseq.plot")
