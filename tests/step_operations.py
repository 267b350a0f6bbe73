"""Operations that a step may use, for testing the kernels that are generated from steps."""

import numpy as np
from keras import ops
from support import normal

import kseq

ACTIVATIONS = [
    "celu",
    "elu",
    "exponential",
    "gelu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_shrink",
    "softmax",
    "softplus",
    "softsign",
    "squareplus",
    "tanh",
    "tanh_shrink",
]

EXPRESSIONS = [
    lambda z: ops.sin(z) * ops.cos(z) / (2 + ops.abs(z)) + ops.sqrt(1 + z**2) - ops.log(1 + ops.square(z)),
    lambda z: ops.power(ops.abs(z) + 0.5, ops.tanh(z)) + ops.log1p(ops.exp(z)) + ops.expm1(z) + ops.erf(z),
    lambda z: (
        ops.clip(z, -0.5, 0.7) + ops.maximum(z, z * z) - ops.minimum(0.1, z) + ops.reciprocal(z * z + 1)
    ),
    lambda z: ops.floor(z) + ops.ceil(z) * ops.round(2 * z) + ops.sign(z) * ops.stop_gradient(z) * z,
    lambda z: ops.where((z > 0) & ~(z >= 1) | (z < -1), z, -2 * z) + ops.cast(z <= 0.2, "float32"),
    lambda z: z - ops.max(z, -1, keepdims=True) * ops.min(z, 1)[:, None] + ops.sum(z, axis=1, keepdims=True),
    lambda z: (z - ops.mean(z, -1, keepdims=True)) / ops.std(z, -1, keepdims=True) + ops.ones_like(z),
    lambda z: ops.concatenate([z[:, 3:] * z[..., :-3], ops.tanh(z[:, 2:4]), z[:, -1:]], -1) * z[:, :1],
    lambda z: ops.concatenate(ops.split(ops.tanh(z), [4, 9], axis=1)[::-1], 1) + ops.zeros(ops.shape(z)),
    lambda z: z * np.linspace(-1, 1, 21, dtype="float32") + ops.matmul(z, normal(21, 21) / 4),
]


class Applies(kseq.Cell):
    """Keeps each function's value in a state of its own, so that one kernel tests many."""

    gates = ("a",)

    def __init__(self, functions):
        super().__init__(21)
        self.functions = functions
        self.state_names = ("hidden", *map(str, range(len(functions))))

    def step(self, gate, state):
        z = gate("a", state[0])
        return (ops.tanh(z), *(function(z) for function in self.functions))
