"""The running totals that a model reports during `fit` and `evaluate`."""

from typing import Any

import keras
from keras import ops

from kseq.base.trees import Tensor
from kseq.models.rows import known


class Perplexity(keras.metrics.Metric):
    """exp(nats per real token). It also reports the loss, since Keras would weigh batches by their rows."""

    def __init__(self) -> None:
        super().__init__(name="perplexity", dtype="float32")
        self.totals = self.add_variable(shape=(5,), initializer="zeros", name="totals")

    def update_state(self, loss: Tensor, share: Tensor, nats: Tensor, tokens: Tensor, strays: Tensor) -> None:
        """Adds a batch whose `loss` is a mean over `share` tokens or sentences."""
        loss, share, *rest = (ops.cast(value, "float32") for value in (loss, share, nats, tokens, strays))
        self.totals.assign_add(ops.stack([loss * share, share, *rest]))

    def result(self) -> dict[str, Any]:
        loss, share, nats, tokens, strays = ops.unstack(ops.convert_to_tensor(self.totals), 5)
        # A compiled step cannot raise. Keras asks for the result outside one at the end of each epoch.
        if count := known(strays):
            raise ValueError(
                f"The data has {int(count):,} token ids outside the vocabulary. Map unknown words to 1, or "
                "make the model with a larger vocabulary."
            )
        return {
            "loss": ops.divide_no_nan(loss, share),
            "perplexity": ops.exp(ops.divide_no_nan(nats, tokens)),
        }
