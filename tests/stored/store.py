"""Saves a tiny model of each public layer and model, with inputs and outputs, for later releases to load.

Run `PYTHONPATH=tests python tests/stored/store.py` after adding one. Files that exist are never rewritten.
"""

from pathlib import Path

import keras
import numpy as np
from support import BASIC_CELLS, FURTHER_CELLS, mixed_mask, normal, randomize
from tiny_models import CONDITION, SOURCE, TARGET

import kseq
from kseq.convert import DropMask, KerasMasks, QuantizationAware
from kseq.convert.cells import KerasGRUCell

FRAMES = normal(5, 4, 2) * mixed_mask(5, 4)[..., None]


def around(layer, batch=None):
    x = keras.Input((None, 2), batch)
    return keras.Model(x, layer(keras.layers.Masking()(x))), [FRAMES]


def with_vocabulary():
    words = keras.layers.TextVectorization(vocabulary=["to", "be"])
    return kseq.LanguageModel(kseq.Vocabulary(words), 3)


def models():
    """Each name, with a model and the arrays to call it with."""
    both = {"return_sequences": True, "return_state": True}
    for name, make in (BASIC_CELLS | FURTHER_CELLS).items():
        yield f"cell_{name}", around(kseq.RNN(make(4), **both))
    for layer in kseq.SimpleRNN, kseq.SimplifiedGRU, kseq.GRU, kseq.LSTM:
        yield layer.__name__.lower(), around(layer(3, **both))
    yield "stateful", around(kseq.LSTM(3, stateful=True, trainable_state=True), batch=5)
    yield "bidirectional", around(kseq.Bidirectional(kseq.LSTM(3, **both), "sum"))
    yield "stacked", around(kseq.Stacked([kseq.Bidirectional(kseq.GRU(1)), kseq.LSTM(2, **both)], True, 0.1))
    yield "quantization_aware", around(kseq.RNN(QuantizationAware(kseq.GRUCell(3))))
    converted = KerasMasks(kseq.RNN(KerasGRUCell(3), return_sequences=True), ["drops_mask"])
    yield "converted", around(lambda x: DropMask()(converted(x)))
    yield "language_model", (kseq.LanguageModel(5, 3, "lstm", 2, condition_dim=2), [TARGET, CONDITION])
    yield "language_model_of_text", (with_vocabulary(), [TARGET])
    spelled = kseq.LanguageModel(kseq.Vocabulary.subwords(["to be"], 270), 1, label_smoothing=0.1)
    yield "language_model_of_subwords", (spelled, [TARGET])
    transcriber, frames = around(kseq.GRU(3, return_sequences=True, weight_dropout=0.1))
    transcriber.compile("sgd", kseq.CTC())
    yield "ctc", (transcriber, frames)
    constrained = kseq.EncoderDecoder(6, 5, 4).generator(4, prefix=True, forbidden=[1])
    yield "generator_with_prefix", (constrained, [SOURCE, TARGET[:, :1]])
    for attention in "dot", "additive", False:
        model = kseq.EncoderDecoder(6, 5, 4, attention=attention)
        yield f"encoder_decoder_{attention or 'plain'}", (model, [SOURCE, TARGET])
    noise = np.random.default_rng(0).random((3, 4), "float32")
    for strategy, more in (kseq.Greedy(), []), (kseq.Beam(2), []), (kseq.Sample(0.8, top_k=3), [noise]):
        generator = kseq.EncoderDecoder(6, 5, 4).generator(4, strategy, return_scores=True)
        yield f"generator_{type(strategy).__name__.lower()}", (generator, [SOURCE, *more])


if __name__ == "__main__":
    for name, (model, inputs) in models():
        path = Path(__file__).with_name(f"{name}.keras")
        if not path.exists():
            randomize(model).save(path)
            outputs = keras.tree.flatten(model(inputs[0] if len(inputs) == 1 else tuple(inputs)))
            arrays = {"input": inputs, "output": outputs}
            np.savez(
                path.with_suffix(".npz"), **{f"{k}_{i}": a for k in arrays for i, a in enumerate(arrays[k])}
            )
