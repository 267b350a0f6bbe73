"""Bad input and bad luck get a message, and lose nothing."""

import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from export_support import both_formats, expected, exported, sequential, tokens
from keras import layers
from support import assert_close, normal

import kseq
from kseq import export
from kseq.export import ExportError
from kseq.export.network import flatbuffer
from kseq.export.runtime import worker
from kseq.export.trace import weights
from kseq.export.verify import feeding
from kseq.private.patching import redirect


@pytest.fixture
def model():
    return sequential((None, 3), layers.GRU(4))


@pytest.fixture(scope="module", params=["tflite", "onnx"])
def saved(request, tmp_path_factory):
    """A model of token ids, and its file."""
    model = sequential((None,), layers.Embedding(9, 3), kseq.GRU(4), dtype="int32")
    return model, exported(model, tmp_path_factory.mktemp("saved") / f"m.{request.param}")[0].path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "quantize.*int16x8"),
        ({"target": "nano"}, "target.*micro"),
        ({"length": 0}, "length.*positive"),
        ({"length": 2.5}, "length.*positive"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"streaming": "yes"}, "streaming"),
        ({"calibration": normal(2, 5, 3)}, "calibration.*quantize"),
        ({"example_inputs": normal(2, 5, 4)}, r"'x'.*\(2, 5, 4\)"),
        ({"example_inputs": normal(0, 5, 3)}, "empty"),
    ],
)
def test_a_bad_option_is_named(model, options, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        export.to_tflite(model, tmp_path / "m.tflite", **options)


def test_what_cannot_be_exported_is_refused(model, tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    with pytest.raises(ExportError, match="to_tflite"):
        export.to_onnx(model, path, quantize="int8")
    with pytest.raises(ExportError, match="Keras model"):
        export.to_onnx("m.keras", path)
    with pytest.raises(ExportError, match="another kind of file"):
        export.to_onnx(model, tmp_path / "m.keras")
    with pytest.raises(ExportError, match="not built"):
        export.to_onnx(keras.Sequential([kseq.GRU(2)]), path)
    model.weights[1].assign(model.weights[1] * np.nan)
    with pytest.raises(ExportError, match=r"recurrent_kernel.*NaN"):
        export.to_onnx(model, path)
    if keras.backend.backend() == "tensorflow":
        monkeypatch.setattr(weights, "MAX_BYTES", 100)
        with pytest.raises(ExportError, match="2 GB"):
            export.to_onnx(model, path)
    assert not list(tmp_path.iterdir())


def test_a_path_that_cannot_be_written_is_refused(model, tmp_path):
    (tmp_path / "folder.onnx").mkdir()
    with pytest.raises(ExportError, match="it is a folder"):
        export.to_onnx(model, tmp_path / "folder.onnx")
    with pytest.raises(OSError, match="no folder"):
        export.to_onnx(model, tmp_path / "missing" / "m.onnx")


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), ExportError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_full_disk_or_ctrl_c_while_writing_keeps_the_old_file(
    model, failure, raised, tmp_path, monkeypatch
):
    def fail(descriptor):
        raise failure

    path = tmp_path / "m.onnx"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised, match="No space" if raised is ExportError else None):
        export.to_onnx(model, path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_replacing_a_file_keeps_its_link_and_permissions(model, tmp_path):
    target, link = tmp_path / "v1.onnx", tmp_path / "latest.onnx"
    target.touch(0o600)
    link.symlink_to(target)
    report = export.to_onnx(model, link)
    assert (
        link.is_symlink() and target.stat().st_size == report.size and target.stat().st_mode & 0o777 == 0o600
    )


def test_a_crash_or_ctrl_c_in_the_converter_spares_this_process():
    with pytest.raises(ExportError, match=r"crashed.*Killed"):
        worker.isolated(signal.raise_signal, signal.SIGKILL)
    assert worker.isolated(abs, -1) == 1
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # A background job ignores SIGINT.
    try:
        with pytest.raises(KeyboardInterrupt):
            worker.isolated(os.kill, os.getpid(), signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert worker.isolated(abs, -2) == 2


def test_a_child_that_hangs_is_stopped(monkeypatch):
    assert worker.isolated(abs, -1) == 1
    monkeypatch.setattr(worker, "MOST_SECONDS", 0.5)
    with pytest.raises(ExportError, match=r"stopped after 0.5 seconds"):
        worker.isolated(time.sleep, 60)


def test_a_runtime_s_failure_names_the_layer_and_keeps_its_log_for_the_cause(tmp_path, monkeypatch):
    def lacking_a_sine(function, content, *rest):
        has_sine = "SIN" in flatbuffer.operator_names(flatbuffer.read(content))
        return worker.isolated(int, "sin.cc:17") if has_sine else worker.isolated(function, content, *rest)

    monkeypatch.setattr(feeding, "isolated", lacking_a_sine)
    model = sequential((None, 3), kseq.GRU(4), layers.Activation(keras.ops.sin, name="odd"), layers.Dense(2))
    with pytest.raises(ExportError, match="'odd'") as refusal:
        export.to_tflite(model, tmp_path / "m.tflite")
    assert "sin.cc" not in str(refusal.value) and "sin.cc" in str(refusal.value.__cause__)


@both_formats
def test_an_export_is_silent_repeatable_and_changes_nothing(model, ending, tmp_path, capfd):
    before = model.get_config(), model.get_weights(), dict(vars(layers.RNN)), set(vars(model.layers[0]))
    capfd.readouterr()
    paths = [tmp_path / f"{name}.{ending}" for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: getattr(export, f"to_{ending}")(model, path), paths))
    assert capfd.readouterr() == ("", "")
    assert (model.get_config(), dict(vars(layers.RNN))) == (before[0], before[2])
    assert set(vars(model.layers[0])) == before[3]
    assert_close(model.get_weights(), before[1], 0)
    assert_close(export.load(paths[0])(normal(2, 5, 3)), export.load(paths[1])(normal(2, 5, 3)), 0)


def test_a_redirected_call_is_as_ever_on_other_threads(model):
    x = normal(2, 5, 3)
    want = expected(model, x)
    with redirect({(layers.RNN, "call"): lambda original, *args, **kwargs: original(*args, **kwargs) * 0}):
        assert not np.any(model(x))
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(model, x).result(), want)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.ones((0, 4), int), "empty"),
        (np.ones((2, 0), int), "empty"),
        (np.ones(4, int), "rank 2.*rank 1"),
        (np.full((2, 4), 0.5), "dtype int32"),
        (np.full((2, 4), 2**40), "dtype int32"),
        (np.full((2, 4), "a"), "numbers"),
        (np.full((2, 4), 9), "could not run"),
        ({"y": np.ones((2, 4), int)}, r"\['x'\].*\['y'\]"),
        ([np.ones((2, 4), int)] * 2, "Received 2"),
    ],
)
def test_a_loaded_file_refuses_bad_input_and_goes_on(saved, given, message):
    model, path = saved
    run = export.load(path)
    with pytest.raises(ValueError, match=message):
        run(given)
    assert_close(run(tokens(2, 4).tolist()), expected(model, tokens(2, 4)))


def test_a_cut_or_foreign_file_is_refused(saved, tmp_path):
    content, path = saved[1].read_bytes(), tmp_path / saved[1].name
    for damaged in b"", b"PK\x03\x04 not a model", content[:10], content[: len(content) // 2], content[:-200]:
        path.write_bytes(damaged)
        with pytest.raises(ExportError, match="not a whole, valid"):
            export.load(path)


def test_threads_share_a_loaded_file(saved):
    run, inputs = export.load(saved[1]), [tokens(1 + i % 3, 1 + i % 20) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, inputs)), list(map(run, inputs)), 0)
