"""What saved models do on this backend. As a script, it prints that for another process."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tiny_models import LINES, SOURCE, TARGET

import kseq


def behaviour(path):
    model = keras.saving.load_model(path)
    results = [model.log_probability(SOURCE, TARGET)]
    results += model.generate(SOURCE, 5, kseq.Beam(3), return_scores=True, return_attention=True)
    results.append(model.generate(SOURCE, 5, prefix=[[3], [], [4, 4]], forbidden=[1]))
    noise = np.linspace(0, 1, 15, dtype="float32").reshape(3, 5)
    results.append(model.generator(5, kseq.Sample(top_p=0.9)).predict((SOURCE, noise), verbose=0))
    model.compile(keras.optimizers.SGD(0.1), metrics=["sparse_categorical_accuracy"])
    history = model.fit(SOURCE, TARGET, epochs=2, shuffle=False, verbose=0).history
    results += [history[name] for name in sorted(history)]
    return [np.asarray(result).tolist() for result in [*results, *with_text(path), *transcribed()]]


def with_text(path):
    """A language model of subwords, through a corpus and through `tf.data`."""
    model = keras.saving.load_model(Path(path).with_name("text.keras"))
    model.compile(keras.optimizers.SGD(0.1))
    lines, text = kseq.Corpus(LINES, 4), tf.data.Dataset.from_tensor_slices(LINES).batch(2)
    history = model.fit(lines, batch_size=2, epochs=2, validation_data=lines, verbose=0).history
    model.fit(text, shuffle=False, verbose=0)
    return [
        *map(history.get, sorted(history)),
        model.evaluate(lines, verbose=0),
        model.log_probability(LINES),
    ]


def transcribed():
    logits = np.random.default_rng(0).normal(size=(3, 6, 3)).astype("float32")
    logits[1, :2] = logits[2, 3:] = 0
    masked = keras.layers.Masking()(logits)
    losses = kseq.CTC(reduction=None)(np.array([[1, 1, 2], [2, 0, 0], [1, 2, 0]]), masked)
    return [losses, *kseq.ctc_decode(masked), *kseq.ctc_decode(masked, width=50)]


if __name__ == "__main__":
    print(json.dumps([keras.backend.backend(), behaviour(sys.argv[1])]))
