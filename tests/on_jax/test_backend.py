"""Runs the tests that suit both backends, and those in inside/, in one process with KERAS_BACKEND=jax."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from support import assert_close

from kseq import export

TESTS = Path(__file__).parent.parent
SHARED = [
    "test_contract.py::test_every_cell_keeps_the_contract",
    "test_contract.py::test_cells_with_constants_keep_it",
    "engine/test_loop.py",
    "engine/test_reading.py",
    "engine/test_lifetime.py",
    "engine/test_drawn_cells.py",
    "engine/test_gpu_kernel.py::test_a_gpu_that_cannot_launch_the_test_kernel_takes_the_loop",
    "engine/test_gpu_kernel.py::test_a_block_that_takes_several_rows_of_both_directions",
    "engine/test_precision.py",
    "layers/test_state.py",
    "streaming/test_networks.py",
    "streaming/test_refusals.py",
]
# To save time, the XLA loop takes the contract test for one cell only. test_loop.py covers it further.
CHOSEN = "not xla- or xla-leaky_skip"
QUICK_COMPILING = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # Those of LLVM. Most programs here run once.


def test_jax_passes_the_shared_tests_and_its_models_export_under_tensorflow(tmp_path):
    files = [str(TESTS / name) for name in (*SHARED, "on_jax/inside")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", CHOSEN, *files],
        env=os.environ | QUICK_COMPILING | {"KERAS_BACKEND": "jax", "KSEQ_HANDOVER": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    model, data = keras.saving.load_model(tmp_path / "trained.keras"), np.load(tmp_path / "trained.npz")
    for write, name in (export.to_tflite, "trained.tflite"), (export.to_onnx, "trained.onnx"):
        write(model, tmp_path / name)
        assert_close(export.load(tmp_path / name)(data["x"]), data["y"])
