"""Whole models, in both directions. The model that was given is the oracle."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import assert_close, mixed_mask, normal, randomize

import kseq

pytestmark = [pytest.mark.usefixtures("plain_loop"), pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = np.random.default_rng(0).integers(1, 9, (5, 4)).astype("int32") * mixed_mask(5, 4)


def tokens(name="words"):
    return keras.Input((4,), dtype="int32", name=name)


def embedding():
    return layers.Embedding(9, 3, mask_zero=True)


def two_layers(lib, **first):
    return keras.Sequential([tokens(), embedding(), lib.LSTM(3, return_sequences=True, **first), lib.GRU(2)])


def encoder_decoder(lib):
    words, shared = tokens(), embedding()
    _, *state = lib.LSTM(3, return_state=True)(shared(words))
    decoded, *final = lib.LSTM(3, return_sequences=True, return_state=True)(
        shared(words), initial_state=state
    )
    return keras.Model(
        {"words": words},
        {
            "pooled": layers.GlobalMaxPooling1D()(lib.GRU(2, return_sequences=True)(decoded)),
            "memory": final[1],
        },
    )


def nested(lib):
    words = tokens()
    lookup = keras.Sequential([tokens("inner"), embedding()])
    frames = keras.Input((4, 3))
    middle = keras.Model(frames, lib.Bidirectional(lib.GRU(2, return_sequences=True))(frames))
    return keras.Model(words, keras.Sequential([lib.SimpleRNN(2), layers.Dense(2)])(middle(lookup(words))))


def shared_layer(lib):
    words, shared = tokens(), lib.GRU(3, return_sequences=True)
    once = shared(embedding()(words))
    return keras.Model(words, lib.LSTM(2)(shared(once, initial_state=ops.sum(once, 1))))


def explicit_mask(lib):
    words = tokens()
    x = layers.Embedding(9, 3)(words)
    both = lib.Bidirectional(lib.LSTM(2, return_sequences=True), merge_mode=None)(x, mask=words > 0)
    return keras.Model(words, [lib.GRU(2)(half) for half in both])


MODELS = {
    "two layers": two_layers,
    "backwards": lambda lib: two_layers(lib, go_backwards=True),
    "unrolled backwards": lambda lib: two_layers(
        lib, go_backwards=True, unroll=True, zero_output_for_mask=True
    ),
    "encoder-decoder": encoder_decoder,
    "nested": nested,
    "shared": shared_layer,
    "explicit mask": explicit_mask,
}


def run(model):
    return model({"words": TOKENS} if isinstance(getattr(model, "_inputs_struct", None), dict) else TOKENS)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def holds(model, kind):
    return any(isinstance(layer, kind) for layer in model._flatten_layers())


@pytest.mark.parametrize("passes_masks", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_copy_computes_what_the_keras_model_does(name, passes_masks, monkeypatch, tmp_path):
    for kind in layers.RNN, layers.Bidirectional:  # Keras 3.15 passes masks on, and 3.16 does not.
        monkeypatch.setattr(kind, "supports_masking", property(lambda _: passes_masks, lambda *_: None))
    stock = randomize(MODELS[name](layers))
    expected, ours = run(stock), kseq.from_keras(stock)
    assert not holds(ours, layers.RNN)
    assert [x.name for x in ours.inputs] == ["words"]
    assert len(ours.trainable_weights) <= len(stock.trainable_weights) + 2  # A GRU's second bias is apart.
    assert_close(run(ours), expected)
    if passes_masks or name in ("two layers", "unrolled backwards"):
        assert_close(run(reloaded(ours, tmp_path)), expected)


@pytest.mark.parametrize("name", ["two layers", "unrolled backwards", "encoder-decoder"])
def test_round_trip(name):
    stock = randomize(MODELS[name](layers))
    assert_close(run(kseq.to_keras(kseq.from_keras(stock))), run(stock))


def stacked(lib):
    words = tokens()
    x = embedding()(words)
    levels = [lib.GRU(3, go_backwards=True), lib.Bidirectional(lib.GRU(3), "sum"), lib.LSTM(3)]
    stack = lib.Stacked(levels, residual=True, dropout=0.1, return_state=True)
    return keras.Model(words, stack(x, initial_state=[ops.mean(x, 1)] * 5))


@pytest.mark.parametrize("make", [*MODELS.values(), stacked], ids=[*MODELS, "stacked"])
def test_keras_copy_keeps_kseq_masks_even_after_saving(make, tmp_path):
    ours = randomize(make(kseq))
    stock = kseq.to_keras(ours)
    assert all(type(layer).__module__.startswith("keras.") for layer in stock._flatten_layers())
    assert_close(run(stock), run(ours))
    assert_close(run(reloaded(stock, tmp_path)), run(ours))


def test_lost_mask_is_visible_and_can_be_kept():
    stock = randomize(two_layers(layers, name="first"))
    stock.get_layer("first").supports_masking = False
    stock.build((None, 4))
    with pytest.warns(UserWarning, match="'first' .LSTM. passes no mask on"):
        ours = kseq.from_keras(stock)
    assert [type(layer) for layer in ours.layers[1:]] == [kseq.LSTM, kseq.convert.DropMask, kseq.GRU]
    repaired = kseq.from_keras(stock, keep_masks=True)
    assert_close(repaired(np.array([[3, 4, 0, 0]])), repaired(np.array([[0, 3, 0, 4]])))


def test_masks_from_outside_the_model():
    stock = keras.Sequential([keras.Input((4, 3)), layers.GRU(3, return_sequences=True), layers.GRU(2)])
    masked = embedding()(TOKENS)
    assert_close(kseq.from_keras(randomize(stock), masked_inputs=True)(masked), stock(masked))


def test_unmasked_model_keeps_its_shape_and_shares_nothing():
    def cube(x):
        return x**3

    stock = keras.Sequential(
        [
            keras.Input((None, 3), name="frames"),
            layers.Normalization(name="scale"),
            layers.LSTM(3, return_sequences=True, trainable=False, name="frozen"),
            layers.BatchNormalization(name="norm"),
            layers.Lambda(lambda x: x + 1, name="shift"),
            layers.GRU(2, activation=cube, name="top"),
            layers.Dense(2, activation=cube, name="head"),
        ],
        name="mine",
    )
    x = normal(2, 4, 3)
    randomize(stock).get_layer("scale").adapt(x + 2)
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours = kseq.from_keras(stock)
        back = kseq.to_keras(ours)
    for copy in ours, back:
        assert type(copy) is keras.Sequential and (copy.name, copy.inputs[0].name) == ("mine", "frames")
        assert [(a.name, a.trainable) for a in copy.layers] == [(a.name, a.trainable) for a in stock.layers]
        assert not {id(weight) for weight in copy.weights} & {id(weight) for weight in stock.weights}
        assert_close(copy(x), stock(x))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Strings need TensorFlow.")
def test_adapted_vocabulary_is_copied():
    text, vectorize = np.array([["b a b"], ["c"]], object), layers.TextVectorization()
    vectorize.adapt(text)
    stock = randomize(
        keras.Sequential([keras.Input((1,), dtype="string"), vectorize, embedding(), layers.GRU(2)])
    )
    text = ops.convert_to_tensor(text, "string")
    assert_close(kseq.from_keras(stock)(text), stock(text))


def test_time_distributed_model_and_shared_cell():
    sentences, cell = keras.Input((2, 4), dtype="int32"), layers.GRUCell(2)
    encoded = layers.TimeDistributed(two_layers(layers))(sentences)
    stock = randomize(
        keras.Model(sentences, layers.RNN(cell)(encoded) + layers.RNN(cell, go_backwards=True)(encoded))
    )
    ours, x = kseq.from_keras(stock), TOKENS[:4].reshape(2, 2, 4)
    assert not holds(ours, layers.RNN)
    assert ours.layers[-1].cell is ours.layers[-2].cell
    assert_close(ours(x), stock(x))


def test_code_that_cannot_be_copied_is_refused_by_name():
    def holder(base):
        class Holder(base):
            def __init__(self):
                super().__init__(name="mine")
                self.inner = layers.LSTM(2, name="inner")

            def call(self, x):
                return self.inner(x)

        return Holder()

    with pytest.raises(ValueError, match=r"'mine' .Holder.: a subclassed model"):
        kseq.from_keras(holder(keras.Model))
    with pytest.raises(ValueError, match=r"'mine' .Holder.: it calls 'inner'"):
        kseq.from_keras(keras.Sequential([keras.Input((4, 3)), holder(layers.Layer)]))
    with pytest.raises(ValueError, match=r"keras\.Input"):
        kseq.from_keras(keras.Sequential([layers.LSTM(2)]))
