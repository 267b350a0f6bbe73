"""Walks Sequential and functional models: to learn where masks go, and to rebuild them from other layers."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kseq.base.copying import common, copy_layer, copy_variables
from kseq.base.walking import describe
from kseq.private.keras import (
    Functional,
    get_keras_mask,
    graph_of,
    is_optional,
    layers_in,
    run_functional,
    set_keras_mask,
    set_own_trainable,
    trace_symbolically,
)

# call(operation, *args, **kwargs) takes the place of operation(*args, **kwargs).
Call = Callable[..., Any]


def is_graph(layer: Any) -> bool:
    """Whether `layer` is a model that does nothing but run a graph of layers."""
    return any(
        isinstance(layer, kind) and type(layer).call is kind.call for kind in (keras.Sequential, Functional)
    )


def run_graph(model: Any, inputs: Any, call: Call, mask: Any = None) -> Any:
    """Runs the graph of `model` on real or symbolic `inputs`, with every operation run by `call`."""
    if mask is not None:
        for x, own in zip(keras.tree.flatten(inputs), keras.tree.flatten(mask), strict=False):
            if own is not None:
                set_keras_mask(x, own)
    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            inputs = call(layer, inputs)
        return inputs
    if isinstance(inputs, dict) and not isinstance(model.input, dict):
        inputs = [inputs[x.name] for x in model.inputs]
    return run_functional(model, inputs, call)


def inputs_of(model: Any) -> Any:
    """New symbolic inputs with the structure, names, shapes and types of the model's."""
    if (graph := graph_of(model)) is None:
        raise ValueError(
            f"Cannot convert {describe(model)}: its input is not known yet. Start it with a `keras.Input`, "
            "or call it once."
        )

    def like(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.Input(
            batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, name=x.name, optional=is_optional(x)
        )

    return keras.tree.map_structure(like, graph.input)


def survey_masks(model: Any, masked_inputs: bool) -> dict[int, bool]:
    """Traces `model`. Maps the id of each layer that a mask reaches to whether it came beside a state.

    Only a trace shows this: a nested model's symbolic outputs have no masks, though its real ones do.
    """
    reached: dict[int, bool] = {}

    def observe(operation: Any, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()))
        if is_graph(operation):
            return run_graph(operation, first, observe, kwargs.get("mask"))
        attached = any(get_keras_mask(x) is not None for x in keras.tree.flatten(first))
        if attached or has_mask_argument(kwargs):
            reached[id(operation)] = reached.get(id(operation)) or hides_mask(args, kwargs)
        return operation(*args, **kwargs)

    def run(inputs: Any) -> Any:
        for x in keras.tree.flatten(inputs) if masked_inputs else ():
            set_keras_mask(x, ops.ones(ops.shape(x)[:2], "bool") if len(x.shape) > 2 else None)
        return run_graph(model, inputs, observe)

    with warnings.catch_warnings(action="ignore"):  # Keras's own, about the masks that it destroys.
        trace_symbolically(run, inputs_of(model))
    return reached


def has_mask_argument(kwargs: dict[str, Any]) -> bool:
    return any(mask is not None for mask in keras.tree.flatten(kwargs.get("mask")))


def hides_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a recurrent layer's call has an initial state and no mask but the one on its input."""
    state = args[1] if len(args) > 1 else kwargs.get("initial_state")
    return state is not None and not has_mask_argument(kwargs)


class Rebuilder:
    """Copies a model with some kinds of layer replaced. A layer that is used twice is copied once."""

    def __init__(self, masked_inputs: bool = False) -> None:
        self.masked_inputs = masked_inputs
        self.reached: dict[int, bool] = {}
        self.done: dict[int, Any] = {}
        self._copies: list[tuple[Any, Any]] = []

    def replaces(self, layer: Any) -> bool:
        raise NotImplementedError

    def replace(self, layer: Any) -> Any:
        raise NotImplementedError

    def call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of one call in a functional model."""
        return self.convert(operation)(*args, **kwargs)

    def in_sequence(self, layer: Any) -> list[Any]:
        """Takes the place of one layer of a Sequential model."""
        return [self.convert(layer)]

    def run(self, source: Any) -> Any:
        if not isinstance(source, keras.layers.Layer):
            raise ValueError(f"Expected a Keras layer, cell or model. Received: {source!r}")
        if isinstance(source, keras.Model) and not is_graph(source):
            raise ValueError(
                f"Cannot convert {describe(source)}: a subclassed model cannot be rewritten. Convert its "
                "recurrent layers one by one. `kseq.export` takes the model as it is."
            )
        self.survey(source, self.masked_inputs or not is_graph(source))
        result = self.convert(source)
        for old, new in self._copies:
            copy_variables(old, new)
        self._warn_of_untied_weights()
        return result

    def survey(self, layer: Any, masked: bool) -> None:
        if is_graph(layer):
            self.reached |= survey_masks(layer, masked)
        elif masked:
            self.reached.setdefault(id(layer), False)

    def convert(self, layer: Any) -> Any:
        if id(layer) not in self.done:
            self.done[id(layer)] = self._converted(layer)
        return self.done[id(layer)]

    def rebuild(self, model: Any) -> keras.Model:
        if not isinstance(model, keras.Sequential):
            return self.as_functional(model)
        start = [] if graph_of(model) is None else [inputs_of(model)]
        return keras.Sequential(
            start + [new for layer in model.layers for new in self.in_sequence(layer)], name=model.name
        )

    def as_functional(self, model: Any) -> keras.Model:
        inputs = inputs_of(model)
        return keras.Model(inputs, run_graph(model, inputs, self.call), name=model.name)

    def _converted(self, layer: Any) -> Any:
        if not isinstance(layer, keras.layers.Layer):
            return copy_layer(layer)
        if is_graph(layer):
            model = self.rebuild(layer)
            set_own_trainable(model, layer.trainable)
            return model
        if type(layer) is keras.layers.TimeDistributed:
            self.survey(layer.layer, id(layer) in self.reached)
            copy = keras.layers.TimeDistributed(self.convert(layer.layer), **common(layer))
            copy.supports_masking = layer.supports_masking
            if layer.built:
                copy.build_from_config(layer.get_build_config())
            return copy
        if self.replaces(layer):
            return self.replace(layer)
        if inner := next(filter(self.replaces, layers_in(layer)), None):
            raise ValueError(
                f"Cannot convert {describe(layer)}: it calls {describe(inner)} from code of its own, which "
                "cannot be rewritten. Convert that layer alone, and put it in place."
            )
        self._copies.append((layer, copy_layer(layer)))
        return self._copies[-1][1]

    def _warn_of_untied_weights(self) -> None:
        owners = Counter(id(weight) for old, _ in self._copies for weight in old.weights)
        if tied := [describe(old) for old, _ in self._copies if any(owners[id(w)] > 1 for w in old.weights)]:
            warnings.warn(
                f"{' and '.join(tied)} share weights. Their copies have equal but separate ones, which "
                "training would move apart.",
                stacklevel=4,
            )
