"""TensorFlow's own ways of saving, which find variables through attributes."""

import keras
import numpy as np
import tensorflow as tf
from support import LeakySkipCell, assert_close, normal, randomize

import kseq

X = normal(2, 4, 3)


def make_model():
    layers = [
        kseq.Bidirectional(kseq.GRU(2, reset_after=True, state_initializer="random_normal")),
        kseq.RNN(kseq.Zoneout(LeakySkipCell(4))),
        kseq.LSTM(4, stateful=True, trainable_state=True),
    ]
    return keras.Sequential([keras.Input(batch_shape=(2, None, 3)), kseq.Stacked(layers, residual=True)])


def test_a_checkpoint_holds_every_weight_and_the_carried_state(tmp_path):
    model, other = make_model(), make_model()
    randomize(model)(X)
    tf.train.Checkpoint(model=other).read(tf.train.Checkpoint(model=model).write(str(tmp_path / "step")))
    assert_close(other(X), model(X), 0)
    assert_close(other.get_weights(), model.get_weights(), 0)


def test_a_module_that_holds_a_layer_is_saved(tmp_path, default_path):
    module = tf.Module()
    module.model = randomize(make_model())
    module.run = tf.function(lambda x: module.model(x), input_signature=[tf.TensorSpec((2, None, 3))])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    first, second = loaded.run(X), loaded.run(X)
    assert not np.allclose(first, second)
    assert_close([first, second], [module.model(X), module.model(X)])
