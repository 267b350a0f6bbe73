import captioning
import numpy as np


def test_a_strip_holds_its_digits_in_order():
    images = np.arange(1, 11)[:, None, None] * np.ones((8, 8))  # The image of digit d is all d + 1.
    strips, tokens = captioning.make_strips(images, np.arange(10), 50, np.random.default_rng(0))
    for strip, row in zip(strips, tokens, strict=True):
        assert [*(strip[strip[:, 0] > 0, 0][::8] + 2), 2] == list(row[row > 0])
    assert set(np.count_nonzero(tokens, axis=1)) == {2, 3, 4, 5, 6}


def test_the_exported_file_reads_held_out_digits(run_example):
    result = run_example("captioning", MOST_DIGITS=2, WIDTH=18, QUICK_UNITS=32, QUICK_UPDATES=400)
    # A guess gets 0.05, and reading only the first digit about 0.5.
    assert result.metrics["exact_match"] > 0.8
    assert result.metrics["tflite_error"] < 1e-4
    for name in "captioner.keras", "captioner.onnx", "learning_curve.png", "samples.png":
        assert (result.out / name).stat().st_size
