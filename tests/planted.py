"""A right model, and copies of it that each have one fault. A copy's file stands for a wrong export."""

import keras
import numpy as np
from keras import layers, ops
from support import mixed_mask, normal, randomize

import kseq

UNITS, STEPS = 6, 40
OFFSETS, SCALES = np.array([1000, 0, 0.02], "float32"), np.array([30, 1, 0.01], "float32")


def recordings():
    """Padded, with one loud clip, and with an event in one clip of thirty."""
    x = normal(120, STEPS, 4)
    x[77] *= 3
    x[::30, 20:24, 0] = 9
    x[1:7] *= mixed_mask(6, STEPS)[..., None]
    return x


def swapped(values, a, b):
    return values | {a: values[b], b: values[a]}


def without(x, channel):
    return x * (np.arange(x.shape[-1]) != channel).astype("float32")


def delayed(x):
    shift = layers.Conv1D(x.shape[-1], 2, padding="causal", use_bias=False)
    y = shift(x)
    shift.set_weights([np.stack([np.eye(x.shape[-1]), np.zeros([x.shape[-1]] * 2)])])
    return y


class Clock(kseq.Cell):
    """Counts the frames, and starts over after `period`."""

    gates = ("unused",)

    def __init__(self, period):
        super().__init__(1)
        self.period = period

    def step(self, gate, state):
        return (ops.where(state[0] < self.period - 0.5, state[0], 0 * gate.input("unused")) + 1,)


def clock(x, period=60):
    return kseq.RNN(Clock(period), return_sequences=True)(x)


# By the place at which each is planted.
FAULTS = {
    "input": {
        "a frame late": delayed,
        "features reversed": lambda x: ops.concatenate(ops.split(x, 4, -1)[::-1], -1),
        "a feature lost": lambda x: without(x, 2),
        "input doubled": lambda x: 2 * x,
        "input clipped": lambda x: ops.clip(x, -1, 1),
        "only loud input clipped": lambda x: ops.clip(x, -4.5, 4.5),
        "input unsigned": ops.abs,
        "padding not seen": lambda x: x + 1e-3,
        "quiet frames taken for padding": lambda x: ops.where(ops.abs(x) < 0.03, 0 * x, x),
    },
    "gates": {
        "update and forget gates swapped": lambda g: swapped(g, "u", "f"),
        "forget and output gates swapped": lambda g: swapped(g, "f", "o"),
        "a gate inverted": lambda g: g | {"f": 1 - g["f"]},
        "output gate left open": lambda g: g | {"o": 0 * g["o"] + 1},
        "candidate negated": lambda g: g | {"c": -g["c"]},
        "candidate rectified": lambda g: g | {"c": ops.relu(g["c"])},
    },
    "state": {
        "memory lost": lambda s: (s[0], 0 * s[1]),
        "hidden state lost": lambda s: (0 * s[0], s[1]),
        "states swapped": lambda s: s[::-1],
        "memory clipped": lambda s: (s[0], ops.clip(s[1], -0.3, 0.3)),
        "memory on a wrong scale": lambda s: (s[0], s[1] / 2),
        "memory with a wrong zero point": lambda s: (s[0], s[1] + 0.2),
        "one unit's memory lost": lambda s: (s[0], without(s[1], 1)),
    },
    "weights": {
        "bias lost": lambda w: w | {name: 0 * w[name] for name in w if name[0] == "b"},
        "weights transposed": lambda w: w | {"W_c": np.hstack([w["W_c"][:, :UNITS].T, w["W_c"][:, UNITS:]])},
        "weights in two bits": lambda w: {name: np.round(value) for name, value in w.items()},
    },
    "values": {
        "output a frame late": delayed,
        "channels swapped": lambda y: ops.concatenate(ops.split(y, 3, -1)[::-1], -1),
        "output clipped": lambda y: ops.minimum(y, 0.1),
        "output's gain wrong": lambda y: 1.3 * y,
        "variation lost behind an offset": lambda y: without(y, 0),
        "smallest channel lost": lambda y: without(y, 2),
        "first frame wrong": lambda y: y + 2 * ops.relu(2 - clock(y)),
        "a click in every 30 frames": lambda y: y + 3 * ops.relu(clock(y, 30) - 29),
        "wrong after 30 frames": lambda y: y + ops.clip(clock(y) - 30, 0, 1),
    },
    "scores": {
        "rare class lost": lambda z: ops.minimum(z, -1),
        "false alarms": lambda z: z + 8,
    },
}
NAMES = [name for place in FAULTS.values() for name in place]


def planted(place, fault):
    return FAULTS[place].get(fault, lambda value: value)


class LSTMCell(kseq.Cell):
    gates, state_names = ("u", "f", "o", "c"), ("hidden", "memory")

    def __init__(self, fault):
        super().__init__(UNITS)
        self.fault = fault

    def step(self, gate, state):
        hidden, memory = planted("state", self.fault)(state)
        g = {name: gate(name, hidden, ops.tanh if name == "c" else ops.sigmoid) for name in self.gates}
        g = planted("gates", self.fault)(g)
        memory = g["u"] * g["c"] + g["f"] * memory
        return g["o"] * ops.tanh(memory), memory


def model(fault=None):
    given = keras.Input((None, 4), name="x")
    x = planted("input", fault)(given)
    rnn, head = kseq.RNN(LSTMCell(fault), return_sequences=True), layers.Dense(3)
    y = head(rnn(layers.Masking()(x)))
    randomize(head)
    weights = randomize(rnn).cell.get_gate_weights()
    rnn.cell.set_gate_weights(planted("weights", fault)({name: 2 * w for name, w in weights.items()}))
    scores = planted("scores", fault)(3 * x[..., :1] - 12)
    return keras.Model(
        given, {"y": planted("values", fault)(y) * SCALES + OFFSETS, "event": ops.sigmoid(scores)}
    )
