"""The arguments of Keras's layers, with Keras as the oracle, and errors for bad ones."""

import inspect

import keras
import numpy as np
import pytest
from keras import ops
from support import assert_close, mixed_mask, normal, random_state, randomize, ready

import kseq

X = normal(5, 6, 3)
NAMES = ["SimpleRNN", "GRU", "LSTM"]


def twins(name, **options):
    """A kseq layer with random weights, and Keras's with the same."""
    if name == "GRU":
        options.setdefault("reset_after", False)
    ours, stock = ready(getattr(kseq, name)(4, **options), batch=5), getattr(keras.layers, name)(4, **options)
    stock.build(X.shape)
    weights = ours.cell.get_gate_weights()
    if name == "GRU":
        weights = {key: -value if key.endswith("_u") else value for key, value in weights.items()}

    def fused(symbol):
        order = {"SimpleRNN": "a", "GRU": "urc", "LSTM": "ufco"}[name]
        return np.concatenate([weights.get(f"{symbol}_{gate}", np.zeros(4)) for gate in order]).T

    bias = np.stack([fused("b"), fused("b_rec")]) if options.get("reset_after") else fused("b")
    stock.set_weights([fused("W")[4:], fused("W")[:4], bias][: len(stock.weights)])
    return ours, stock


@pytest.mark.parametrize("name", [*NAMES, "RNN", "Bidirectional"])
def test_every_argument_of_keras_is_taken_and_saved(name):
    parameters = list(inspect.signature(getattr(keras.layers, name).__init__).parameters.values())[2:-1]
    first = {"RNN": kseq.GRUCell(2), "Bidirectional": kseq.GRU(2)}.get(name, 2)
    config = getattr(kseq, name)(first, **{p.name: p.default for p in parameters}).get_config()
    assert {p.name for p in parameters} - {"activity_regularizer"} <= config.keys()


@pytest.mark.parametrize("name", NAMES)
def test_the_config_of_a_keras_layer_makes_its_namesake(name):
    config = getattr(keras.layers, name)(4, activation="relu", dropout=0.1, seed=3).get_config()
    ours = getattr(kseq, name).from_config(config).get_config()
    assert {key: ours[key] for key in config if key in ours} | {"activity_regularizer": None} == config | {
        "activity_regularizer": None
    }


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_sequences": True, "return_state": True},
        {"return_sequences": True, "go_backwards": True, "zero_output_for_mask": True},
        {"return_sequences": True, "unroll": True, "activation": "relu", "use_bias": False},
        {"go_backwards": True, "activation": None},
    ],
    ids=lambda options: "-".join(options),
)
def test_outputs_are_those_of_keras(name, options):
    ours, stock = twins(name, **options)
    assert_close(ours(X), stock(X))
    given = {
        "mask": ops.array(mixed_mask(5, 6)),
        "initial_state": list(map(ops.array, random_state(ours, 5))),
    }
    assert_close(ours(ops.array(X), **given), stock(ops.array(X), **given))


def test_the_other_form_of_the_gru_is_that_of_keras():
    ours, stock = twins("GRU", reset_after=True, recurrent_activation="hard_sigmoid")
    assert_close(ours(X), stock(X))
    assert not kseq.GRU(4).reset_after


@pytest.mark.parametrize("name", NAMES)
def test_training_with_regularizers_and_constraints_follows_keras(name):
    layers = twins(
        name,
        kernel_regularizer="l1",
        recurrent_regularizer=keras.regularizers.OrthogonalRegularizer(0.5),
        bias_regularizer="l2",
        activity_regularizer=None if name == "SimpleRNN" else "l2",  # Keras's SimpleRNN ignores it.
        kernel_constraint=keras.constraints.MaxNorm(0.3),
        recurrent_constraint=keras.constraints.UnitNorm(axis=1),
        bias_constraint=keras.constraints.MaxNorm(0.5),
        unroll=True,
    )
    results = []
    for layer in layers:
        model = keras.Sequential([keras.Input((6, 3)), layer])
        model.compile(keras.optimizers.SGD(0.3), "mse", run_eagerly=True)
        results.append([model.train_on_batch(X, normal(5, 4)) for _ in range(2)] + [model(X)])
    assert_close(*results)


def identity_layer(**options):
    """Its output is its input plus its state, each after dropout."""
    eye = keras.initializers.Identity()
    return kseq.SimpleRNN(
        40, None, kernel_initializer=eye, recurrent_initializer=eye, return_sequences=True, **options
    )


