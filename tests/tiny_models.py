"""Models that are small enough to check over every sentence."""

import itertools

import numpy as np

import kseq

SOURCE = np.array([[3, 4, 5, 2], [1, 2, 0, 0], [5, 5, 2, 0]], "int32")
TARGET = np.array([[4, 2, 0, 0, 0], [3, 1, 4, 4, 2], [2, 0, 0, 0, 0]], "int32")
CONDITION = np.array([[1, -1], [0.5, 2], [-2, 0]], "float32")
LINES = ["to be or not to be", "that is", "the question", "be not"]


def scrambled(model, scale=0.7):
    random = np.random.default_rng(5)
    model.set_weights([random.normal(0, scale, weight.shape) for weight in model.weights])
    return model


def language_model(**options):
    return scrambled(kseq.LanguageModel(5, 4, **options))


def translator(**options):
    return scrambled(kseq.EncoderDecoder(options.pop("source", 6), 5, 4, **options))


def every_sentence(max_length):
    """All that `generate` can give over 5 ids: rows that end, and rows that are cut off."""
    rows = [
        [*words, 2, *[0] * max_length][:max_length]
        for length in range(max_length + 1)
        for words in itertools.product([1, 3, 4], repeat=length)
    ]
    return np.array(rows, "int32")
