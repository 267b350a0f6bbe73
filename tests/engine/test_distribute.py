"""`tf.distribute` gives the weights of one device. Op determinism is on throughout."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

WORKER = Path(__file__).with_name("distributed_worker.py")


def run_workers(kind, environments, folder):
    paths = [folder / f"{index}.npy" for index in range(len(environments))]
    workers = [
        subprocess.Popen(
            [sys.executable, WORKER, kind, path], env=os.environ | extra, stderr=subprocess.PIPE, text=True
        )
        for path, extra in zip(paths, environments, strict=True)
    ]
    try:
        for worker in workers:
            _, errors = worker.communicate(timeout=900)
            assert worker.returncode == 0, errors[-3000:]
    finally:
        for worker in workers:
            worker.kill()
    for start, alone, shared in map(np.load, paths):
        assert np.abs(alone - start).max() > 1e-3
        np.testing.assert_allclose(shared, alone, atol=1e-6)


def test_mirrored_strategy_on_two_logical_devices(tmp_path):
    run_workers("mirrored", [{}], tmp_path)


def test_two_worker_processes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)]
    run_workers("workers", [{"TF_CONFIG": json.dumps(config)} for config in configs], tmp_path)


def test_a_parameter_server_and_a_worker_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(server.getsockname()[1]) for server in (first, second)]
    command = [sys.executable, WORKER.with_name("parameter_server.py"), *ports]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
