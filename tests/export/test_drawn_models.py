"""Whole models drawn at random give one answer in Keras, in a `Stream`, in TFLite and in ONNX.

KSEQ_MODELS sets how many are drawn, and KSEQ_FIRST_MODEL the first seed.
"""

import os
import random

import keras
import numpy as np
import pytest
from export_support import expected, exported
from keras import layers
from support import CELLS, assert_close, mixed_mask, normal, randomize

import kseq

FIRST = int(os.environ.get("KSEQ_FIRST_MODEL", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("KSEQ_MODELS", 10)))
UNITS = 3


def recurrent_layer(draw, causal, units, **options):
    """A layer, and whether it is kseq's."""
    options["zero_output_for_mask"] = draw.random() < 0.3
    options["go_backwards"] = not causal and draw.random() < 0.3
    kind = draw.choices(["kseq", "keras", "keras cell"], [6, 3, 1])[0]
    if kind == "keras":
        layer = draw.choice([layers.SimpleRNN, layers.GRU, layers.LSTM])(
            units, use_bias=draw.random() < 0.8, **options
        )
    else:
        cell = layers.LSTMCell(units) if kind == "keras cell" else CELLS[draw.choice(sorted(CELLS))](units)
        layer = kseq.RNN(cell, trainable_state=draw.random() < 0.3, **options)
    if not causal and not options["go_backwards"] and draw.random() < 0.5:
        library = layers if kind == "keras" else kseq
        layer = library.Bidirectional(layer, merge_mode=draw.choice(["sum", "ave", "mul"]))
    return layer, kind != "keras"


def drawn_model(draw, causal, source, length, sequences, units=UNITS):
    x = keras.Input((length,) if source == "ids" else (length, units), name="x")
    inputs, hidden = [x], x
    if source == "ids":
        hidden = layers.Embedding(9, units, mask_zero=True)(x)
    elif source == "masked":
        hidden = layers.Masking()(x)
    elif source == "convolved":
        hidden = layers.Conv1D(units, 2, padding="causal", dilation_rate=draw.randint(1, 3))(x)
    depth = draw.randint(1, 2)
    drawn = [
        recurrent_layer(draw, causal, units, return_sequences=sequences or i < depth - 1)
        for i in range(depth)
    ]
    stack = [layer for layer, _ in drawn]
    if all(own for _, own in drawn) and draw.random() < 0.5:
        fits = units == UNITS  # A projected cell's output has that width.
        stack = [kseq.Stacked(stack, residual=draw.random() < 0.7 and fits)]
    state = None
    if drawn[0][1] and draw.random() < 0.3:
        inputs.append(keras.Input((2,), name="condition"))
        state = [layers.Dense(spec.shape[1])(inputs[1]) for spec in stack[0].state_specs(None)]
    for layer in stack:
        hidden, state = layer(hidden, initial_state=state), None
    return keras.Model(inputs, layers.Dense(2)(hidden))


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("seed", SEEDS)
def test_every_form_gives_one_answer(seed, tmp_path):
    draw = random.Random(seed)
    causal, sequences, streaming = (draw.random() < 0.6 for _ in range(3))
    source = draw.choice(["ids", "ids", "masked", "convolved", "plain"])
    batch, steps = draw.randint(1, 6), draw.choice([1, 2, 8, 9, 19, 24])
    keras.config.set_dtype_policy(draw.choice(["float32"] * 4 + ["float64"]))
    model = randomize(drawn_model(draw, causal, source, draw.choice([None, None, steps]), sequences), seed)
    mask = np.roll(mixed_mask(6, steps), seed, axis=0)[:batch]
    x = normal(batch, steps, UNITS, seed=seed)
    x = (1 + (np.abs(x[..., 0]) * 5).astype(int) % 8) * mask if source == "ids" else x * mask[..., None]
    others = [normal(batch, 2)] * (len(model.inputs) - 1)
    want = expected(model, [x, *others] if others else x)

    def chunked(run):
        cuts = sorted(draw.sample(range(1, steps), draw.randint(0, min(steps - 1, 4))))
        outputs = [run(chunk, *others) for chunk in np.split(x, cuts, axis=1)]
        return np.concatenate(outputs, axis=1) if sequences else outputs[-1]

    if causal:
        assert_close(chunked(kseq.Stream(model)), want, 1e-4, "Stream")
    for ending in "tflite", "onnx":
        _, run = exported(model, tmp_path / f"m.{ending}", streaming=causal and streaming)
        assert_close(chunked(run) if run.streaming else run(x, *others), want, 1e-4, ending)


MODES = [
    *({"quantize": mode} for mode in (None, "float16", "dynamic", "int8", "int16x8")),
    *({"quantize": mode, "target": "micro"} for mode in (None, "int8", "int16x8")),
    *({"quantize": mode, "ending": "onnx"} for mode in (None, "dynamic")),
]
HEADS = [
    lambda y: y,
    lambda y: layers.Dense(4, "softmax")(4 * y),
    lambda y: layers.Dense(3, "sigmoid")(y),
    lambda y: layers.Dense(2, "softplus")(layers.Dense(24, "relu")(y)),
    lambda y: layers.Rescaling(3.0, 1000.0)(y),
    lambda y: y * np.array([100, 0.01], "float32"),
]


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_right_model_is_not_refused_in_any_mode(seed, tmp_path):
    draw, options = random.Random(seed), dict(MODES[seed % len(MODES)])
    if "target" in options:
        pytest.importorskip("tflite_micro")
    causal, sequences, steps = draw.random() < 0.6, draw.random() < 0.6, draw.choice([4, 9, 16])
    source, streaming = draw.choice(["ids", "masked", "convolved", "plain"]), causal and draw.random() < 0.7
    is_unrolled = not streaming and ("target" in options or options["quantize"] in ("int8", "int16x8"))
    body = drawn_model(draw, causal, source, steps if is_unrolled else None, sequences, draw.choice([3, 12]))
    model = randomize(keras.Model(body.input, draw.choice(HEADS)(body.output)), seed)

    def inputs(rows, seed):
        x = normal(rows, steps, body.inputs[0].shape[-1] or 1, seed=seed)
        mask = mixed_mask(rows, steps) | (source in ("convolved", "plain"))
        x = (1 + (np.abs(x[..., 0]) * 5).astype(int) % 8) * mask if source == "ids" else x * mask[..., None]
        return [x, normal(rows, 2, seed=seed)] if len(model.inputs) > 1 else x

    if options["quantize"] in ("int8", "int16x8") or (options["quantize"] and draw.random() < 0.5):
        options["calibration"] = inputs(100, 0)
    _, run = exported(
        model, tmp_path / f"m.{options.pop('ending', 'tflite')}", streaming=streaming, **options
    )
    want, got = np.asarray(expected(model, inputs(60, 1))), run(inputs(60, 1))
    axes = tuple(range(want.ndim - 1))
    variation = np.maximum(want.std(axes), want.std(axes).max() / 4 if abs(want).max() <= 1 else 0)
    assert np.sqrt(np.mean(((got - want) / variation) ** 2)) < (0.15 if options["quantize"] else 2e-3)
