"""From kseq's recurrent layers back to Keras's."""

import inspect
from typing import Any

import keras

from kseq.base.trees import Shape, Tensor
from kseq.base.walking import any_layer_has, describe
from kseq.cells import Cell
from kseq.convert import cells, masks, rebuilding, stock
from kseq.convert.twin import directions
from kseq.layers import Recurrent, Stacked
from kseq.layers.recurrent import shapes_in
from kseq.private.keras import built_shape, get_keras_mask, layers_in, set_keras_mask


def to_keras(layer_or_model: Any, *, masked_inputs: bool = False) -> Any:
    """A copy of a kseq layer, cell, or Sequential or functional model, made of Keras's own layers.

    The copy has the same weights, carried state, input names and outputs. A model whose masks pass through
    recurrent layers comes back as one flat functional model that hands each layer its mask, which is the only
    form in which every Keras keeps them. `masked_inputs` is as in `from_keras`.
    """
    return _Exporter(masked_inputs).run(layer_or_model)


class _Exporter(rebuilding.Rebuilder):
    def __init__(self, masked_inputs: bool) -> None:
        super().__init__(masked_inputs)
        self._flat = False
        self._names: dict[str, Any] = {}
        self._levels: dict[tuple[int, ...], Any] = {}

    def replaces(self, layer: Any) -> bool:
        return isinstance(layer, Recurrent | Cell | masks.KerasMasks | masks.DropMask)

    def replace(self, layer: Any) -> Any:
        if isinstance(layer, Cell):
            return cells.converted(layer, cells.keras_class)
        if isinstance(layer, masks.KerasMasks):
            return _with_quirks(layer)
        if isinstance(layer, Recurrent) and (shapes := shapes_in(built_shape(layer))):
            _refuse_leading_axes(layer, shapes[0])
        if isinstance(layer, Stacked):
            return self._stack_alone(layer)
        if isinstance(layer, masks.DropMask):
            raise ValueError(f"Cannot convert {describe(layer)} on its own. Convert the model that holds it.")
        return stock.stock_layer(layer, id(layer) in self.reached)

    def rebuild(self, model: Any) -> keras.Model:
        outer, self._flat = self._flat, any(map(self._routes_mask, layers_in(model)))
        try:
            if self._flat or any(isinstance(layer, Stacked | masks.DropMask) for layer in model.layers):
                return self.as_functional(model)
            return super().rebuild(model)
        finally:
            self._flat = outer

    def call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if self._flat and rebuilding.is_graph(operation):
            return rebuilding.run_graph(
                operation, args[0] if args else kwargs["inputs"], self.call, kwargs.get("mask")
            )
        if isinstance(operation, masks.DropMask):
            return masks.without_mask(*args)
        if not isinstance(operation, Recurrent):
            return self._named(self.convert(operation))(*args, **kwargs)
        given = inspect.signature(operation.call).bind(*args, **kwargs).arguments
        if given.get("constants") is not None:
            raise ValueError(f"Cannot convert {describe(operation)}: Keras's layers take no `constants`.")
        x, state = given["sequences"], given.get("initial_state")
        _refuse_leading_axes(operation, keras.tree.flatten(x)[0].shape)
        candidates = keras.tree.flatten([given.get("mask"), given.get("sequences_mask"), get_keras_mask(x)])
        mask = next((mask for mask in candidates if mask is not None), None)
        options = {"training": given["training"]} if given.get("training") else {}
        if isinstance(operation, Stacked):
            masked = id(operation) in self.reached
            return operation.packed(
                *self._stack(operation, x, state, mask, operation.return_sequences, masked, options)
            )
        return self._apply(operation, self.convert(operation), x, state, mask, options)

    def _routes_mask(self, layer: Any) -> bool:
        """Whether Keras, left to itself, could lose a mask that this layer takes or passes on."""
        if id(layer) not in self.reached or not isinstance(layer, Recurrent):
            return False
        return layer.return_sequences or self.reached[id(layer)] or isinstance(layer, Stacked)

    def _apply(
        self, ours: Any, theirs: Any, x: Tensor, state: Any, mask: Any, options: dict[str, Any]
    ) -> Any:
        if state is not None:
            options = options | {"initial_state": ours.checked_state(state, None)}
        if mask is not None and directions(theirs)[0].go_backwards:
            theirs.supports_masking = False  # Keras would pass the mask on unreversed.
        outputs = self._named(theirs)(x, mask=mask, **options)
        if mask is not None and theirs.return_sequences:
            for output in keras.tree.flatten(outputs)[: ours.output_count]:
                set_keras_mask(output, ours.output_mask_for(mask))  # Later layers record it as an argument.
        return outputs

    def _stack(
        self,
        stack: Stacked,
        x: Tensor,
        state: Any,
        mask: Any,
        sequences: bool,
        masked: bool,
        options: dict[str, Any],
    ) -> tuple[Tensor, list[Any]]:
        states = []
        initial_states = stack.states_by_part(stack.checked_state(state, None))
        for index, (layer, initial) in enumerate(zip(stack.layers, initial_states, strict=True)):
            whole, dropped = sequences or index < len(stack.layers) - 1, x
            if index and stack.dropout:
                dropout = self._named(keras.layers.Dropout(stack.dropout, name=f"{layer.name}_dropout"))
                dropped = dropout(x, **options)
            if isinstance(layer, Stacked):
                output, final = self._stack(layer, dropped, initial, mask, whole, masked, options)
            else:
                if (key := (id(layer), whole)) not in self._levels:
                    self._levels[key] = stock.stock_layer(
                        layer, masked, return_sequences=whole, return_state=True
                    )
                output, *final = self._apply(layer, self._levels[key], dropped, initial, mask, options)
            if skip := stack.skips.get(str(index)):
                if masked or skip.go_backwards or not whole:
                    x = self._apply(skip, stock.holding_layer(skip, whole, skip.name), x, None, mask, {})
                output = self._named(keras.layers.Add(name=f"{layer.name}_residual"))([output, x])
            x, mask = output, layer.output_mask_for(mask)
            if mask is not None and whole:
                set_keras_mask(x, mask)
            states += final
        return x, states

    def _stack_alone(self, stack: Stacked) -> keras.Model:
        if not stack.built or any_layer_has(stack, "go_backwards"):
            raise ValueError(
                f"Cannot convert {describe(stack)} on its own unless it is built and runs forward only. "
                "Convert the model that holds it."
            )
        batch, _, *features = built_shape(stack)
        x = keras.Input(batch_shape=(batch if stack.stateful else None, None, *features), name="sequences")
        outputs = stack.packed(*self._stack(stack, x, None, None, stack.return_sequences, True, {}))
        return keras.Model(x, outputs, name=stack.name)

    def _named(self, layer: Any) -> Any:
        """`layer`, renamed if a layer from another level of the model has taken its name."""
        while self._names.setdefault(layer.name, layer) is not layer:
            layer.name = f"{layer.name}_{len(self._names)}"
        return layer


def _refuse_leading_axes(layer: Recurrent, shape: Shape) -> None:
    if len(layer.leading_shape(shape)) > 1:
        raise ValueError(
            f"Cannot convert {describe(layer)}: its input has shape {tuple(shape)}, and Keras's layers take "
            "no axes between the batch and time. Build the model with the layer in `TimeDistributed`."
        )


def _with_quirks(wrapper: masks.KerasMasks) -> Any:
    """The Keras layer that `wrapper` imitates."""
    values = {"zeroes_last", "zeroes_mirrored"} & set(wrapper.quirks)
    layer = stock.stock_layer(wrapper.layer, False, **({"zero_output_for_mask": True} if values else {}))
    if masks.value_quirks(layer) != values:
        raise ValueError(
            f"Cannot convert {describe(wrapper)}: Keras {keras.__version__} lacks its {sorted(values)}."
        )
    layer.supports_masking = "drops_mask" not in wrapper.quirks
    return layer
