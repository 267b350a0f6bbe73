"""Trains a translator, and exports it as one file that holds the beam search and the vocabularies.

python examples/translation.py --out out/translation                      # English to French, from Tatoeba
python examples/translation.py --out out/mine --data pairs.tsv            # any two languages
python examples/translate.py out/translation/translator.tflite "Where is the station?"
"""

import heapq
import itertools
import random
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import common
import keras
import numpy as np
import sacrebleu
import tensorflow as tf
from muon import Muon, without_optimizer
from translate import Pieces, Translator, split_words, tidy

import kseq
from kseq import export

TATOEBA = (
    "tatoeba-en-fr/fra-eng.zip",
    "https://raw.githubusercontent.com/modelexlab/data/adddaf33ac35572bcfeb421efec29435e7ea9332/fra-eng.zip",
    "161c93f18da3a7e6df611ed961426613260de8af06ccf8c79c977afe5135ac44",
)
BATCH_TOKENS = 2200
MOST_PASSES, MOST_UPDATES = 30, 2000
QUICK_UNITS, QUICK_UPDATES = 16, 10

Pair = tuple[np.ndarray, np.ndarray]
Split = dict[str, list[str]]  # Each source sentence, with all of its translations.


def read_pairs(path: Path | None, limit: int | None) -> list[tuple[str, str]]:
    if path:
        pairs = common.read_pairs(path)
    else:
        with zipfile.ZipFile(common.fetch(*TATOEBA)) as archive:
            pairs = common.parse_pairs(archive.read("fra-eng/fra.txt").decode(), "fra.txt")
    limit = limit or (50 if path else 10)
    tidied = [(tidy(source), tidy(target)) for source, target in pairs]
    kept = [pair for pair in tidied if all(side and count_words(side) <= limit for side in pair)]
    print(f"{len(kept):,} of {len(pairs):,} pairs have at most {limit} words a side (--max-words).")
    return kept


def count_words(text: str) -> float:
    """A lone "?" is no word. Text without spaces counts by its length."""
    return max(sum(any(map(str.isalnum, word)) for word in text.split()), len(text) / 12)


