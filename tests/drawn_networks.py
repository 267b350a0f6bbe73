"""Networks drawn at random from all that streams. Each step keeps (batch, time, 4)."""

import keras
from keras import layers, ops
from streamed_networks import Op, attended, band, chain, in_chunks_of, over_bands, own_attention, running_norm

import kseq

WIDTH = 4


def convolution(draw, x):
    padding, stride = draw.choice(["valid", "same", "causal"]), draw.choice([1, 1, 2, 3])
    options = {"strides": stride, "dilation_rate": 1 if stride > 1 else draw.choice([1, 2, 5])}
    size, kind = draw.randint(1, 5), draw.choice(["plain", "grouped", "depthwise", "separable"])
    if padding == "causal" or kind in ("plain", "grouped"):
        groups = 2 if kind == "grouped" else 1
        return layers.Conv1D(WIDTH, size, padding=padding, groups=groups, activation="tanh", **options)(x)
    if kind == "depthwise":
        return layers.DepthwiseConv1D(size, padding=padding, **options)(x)
    return layers.SeparableConv1D(WIDTH, size, padding=padding, activation="tanh", **options)(x)


def transposed(draw, x):
    size, stride, padding = draw.randint(1, 6), draw.randint(1, 3), draw.choice(["valid", "same"])
    extra = draw.choice([None, draw.randrange(stride)]) if padding == "valid" and size >= stride else None
    return layers.Conv1DTranspose(WIDTH, size, stride, padding, extra, activation="tanh")(x)


def pooling(draw, x):
    kind = draw.choice([layers.MaxPooling1D, layers.AveragePooling1D])
    return kind(draw.randint(1, 4), draw.randint(1, 3), draw.choice(["valid", "same"]))(x)


def edges(draw, x):
    before, after = draw.randint(0, 4), draw.randint(0, 3)
    mode, step = draw.choice(["reflect", "symmetric", "constant"]), draw.choice([1, 2])
    value = 0.5 if mode == "constant" else None
    return draw.choice(
        [
            lambda: layers.ZeroPadding1D((before, after)),
            lambda: layers.Cropping1D((before, after)),
            lambda: layers.UpSampling1D(2),
            lambda: Op(lambda x: ops.pad(x, [(0, 0), (before, after), (0, 0)], mode, value)),
            lambda: Op(lambda x: x[:, before::step]),
            lambda: Op(lambda x: x - x[:, before : before + 1]),
            lambda: Op(lambda x: ops.concatenate([x[:, : before + 1], -x[:, 1:], x[:, -1:]], 1)),
        ]
    )()(x)


def recurrent(draw, x):
    if draw.random() < 0.3:
        return draw.choice([layers.GRU, layers.LSTM])(WIDTH, return_sequences=True)(x)
    kind = draw.choice([kseq.GRU, kseq.LSTM, kseq.SimpleRNN])
    return kind(WIDTH, return_sequences=True, trainable_state=draw.random() < 0.3)(x)


def in_two_dimensions(draw, x):
    def pair(most):
        return draw.randint(1, most), draw.randint(1, min(most, 3))

    x = layers.Reshape((-1, 6, 2))(layers.Dense(12)(x))
    padding, stride = draw.choice(["valid", "same"]), draw.choice([1, 2])
    x = draw.choice(
        [
            lambda: layers.Conv2D(2, pair(4), pair(2), padding),
            lambda: layers.Conv2D(2, pair(3), padding=padding, dilation_rate=pair(2)),
            lambda: layers.DepthwiseConv2D(pair(4), stride, padding),
            lambda: layers.SeparableConv2D(2, pair(4), stride, padding),
            lambda: layers.Conv2DTranspose(2, pair(4), pair(2), padding),
            lambda: layers.MaxPooling2D(pair(3), pair(2), padding),
            lambda: layers.AveragePooling2D(pair(3), pair(2), padding),
            lambda: layers.UpSampling2D(pair(2), interpolation=draw.choice(["nearest", "bilinear"])),
            lambda: layers.ZeroPadding2D((pair(2), pair(2))),
            lambda: layers.Cropping2D((pair(2), (1, 0))),
            lambda: layers.TimeDistributed(layers.Conv1D(2, 3, padding=padding)),
            lambda: over_bands,
        ]
    )()(x)
    return layers.Dense(WIDTH, "tanh")(layers.Reshape((-1, x.shape[2] * x.shape[3]))(x))


def branches(draw, x):
    def branch():
        y = layers.Conv1D(WIDTH, draw.randint(1, 5), padding=draw.choice(["same", "causal"]))(x)
        return recurrent(draw, y) if draw.random() < 0.3 else y

    merge = draw.choice([layers.Add, layers.Multiply, layers.Maximum, layers.Concatenate])
    return layers.Dense(WIDTH, "tanh")(merge()([x, branch(), branch()]))


def moved(draw, x):
    if draw.random() < 0.5:
        return layers.Dense(WIDTH)(layers.Reshape((-1, WIDTH // 2))(x))
    x = layers.MaxPooling1D(2, 1, "same", data_format="channels_first")(layers.Permute((2, 1))(x))
    return layers.Permute((2, 1))(x)


def spectral(draw, x):
    hop, center = draw.choice([2, 3, 4]), draw.random() < 0.5
    settings = {"sequence_length": draw.choice([7, 8]), "sequence_stride": hop, "fft_length": 8}
    settings |= {"window": draw.choice(["hamming", None]), "center": center}
    real, imag = ops.stft(ops.transpose(x, (0, 2, 1)), **settings)
    kept = layers.Dense(5, "sigmoid")(real * real + imag * imag)
    if draw.random() < 0.5:
        return ops.transpose(ops.istft((real * kept, imag * kept), **settings), (0, 2, 1))
    return ops.transpose(ops.mean(real * kept, 3), (0, 2, 1))


def attention(draw, x):
    back, ahead = draw.randint(0, 6), draw.randint(0, 2)
    return draw.choice(
        [
            lambda: attended(x, causal=not ahead, sliding_window=back + 1, dropout=draw.choice([0.0, 0.1])),
            lambda: attended(x, Op(lambda x: band(x, back, ahead))(x)),
            lambda: attended(x, Op(lambda x: in_chunks_of(x, back + 1, ahead))(x)),
            lambda: Op(own_attention)(x),
        ]
    )()


def within_frames(draw, x):
    return draw.choice([layers.LayerNormalization, layers.BatchNormalization, lambda: Op(running_norm)])()(x)


STEPS = [
    *[convolution, recurrent, edges, in_two_dimensions] * 2,
    *[transposed, pooling, branches, moved, spectral, attention, within_frames],
]


def drawn_network(draw, summary=False):
    """With `summary`, it ends in an output that has no time axis."""
    keras.backend.clear_session(free_memory=False)
    steps = [lambda x, step=step: step(draw, x) for step in draw.choices(STEPS, k=draw.randint(2, 5))]
    ends = [kseq.GRU(3), layers.GlobalAveragePooling1D(), layers.GlobalMaxPooling1D()]
    return chain((None, WIDTH), *steps, *draw.sample(ends, summary))
