"""The GPU kernel: on the GPU if there is one, and otherwise in an interpreter of its PTX."""

import contextlib
import functools

import keras
import numpy as np
import ptx_interpreter
import pytest
from keras import ops
from scipy import special
from step_operations import ACTIVATIONS, EXPRESSIONS, Applies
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
from kseq.engine import device
from kseq.engine.backend import backend
from kseq.engine.gpu import passes
from kseq.engine.kernels import failure_of

ON_JAX = keras.backend.backend() == "jax"


def interpreted(config, inputs, x, row_widths, sequence_widths):
    def shapes(batch, steps, _):
        return [(batch, w) for w in row_widths] + [(batch, steps, w) for w in sequence_widths]

    def run(x, *inputs):
        return ptx_interpreter.launch(config, inputs, shapes(*x.shape))

    if ON_JAX:
        import jax

        return jax.pure_callback(
            run, [jax.ShapeDtypeStruct(s, "float32") for s in shapes(*x.shape)], x, *inputs
        )
    import tensorflow as tf

    outputs = tf.numpy_function(run, [x, *inputs], [tf.float32] * len(shapes(*x.shape)), stateful=False)
    return list(map(tf.ensure_shape, tf.nest.flatten(outputs), shapes(*x.shape)))


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if ON_JAX:
        import jax

        present, exact = jax.default_backend() == "gpu", jax.default_matmul_precision("highest")
    else:
        import tensorflow as tf

        present, exact = tf.config.get_visible_devices("GPU"), contextlib.nullcontext()
        tf.config.experimental.enable_tensor_float_32_execution(False)
    if not present:
        monkeypatch.setattr(backend(), "launch", interpreted)
    if not present and not ON_JAX:  # XLA cannot compile a call to Python.
        monkeypatch.setattr(
            backend().xla._Compiled, "_call", lambda _, run, __, *given: tf.function(run)(*given)
        )
    with exact, contextlib.nullcontext() if present else device.assume(device.Gpu((9, 0))):
        yield


def assert_right(layer, batch=5, steps=3, masked=True, constants=None, mode="graph"):
    layer = ready(layer, constants=constants)
    given = normal(batch, steps, 3), mixed_mask(batch, steps) if masked else None, random_state(layer, batch)
    assert_matches_oracle(layer, *given, constants, run=differentiator(layer, mode))
    assert layer.execution.path == "kernel", layer.execution.reason


def assert_agrees_with_plain(layer, tolerance=2e-5, training=False):
    x, mask = 2 * normal(2, 2, 3), np.array([[True, True], [False, True]])
    cotangents = [normal(*spec.shape, seed=i) for i, spec in enumerate(layer.compute_output_spec(x))]
    found = differentiator(ready(layer), training=training)(cotangents, x, mask)
    assert layer.execution.path == "kernel", layer.execution.reason
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer, training=training)(cotangents, x, mask), tolerance)


@pytest.mark.parametrize("name", CELLS)
def test_every_cell_with_every_kind_of_mask(name):
    assert_right(kseq.RNN(CELLS[name](5), return_sequences=True, return_state=True))


@pytest.mark.parametrize(("name", "units"), [("lstm", 128), ("layer_norm", 70), ("min_gru", 300)])
def test_sizes_that_need_shared_memory_several_warps_or_several_registers(name, units):
    assert_right(kseq.RNN(CELLS[name](units), go_backwards=True), batch=1, steps=2, masked=False)


def test_a_block_that_takes_several_rows_of_both_directions(monkeypatch):
    monkeypatch.setattr(passes, "_MOST_BLOCKS", 2)
    assert_right(kseq.Bidirectional(kseq.GRU(5, return_sequences=True, reset_after=True)))


def test_constants_and_sizes_unknown_when_traced(monkeypatch):
    monkeypatch.setattr(passes, "_BLOCKS_FOR_ANY_BATCH", 3)
    assert_right(kseq.RNN(ConditionedCell(5)), 2, masked=False, constants=[normal(2, 4)], mode="dynamic")