def split_by_source(pairs: Sequence[tuple[str, str]]) -> tuple[Split, Split, Split]:
    """Training, validation and test. A sentence with several translations is in only one of them."""
    groups = defaultdict(list)
    for source, target in dict.fromkeys((source.lower(), target) for source, target in pairs):
        groups[source].append(target)
    if len(groups) < 10:
        raise common.InputError(f"There are {len(groups)} different source sentences. Give at least 10.")
    items = sorted(groups.items())
    random.Random(0).shuffle(items)
    test, validation = min(2000, len(items) // 10), min(1000, len(items) // 10)
    return dict(items[test + validation :]), dict(items[test : test + validation]), dict(items[:test])


def learn_vocabulary(sentences: Iterable[str], size: int) -> kseq.Vocabulary:
    """Byte-pair encoding (Sennrich et al., 2016): from characters, keep joining the commonest neighbours."""
    counts = Counter(word for sentence in sentences for word in split_words(sentence))
    spellings = {word: list(word) for word in counts}
    characters = sorted(set("".join(counts)))
    frequency, holders = Counter(), defaultdict(set)

    def tally(word: str, sign: int) -> list[tuple[str, str]]:
        pairs = list(itertools.pairwise(spellings[word]))
        for pair in pairs:
            frequency[pair] += sign * counts[word]
            holders[pair].add(word)
        return pairs

    touched, queue, pieces = {pair for word in counts for pair in tally(word, 1)}, [], {}
    while len(pieces) < size:
        for pair in touched:
            heapq.heappush(queue, (-frequency[pair], pair))
        while queue and -queue[0][0] != frequency[queue[0][1]]:  # An entry from before its count changed
            heapq.heappop(queue)
        if not queue or -queue[0][0] < 3:
            break
        left, right = queue[0][1]
        pieces[left + right], touched = None, set()
        for word in holders.pop((left, right)):
            touched.update(tally(word, -1))
            spelling = spellings[word]
            for n in range(len(spelling) - 1):
                if spelling[n : n + 2] == [left, right]:
                    spelling[n : n + 2] = [left + right]
            touched.update(tally(word, 1))
    # Many pieces were only a stage on the way to a whole word, and would widen the output layer for nothing.
    used = {piece for spelling in spellings.values() for piece in spelling}
    tokens = [*characters, *(piece for piece in pieces if piece in used)]
    return kseq.Vocabulary(keras.layers.TextVectorization(vocabulary=tokens, standardize=None))


def encode(split: Split, model: kseq.EncoderDecoder) -> list[list[Pair]]:
    """The ids of each source sentence's pairs."""
    source, target = Pieces(model.source_vocabulary.tokens), Pieces(model.target_vocabulary.tokens)
    return [[(source.encode(text), target.encode(t)) for t in targets] for text, targets in split.items()]


def batches(groups: Sequence[Sequence[Pair]], size: int) -> tf.data.Dataset:
    """Endless batches of `size` target pieces. Sorting by both lengths leaves next to no padding."""

    def passes() -> Iterator[tuple[np.ndarray, ...]]:
        for turn in itertools.count():
            # Translations of one sentence mostly differ in an ending, so a pass takes only one of them.
            rows = [pairs[(turn + n) % len(pairs)] for n, pairs in enumerate(groups)]
            sources, targets = np.array([[len(side) for side in row] for row in rows]).T
            order = np.lexsort((np.random.random(len(rows)), sources, targets))
            parts = np.split(order, np.flatnonzero(np.diff(np.cumsum(targets[order]) // size)) + 1)
            for index in np.random.permutation(len(parts)):
                yield tuple(common.pad([rows[n][side] for n in parts[index]]) for side in (0, 1))

    ids = tf.TensorSpec((None, None), "int32")
    return tf.data.Dataset.from_generator(passes, output_signature=(ids, ids)).prefetch(4)


def bleu(translations: Sequence[str], split: Split) -> float:
    """Lower-cased sacreBLEU with all references; by character for a language without spaces."""
    text = " ".join(itertools.chain(*split.values()))
    spaced = sum(unicodedata.east_asian_width(character) == "W" for character in text) < len(text) / 3
    scorer = sacrebleu.BLEU(lowercase=True, tokenize="13a" if spaced else "char")
    return scorer.corpus_score(translations, list(itertools.zip_longest(*split.values()))).score


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.make_parser(__doc__, data="a text file of two columns: a sentence and its translation")
    parser.add_argument(
        "--reverse", action="store_true", help="translate from the second column to the first"
    )
    parser.add_argument("--max-words", type=common.positive(int), help="10 for Tatoeba, 50 for --data")
    parser.add_argument(
        "--updates", type=common.positive(int), help="training steps; more take longer and score higher"
    )
    parser.add_argument("--beam", type=common.positive(int), default=5, help="the width of the search")
    options = common.start(parser, argv)

    pairs = [pair[::-1] if options.reverse else pair for pair in read_pairs(options.data, options.max_words)]
    train, validation, test = split_by_source(pairs[:: len(pairs) // 300 + 1] if options.quick else pairs)
    units = QUICK_UNITS if options.quick else 256
    model = kseq.EncoderDecoder(
        learn_vocabulary(train, 5000),
        learn_vocabulary(itertools.chain(*train.values()), 4000),
        units,
        cell="lstm",
        num_layers=2,
        encoder_layers=1,
        encoder_units=units // 2,
        tie_embeddings=True,
        dropout=0.15,
        name="translator",
    )
    groups, held_out = encode(train, model), itertools.chain(*encode(validation, model))
    tokens = sum(len(pairs[0][1]) for pairs in groups)
    size = min(BATCH_TOKENS, tokens // 20 + 1)
    enough = min(MOST_PASSES * tokens // size, MOST_UPDATES)
    updates = QUICK_UPDATES if options.quick else options.updates or enough
    model.compile(Muon(6e-3, updates, weight_decay=0.1))
    history = model.fit(
        batches(groups, size),
        steps_per_epoch=-(-updates // 10),
        epochs=10,
        shuffle=False,
        validation_data=[common.pad(side) for side in zip(*held_out, strict=True)],
        validation_batch_size=256,
        callbacks=[keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)],
        verbose=2,
    ).history
    model = without_optimizer(model)
    model.save(options.out / "translator.keras")
    curves = {"training": history["loss"], "validation": history["val_loss"]}
    common.plot_learning_curve(
        options.out / "learning_curve.png", curves, "nats a piece", "tenths of the training"
    )

    longest = max(len(target) for pairs in groups for _, target in pairs)
    generator = model.generator(
        longest + 5, kseq.Beam(options.beam, length_penalty=1.0), return_attention=True
    )
    report = export.to_tflite(generator, options.out / "translator.tflite")
    print(report)

    # From here on, only the exported file is used.
    translator = Translator(options.out / "translator.tflite")
    translations = translator.translate(list(test))
    examples = itertools.islice(zip(test.items(), translations, strict=True), 50)
    lines = (
        f"{source}\n  translation: {found}\n  reference:   {known[0]}\n"
        for (source, known), found in examples
    )
    (options.out / "samples.txt").write_text("".join(lines), encoding="utf-8")
    translator.draw_attention(max(list(test)[:10], key=len), options.out / "attention.png")
    common.save_metrics(
        options.out,
        {
            "bleu": bleu(translations, test),
            "validation_bleu": bleu(translator.translate(list(validation)), validation),
            "test_sentences": len(test),
            "tflite_error": report.max_error,
            "tflite_bytes": report.size,
        },
    )


if __name__ == "__main__":
    common.run(main)
