"""Music on a grid: reading it from MIDI files and scores, and writing it as MIDI, a picture and sound.

A roll has a row for each step of time and a column for each of the piano's 88 keys. A cell is 0 for
silence, SOUNDING, or REPEATED where a key that is already down is struck again.
"""

import gc
import io
import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mido
import numpy as np
from common import InputError
from matplotlib.figure import Figure
from scipy.io import wavfile
from tqdm import tqdm

KEYS, LOWEST_PITCH, MIDDLE_C = 88, 21, 60
SOUNDING, REPEATED = 1, 2
MAX_STEPS = 100_000
DRUM_CHANNEL = 9
WHITE_KEYS = np.isin((np.arange(KEYS) + LOWEST_PITCH) % 12, [0, 2, 4, 5, 7, 9, 11])


class Note(NamedTuple):
    """A MIDI pitch, from `start` to `end` in steps."""

    pitch: int
    start: float
    end: float


def from_notes(notes: Iterable[Note]) -> np.ndarray:
    """What sounds as each step begins. A note may come a quarter of a step late and still count."""
    spans = []
    for pitch, start, end in notes:
        first, stop = math.ceil(start - 0.24), math.ceil(end - 0.24)
        if first - start < 0.25:  # However short it is.
            stop = max(stop, first + 1)
        if first < stop and 0 <= pitch - LOWEST_PITCH < KEYS:
            spans.append((first, stop, pitch - LOWEST_PITCH))
    steps = max((stop for _, stop, _ in spans), default=0)
    if steps > MAX_STEPS:
        raise ValueError(f"it lasts {steps:,} steps, and the limit is {MAX_STEPS:,}")
    roll = np.zeros((steps, KEYS), np.uint8)
    for first, stop, key in spans:
        roll[first:stop, key] = SOUNDING
    for first, _, key in spans:
        if first and roll[first - 1, key]:
            roll[first, key] = REPEATED
    return roll


def from_chords(chords: list[list[int]]) -> np.ndarray:
    """From the pitches of each step. A pitch that comes again counts as held."""
    roll = np.zeros((len(chords), KEYS), np.uint8)
    for step, pitches in enumerate(chords):
        roll[step, [pitch - LOWEST_PITCH for pitch in pitches]] = SOUNDING
    return roll


def to_notes(roll: np.ndarray) -> list[Note]:
    padded = np.pad(roll, ((1, 1), (0, 0))).T
    before, after = padded[:, :-1], padded[:, 1:]
    keys, starts = np.nonzero((after == REPEATED) | (after > 0) & (before == 0))
    _, ends = np.nonzero((before > 0) & (after != SOUNDING))
    return list(map(Note, (keys + LOWEST_PITCH).tolist(), starts.tolist(), ends.tolist()))


def transpose(roll: np.ndarray, semitones: int) -> np.ndarray:
    """Notes that leave the keyboard are dropped."""
    margin = abs(semitones)
    return np.pad(roll, ((0, 0), (margin, margin)))[:, margin - semitones :][:, :KEYS]


def shift_to_common_key(roll: np.ndarray) -> int:
    """The transposition that brings a piece closest to C major or A minor, around middle C."""
    _, keys = np.nonzero(roll)
    centring = round(MIDDLE_C - LOWEST_PITCH - keys.mean()) if len(keys) else 0
    shifts = [centring + offset for offset in sorted(range(-6, 6), key=abs)]
    return max(shifts, key=lambda shift: WHITE_KEYS[(keys + shift) % 12].sum())