def test_dropout_draws_one_scaled_mask_for_each_sequence(default_path):
    layer, x = identity_layer(dropout=0.25), np.ones((50, 3, 40), "float32")
    outputs = np.array(layer(x, training=True))
    assert_close(outputs, outputs[:, :1] * np.arange(1, 4)[:, None])
    assert_close(np.unique(outputs[:, 0]), np.array([0, 4 / 3]))
    assert (outputs[:, 0] == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert len(np.unique(outputs[:, 0], axis=0)) == 50
    assert not np.array_equal(layer(x, training=True), outputs)
    assert_close(layer(x), x.cumsum(1))


def test_recurrent_dropout_draws_one_scaled_mask_for_each_sequence(default_path):
    layer, x = identity_layer(recurrent_dropout=0.5), np.zeros((50, 3, 40), "float32")
    outputs = np.array(layer(x, initial_state=np.ones((50, 40)), training=True))
    assert_close(outputs, (outputs[:, :1] > 0) * np.array([2, 4, 8])[:, None])
    assert (outputs == 0).mean() == pytest.approx(0.5, abs=0.04)


def test_recurrent_dropout_never_drops_the_carried_state():
    shut = {"u": keras.initializers.Constant(-50)}
    layer, state = kseq.GRU(4, recurrent_dropout=0.5, gate_bias_initializers=shut), normal(5, 4)
    assert_close(layer(X, initial_state=state, training=True), state)


def test_a_seed_repeats_the_dropout():
    def outputs(seed):
        return ready(kseq.LSTM(4, dropout=0.5, recurrent_dropout=0.5, seed=seed))(X, training=True)

    assert np.array_equal(outputs(1), outputs(1))
    assert not np.array_equal(outputs(1), outputs(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: kseq.LSTM(4, trainable_state=True, **options),
        lambda **options: kseq.RNN(kseq.Zoneout(kseq.PeepholeLSTMCell(4)), **options),
        lambda **options: kseq.Bidirectional(kseq.GRU(4), **options),
        lambda **options: kseq.Stacked([kseq.GRU(3), kseq.Bidirectional(kseq.GRU(2))], True, **options),
    ],
)
def test_trainable_and_dtype_reach_every_part(make):
    layer = ready(make(trainable=False, dtype="float64"))
    assert {(weight.trainable, weight.dtype) for weight in layer.weights} == {(False, "float64")}
    assert keras.backend.standardize_dtype(layer(X).dtype) == "float64"
    layer.trainable = True
    assert len(layer.trainable_weights) == len(layer.weights)


def test_options_are_read_from_the_layer_and_set_on_the_cell():
    layer = kseq.LSTM(4, "relu", dropout=0.1)
    assert (layer.units, layer.dropout, layer.activation, layer.state_size) == (
        4,
        0.1,
        keras.activations.relu,
        [4, 4],
    )
    with pytest.raises(AttributeError, match="dropout"):
        layer.dropout = 0.5
    layer.cell.dropout = 0.5
    assert layer.get_config()["dropout"] == 0.5


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: kseq.LSTM(0), "`units`"),
        (lambda: kseq.LSTM(2.5), "`units`"),
        (lambda: kseq.GRU(4, dropout=1.5), "`dropout`"),
        (lambda: kseq.GRU(4, recurrent_dropout=-0.1), "`recurrent_dropout`"),
        (lambda: kseq.GRU(4, activation="tahn"), "tahn"),
        (lambda: kseq.GRU(4, return_sequence=True), "return_sequence"),
        (lambda: kseq.GRU(4, use_cudnn="yes"), "`use_cudnn`"),
        (lambda: kseq.LSTM(4, reset_after=True), "reset_after"),
        (lambda: kseq.RNN(kseq.LSTMCell), "`cell` must be a cell"),
        (lambda: kseq.RNN(kseq.LSTM(4)), "`cell` must be a cell"),
        (lambda: kseq.RNN(4), "`cell` must be a cell"),
        (lambda: kseq.Bidirectional(keras.layers.LSTM(4)), "from_keras"),
        (lambda: kseq.Bidirectional(kseq.LSTM(4), "max"), "`merge_mode`"),
        (lambda: kseq.Bidirectional(kseq.LSTM(4), backward_layer=kseq.LSTM(4)), "go_backwards"),
        (lambda: kseq.Bidirectional(kseq.GRU(4), "sum", None, kseq.GRU(2, go_backwards=True))(X), "4 and 2"),
        (lambda: kseq.Stacked([]), "`layers`"),
        (lambda: kseq.Stacked([kseq.GRUCell(4)]), "`layers`"),
        (lambda: kseq.Stacked([kseq.GRU(4), kseq.GRU(5)], residual=True)(X), "residual"),
        (lambda: kseq.LSTM(4)(X[0]), r"rank 3.*\(6, 3\)"),
        (lambda: kseq.Stacked([kseq.GRU(4)])(keras.Input((3,))), "rank 3"),
        (lambda: ready(kseq.Bidirectional(kseq.GRU(4)))(X[0]), "rank 3"),
        (lambda: kseq.LSTM(4)(keras.Input((None, None))), "number of features"),
        (lambda: kseq.LSTM(4)([X, normal(5, 4), normal(5, 4)]), "initial_state="),
        (lambda: ready(kseq.LSTM(4), features=2)(X), "2 features.*3 features"),
        (lambda: ready(kseq.LSTM(4), features=2)(keras.Input((6, 3))), "2 features.*3 features"),
        (lambda: kseq.LSTM(4)(X, initial_state=normal(5, 4)), "2 state.*`initial_state` has 1"),
        (lambda: kseq.GRU(4)(X, initial_state=normal(5, 3)), r"`initial_state`.*\(5, 4\).*\(5, 3\)"),
        (lambda: kseq.GRU(4)(X, initial_state=normal(1, 4)), r"`initial_state`.*\(5, 4\).*\(1, 4\)"),
        (lambda: kseq.GRU(4)(X, mask=mixed_mask(5, 5)), r"`mask`.*\(5, 6\)"),
        (lambda: ready(kseq.GRU(4))(X, constants=normal(5, 2)), "`constants`"),
        (lambda: kseq.GRU(4, stateful=True)(keras.Input((6, 3))), "fixed batch size"),
        (lambda: kseq.GRUCell(4)(X[:, 0], [normal(5, 4)] * 2), "`states` has 2"),
        (lambda: randomize(ready(kseq.GRU(4))).cell(normal(5, 2), [normal(5, 4)]), "3 features.*2 features"),
    ],
)
def test_an_error_names_its_cause(action, cause):
    with pytest.raises(ValueError, match=cause):
        action()
