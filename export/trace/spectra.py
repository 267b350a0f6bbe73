"""Framing and Fourier transforms, in real operations that every runtime has.

A transform is a few products with small bases. The runtimes' own operators would not do: TFLite's has no
inverse and takes only powers of two, Micro has none, and on many frames all are slower than the products.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.export.errors import ExportError
from kseq.export.trace.graph import sizes_of
from kseq.private import keras as patched
from kseq.private.patching import Replacements
from kseq.streaming import framing
from kseq.streaming.framing import padded

Parts = Sequence[Tensor]  # The real part, and the imaginary one if there is any

_SCOPE = "kseq_exact"
_PRODUCT = re.compile(rf"{_SCOPE}[^;]*/(matmul|tensordot|conv)", re.IGNORECASE)
_LONGEST_DIRECT = 128  # Beyond it, two stages are as fast as one product, and far smaller.
_WIDEST_STAGE = 256  # Its bases take 1 MB at most.


def is_exact(name: str, *others: str) -> bool:
    """Whether a node of these names is a product of a transform, which quantization must leave alone.

    A spectrum spans far more than 8 bits, so rounding a basis or its operand buries the quiet bins.
    """
    fused = ";".join([name, *others])  # As TFLite's converter joins the names of what it fuses
    return bool(_PRODUCT.search(fused)) or (bool(others) and all(_SCOPE in part for part in fused.split(";")))


# Shapes. Leading axes are folded into rows, since runtimes limit the rank.


def _folded(x: Tensor, kept: int = 1) -> tuple[Tensor, list[Any]]:
    """`x` with one axis before its last `kept`, and the sizes that this axis stands for."""
    sizes = sizes_of(x)
    leading = sizes[:-kept]
    return x if len(leading) == 1 else tf.reshape(x, [math.prod(leading), *sizes[-kept:]]), leading


def _cropped(rows: Tensor, size: int) -> Tensor:
    """At most `size` columns, and a number that is known."""
    if rows.shape[1] is None:
        return tf.reshape(padded(rows, 0, size)[:, :size], [-1, size])
    return rows[:, :size] if rows.shape[1] > size else rows


def _turned(x: Tensor, height: int, width: int) -> Tensor:
    """Transposes each matrix of this size, and gives the rows of them all: [count * width, height]."""
    return tf.reshape(tf.transpose(tf.reshape(x, [-1, height, width]), [0, 2, 1]), [-1, height])


def _width(x: Tensor, operation: str, remedy: str = "") -> int:
    if x.shape[-1] is None:
        raise ExportError(
            f"`{operation}` runs over an axis whose size is free, and a file holds a transform of one size. "
            f"{remedy}Pass `length=` to the export, or cut the signal into frames first."
        )
    return x.shape[-1]


# The transform of rows, [rows, columns].


def _roots(turns: np.ndarray, size: int) -> np.ndarray:
    """exp(−2πi · turns / size). Rounding makes the zeros exact."""
    return np.exp(-2j * np.pi * (turns % size) / size).round(14)


def _transform(parts: Parts, size: int, bins: int, outputs: int = 2) -> Parts:
    """The first `bins` of the transform of rows that zeros extend to `size`. One output is the real part."""
    inner = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    if size // inner > max(_WIDEST_STAGE, 4 * inner):
        return _by_chirps(parts, size, bins, outputs)
    if size > _LONGEST_DIRECT and inner > 1:
        return _in_two_stages(parts, size // inner, inner, bins, outputs)
    return _directly(parts, size, bins, outputs)


def _directly(parts: Parts, size: int, bins: int, outputs: int = 2) -> Parts:
    basis = _roots(np.outer(np.arange(parts[0].shape[1]), np.arange(bins)), size)
    basis = np.vstack([basis, 1j * basis][: len(parts)])
    rows = tf.concat(parts, 1) if len(parts) > 1 else parts[0]
    return [tf.matmul(rows, tf.constant(side, rows.dtype)) for side in (basis.real, basis.imag)[:outputs]]


def _in_two_stages(parts: Parts, outer: int, inner: int, bins: int, outputs: int) -> Parts:
    """Cooley and Tukey's step: a row as an [outer, inner] matrix is transformed down, then across."""
    height, count = -(-parts[0].shape[1] // inner), -(-bins // outer)
    parts = [_turned(padded(x, 0, height * inner - x.shape[1]), height, inner) for x in parts]
    parts = [tf.reshape(x, [-1, inner * outer]) for x in _directly(parts, outer, outer)]
    parts = _times(parts, _roots(np.outer(np.arange(inner), np.arange(outer)).ravel(), inner * outer))
    parts = _directly([_turned(x, inner, outer) for x in parts], inner, count, outputs)
    return [_cropped(tf.reshape(_turned(x, outer, count), [-1, count * outer]), bins) for x in parts]


def _by_chirps(parts: Parts, size: int, bins: int, outputs: int) -> Parts:
    """Bluestein's method, for a size with a large prime factor: a convolution, at a size that is a square."""
    columns = int(parts[0].shape[1])
    longer = (math.isqrt(columns + bins) + 1) ** 2
    chirp, lags = _roots(np.arange(size) ** 2, 2 * size), np.arange(1 - columns, bins)
    kernel = np.zeros(longer, complex)
    kernel[lags] = chirp[abs(lags)].conj()
    parts = _times(_transform(_times(parts, chirp[:columns]), longer, longer), np.fft.fft(kernel) / longer)
    parts = _transform(parts[::-1], longer, bins)[::-1]  # With the parts swapped, it is the inverse.
    return _times(parts, chirp[:bins])[:outputs]


def _times(parts: Parts, factors: np.ndarray) -> Parts:
    """`factors` has one axis, and such constants are never rounded."""
    real, imag = (tf.constant(side, parts[0].dtype) for side in (factors.real, factors.imag))
    if len(parts) == 1:
        return parts[0] * real, parts[0] * imag
    return parts[0] * real - parts[1] * imag, parts[0] * imag + parts[1] * real


# Keras's functions, with its names for their arguments.


def _fft(x: Parts) -> tuple[Tensor, ...]:
    (real, leading), (imag, _) = (_folded(keras.ops.convert_to_tensor(part)) for part in x)
    size = _width(real, "fft")
    return tuple(tf.reshape(part, [*leading, size]) for part in _transform([real, imag], size, size))


def _fft2(x: Parts) -> tuple[Tensor, ...]:
    for _ in range(2):
        x = [keras.ops.swapaxes(part, -1, -2) for part in _fft(x)]
    return tuple(x)


def _rfft(x: Tensor, fft_length: int | None = None) -> tuple[Tensor, ...]:
    rows, leading = _folded(keras.ops.convert_to_tensor(x))
    size = fft_length or _width(rows, "rfft", "Give it an `fft_length`. Or: ")
    bins, complex_bins = size // 2 + 1, (size - 1) // 2
    real, imag = _transform([_cropped(rows, size)], size, bins)
    # At the two ends it is exactly zero. A rounding error there would turn a phase of π into −π.
    imag = padded(imag[:, 1 : 1 + complex_bins], 1, bins - 1 - complex_bins) if complex_bins else imag
    return tuple(tf.reshape(part, [*leading, bins]) for part in (real, imag))


def _irfft(x: Parts, fft_length: int | None = None) -> Tensor:
    (real, leading), (imag, _) = (_folded(keras.ops.convert_to_tensor(part)) for part in x)
    size = fft_length or 2 * (_width(real, "irfft", "Give it an `fft_length`. Or: ") - 1)
    real, imag = (_cropped(part, size // 2 + 1) for part in (real, imag))
    # Each bin but those at the ends stands for its mirror image too.
    shares = np.where(2 * np.arange(real.shape[1]) % size, 2, 1) / size
    (rows,) = _transform([real * shares, imag * -shares], size, size, outputs=1)
    return tf.reshape(rows, [*leading, size])


def _extract_sequences(x: Tensor, sequence_length: int, sequence_stride: int) -> Tensor:
    """Gathers whole strides, so there are few indices."""
    rows, leading = _folded(keras.ops.convert_to_tensor(x))
    if 0 <= (rows.shape[1] or 0) - sequence_length < sequence_stride:
        return tf.reshape(_cropped(rows, sequence_length), [*leading, 1, sequence_length])
    spanned = -(-sequence_length // sequence_stride)
    spare = spanned * sequence_stride - sequence_length
    batch, length = sizes_of(rows)
    strides = (length + spare) // sequence_stride
    # Where there is no frame, a stride of zeros keeps the runtimes from gathering out of nothing.
    rows = padded(rows, 0, spare + sequence_stride)[:, : (strides + 1) * sequence_stride]
    if isinstance(strides, int):
        count = max(strides - spanned + 1, 0)
        places = np.add.outer(np.arange(count), np.arange(spanned)).astype("int32")
    else:
        count = tf.maximum(strides - spanned + 1, 0)
        places = tf.expand_dims(tf.range(count), 1) + np.arange(spanned, dtype="int32")
    frames = tf.gather(tf.reshape(rows, [batch, strides + 1, sequence_stride]), places, axis=1)
    frames = _cropped(tf.reshape(frames, [-1, spanned * sequence_stride]), sequence_length)
    return tf.reshape(frames, [*leading, count, sequence_length])


def _reflected(rows: Tensor, margin: int) -> Tensor:
    length = sizes_of(rows)[1]
    if not framing.follows_jax() or (isinstance(length, int) and length > margin):
        return padded(rows, margin, margin, "reflect")
    # A signal that is shorter than the margin is reflected again and again.
    last = length - 1
    before, after = (
        tf.gather(rows, last - tf.abs(places % tf.maximum(2 * last, 1) - last), axis=1)
        for places in (tf.range(margin, 0, -1), tf.range(margin) + length)
    )
    return tf.concat([before, rows, after], 1)


def _stft(
    x: Tensor,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> tuple[Tensor, ...]:
    rows, leading = _folded(keras.ops.convert_to_tensor(x))
    if center:
        rows = _reflected(rows, fft_length // 2)
    frames = _extract_sequences(rows, fft_length, sequence_stride)
    if window is not None:
        frames *= framing.taper(window, sequence_length, fft_length, frames.dtype.name)
    return tuple(tf.reshape(part, [*leading, *sizes_of(part)[1:]]) for part in _rfft(frames))


def _stft_spectrogram(layer: Any, inputs: Tensor) -> Tensor:
    """TFLite's converter fails on the layer's own transpositions, at a free batch and length."""
    last = layer.data_format == "channels_last"
    x = tf.transpose(inputs, [0, 2, 1]) if last and inputs.shape[2] != 1 else inputs
    batch, channels, length = (sizes_of(inputs)[axis] for axis in ((0, 2, 1) if last else (0, 1, 2)))
    x, stride = tf.reshape(x, [batch * channels, length, 1]), layer.frame_step or layer.frame_length // 2
    kernels = [getattr(layer, f"{part}_kernel", None) for part in ("real", "imag")]
    parts = [keras.ops.conv(x, k, stride, layer.padding, "channels_last") for k in kernels if k is not None]
    y = _in_mode(layer.mode, parts)  # [batch * channels, frames, bins]
    _, count, bins = sizes_of(y)
    if channels == 1:
        y = y if last or layer.expand_dims else tf.transpose(y, [0, 2, 1])
        return tf.expand_dims(y, 3 if last else 1) if layer.expand_dims else y
    y = tf.reshape(y, [batch, channels, count, bins])
    if layer.expand_dims:
        return tf.transpose(y, [0, 2, 3, 1]) if last else y
    if last:
        return tf.reshape(tf.transpose(y, [0, 2, 1, 3]), [batch, count, channels * bins])
    return tf.reshape(tf.transpose(y, [0, 1, 3, 2]), [batch, channels * bins, count])


def _in_mode(mode: str, parts: Parts) -> Tensor:
    if mode in ("real", "imag", "stft"):
        return tf.concat(parts, 2)
    real, imag = parts
    if mode == "angle":
        return tf.atan2(imag, real)
    power = real * real + imag * imag
    if mode == "psd":
        return power * np.pad(np.full(power.shape[2] - 2, 2), 1, constant_values=1)
    magnitude = tf.sqrt(tf.maximum(power, keras.config.epsilon()))
    return magnitude if mode == "magnitude" else tf.math.log(tf.maximum(magnitude, keras.config.epsilon()))


def _exactly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with tf.name_scope(_SCOPE):
        return function(*args, **kwargs)


def _instead(function: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    return _exactly(function, *args, **kwargs)


def _mel_filters(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """As one constant, with the very values that the layer computes."""
    if any(map(tf.is_symbolic_tensor, (*args, *kwargs.values()))):
        return original(*args, **kwargs)
    with tf.init_scope():
        filters = original(*args, **kwargs).numpy()
    return tf.constant(filters)


REPLACEMENTS: Replacements = {
    patched.FRAMING: functools.partial(_instead, _extract_sequences),
    patched.FFT: functools.partial(_instead, _fft),
    patched.FFT2: functools.partial(_instead, _fft2),
    patched.RFFT: functools.partial(_instead, _rfft),
    patched.IRFFT: functools.partial(_instead, _irfft),
    patched.STFT: functools.partial(_instead, _stft),
    patched.ISTFT: functools.partial(_instead, framing.istft),
    patched.MEL_FILTERS: _mel_filters,
    patched.MEL_SPECTROGRAM_CALL: _exactly,
    patched.STFT_SPECTROGRAM_CALL: functools.partial(_instead, _stft_spectrogram),
}