def read_midi(path: Path, steps_per_beat: int) -> np.ndarray:
    """All tracks but the drums, from the first beat that has a note."""
    content = io.BytesIO(path.read_bytes())
    try:
        roll = from_notes(midi_notes(mido.MidiFile(file=content, clip=True), steps_per_beat))
    except (OSError, EOFError, ValueError, LookupError, mido.KeySignatureError) as error:
        cause = str(error) or "it is empty or cut short"
        raise InputError(
            f"Cannot read {path} as MIDI: {cause}. Export it again as a standard MIDI file."
        ) from error
    if not roll.any():
        raise InputError(f"{path} has no pitched notes. Drums (channel 10) do not count.")
    return roll[roll.any(axis=1).argmax() // steps_per_beat * steps_per_beat :]


def midi_notes(midi: mido.MidiFile, steps_per_beat: int) -> Iterator[Note]:
    if midi.ticks_per_beat <= 0 or midi.type == 2:
        raise ValueError("only files of type 0 or 1, timed in beats, are supported")
    for track in midi.tracks:
        ticks, now, down = 0, 0.0, defaultdict(deque)
        for message in track:
            ticks += message.time
            now = ticks * steps_per_beat / midi.ticks_per_beat
            if message.type not in ("note_on", "note_off") or message.channel == DRUM_CHANNEL:
                continue
            starts = down[message.channel, message.note]
            if message.type == "note_on" and message.velocity:
                starts.append(now)
            elif starts:
                yield Note(message.note, starts.popleft(), now)
        yield from (Note(pitch, start, now) for (_, pitch), starts in down.items() for start in starts)


def read_midi_folder(folder: Path, steps_per_beat: int) -> list[np.ndarray]:
    """The distinct pieces in a folder and its subfolders. Files that cannot be used are reported."""
    paths = [path for path in sorted(folder.rglob("[!.]*")) if path.suffix.lower() in (".mid", ".midi")]
    pieces = {}
    for path in tqdm(paths, "Reading MIDI files"):
        try:
            roll = read_midi(path, steps_per_beat)
            pieces[roll.tobytes()] = roll
        except (InputError, OSError) as error:
            tqdm.write(f"Skipped: {error}", file=sys.stderr)
    return list(pieces.values())


def read_bundled_chorales(steps_per_beat: int, limit: int | None = None) -> list[np.ndarray]:
    """The distinct four-part Bach chorales that the music21 package ships."""
    from music21 import converter, corpus  # It takes a second, and only the demo needs it.

    gc.freeze()  # Parsing makes many objects, and each collection would walk all of TensorFlow's too.
    paths = sorted(corpus.getComposer("bach", fileExtensions=(".mxl",)))[:limit]
    pieces = {}
    for path in tqdm(paths, "Reading chorales"):
        score = converter.parse(path, forceSource=True, storePickle=False)  # Faster than filling its cache.
        if len(score.parts) == 4:
            roll = from_notes(score_notes(score, steps_per_beat))
            pieces[roll.tobytes()] = roll
    return list(pieces.values())


def score_notes(score: Any, steps_per_beat: int) -> list[Note]:
    """The notes of a music21 score, with tied ones joined."""
    notes = []
    for part in score.parts:
        for note in part.flatten().getElementsByClass("Note"):
            start, end = note.offset * steps_per_beat, (note.offset + note.quarterLength) * steps_per_beat
            if notes and note.tie and note.tie.type != "start":
                notes[-1] = notes[-1]._replace(end=end)
            elif start < end:  # Grace notes take no time.
                notes.append(Note(note.pitch.midi, start, end))
    return notes


def write_midi(path: Path, roll: np.ndarray, steps_per_beat: int, tempo: float) -> None:
    ticks_per_step = 120
    notes = to_notes(roll)
    # At one instant, keys come up before any goes down.
    events = sorted(
        [(n.end, "note_off", n.pitch) for n in notes] + [(n.start, "note_on", n.pitch) for n in notes]
    )
    track, now = mido.MidiTrack([mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(tempo))]), 0
    for step, kind, pitch in events:
        track.append(mido.Message(kind, note=pitch, velocity=72, time=(step - now) * ticks_per_step))
        now = step
    mido.MidiFile(ticks_per_beat=ticks_per_step * steps_per_beat, tracks=[track]).save(path)


def write_wav(path: Path, roll: np.ndarray, steps_per_beat: int, tempo: float) -> None:
    """Plays each note as a few harmonics that fade, the higher ones sooner."""
    rate, release = 22_050, 0.15
    step_seconds = 60 / tempo / steps_per_beat
    sound = np.zeros(int((len(roll) * step_seconds + 2 * release) * rate), np.float32)
    for pitch, start, end in to_notes(roll):
        held = (end - start) * step_seconds
        time = np.arange(int((held + release) * rate), dtype=np.float32) / rate
        frequency = 440 * 2 ** ((pitch - 69) / 12)
        tone = sum(
            np.sin(2 * np.pi * n * frequency * time) * np.exp(-0.7 * n * time) / n**1.5
            for n in range(1, 7)
            if n * frequency < rate / 2
        )
        envelope = np.interp(time, [0, 0.008, held, held + release], [0, 1, 1, 0])
        sound[int(start * step_seconds * rate) :][: len(time)] += tone * envelope
    wavfile.write(path, rate, (sound * 0.9 * 32767 / max(np.abs(sound).max(), 1)).astype(np.int16))


def write_picture(path: Path, roll: np.ndarray, steps_per_beat: int, opening_steps: int = 0) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    pitches, starts, ends = np.array(to_notes(roll)).reshape(-1, 3).T
    low, high = pitches.min(initial=MIDDLE_C) - 2, pitches.max(initial=MIDDLE_C) + 2
    for pitch in np.flatnonzero(~WHITE_KEYS) + LOWEST_PITCH:
        axes.axhspan(pitch - 0.5, pitch + 0.5, color="0.95", linewidth=0, zorder=0)
    for label, color, chosen in (
        ("opening", "tab:orange", starts < opening_steps),
        ("composed", "tab:blue", starts >= opening_steps),
    ):
        widths, lefts = (ends - starts)[chosen] / steps_per_beat, starts[chosen] / steps_per_beat
        axes.barh(
            pitches[chosen], widths, 1, lefts, color=color, edgecolor="white", linewidth=0.6, label=label
        )
    axes.set_yticks(range(24, 109, 12), [f"C{octave}" for octave in range(1, 9)])
    axes.set(xlabel="beat", xlim=(0, len(roll) / steps_per_beat), ylim=(low, high))
    if opening_steps:
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
