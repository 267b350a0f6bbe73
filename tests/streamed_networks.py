"""Networks with a front end, as people write them, and how a stream of one is held to the whole."""

import itertools

import keras
import numpy as np
from keras import layers, ops
from support import assert_close, normal, randomize

import kseq


class Op(layers.Layer):
    """A user's layer, which calls a function of one or more tensors."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_mask(self, x, mask=None):
        return None

    def compute_output_spec(self, x):
        """Keras's own way tries too short a length on JAX."""
        shapes = []
        for free in 240, 480:
            given = keras.tree.map_structure(
                lambda t, free=free: keras.KerasTensor([free if n is None else n for n in t.shape], t.dtype),
                x,
            )
            shapes.append(keras.src.backend.compute_output_spec(self.function, given))
        sizes = [a if a == b else None for a, b in zip(shapes[0].shape, shapes[1].shape, strict=True)]
        return keras.KerasTensor(sizes, shapes[0].dtype)

    def get_config(self):
        return {**super().get_config(), "function": layers.Lambda(self.function).get_config()["function"]}

    @classmethod
    def from_config(cls, config):
        return cls(layers.Lambda.from_config({"function": config.pop("function")}).function, **config)


def chain(shape, *steps, dtype="float32", batch_size=None):
    """Each step is a layer, or a function that calls layers."""
    x = y = keras.Input(shape, batch_size, dtype=dtype, name="x")
    for step in steps:
        y = step(y)
    return randomize(keras.Model(x, y))


def gru(units=4, **options):
    return kseq.GRU(units, return_sequences=True, **options)


def frames_for(model, run, blocks=12):
    """A length at which the stream has given a few frames."""
    delays = run.delay.values() if isinstance(run.delay, dict) else [run.delay]
    rates = run.rate.values() if isinstance(run.rate, dict) else [run.rate]
    return model.inputs[0].shape[1] or run.block * (blocks + int(max(delays) / min(rates) / run.block))


def inputs_for(model, length, batch=2, seed=0):
    (port,) = model.inputs
    if "int" in port.dtype:
        return np.random.default_rng(seed).integers(4, size=(batch, length)).astype("int32")
    return normal(batch, length, *port.shape[2:], seed=seed)


def assert_streams(run, model, x, sizes, tolerance=1e-4):
    """After each chunk, a stream has given exactly the frames that its block, rate and delay promise."""
    whole, pieces = np.asarray(model(x)), []
    ends = [*itertools.takewhile(lambda end: end < x.shape[1], itertools.accumulate(itertools.cycle(sizes)))]
    run.reset()
    for start, stop in itertools.pairwise([0, *ends, x.shape[1]]):
        pieces.append(run(x[:, start:stop]))
        promised = max((stop - stop % run.block) * run.rate - run.delay, 0)
        assert sum(piece.shape[1] for piece in pieces) == promised
    joined = np.concatenate(pieces, 1)
    assert joined.size
    assert_close(joined, whole[:, : joined.shape[1]], tolerance)


def assert_sums_up(run, model, x, sizes, shortest=1, tolerance=1e-4):
    """An output with no time axis is the model's for the whole blocks so far."""
    ends = [*itertools.takewhile(lambda end: end < x.shape[1], itertools.accumulate(itertools.cycle(sizes)))]
    run.reset()
    for start, stop in itertools.pairwise([0, *ends, x.shape[1]]):
        y, taken = run(x[:, start:stop]), stop - stop % run.block
        if taken >= (model.inputs[0].shape[1] or shortest):
            assert_close(y, np.asarray(model(x[:, :taken])), tolerance)
    assert taken >= shortest


def merged_bands():
    return layers.TimeDistributed(layers.Flatten())


def u_net(x):
    top = layers.Conv1D(4, 3, padding="same", activation="tanh")(x)
    middle = layers.Conv1D(4, 4, 2, padding="same", activation="tanh")(top)
    bottom = gru()(layers.MaxPooling1D()(middle))
    middle = layers.concatenate([layers.UpSampling1D()(bottom), middle])
    return layers.Conv1DTranspose(4, 5, 2, padding="same")(middle) + top


def over_bands(x):
    """A recurrent layer along time for each band, and one across the bands in each frame."""
    x = layers.Permute((2, 1, 3))(gru()(layers.Permute((2, 1, 3))(x)))
    return kseq.Bidirectional(gru(2))(x)


def masked_spectrum(x, **settings):
    real, imag = ops.stft(x, 12, 4, 16, **settings)
    kept = layers.Dense(9, "sigmoid")(gru()(ops.sqrt(real * real + imag * imag + 1e-3)))
    return ops.istft((real * kept, imag * kept), 12, 4, 16, **settings)


def running_norm(x):
    count = ops.arange(1, ops.shape(x)[1] + 1, dtype="float32")[None, :, None]
    mean = ops.cumsum(x, 1) / count
    return (x - mean) / ops.sqrt(ops.cumsum(x * x, 1) / count + 1)


