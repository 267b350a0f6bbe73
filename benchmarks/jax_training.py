"""Times a whole training step through `model.fit` on JAX and the CPU, beside stock Keras on JAX.

    python benchmarks/jax_training.py

Every model is one recurrent layer that returns sequences, Dense(1), mean squared error and Adam.
"""

import os

os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}

import keras
import numpy as np
from fitting import Fitter, regressor
from timing import geometric_mean, print_row

import kseq

SIZES = [(8, 200, 16, 32), (32, 100, 32, 64), (32, 100, 128, 128), (64, 50, 256, 256)]
ROUNDS = 3


def main() -> None:
    print_row(["Layer", "Batch, steps, features, units", "kseq, ms", "Keras, ms", "Speed-up"], heading=True)
    random, ratios = np.random.default_rng(0), []
    for name in "SimpleRNN", "GRU", "LSTM":
        for *shape, units in SIZES:
            x, y = (random.standard_normal((*shape[:2], width), "float32") for width in (shape[2], 1))
            layers = [
                getattr(library, name)(units, return_sequences=True) for library in (kseq, keras.layers)
            ]
            fitters = [Fitter(regressor(x, [layer]), x, y) for layer in layers]
            ours, theirs = 1e3 * np.median(
                [[f.step_seconds() for f in fitters] for _ in range(ROUNDS)], axis=0
            )
            ratios.append(theirs / ours)
            print_row([name, ", ".join(map(str, (*shape, units))), ours, theirs, ratios[-1]])
    print(f"\nGeometric mean: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
