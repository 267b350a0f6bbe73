"""The forms that users' cells take, and the mistakes that they make."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import ops
from support import (
    CELLS,
    ConditionedCell,
    LeakySkipCell,
    assert_close,
    differentiator,
    mixed_mask,
    normal,
    randomize,
    ready,
)

import kseq

X = normal(5, 4, 3)


@pytest.fixture(autouse=True)
def plain():
    with kseq.use_path("plain"):
        yield


class Unregistered(kseq.Cell):
    """Has no `get_config` and no `**kwargs`, and makes its parts in `__init__`."""

    gates = ("a",)

    def __init__(self, units, scale=1.0, activation=ops.tanh):
        super().__init__(2 * units)
        self.scale, self.activation = scale, activation
        self.norm = keras.layers.LayerNormalization()
        self.offset = keras.Variable(np.zeros(2 * units, "float32"))

    def step(self, gate, state):
        return [self.scale * self.activation(self.norm(gate("a", state[0])) + self.offset)]


class BuildsItsParts(kseq.GRUCell):
    def __init__(self, *args, width=2, **kwargs):
        super().__init__(*args, **kwargs)
        self.width = width

    def build(self, input_shape):
        super().build(input_shape)
        self.project = keras.layers.Dense(self.width)
        self.project.build((None, self.units))
        self.built = True

    def step(self, gate, state):
        (hidden,) = super().step(gate, state)
        return (hidden * ops.sigmoid(ops.sum(self.project(hidden), -1, keepdims=True)),)


class Gateless(kseq.Cell):
    def build(self, input_shape):
        self.inner = kseq.GRUCell(self.units)

    def step(self, gate, state):
        return (self.inner(gate.x, state)[0],)


class Halved(kseq.cells.Wrapper):
    def step(self, gate, state):
        return tuple(value / 2 for value in self.cell.step(gate, state))


FORMS = {
    "unregistered": lambda: Unregistered(2, 0.5),
    "builds_its_parts": lambda: BuildsItsParts(4, "softsign", width=3),
    "gateless": lambda: Gateless(4),
    "wrapper": lambda: Halved(kseq.Zoneout(LeakySkipCell(4))),
    "positional": lambda: kseq.LayerNormLSTMCell(4, "softsign"),
    "layer_as_activation": lambda: kseq.SimpleRNNCell(4, activation=keras.layers.PReLU()),
}


def model_of(layer):
    return randomize(keras.Sequential([keras.Input((None, 3)), layer]))


@pytest.mark.parametrize("form", FORMS)
def test_a_cell_is_copied_and_saved_with_no_registration(form, tmp_path):
    model = model_of(kseq.Bidirectional(kseq.RNN(FORMS[form]())))
    model.save(tmp_path / "model.keras")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for other in clone, keras.models.load_model(tmp_path / "model.keras"), pickle.loads(pickle.dumps(model)):
        assert_close(other(X), model(X), 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 2e-2), ("float64", 1e-4)])
def test_every_weight_gets_its_gradient_in_any_precision(form, policy, tolerance):
    def results(policy):
        keras.config.set_dtype_policy(policy)
        layer = ready(kseq.RNN(FORMS[form]()))
        return differentiator(layer, "eager")([normal(5, 4)], X, mixed_mask(5, 4))

    if form == "unregistered" and policy == "float64":
        pytest.skip("Its variable is float32 by its own choice.")
    expected = results("float32")
    assert all(np.abs(gradient).max() > 0 for gradient in expected[1])
    assert_close(results(policy), expected, tolerance)


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_obeys_the_protocol_of_keras(name):
    cell, mask = CELLS[name](4), mixed_mask(5, 4)
    ours = ready(kseq.RNN(cell, return_sequences=True, return_state=True))
    stock = keras.layers.RNN(cell, return_sequences=True, return_state=True)
    assert_close(stock(ops.array(X), mask=ops.array(mask)), ours(X, mask=mask))


def test_a_cell_trains_and_saves_in_a_keras_layer():
    model = model_of(keras.layers.Bidirectional(keras.layers.RNN(kseq.LSTMCell(2, recurrent_dropout=0.1))))
    model.compile("sgd", "mse")
    before = model.get_weights()
    model.train_on_batch(X, normal(5, 4))
    assert all(np.any(old != new) for old, new in zip(before, model.get_weights(), strict=True))
    assert_close(copy.deepcopy(model)(X), model(X), 0)


def test_a_cell_is_built_by_its_first_step_with_constants():
    cell, constants = ConditionedCell(4), [normal(5, 2)]
    output, _ = cell(X[:, 0], cell.get_initial_state(5), constants=constants)
    assert_close(kseq.RNN(cell)(X[:, :1], constants=constants), output)


def test_a_changed_option_reaches_compiled_code():
    layer = ready(kseq.RNN(kseq.Zoneout(kseq.SimpleRNNCell(2), 0.5)))
    with kseq.use_path("auto"):
        assert np.any(layer(X))
        layer.cell.rate = 1.0
        assert not np.any(layer(X))
    assert layer.cell.get_config()["rate"] == 1.0


def cell_with(step=lambda self, gate, state: (gate("a", state[0]),), **attributes):
    return type("Mistaken", (kseq.Cell,), {"gates": ("a",), "step": step} | attributes)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (cell_with(gates=("b",)), "gate 'a'.*`gates`"),
        (cell_with(gates=("a", "a")), "distinct"),
        (cell_with(state_names="hidden"), "state_names must be a tuple"),
        (cell_with(state_names=("hidden", "memory")), "one tensor for each of the states"),
        (cell_with(state_sizes={"hiden": 2}), "`state_sizes` names .'hiden'"),
        (cell_with(lambda self, gate, state: gate("a", state[0])), "must return a tuple"),
        (cell_with(lambda self, gate, state: (gate("a", state),)), "Unpack the state"),
        (cell_with(lambda self, gate, state: (gate("a", state[0], "tanh"),)), "must be a function"),
        (cell_with(lambda self, gate, state: (gate("a", gate.constants[0]),)), "given 0 constant"),
        (cell_with(lambda self, gate, state: (gate("a", state[0]) + gate("a", gate.x),)), "widths 4 and 3"),
        (cell_with(lambda self, gate, state: (state[0] + keras.random.normal((4,)),)), "not pure"),
        (lambda units: kseq.SimpleRNNCell(units, chrono=9), "`chrono`.*none"),
        (lambda units: kseq.GRUCell(units, gate_bias_initializers={"z": "ones"}), "names .'z'"),
        (lambda units: kseq.Zoneout(keras.layers.LSTMCell(units)), "must be a kseq cell"),
        (lambda units: kseq.Zoneout(kseq.GRUCell(units), dropout=0.1), "dropout.*cell inside"),
        (lambda units: kseq.ProjectedLSTMCell(units, projection=0), "`projection`"),
    ],
)
def test_a_mistake_is_named(cell, cause):
    with pytest.raises(ValueError, match=cause):
        kseq.RNN(cell(4))(X)


def test_a_name_that_the_engine_needs_is_refused():
    with pytest.raises(AttributeError, match="'layout'"):
        kseq.GRUCell(4).layout = "wide"
