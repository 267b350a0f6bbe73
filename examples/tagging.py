"""Many-to-many: tags each word with its part of speech, by two bidirectional LSTM layers.

python examples/tagging.py --out out/tagging
python examples/tagging.py --out out/mine --data my-treebank-folder
"""

import common
import keras
import numpy as np
from common import WORD_FEATURES
from keras import ops
from tqdm import tqdm

import kseq
from kseq import export

TREEBANK = (
    "https://raw.githubusercontent.com/UniversalDependencies/UD_English-EWT/"
    "4c89b5833a70aa5ed3a00bad2f23f57992cc7df8"
)
SHA256 = {
    "train": "3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
    "dev": "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6",
    "test": "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd",
}
BATCH_WORDS = 768
QUICK_EPOCHS = 2
WHOLE_WORD_FEATURES = [0, 1, 7]  # The word, the word with its case, and its first five letters.


def read_conllu(path):
    """Each sentence as its words and their universal tags."""
    sentences = []
    for number, line in enumerate(common.read_text(path).split("\n"), 1):
        cells = [cell.strip() for cell in line.strip().split("\t")]
        if not cells[0] or cells[0].startswith("#"):
            continue
        if len(cells) < 4 or not cells[0][0].isdigit() or (cells[0].isdigit() and cells[3] in ("", "_")):
            raise common.InputError(
                f"{path}, line {number}: expected CoNLL-U, with tabs between the word's number, the word, "
                f"its lemma and its tag. Found {line[:80]!r}."
            )
        if cells[0].isdigit():  # Not a range such as 3-4, nor an empty node such as 8.1.
            if cells[0] == "1" or not sentences:
                sentences.append(([], []))
            sentences[-1][0].append(cells[1])
            sentences[-1][1].append(cells[3].upper())
    if not sentences:
        raise common.InputError(f"{path} has no sentences.")
    return sentences


def load_sentences(data):
    """The training, validation and test sentences."""
    if data is None:
        names = {f"en_ewt-ud-{split}.conllu": sha256 for split, sha256 in SHA256.items()}
        return [read_conllu(common.fetch(f"ud-ewt/{n}", f"{TREEBANK}/{n}", sha)) for n, sha in names.items()]
    if data.is_dir():
        found = [
            sorted(data.glob(f"[!.]*{split}.conllu")) + sorted(data.glob(f"{split}.conllu"))
            for split in SHA256
        ]
        if not all(found):
            raise common.InputError(
                f"{data} must hold files that end in train.conllu, dev.conllu and test.conllu."
            )
        return [[sentence for path in paths for sentence in read_conllu(path)] for paths in found]
    sentences = read_conllu(data)
    if len(sentences) < 10:
        raise common.InputError(f"{data} has {len(sentences)} sentences. Splitting it takes at least 10.")
    tenth = len(sentences) // 10
    return sentences[: -2 * tenth], sentences[-2 * tenth : -tenth], sentences[-tenth:]


def build_tagger(vocabulary_size, tags):
    features = keras.Input((None, WORD_FEATURES), dtype="int32", name="features")
    x = keras.layers.Embedding(vocabulary_size, 96)(features)
    x = keras.layers.Dropout(0.3, noise_shape=(None, None, None, 1))(x)  # Drops whole features.
    x = keras.layers.Dropout(0.35)(ops.sum(x, axis=2))
    layers = [kseq.Bidirectional(kseq.LSTM(128, return_sequences=True)) for _ in range(2)]
    x = kseq.Stacked(layers, residual=True, dropout=0.35)(x, mask=ops.not_equal(features[:, :, 0], 0))
    return keras.Model(features, keras.layers.Dense(tags)(keras.layers.Dropout(0.35)(x)), name="tagger")


def predict_tags(predict, inputs):
    """The best tag ids of each sentence."""
    tags = {}
    for rows in common.batches_by_length(list(map(len, inputs)), 4 * BATCH_WORDS):
        tags.update(zip(rows, predict(common.pad([inputs[row] for row in rows])).argmax(-1), strict=True))
    return [tags[row][: len(words)] for row, words in enumerate(inputs)]


def accuracy(predicted, expected):
    return float(np.mean(np.concatenate(predicted) == np.concatenate(expected)))


def main(argv=None):
    parser = common.make_parser(__doc__, data="a CoNLL-U file, or a folder with train, dev and test files")
    parser.add_argument("--epochs", type=common.positive(int), default=14)
    options = common.start(parser, argv)
    splits, epochs = load_sentences(options.data), options.epochs
    if options.quick:
        splits, epochs = [split[:40] for split in splits], QUICK_EPOCHS

    vocabulary = common.make_feature_vocabulary([words for words, _ in splits[0]], min_count=2)
    tags = sorted({tag for split in splits for _, sentence_tags in split for tag in sentence_tags})
    x_train, x_valid, x_test = (
        [common.encode_words(words, vocabulary) for words, _ in split] for split in splits
    )
    y_train, y_valid, y_test = ([np.searchsorted(tags, row) for _, row in split] for split in splits)

    model = build_tagger(1 + WORD_FEATURES + len(vocabulary), len(tags))
    plan = [common.batches_by_length(list(map(len, x_train)), BATCH_WORDS) for _ in range(epochs)]
    model.compile(
        keras.optimizers.AdamW(
            common.cosine_rate(0.004, sum(map(len, plan))), weight_decay=0.15, beta_2=0.99
        ),
        keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.05, reduction="sum"),
    )
    validation_error = []
    with tqdm(total=sum(map(len, plan)), desc="Training") as progress:
        for batches in plan:
            for rows in batches:
                x, y = (common.pad([data[row] for row in rows]) for data in (x_train, y_train))
                real = x[:, :, 0] != 0
                # A quarter of the words pass for unknown ones, so that the model learns to tag those too.
                hidden = real & (np.random.random(real.shape) < 0.25)
                for feature in WHOLE_WORD_FEATURES:
                    x[hidden, feature] = 1 + feature
                model.train_on_batch(
                    x, np.eye(len(tags), dtype=np.float32)[y], real / np.float32(BATCH_WORDS)
                )
                progress.update()
            validation_error.append(1 - accuracy(predict_tags(model.predict_on_batch, x_valid), y_valid))
            progress.set_postfix(validation_accuracy=1 - validation_error[-1])

    errors = common.save_and_export(model, options.out, example_inputs=common.pad(x_valid[:4]))
    common.save_json(options.out / "vocabulary.json", {"tags": tags, "features": vocabulary})
    common.plot_learning_curve(
        options.out / "learning_curve.png", {"validation": validation_error}, "error rate"
    )

    predicted = predict_tags(export.load(options.out / "tagger.tflite"), x_test)
    samples = [
        " ".join(f"{word}/{tags[tag]}" for word, tag in zip(words, row, strict=True))
        for (words, _), row in zip(splits[2][:20], predicted, strict=False)
    ]
    (options.out / "samples.txt").write_text("\n".join(samples) + "\n", encoding="utf-8")
    scores = {"accuracy": accuracy(predicted, y_test), "validation_accuracy": 1 - validation_error[-1]}
    common.save_metrics(options.out, scores | errors)


if __name__ == "__main__":
    common.run(main)
