import subprocess
import sys

import numpy as np
import pytest
from export_support import expected, sequential
from keras import layers
from support import assert_close, normal

import kseq
from kseq.export.cli import main


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = sequential((None, 3), layers.GRU(4, name="gru"))
    model.save("m.keras")
    return model


def test_the_command_prints_its_report_and_nothing_else(model):
    command = [sys.executable, "-m", "kseq", "export", "m.keras", "m.tflite", "--streaming"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("m.tflite: TFLite") and "max error" in done.stdout
    assert_close(kseq.export.load("m.tflite")(normal(2, 5, 3)), expected(model, normal(2, 5, 3)))


@pytest.mark.parametrize(
    ("name", "options", "shown"),
    [("m.onnx", [], "GRU x1"), ("m.tflite", ["--quantize", "int8", "--calibration", "x.npz"], "x: int8")],
)
def test_inspect_describes_what_export_wrote(model, name, options, shown, capsys):
    np.savez("x.npz", normal(8, 30, 3))
    assert main(["export", "m.keras", name, "--streaming", *options]) == 0
    capsys.readouterr()
    assert main(["inspect", name]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in (shown, "state_in_gru_hidden", "bytes", "latency"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export missing.keras m.onnx", "No such file"),
        ("export notes.keras m.onnx", "not a .keras file"),
        ("export m.keras m.txt", ".tflite, .onnx or .c"),
        ("export m.keras m.onnx --target micro", "for TFLite"),
        ("export m.keras m.onnx --example-inputs notes.keras", ".npy"),
        ("export m.keras m.onnx --import no_such_module", "no_such_module"),
        ("inspect missing.onnx", "No such file"),
        ("inspect m.keras", "not a whole, valid"),
    ],
)
def test_a_failure_is_one_message_and_a_status(model, arguments, message, tmp_path, capsys):
    (tmp_path / "notes.keras").write_text("notes")
    assert main(arguments.split()) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and message in printed.err and "Traceback" not in printed.err


def test_code_in_a_model_file_runs_only_on_request(model, capsys):
    sequential((None, 3), kseq.GRU(2), layers.Lambda(lambda x: 2 * x, output_shape=(2,))).save("m.keras")
    assert main(["export", "m.keras", "m.onnx"]) == 1
    assert "--unsafe" in capsys.readouterr().err
    assert main(["export", "m.keras", "m.onnx", "--unsafe"]) == 0
