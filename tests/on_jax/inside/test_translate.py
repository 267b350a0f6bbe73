"""Each operation of a jaxpr that the native kernel knows, and its gradient, against JAX's own."""

import jax
import keras
import numpy as np
import pytest
from step_operations import ACTIVATIONS, EXPRESSIONS, Applies
from support import assert_close, differentiator, mixed_mask, normal, ready

import kseq

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The native kernel is for a CPU.")


@jax.custom_jvp
def relu(z):
    """Named as JAX's own is, with another derivative."""
    return jax.numpy.maximum(z, 0)


relu.defjvps(lambda d, _, z: d / (1 + z * z))

OF_JAX = [
    lambda z: jax.numpy.log2(1 + z * z) + jax.numpy.hypot(z, 1 - 2 * z) + jax.lax.fmuladd(z, z, z),
    lambda z: jax.numpy.polyval(np.float32([0.1, -0.5, 2]), z) + jax.lax.one_minus_square(z),
]


@pytest.mark.parametrize(
    ("functions", "path"),
    [
        (list(map(keras.activations.get, ACTIVATIONS)), "native"),
        (EXPRESSIONS + OF_JAX, "native"),
        ([relu], "xla"),
        ([lambda z: jax.nn.softmax(z, where=np.arange(21) > 3)], "xla"),
        ([lambda z: jax.nn.softmax(z, axis=0)], "plain"),
    ],
)
def test_operations(functions, path):
    layer = ready(kseq.RNN(Applies(functions), return_state=True))
    given = [normal(5, 21, seed=i) for i in range(len(functions) + 2)], 2 * normal(5, 4, 3), mixed_mask(5, 4)
    found = differentiator(layer)(*given)
    assert layer.execution.path == path, layer.execution.reason
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer)(*given), 2e-5)


def test_functions_with_a_rule_keep_their_digits_at_any_size():
    class Wide(kseq.Cell):
        state_names = "sign", "length"

        def step(self, gate, state):
            return jax.nn.soft_sign(gate.x), jax.numpy.hypot(gate.x, gate.x / 2)

    x = np.float32([[[-np.inf, -1e30, -3, 0, 1e-30, 1, 1e30, np.inf, np.nan]]])
    layer = ready(kseq.RNN(Wide(9), return_state=True), features=9)
    *_, sign, length = layer(x)
    assert layer.execution.path == "native", layer.execution.reason
    np.testing.assert_allclose(sign, jax.nn.soft_sign(x[0]), 1e-6)
    np.testing.assert_allclose(length, np.hypot(x[0], x[0] / 2), 1e-6)
