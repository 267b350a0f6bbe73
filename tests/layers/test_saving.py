import copy
import json
import zipfile

import keras
import pytest
from keras import ops
from support import CELLS, ConditionedCell, assert_close, normal, randomize

import kseq

X = normal(2, 4, 3)


def model_of(*layers):
    return randomize(keras.Sequential([keras.Input(batch_shape=X.shape), *layers]))


def reloaded(model, path, **options):
    model.save(path)
    return keras.models.load_model(path, **options)


def plain_config(layer):
    """A layer's config, less what describes one process."""

    def without_marks(entries):
        return {
            key: value for key, value in entries.items() if key not in ("shared_object_id", "build_config")
        }

    return json.loads(json.dumps(keras.saving.serialize_keras_object(layer)), object_hook=without_marks)


def test_every_argument_survives(tmp_path):
    options = {
        "activation": "softsign",
        "recurrent_activation": keras.activations.hard_sigmoid,
        "use_bias": True,
        "kernel_initializer": keras.initializers.HeNormal(3),
        "recurrent_initializer": "glorot_normal",
        "bias_initializer": "ones",
        "gate_bias_initializers": {"c": "zeros"},
        "chrono": 7,
        **dict.fromkeys(["kernel_regularizer", "recurrent_regularizer", "bias_regularizer"], "l1"),
        "activity_regularizer": keras.regularizers.L2(0.3),
        **dict.fromkeys(["kernel_constraint", "recurrent_constraint", "bias_constraint"], "non_neg"),
        **dict.fromkeys(["return_sequences", "return_state", "stateful", "unroll", "recompute"], True),
        "dropout": 0.1,
        "recurrent_dropout": 0.2,
        "seed": 5,
        "use_cudnn": False,
        "state_initializer": "random_uniform",
        "trainable_state": True,
    }
    backward = kseq.GRU(3, reset_after=True, go_backwards=True, trainable=False, **options | {"seed": 6})
    layer = kseq.Bidirectional(
        kseq.LSTM(3, unit_forget_bias=False, **options), "mul", backward_layer=backward
    )
    x = keras.Input(batch_shape=X.shape)
    model = randomize(keras.Model(x, layer(x)))
    loaded = reloaded(model, tmp_path / "model.keras")
    assert plain_config(loaded.layers[1]) == plain_config(layer)
    assert [part.use_cudnn for part in loaded.layers[1].parts] == [False, False]
    assert len(loaded.trainable_weights) == len(model.trainable_weights) == 5
    assert_close(loaded(X, training=True), model(X, training=True), 0)
    assert_close(loaded.losses, model.losses, 0)


@pytest.mark.parametrize("file", ["model.keras", "model.h5"])
def test_every_cell_in_one_stack(file, tmp_path):
    layers = [kseq.RNN(make(3, dropout=0.1)) for make in CELLS.values()]
    model = model_of(kseq.Stacked([kseq.Bidirectional(kseq.GRU(3), "sum"), *layers], True, 0.1, seed=1))
    loaded = reloaded(model, tmp_path / file)
    assert plain_config(loaded.layers[0]) == plain_config(model.layers[0])
    assert_close(loaded(X), model(X), 0)


def test_a_cell_with_constants_and_an_initial_state():
    inputs = [keras.Input((None, 3)), keras.Input((2,)), keras.Input((4,))]
    output = kseq.RNN(ConditionedCell(2))(inputs[0], initial_state=inputs[1], constants=[inputs[2]])
    model, data = randomize(keras.Model(inputs, output)), [X, normal(2, 2), normal(2, 4)]
    assert_close(copy.deepcopy(model)(data), model(data), 0)


def test_a_shared_cell_stays_shared():
    cell = kseq.GRUCell(3)
    model = model_of(kseq.RNN(cell, return_sequences=True), kseq.RNN(cell, go_backwards=True))
    loaded = copy.deepcopy(model)
    assert loaded.layers[0].cell is loaded.layers[1].cell
    assert_close(loaded(X), model(X), 0)


def test_a_clone_shares_no_weights():
    model = model_of(kseq.Stacked([kseq.RNN(kseq.GRUCell(3)), kseq.Bidirectional(kseq.LSTM(2))]))
    clone = keras.models.clone_model(model)
    assert not set(map(id, clone.weights)) & set(map(id, model.weights))
    clone.set_weights(model.get_weights())
    assert_close(clone(X), model(X), 0)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float64"])
def test_the_dtype_survives(policy):
    model = model_of(kseq.Stacked([kseq.RNN(kseq.Zoneout(kseq.GRUCell(3))), kseq.LSTM(2)], dtype=policy))
    loaded = copy.deepcopy(model)
    assert loaded.layers[0].layers[0].cell.cell.dtype_policy.name == policy
    assert_close(loaded(X), model(X), 0)


def test_a_local_class_and_function_load_through_custom_objects(tmp_path):
    class Local(kseq.GRUCell):
        pass

    def halve(z):
        return z / 2

    model = model_of(kseq.Bidirectional(kseq.RNN(Local(2, activation=halve))))
    loaded = reloaded(model, tmp_path / "model.keras", custom_objects={"Local": Local, "halve": halve})
    assert_close(loaded(X), model(X), 0)


def test_loading_stays_in_safe_mode(tmp_path):
    with pytest.warns(UserWarning, match="lambda"):
        model_of(kseq.GRU(2, activation=lambda z: z / 2)).save(tmp_path / "model.keras")
    with pytest.raises((ValueError, TypeError), match="safe_mode"):
        keras.models.load_model(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras", safe_mode=False)(X).shape == (2, 2)


def test_a_file_reaches_no_class_but_a_cell(tmp_path):
    model_of(kseq.RNN(kseq.GRUCell(2))).save(tmp_path / "model.keras")
    config = json.loads(zipfile.ZipFile(tmp_path / "model.keras").read("config.json"))["config"]["layers"][1]
    config["config"]["cell"] |= {"module": "zipfile", "class_name": "ZipFile", "registered_name": "ZipFile"}
    with pytest.raises(TypeError, match="ZipFile"):
        keras.saving.deserialize_keras_object(config)


def test_an_activation_from_keras_ops_survives(tmp_path):
    model = model_of(kseq.GRU(3, ops.softsign, ops.hard_sigmoid))
    assert_close(reloaded(model, tmp_path / "model.keras")(X), model(X), 0)
