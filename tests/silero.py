"""Silero VAD at 16 kHz, a published voice detector, in plain Keras, and its makers' own file as the oracle.

The weights and the oracle are ONNX files of the Silero Team's `silero-vad` package (MIT).
"""

import importlib.util
import os
import sys
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import audio

CHUNK, CONTEXT, RATE = 512, 64, 16_000
# Found and not imported: that would load PyTorch and set its number of threads.
PACKAGE = importlib.util.find_spec("silero_vad")
FOLDER = Path(PACKAGE.origin).parent / "data" if PACKAGE else None
needs_silero = pytest.mark.skipif(not PACKAGE, reason="The package silero-vad is not installed.")
needs_speech = pytest.mark.skipif(
    not Path(os.environ.get("KSEQ_DATA", ""), "fsdd/recordings").is_dir(),
    reason="The folder in KSEQ_DATA has no fsdd/recordings.",
)


def network(batch=None, length=None):
    """From [batch, samples] to the probability of speech in each whole chunk, [batch, chunks]. Untrained."""
    sound = keras.Input((length,), batch, name="sound")
    x = ops.extract_sequences(ops.pad(sound, [(0, 0), (CONTEXT, 0)]), CONTEXT + CHUNK, CHUNK)
    x = ops.pad(x, [(0, 0), (0, 0), (0, 64)], "reflect")  # [batch, chunks, 640]
    # Kernels one chunk high, since each chunk is encoded on its own.
    x = layers.Conv2D(258, (1, 256), (1, 128), use_bias=False, name="stft")(ops.expand_dims(x, -1))
    real, imag = ops.split(x, 2, axis=-1)
    x = ops.sqrt(real * real + imag * imag)  # [batch, chunks, 4, 129]
    for index, (filters, stride) in enumerate([(128, 1), (64, 2), (64, 2), (128, 1)]):
        x = layers.ZeroPadding2D((0, 1))(x)  # With a stride of 2, "same" would pad only the end.
        x = layers.Conv2D(filters, (1, 3), (1, stride), activation="relu", name=f"encoder_{index}")(x)
    x = layers.LSTM(128, return_sequences=True, name="lstm")(ops.squeeze(x, 2))
    speech = layers.Dense(1, activation="sigmoid", name="speech")(ops.relu(x))
    return keras.Model(sound, ops.squeeze(speech, -1), name="silero")


def trained(batch=None, length=None):
    # Of their files, this one has its weights by name. Transposed, they are in Keras's order, gates too.
    stored = onnx.load(FOLDER / "silero_vad_16k_op15.onnx").graph.initializer
    theirs = {tensor.name.removeprefix("model."): onnx.numpy_helper.to_array(tensor).T for tensor in stored}
    weights = {
        "stft": [theirs["stft.forward_basis_buffer"][None]],
        "lstm": [
            theirs["decoder.rnn.weight_ih"],
            theirs["decoder.rnn.weight_hh"],
            theirs["decoder.rnn.bias_ih"] + theirs["decoder.rnn.bias_hh"],
        ],
        "speech": [theirs["decoder.decoder.2.weight"][0], theirs["decoder.decoder.2.bias"]],
    }
    for index in range(4):
        name = f"encoder.{index}.reparam_conv"
        weights[f"encoder_{index}"] = [theirs[f"{name}.weight"][None], theirs[f"{name}.bias"]]
    model = network(batch, length)
    for name, values in weights.items():
        model.get_layer(name).set_weights(values)
    return model


def by_its_makers(sound):
    """What their file makes of one sound of shape [samples], chunk by chunk."""
    import onnxruntime

    session = onnxruntime.InferenceSession(FOLDER / "silero_vad.onnx")
    state, heard = np.zeros((2, 1, 128), "float32"), np.pad(sound, (CONTEXT, 0))[None]
    probabilities = []
    for start in range(0, len(sound) - CHUNK + 1, CHUNK):
        feed = {"input": heard[:, start : start + CONTEXT + CHUNK], "state": state, "sr": np.array(RATE)}
        probability, state = session.run(None, feed)
        probabilities.append(probability.item())
    return np.array(probabilities)


def speech(seconds=60, seed=0):
    """Spoken digits with pauses between them, over a faint hiss."""
    sound = audio.with_pauses(audio.spoken_digits().test, seconds, RATE, seed)
    return sound + np.random.default_rng(seed).normal(0, 1e-3, len(sound)).astype("float32")
