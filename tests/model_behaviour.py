"""What a saved EncoderDecoder does on this backend. As a script, it prints that for another process."""

import json
import sys

import keras
import numpy as np
from tiny_models import SOURCE, TARGET

import kseq


def behaviour(path):
    model = keras.saving.load_model(path)
    results = [model.log_probability(SOURCE, TARGET)]
    results += model.generate(SOURCE, 5, kseq.Beam(3), return_scores=True, return_attention=True)
    noise = np.linspace(0, 1, 15, dtype="float32").reshape(3, 5)
    results.append(model.generator(5, kseq.Sample(top_p=0.9)).predict((SOURCE, noise), verbose=0))
    model.compile(keras.optimizers.SGD(0.1), metrics=["sparse_categorical_accuracy"])
    history = model.fit(SOURCE, TARGET, epochs=2, shuffle=False, verbose=0).history
    results += [history[name] for name in sorted(history)]
    return [np.asarray(result).tolist() for result in results]


if __name__ == "__main__":
    print(json.dumps([keras.backend.backend(), behaviour(sys.argv[1])]))
