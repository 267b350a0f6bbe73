"""Each operation of a jaxpr that the native kernel knows, and its gradient, against JAX's own."""

import jax
import keras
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


@pytest.mark.parametrize(
    ("functions", "path"),
    [(list(map(keras.activations.get, ACTIVATIONS)), "native"), (EXPRESSIONS, "native"), ([relu], "xla")],
)
def test_operations(functions, path):
    layer = ready(kseq.RNN(Applies(functions), return_state=True))
    given = [normal(5, 21, seed=i) for i in range(len(functions) + 2)], 2 * normal(5, 4, 3), mixed_mask(5, 4)
    found = differentiator(layer)(*given)
    assert layer.execution.path == path, layer.execution.reason
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer)(*given), 2e-5)
