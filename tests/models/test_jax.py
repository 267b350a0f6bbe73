import json
import os
import subprocess
import sys

import model_behaviour
import numpy as np
from tiny_models import LINES, translator

import kseq


def test_jax_scores_generates_and_trains_as_tensorflow_does(tmp_path):
    path = tmp_path / "model.keras"
    translator(cell="lstm").save(path)
    kseq.LanguageModel(kseq.Vocabulary.subwords(LINES, 290), 4, "lstm").save(tmp_path / "text.keras")
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, model_behaviour.__file__, path]
    backend, results = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    assert backend == "jax"
    for found, expected in zip(results, model_behaviour.behaviour(path), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
