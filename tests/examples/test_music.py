import json
from argparse import Namespace

import common
import composer
import keras
import music
import numpy as np
import piano_roll
import pytest
from composer import AGAIN, FIRST_KEY, NEXT_STEP
from piano_roll import Note
from scipy import stats

TUNE = piano_roll.from_notes([Note(21, 0, 2), Note(25, 0, 1), Note(25, 1, 2), Note(30, 3, 4)])
NOTHING = TUNE[:0]


def progression(steps):
    """Each chord comes twice, so the last step alone does not tell the next."""
    return [chord for chord in ([55, 60, 64], [53, 57, 62, 65], []) * steps for _ in range(2)][:steps]


def test_tokens():
    low, high = FIRST_KEY, FIRST_KEY + 4
    expected = [low, high, NEXT_STEP, low, high, AGAIN, NEXT_STEP, NEXT_STEP, FIRST_KEY + 9, NEXT_STEP]
    assert composer.to_tokens(TUNE).tolist() == expected


@pytest.mark.parametrize("given", [0, 1])
def test_composing_reads_what_training_does(given):
    inputs, targets = music.composer_example(TUNE)
    read = []

    def run(tokens):
        read.extend(tokens[0])
        return 100 * np.eye(composer.CHOICES)[targets[len(read) - 1]][None, None]

    np.testing.assert_array_equal(composer.compose(run, TUNE[:given], 4 - given, 1.0, 0), TUNE[given:])
    assert read == inputs.tolist()


def test_temperature_scales_the_odds():
    logits = np.full((1, 1, composer.CHOICES), -np.inf)
    logits[0, 0, [NEXT_STEP, FIRST_KEY]] = np.log([1, 2])
    roll = composer.compose(lambda _: logits, NOTHING, 3000, 0.5, 0)
    assert roll[:, 0].mean() == pytest.approx(0.8, abs=0.025)


def test_the_baseline_is_witten_bell():
    silence = np.zeros((3, piano_roll.KEYS), np.uint8)
    expected = -np.log((3 + 1 / composer.CHOICES) / 4)
    assert composer.ngram_loss([silence], [silence], order=1) == pytest.approx(expected)


def test_both_models_learn_score_every_step_and_continue_an_opening(run_example, data_folder, tmp_path):
    held_out = [progression(9), progression(14)]
    splits = {"train": [progression(48)] * 8, "valid": held_out, "test": held_out}
    (data_folder / "jsb-chorales").mkdir()
    (data_folder / music.CHORALES[0]).write_text(json.dumps(splits))
    result = run_example("music", "--beats", 4, QUICK_UPDATES=120, UPDATES_A_ROUND=4)
    rolls = list(map(piano_roll.from_chords, held_out))
    # The baselines know how common each key or token is, and nothing of their order.
    share_down = np.concatenate(rolls).astype(bool).mean(axis=0)
    assert result.metrics["test_nll"] < stats.bernoulli(share_down).entropy().sum() * 2 / 3
    assert result.metrics["composer_test_nll"] < composer.ngram_loss(rolls, rolls, order=1) / 2

    model, total = keras.saving.load_model(result.out / "independent_keys.keras"), 0.0
    for keys in rolls:
        inputs = np.zeros((1, len(keys), 89), np.float32)
        inputs[0, 0, 88], inputs[0, 1:, :88] = 1, keys[:-1]
        logits = np.asarray(model(inputs))[0]
        total += np.logaddexp(0, np.where(keys, -logits, logits)).sum()
    assert result.metrics["test_nll"] == pytest.approx(total / 23, rel=1e-4)
    assert {"learning_curve.png", "piece.png", "piece.wav"} <= {path.name for path in result.out.iterdir()}

    opening = piano_roll.from_chords([[62, 66], [64, 73], [69]])
    piano_roll.write_midi(tmp_path / "opening.mid", opening, 1, 80)
    bold = "--temperature", 100  # The model has learned rests, and could choose silence.
    run_example("music", "--model", result.out, "--opening", tmp_path / "opening.mid", "--beats", 5, *bold)
    piece = piano_roll.read_midi(result.out / "piece.mid", 1)
    np.testing.assert_array_equal(piece[:3], opening)
    assert 3 < len(piece) <= 8


def test_a_midi_folder_is_split_by_piece(run_example, tmp_path):
    for index in range(12):
        piano_roll.write_midi(tmp_path / f"{index}.mid", piano_roll.from_chords([[60 + index]]), 1, 80)
    options = Namespace(data=tmp_path, steps_per_beat=4, quick=False)
    splits, steps_per_beat = music.load_pieces(options)
    assert steps_per_beat == 4 and list(map(len, splits)) == [10, 1, 1]
    assert len({roll.tobytes() for split in splits for roll in split}) == 12
    with pytest.raises(common.InputError, match="at least 3 different MIDI files"):
        run_example("music", "--data", tmp_path / "0.mid")
