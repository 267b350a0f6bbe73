"""Training, generating and JAX's own transformations, with KERAS_BACKEND=jax."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import keras
import numpy as np
import pytest
from small_training import X, fitted
from support import (
    CELLS,
    assert_close,
    assert_matches_oracle,
    differentiator,
    mixed_mask,
    normal,
    random_state,
    ready,
)

import kseq
from kseq.engine.recompute import SEGMENT

ON_A_GPU = "kernel"


@pytest.fixture(scope="module")
def expected():
    with kseq.use_path("plain"):
        return fitted().get_weights()


def test_fit_gives_the_plain_loop_s_weights_and_the_model_is_saved(expected, tmp_path):
    model = fitted()
    assert_close(model.get_weights(), expected)
    assert model.layers[2].execution.path == ("native" if jax.default_backend() == "cpu" else ON_A_GPU)
    folder = Path(os.environ.get("KSEQ_HANDOVER", tmp_path))  # test_backend.py exports it from there.
    model.save(folder / "trained.keras")
    np.savez(folder / "trained.npz", x=X, y=model.predict(X, verbose=0))


def test_mixed_precision_trains_close_to_float32(expected):
    keras.config.set_dtype_policy("mixed_bfloat16")
    assert_close(fitted().get_weights(), expected, 1e-2)


def test_recompute():
    layer, steps = ready(kseq.GRU(5, return_sequences=True, go_backwards=True, recompute=True)), SEGMENT + 7
    assert_matches_oracle(layer, normal(5, steps, 3), None, random_state(layer, 5))


def test_no_rows_and_no_steps():
    layer = ready(kseq.GRU(2, return_sequences=True, return_state=True))
    for batch, steps in (0, 3), (2, 0):
        given = normal(batch, steps, 3), mixed_mask(batch, steps), random_state(layer, batch)
        assert_matches_oracle(layer, *given, run=differentiator(layer))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum()),
        jax.hessian,
        lambda f: lambda x: jax.vmap(jax.grad(f))(jax.numpy.stack([x, -x])),
    ],
)
def test_second_order_gradients_and_vmap(transform):
    layer, x = ready(kseq.RNN(CELLS["peephole"](3))), normal(2, 4, 3)
    found = jax.jit(transform(lambda x: (layer(x) ** 2).sum()))(x)
    with kseq.use_path("plain"):
        assert_close(found, jax.jit(transform(lambda x: (layer(x) ** 2).sum()))(x))


def test_a_traced_value_from_outside_the_cell_gets_its_gradient():
    scales = [1.0]

    class Scaled(kseq.Cell):
        def step(self, gate, state):
            return (state[0] + scales[-1] * gate.x,)

    layer, x = kseq.RNN(Scaled(3)), normal(2, 5, 3)
    layer(x)
    assert_close(jax.grad(lambda scale: scales.append(scale) or layer(x).sum())(0.5), x.sum())


def test_jax_exports_a_layer_for_any_batch_and_length():
    layer = ready(kseq.GRU(3, return_sequences=True))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, steps, 3"), "float32")
    assert_close(jax.export.export(jax.jit(lambda x: layer(x)))(spec).call(X), layer(X))


MODELS = """
import sys
sys.modules["tensorflow"] = None  # Importing it now fails.
import keras, numpy as np, kseq

keras.utils.set_random_seed(0)
source = np.array([[3, 4, 5, 2], [5, 3, 2, 0]], "int32")
target = np.array([[5, 4, 3, 2], [3, 5, 2, 0]], "int32")
speaker, translator = kseq.LanguageModel(6, 16, cell="lstm"), kseq.EncoderDecoder(6, 6, 16)
for model, data in (speaker, [target]), (translator, [source, target]):
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(*[np.tile(part, (80, 1)) for part in data], batch_size=2, shuffle=False, verbose=0)
np.testing.assert_array_equal(speaker.generate(target[:, :1], 3, kseq.Sample(top_k=1)), target[:, 1:])
np.testing.assert_array_equal(translator.generate(source, 4, kseq.Beam(2)), target)
"""


def test_models_learn_and_generate_with_no_tensorflow():
    done = subprocess.run([sys.executable, "-c", MODELS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_function_that_has_run_the_kernel_is_exported_with_its_gradient():
    layer = ready(kseq.Bidirectional(kseq.RNN(CELLS["layer_norm"](3), return_sequences=True)))
    function = jax.jit(jax.value_and_grad(lambda x: (layer(x, mask=mixed_mask(*X.shape[:2])) ** 2).sum()))
    wanted, exported = function(X), jax.export.export(function)(X)
    assert "kseq_kernel" not in exported.mlir_module() and "kseq_kernel" in function.lower(X).as_text()
    assert_close(exported.call(X), wanted, 2e-5)


def test_model_export_with_a_fixed_shape(tmp_path):
    import tensorflow as tf

    model = keras.Sequential([keras.Input((None, 3)), kseq.GRU(4)])
    model.export(tmp_path, verbose=False, input_signature=[keras.InputSpec(shape=X.shape, dtype="float32")])
    loaded = tf.saved_model.load(tmp_path)
    assert_close(np.array(loaded.serve(X)), model(X))


CACHED = """
import sys, jax, keras, numpy as np, kseq
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for units in range(2, int(sys.argv[2])):  # Other kernels come first in one of the processes.
    kseq.SimpleRNN(units)(np.ones((1, 2, 3), "float32"))
keras.utils.set_random_seed(0)
layer, x = kseq.GRU(4), np.ones((2, 5, 3), "float32")
layer.build(x.shape)
def cached(x):
    return layer(x).sum()
print(jax.jit(jax.grad(cached))(x).sum())
"""


def test_the_persistent_cache_serves_another_process(tmp_path):
    commands = [[sys.executable, "-c", CACHED, tmp_path, str(others)] for others in (2, 3)]
    first, second = (subprocess.run(command, capture_output=True, check=True).stdout for command in commands)
    assert first == second and len(list(tmp_path.glob("jit_cached-*cache"))) == 1


OTHER_LAYOUT = """
import numpy as np, kseq
from kseq.engine.jax import custom_call
custom_call._BUFFER_WORDS += 1
layer = kseq.GRU(4)
found = layer(np.ones((2, 5, 3), "float32"))
assert layer.execution == ("xla", "XLA's foreign function interface has changed"), layer.execution
with kseq.use_path("plain"):
    np.testing.assert_allclose(found, layer(np.ones((2, 5, 3), "float32")), atol=1e-6)
"""


def test_structures_of_other_sizes_lead_to_the_xla_loop():
    done = subprocess.run([sys.executable, "-c", OTHER_LAYOUT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
