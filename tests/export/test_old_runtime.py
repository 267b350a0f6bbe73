"""TFLite files declare what they need of a runtime, and give the same answers on LiteRT 1.4.

`make test` installs that release in a virtual environment of its own. KSEQ_LITERT_1_4 names another.
"""

import ctypes
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from old_runtime import needs_old, on_both_releases
from single_operators import all_cases
from support import mixed_mask, normal, randomize

import kseq
from kseq import export
from kseq.export.network import flatbuffer, ir, versions
from kseq.export.network.releases import RELEASES
from kseq.export.runtime.sessions import open_session


@pytest.fixture(scope="module")
def tensorflows_own():
    """A file's versions and least runtime, by TensorFlow's own op_version.cc and runtime_version.cc."""
    try:
        library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
        set_versions = library["_ZN6tflite15UpdateOpVersionEPh"]
        set_runtime = library["_ZN6tflite35UpdateMinimumRuntimeVersionForModelEPh"]
    except (OSError, AttributeError):
        pytest.skip("This build of TensorFlow does not show its C++ functions.")

    def declared(content, anew=True, versions_too=True):
        model = flatbuffer.read(content)
        for code in model.operatorCodes if anew else ():
            code.version = 0  # It changes a field in place, and 1 is not stored.
        flatbuffer.set_entry(model, b"min_runtime_version", bytes(16))
        buffer = ctypes.create_string_buffer(flatbuffer.write(model))
        if versions_too:
            set_versions(buffer)
        set_runtime(buffer)
        return versions_in(buffer.raw), versions.least_runtime(buffer.raw)

    return declared


def versions_in(content):
    model = flatbuffer.read(content)
    return list(zip(flatbuffer.operator_names(model), (c.version for c in model.operatorCodes), strict=True))


def as_numbers(release):
    return [int(part) for part in release.split(".")]


@pytest.fixture(scope="module")
def single():
    return {name: versions.declared(ir.write(case.network)) for name, case in all_cases().items()}


# Where TensorFlow tests the wrong tensor, and gives less than the version that it means to.
MORE = {"DEPTHWISE_CONV_2D int16": 5, "SELECT int8": 2}


def test_each_operator_has_the_version_that_tensorflow_gives_it(single, tensorflows_own):
    for name, content in single.items():
        ((operator, version),), _ = tensorflows_own(content)
        assert versions_in(content) == [(operator, max(version, MORE.get(" ".join(name.split()[:2]), 1)))], (
            name
        )


def test_each_version_has_the_release_that_tensorflow_gives_it(tensorflows_own):
    model = flatbuffer.read(ir.write(all_cases()["TANH float32"].network))
    model.subgraphs[0].operators[0].inputs = [0] * 24  # Enough for any operator
    for name, releases in RELEASES.items():
        for version, release in list(enumerate(releases, 1))[name == "BROADCAST_TO" :]:
            model.operatorCodes = [ir.operator_code(name)]
            model.operatorCodes[0].version = version
            assert tensorflows_own(flatbuffer.write(model), False, False)[1] == release, (name, version)


@needs_old
def test_each_operator_is_right_on_1_4_or_declares_a_later_release(single, tmp_path):
    later = {name for name in single if as_numbers(versions.least_runtime(single[name])) > [2, 20, 0]}
    assert {"QUANTIZE int8 to int16", "DIV int16", "SQRT int8", "PAD bool"} <= later
    assert later == {name for name, case in all_cases().items() if versions.too_new(case.operator)}
    jobs = {name: (single[name], case.inputs) for name, case in all_cases().items() if name not in later}
    old, new = (
        {name for name, outputs in results.items() if outputs and all_cases()[name].matches(outputs)}
        for results in on_both_releases(jobs, tmp_path)
    )
    assert len(new) > 550 and new - old == set()


def busy_model():
    """With a mask, an embedding, a convolution, a norm, a quotient and roots."""
    tokens, frames = keras.Input((None,), dtype="int32", name="tokens"), keras.Input((None, 4), name="frames")
    words = kseq.GRU(8, return_sequences=True)(layers.Embedding(12, 8, mask_zero=True)(tokens))
    sounds = kseq.LSTM(8, return_sequences=True)(layers.Conv1D(8, 3, padding="causal")(frames))
    x = layers.LayerNormalization()(words + sounds)
    x = ops.concatenate([ops.softsign(x), ops.sqrt(ops.abs(x) + 1), ops.leaky_relu(x)], -1)
    return randomize(keras.Model([tokens, frames], layers.Dense(8)(x)))


MODES = {
    "float": {},
    "float stream": {"streaming": True},
    "float16": {"quantize": "float16"},
    "dynamic": {"quantize": "dynamic", "streaming": True},
    "int8": {"quantize": "int8", "streaming": True},
    "int16x8": {"quantize": "int16x8", "length": 4},
    "micro": {"target": "micro"},
    "micro int8": {"target": "micro", "quantize": "int8"},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    pytest.importorskip("tflite_micro")
    keras.utils.set_random_seed(0)
    model, path, found = busy_model(), tmp_path_factory.mktemp("modes") / "model.tflite", {}
    data = [np.random.default_rng(0).integers(1, 12, (40, 4)) * mixed_mask(40, 4), normal(40, 4, 4)]
    for mode, options in MODES.items():
        report = export.to_tflite(model, path, calibration=data if "int" in mode else None, **options)
        found[mode] = path.read_bytes()
        assert report.least_runtime == versions.least_runtime(found[mode])
    return found


def test_files_of_every_mode_declare_what_tensorflow_would(files, tensorflows_own):
    for mode, content in files.items():
        declared, least = tensorflows_own(content, anew=False)
        assert declared == versions_in(content) and least == versions.least_runtime(content), mode
        assert versions.declared(content) == content
    assert ("FULLY_CONNECTED", 12) in versions_in(files["dynamic"])
    assert versions.least_runtime(files["dynamic"]) == "2.17.0"
    assert ("DEQUANTIZE", 3) in versions_in(files["float16"])


@needs_old
def test_files_of_every_mode_give_the_same_answers_on_1_4(files, tmp_path):
    def fed(port):
        shape = [size or 3 for size in port.shape]
        if port.name == "tokens":
            return (np.arange(1, np.prod(shape) + 1).reshape(shape) % 12).astype(port.dtype)
        return (normal(*shape).clip(-1, 1) / (2 * port.scale or 2) + port.zero_point).astype(port.dtype)

    sessions = {mode: open_session(content) for mode, content in files.items()}
    jobs = {mode: (files[mode], list(map(fed, session.inputs))) for mode, session in sessions.items()}
    old, new = on_both_releases(jobs, tmp_path)
    for mode in files:
        assert old[mode], mode
        # Some kernels round a code the other way. That of an 8-bit tensor shows in 16-bit results too.
        share = 1 / 127 if "int8" in mode else 16 / 32767 if "int16" in mode else 1e-5
        for a, b in zip(old[mode], new[mode], strict=True):
            full = np.iinfo(a.dtype).max if a.dtype.kind == "i" else max(np.abs(b).max(), 1)
            np.testing.assert_allclose(a * 1.0, b * 1.0, rtol=0, atol=1.001 * share * full, err_msg=mode)
