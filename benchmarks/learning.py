"""How soon `EncoderDecoder` and `LanguageModel` learn real text, with their defaults and plain Adam.

    KSEQ_DATA=... python benchmarks/learning.py [--rates 0.001 0.01] [--units 64] [--cells gru] [--data text]

Each entry is the perplexity of held-out sentences after 150 steps of 32. In brackets is that of a translator
which is given the wrong sources: the further apart the two are, the more it reads its input.
"""

import argparse
import itertools
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from timing import print_row

import kseq
from kseq.models.cells import NAMED

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import common
import language_model
import translation

STEPS, BATCH, HELD_OUT, WORDS = 150, 32, 500, 2000
ROWS = STEPS * BATCH


def tasks() -> dict[str, list[list[str]]]:
    """Columns of sentences, in a random order. The pairs are Tatoeba's longest, each side only once."""
    with zipfile.ZipFile(common.fetch(*translation.TATOEBA)) as archive:
        pairs = common.parse_pairs(archive.read("fra-eng/fra.txt").decode(), "fra.txt")
    pairs = list({french: (english, french) for english, french in dict(pairs).items()}.values())
    speeches = common.read_text(common.fetch(*language_model.SHAKESPEARE)).split("\n")
    lines = list(dict.fromkeys(line for line in speeches if len(line.split()) > 3))
    order = np.random.default_rng(0).permutation(ROWS + HELD_OUT)
    english, french = ([pairs[-1 - i][side] for i in order] for side in (0, 1))
    shakespeare = [lines[i] for i in order]
    return {
        "English to French": [english, french],
        "French to English": [french, english],
        "Shakespeare": [shakespeare],
    }


def vocabulary_of(texts: Sequence[str]) -> kseq.Vocabulary:
    layer = keras.layers.TextVectorization(WORDS)
    layer.adapt(texts[:ROWS])
    return kseq.Vocabulary(layer)


def by_counts(vocabulary: kseq.Vocabulary, texts: Sequence[str]) -> float:
    """The perplexity of a model that knows only how common each word is."""
    ids = vocabulary.encode(texts)
    counts = np.bincount(ids[:ROWS].ravel(), minlength=len(vocabulary))
    held_out = ids[ROWS:][ids[ROWS:] > 0]
    return float(np.exp(-np.log(counts[held_out] / counts[1:].sum()).mean()))


def learned(model: Any, vocabularies: Sequence[Any], columns: Sequence[list[str]], data: str) -> str:
    train: list[Any] = [column[:ROWS] for column in columns]
    if data == "tf.data":
        model.fit(tf.data.Dataset.from_tensor_slices(tuple(train)).batch(BATCH), verbose=0, shuffle=False)
    else:
        train = train if data == "text" else [v.encode(t) for v, t in zip(vocabularies, train, strict=True)]
        model.fit(*train, batch_size=BATCH, verbose=0)
    *sources, targets = (column[ROWS:] for column in columns)
    tokens = np.count_nonzero(vocabularies[-1].encode(targets))
    given = [[*sources, targets], *([source[1:] + source[:1], targets] for source in sources)]
    right, *wrong = (f"{np.exp(-np.sum(model.log_probability(*each)) / tokens):.0f}" for each in given)
    return " ".join([right, *(f"({each})" for each in wrong)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rates", nargs="+", type=float, default=[0.001])
    parser.add_argument("--units", nargs="+", type=int, default=[64, 256])
    parser.add_argument("--cells", nargs="+", choices=NAMED, default=list(NAMED))
    parser.add_argument("--data", nargs="+", choices=["arrays", "text", "tf.data"], default=["text"])
    options, columns = parser.parse_args(), tasks()
    vocabularies = {task: list(map(vocabulary_of, sides)) for task, sides in columns.items()}
    print_row(["Cell", "Units", "Rate", "Data", *columns], heading=True)
    counted = (f"{by_counts(vocabularies[task][-1], sides[-1]):.0f}" for task, sides in columns.items())
    print_row(["Word counts", "", "", "", *counted])
    for rate, data, cell, units in itertools.product(
        options.rates, options.data, options.cells, options.units
    ):
        row = []
        for task, sides in columns.items():
            keras.utils.set_random_seed(0)
            kind = kseq.EncoderDecoder if len(sides) == 2 else kseq.LanguageModel
            model = kind(*vocabularies[task], units, cell)
            model.compile(keras.optimizers.Adam(rate))
            row.append(learned(model, vocabularies[task], sides, data))
        print_row([cell, units, f"{rate:g}", data, *row])


if __name__ == "__main__":
    main()
