"""The CTC loss against PyTorch's, and its decoder against every path."""

import collections
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from scipy import special
from support import normal

import kseq

MASK = np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1]], bool)
LABELS = np.array([[1, 1, 2], [2, 0, 0], [0, 0, 0], [2, 2, 0]])
LOGITS = normal(4, 6, 3) * MASK[..., None]


def by_pytorch(logits):
    """Each row's loss, and the gradient of their sum."""
    logits = torch.tensor(logits, requires_grad=True)
    losses = [
        torch.nn.functional.ctc_loss(
            row[real].log_softmax(1),
            torch.tensor(labels[labels > 0]),
            [real.sum()],
            [np.count_nonzero(labels)],
            0,
            "sum",
        )
        for row, real, labels in zip(logits, MASK, LABELS, strict=True)
    ]
    sum(losses).backward()
    return [loss.item() for loss in losses], logits.grad.numpy()


def by_kseq(labels):
    logits = tf.constant(LOGITS)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = kseq.CTC(reduction=None)(labels, keras.layers.Masking()(logits))
    return losses.numpy(), tape.gradient(losses, logits).numpy()


def test_the_loss_and_its_gradient_skip_masked_frames():
    for found, wanted in zip(by_kseq(LABELS), by_pytorch(LOGITS), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("labels", [[1, 1, 2], [3, 0, 0], [-1, 0, 0]])
def test_labels_that_no_path_spells_are_infinitely_unlikely_and_harm_no_other_row(labels):
    losses, gradient = by_kseq(np.array([LABELS[0], labels, *LABELS[2:]]))
    assert np.isinf(losses).tolist() == [False, True, False, False]
    np.testing.assert_allclose(
        gradient, by_pytorch(LOGITS)[1] * np.array([1, 0, 1, 1])[:, None, None], atol=1e-5
    )


@pytest.mark.parametrize("jit_compile", [False, True])
def test_masking_a_bidirectional_lstm_and_ctc_train_together(jit_compile):
    layers = kseq.Bidirectional(kseq.LSTM(16, return_sequences=True)), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), *layers])
    model.compile(keras.optimizers.Adam(0.05), kseq.CTC(), jit_compile=jit_compile)
    wanted = np.mean(by_pytorch(model.predict(LOGITS, verbose=0))[0])
    losses = [model.train_on_batch(LOGITS, LABELS) for _ in range(60)]
    assert losses[0] == pytest.approx(wanted, 1e-5)
    assert kseq.ctc_decode(model(LOGITS)) == [[1, 1, 2], [2], [], [2, 2]]


def spelled(path):
    return tuple(label for label, _ in itertools.groupby(path) if label)


@pytest.mark.parametrize("seed", range(4))
def test_decoding(seed):
    logits, best_paths, best_labels = normal(4, 6, 3, seed=seed), [], []
    for row, real in zip(special.softmax(logits, 2), MASK, strict=True):
        totals = collections.Counter()
        for path in itertools.product(range(3), repeat=real.sum()):
            totals[spelled(path)] += row[real, path].prod()
        best_paths.append(list(spelled(row[real].argmax(1))))
        best_labels.append(list(totals.most_common(1)[0][0]))
    assert kseq.ctc_decode(logits, MASK) == best_paths
    assert kseq.ctc_decode(logits, MASK, width=100) == best_labels


def test_logits_without_frames_are_refused():
    with pytest.raises(ValueError, match="return_sequences"):
        kseq.CTC()(LABELS, normal(4, 3))


def test_a_label_that_is_ruled_out_and_a_row_of_no_weight_leave_the_loss_finite():
    logits = np.tile(np.array([0, 0, -np.inf], "float32"), (2, 4, 1))
    losses = kseq.CTC(reduction=None)(
        np.array([[1, 0, 0], [1, 1, 1]]), logits, sample_weight=np.array([1.0, 0.0])
    )
    np.testing.assert_allclose(losses, [-np.log(10 / 16), 0], 1e-5)  # 10 of the 16 paths have one run of 1s.
