"""What makes the models learn with their defaults."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from tiny_models import SOURCE, TARGET, language_model, translator

import kseq


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return SOURCE[index : index + 1], TARGET[index : index + 1]


def only_once(batches):
    source, ids = iter(batches), tf.TensorSpec((None, None), "int32")
    return tf.data.Dataset.from_generator(lambda: source, output_signature=(ids, ids))


def first_token(model):
    """Its probabilities where the recurrent layers have no say."""
    model.decoder.kernel.assign(model.decoder.kernel * 0)
    return np.asarray(model(SOURCE))[0, 0, 1:]


FREQUENCIES = np.array([1, 3, 1, 3]) / 8


@pytest.mark.parametrize(
    "data",
    [
        lambda: (SOURCE, TARGET),
        lambda: ({"source": SOURCE, "target": TARGET},),
        lambda: (tf.data.Dataset.from_tensor_slices((SOURCE, TARGET)).batch(1),),
        lambda: (Batches(),),
        lambda: (only_once(Batches()),),
        lambda: ((Batches()[i] for i in range(3)),),
    ],
)
def test_a_new_model_starts_from_the_frequencies_and_sees_every_batch(data):
    model = kseq.EncoderDecoder(6, 5, 4)
    model.compile(keras.optimizers.SGD(0.0))
    model.fit(*data(), batch_size=1, steps_per_epoch=3, shuffle=False, verbose=0)
    np.testing.assert_allclose(first_token(model), FREQUENCIES, 1e-5)
    assert model.optimizer.iterations == 3


def test_a_dataset_of_unknown_size_is_read_anew_in_each_epoch():
    model = kseq.EncoderDecoder(6, 5, 4)
    model.compile()
    dataset = tf.data.Dataset.from_tensor_slices((SOURCE, TARGET)).filter(lambda *_: True).batch(1)
    model.fit(dataset, epochs=3, shuffle=False, verbose=0)
    assert model.optimizer.iterations == 9


def test_a_trained_or_frozen_bias_is_left_alone_until_adapt_is_called():
    trained, frozen = translator(), kseq.EncoderDecoder(6, 5, 4)
    frozen.decoder.trainable = False
    for model in trained, frozen:
        before = model(SOURCE)
        model.compile(keras.optimizers.SGD(0.0))
        model.train_on_batch(SOURCE, TARGET)
        np.testing.assert_array_equal(model(SOURCE), before)
    trained.adapt(SOURCE, TARGET)
    np.testing.assert_allclose(first_token(trained), FREQUENCIES, 1e-5)


def test_unseen_tokens_keep_some_probability_but_not_most():
    model = kseq.EncoderDecoder(6, 300, 4)
    model.adapt(np.tile(SOURCE, (4, 1)), np.tile(TARGET, (4, 1)))
    assert 0.01 < first_token(model)[4:].sum() < 0.2


def test_a_translator_reads_its_source_within_100_steps():
    """Words are as uneven as real ones, and each has one translation."""
    random = np.random.default_rng(0)
    words = np.pad(3 + random.zipf(1.3, (3400, 6)) % 1000, ((0, 0), (0, 1)), constant_values=2)
    train, held_out = words[:3200], words[3200:]
    model = kseq.EncoderDecoder(1003, 1003, 64)
    model.compile(keras.optimizers.Adam(0.003))
    model.fit(train, train, verbose=0)
    right, wrong = (-np.mean(model.log_probability(s, held_out)) / 7 for s in (held_out, held_out[::-1]))
    assert right < wrong - 0.5


@pytest.mark.parametrize("jit_compile", [False, True])
def test_label_smoothing_is_pytorch_s_and_leaves_the_perplexity_true(jit_compile):
    model = translator(label_smoothing=0.2)
    model.compile("sgd", jit_compile=jit_compile)
    logits = torch.tensor(np.log(np.asarray(model((SOURCE, TARGET)))[..., 1:]).reshape(-1, 4))
    smooth, plain = (
        torch.nn.functional.cross_entropy(
            logits, torch.tensor(TARGET.ravel() - 1).long(), ignore_index=-1, label_smoothing=share
        ).item()
        for share in (0.2, 0.0)
    )
    found = model.evaluate(SOURCE, TARGET, return_dict=True, verbose=0)
    assert found == pytest.approx({"loss": smooth, "perplexity": np.exp(plain)}, 1e-5)
    with pytest.raises(ValueError, match="either it or the `loss`"):
        model.compile("sgd", "sparse_categorical_crossentropy")


def test_callbacks_know_that_a_lower_perplexity_is_better():
    model = language_model()
    model.compile(keras.optimizers.SGD(0.1))
    stop = keras.callbacks.EarlyStopping("val_perplexity")
    history = model.fit(TARGET, epochs=3, validation_data=(TARGET,), callbacks=[stop], verbose=0).history
    assert len(history["val_perplexity"]) == 3 and stop.best == min(history["val_perplexity"])


@pytest.mark.parametrize("weights", [np.array([0.0, 1.0, 3.0]), TARGET / 2.0], ids=["rows", "tokens"])
@pytest.mark.parametrize("is_translator", [False, True])
def test_sample_weights_count_in_every_way_to_train_and_score(is_translator, weights):
    model, data = (translator(), (SOURCE, TARGET)) if is_translator else (language_model(), (TARGET, None))
    model.compile(keras.optimizers.SGD(0.0))
    probabilities = model(data) if is_translator else model(np.pad(TARGET, ((0, 0), (1, 0))))[:, :-1]
    chosen = np.take_along_axis(np.asarray(probabilities), TARGET[..., None], 2)[..., 0]
    wanted = -np.sum(np.log(chosen + (TARGET == 0)) * weights.reshape(3, -1)) / np.count_nonzero(TARGET)
    history = model.fit(*data, sample_weight=weights, validation_data=(*data, weights), verbose=0).history
    found = [
        *history["loss"],
        *history["val_loss"],
        model.evaluate(*data, sample_weight=weights, verbose=0)[0],
    ]
    assert found == pytest.approx([wanted] * 3, 1e-5)
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(*data, class_weight={3: 2.0})


def test_a_dataset_that_is_already_distributed_trains():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        model = kseq.LanguageModel(5, 4)
        model.compile()
    dataset = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(TARGET).batch(1))
    model.fit(dataset, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 3
