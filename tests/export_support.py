"""Small models, and the runtimes called directly, for the tests of export and streaming."""

import itertools

import keras
import numpy as np
import pytest
from support import mixed_mask, randomize

import kseq

both_formats = pytest.mark.parametrize("ending", ["tflite", "onnx"])


def sequential(shape, *layers, **options):
    return randomize(keras.Sequential([keras.Input(shape, name="x", **options), *layers]))


def exported(model, path, **options):
    """The report, and the loaded file."""
    report = getattr(kseq.export, f"to_{path.suffix[1:]}")(model, path, **options)
    return report, kseq.export.load(path)


def expected(model, inputs):
    """The model's own eager call."""
    with kseq.use_path("plain"):
        return model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs))


def tokens(batch, steps, vocabulary=9):
    """Ids with every pattern of padding."""
    return np.random.default_rng(steps).integers(1, vocabulary, (batch, steps)) * mixed_mask(batch, steps)


def in_chunks(run, x, sizes, sequence=True):
    ends = list(itertools.accumulate(sizes, initial=0))
    assert ends[-1] == x.shape[1]
    outputs = [run(x[:, start:stop]) for start, stop in itertools.pairwise(ends)]
    return np.concatenate(outputs, axis=1) if sequence else outputs[-1]


def raw(path):
    """A function from named arrays to named arrays, with nothing of kseq in between."""
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path))
        assert list(interpreter.get_signature_list()) == ["serving_default"]
        runner = interpreter.get_signature_runner()
        return lambda feed: runner(**feed)
    import onnx
    import onnxruntime

    onnx.checker.check_model(str(path), full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))
