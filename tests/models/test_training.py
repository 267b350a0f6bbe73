import keras
import numpy as np
import pytest
from tiny_models import SOURCE, TARGET, language_model, translator


def one_step(model, data, **options):
    """The loss, and the gradients as plain gradient descent applies them."""
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(1.0), **{"run_eagerly": "jit_compile" not in options, **options})
    loss = model.train_on_batch(*data, return_dict=True)["loss"]
    after = model.get_weights()
    model.set_weights(before)
    return loss, np.concatenate([(old - new).ravel() for old, new in zip(before, after, strict=True)])


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: language_model(loss_per="sentence"), (TARGET,)),
        (lambda: translator(attention="additive", cell="lstm"), (SOURCE, TARGET)),
        (lambda: translator(attention=False), (SOURCE, TARGET)),
    ],
)
def test_padding_changes_neither_the_loss_nor_the_gradients(make, data):
    model = make()
    loss, gradients = one_step(model, data)
    count = len(TARGET) if model.loss_per == "sentence" else np.count_nonzero(TARGET)
    assert loss == pytest.approx(-np.sum(model.log_probability(*data)) / count, rel=1e-5)
    padded_loss, padded_gradients = one_step(model, [np.pad(part, ((0, 1), (1, 3))) for part in data])
    assert padded_loss == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(padded_gradients, gradients, atol=1e-5)
    assert np.count_nonzero(gradients) > 0.9 * len(gradients)


@pytest.mark.parametrize(
    "options",
    [
        {"jit_compile": True},
        {"loss": "sparse_categorical_crossentropy"},
        {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
    ],
)
def test_other_ways_to_compile_take_the_same_step(options):
    data = TARGET, None, np.array([1, 0.5, 3], "float32")
    model = language_model(cell_options={"kernel_regularizer": "l2"})
    loss, gradients = one_step(model, data)
    penalty = 0.01 * np.square(model.decoder.recurrent[0].cell.weights[0]).sum()
    assert loss == pytest.approx(-np.dot(model.log_probability(TARGET), data[2]) / 8 + penalty, rel=1e-5)
    other_loss, other_gradients = one_step(model, data, **options)
    assert other_loss == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(other_gradients, gradients, atol=1e-5)


def test_metrics_count_real_tokens_over_uneven_batches():
    model, real = translator(), TARGET > 0
    model.compile(metrics=["sparse_categorical_accuracy"], run_eagerly=True)
    logs = model.evaluate(SOURCE, TARGET, batch_size=2, verbose=0, return_dict=True)
    nats = -np.sum(model.log_probability(SOURCE, TARGET)) / real.sum()
    assert (logs["loss"], logs["perplexity"]) == pytest.approx((nats, np.exp(nats)), rel=1e-5)
    probabilities = model((SOURCE, TARGET))
    assert logs["sparse_categorical_accuracy"] == pytest.approx(
        (np.argmax(probabilities, 2) == TARGET)[real].mean()
    )
    assert float(model.compute_loss(SOURCE, TARGET, probabilities)) == pytest.approx(nats, rel=1e-5)


def test_mixed_precision_trains_and_generates():
    model = translator(dtype="mixed_bfloat16", num_layers=2)
    loss, _ = one_step(model, (SOURCE, TARGET))
    assert loss == pytest.approx(one_step(translator(num_layers=2), (SOURCE, TARGET))[0], rel=0.03)
    tokens, scores = model.generate(SOURCE, 3, return_scores=True)
    np.testing.assert_allclose(scores, model.log_probability(SOURCE, tokens), rtol=0.1)
