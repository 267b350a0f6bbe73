"""The XLA loop on TensorFlow: how often it compiles, and what a GPU's training step holds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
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
from kseq.engine import device
from kseq.engine.tensorflow import xla
from kseq.engine.tensorflow.padding import Padding


@pytest.fixture(autouse=True)
def xla_path():
    with kseq.use_path("xla"):
        yield


def test_sizes_that_are_padded_give_the_same_numbers():
    layer = ready(kseq.GRU(5, return_sequences=True, return_state=True, go_backwards=True))
    run = differentiator(layer, "dynamic")
    for batch, steps in (9, 17), (10, 24):
        given = normal(batch, steps, 3), mixed_mask(batch, steps), random_state(layer, batch)
        assert_matches_oracle(layer, *given, run=run)


def test_a_padded_row_puts_no_nan_in_the_gradients():
    class Normalized(kseq.Cell):
        gates = ("a",)

        def step(self, gate, state):
            return (gate("a", state[0], keras.ops.tanh) / keras.ops.norm(gate.x, axis=-1, keepdims=True),)

    layer, given = ready(kseq.RNN(Normalized(4))), ([normal(9, 4)], normal(9, 3, 3))
    found = differentiator(layer, "eager")(*given)
    with kseq.use_path("plain"):
        assert_close(found, differentiator(layer, "eager")(*given))


def test_many_sizes_share_few_shapes(monkeypatch):
    shapes = set()

    def forward(_, operands, save, steps):
        shapes.add(tuple(operands.x.shape))
        return kseq.engine.Result(None, operands.state), None

    monkeypatch.setattr(xla._Compiled, "forward", forward)
    layer = ready(kseq.SimpleRNN(2), features=1)
    for batch, steps in zip(range(33, 65), range(520, 1024, 16), strict=True):
        layer(np.zeros((batch, steps, 1), "float32"))
    assert shapes <= {(batch, steps, 1) for batch in (40, 48, 56, 64) for steps in (768, 1024)}


@pytest.mark.parametrize(
    ("sizes", "padded"), [((1, 0), (1, 16)), ((8, 16), (8, 16)), ((9, 17), (10, 24)), ((64, 97), (64, 128))]
)
def test_sizes_round_up_alike_whether_known_when_traced_or_not(sizes, padded):
    def pad(x):
        padding = Padding(x)
        larger = padding.operands(kseq.engine.Operands(x, None, ())).x
        return larger, padding.cut_sequence(larger)

    x = tf.constant(normal(*sizes, 1))
    for run in pad, tf.function(pad, input_signature=[tf.TensorSpec([None, None, 1])]):
        larger, restored = run(x)
        assert larger.shape[:2] == padded
        np.testing.assert_array_equal(restored, x)


def test_padding_does_not_hide_a_state_of_another_batch_size():
    layer = ready(kseq.SimpleRNN(2))
    specs = tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, 2])
    call = tf.function(lambda x, state: layer(x, initial_state=[state]), input_signature=specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="one batch size"):
        call(normal(3, 2, 3), normal(4, 2))


def test_constants_of_ever_new_shapes_stop_being_compiled_for():
    layer, paths = ready(kseq.RNN(AttendingCell(2)), constants=[normal(1, 2, 2)]), []
    for positions in range(2, 8):
        specs = tf.TensorSpec([1, 3, 3]), tf.TensorSpec([1, positions, 2])
        tf.function(lambda x, memory: layer(x, constants=[memory])).get_concrete_function(*specs)
        paths.append(layer.execution.path)
    assert paths == ["xla"] * 4 + ["plain"] * 2


@pytest.mark.parametrize(("asked", "path"), [("auto", "kernel"), ("xla", "xla")])
def test_a_gpu_s_whole_training_step_compiles_with_sizes_unknown_when_traced(asked, path):
    layer = kseq.Bidirectional(kseq.GRU(4, recurrent_dropout=0.1))
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), layer, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    specs = tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, 1])
    step = tf.function(lambda x, y: model.train_step((x, y)), jit_compile=True, input_signature=specs)
    with kseq.use_path(asked), device.assume(device.Gpu((9, 0))):
        text = step.experimental_get_compiler_ir(tf.zeros([6, 25, 3]), tf.zeros([6, 1]))(stage="hlo")
    assert layer.execution.path == path
    calls = [line for line in text.splitlines() if " custom-call(" in line]
    assert all("__gpu$xla.gpu.ptx" in call and "f32[12,4]" in call for call in calls)  # Both directions' rows
    assert bool(calls) == (path == "kernel")
    assert (" opt-barrier(" in text) == (path == "xla")
    assert not any(f" {transfer}(" in text for transfer in ("send", "recv", "infeed", "outfeed"))


@pytest.fixture
def uncompiled_step():
    """The operations that a GPU's two passes run when the model is not compiled whole."""
    layer = ready(kseq.LSTM(4))

    @tf.function(input_signature=[tf.TensorSpec([None, None, 3])])
    def step(x):
        with tf.GradientTape() as tape:
            outputs = layer(x, training=True)
        return tape.gradient(outputs, layer.trainable_weights)

    with kseq.use_path("auto"), device.assume(device.Gpu((9, 0))):
        graph = step.get_concrete_function().graph
    needed, pending = set(), [*(output.op for output in graph.outputs), *graph.control_outputs]
    while pending:
        if (operation := pending.pop()) not in needed:
            needed.add(operation)
            pending += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return needed


def test_each_pass_s_kernel_runs_once_and_stays_on_the_gpu(uncompiled_step):
    calls = [operation for operation in uncompiled_step if operation.type.endswith("PartitionedCall")]
    assert [tf.DeviceSpec.from_string(call.device).device_type for call in calls] == ["GPU", "GPU"]


def test_no_size_is_computed_on_the_gpu(uncompiled_step):
    # On a GPU, these leave their results in its memory, where a size would have to be fetched from.
    on_device = {"All", "GatherV2", "LowerBound", "Prod", "SelectV2", "UpperBound"}
    sizes = [op for op in uncompiled_step if op.type in on_device and not op.outputs[0].dtype.is_floating]
    assert {tf.DeviceSpec.from_string(operation.device).device_type for operation in sizes} == {"CPU"}


def test_a_device_without_xla_takes_the_plain_loop(monkeypatch):
    def refuse(x):
        return tf.numpy_function(np.negative, [x], x.dtype)  # XLA cannot compile it.

    assert xla._is_available.__wrapped__(False)
    monkeypatch.setattr(tf, "negative", refuse)
    monkeypatch.setattr(xla, "_is_available", xla._is_available.__wrapped__)
    layer = ready(kseq.GRU(2))
    assert_matches_oracle(layer, normal(2, 3, 3))
    assert (layer.execution.path, "XLA is not available" in layer.execution.reason) == ("plain", True)
