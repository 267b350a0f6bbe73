"""The layers as models use them: in `fit`, inside other layers, on odd sizes and from several threads."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from support import (
    assert_close,
    assert_matches_oracle,
    differentiator,
    mixed_mask,
    normal,
    random_state,
    randomize,
    ready,
)

import kseq


class Batches(keras.utils.PyDataset):
    """Batches of different lengths, the last one short."""

    shapes = (4, 3), (4, 70), (4, 1), (3, 9)

    def __len__(self):
        return len(self.shapes)

    def __getitem__(self, index):
        tokens = np.random.default_rng(index).integers(0, 5, self.shapes[index])
        return tokens, normal(len(tokens), 1)


@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_fit_with_varying_lengths_and_a_short_last_batch_follows_the_plain_loop(jit_compile):
    def trained(path, jit_compile):
        layers = [keras.layers.Embedding(5, 3, mask_zero=True), kseq.LSTM(4), keras.layers.Dense(1)]
        model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))
        model.compile(keras.optimizers.SGD(0.3), "mse", jit_compile=jit_compile)
        with kseq.use_path(path):
            model.fit(Batches(), epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(trained("auto", jit_compile), trained("plain", False), 1e-4)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_subclassed_model_learns_from_arrays(policy, default_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.frozen = kseq.GRU(8, return_sequences=True, trainable=False)
            self.both = kseq.Bidirectional(kseq.RNN(kseq.PeepholeLSTMCell(8, dropout=0.05)))
            self.head = keras.layers.Dense(1)

        def call(self, x):
            return self.head(self.both(self.frozen(x)))

    keras.config.set_dtype_policy(policy)
    model, x = Model(), normal(70, 5, 2)
    model.compile(keras.optimizers.Adam(0.03), "mse")
    losses = model.fit(x, x.sum((1, 2)) / 3, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 4
    assert not model.frozen.cell.get_gate_weights()["b_u"].any()


@pytest.mark.parametrize("path_name", ["auto", "plain"])
@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("mode", ["eager", "dynamic"])
def test_no_rows_and_no_steps(path_name, sequences, mode):
    layer = ready(kseq.Bidirectional(kseq.GRU(2, return_sequences=sequences, return_state=True)))
    run = differentiator(layer, mode)
    with kseq.use_path(path_name):
        for batch, steps in (0, 3), (2, 0), (0, 0):
            for mask in None, mixed_mask(batch, steps):
                assert_matches_oracle(
                    layer, normal(batch, steps, 3), mask, random_state(layer, batch), run=run
                )


def test_threads_share_a_model(default_path):
    layers = [keras.layers.Masking(), kseq.Stacked([kseq.Bidirectional(kseq.GRU(4)), kseq.LSTM(4)])]
    model = randomize(keras.Sequential([keras.Input((None, 3)), *layers]))
    inputs = [normal(1 + n % 5, 2 + n, 3) * mixed_mask(1 + n % 5, 2 + n)[..., None] for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(model, inputs))
    assert_close(outputs, [model(x) for x in inputs])


def test_time_distributed():
    inner, x = kseq.Bidirectional(kseq.LSTM(2)), normal(2, 3, 4, 3)
    model = randomize(keras.Sequential([keras.Input((3, 4, 3)), keras.layers.TimeDistributed(inner)]))
    assert model.output_shape == (None, 3, 4)
    assert_close(model.predict_on_batch(x), np.reshape(inner(x.reshape(6, 4, 3)), (2, 3, 4)))


def test_one_layer_serves_as_encoder_and_decoder():
    layer, source, target = kseq.LSTM(4, return_state=True), keras.Input((None, 3)), keras.Input((None, 3))
    _, *state = layer(source)
    model, x = randomize(keras.Model([source, target], layer(target, state)[0])), normal(2, 7, 3)
    assert_close(model([x[:, :4], x[:, 4:]]), layer(x)[0])


@pytest.mark.parametrize("dtype", ["int32", "float64", "float16", "bool"])
def test_inputs_of_any_number_type(dtype):
    layer, x = ready(kseq.GRU(2)), normal(2, 4, 3) > 0
    assert_close(layer(x.astype(dtype)), layer(x.astype("float32")), 0)


def test_float64_is_exact(default_path):
    import oracles

    layer, x = ready(kseq.LSTM(4, dtype="float64")), normal(2, 9, 3).astype("float64") / 3
    expected = oracles.expected(layer, x)
    outputs, gradients = differentiator(layer)(expected.cotangents, x)
    assert_close([outputs, gradients], [expected.outputs, expected.gradients], 1e-12)


def test_shapes_without_running():
    layer = kseq.Stacked(
        [kseq.Bidirectional(kseq.GRU(2)), kseq.LSTM(3, return_sequences=True, return_state=True)]
    )
    assert layer.compute_output_shape((7, None, 5)) == ((7, None, 3), (7, 2), (7, 2), (7, 3), (7, 3))
