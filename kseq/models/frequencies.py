"""How common each token is in the training data, which is where the output layer's bias starts.

From a bias of zeros, an optimizer such as Adam learns the frequencies soonest by driving every tanh below the
output layer to ±1. Little gradient then passes, and the model is slow to read its input at all.
"""

from collections.abc import Iterable

import numpy as np

from kseq.decoding import PAD


def log_frequencies(batches: Iterable[np.ndarray], size: int) -> np.ndarray:
    """For the ids from 1 up, less their mean."""
    counts = np.zeros(size)
    for ids in batches:
        counts += np.bincount(ids.ravel(), minlength=size)
    counts = counts[PAD + 1 :]
    # Good and Turing: the unseen tokens together are about as common as those that were seen once.
    unseen = np.clip(np.sum(counts == 1) / max(np.sum(counts == 0), 1), 0.01, 0.5)
    logs = np.log(np.maximum(counts, unseen))
    return logs - logs.mean()
