import audio
import common
import numpy as np
import pytest
import speech
from scipy.io import wavfile


def tone(hertz, rate, seconds=0.2):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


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


def test_own_recordings_end_in_a_micro_file_that_transcribes(run_example, tmp_path, capsys):
    pytest.importorskip("tflite_micro")
    folder = tmp_path / "mine"
    (folder / "Low").mkdir(parents=True)
    with pytest.raises(common.InputError, match="at least 2 words"):
        run_example("speech", "--data", folder)
    for take in range(5):
        wavfile.write(folder / f"Low/{take}.WAV", 16000, tone(300 + take, 16000))
        wavfile.write(folder / f"high_{take}.wav", 8000, tone(2000 + take, 8000))
    (folder / "._high_0.wav").write_bytes(b"not sound")
    result = run_example("speech", "--data", folder)
    assert {"int8_accuracy", "stream_accuracy", "ctc_error_rate"} <= result.metrics.keys()
    written = {path.name for path in result.out.iterdir()}
    assert {"speech.keras", "speech_int8.tflite", "speech_int8.h", "learning_curve.png"} <= written
    assert (result.out / "transcripts.txt").read_text().count("->") == 2
    capsys.readouterr()
    speech.main(["--out", str(result.out), "--transcribe", str(folder / "high_0.wav")])
    name, heard = capsys.readouterr().out.split(":")
    assert name.endswith("high_0.wav") and set(heard.split()) <= {"low", "high"}
