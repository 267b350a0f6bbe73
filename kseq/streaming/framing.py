"""Overlap-add, by which a stream and a file compute an inverse STFT or a transposed convolution."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base.trees import Tensor

_MEANS = {"hann": 0.5, "hamming": 0.54}
_copied_from_jax = contextvars.ContextVar("kseq_spectra_on_jax", default=False)


@contextlib.contextmanager
def as_on_jax() -> Iterator[None]:
    """Keras's backends differ in windows of odd length, in `istft`, and in padding a short signal."""
    token = _copied_from_jax.set(True)
    try:
        yield
    finally:
        _copied_from_jax.reset(token)


def follows_jax() -> bool:
    return _copied_from_jax.get() or keras.backend.backend() == "jax"


def widths_for(rank: int, pad_width: Any) -> list[tuple[int, int]]:
    return [(before, after) for before, after in np.broadcast_to(pad_width, (rank, 2)).tolist()]


def padded(
    x: Tensor, before: int, after: int, mode: str = "constant", axis: int = -1, value: Any = None
) -> Tensor:
    widths = [(0, 0)] * len(x.shape)
    widths[axis] = before, after
    return ops.pad(x, widths, mode, value or None) if before or after else x


def taper(window: Any, length: int, fft_length: int, dtype: str) -> Tensor:
    """Keras's `window`, in the middle of a frame of `fft_length`."""
    if isinstance(window, str):
        # TensorFlow's window of an odd length is symmetric, and JAX's is periodic.
        period, mean = length if follows_jax() else length - length % 2, _MEANS[window]
        window = (
            mean - (1 - mean) * np.cos(2 * np.pi * np.arange(length) / period) if length > 1 else np.ones(1)
        )
    before = (fft_length - length) // 2
    return padded(ops.convert_to_tensor(window, dtype), before, fft_length - length - before)


def overlap_add(frames: Tensor, stride: int) -> Tensor:
    """From [batch, frames, width] to [batch, samples]. The last frame takes at least a whole stride."""
    batch, count, width = ops.shape(frames)
    spanned = -(-width // stride)
    if spanned == 1 or frames.shape[1] == 1:
        frames = padded(frames, 0, max(stride - width, 0))
        return ops.reshape(frames, [batch, count * frames.shape[2] if isinstance(count, int) else -1])
    pieces = ops.reshape(padded(frames, 0, spanned * stride - width), [batch, count, spanned, stride])
    lines = ops.reshape(ops.transpose(pieces, [0, 2, 1, 3]), [batch, spanned, count * stride])
    # Read back in lines that are one stride shorter, each starts one stride later than the one above.
    length = (count + spanned - 1) * stride
    flat = ops.reshape(padded(lines, 0, spanned * stride), [batch, spanned * (length + stride)])
    total = ops.sum(ops.reshape(flat[:, : spanned * length], [batch, spanned, length]), 1)
    return total[:, : (count - 1) * stride + width]


def spread_frames(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """A transposed convolution in 1D, unpadded. The runtimes' own take up to `stride` times as long."""
    size, filters, channels = kernel.shape
    frames = ops.matmul(x, ops.transpose(ops.reshape(kernel, (size * filters, channels))))
    rows = overlap_add(frames, stride * filters)
    return ops.reshape(
        rows,
        (ops.shape(rows)[0], -1, filters)
        if rows.shape[1] is None
        else (-1, rows.shape[1] // filters, filters),
    )


def istft(
    x: Sequence[Tensor],
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    frames = ops.irfft(tuple(x), fft_length)
    *leading, count, _ = ops.shape(frames)
    frames = ops.reshape(frames, [math.prod(leading), count, fft_length]) if len(leading) != 1 else frames
    dtype = keras.backend.standardize_dtype(frames.dtype)
    weights = None if window is None else taper(window, sequence_length, fft_length, dtype)
    rows = (_joined_as_on_jax if follows_jax() else _joined)(frames, weights, sequence_stride)
    rows = rows[:, : fft_length - sequence_stride] if sequence_stride > fft_length else rows
    start = fft_length // 2 if center else 0
    rows = rows[:, start : (-start or None) if length is None else start + length]
    return ops.reshape(rows, [*leading, ops.shape(rows)[1]])


def _joined(frames: Tensor, window: Tensor | None, stride: int) -> Tensor:
    """Each sample is divided by the weight of the frames that would reach it, far from the ends."""
    if window is not None:
        width, spanned = frames.shape[2], -(-frames.shape[2] // stride)
        weights = ops.sum(ops.reshape(padded(window * window, 0, -width % stride), [spanned, stride]), 0)
        frames *= window / ops.tile(weights, [spanned])[:width]
    return overlap_add(frames, stride)


def _joined_as_on_jax(frames: Tensor, window: Tensor | None, stride: int) -> Tensor:
    """Each sample is divided by the weight of the frames that reach it, which is less at the ends."""
    width = frames.shape[2]
    gain, window = (width / stride, ops.ones(width, frames.dtype)) if window is None else (1, window)
    # A 1 for each frame. Made from the frames, it has a time axis even where the length is fixed.
    ones = ops.cast(ops.logical_or(frames[:1, :, :1] > 0, True), frames.dtype)
    weights = overlap_add(ones * (window * window), stride)
    return overlap_add(frames * (window * gain), stride) / ops.where(weights > 1e-10, weights, 1.0)
