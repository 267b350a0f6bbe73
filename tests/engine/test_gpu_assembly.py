"""NVIDIA's own assembler takes the generated kernels, for every capability that kseq knows."""

import importlib.resources
import re
import subprocess

import keras
import pytest
import tensorflow as tf
from step_operations import ACTIVATIONS, EXPRESSIONS, Applies
from support import CELLS, ready

import kseq
from kseq.engine import device
from kseq.engine.gpu import passes

PTXAS = importlib.resources.files(pytest.importorskip("nvidia.cuda_nvcc")) / "bin" / "ptxas"


def reports(cell, capability, monkeypatch, folder):
    """What the assembler says of each of the cell's kernels."""
    layer, kernels, generate = ready(kseq.RNN(cell, return_sequences=True)), set(), passes.generate
    monkeypatch.setattr(passes, "generate", lambda *given: kernels.add(generate(*given)) or generate(*given))
    with device.assume(device.Gpu(capability)):
        tf.function(layer).get_concrete_function(tf.TensorSpec([2, 5, 3]))  # The choice makes both passes.
    assert layer.execution.path == "kernel", layer.execution.reason
    for kernel in kernels:
        (folder / "kernel.ptx").write_text(kernel.ptx)
        command = [PTXAS, "--verbose", "--gpu-name=sm_{}{}".format(*capability), "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        yield done.stderr


@pytest.mark.parametrize("capability", device._SHARED)
def test_weights_that_fill_the_registers_stay_in_them(capability, monkeypatch, tmp_path):
    found = reports(CELLS["gru_reset_after"](128), capability, monkeypatch, tmp_path)
    assert max(int(re.search(r"(\d+) bytes spill loads", report)[1]) for report in found) <= 16


@pytest.mark.parametrize("functions", [list(map(keras.activations.get, ACTIVATIONS)), EXPRESSIONS])
def test_every_operation_assembles_for_the_oldest_gpu(functions, monkeypatch, tmp_path):
    assert len(list(reports(Applies(functions), (7, 0), monkeypatch, tmp_path))) >= 2
