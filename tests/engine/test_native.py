"""The native kernel against the float64 oracles, on each vector width and at the edges of its tiling."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    CELLS,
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
from kseq.engine.cpu import processor
from kseq.engine.cpu.workspace import CHUNK
from kseq.engine.tensorflow import custom_op


def sequence_layer(cell, features=3, **options):
    return ready(kseq.RNN(cell, **{"return_sequences": True, "return_state": True, **options}), features)


@pytest.mark.parametrize("cpu", ["", "x86-64-v3", "x86-64"])
@pytest.mark.parametrize("name", ["gru", "layer_norm", "projected", "leaky_skip"])
def test_each_vector_width(name, cpu, monkeypatch):
    monkeypatch.setenv("KSEQ_CPU", cpu)
    try:
        processor.current()
    except ValueError:
        pytest.skip(f"this processor is not {cpu}")
    layer = sequence_layer(CELLS[name](37), features=19)
    assert_matches_oracle(layer, normal(7, 23, 19), mixed_mask(7, 23), random_state(layer, 7))
    assert layer.execution.path == "native"


@pytest.mark.parametrize(
    ("batch", "steps", "features", "units"),
    [
        (1, 1, 1, 1),
        (1, 2 * CHUNK + 1, 2, 16),
        (2 * CHUNK + 3, 5, 3, 17),
        (13, 30, 130, 150),
        (3, 40, 64, 128),
    ],
)
def test_any_size(batch, steps, features, units):
    layer = sequence_layer(kseq.LSTMCell(units), features, go_backwards=batch % 3 == 1)
    assert_matches_oracle(layer, normal(batch, steps, features))
    assert_matches_oracle(
        layer, normal(batch, steps, features), mixed_mask(batch, steps), random_state(layer, batch)
    )


@pytest.mark.parametrize("name", ["gru", "gru_reset_after", "zoneout", "leaky_skip"])
def test_dropout_and_noise_agree_with_the_plain_loop(name):
    layer = sequence_layer(CELLS[name](9, dropout=0.3, recurrent_dropout=0.3), zero_output_for_mask=True)
    x, mask = normal(6, 30, 3), mixed_mask(6, 30)
    cotangents = [normal(*output.shape) for output in layer(x)]
    seeds = [v for v in layer.variables if "seed" in v.name]
    results = []
    for path in "auto", "plain":
        for seed in seeds:
            seed.assign([7, 0])
        with kseq.use_path(path):
            results.append(differentiator(layer, training=True)(cotangents, x, mask))
        assert layer.execution.path == {"auto": "native", "plain": "plain"}[path]
    assert_close(*results, 1e-5)
    assert not np.allclose(results[0][0][0], layer(x, mask=mask)[0])


def test_constants():
    constant = normal(5, 4)
    layer = ready(kseq.RNN(ConditionedCell(6), return_sequences=True), constants=[constant])
    assert_matches_oracle(layer, normal(5, 40, 3), mixed_mask(5, 40), constants=[constant])
    assert layer.execution.path == "native"


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm", "layer_norm"])
def test_nan_in_a_valid_step_stays_nan_in_its_row_alone(name):
    x = normal(4, 6, 3)
    x[1, 2, 0] = np.nan
    expected = np.zeros((4, 6, 20), bool)
    expected[1, 2:] = True
    np.testing.assert_array_equal(np.isnan(sequence_layer(CELLS[name](20))(x)[0]), expected)


def test_new_lengths_and_batch_sizes_compile_nothing():
    layer = sequence_layer(kseq.GRUCell(4))
    layer(normal(2, 2, 3))
    kernels = set(custom_op.OpCall.table.libraries)
    for size in range(1, 30):
        assert layer(normal(size, 31 - size, 3))[0].shape == (size, 31 - size, 4)
    assert set(custom_op.OpCall.table.libraries) == kernels


def test_sizes_that_disagree_only_at_run_time_are_an_error():
    layer = sequence_layer(kseq.GRUCell(4))
    signature = [tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, 4])]
    call = tf.function(lambda x, state: layer(x, initial_state=[state]), input_signature=signature)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"initial_state.*one batch size"):
        call(normal(5, 2, 3), normal(2, 4))


def test_threads_repeat_a_run_exactly():
    layer = sequence_layer(kseq.LSTMCell(64), 32)
    x, run = normal(32, 40, 32), differentiator(layer)
    cotangents = [normal(*output.shape) for output in layer(x)]
    first = keras.tree.flatten(run(cotangents, x))
    for _ in range(5):
        assert_close(run(cotangents, x), first, 0)


def test_an_unknown_cpu_is_named(monkeypatch):
    monkeypatch.setenv("KSEQ_CPU", "z80")
    with pytest.raises(ValueError, match=r"KSEQ_CPU.*z80"):
        processor.current()
