"""Many-to-one: labels a sentence, by three bidirectional LSTMs, each trained against adversarial inputs.

Without --data it learns English reviews by word, then the emotions of Chinese subtitles by character.
The score is the mean of five folds. The exported model is then trained on all sentences.

    python examples/sentiment.py --out out/sentiment
    python examples/sentiment.py --out out/mine --data sentences-and-labels.csv
"""

import json
import re
import sys
from collections import Counter

import common
import keras
import numpy as np
import tensorflow as tf
from common import WORD_FEATURES
from keras import ops
from tqdm import tqdm

import kseq
from kseq import export

REVIEWS = (
    "https://raw.githubusercontent.com/microsoft/ML-Server-Python-Samples/"
    "602efb8f561998d438fed0c51f63a6ecd3077248/microsoftml/202/data/sentiment_analysis"
)
REVIEW_SHA256 = {
    "amazon_cells_labelled.txt": "47003fc0a0d4840b00e96e715b6189bad09e7443a3da41c4cbe12ffc79f86ae3",
    "imdb_labelled.txt": "aef2e49e3da25714d61175e3a6e68eeef74a20a2f914318dc3be9947ea86512d",
    "yelp_labelled.txt": "c76468b7b5c6e56a0804d728345c5f84aa2142ddb214420f61cc9cfd4c00d2ea",
}
CHINESE = (
    "xed-chinese/cn-projections.tsv",
    "https://raw.githubusercontent.com/Helsinki-NLP/XED/"
    "76666d251f147cf518071bef4f8415dab6b96115/Projections/cn-projections.tsv",
    "8168bacf05f8591c2872868b0bc545d6de8fc25afd1ff49a259d235adf1374f6",
)
FOLDS, MEMBERS, BATCH_WORDS, MAX_LABELS = 5, 3, 448, 200
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, which go by character.
TOKEN = re.compile(rf"n't|\w+(?=n't)|[^\W{UNSPACED}]+|\S")


def tokenize(sentence):
    return TOKEN.findall(sentence.lower().replace("’", "'"))


def read_labelled(paths):
    """Each distinct sentence and its labels, of which it may have several, as in "1, 3"."""
    sentences, cells = zip(*(pair for path in paths for pair in common.read_pairs(path)), strict=True)
    if len(set(sentences)) < len(set(cells)):  # The labels come first.
        sentences, cells = cells, sentences
    labels = [
        {label.strip().removesuffix(".0") for label in cell.lower().split(",")} - {""} for cell in cells
    ]
    counts = Counter(label for row in labels for label in row)
    classes = {label for label, count in counts.items() if count > 1}  # Others are headers, totals or slips.
    labelled = {}
    for sentence, row in zip(sentences, labels, strict=True):
        if row & classes:
            # A repeat would leak across folds.
            labelled.setdefault(" ".join(tokenize(sentence)), sorted(row & classes))
    if not 2 <= len(classes) <= MAX_LABELS or len(labelled) < FOLDS:
        raise common.InputError(
            f"{paths[0]} has {len(classes)} labels that recur, on {len(labelled)} sentences. It needs 2 to "
            f"{MAX_LABELS}, on at least {FOLDS} rows of a sentence and its label."
        )
    if lone := sorted(counts.keys() - classes):
        print(f"Skipped the labels that occur only once: {str(lone)[:200]}", file=sys.stderr)
    return labelled


def build_member(vocabulary_size, classes):
    """The whole model, and its two halves: from words to vectors, and from vectors to scores."""
    features = keras.Input((None, WORD_FEATURES), dtype="int32", name="features")
    # From zero, a feature that training never sees stays without effect.
    x = keras.layers.Embedding(vocabulary_size, 32, embeddings_initializer="zeros")(features)
    x = keras.layers.Dropout(0.3, noise_shape=(None, None, None, 1))(x)  # Drops whole features.
    vectors, mask = ops.sum(x, axis=2), ops.not_equal(features[:, :, 0], 0)
    x = keras.layers.Dropout(0.3)(vectors)
    x = kseq.Bidirectional(kseq.LSTM(32, return_sequences=True))(x, mask=mask)
    x = ops.max(ops.where(ops.expand_dims(mask, -1), x, -1.0), axis=1)
    logits = keras.layers.Dense(classes)(keras.layers.Dropout(0.3)(x))
    model = keras.Model(features, logits)
    return model, keras.Model(features, [vectors, mask]), keras.Model([vectors, mask], logits)


def make_update(model, embed, classify, optimizer):
    """One step of adversarial training (Miyato et al., 2017), against memorizing so few sentences."""
    optimizer.build(model.trainable_weights)
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)

    def size(x):
        return ops.sqrt(ops.sum(x * x, axis=(1, 2), keepdims=True))

    @tf.function(
        input_signature=[tf.TensorSpec(model.input_shape, "int32"), tf.TensorSpec(model.output_shape)]
    )
    def update(features, targets):
        with tf.GradientTape() as tape:
            vectors, mask = embed(features, training=True)
            with tape.stop_recording():
                with tf.GradientTape() as probe:
                    probe.watch(vectors)
                    clean_loss = loss(targets, classify([vectors, mask]))
                worst = probe.gradient(clean_loss, vectors)
                # Much more than this, and a push can reverse a sentence's meaning, and training fails.
                push = 0.06 * size(vectors) * ops.divide_no_nan(worst, size(worst))
            pushed_loss = loss(targets, classify([vectors + push, mask], training=True))
        optimizer.apply(tape.gradient(pushed_loss, model.trainable_weights), model.trainable_weights)

    return update


