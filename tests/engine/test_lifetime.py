"""What a model leaves behind when it is dropped or interrupted."""

import functools
import gc
import signal
import subprocess
import sys
import weakref

import keras
import numpy as np
import pytest
from support import assert_close, normal, ready

import kseq
from kseq.base.interrupts import uninterrupted
from kseq.engine.backend import backend
from kseq.engine.cpu import processor, table

X = normal(4, 5, 3)


@pytest.mark.parametrize("path", ["auto", "xla"])
def test_a_dropped_model_is_freed(path):
    def used():
        model = keras.Sequential([keras.Input((None, 3)), kseq.RNN(kseq.PeepholeLSTMCell(3))])
        model.compile("sgd", "mse")
        with kseq.use_path(path):
            model.fit(X, X[:, 0], verbose=0)
            model.predict(X, verbose=0)
        cell = model.layers[0].cell
        return weakref.ref(cell), weakref.ref(cell.weights[0].value)

    references = used()
    keras.backend.clear_session()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_unused_kernels_are_freed_and_come_back_when_a_graph_needs_them(monkeypatch):
    monkeypatch.setattr(table, "SPARE", 2)
    libraries, layer = backend().cpu_kernel.table.libraries, ready(kseq.SimpleRNN(41))
    live = [ready(kseq.SimpleRNN(units)) for units in (42, 43, 44)]
    model = keras.Sequential([keras.Input((None, 3)), layer])
    wanted = model.predict_on_batch(X)
    own, _ = list(libraries)[-1], [each(X) for each in live]
    held = set(list(libraries)[-3:])
    layer.cell.compiled.clear()  # Only the graph is left.
    if keras.backend.backend() == "tensorflow":  # Its graph holds the step, for a gradient.
        calls = backend().cpu_kernel.table._calls
        for call in [call for call, key in calls.items() if key == own]:
            del calls[call]
    for units in range(45, 50):
        ready(kseq.SimpleRNN(units))(X)
        gc.collect()
    assert own not in libraries and held <= set(libraries)
    assert_close(model.predict_on_batch(X), wanted, 0)


def test_a_kernel_that_cannot_be_compiled_is_an_error(monkeypatch):
    def fail(*_):
        raise MemoryError("no room for code")

    ready(kseq.SimpleRNN(2))(X)
    layer = ready(kseq.SimpleRNN(51))
    with (
        monkeypatch.context() as patch,
        pytest.raises(Exception, match=r"could not compile its kernel|no room"),
    ):
        patch.setattr(processor, "Library", fail)
        np.asarray(layer(X))
    found = layer(X)
    with kseq.use_path("plain"):
        assert_close(found, layer(X))


@pytest.mark.parametrize(("presses", "finishes"), [(1, True), (2, False)])
def test_one_ctrl_c_waits_for_the_block_s_end_and_two_do_not(presses, finishes, request):
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    handler, done = signal.default_int_handler, False
    signal.signal(signal.SIGINT, handler)  # A shell's background job ignores the signal.
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        done = True
    assert (done, signal.getsignal(signal.SIGINT)) == (finishes, handler)


INTERRUPTED = """
import os, signal, time, keras, numpy as np, kseq
from kseq.engine.cpu import processor

def interrupting(function):
    def interrupted(*given):
        if armed and armed.pop():
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)
        return function(*given)
    return interrupted

signal.signal(signal.SIGINT, signal.default_int_handler)
armed, x = [], np.ones((4, 5, 3), "float32")
for units, (owner, name) in enumerate([(processor.Library, "__init__")] * 2 + [(kseq.GRUCell, "step")], 2):
    model = keras.Sequential([keras.Input((None, 3)), kseq.GRU(units), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    setattr(owner, name, interrupting(getattr(owner, name)))
    armed.append(True)
    try:
        model.train_on_batch(x, x[:, 0, :1])
        time.sleep(5)
        raise SystemExit("The interrupt was lost.")
    except KeyboardInterrupt:
        losses = [model.train_on_batch(x, x[:, 0, :1]) for _ in range(5)]
        assert losses[-1] < losses[0]

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

try:
    Finalized()
    for _ in range(500):
        time.sleep(0.01)
    raise SystemExit("The interrupt in a finalizer was lost.")
except KeyboardInterrupt:
    pass
"""


def test_ctrl_c_while_tracing_or_compiling_is_a_keyboard_interrupt_and_the_model_still_trains():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
