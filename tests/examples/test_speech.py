import os
from pathlib import Path

import audio
import common
import numpy as np
import pytest
import speech
from scipy.io import wavfile

from kseq import export

# Read now, since each test is given an empty folder in its place.
DATA = os.environ.get("KSEQ_DATA", "")


def tone(hertz, rate, seconds=0.2):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def spoken(hertz, rate):
    """All words end alike, so a model must remember how each began."""
    return np.concatenate([tone(hertz, rate, 0.1), tone(1500, rate, 0.1)])


@pytest.mark.parametrize(
    ("rate", "encode"),
    [
        (8000, lambda x: (x * 32768).astype("int16")),
        (44100, lambda x: (np.stack([1.5 * x, 0.5 * x], 1) * 2**31).astype("int32")),
        (16000, lambda x: np.round(x * 128 + 128).astype("uint8")),
        (48000, lambda x: x.astype("float32")),
    ],
)
def test_any_rate_depth_and_channels_give_the_same_sound(rate, encode, tmp_path):
    wavfile.write(tmp_path / "a.wav", rate, encode(tone(440, rate)))
    np.testing.assert_allclose(audio.read_wav(tmp_path / "a.wav")[20:-20], tone(440, 8000)[20:-20], atol=0.01)


@pytest.mark.parametrize("content", [b"", b"ID3 an mp3", b"RIFF\x10\0\0\0WAVEfmt "])
def test_a_file_that_is_no_wav_is_named(content, tmp_path):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(common.InputError, match=r"a\.wav"):
        audio.read_wav(tmp_path / "a.wav")


def test_features_use_no_later_sound():
    sound = np.random.default_rng(0).normal(size=1000).astype("float32")
    np.testing.assert_allclose(audio.features(sound)[:3], audio.features(sound[: 3 * audio.HOP]), atol=1e-5)


def test_failed_download_says_what_to_put_where(run_example):
    with pytest.raises(common.InputError, match="fsdd/recordings"):
        run_example("speech")


def test_own_recordings_end_in_c_and_a_micro_file_that_transcribes(run_example, tmp_path, capsys):
    pytest.importorskip("tflite_micro")
    folder = tmp_path / "mine"
    (folder / "Low").mkdir(parents=True)
    with pytest.raises(common.InputError, match="at least 2 words"):
        run_example("speech", "--data", folder)
    for take in range(20):
        wavfile.write(folder / f"Low/{take}.WAV", 16000, spoken(300 + take, 16000))
        wavfile.write(folder / f"middle_{take}.wav", 8000, spoken(800 + take, 8000))
        wavfile.write(folder / f"high_{take}.wav", 8000, spoken(2800 + take, 8000))
    (folder / "._high_0.wav").write_bytes(b"not sound")
    result = run_example("speech", "--data", folder, STREAM_FRAMES=48, QUICK_STEPS_PER_EPOCH=100)
    for name in "float", "int8", "stream", "float_stream", "c_stream":
        assert result.metrics[f"{name}_accuracy"] >= 0.9, name  # Chance is a third.
    assert result.metrics["ctc_error_rate"] <= 0.2
    written = {path.name for path in result.out.iterdir()}
    assert {"speech.keras", "speech_int8.tflite", "speech_int8.h", "learning_curve.png"} <= written
    assert {"words.c", "words.h"} <= written
    assert (result.out / "transcripts.txt").read_text().count("->") == 3
    capsys.readouterr()
    speech.main(["--out", str(result.out), "--transcribe", str(folder / "high_0.wav")])
    name, heard = capsys.readouterr().out.split(":")
    assert name.endswith("high_0.wav") and heard.split() == ["high"]


@pytest.mark.skipif(
    not Path(DATA, "fsdd/recordings").is_dir(), reason="The folder in KSEQ_DATA has no fsdd/recordings."
)
def test_int8_c_recognizes_real_digits_on_a_cortex_m4(tmp_path, monkeypatch):
    monkeypatch.setenv("KSEQ_DATA", DATA)
    corpus = audio.spoken_digits()
    model, _ = speech.train(corpus, epochs=1, steps=200)
    calibration = [audio.features(clip.samples) for clip in corpus.train[::10]]
    report = export.to_c(model, tmp_path / "words.c", quantize="int8", calibration=calibration)
    clips = [corpus.test[index] for index in np.random.default_rng(0).permutation(300)[:150]]
    in_float = np.asarray(model(audio.features(speech.joined(clips))[None])["word"][0])
    metrics = speech.score_on_chip(report, in_float, clips)
    assert metrics["c_stream_accuracy"] >= 0.8  # Chance is a tenth.
    assert metrics["c_stream_accuracy"] == pytest.approx(metrics["float_stream_accuracy"], abs=0.015)
    assert metrics["c_frame_agreement"] >= 0.98
    # An instruction of this core does at most two multiply-adds.
    assert 0.5 < metrics["c_instructions_per_frame"] / report.multiply_adds < 3
    assert model.count_params() < metrics["c_flash_bytes"] < 1.5 * model.count_params()
    assert 0 < metrics["c_ram_bytes"] < 8000