def test_dropout_and_noise(monkeypatch):
    monkeypatch.setattr(
        kseq.Cell, "_uniform", lambda _, shape: np.abs(normal(*map(int, shape))).astype("float32") % 1
    )
    cell = kseq.Zoneout(kseq.GRUCell(5, dropout=0.3, recurrent_dropout=0.3), rate=0.3)
    assert_agrees_with_plain(kseq.RNN(cell, return_sequences=True, return_state=True), training=True)


@pytest.mark.parametrize("functions", [list(map(keras.activations.get, ACTIVATIONS)), EXPRESSIONS])
def test_operations(functions):
    assert_agrees_with_plain(kseq.RNN(Applies(functions), return_state=True))


def test_functions_are_accurate_over_a_wide_range():
    functions = {"sigmoid": special.expit, "erf": special.erf, "power": lambda x: np.power(x, 5.0)}
    functions |= {name: getattr(np, name) for name in ("tanh", "exp", "expm1", "log1p", "sqrt")}

    class Functions(kseq.Cell):
        state_names = tuple(functions)

        def step(self, gate, state):
            return tuple(getattr(ops, name)(gate.x, *[5.0] * (name == "power")) for name in functions)

    sizes = np.concatenate([np.geomspace(1e-6, 30, 126), [0, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype("float32")
    layer = kseq.RNN(Functions(len(x)), return_state=True)
    for found, (name, function) in zip(layer(x[None, None])[1:], functions.items(), strict=True):
        with np.errstate(all="ignore"):
            tolerance = 2e-5 if name == "power" else 4e-6
            np.testing.assert_allclose(found[0], function(x.astype("float64")), tolerance, err_msg=name)
    assert layer.execution.path == "kernel"


@pytest.mark.parametrize(
    ("layer", "constants", "reason"),
    [
        (lambda: kseq.LSTM(256), None, "do not fit"),
        (lambda: kseq.GRU(4, "sparsemax"), None, "`step`"),
        (lambda: kseq.RNN(AttendingCell(4)), [normal(2, 3, 4)], "constant"),
    ],
)
def test_the_loop_takes_what_the_kernel_cannot_and_says_why(layer, constants, reason):
    layer = layer()
    layer(normal(2, 1, 3), constants=constants)
    assert (layer.execution.path, reason in layer.execution.reason) == ("xla", True)


def test_several_cards_are_planned_for_by_the_least_shared_memory():
    assert device.Gpu.of([(8, 0), (8, 6)]).shared_bytes == device.Gpu((12, 1)).shared_bytes == 99 * 1024
    assert device.Gpu.of([(9, 0), (8, 7)]).shared_bytes == 163 * 1024
    assert device.Gpu.of([(9, 0), None]).capability is None


def test_the_test_kernel_tells_a_right_launch_from_a_wrong_one(monkeypatch):
    def failure():
        return failure_of(functools.partial(passes.add_up, device.Gpu((9, 0))))

    monkeypatch.setattr(backend(), "launch", interpreted)
    assert failure() == ""
    monkeypatch.setattr(backend(), "launch", lambda *_: [ops.zeros((1, 1))])
    assert "wrong sum" in failure()


def test_a_gpu_that_cannot_launch_the_test_kernel_takes_the_loop(monkeypatch):
    """The CPU stands in for it."""
    gpu, layer, x = backend().gpu, ready(kseq.GRU(3)), normal(2, 3, 3)
    if not device.assumed.get():
        pytest.skip("this GPU can launch it")
    monkeypatch.undo()
    monkeypatch.setattr(gpu, "target", lambda *_: device.Gpu((9, 0)))
    with device.assume(None):
        assert_matches_oracle(layer, x)
    assert (layer.execution.path, "test kernel failed" in layer.execution.reason) == ("xla", True)
