"""Streaming files of networks with a front end, in their real runtimes."""

import os

import dtln
import numpy as np
import pytest
import silero
from export_support import both_formats, exported, raw
from keras import layers
from streamed_networks import (
    SEQUENCES,
    SUMMARIES,
    assert_streams,
    assert_sums_up,
    chain,
    frames_for,
    gru,
    inputs_for,
)
from support import assert_close, normal

import kseq
from kseq.export import ExportError

MODES = {
    "tflite": {},
    "micro": {"target": "micro"},
    "onnx": {},
    "int8": {"target": "micro", "quantize": "int8"},
    "dynamic.onnx": {"quantize": "dynamic"},
    "int16x8": {"quantize": "int16x8"},
    "dynamic": {"quantize": "dynamic"},
}
# Each network takes one mode, unless KSEQ_EVERY_MODE is set.
# A mean of no valid frame is 0/0, which no integer holds.
CASES = [
    (name, mode)
    for index, name in enumerate(SEQUENCES | SUMMARIES)
    for turn, mode in enumerate(MODES)
    if (os.environ.get("KSEQ_EVERY_MODE") or turn == index % len(MODES))
    and not (name == "a masked mean" and "int" in mode)
]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_file_streams_as_the_model_does(name, mode, tmp_path):
    options, (make, *facts) = dict(MODES[mode]), (SEQUENCES | SUMMARIES)[name]
    if "target" in options:
        pytest.importorskip("tflite_micro")
    stream = kseq.Stream(model := make())
    if "quantize" in options:
        options["calibration"] = inputs_for(model, frames_for(model, stream, 40), 16, seed=1)
    path = tmp_path / f"m.{'onnx' if 'onnx' in mode else 'tflite'}"
    report, run = exported(model, path, streaming=True, **options)
    for each in report, run:
        assert (each.block, each.rate, each.delay) == (stream.block, stream.rate, stream.delay)
    x, tolerance = inputs_for(model, frames_for(model, stream)), 0.15 if "quantize" in options else 1e-4
    if name in SEQUENCES:
        assert_streams(run, model, x, [1, 3, run.block, 9], tolerance)
    else:
        assert_sums_up(run, model, x, [1, 3, run.block, 5], facts[1], tolerance)


def strided():
    return chain((None, 3), layers.Conv1D(40, 7, 2, name="front"), gru(128, name="gru"))


@both_formats
def test_the_raw_file_gives_frames_from_its_first_call_and_holds_its_weights_once(ending, tmp_path):
    model, x = strided(), normal(2, 20, 3)
    report, _ = exported(model, tmp_path / f"m.{ending}", streaming=True)
    assert "leading output frames to drop: 3" in str(report)
    state = {name: np.zeros(port.sized(2), "float32") for name, port in report.signature.inputs.items()}
    assert list(state) == ["x", "state_in_front_history", "state_in_gru_hidden", "state_in_warmup"]
    run, frames = raw(report.path), []
    for chunk in np.split(x, [2, 4, 10, 12, 14], 1):
        outputs = run(state | {"x": chunk})
        state = {name.replace("_out_", "_in_"): y for name, y in outputs.items() if "_out_" in name}
        frames.append(outputs["output_0"])
    assert_close(np.concatenate(frames, 1)[:, 3:], model(x))
    if ending == "onnx":
        assert report.size < 1.3 * 4 * model.count_params()


def test_a_file_of_one_length_takes_whole_blocks(tmp_path):
    model, x = strided(), normal(2, 32, 3)
    with pytest.raises(ExportError, match=r"blocks of 2.*length=5"):
        exported(model, tmp_path / "m.tflite", streaming=True, length=5)
    _, run = exported(model, tmp_path / "m.tflite", streaming=True, length=4)
    assert (run.block, run.delay) == (4, 3)
    assert_streams(run, model, x, [3, 10])
    run.reset()
    run(x[:, :7])
    other = kseq.export.load(tmp_path / "m.tflite")
    other.state = run.state
    assert_close(other(x[:, 7:]), model(x))


def test_the_header_says_what_to_drop(tmp_path):
    pytest.importorskip("tflite_micro")
    header = kseq.export.to_tflite(strided(), tmp_path / "m.tflite", target="micro").header.read_text()
    assert "#define M_BLOCK 2\n#define M_OUTPUT_0_FRAMES 1\n#define M_OUTPUT_0_DELAY 3\n" in header


def test_a_state_may_be_the_output_too(tmp_path):
    model = chain((None, 3), layers.Conv1D(4, 3), kseq.GRU(3))
    assert_sums_up(exported(model, tmp_path / "m.onnx", streaming=True)[1], model, normal(2, 9, 3), [1, 2], 3)


def test_a_refusal_writes_nothing(tmp_path):
    with pytest.raises(ExportError, match=r"layer 'culprit.*backwards"):
        exported(
            chain((None, 3), gru(go_backwards=True, name="culprit")), tmp_path / "m.onnx", streaming=True
        )
    assert not list(tmp_path.iterdir())


def opened(model, form, folder):
    return (
        kseq.Stream(model) if form == "stream" else exported(model, folder / f"m.{form}", streaming=True)[1]
    )


@dtln.needs_dtln
@pytest.mark.parametrize("form", ["stream", "onnx"])  # tests/examples has its TFLite file.
def test_dtln_gives_what_its_makers_files_do(form, tmp_path):
    run, sound = opened(dtln.trained(), form, tmp_path), dtln.noisy_voice(12_800)
    assert (run.block, run.rate, run.delay) == (128, 1, 384)
    clean = np.concatenate([run(block) for block in np.split(sound[None], 100, 1)], 1)[0]
    np.testing.assert_allclose(clean, dtln.by_its_makers(sound)[:-384], rtol=0, atol=1e-4)


@dtln.needs_dtln
def test_dtln_as_c_gives_what_its_makers_files_do(tmp_path):
    run, sound = opened(dtln.trained(), "c", tmp_path), dtln.noisy_voice(12_800)
    assert (run.block, run.rate, run.delay) == (128, 1, 384)
    wanted = dtln.by_its_makers(sound)[:-384]
    for calls in 100, 1:
        run.reset()
        clean = np.concatenate([run(piece) for piece in np.split(sound[None], calls, 1)], 1)[0]
        np.testing.assert_allclose(clean, wanted, rtol=0, atol=1e-4)


@silero.needs_silero
@silero.needs_speech
@pytest.mark.parametrize("form", ["stream", "tflite", "onnx", "c"])
def test_silero_gives_what_its_makers_file_does_over_a_minute(form, tmp_path):
    run, sound = opened(silero.trained(), form, tmp_path), silero.speech(60)
    wanted = silero.by_its_makers(sound)
    assert np.mean(wanted < 0.05) > 0.2 and np.mean(wanted > 0.95) > 0.2
    found = np.concatenate([run(piece) for piece in np.array_split(sound[None], 2000, 1)], 1)[0]
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)
