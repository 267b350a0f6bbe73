import numpy as np
import pytest

LINE = "To be, or not to be: 问题.\n"


def test_the_model_learns_agrees_with_numpy_and_is_exported(run_example, memoryless_loss, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(LINE * 40, encoding="utf-8-sig", newline="\r\n")
    result = run_example("textbook", "--data", text, QUICK_EPOCHS=40)
    assert result.metrics["validation_loss"] < memoryless_loss(LINE * 40) / 2
    assert 0 < result.metrics["max_difference"] < 1e-4
    assert set((result.out / "sample.txt").read_text("utf-8")) <= set(LINE)
    for name in "learning_curve.png", "textbook.keras", "textbook.tflite", "textbook.onnx":
        assert (result.out / name).stat().st_size


def test_a_fault_in_the_equations_is_noticed(run_example, tmp_path, monkeypatch):
    import textbook

    step = textbook.step
    monkeypatch.setattr(textbook, "step", lambda w, a, x: step(w, np.flip(a), x))
    (tmp_path / "text.txt").write_text("abcde" * 110)
    with pytest.raises(AssertionError, match="not strictly ordered"):
        run_example("textbook", "--data", tmp_path / "text.txt")


def test_a_short_text_is_refused(run_example, tmp_path):
    import common

    (tmp_path / "text.txt").write_text("short")
    with pytest.raises(common.InputError, match="5 characters"):
        run_example("textbook", "--data", tmp_path / "text.txt")
