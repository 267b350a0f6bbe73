"""Makes Keras's `fit` and `evaluate` train a model on the probability of its tokens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Tensor
from kseq.decoding import PAD
from kseq.models.frequencies import log_frequencies
from kseq.models.inputs import BEFORE, FRAME_MASK, Input, Tokens, alone_or_together
from kseq.models.perplexity import Perplexity
from kseq.models.vocabulary import is_traced_text, tf_data
from kseq.private.keras import share_of_loss

# Keras's steps call a model on `x` alone. Under this key, `x` holds all of a batch, and `call` scores it.
SCORED = "scored"
_BATCHES_COUNTED = 64
_PERPLEXITIES = "perplexity", "val_perplexity"


class TokenTrainer(keras.Model):
    """The training half of `TokenModel`."""

    target: Tokens

    def __init__(self, loss_per: str, label_smoothing: float, **kwargs: Any) -> None:
        if loss_per not in ("token", "sentence"):
            raise ValueError(f'`loss_per` must be "token" or "sentence". Received: loss_per={loss_per!r}')
        super().__init__(**{"autocast": False, **kwargs})
        self.loss_per, self.label_smoothing = loss_per, arguments.rate("label_smoothing", label_smoothing)
        self.perplexity = Perplexity()
        self._wants_probabilities = False

    @property
    def data_inputs(self) -> Sequence[Input]:
        """What a batch consists of, in order."""
        raise NotImplementedError

    @property
    def output_bias(self) -> keras.Variable:
        raise NotImplementedError

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As Keras's. No `loss` is needed, and the metric `perplexity` is always reported.

        A `loss` or `metrics` of your own get the tokens and their masked probabilities.
        """
        if loss and self.label_smoothing:
            raise ValueError(
                "`label_smoothing` belongs to the model's own loss. Leave out either it or the `loss`."
            )
        if isinstance(metrics, list | tuple):
            metrics = [metric for metric in metrics if metric != "perplexity"] or None
        super().compile(optimizer, loss, loss_weights, metrics, *args, **kwargs)
        self._wants_probabilities = any((self.loss, metrics, args, kwargs.get("weighted_metrics")))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)

    # Arrays and text are checked and encoded before any step is taken.

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("class_weight"):
            raise ValueError(
                "For weights by token, pass `sample_weight=np.take(weights, tokens)`, not `class_weight`."
            )
        if _is_in_memory(held_out := kwargs.get("validation_data")):
            is_parts = isinstance(held_out, tuple) or (
                isinstance(held_out, list) and len(self.data_inputs) > 1
            )
            held_x, held_y, weights = keras.utils.unpack_x_y_sample_weight(
                held_out if is_parts else (held_out,)
            )
            kwargs["validation_data"] = (*self._checked_data(held_x, held_y), _as_array(weights))
        elif held_out is not None:
            kwargs["validation_data"] = self._with_text_encoded(held_out)
        callbacks = kwargs.get("callbacks") or []
        for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
            # Keras knows which way is better only for the loss and the metrics that `compile` was given.
            if (
                getattr(callback, "monitor", None) in _PERPLEXITIES
                and getattr(callback, "mode", None) == "auto"
            ):
                callback.mode = "min"
        return super().fit(*self._for_training(x, y), *args, **_with_weights_in_an_array(kwargs))

    def adapt(self, x: Any, y: Any = None) -> None:
        """Sets the output layer's bias to the tokens' log frequencies, in data as `fit` takes it.

        `fit` does this for a new model. Call it before a training loop of your own.
        """
        self._adapted(self._checked_data(x, y)[0])

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(*self._checked_data(x, y), *args, **_with_weights_in_an_array(kwargs))

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(*self._for_training(x, y), *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(*self._checked_data(x, y), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._checked_data(x, None)[0], *args, **kwargs)

    # On JAX a step takes the model's state first.

    def train_step(self, *args: Any) -> Any:
        return super().train_step(*args[:-1], self._to_score(*keras.utils.unpack_x_y_sample_weight(args[-1])))

    def test_step(self, *args: Any) -> Any:
        return super().test_step(*args[:-1], self._to_score(*keras.utils.unpack_x_y_sample_weight(args[-1])))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        batch, scores = self._scored(x, y, y_pred, training)
        tokens, nats = self.target.tamed(batch[self.target.name]), scores["nats"]
        real = ops.not_equal(tokens, PAD)
        share = _count(real if self.loss_per == "token" else ops.any(real, 1))
        if self.loss:
            predicted = _masked(scores["probabilities"], real, _takes_logits(self.loss))
            loss = reported = super().compute_loss(x, tokens, predicted, _per_token(sample_weight))
        else:
            losses = scores.get("smoothed", nats)
            if sample_weight is not None:
                losses = losses * ops.cast(_per_token(sample_weight), losses.dtype)
            mean = ops.sum(losses) / ops.cast(ops.maximum(share, 1), nats.dtype)
            reported = sum((ops.cast(ops.sum(extra), mean.dtype) for extra in self.losses), mean)
            loss = share_of_loss(self, reported)
        strays = sum(_count(i.strays(batch[i.name])) for i in self.data_inputs if isinstance(i, Tokens))
        self.perplexity.update_state(reported, share, ops.sum(nats), _count(real), strays)
        return loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        if not self._wants_probabilities:
            return self.get_metrics_result()
        batch, scores = self._scored(x, y, y_pred, False)
        tokens = self.target.tamed(batch[self.target.name])
        predicted = _masked(scores["probabilities"], ops.not_equal(tokens, PAD), False)
        return super().compute_metrics(x, tokens, predicted, _per_token(sample_weight))

    def by_name(self, x: Any, y: Any = None) -> dict[str, Any]:
        """The parts of a batch, which may come as `x` and `y`, or together in a tuple or dict as `x`."""
        names = [given.name for given in self.data_inputs]
        if isinstance(x, dict):
            names += FRAME_MASK, BEFORE
            parts = [x.get(name) for name in names]
        elif (
            isinstance(x, list | tuple)
            and len(x) == len(names) > 1
            and (y is None or getattr(x[0], "ndim", 0) == self.data_inputs[0].rank)
        ):
            parts = list(x)
        else:
            parts = [x, y]
        if len(names) == 1 and y is not None:
            raise ValueError(
                f"{type(self).__name__} learns to predict each token from those before it, so it takes no "
                "`y`: call `fit(tokens)`. For a second input, make the model with `condition_dim`."
            )
        return {name: part for name, part in zip(names, parts, strict=False) if part is not None}

    def require_all(self, batch: dict[str, Any]) -> dict[str, Any]:
        names = [given.name for given in self.data_inputs]
        if missing := [name for name in names if name not in batch]:
            raise ValueError(f"This model takes ({', '.join(names)}), but `{missing[0]}` is missing.")
        return batch | {given.name: given.checked(batch[given.name]) for given in self.data_inputs}

    def _checked_data(self, x: Any, y: Any) -> tuple[Any, Any]:
        if not _is_in_memory(x):
            return self._with_text_encoded(x), y
        batch = {name: np.asarray(part) for name, part in self.require_all(self.by_name(x, y)).items()}
        return batch, batch[self.target.name]  # Keras drops the sample weights of arrays that have no `y`.

    def _with_text_encoded(self, dataset: Any) -> Any:
        """Compiled code holds no text, so a `tf.data` pipeline must encode it."""
        specs = keras.tree.flatten(getattr(dataset, "element_spec", None))
        texts = [spec for spec in specs if getattr(spec, "dtype", None) == "string"]
        if any(spec.shape.rank == 0 for spec in texts):
            raise ValueError("The dataset gives one text at a time. Batch it, as with `dataset.batch(32)`.")

        def encoded(*element: Any) -> Any:
            x, y, weights = keras.utils.unpack_x_y_sample_weight(element)
            batch = self.by_name(x, y)
            inputs = [(given, batch[given.name]) for given in self.data_inputs if given.name in batch]
            x = alone_or_together([i.checked(part) if is_traced_text(part) else part for i, part in inputs])
            return (x,) if weights is None else (x, None, weights)

        return tf_data().mapped(dataset, encoded) if texts else dataset

    def _for_training(self, x: Any, y: Any) -> tuple[Any, Any]:
        x, y = self._checked_data(x, y)
        is_new = not self.built or (self.output_bias.trainable and not np.any(self.output_bias.numpy()))
        return self._adapted(x) if is_new else x, y

    def _adapted(self, x: Any) -> Any:
        """Gives `x` again, in a form that still has the batches that were counted."""
        if hasattr(x, "element_spec") and not hasattr(x, "take"):  # A strategy has split its batches.
            return x
        rest = iter([x] if _is_in_memory(x) else x)
        first = list(itertools.islice(rest, _BATCHES_COUNTED))
        batches = [
            self.require_all(self.by_name(*keras.utils.unpack_x_y_sample_weight(b)[:2])) for b in first
        ]
        if batches:
            if not self.built:
                self.build({name: part.shape for name, part in batches[0].items()})
            targets = (batch[self.target.name] for batch in batches)
            self.output_bias.assign(log_frequencies(targets, self.target.size))
        if hasattr(x, "cardinality"):
            return tf_data().resumed(x, first, rest)
        return (batch for batch in itertools.chain(first, x)) if isinstance(x, Iterator) else x

    def _to_score(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, None, Any]:
        return {SCORED: self.require_all(self.by_name(x, y))}, None, sample_weight

    def _scored(self, x: Any, y: Any, y_pred: Any, training: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        if not isinstance(y_pred, dict):  # A training loop of the user's own.
            x = self._to_score(x, y, None)[0]
            y_pred = self(x, training=training)
        return x[SCORED], y_pred


def _is_in_memory(x: Any) -> bool:
    return isinstance(x, list | tuple | dict) or hasattr(x, "__array__")


def _as_array(weights: Any) -> np.ndarray | None:
    return None if weights is None else np.asarray(weights, "float32")


def _with_weights_in_an_array(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_array(value) if name == "sample_weight" else value for name, value in options.items()}


def _count(flags: Tensor) -> Tensor:
    return ops.sum(ops.cast(flags, "int32"))


def _per_token(weights: Tensor | None) -> Tensor | None:
    return weights if weights is None or len(weights.shape) > 1 else ops.expand_dims(weights, 1)


def _takes_logits(loss: Any) -> bool:
    return isinstance(loss, keras.losses.Loss) and loss.get_config().get("from_logits", False)


def _masked(probabilities: Tensor, real: Tensor, as_logits: bool) -> Tensor:
    """The prediction, with the mask that Keras's losses and metrics look for."""
    values = ops.log(probabilities + 1e-30) if as_logits else probabilities
    return keras.layers.Masking(dtype=values.dtype)(ops.where(ops.expand_dims(real, 2), values, 0.0))
