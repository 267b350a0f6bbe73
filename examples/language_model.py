"""Learns a text character by character, then writes lines like it and says how probable a line is.

python examples/language_model.py --out out/shakespeare
python examples/language_model.py --out out/mine --data book.txt --prompt "Once upon"
"""

from collections.abc import Iterator, Sequence

import common
import keras
import numpy as np
import tensorflow as tf
from muon import Muon, without_optimizer

import kseq
from kseq import export
from kseq.decoding import END, UNKNOWN

SHAKESPEARE = (
    "tinyshakespeare/input.txt",
    "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
    "/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
ROWS, WINDOW = 32, 128
PASSES, MOST_UPDATES = 12, 1500
QUICK_UNITS, QUICK_UPDATES = 16, 10
LONGEST_LINE = 120


def windows(ids: np.ndarray) -> tf.data.Dataset:
    """Endless batches of windows. Each begins where a line does, if one is near, as generating will."""
    line_starts = np.r_[0, np.flatnonzero(ids == END) + 1]

    def batches() -> Iterator[np.ndarray]:
        while True:
            cuts = np.arange(np.random.randint(WINDOW), len(ids) - WINDOW, WINDOW)
            near = line_starts[np.searchsorted(line_starts, cuts, "right") - 1]
            starts = np.random.permutation(np.where(cuts - near < WINDOW // 2, near, cuts))
            for some in np.array_split(starts, -(-len(starts) // ROWS)):
                yield ids[some[:, None] + np.arange(WINDOW)]

    return tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec((None, WINDOW), "int32"))


def write_lines(model: kseq.LanguageModel, prompt: str, count: int, temperature: float) -> str:
    """`generate` stops at the end of a line, so each line is the prompt of the next."""
    written, lines = model.vocabulary.encode([prompt], end=False)[0], []
    for _ in range(count):
        recent = np.pad(written, (WINDOW, 0))[None, -WINDOW:]
        line = np.trim_zeros(model.generate(recent, LONGEST_LINE, kseq.Sample(temperature))[0])
        written = np.r_[written, line]
        lines.append(model.vocabulary.decode(line) + "\n" * (END in line))
    return prompt + "".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__, data="a text file")
    parser.add_argument("--prompt", default="", help="how the sample begins")
    parser.add_argument("--temperature", type=common.positive(float), default=0.7)
    options = common.start(parser, argv)

    text = common.read_text(options.data or common.fetch(*SHAKESPEARE))[: 2000 if options.quick else None]
    if len(text.strip()) < 4 * WINDOW:
        raise common.InputError(f"The text has {len(text.strip())} characters. Give at least {4 * WINDOW}.")
    characters = sorted(set(text) - {"\n"})
    layer = keras.layers.TextVectorization(split="character", standardize=None, vocabulary=characters)
    vocabulary = kseq.Vocabulary(layer)
    ids = vocabulary.encode([text], end=False)[0]
    ids[ids == UNKNOWN] = END  # Only the line break is missing from the vocabulary: a sentence is a line.
    train, held_out = np.split(ids, [len(ids) * 9 // 10])
    validation = common.pad(np.array_split(held_out, -(-len(held_out) // 4000)))

    units = QUICK_UNITS if options.quick else 256
    model = kseq.LanguageModel(vocabulary, units, "lstm", 2, embedding_dim=64, dropout=0.1, name="next_token")
    enough = int(np.clip(PASSES * len(train) // (ROWS * WINDOW), 100, MOST_UPDATES))
    updates = QUICK_UPDATES if options.quick else enough
    model.compile(Muon(7e-3, updates, weight_decay=0.1))
    history = model.fit(
        windows(train).prefetch(2),
        steps_per_epoch=updates // 10,
        epochs=10,
        shuffle=False,
        validation_data=validation,
        callbacks=[keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)],
        verbose=2,
    ).history
    curves = {"training": history["loss"], "validation": history["val_loss"]}
    common.plot_learning_curve(
        options.out / "learning_curve.png", curves, "nats a character", "tenths of the training"
    )

    model = without_optimizer(model)
    errors = common.save_and_export(model, options.out, streaming=True)
    writer = model.generator(LONGEST_LINE, kseq.Sample(options.temperature))
    errors["writer_tflite_error"] = export.to_tflite(writer, options.out / "writer.tflite").max_error

    sample = write_lines(model, options.prompt, 3 if options.quick else 30, options.temperature)
    lines = [line for line in text[len(train) :].split("\n") if len(line.split()) > 3][1:6]
    lines = [form for line in lines for form in (line, " ".join(line.split()[::-1]))]
    scores = np.asarray(model.log_probability(lines)) if lines else []
    table = "".join(f"{score:8.1f}  {line}\n" for score, line in zip(scores, lines, strict=True))
    report = f"{sample}\nThe log probability of held-out lines, and of their words in reverse:\n{table}"
    (options.out / "samples.txt").write_text(report, encoding="utf-8")
    print(report)

    loss = -float(np.sum(model.log_probability(validation))) / len(held_out)
    common.save_metrics(options.out, {"validation_loss": loss, "perplexity": np.exp(loss), **errors})


if __name__ == "__main__":
    common.run(main)
