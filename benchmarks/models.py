"""`LanguageModel` and `EncoderDecoder` beside stock Keras layers of the same sizes.

python benchmarks/models.py [training] [generating] [length] [memory]
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from timing import interleaved, print_row

import kseq

STOCK = {"gru": layers.GRU, "lstm": layers.LSTM}


def sentences(rows: int, shortest: int, longest: int, size: int) -> np.ndarray:
    random = np.random.default_rng(size)
    last = random.integers(shortest - 1, longest, (rows, 1))
    ids = np.where(np.arange(longest) == last, 2, random.integers(3, size, (rows, longest)))
    return (ids * (np.arange(longest) <= last)).astype("int32")


def stock_model(size: int, units: int, cell: str, translates: bool) -> keras.Model:
    """The same architecture. The decoder needs no mask, since its padding comes last."""
    previous = keras.Input((None,), dtype="int32")
    embedded, decoder = layers.Embedding(size, units)(previous), STOCK[cell](units, return_sequences=True)
    if not translates:
        return keras.Model(previous, layers.Dense(size)(decoder(embedded)))
    source = keras.Input((None,), dtype="int32")
    encoder = layers.Bidirectional(STOCK[cell](units, return_sequences=True, return_state=True))
    memory, *states = encoder(layers.Embedding(size, units, mask_zero=True)(source))
    count = len(states) // 2
    bridged = layers.Dense(count * units, "tanh")(layers.concatenate(states[::count]))
    queries = decoder(embedded, initial_state=keras.ops.split(bridged, count, 1))
    keys, mask = layers.Dense(units, use_bias=False)(memory), [None, keras.ops.not_equal(source, 0)]
    mixed = layers.concatenate([queries, layers.Attention()([queries, memory, keys], mask=mask)])
    return keras.Model((source, previous), layers.Dense(size)(layers.Dense(units, "tanh")(mixed)))


def training() -> None:
    """A whole step with Adam, in ms."""
    print_row(
        ["Model", "Vocabulary", "Units", "Batch", "Lengths", "kseq", "Keras", "Keras, XLA", "Ratio"], True
    )
    for translates, cell, size, units, rows, shortest, longest in [
        (False, "gru", 70, 128, 32, 100, 100),
        (False, "lstm", 5000, 256, 32, 5, 30),
        (False, "lstm", 5000, 256, 32, 30, 30),
        (True, "gru", 100, 64, 32, 20, 20),
        (True, "lstm", 5000, 256, 64, 4, 16),
    ]:
        tokens = sentences(rows, shortest, longest, size)
        previous = np.pad(tokens[:, :-1], ((0, 0), (1, 0)), constant_values=2)
        ours = (
            kseq.EncoderDecoder(size, size, units, cell)
            if translates
            else kseq.LanguageModel(size, units, cell)
        )
        ours.compile("adam")
        calls = {"kseq": partial(ours.train_on_batch, *[tokens] * (1 + translates))}
        for name, jit in ("default", False), ("xla", True):
            stock = stock_model(size, units, cell, translates)
            stock.compile(
                "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=jit
            )
            x = (tokens, previous) if translates else previous
            calls[name] = partial(stock.train_on_batch, x, tokens, (tokens > 0).astype("float32"))
        own, *peers = (1e3 * seconds for seconds in interleaved(calls, rounds=5).values())
        name, lengths = f"{type(ours).__name__}, {cell}", f"{shortest} to {longest}"
        print_row([name, size, units, rows, lengths, own, *peers, min(peers) / own])


def endless(model: keras.Model) -> keras.Model:
    """Rules out the end mark, so that every sentence has the full length."""
    model.decoder.bias.assign(-1e4 * (np.arange(1, model.target.size) == 2))
    return model


def python_loop(size: int, units: int, length: int, jit: bool):
    embedding, cell, output = layers.Embedding(size, units), layers.GRUCell(units), layers.Dense(size)

    @tf.function(jit_compile=jit)
    def step(token, state):
        hidden, (state,) = cell(embedding(token), [state])
        return tf.argmax(output(hidden), 1, "int32"), state

    def generate() -> list[int]:
        token, state, tokens = tf.constant([2]), tf.zeros((1, units)), []
        for _ in range(length):
            token, state = step(token, state)
            tokens.append(token.numpy()[0])  # To look for the end mark
        return tokens

    return generate


def generating() -> None:
    """One greedy sentence from a GRU language model, in ms."""
    print_row(["Vocabulary", "Units", "Tokens", "generate", "Python loop", "With XLA", "Ratio"], True)
    prompt = np.array([[3]], "int32")
    for size, units, length in (70, 128, 50), (1000, 128, 15), (1000, 128, 50), (5000, 256, 50):
        model = endless(kseq.LanguageModel(size, units))
        calls = {
            "kseq": partial(model.generate, prompt, length),
            "loop": python_loop(size, units, length, False),
            "xla": python_loop(size, units, length, True),
        }
        own, *peers = (1e3 * seconds for seconds in interleaved(calls, rounds=5).values())
        print_row([size, units, length, own, *peers, min(peers) / own])


def length() -> None:
    """Microseconds a token, for one sentence from an EncoderDecoder of 64 units and 200 ids."""
    lengths, source = (100, 1000, 10_000), sentences(1, 10, 10, 200)
    model = endless(kseq.EncoderDecoder(200, 200, 64))
    print_row(["Strategy", *(f"{n:,} tokens" for n in lengths)], True)
    for strategy in kseq.Greedy(), kseq.Sample(), kseq.Beam(4):
        times = interleaved({n: partial(model.generate, source, n, strategy) for n in lengths}, rounds=3)
        print_row([type(strategy).__name__, *(1e6 * times[n] / n for n in lengths)])


def peak_gigabytes() -> float:
    tokens, model = sentences(192, 50, 50, 30_000), kseq.EncoderDecoder(30_000, 30_000, 256, "lstm")
    model.compile("adam")
    model.fit(tokens, tokens, batch_size=64, verbose=0)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def memory() -> None:
    """The peak of a process that trains an EncoderDecoder: 30,000 words, 256 units, 64 rows of 50 tokens."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"{pool.submit(peak_gigabytes).result():.2f} GB")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*does not support masking")  # Keras, of its own layers
    parts = {part.__name__: part for part in (training, generating, length, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    for name in parser.parse_args().parts:
        print(f"\n{parts[name].__doc__}\n")
        parts[name]()
