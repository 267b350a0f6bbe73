"""TensorFlow graphs that are frozen, saved or sent to another process run there without kseq."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from step_operations import ACTIVATIONS, EXPRESSIONS, Applies
from support import CELLS, assert_close, mixed_mask, normal, randomize, ready
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import kseq
from kseq.engine.tensorflow import custom_op

X = normal(5, 4, 3) * mixed_mask(5, 4)[..., None]
SPEC = tf.TensorSpec([None, None, 3], name="x")

ELSEWHERE = """
import sys, numpy as np, tensorflow as tf
definition = tf.compat.v1.GraphDef.FromString(open("frozen.pb", "rb").read())
whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
x, frozen = tf.constant(np.load("x.npy")), whole.prune("x:0", "Identity:0")
loaded = tf.saved_model.load("saved")
np.save("y.npy", [frozen(x), loaded.signatures["serving_default"](x)["output_0"]])
assert "kseq" not in sys.modules
"""


def test_a_function_that_has_run_the_kernel_is_frozen_and_saved(tmp_path):
    layers = kseq.Bidirectional(kseq.GRU(4, return_sequences=True)), kseq.RNN(CELLS["layer_norm"](4))
    holder = tf.Module()
    holder.model = randomize(keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), *layers]))
    inner = tf.function(lambda x: holder.model(x))
    function = tf.function(lambda x: inner(x), input_signature=[SPEC])
    wanted = function(X)
    assert {layer.execution.path for layer in layers} == {"native"}
    frozen = convert_variables_to_constants_v2(function.get_concrete_function())
    (tmp_path / "frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    tf.saved_model.save(holder, str(tmp_path / "saved"), function.get_concrete_function())
    np.save(tmp_path / "x.npy", X)
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert_close(list(np.load(tmp_path / "y.npy")), [wanted] * 2)
    assert_close(function(X), wanted, 0)


@pytest.mark.parametrize("functions", [list(map(keras.activations.get, ACTIVATIONS)), EXPRESSIONS])
def test_both_passes_of_every_operation_are_frozen(functions):
    layer = ready(kseq.RNN(Applies(functions), return_sequences=True, return_state=True, go_backwards=True))

    @tf.function(input_signature=[SPEC], autograph=False)
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x, mask=tf.reduce_any(x != 0, -1))
        return [*outputs, *tape.gradient(outputs, [x, *layer.trainable_weights])]

    frozen = convert_variables_to_constants_v2(both.get_concrete_function(), lower_control_flow=False)
    assert layer.execution.path == "native"
    assert "KseqKernel" not in {op.type for op in frozen.graph.get_operations()}
    assert_close(frozen(tf.constant(X)), both(X), 2e-5)


def test_a_kernel_of_another_process_is_an_error():
    ready(kseq.GRU(2))(X)
    call = custom_op.OpCall(custom_op.Recipe(*custom_op.ADDING, False))
    call.key += 256
    with pytest.raises(tf.errors.InvalidArgumentError, match="another process"):
        call([tf.ones((1, 2, 1)), tf.ones((1, 1))])


def test_a_failed_registration_is_reported_and_the_xla_loop_runs(monkeypatch):
    layer = ready(kseq.GRU(2))
    wanted = layer(X)
    invoke = custom_op._invoke

    def refusing(name, *args, **options):
        return (
            invoke("SetStatus", args[-1], 3, b"refused")
            if name.startswith("Register")
            else invoke(name, *args, **options)
        )

    monkeypatch.setattr(custom_op, "_invoke", refusing)
    monkeypatch.setattr(custom_op, "_register", custom_op._register.__wrapped__)
    monkeypatch.setattr(custom_op, "obstacle", custom_op.obstacle.__wrapped__)
    assert_close(layer(X), wanted)
    assert (layer.execution.path, "register the kernel (refused)" in layer.execution.reason) == ("xla", True)
