"""Every cell against its equations in float64, on the path that users get."""

import keras
import numpy as np
import pytest
import torch
from support import (
    CELLS,
    AttendingCell,
    ConditionedCell,
    assert_close,
    assert_matches_oracle,
    differentiator,
    mixed_mask,
    normal,
    random_state,
    ready,
)

import kseq


def test_every_public_cell_is_in_the_table():
    public = [getattr(module, name) for module in (kseq, kseq.cells) for name in module.__all__]
    cells = {item for item in public if isinstance(item, type) and issubclass(item, kseq.Cell)}
    assert cells - {kseq.Cell, kseq.cells.Wrapper} - {type(make(4)) for make in CELLS.values()} == set()


@pytest.mark.parametrize("name", CELLS)
def test_outputs_and_gradients_match_the_equations(name):
    layer = ready(kseq.RNN(CELLS[name](5), return_sequences=True, return_state=True))
    run = differentiator(layer, "dynamic")
    for steps in 1, 2, 67, 260:
        x, state = normal(5, steps, 3), random_state(layer, 5)
        assert_matches_oracle(layer, x, None, state, run=run)
        assert_matches_oracle(layer, x, mixed_mask(5, steps), state, run=run)


@pytest.mark.parametrize(("cell", "shape"), [(ConditionedCell, (5, 4)), (AttendingCell, (5, 6, 4))])
def test_constants_are_seen_at_every_step_and_get_gradients(cell, shape):
    constants = [normal(*shape)]
    layer = ready(kseq.RNN(cell(4), return_sequences=True), constants=constants)
    assert_matches_oracle(layer, normal(5, 9, 3), mixed_mask(5, 9), constants=constants)


@pytest.mark.parametrize(
    "name", ["simplified_gru", "gru", "gru_reset_after", "lstm", "layer_norm", "peephole"]
)
def test_other_activations_and_no_bias(name):
    cell = CELLS[name](4, activation="softsign", recurrent_activation="hard_sigmoid", use_bias=False)
    layer = ready(kseq.RNN(cell, unroll=True))
    assert not any(key.startswith("b_") for key in cell.get_gate_weights())
    assert_matches_oracle(
        layer, normal(2, 3, 3), None, random_state(layer, 2), run=differentiator(layer, "eager")
    )


def pytorch_twin(cell):
    """PyTorch's own module with the cell's weights. Its GRU's update gate weighs the old state."""
    weights, width = cell.get_gate_weights(), cell.state_size[0]
    if isinstance(cell, kseq.GRUCell):
        module, order = torch.nn.GRU(3, cell.units, batch_first=True), "ruc"
        weights |= {"W_u": -weights["W_u"], "b_u": -weights["b_u"]}
    elif isinstance(cell, kseq.LSTMCell):
        projection = getattr(cell, "projection", 0)
        module, order = torch.nn.LSTM(3, cell.units, batch_first=True, proj_size=projection), "ufco"
    else:
        module, order = torch.nn.RNN(3, cell.units, batch_first=True), "a"
    fused = np.concatenate([weights[f"W_{gate}"] for gate in order])
    values = {
        "weight_hh_l0": fused[:, :width],
        "weight_ih_l0": fused[:, width:],
        "bias_ih_l0": np.concatenate([weights[f"b_{gate}"] for gate in order]),
        "bias_hh_l0": np.concatenate([weights.get(f"b_rec_{gate}", np.zeros(cell.units)) for gate in order]),
    }
    if isinstance(cell, kseq.ProjectedLSTMCell):
        values["weight_hr_l0"] = keras.ops.convert_to_numpy(cell.projection_kernel).T
    module.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    return module.double()


@pytest.mark.parametrize("name", ["rnn", "gru_reset_after", "lstm", "projected"])
def test_pytorch_modules_agree(name):
    layer, x = ready(kseq.RNN(CELLS[name](5), return_sequences=True, return_state=True)), normal(2, 7, 3)
    with torch.no_grad():
        output, states = pytorch_twin(layer.cell)(torch.tensor(x).double())
    states = [state[0].numpy() for state in (states if isinstance(states, tuple) else [states])]
    with kseq.use_path("plain"):
        assert_close(layer(x), [output.numpy(), *states])


def test_zoneout_keeps_units_at_its_rate_and_afresh_at_each_step():
    cell = kseq.Zoneout(kseq.SimpleRNNCell(20), rate=0.3)
    layer, x = ready(kseq.RNN(cell, return_sequences=True)), normal(50, 12, 3)
    outputs = np.array(layer(x, training=True))
    kept = outputs[:, 1:] == outputs[:, :-1]
    assert kept.mean() == pytest.approx(0.3, abs=0.02)
    assert (kept[:, 1:] & kept[:, :-1]).mean() == pytest.approx(0.09, abs=0.02)
    updated, _ = cell.cell(x[:, 5], [outputs[:, 4]])
    assert_close(outputs[:, 5], np.where(kept[:, 4], outputs[:, 4], updated))
    assert not np.array_equal(outputs, layer(x, training=True))
