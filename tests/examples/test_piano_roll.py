import common
import mido
import numpy as np
import piano_roll
import pytest
from music21 import converter, stream
from piano_roll import Note
from scipy.io import wavfile


def save_midi(path, *tracks, **options):
    """Each track is a list of (kind, pitch, velocity, channel, ticks since the last), at 96 ticks a beat."""
    tracks = [
        mido.MidiTrack(mido.Message(k, note=n, velocity=v, channel=c, time=t) for k, n, v, c, t in track)
        for track in tracks
    ]
    mido.MidiFile(tracks=tracks, **{"ticks_per_beat": 96} | options).save(path)
    return path


def test_midi_as_sequencers_save_it(tmp_path):
    melody = [
        ("note_on", 60, 80, 0, 192),  # After two empty beats.
        ("note_on", 60, 80, 0, 96),  # Struck again before its release is written.
        ("note_on", 60, 0, 0, 0),  # Velocity zero is a release.
        ("note_off", 60, 0, 0, 96),
        ("note_on", 64, 80, 0, 5),  # Late and very short.
        ("note_off", 64, 0, 0, 2),
    ]
    # Never released.
    bass = [("note_on", 48, 80, 1, 192), ("note_on", 5, 80, 1, 0), ("note_off", 70, 0, 1, 192)]
    drums = [("note_on", 36, 80, 9, 0), ("note_off", 36, 0, 9, 960)]
    roll = piano_roll.read_midi(save_midi(tmp_path / "a.mid", melody, bass, drums), 2)
    assert piano_roll.to_notes(roll) == [(48, 0, 4), (60, 0, 2), (60, 2, 4), (64, 4, 5)]


def test_written_midi_reads_back(tmp_path):
    starts = np.random.randint(0, 30, 60)
    roll = piano_roll.from_notes(Note(60 + n % 5, s, s + 1 + n % 3) for n, s in enumerate([0, *starts]))
    piano_roll.write_midi(tmp_path / "a.mid", roll, 3, tempo=120)
    assert (roll == piano_roll.REPEATED).any()
    np.testing.assert_array_equal(piano_roll.read_midi(tmp_path / "a.mid", 3), roll)
    assert mido.MidiFile(tmp_path / "a.mid").length == pytest.approx(len(roll) / 3 / 2)


def test_a_folder_skips_and_names_what_it_cannot_use(tmp_path, capsys):
    note = [("note_on", 60, 80, 0, 0), ("note_off", 60, 0, 0, 96)]
    (tmp_path / "sub").mkdir()
    good = save_midi(tmp_path / "sub/A b.MID", note)
    save_midi(tmp_path / "copy.midi", note)
    save_midi(tmp_path / "drums.mid", [("note_on", 36, 80, 9, 0)])
    save_midi(tmp_path / "endless.mid", [note[0], ("note_off", 60, 0, 0, 2**27)])
    save_midi(tmp_path / "frames.mid", note, ticks_per_beat=-6360)
    (tmp_path / "cut.mid").write_bytes(good.read_bytes()[:25])
    (tmp_path / "text.mid").write_text("This is not MIDI at all.")
    assert len(piano_roll.read_midi_folder(tmp_path, 1)) == 1
    report = capsys.readouterr().err
    for expected in "drums.mid has no pitched", "the limit is", "timed in beats", "cut short", "text.mid":
        assert expected in report
    with pytest.raises(common.InputError, match=r"cut\.mid"):
        piano_roll.read_midi(tmp_path / "cut.mid", 1)


def test_sound_has_the_right_pitch_and_length(tmp_path):
    piano_roll.write_wav(tmp_path / "a.wav", piano_roll.from_chords([[69]] * 4), 2, tempo=60)
    rate, sound = wavfile.read(tmp_path / "a.wav")
    assert 2 <= len(sound) / rate < 2.5
    assert np.abs(np.fft.rfft(sound[:rate])).argmax() == 440


@pytest.mark.parametrize("shift", [-14, -2, 0, 22])
def test_every_key_and_octave_leads_to_the_common_key(shift):
    scale = np.array([55, 57, 59, 60, 62, 64, 65])
    roll = piano_roll.from_chords((scale - shift)[:, None])
    assert piano_roll.shift_to_common_key(roll) == shift
    assert [note.pitch for note in piano_roll.to_notes(piano_roll.transpose(roll, shift))] == list(scale)


def test_tied_notes_of_a_score_are_joined():
    score = stream.Score([converter.parse("tinyNotation: 4/4 c4~ c8 c8 d2")])
    assert piano_roll.score_notes(score, 2) == [(60, 0, 3), (60, 3, 4), (62, 4, 8)]
