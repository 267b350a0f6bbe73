"""`check_cell`: every cell passes it, and cells broken on purpose fail it by name."""

import itertools

import keras
import numpy as np
import pytest
from keras import ops
from support import CELLS, AttendingCell, ConditionedCell, assert_close, ready

import kseq
from kseq.testing import check_cell


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("path", ["auto", "xla"])
def test_every_cell_keeps_the_contract(name, path):
    with kseq.use_path(path):
        check_cell(CELLS[name](4), features=3, exports=path == "auto")


def test_cells_with_constants_keep_it():
    check_cell(ConditionedCell(4), constant_shapes=[(None, 2)])
    check_cell(AttendingCell(4), constant_shapes=[(None, None, 4)], exports=False)


def test_kinks_and_dropout_raise_no_false_alarm_and_the_cell_is_left_alone():
    cell = ready(kseq.RNN(kseq.GRUCell(8, "relu", "hard_sigmoid", dropout=0.2, recurrent_dropout=0.2))).cell
    before = [np.array(variable) for variable in cell.variables]
    for seed in range(3):
        check_cell(cell, exports=False, seed=seed)
    assert_close(cell.variables, before, 0)


class Sound(kseq.Cell):
    gates = ("a",)

    def step(self, gate, state):
        return (self.spoil(gate("a", state[0], ops.tanh), gate),)

    def spoil(self, hidden, gate):
        return hidden


class Misshapen(Sound):
    def spoil(self, hidden, gate):
        return hidden[:, :1]


class Random(Sound):
    def spoil(self, hidden, gate):
        return hidden + keras.random.normal(ops.shape(hidden)) if gate.training else hidden


class Counting(Sound):
    calls = itertools.count()

    def spoil(self, hidden, gate):
        return hidden + 0.01 * next(self.calls)


class Centred(Sound):
    def spoil(self, hidden, gate):
        return hidden - ops.mean(hidden, axis=0)


class OwnCall(Sound):
    def call(self, inputs, states, training=False, constants=None):
        return super().call(2 * inputs, states, training, constants)


class DividesByInput(Sound):
    def spoil(self, hidden, gate):
        return hidden / ops.sum(ops.abs(gate.x), -1, keepdims=True)


class Detached(Sound):
    def spoil(self, hidden, gate):
        return 0.97 * hidden + 0.03 * ops.stop_gradient(hidden)


class DetachedWeight(Sound):
    def build(self, input_shape):
        self.gain = self.add_weight((), "ones", name="gain")

    def spoil(self, hidden, gate):
        return hidden * ops.stop_gradient(ops.copy(self.gain))


class Forgetful(Sound):
    def __init__(self, units, scale=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.scale = scale

    def get_config(self):
        return {"units": self.units}

    def spoil(self, hidden, gate):
        return self.scale * hidden


class Exotic(Sound):
    def spoil(self, hidden, gate):
        return hidden * ops.det(ops.eye(2) + 0.1 * ops.reshape(hidden, (-1, 2, 2)))[:, None]


def changed_afterwards():
    cell = Forgetful(4)
    cell.scale = 0.5
    return cell


@pytest.mark.parametrize(
    ("make", "promise"),
    [
        (lambda: Misshapen(4), "it builds"),
        (lambda: Random(4), "step is pure"),
        (lambda: Counting(4), "step is pure"),
        (lambda: Centred(4), "rows are independent"),
        (lambda: OwnCall(4), "sequence equals steps"),
        (lambda: DividesByInput(4), "padding does not leak"),
        (lambda: Detached(4), "gradients match finite differences"),
        (lambda: DetachedWeight(4), "gradients match finite differences.*gain"),
        (lambda: Forgetful(4, scale=0.5), "saving changes nothing"),
        (changed_afterwards, "saving changes nothing"),
        (lambda: Exotic(4), "exports agree"),
    ],
)
def test_a_broken_cell_fails_by_the_name_of_its_promise(make, promise):
    if promise == "exports agree" and keras.backend.backend() != "tensorflow":
        pytest.skip("Exports need TensorFlow.")
    with kseq.use_path("plain"), pytest.raises(AssertionError, match=promise):
        check_cell(make())


def test_only_a_cell_is_taken():
    with pytest.raises(ValueError, match="must be a kseq cell"):
        check_cell(kseq.LSTM(4))
