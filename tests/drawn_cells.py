"""Cells drawn at random from all that a program can hold, and their comparison with float64.

    PYTHONPATH=tests python tests/drawn_cells.py FIRST_SEED COUNT [PATH]

The oracle is the same equations in the backend's own float64 operations, differentiated by the backend.
"""

import contextlib
import sys

import keras
import numpy as np
from keras import ops
from step_operations import ACTIVATIONS
from support import differentiator, mixed_mask

import kseq


def positive(a):
    return 0.5 + a * a


def squashed(a):
    """Far out, a tanh rounds to 1 in float32 alone, and ties there with others and with `ceil`'s edge."""
    return ops.tanh(ops.clip(a, -3, 3))


def rolled(a, by=1):
    return ops.concatenate([a[:, by:], a[:, :by]], 1) if a.shape[1] > by else a


def across(reduction, a):
    return reduction(a, axis=-1, keepdims=True)


def flag(condition, like):
    return ops.cast(condition, like.dtype)


OF_ONE = [
    *map(keras.activations.get, ACTIVATIONS),
    *(ops.negative, ops.abs, ops.sign, ops.square, ops.sin, ops.cos, ops.erf, ops.expm1, ops.stop_gradient),
    *(ops.floor, ops.ceil, ops.round, rolled),
    *(lambda a, f=f: f(positive(a)) for f in (ops.log, ops.log1p, ops.sqrt, ops.rsqrt, ops.reciprocal)),
    lambda a: a**3 / 3,
    lambda a: ops.clip(a, -0.4, 0.6),
    lambda a: a - across(ops.mean, a),
    lambda a: a * flag(ops.equal(a, across(ops.max, a)), a),  # The winner takes all.
]
OF_TWO = [
    *(ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum),
    lambda a, b: a * b + a,
    lambda a, b: a / positive(b),
    lambda a, b: ops.power(positive(a), ops.tanh(b)),
    lambda a, b: ops.where(a < b, a, 2 * b),
    lambda a, b: ops.where((a >= 0.1) & ~(b > 0.2) | (a <= -0.7), b, -a),
    lambda a, b: a * across(ops.max, b),
    lambda a, b: a + across(ops.min, a * b + b),
    lambda a, b: a * across(ops.sum, b) / b.shape[1],
    lambda a, b: ops.concatenate([a[:, :1], b[:, 1:]], 1) if a.shape[1] > 1 else a * b[:, :1],
    lambda a, b: a * b[:, -1:],
]
OF_A_CELL = [
    lambda cell, a: a * cell.vector,
    lambda cell, a: a + ops.softplus(cell.scalar),
    lambda cell, a: ops.matmul(a, cell.matrix),
    lambda cell, a: ops.matmul(a, ops.transpose(cell.matrix)) - cell.matrix[0],
]


class DrawnCell(kseq.Cell):
    gates, state_names = ("a", "b", "c"), ("hidden", "memory")

    def __init__(self, units, draw, **kwargs):
        super().__init__(units, **kwargs)
        self.draw = draw

    def build(self, input_shape):
        self.scalar, self.vector, self.matrix = (self.add_weight((self.units,) * rank) for rank in range(3))

    def step(self, gate, state):
        random = np.random.default_rng(self.draw)

        def pick(among):
            return among[random.integers(len(among))]

        def recent():
            return pick(values[-3:] if random.random() < 0.6 else values)

        values = [*state, gate.input("c"), gate("a", state[0], ops.tanh)]
        for _ in range(random.integers(4, 13)):
            kind = random.random()
            if kind < 0.1:
                values.append(gate(pick("abc"), recent(), pick([ops.tanh, ops.sigmoid, None])))
            elif kind < 0.2:
                values.append(pick(OF_A_CELL)(self, recent()))
            elif kind < 0.55:
                function = pick(OF_ONE)
                bounded = 2 * squashed(recent()) if random.random() < 0.5 else ops.clip(recent(), -3, 3)
                values.append(function(bounded))
            else:
                values.append(pick(OF_TWO)(recent(), pick(values)))
        return squashed(values[-1] + values[-2]), squashed(sum(values[1:]) / 3)


def with_float64():
    if keras.backend.backend() != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.enable_x64()


def error_of(seed, rows=48, steps=3):
    """The worst error, as a share of what is allowed; the share of rows that were judged; and the path."""
    random = np.random.default_rng(seed)
    units, options = int(random.choice([1, 2, 5, 8, 11, 19, 33])), {"go_backwards": bool(seed % 2)}
    options |= {"return_sequences": bool(seed % 3), "return_state": True}
    tested, exact = (
        kseq.RNN(DrawnCell(units, seed, dtype=dtype), **options) for dtype in ("float32", "float64")
    )

    def normal(*shape, scale=1.0):
        return np.asarray(scale * random.normal(size=shape), "float32")

    tested.build((None, None, 3))
    with with_float64():
        exact.build((None, None, 3))
    weights = [
        normal(*w.shape, scale=units**-0.5 if w.ndim > 1 and w.shape[0] == units else 0.5)
        for w in tested.weights
    ]
    tested.set_weights(weights)
    given = normal(rows, steps, 3), normal(rows, units, scale=0.5), normal(rows, units, scale=0.5)
    mask = mixed_mask(rows, steps) if seed % 4 == 0 else None
    cotangents = [
        normal(*spec.shape) for spec in tested.compute_output_spec(keras.KerasTensor(given[0].shape))
    ]

    def results(layer, dtype, noises=(0,)):
        """For each copy of the batch, what has rows; and the weights' gradients."""
        copies = [np.concatenate([v * (1 + n * random.normal(size=v.shape)) for n in noises]) for v in given]
        x, *state = (copy.astype(dtype) for copy in copies)
        tiled = [None if v is None else np.concatenate([v] * len(noises)) for v in (mask, *cotangents)]
        outputs, gradients = differentiator(layer, "eager")(tiled[1:], x, tiled[0], state)
        arrays = [np.asarray(ops.convert_to_numpy(value), "float64") for value in (*outputs, *gradients)]
        return [array.reshape(len(noises), rows, -1) for array in arrays[:6]], arrays[6:]

    def in_float64(*noises):
        with kseq.use_path("plain"), with_float64():
            exact.set_weights([weight.astype("float64") for weight in weights])
            return results(exact, "float64", noises)

    def distance(found, wanted):
        return np.abs(found - wanted).max(-1) / np.abs(wanted).max(-1, initial=1)

    # A row that lies on a kink, or that magnifies rounding, has no right answer in float32.
    steady = np.max([distance(each, each[0]) for each in in_float64(0, *[2e-5] * 8)[0]], (0, 1)) < 4e-3
    for cotangent in cotangents:
        cotangent[~steady] = 0
    (found, d_found), (wanted, d_wanted) = results(tested, "float32"), in_float64(0)
    errors = [distance(a, b)[0, steady] for a, b in zip(found, wanted, strict=True)]
    errors += [distance(a.reshape(1, -1), b.reshape(1, -1)) for a, b in zip(d_found, d_wanted, strict=True)]
    return np.nan_to_num(np.concatenate(errors), nan=np.inf).max() / 2e-4, steady.mean(), tested.execution


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    with kseq.use_path([*sys.argv, "auto"][3]):
        for seed in range(first, first + count):
            print(seed, *error_of(seed), flush=True)
