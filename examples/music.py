"""One-to-many: learns from Bach's chorales or your own MIDI files, and composes a new piece.

Two LSTMs are trained and exported. The composer picks the notes of a step one after another, and writes
piece.mid, piece.png and piece.wav from its exported file. The other treats the 88 keys as independent:
that makes poor chords, but its `test_nll` is the figure that papers report.

    python examples/music.py --out out/music
    python examples/music.py --out out/mine --data my-midi-folder
    python examples/music.py --out out/again --model out/music --opening tune.mid --temperature 0.7
"""

import json
from functools import partial
from pathlib import Path

import common
import composer
import keras
import numpy as np
import piano_roll
from piano_roll import KEYS
from tqdm import tqdm

import kseq
from kseq import export

CHORALES = (
    "jsb-chorales/jsb-chorales-quarter.json",
    "https://raw.githubusercontent.com/czhuang/JSB-Chorales-dataset/"
    "9a7f733ddb4ed91f48da64ac7f0f621c34aadd4d/jsb-chorales-quarter.json",
    "2db9329f1881a1d3f49703ec556bf1d6f84b4f6c1d702c156536e93cf31e1c91",
)
PIECES_A_ROUND, UPDATES_A_ROUND = 400, 100
QUICK_UPDATES = 3


def load_pieces(options):
    """The training, validation and test pieces, and the steps that they have in a beat."""
    limit = 8 if options.quick else None
    if options.data:
        steps_per_beat = options.steps_per_beat
        pieces = piano_roll.read_midi_folder(options.data, steps_per_beat)
        if len(pieces) < 3:
            raise common.InputError(
                "--data must be a folder with at least 3 different MIDI files, to train, validate and test "
                f"on. Found {len(pieces)} in {options.data}."
            )
    elif options.demo:
        steps_per_beat = 2
        pieces = piano_roll.read_bundled_chorales(steps_per_beat, limit)
    else:
        splits = json.loads(common.read_text(common.fetch(*CHORALES)))
        chorales = [splits[name][:limit] for name in ("train", "valid", "test")]
        return [list(map(piano_roll.from_chords, split)) for split in chorales], 1
    pieces = [pieces[index] for index in np.random.permutation(len(pieces))]
    held_out = max(1, len(pieces) // 10)
    return [pieces[2 * held_out :], pieces[:held_out], pieces[held_out : 2 * held_out]], steps_per_beat


def composer_example(roll, steps_after=0):
    return composer.read_tokens(roll, steps_after)[:-1], composer.to_tokens(roll)


def keys_example(roll):
    """Each step is predicted from the steps before it. An 89th input marks the first, which has none."""
    keys = (roll > 0).astype(np.float32)
    inputs = np.pad(keys[:-1], ((1, 0), (0, 1)))
    inputs[0, KEYS] = 1
    return inputs, keys


def build_composer(units):
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", name="tokens"),
            keras.layers.Embedding(composer.READABLE, 32, keras.initializers.RandomNormal(stddev=1)),
            kseq.LSTM(units, return_sequences=True, name="lstm"),
            keras.layers.Dropout(0.15),
            keras.layers.Dense(192, "relu"),
            keras.layers.Dense(composer.CHOICES),
        ],
        name="composer",
    )
    return model, keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def build_keys_model():
    model = keras.Sequential(
        [
            keras.Input((None, KEYS + 1), name="keys"),
            kseq.LSTM(192, return_sequences=True, name="lstm"),
            keras.layers.Dropout(0.4),
            keras.layers.Dense(256, "relu"),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(KEYS, bias_initializer=keras.initializers.Constant(-3)),  # Most keys are up.
        ],
        name="independent_keys",
    )
    return model, keras.losses.BinaryCrossentropy(from_logits=True)


def loss_per_step(model, to_example, pieces):
    """Nats a step of music, over whole pieces, each from a fresh state and with its first step."""
    total = 0.0
    for at in range(0, len(pieces), 32):
        inputs, targets = zip(*map(to_example, pieces[at : at + 32]), strict=True)
        losses = np.asarray(model.loss.call(common.pad(targets), model.predict_on_batch(common.pad(inputs))))
        total += sum(row[: len(y)].mean() * y.size for row, y in zip(losses, targets, strict=True))
    return float(total / sum(map(len, pieces)))


def train(model, loss, to_example, pieces, validate, shifts, batch_shape, updates):
    """Trains on random windows of randomly transposed pieces, and keeps the weights that validate best."""
    model.compile(keras.optimizers.AdamW(common.cosine_rate(0.01, updates), weight_decay=0.1), loss)
    batch_size, window = batch_shape
    training, validation, best_weights = [], [], None
    with tqdm(total=updates, desc=f"Training {model.name}") as progress:
        while progress.n < updates:
            chosen = [pieces[index] for index in np.random.permutation(len(pieces))[:PIECES_A_ROUND]]
            moved = [piano_roll.transpose(roll, np.random.choice(shifts)) for roll in chosen]
            inputs, targets = map(np.concatenate, zip(*map(to_example, moved), strict=True))
            losses = []
            for _ in range(min(UPDATES_A_ROUND, updates - progress.n)):
                at = (np.random.randint(len(inputs), size=(batch_size, 1)) + np.arange(window)) % len(inputs)
                losses.append(model.train_on_batch(inputs[at], targets[at]))
                progress.update()
            training.append(np.mean(losses) * targets.size / sum(map(len, chosen)))
            validation.append(validate())
            progress.set_postfix(validation=validation[-1])
            if validation[-1] == min(validation):
                best_weights = model.get_weights()
    model.set_weights(best_weights)
    return {f"{model.name}, training": training, f"{model.name}, validation": validation}