def band(x, back, ahead):
    places = ops.arange(ops.shape(x)[1])
    lags = places[None, :] - places[:, None]
    return ops.logical_and(lags >= -back, lags <= ahead)[None]


def in_chunks_of(x, size, earlier):
    """Each frame sees its own chunk, and so many earlier ones."""
    chunks = ops.arange(ops.shape(x)[1]) // size
    lags = chunks[:, None] - chunks[None, :]
    return ops.logical_and(lags >= 0, lags <= earlier)[None]


def own_attention(x):
    steps = ops.shape(x)[1]
    allowed = ops.triu(ops.tril(ops.ones((steps, steps)), 1), -3)
    scores = ops.matmul(x, ops.transpose(x, (0, 2, 1))) / 2 + (1 - allowed) * -1e9
    return ops.matmul(ops.softmax(scores), ops.tanh(x))


def attended(x, mask=None, causal=False, **options):
    return layers.MultiHeadAttention(2, 3, **options)(x, x, attention_mask=mask, use_causal_mask=causal)


def same(kind=layers.Conv1D, size=3, **options):
    return kind(4, size, padding="same", **options)


# Each has how it is made, and its block, rate and delay.
SEQUENCES = {
    "valid": (lambda: chain((None, 3), layers.Conv1D(4, 3), gru()), 1, 1, 2),
    "look-ahead": (lambda: chain((None, 3), same(dilation_rate=8), gru(), same(size=4)), 1, 1, 10),
    "causal strides": (lambda: chain((None, 3), layers.Conv1D(4, 5, 3, "causal"), gru()), 3, "1/3", 0),
    "wide strides": (
        lambda: chain((None, 3), layers.Conv1D(4, 2, 7), layers.LSTM(3, return_sequences=True)),
        7,
        "1/7",
        0,
    ),
    "depthwise and separable": (
        lambda: chain(
            (None, 3), layers.DepthwiseConv1D(4, 2, "same", 2), same(layers.SeparableConv1D, 5), gru()
        ),
        *(2, "1/2", 3),
    ),
    "pooling": (
        lambda: chain(
            (None, 3), layers.MaxPooling1D(3, 1, "same"), layers.AveragePooling1D(5, 2, "same"), gru()
        ),
        *(2, "1/2", 2),
    ),
    "crnn": (
        lambda: chain(
            (None, 10, 1),
            same(layers.Conv2D, (5, 3), strides=(1, 2)),
            layers.BatchNormalization(scale=False),
            layers.ZeroPadding2D(((2, 0), (1, 1))),
            layers.DepthwiseConv2D(3),
            layers.AveragePooling2D(3, 2, "same"),
            layers.Reshape((-1, 12)),
            gru(),
        ),
        *(2, "1/2", 2),
    ),
    "a declared odd length": (
        lambda: chain((49, 6, 1), same(layers.Conv2D, strides=2), layers.Reshape((25, 12)), gru(12)),
        *(2, "1/2", 0),
    ),
    "channels first": (
        lambda: chain(
            (None, 3),
            layers.Permute((2, 1)),
            same(data_format="channels_first"),
            layers.MaxPooling1D(data_format="channels_first"),
            layers.Permute((2, 1)),
        ),
        *(2, "1/2", 1),
    ),
    "u-net": (lambda: chain((None, 3), u_net), 4, 1, 5),
    "transposed in 2D": (
        lambda: chain(
            (None, 3, 2), same(layers.Conv2DTranspose, strides=2), layers.Conv2DTranspose(2, (1, 3), (3, 1))
        ),
        *(1, 6, 0),
    ),
    "interpolated": (
        lambda: chain((None, 3, 2), layers.UpSampling2D((3, 2), interpolation="bilinear")),
        1,
        3,
        3,
    ),
    "cropped and padded": (
        lambda: chain(
            (None, 3),
            layers.Cropping1D((2, 1)),
            layers.ZeroPadding1D((1, 3)),
            gru(),
            Op(lambda x: x[:, 1::2]),
        ),
        *(2, "1/2", 1),
    ),
    "an echo": (
        lambda: chain((None, 3), Op(lambda x: x + ops.pad(x, ((0, 0), (10, 0), (0, 0)))[:, :-10])),
        1,
        1,
        0,
    ),
    "pre-emphasis": (
        lambda: chain(
            (None, 3), Op(lambda x: ops.concatenate([x[:, :1], x[:, 1:] - 0.97 * x[:, :-1]], 1)), gru()
        ),
        *(1, 1, 0),
    ),
    "reflected": (
        lambda: chain(
            (None, 3), Op(lambda x: ops.pad(x, ((0, 0), (3, 3), (0, 0)), "reflect")), layers.Conv1D(2, 7)
        ),
        *(1, 1, 3),
    ),
    "stacked frames": (
        lambda: chain((None, 2), same(), layers.Reshape((-1, 12)), gru(), layers.Reshape((-1, 2))),
        3,
        "2/3",
        2,
    ),
    "bands": (lambda: chain((None, 3, 2), same(layers.Conv2D), over_bands), 1, 1, 1),
    "a denoiser": (lambda: chain((None,), masked_spectrum), 4, 1, 16),
    "a denoiser that does not centre": (
        lambda: chain((None,), lambda x: masked_spectrum(x, center=False, window="hamming")),
        4,
        1,
        12,
    ),
    "mel": (
        lambda: chain(
            (None,),
            layers.MelSpectrogram(32, 10, sampling_rate=8000, num_mel_bins=5, power_to_db=False),
            layers.Permute((2, 1)),
            Op(ops.log1p),
            gru(),
        ),
        *(10, "1/10", 1),
    ),
    "a spectrogram layer": (
        lambda: chain((None, 1), layers.STFTSpectrogram("magnitude", 16, 6), gru()),
        6,
        "1/6",
        2,
    ),
    "running means": (lambda: chain((None, 3), same(), Op(running_norm)), 1, 1, 1),
    "a sliding window": (
        lambda: chain((None, 3), lambda x: attended(x, causal=True, sliding_window=4), gru()),
        1,
        1,
        0,
    ),
    "a window both ways": (
        lambda: chain((None, 3), same(), lambda x: attended(x, sliding_window=3, dropout=0.1)),
        1,
        1,
        3,
    ),
    "a band of one's own": (
        lambda: chain((None, 3), lambda x: attended(x, Op(lambda x: band(x, 5, 2))(x))),
        1,
        1,
        2,
    ),
    "attention in chunks": (
        lambda: chain((None, 3), lambda x: attended(x, Op(lambda x: in_chunks_of(x, 3, 1))(x))),
        *(3, 1, 0),
    ),
    "the first frame, repeated": (
        lambda: chain(
            (None, 3), Op(lambda x: ops.concatenate([ops.repeat(x[:, :1], 2, 1), x], 1)), layers.Conv1D(4, 3)
        ),
        *(1, 1, 0),
    ),
    "less the third frame": (lambda: chain((None, 3), same(), Op(lambda x: x - x[:, 2:3]), gru()), 1, 1, 3),
    "attention of one's own": (lambda: chain((None, 3), Op(own_attention)), 1, 1, 1),
    "masks": (
        lambda: chain(
            (None,),
            layers.Embedding(4, 3, mask_zero=True),
            lambda x: gru(trainable_state=True)(same()(Op(ops.copy)(x)), mask=x._keras_mask),
            dtype="int32",
        ),
        *(1, 1, 1),
    ),
}
# Each has how it is made, its block, and the shortest length that the model takes.
SUMMARIES = {
    "the last output": (lambda: chain((None, 3), layers.Conv1D(4, 3, 2), kseq.GRU(4), layers.Dense(2)), 2, 4),
    "the last output, looking ahead": (
        lambda: chain(
            (None, 4, 1),
            same(layers.Conv2D, 5),
            layers.MaxPooling2D(3, 2, "same"),
            merged_bands(),
            kseq.GRU(4),
        ),
        *(2, 2),
    ),
    "a mean": (
        lambda: chain(
            (None, 3), same(), layers.AveragePooling1D(3, 1, "same"), layers.GlobalAveragePooling1D()
        ),
        1,
        1,
    ),
    "a padded mean": (
        lambda: chain((None, 3), layers.ZeroPadding1D((2, 1)), layers.GlobalAveragePooling1D()),
        1,
        1,
    ),
    "a maximum": (lambda: chain((None, 4, 1), layers.Conv2D(3, 3), layers.GlobalMaxPooling2D()), 1, 3),
    "a masked mean": (
        lambda: chain(
            (None,),
            layers.Embedding(4, 3, mask_zero=True),
            gru(),
            layers.GlobalAveragePooling1D(),
            dtype="int32",
        ),
        *(1, 4),
    ),
    "a window pooled to one frame": (
        lambda: chain((12, 3), same(), layers.AveragePooling1D(12), layers.Flatten(), layers.Dense(2)),
        *(12, 12),
    ),
    "a mirrored end": (
        lambda: chain((None, 3), Op(lambda x: ops.pad(x, ((0, 0), (1, 4), (0, 0)), "reflect")), kseq.GRU(2)),
        *(1, 5),
    ),
    "the end of a u-net": (lambda: chain((None, 3), u_net, Op(lambda x: x[:, -1])), 4, 4),
    "attention, pooled": (
        lambda: chain((None, 3), lambda x: attended(x, sliding_window=3), layers.GlobalMaxPooling1D()),
        1,
        1,
    ),
}
