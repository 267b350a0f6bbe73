import wave

import audio
import common
import denoise
import dtln
import keras
import numpy as np
import pytest
import silero
from denoise import FRAME, HOP
from scipy.io import wavfile

import kseq

FSDD = dtln.FOLDER.parent / "fsdd"


@pytest.fixture(scope="module")
def echo():
    """In place of `export_stream`: DTLN's frames and their overlap, with nothing taken out in between."""
    sound = keras.Input((None,))
    frames = keras.ops.extract_sequences(sound, FRAME, HOP)
    add = keras.layers.Conv1DTranspose(1, FRAME, HOP, use_bias=False)
    model = keras.Model(sound, keras.ops.squeeze(add(frames), -1))
    add.set_weights([np.eye(FRAME)[:, None] * HOP / FRAME])
    stream = kseq.Stream(model)
    return lambda path: (stream, 0.0)


def tones(rate, length, channels):
    """Shaped (length, channels), with another pitch in each."""
    return 0.5 * np.cos(2 * np.pi * np.outer(np.arange(length) / rate, 440 + 300 * np.arange(channels)))


def write_24_bits(path, rate, sound):
    with wave.open(str(path), "wb") as file:
        file.setparams((sound.shape[1], 3, rate, 0, "NONE", ""))
        file.writeframes((sound * 2**31).astype("<i4").view("uint8").reshape(-1, 4)[:, 1:].tobytes())


@pytest.mark.parametrize(
    ("rate", "channels", "write"),
    [
        (16000, 1, lambda path, rate, x: wavfile.write(path, rate, (x * 2**15).astype("int16"))),
        (8000, 1, lambda path, rate, x: wavfile.write(path, rate, np.round(x * 128 + 128).astype("uint8"))),
        (22050, 1, lambda path, rate, x: wavfile.write(path, rate, (x * 2**31).astype("int32"))),
        (48000, 2, lambda path, rate, x: wavfile.write(path, rate, x.astype("float32"))),
        (44100, 2, write_24_bits),
    ],
)
def test_the_result_lines_up_with_any_wav(rate, channels, write, echo, run_example, tmp_path):
    sound = tones(rate, 3001, channels)
    write(tmp_path / "a.wav", rate, sound)
    out = run_example("denoise", "--data", tmp_path / "a.wav", export_stream=echo).out
    result, result_rate = audio.read_channels(out / "a_denoised.wav")
    assert (result_rate, result.shape) == (rate, (channels, 3001))
    np.testing.assert_allclose(result.T[30:-30], sound[30:-30], atol=0.01)  # Resampling blurs the ends.


@pytest.mark.parametrize(("rate", "length", "channels"), [(16000, 0, 1), (44100, 0, 2), (44100, 1, 2)])
def test_less_than_a_frame_keeps_its_length(rate, length, channels, echo, run_example, tmp_path):
    wavfile.write(tmp_path / "a.wav", rate, tones(rate, length, channels))
    out = run_example("denoise", "--data", tmp_path / "a.wav", export_stream=echo).out
    assert audio.read_channels(out / "a_denoised.wav")[0].shape == (channels, length)


def test_a_result_too_loud_is_turned_down(tmp_path):
    denoise.write_wav(tmp_path / "a.wav", np.array([[2.0, -0.5]]), 8000)
    assert wavfile.read(tmp_path / "a.wav")[1].tolist() == [32767, -8192]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(path, rate, samples):
        path.write_bytes(b"RIFF")
        raise OSError("No space left on device")

    (tmp_path / "data/a.wav").write_bytes(b"old")
    monkeypatch.setattr(wavfile, "write", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        denoise.write_wav(tmp_path / "data/a.wav", np.zeros((1, 9)), 8000)
    assert [path.read_bytes() for path in (tmp_path / "data").iterdir()] == [b"old"]


def test_the_input_is_never_overwritten(run_example, tmp_path):
    (tmp_path / "out").mkdir()
    wavfile.write(tmp_path / "out/a_denoised.wav", 8000, tones(8000, 99, 1))
    (tmp_path / "a.wav").symlink_to(tmp_path / "out/a_denoised.wav")
    with pytest.raises(common.InputError, match="overwrite the input"):
        run_example("denoise", "--data", tmp_path / "a.wav")


def test_failed_download_says_what_to_put_where(run_example, tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, tones(8000, 99, 1))
    with pytest.raises(common.InputError, match=r"dtln/model\.h5"):
        run_example("denoise", "--data", tmp_path / "a.wav")


@dtln.needs_dtln
@silero.needs_speech
def test_the_streaming_file_cleans_digits_as_its_makers_files_do(run_example, data_folder):
    for folder in dtln.FOLDER, FSDD:
        (data_folder / folder.name).symlink_to(folder.resolve())
    result = run_example("denoise")
    assert result.metrics["snr_after"] > result.metrics["snr_before"] + 5
    written = {path.name for path in result.out.iterdir()}
    assert written == {
        "digits.wav",
        "digits_denoised.wav",
        "digits_denoised.png",
        "dtln.tflite",
        "metrics.json",
    }
    noisy, clean = (audio.read_channels(result.out / f"digits{end}.wav")[0][0] for end in ("", "_denoised"))
    lead = FRAME - HOP
    wanted = dtln.by_its_makers(np.pad(noisy[: len(clean)], lead))[lead:-lead]
    np.testing.assert_allclose(clean, wanted, rtol=0, atol=1e-4)
