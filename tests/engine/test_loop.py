"""The XLA loop as it is tuned for a GPU, both directions as one loop, and what dropout and noise do in it."""

import functools

import numpy as np
import pytest
from support import (
    CELLS,
    AttendingCell,
    assert_close,
    assert_matches_oracle,
    differentiator,
    mixed_mask,
    normal,
    random_state,
    ready,
)

import kseq
from kseq.engine import device, pair
from kseq.engine.reading import read
from kseq.engine.xla import loop


@pytest.fixture(autouse=True)
def loop_for_a_gpu(monkeypatch):
    monkeypatch.setattr(loop, "FOR_GPU", loop.FOR_GPU._replace(unroll=3))  # It compiles sooner.
    with kseq.use_path("xla"), device.assume(device.Gpu((9, 0))):
        yield


def rnn(name, **options):
    return kseq.RNN(CELLS[name](5), return_sequences=True, return_state=True, **options)


@pytest.mark.parametrize(
    ("name", "steps", "backwards"),
    [("gru", 7, True), ("gru_reset_after", 4, False), ("projected", 2, False), ("leaky_skip", 6, False)],
)
def test_whole_turns_and_the_steps_left_over(name, steps, backwards):
    layer = ready(rnn(name, go_backwards=backwards))
    given = normal(5, steps, 3), mixed_mask(5, steps), random_state(layer, 5)
    assert_matches_oracle(layer, *given, run=differentiator(layer, "jit"))
    assert layer.execution.path == "xla"


def test_a_constant_of_rank_three():
    memory = [normal(5, 4, 5)]
    layer = ready(kseq.RNN(AttendingCell(5)), constants=memory)
    assert_matches_oracle(
        layer, normal(5, 4, 3), mixed_mask(5, 4), None, memory, run=differentiator(layer, "jit")
    )


def test_both_directions_run_as_one_loop(monkeypatch):
    joined, join = [], pair.join
    monkeypatch.setattr(pair, "join", lambda *both: joined.append(both) or join(*both))
    layer = ready(kseq.Bidirectional(rnn("gru_reset_after")))
    given = normal(5, 7, 3), mixed_mask(5, 7), random_state(layer, 5)
    assert_matches_oracle(layer, *given, run=differentiator(layer, "jit"))
    assert joined


def test_directions_whose_steps_differ_are_not_joined():
    def can_pair(*cells):
        layers = [ready(kseq.RNN(cell, go_backwards=bool(index))) for index, cell in enumerate(cells)]
        runs = [layer.prepare(normal(2, 2, 3), None, None, (), False, True) for layer in layers]
        return pair.can_pair([read(run.job, run.operands) for run in runs], [run.operands for run in runs])

    def scaled(scale):
        return kseq.GRUCell(4, functools.partial(lambda z, by: z * by[0], by=np.array([scale], "float32")))

    assert can_pair(scaled(2), scaled(2))
    assert not can_pair(scaled(2), scaled(3))
    assert can_pair(kseq.GRUCell(4, seed=1), kseq.GRUCell(4, seed=2))
    assert not can_pair(kseq.GRUCell(4), kseq.GRUCell(4, "relu"))
    assert not can_pair(kseq.GRUCell(4), kseq.GRUCell(5))
    assert not can_pair(kseq.GRUCell(4), kseq.SimplifiedGRUCell(4))
    assert not can_pair(kseq.PeepholeLSTMCell(4), kseq.PeepholeLSTMCell(4))
    assert not can_pair(kseq.Zoneout(kseq.GRUCell(4)), kseq.Zoneout(kseq.GRUCell(4, reset_after=True)))


def test_dropout_and_noise_are_the_plain_loop_s(monkeypatch):
    monkeypatch.setattr(
        kseq.Cell, "_uniform", lambda _, shape: np.abs(normal(*map(int, shape))).astype("float32") % 1
    )
    cell = kseq.Zoneout(kseq.GRUCell(5, dropout=0.3, recurrent_dropout=0.3), rate=0.3)
    layer = ready(kseq.Bidirectional(kseq.RNN(cell, return_sequences=True)))
    given = [normal(5, 4, 10)], normal(5, 4, 3), mixed_mask(5, 4)
    found = differentiator(layer, "jit", training=True)(*given)
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer, "graph", training=True)(*given))
    assert np.abs(found[0][0] - layer(given[1], mask=given[2])).max() > 0.05
