import keras
import numpy as np
import pytest
from support import CELLS, assert_close, normal, randomize

import kseq


def built(cell, features=3):
    cell.build((None, features))
    return cell


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("rnn", 40),
        ("simplified_gru", 2 * 40),
        ("gru", 3 * 40),
        ("gru_reset_after", 3 * 40 + 5),
        ("lstm", 4 * 40),
        ("peephole", 4 * 40 + 15),
        ("projected", 4 * 30 + 15),
        ("min_gru", 2 * 15),
        ("zoneout", 4 * 40),
    ],
)
def test_a_cell_stores_the_textbook_numbers_and_no_others(name, count):
    assert built(CELLS[name](5), features=2).count_params() == count


def test_gate_weights_have_the_state_columns_first():
    cell = built(kseq.SimpleRNNCell(2, activation=None))
    w, b, a, x = normal(2, 5), normal(2), normal(1, 2), normal(1, 3)
    cell.set_gate_weights({"W_a": w, "b_a": b.tolist()})
    assert_close(cell(x, [a])[0], np.hstack([a, x]) @ w.T + b)


@pytest.mark.parametrize("name", CELLS)
def test_setting_one_gate_weight_leaves_the_others(name):
    cell = randomize(built(CELLS[name](4)))
    before = cell.get_gate_weights()
    key = next(iter(before))
    cell.set_gate_weights({key: before[key] + 1})
    assert_close(cell.get_gate_weights(), before | {key: before[key] + 1}, 0)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [({"W_z": 0}, "no gate weight 'W_z'.*W_u"), ({"W_c": np.ones((7, 4))}, r"W_c.*\(4, 7\)")],
)
def test_bad_gate_weights_change_nothing(bad, cause):
    cell = randomize(built(kseq.GRUCell(4)))
    before = cell.get_gate_weights()
    with pytest.raises(ValueError, match=cause):
        cell.set_gate_weights({"b_u": np.ones(4)} | bad)
    assert_close(cell.get_gate_weights(), before, 0)


def test_gate_weights_before_building_are_an_error():
    with pytest.raises(ValueError, match="no weights yet"):
        kseq.GRUCell(4).get_gate_weights()


def test_kernels_are_drawn_in_the_fused_shape():
    weights = built(kseq.LSTMCell(32), features=16).get_gate_weights()
    fused = np.concatenate([weights[f"W_{gate}"] for gate in "ufoc"])
    assert_close(fused[:, :32].T @ fused[:, :32], np.eye(32))
    assert np.abs(fused[:, 32:]).max() == pytest.approx(np.sqrt(6 / (16 + 128)), rel=0.01)
    assert len(np.unique(fused[:, 32])) == 128


def test_bias_initializers():
    def biases(**options):
        weights = built(kseq.LSTMCell(2, **options)).get_gate_weights()
        return [weights[f"b_{gate}"][0] for gate in "ufoc"]

    three = keras.initializers.Constant(3)
    assert biases() == [0, 1, 0, 0]
    assert biases(unit_forget_bias=False) == [0, 0, 0, 0]
    assert biases(bias_initializer=three) == [3, 1, 3, 3]
    assert biases(gate_bias_initializers={"f": three, "o": "ones"}) == [0, 3, 1, 0]
    assert list(built(kseq.LayerNormLSTMCell(1)).shift.numpy()) == [0, 1, 0, 0]


@pytest.mark.parametrize("name", ["simplified_gru", "gru", "lstm", "min_gru", "layer_norm"])
def test_chrono_spreads_the_times_of_forgetting_up_to_the_gap(name):
    cell = built(CELLS[name](200, chrono=100))
    biases = {key[2:]: value for key, value in cell.get_gate_weights().items() if key.startswith("b_")}
    if name == "layer_norm":
        biases = dict(zip("ufoc", np.split(cell.shift.numpy(), 4), strict=True))
    times = 1 + np.exp(-biases["u"])  # The inverse of the update gate, at rest.
    assert 2 <= times.min() < 10 and 90 < times.max() <= 100.01
    assert times.mean() == pytest.approx(51, abs=6)
    assert not biases["c"].any()
    if "f" in biases:
        assert_close(biases["f"], -biases["u"])


@pytest.mark.parametrize("name", ["SimpleRNN", "GRU", "LSTM"])
def test_weights_from_keras_are_refused(name, tmp_path):
    def model(layers):
        options = {"reset_after": False} if name == "GRU" else {}
        return keras.Sequential([keras.Input((None, 3)), getattr(layers, name)(4, **options)])

    stock, ours = model(keras.layers), model(kseq)
    stock.save_weights(tmp_path / "stock.weights.h5")
    for target in ours.layers[0], ours.layers[0].cell:
        with pytest.raises(ValueError, match="from_keras"):
            target.set_weights(stock.get_weights())
    with pytest.raises(ValueError, match="from_keras"):
        ours.load_weights(tmp_path / "stock.weights.h5")
    with pytest.raises(ValueError, match="shape"):
        ours.set_weights(stock.get_weights())