def learn(labelled, out, epochs):
    """Cross-validates, trains on everything and exports. Any of a sentence's labels is a right answer."""
    out.mkdir(exist_ok=True)
    sentences = [sentence.split() for sentence in labelled]
    vocabulary = common.make_feature_vocabulary(sentences)
    classes = sorted({label for row in labelled.values() for label in row})
    x = [common.encode_words(words, vocabulary) for words in sentences]
    y = np.array([np.isin(classes, row) / len(row) for row in labelled.values()], np.float32)
    lengths = np.array(list(map(len, x)))
    folds = np.lexsort([np.random.random(len(y)), y.argmax(1)]).argsort() % FOLDS  # Even in each class.

    members = [build_member(1 + WORD_FEATURES + len(vocabulary), len(classes)) for _ in range(MEMBERS)]
    optimizers = [keras.optimizers.Adam() for _ in members]
    updates = [make_update(*member, optimizer) for member, optimizer in zip(members, optimizers, strict=True)]
    features = keras.Input((None, WORD_FEATURES), dtype="int32", name="features")
    model = keras.Model(
        features, keras.layers.average([whole(features) for whole, _, _ in members]), name="classifier"
    )
    variables = model.weights + [variable for optimizer in optimizers for variable in optimizer.variables]
    untrained = [(variable, variable.numpy()) for variable in variables]

    def batches(rows):
        for batch in common.batches_by_length(lengths[rows], BATCH_WORDS):
            yield common.pad([x[row] for row in rows[batch]]), y[rows[batch]]

    def accuracy(rows):
        return np.concatenate(
            [t[range(len(t)), model.predict_on_batch(f).argmax(1)] > 0 for f, t in batches(rows)]
        ).mean()

    curves, baselines = {}, []
    for fold in tqdm(range(FOLDS + 1), "Training"):  # The last round holds nothing out.
        training, held_out = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        for variable, value in untrained:
            variable.assign(value)
        for epoch in range(epochs):
            for optimizer, update in zip(optimizers, updates, strict=True):
                optimizer.learning_rate = 0.005 * np.cos(np.pi / 2 * (epoch + 0.5) / epochs) ** 2
                for batch in batches(training):
                    update(*batch)
            if len(held_out):
                curves.setdefault(f"fold {fold + 1}", []).append(accuracy(held_out))
        baselines.extend(y[held_out, (y[training] > 0).sum(0).argmax()] > 0)

    errors = common.save_and_export(model, out, example_inputs=common.pad(x[:4]))
    common.save_json(out / "vocabulary.json", {"labels": classes, "features": vocabulary})
    common.plot_learning_curve(out / "learning_curve.png", curves, "held-out accuracy")
    by_fold = [curve[-1] for curve in curves.values()]
    return {
        "accuracy": np.mean(by_fold),
        "folds": by_fold,
        "commonest_label_accuracy": np.mean(baselines),
    } | errors


def label_sentences(out, sentences):
    """Writes the exported file's answers to samples.txt."""
    run = export.load(out / "classifier.tflite")
    vocabulary = json.loads(common.read_text(out / "vocabulary.json"))
    logits = run(common.pad([common.encode_words(tokenize(s), vocabulary["features"]) for s in sentences]))
    lines = [f"{s}\t{vocabulary['labels'][row.argmax()]}\n" for s, row in zip(sentences, logits, strict=True)]
    (out / "samples.txt").write_text("".join(lines), encoding="utf-8")


def main(argv=None):
    parser = common.make_parser(__doc__, data="a file of two columns: a sentence, and its label or labels")
    parser.add_argument("--epochs", type=common.positive(int), default=10)
    options = common.start(parser, argv)
    epochs, kept = (8, slice(40)) if options.quick else (options.epochs, slice(None))

    if options.data:
        runs = {"": ([options.data], options.out, None)}
    else:
        reviews = [
            common.fetch(f"uci-sentiment/{n}", f"{REVIEWS}/{n}", sha) for n, sha in REVIEW_SHA256.items()
        ]
        runs = {
            "": (
                reviews,
                options.out,
                ["The food was great.", "The food was not great.", "It broke in a week."],
            ),
            "chinese_": ([common.fetch(*CHINESE)], options.out / "chinese", ["我很高兴见到你", "滚开"]),
        }
    metrics = {}
    for prefix, (paths, out, samples) in runs.items():
        labelled = dict(list(read_labelled(paths).items())[kept])
        metrics |= {prefix + name: value for name, value in learn(labelled, out, epochs).items()}
        label_sentences(out, samples or list(labelled)[:20])
    common.save_metrics(options.out, metrics)


if __name__ == "__main__":
    common.run(main)