def learn_composer(splits, options):
    # In one key, a little music goes a long way. Small shifts from there keep it from being memorized.
    training, validation, test = (
        [piano_roll.transpose(roll, piano_roll.shift_to_common_key(roll)) for roll in split]
        for split in splits
    )
    model, loss = build_composer(units=192 if options.demo else 256)
    # Held-out pieces come with no countdown, since the baseline is not told where they end either.
    score = partial(loss_per_step, model, partial(composer_example, steps_after=composer.COUNTDOWN_STEPS))
    updates = QUICK_UPDATES if options.quick else 2400
    curves = train(
        model, loss, composer_example, training, partial(score, validation), range(-2, 3), (16, 96), updates
    )
    metrics = {"composer_test_nll": score(test), "ngram_baseline_nll": composer.ngram_loss(training, test)}
    return curves, metrics | common.save_and_export(model, options.out, streaming=True)


def learn_independent_keys(splits, options):
    training, validation, test = splits
    model, loss = build_keys_model()
    score = partial(loss_per_step, model, keys_example)
    shifts = [*range(-5, 6), 0, 0, 0, 0]  # The pieces' own keys most often.
    updates = QUICK_UPDATES if options.quick else 2500
    curves = train(model, loss, keys_example, training, partial(score, validation), shifts, (12, 48), updates)
    return curves, {"test_nll": score(test)} | common.save_and_export(model, options.out, streaming=True)


def read_opening(path, steps_per_beat):
    roll = piano_roll.read_midi(path, steps_per_beat) if path else np.zeros((0, KEYS), np.uint8)
    return np.pad(roll, ((0, -len(roll) % steps_per_beat), (0, 0)))


def write_piece(folder, opening, steps_per_beat, options):
    """Composes from the exported file alone."""
    run = export.load(folder / "composer.tflite")
    shift = piano_roll.shift_to_common_key(opening)
    steps = options.beats * steps_per_beat
    new = composer.compose(
        run, piano_roll.transpose(opening, shift), steps, options.temperature, options.seed
    )
    roll = np.concatenate([opening, piano_roll.transpose(new, -shift)])
    piano_roll.write_midi(options.out / "piece.mid", roll, steps_per_beat, options.tempo)
    piano_roll.write_wav(options.out / "piece.wav", roll, steps_per_beat, options.tempo)
    piano_roll.write_picture(options.out / "piece.png", roll, steps_per_beat, len(opening))
    print(f"Composed {options.out / 'piece.mid'}. Listen to piece.wav and look at piece.png beside it.")


def main(argv=None):
    parser = common.make_parser(
        __doc__, data="a folder of MIDI files to learn from, in place of the chorales"
    )
    parser.add_argument("--demo", action="store_true", help="a small composer alone, with no download")
    parser.add_argument("--steps-per-beat", type=int, choices=(1, 2, 3, 4, 6, 8), default=4, help="of --data")
    parser.add_argument(
        "--model", type=Path, help="an earlier --out folder: compose with it, and do not train"
    )
    parser.add_argument("--opening", type=Path, help="a MIDI file to continue")
    parser.add_argument("--beats", type=common.positive(int), default=64, help="how much to compose")
    parser.add_argument("--temperature", type=common.positive(float), default=0.7, help="higher is bolder")
    parser.add_argument("--tempo", type=float, default=80, help="beats a minute")
    options = common.start(parser, argv)
    if options.beats > 4000 or not 30 <= options.tempo <= 400:
        parser.error("--beats must be at most 4000, and --tempo from 30 to 400")
    if options.model and (options.data or options.demo):
        parser.error("--model composes without training, so it takes neither --data nor --demo")

    if options.model:
        steps_per_beat = json.loads(common.read_text(options.model / "composer.json"))["steps_per_beat"]
        write_piece(options.model, read_opening(options.opening, steps_per_beat), steps_per_beat, options)
        return

    splits, steps_per_beat = load_pieces(options)
    opening = read_opening(options.opening, steps_per_beat)
    curves, metrics = {}, {}
    for learn in [learn_composer] if options.demo else [learn_independent_keys, learn_composer]:
        its_curves, its_metrics = learn(splits, options)
        curves, metrics = curves | its_curves, metrics | its_metrics
    common.save_json(options.out / "composer.json", composer.TOKEN_IDS | {"steps_per_beat": steps_per_beat})
    common.plot_learning_curve(options.out / "learning_curve.png", curves, "nats a step", "hundred updates")
    print(
        f"Held-out loss: {metrics['composer_test_nll']:.2f} nats a step, against "
        f"{metrics['ngram_baseline_nll']:.2f} for the count-based baseline (lower is better)."
    )
    common.save_metrics(options.out, metrics)
    write_piece(options.out, opening, steps_per_beat, options)


if __name__ == "__main__":
    common.run(main)
