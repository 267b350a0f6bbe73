"""Trains one model alone and under ParameterServerStrategy, whose servers are processes without kseq."""

import json
import subprocess
import sys

import numpy as np
import tensorflow as tf

import kseq

SERVER = """
import json, sys, tensorflow as tf
tf.distribute.Server(json.loads(sys.argv[1]), job_name=sys.argv[2], task_index=0, protocol="grpc")
sys.stdin.read()
"""
cluster = {job: [f"127.0.0.1:{port}"] for job, port in zip(("worker", "ps"), sys.argv[1:], strict=True)}
# Each ends when this process does, and closes its input.
servers = [
    subprocess.Popen([sys.executable, "-c", SERVER, json.dumps(cluster), job], stdin=subprocess.PIPE)
    for job in cluster
]
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
    tf.train.ClusterSpec(cluster), rpc_layer="grpc"
)
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
x = np.random.default_rng(0).normal(size=(9, 6, 3)).astype("float32")
with strategy.scope():
    layer = kseq.GRU(4)
    layer.build(x.shape)


def gradients():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(x, training=True) ** 2)
    return tape.gradient(loss, layer.trainable_weights)


found = coordinator.schedule(tf.function(lambda: strategy.run(gradients))).fetch()
assert layer.execution.path == "xla", layer.execution
with kseq.use_path("plain"):
    for got, wanted in zip(found, gradients(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
