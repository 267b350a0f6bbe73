"""From an image to a sequence: reads strips of 1 to 5 of scikit-learn's handwritten digits.

The encoder takes the image's columns as frames, and the decoder attends to one digit after another.

    python examples/captioning.py --out out/captioning
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import common
import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from sklearn.datasets import load_digits

import kseq
from kseq import export
from kseq.decoding import END

MOST_DIGITS, WIDTH = 5, 48
BATCH, UPDATES = 64, 2500
QUICK_UNITS, QUICK_UPDATES = 16, 10


def distorted(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A little slanted, stretched and moved, since there are few images to learn from."""
    matrix, centre = np.eye(2) + random.normal(0, 0.08, (2, 2)), np.full(2, 3.5)
    offset = centre - matrix @ centre + random.normal(0, 0.3, 2)
    return ndimage.affine_transform(image, matrix, offset, order=1, mode="grid-constant")


def make_strips(
    images: np.ndarray, digits: np.ndarray, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Strips, (count, WIDTH, 8), with gaps of 0 to 2 columns between digits; and their tokens."""
    strips, tokens = np.zeros((count, WIDTH, 8), "float32"), np.zeros((count, MOST_DIGITS + 1), "int32")
    for strip, row in zip(strips, tokens, strict=True):
        chosen = random.integers(len(images), size=random.integers(1, MOST_DIGITS + 1))
        steps = 8 + random.integers(3, size=len(chosen))
        for image, left in zip(images[chosen], np.cumsum(steps) - steps, strict=True):
            strip[left : left + 8] = image.T
        row[: len(chosen) + 1] = [*(digits[chosen] + END + 1), END]
    return strips, tokens


def draw_samples(model: kseq.EncoderDecoder, strips: np.ndarray, path: Path) -> None:
    tokens, attention = model.generate(strips, MOST_DIGITS + 1, return_attention=True)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    for axes, strip, row, weights in zip(figure.subplots(3, 2).flat, strips, tokens, attention, strict=True):
        axes.imshow(strip.T, cmap="gray_r")
        for curve in weights[row > END]:
            axes.plot(12.5 - 4.5 * curve / curve.max())
        axes.set_title(f"read as {model.target_vocabulary.decode(row)}")
        axes.set_axis_off()
    figure.suptitle("Under each strip: the attention for each digit")
    figure.savefig(path, dpi=90)


def main(argv: Sequence[str] | None = None) -> None:
    options = common.start(common.make_parser(__doc__), argv)
    random, data = np.random.default_rng(options.seed), load_digits()
    images, digits = data.images / 16, data.target
    # Images are split before they are joined, so no test strip holds one that was seen in training.
    test, validation, train = np.split(np.random.default_rng(0).permutation(len(images)), [360, 540])
    train = np.tile(train, 1 if options.quick else 20)
    pool = np.array([distorted(image, random) if random.random() < 0.7 else image for image in images[train]])
    count, updates, units = (64, QUICK_UPDATES, QUICK_UNITS) if options.quick else (2000, UPDATES, 96)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while True:
            yield make_strips(pool, digits[train], BATCH, random)

    layer = keras.layers.TextVectorization(split="character", vocabulary=list("0123456789"))
    model = kseq.EncoderDecoder(
        None, kseq.Vocabulary(layer), units, feature_dim=8, encoder_layers=2, dropout=0.1, name="captioner"
    )
    model.compile(keras.optimizers.Adam(common.cosine_rate(6e-3, updates), global_clipnorm=1.0))
    history = model.fit(
        batches(),
        steps_per_epoch=updates // 10,
        epochs=10,
        shuffle=False,
        validation_data=make_strips(
            images[validation], digits[validation], count // 2, np.random.default_rng(1)
        ),
        verbose=2,
    ).history
    curves = {"training": history["loss"], "validation": history["val_loss"]}
    common.plot_learning_curve(
        options.out / "learning_curve.png", curves, "nats a token", "tenths of the training"
    )
    model.save(options.out / "captioner.keras")

    reader = model.generator(MOST_DIGITS + 1, kseq.Beam(3, length_penalty=0))
    errors = {
        f"{suffix}_error": write(reader, options.out / f"captioner.{suffix}").max_error
        for suffix, write in (("tflite", export.to_tflite), ("onnx", export.to_onnx))
    }
    strips, tokens = make_strips(images[test], digits[test], count, np.random.default_rng(2))
    read = export.load(options.out / "captioner.tflite")(strips)
    draw_samples(model, strips[:6], options.out / "samples.png")
    common.save_metrics(options.out, {"exact_match": (read == tokens).all(1).mean(), **errors})


if __name__ == "__main__":
    common.run(main)
