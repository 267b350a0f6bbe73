"""Trains one model on one device and under a strategy, and saves both sets of weights."""

import sys

import keras
import numpy as np
import tensorflow as tf

import kseq

kind, path = sys.argv[1:]
tf.config.experimental.enable_op_determinism()
if kind == "mirrored":
    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
random = np.random.default_rng(0)
x, y = random.normal(size=(16, 6, 3)).astype("float32"), random.normal(size=(16, 1)).astype("float32")
batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)


def build():
    layers = [kseq.Bidirectional(kseq.GRU(4, return_sequences=True)), kseq.LSTM(4), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((6, 3)), *layers])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


alone = build()
start = [random.normal(0, 0.4, weight.shape) for weight in alone.weights]
alone.set_weights(start)
alone.fit(batches, verbose=0, shuffle=False)
with strategy.scope():
    shared = build()
    shared.set_weights(start)
if kind == "mirrored":
    shared.fit(batches, verbose=0, shuffle=False)
else:  # Keras's `fit` cannot build its metrics under this strategy, with any layer.
    with strategy.scope():
        optimizer = keras.optimizers.SGD(0.1)
        optimizer.build(shared.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((shared(x, training=True) - y) ** 2) / 8
        optimizer.apply(tape.gradient(loss, shared.trainable_weights), shared.trainable_weights)

    run = tf.function(lambda batch: strategy.run(step, batch))
    for batch in strategy.experimental_distribute_dataset(batches):
        run(batch)
assert shared.layers[1].execution.path == "native"
if kind == "mirrored":  # The replicas' threads follow the caller's `use_path`.
    with kseq.use_path("plain"):
        shared.predict(batches, verbose=0)
    assert shared.layers[1].execution.path == "plain"
np.save(
    path,
    [np.concatenate([w.ravel() for w in ws]) for ws in (start, alone.get_weights(), shared.get_weights())],
)
