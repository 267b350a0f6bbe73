"""Whether the steps of an integer input or output are fine enough for its values.

A task may hang on what is small beside an output's whole variation: a quiet clip, a small sale, the change
from one frame to the next, an unlikely word. That is no ground for a refusal, but it is for more bits.
"""

from collections.abc import Sequence

import numpy as np

_NOISE = 0.1  # The rounding error that such a detail may have, as a share of it
_LOST_OF_A_ROW, _LOST_OF_A_CHANNEL = 0.005, 0.1  # The shares of probability that may round to 0


def is_coarse(samples: Sequence[np.ndarray], step: float, is_output: bool) -> bool:
    """`samples` are batches of the port's values."""
    width = samples[0].shape[-1] if samples[0].ndim > 1 and len({x.shape[-1] for x in samples}) == 1 else 1
    values = np.concatenate([x.reshape(-1, width) for x in samples])
    values = values[np.isfinite(values).all(1)]
    if not (values % 1).any():  # Flags and counts need only be told apart.
        return step > 0.5
    if is_output and values.min() >= 0 and values.max() <= 1:
        lost = np.where(values < step / 2, values, 0)
        if width > 1 and np.allclose(values.sum(1), 1, atol=1e-3):
            return bool(lost.sum(1).mean() > _LOST_OF_A_ROW)
        if (lost.sum(0) > _LOST_OF_A_CHANNEL * values.sum(0)).any():
            return True
    details = [np.quantile(values[values > 0], 0.25)] if values.min() >= 0 and values.max() > 1 else []
    changes = [
        np.diff(x, axis=1).reshape(len(x), -1).std(1) for x in samples if x.ndim > 2 and x.shape[1] > 2
    ]
    if changes and (moving := np.concatenate(changes)[np.concatenate(changes) > 0]).size:
        details.append(np.quantile(moving, 0.25))
    return any(step / np.sqrt(12) > _NOISE * detail for detail in details)
