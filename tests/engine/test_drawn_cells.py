"""Values and gradients of cells drawn at random, against float64."""

import numpy as np
import pytest
from drawn_cells import error_of
from keras import ops
from support import assert_close, differentiator, normal, ready

import kseq


@pytest.mark.parametrize("seed", range(6))
def test_a_drawn_cell(seed):
    error, judged, execution = error_of(seed)
    assert (error <= 1, judged > 0.5, execution.path) == (True, True, "native")


def test_a_value_that_is_computed_twice_equals_its_own_maximum():
    class Peak(kseq.Cell):
        gates, state_names = ("a",), ("hidden", "winners")

        def step(self, gate, state):
            product = state[0] * state[1]
            value = (product + gate.x) / (1 + gate.x * gate.x)
            top = ops.max(value, -1, keepdims=True)
            return gate("a", product * top, ops.tanh), ops.cast(ops.equal(value, top), "float32")

    layer, x = ready(kseq.RNN(Peak(5), return_state=True), 5), normal(2000, 1, 5)
    given = [normal(2000, 5)] * 3, x, None, [normal(2000, 5, seed=seed) for seed in (1, 2)]
    found = differentiator(layer, "eager")(*given)
    assert layer.execution.path == "native"
    np.testing.assert_array_equal(np.sum(found[0][2], 1), 1)
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer, "eager")(*given), 1e-4)
