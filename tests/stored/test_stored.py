"""Models that an earlier release saved load, and give what they gave. See store.py."""

import functools
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from support import assert_close

import kseq

FILES = sorted(Path(__file__).parent.glob("*.keras"))
load = functools.cache(keras.models.load_model)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_stored_model_gives_its_stored_outputs(path):
    with np.load(path.with_suffix(".npz")) as arrays:
        inputs, outputs = (
            [arrays[key] for key in arrays if key.startswith(kind)] for kind in ("input", "output")
        )
    with kseq.use_path("plain"):
        assert_close(load(path)(inputs[0] if len(inputs) == 1 else tuple(inputs)), outputs)


def test_every_class_that_can_be_saved_is_stored():
    configs = "".join(zipfile.ZipFile(path).read("config.json").decode() for path in FILES)
    parts = {type(layer) for path in FILES for layer in load(path)._flatten_layers()} | {kseq.Cell}
    ours = {name: cls for name, cls in keras.saving.get_custom_objects().items() if name.startswith("kseq>")}
    assert [name for name, cls in ours.items() if cls not in parts and f'"{name}"' not in configs] == []
