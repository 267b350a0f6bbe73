"""The base class of every cell."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kseq.base import arguments
from kseq.base.trees import Shape, Tensor
from kseq.cells import precision, products, settings
from kseq.cells.gate import Gate, Layout, RunningGate, SurveyingGate
from kseq.cells.store import GateStore, GateWeights
from kseq.private.keras import children, layers_in, never_autocast, show_to_checkpoints

State = tuple[Tensor, ...]

_SURVEY_ROWS = 3
_KERAS_WEIGHTS = (
    "Keras's recurrent layers order and define their gates differently, so their weights do not load into "
    "kseq's: copy such a layer or model with `kseq.from_keras`."
)
_ENGINE_NAMES = {"layout", "fused_weights", "own_weights", "compiled", "input_halves", "make_gate"}


class Dropout(NamedTuple):
    """Scaled dropout masks, one for each operand and sequence. `None` drops nothing."""

    input: Tensor | None  # [batch, features]
    operands: tuple[Tensor, ...] | None  # For each group: [batch, width]


class _Progress:
    """What building has established so far, kept where Keras does not track it."""

    def __init__(self) -> None:
        self.depth = 0
        self.layouts: dict[bool, Layout] = {}
        self.store: GateStore | None = None
        self.compiled: dict[Any, Any] = {}
        self.settings: dict[str, Any] = {}  # The arguments that are attributes too, as they were at first


def option_names(cell_class: type) -> frozenset[str]:
    """The names of the constructor arguments of a cell's class, and of the cells that it derives from."""
    bases = [base for base in cell_class.__mro__ if issubclass(base, Cell)]
    specs = [inspect.getfullargspec(base.__init__) for base in bases]
    return frozenset(name for spec in specs for name in (*spec.args[1:], *spec.kwonlyargs))


def _then_make_gates(build: Callable[..., None]) -> Callable[..., None]:
    """`step` can run only once the outermost `build` has made all of the cell's own weights."""

    @functools.wraps(build)
    def wrapped(self: "Cell", *args: Any, **kwargs: Any) -> None:
        features = self._features(*args, *kwargs.values())
        if self.built and not self._progress.depth:
            return
        self.input_dim = features
        self._set_precision_of_parts()
        changed_before = settings.changed(self)
        self._progress.depth += 1
        try:
            with precision.default_policy(self.state_dtype):
                build(self, *args, **kwargs)
        finally:
            self._progress.depth -= 1
        for name in settings.changed(self).keys() - changed_before.keys():
            del self._progress.settings[name]  # `build` will change it again when the cell is loaded.
        if not self._progress.depth:
            self._gate_store()

    wrapped.makes_gates = True  # type: ignore[attr-defined]
    return wrapped


@arguments.register
class Cell(arguments.SavesArguments):
    """A recurrent cell: name its `gates` and `state_names`, and write the equations in `step`.

        class MinimalGatedUnit(kseq.Cell):
            gates = ("f", "c")

            def step(self, gate, state):
                (hidden,) = state
                forget = gate("f", hidden, ops.sigmoid)
                candidate = gate("c", forget * hidden, ops.tanh)
                return (forget * candidate + (1 - forget) * hidden,)

    The first state is the output. States are `units` wide, unless `state_sizes` maps a name to another
    width. A cell may own more weights and sub-layers, which it makes in `build`.

    The arguments that Keras's cells have mean the same here. Beyond those:

    Args:
        gate_bias_initializers: Maps a gate's name to an initializer that replaces `bias_initializer` there.
        chrono: The longest gap, in steps, that the state should bridge. The biases of the `retention_gates`
            start so that units forget over times spread from 1 step to that (Tallec and Ollivier, 2018).
        weight_dropout: The share of the gates' recurrent weights that training drops, with one mask for all
            rows and steps of a call (Merity et al., 2018).
    """

    gates: Sequence[str] = ()
    state_names: Sequence[str] = ("hidden",)
    state_sizes: Mapping[str, int] = {}
    # For `chrono`: 1 for a sigmoid gate that keeps the state when open, -1 for one that overwrites it.
    retention_gates: Mapping[str, int] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__init__.__module__.startswith("kseq.") and "__init__" in vars(cls):
            cls.__init__ = settings.noting_settings(cls.__init__)  # type: ignore[method-assign]
        if not hasattr(cls.build, "makes_gates"):
            cls.build = _then_make_gates(cls.build)  # type: ignore[method-assign]

    def __init__(
        self,
        units: int,
        *,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        gate_bias_initializers: Mapping[str, Any] | None = None,
        chrono: int | None = None,
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self._progress = _Progress()
        self.units = arguments.positive_integer("units", units)
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.recurrent_initializer = keras.initializers.get(recurrent_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.gate_bias_initializers = {
            gate: keras.initializers.get(value) for gate, value in (gate_bias_initializers or {}).items()
        }
        self.chrono = None if chrono is None else arguments.positive_integer("chrono", chrono)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.recurrent_regularizer = keras.regularizers.get(recurrent_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.recurrent_constraint = keras.constraints.get(recurrent_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.dropout = arguments.rate("dropout", dropout)
        self.recurrent_dropout = arguments.rate("recurrent_dropout", recurrent_dropout)
        self.weight_dropout = arguments.rate("weight_dropout", weight_dropout)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.input_dim: int | None = None
        # The layer sets these before it builds the cell: the shape of each constant.
        self.constant_shapes: Sequence[Shape] = ()

    def constructor_arguments(self) -> dict[str, Any]:
        given = super().constructor_arguments()
        if not type(self).__init__.__module__.startswith("kseq."):
            # A user's constructor may fix some options, or keep them in another form.
            return given | settings.changed(self)
        return given | {name: getattr(self, name) for name in sorted(option_names(type(self)))}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ENGINE_NAMES:
            raise AttributeError(f"kseq.Cell uses the name {name!r} itself. Give the attribute another.")
        super().__setattr__(name, value)

    def step(self, gate: Gate, state: State) -> State:
        """The next state, from the previous one. It must be pure: the backward pass replays it."""
        raise NotImplementedError(f"{type(self).__name__} must define `step(self, gate, state)`.")

    # Building.

    @_then_make_gates
    def build(self, input_shape: Shape) -> None:
        """Makes the gates' weights, for the halves that `step` turns out to use."""

    @property
    def state_dtype(self) -> str:
        """The dtype of the state and of all that `step` computes: never narrower than float32."""
        return precision.state_dtype(self.compute_dtype)

    def bias_starts(self) -> dict[str, Callable[..., Tensor]]:
        """The initializers of the gates whose biases do not start from `bias_initializer`."""
        if self.chrono is None:
            return dict(self.gate_bias_initializers)
        # With a bias of log(t), a sigmoid lets 1 / (1 + t) of the state go at each step.
        times = keras.initializers.RandomUniform(1, max(self.chrono - 1, 1), self.seed)
        return {
            gate: lambda shape, dtype, sign=sign: sign * ops.log(times(shape, dtype=dtype))
            for gate, sign in self.retention_gates.items()
        } | dict(self.gate_bias_initializers)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        return super().add_weight(*args, **{"dtype": self.state_dtype, "autocast": False, **kwargs})

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        return {"input_shape": (None, self.input_dim), "constant_shapes": tuple(self.constant_shapes)}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not self.built:
            self.constant_shapes = tuple(map(tuple, config["constant_shapes"]))
            self.build(config["input_shape"])

    def _features(self, input_shape: Shape, *_: Any) -> int:
        if len(input_shape) != 2 or not isinstance(input_shape[1], int):
            raise ValueError(
                f"{type(self).__name__} takes one frame of shape (batch, features), with a known number of "
                f"features. Received shape {tuple(input_shape)}."
            )
        if self.built and input_shape[1] != self.input_dim:
            raise ValueError(
                f"The cell {self.name!r} was built for {self.input_dim} features a step. Received "
                f"{input_shape[1]} features."
            )
        return input_shape[1]

    def _set_precision_of_parts(self) -> None:
        for layer in layers_in(self):
            if not isinstance(layer, Cell):
                precision.compute_in(layer, self.state_dtype)

    def _check_declarations(self) -> None:
        owner = type(self).__name__
        for attribute, names in ("gates", self.gates), ("state_names", self.state_names):
            if (isinstance(names, str) and len(names) > 1) or len(set(names)) != len(names):
                raise ValueError(
                    f"{owner}.{attribute} must be a tuple of distinct names. Received: {names!r}"
                )
        for attribute, names in (
            ("state_sizes", self.state_names),
            ("gate_bias_initializers", self.gates),
            ("retention_gates", self.gates),
        ):
            if unknown := set(getattr(self, attribute)) - set(names):
                raise ValueError(
                    f"`{attribute}` names {sorted(unknown)}, but {owner} has only {tuple(names)}."
                )
        if self.chrono is not None and not (self.retention_gates and self.use_bias):
            raise ValueError(
                f"`chrono` sets the biases of the gates that keep the state, and this {owner} has none. "
                "It needs `use_bias=True` and a cell that declares `retention_gates`, such as a GRU or LSTM."
            )

    def _gate_store(self) -> GateStore:
        progress = self._progress
        if progress.store is None:
            if self.input_dim is None:
                raise ValueError(f"The cell {self.name!r} has no weights yet. Call or build its layer first.")
            self._check_declarations()
            self.share_freezing()
            self._set_precision_of_parts()
            progress.layouts = {training: self._survey(training) for training in (False, True)}
            progress.store = self._make_store(list(progress.layouts.values()))
            for index, layer in enumerate(children(self)):
                show_to_checkpoints(self, layer, f"layer_{index}")
            for weight in self.weights:
                never_autocast(weight)  # Or Keras would narrow it inside a mixed-precision layer.
        return progress.store

    def _make_store(self, layouts: Sequence[Layout]) -> GateStore:
        assert self.input_dim is not None
        return GateStore(self, self.input_dim, layouts)

    def _survey(self, training: bool) -> Layout:
        def ones(*shape: int | None) -> Tensor:
            return ops.ones(
                (_SURVEY_ROWS, *(2 if size is None else size for size in shape)), self.state_dtype
            )

        constants = [ones(*shape[1:]) for shape in self.constant_shapes]
        gate = SurveyingGate(self.gates, self.units, ones(self.input_dim), constants, training)
        with keras.StatelessScope():  # An impure step changes nothing here; the engine then refuses it.
            state = self.step(gate, tuple(ones(width) for width in self.state_size))
        expected = [(_SURVEY_ROWS, width) for width in self.state_size]
        shapes = [tuple(getattr(s, "shape", ())) for s in state] if isinstance(state, tuple | list) else None
        if shapes != expected:
            received = (
                "something else" if shapes is None else f"shapes {shapes} for a batch of {_SURVEY_ROWS}"
            )
            raise ValueError(
                f"{type(self).__name__}.step must return a tuple with one tensor for each of the states "
                f"{tuple(self.state_names)}, of widths {self.state_size}. It returned {received}. "
                "Set `state_names` and `state_sizes` to match."
            )
        return gate.layout()

    # Weights.

    def get_gate_weights(self) -> dict[str, np.ndarray]:
        """The gates' weights as the textbook writes them.

        `W_u` has shape (units, state + features), with the state's columns first, and `b_u` has shape
        (units,). A gate with only one half has only that half's columns.
        """
        return self._gate_store().read()

    def set_gate_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets any of the weights that `get_gate_weights` gives, and leaves the others."""
        self._gate_store().write(weights)

    def set_weights(self, weights: Sequence[Any]) -> None:
        refuse_keras_weights(self, weights)
        super().set_weights(weights)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        try:
            super().load_own_variables(store)
        except ValueError as error:
            raise ValueError(f"{error}\n{_KERAS_WEIGHTS}") from error

    # For the engine and the exporters.

    def layout(self, training: bool) -> Layout:
        self._gate_store()
        return self._progress.layouts[training]

    def fused_weights(self, training: bool) -> GateWeights:
        weights = self._gate_store().fused(self.layout(training))
        if not (training and self.weight_dropout):
            return weights
        dropped = (
            matrix * self._dropout_mask(matrix.shape, self.weight_dropout) for matrix in weights.recurrent
        )
        return weights._replace(recurrent=tuple(dropped))

    @property
    def own_weights(self) -> list[keras.Variable]:
        """The weights that `step` reads for itself, as opposed to through `gate`."""
        gates = {id(variable) for variable in self._gate_store().variables}
        return [variable for variable in self.weights if id(variable) not in gates]

    @property
    def compiled(self) -> dict[Any, Any]:
        """A place for what the engine compiles from this cell, so that it is freed with the cell."""
        return self._progress.compiled

    def draw_dropout(self, batch: Tensor, training: bool) -> Dropout:
        def mask(width: int | None, rate: float) -> Tensor:
            return self._dropout_mask((batch, width), rate)

        groups = self.layout(training).groups
        return Dropout(
            mask(self.input_dim, self.dropout) if training and self.dropout else None,
            tuple(mask(group.width, self.recurrent_dropout) for group in groups)
            if training and self.recurrent_dropout
            else None,
        )

    def draw_noise(self, leading_shape: Sequence[Tensor], training: bool) -> dict[str, Tensor]:
        return {name: self._uniform((*leading_shape, width)) for name, width in self.layout(training).noise}

    def _dropout_mask(self, shape: Sequence[Tensor], rate: float) -> Tensor:
        return ops.cast(self._uniform(tuple(shape)) >= rate, self.state_dtype) / (1 - rate)

    def _uniform(self, shape: Sequence[Tensor]) -> Tensor:
        return keras.random.uniform(shape, dtype=self.state_dtype, seed=self.seed_generator)

    def input_halves(self, x: Tensor, weights: GateWeights, dropout: Tensor | None = None) -> Tensor | None:
        """The input halves of all gates, side by side, for any leading axes of `x`."""
        if weights.kernel is None:
            return None
        total = products.matmul(x if dropout is None else x * dropout, weights.kernel, self.compute_dtype)
        return total if weights.bias is None else total + weights.bias

    def make_gate(
        self,
        weights: GateWeights,
        inputs: Mapping[str, Tensor],
        *,
        x: Tensor | None = None,
        constants: Sequence[Tensor] = (),
        noise: Mapping[str, Tensor] | None = None,
        dropout: Sequence[Tensor] | None = None,
        training: bool = False,
        multiply: Callable[[int, Tensor], Sequence[Tensor]] | None = None,
    ) -> RunningGate:
        """The gate for one step, given each gate's input half.

        `multiply(group, operand)`, if given, replaces the recurrent products. It comes after dropout.
        """
        layout = self.layout(training)

        def recurrent_halves(index: int, operand: Tensor) -> Sequence[Tensor]:
            operand = operand if dropout is None else operand * dropout[index]
            if multiply:
                return multiply(index, operand)
            product = products.matmul(operand, weights.recurrent[index], self.compute_dtype)
            return products.split(product, len(layout.groups[index].gates))

        biases = products.by_gate(layout.recurrent_biases, weights.recurrent_bias)
        return RunningGate(layout, inputs, recurrent_halves, biases, noise or {}, x, constants, training)

    # Keras's cell protocol.

    @property
    def state_size(self) -> list[int]:
        return [self.state_sizes.get(name, self.units) for name in self.state_names]

    @property
    def output_size(self) -> int:
        return self.state_size[0]

    def get_initial_state(self, batch_size: Tensor = None) -> list[Tensor]:
        return [ops.zeros((batch_size, width), self.state_dtype) for width in self.state_size]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built and kwargs.get("constants") is not None:  # Keras shows `build` the input alone.
            self.constant_shapes = tuple(tuple(c.shape) for c in keras.tree.flatten(kwargs["constants"]))
        return super().__call__(*args, **kwargs)

    def call(
        self, inputs: Tensor, states: Any, training: bool = False, constants: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """One step: the output and the new states. On its own, a cell draws new dropout masks each step."""
        training, states = bool(training), keras.tree.flatten(states)
        self._features(inputs.shape)
        if len(states) != len(self.state_names):
            raise ValueError(
                f"The cell {self.name!r} has the states {tuple(self.state_names)}, but `states` has "
                f"{len(states)} tensor(s). Start from `cell.get_initial_state(batch_size)`."
            )
        x, batch = ops.cast(inputs, self.state_dtype), ops.shape(inputs)[0]
        weights, dropout = self.fused_weights(training), self.draw_dropout(batch, training)
        gate = self.make_gate(
            weights,
            products.by_gate(self.layout(training).inputs, self.input_halves(x, weights, dropout.input)),
            x=x,
            constants=[
                ops.cast(constant, self.state_dtype)
                for constant in keras.tree.flatten(constants)
                if constant is not None
            ],
            noise=self.draw_noise((batch,), training),
            dropout=dropout.operands,
            training=training,
        )
        new = self.step(gate, tuple(ops.cast(state, self.state_dtype) for state in states))
        carried = [ops.cast(value, state.dtype) for value, state in zip(new, states, strict=True)]
        return ops.cast(new[0], self.compute_dtype), carried


def refuse_keras_weights(layer: keras.layers.Layer, weights: Sequence[Any]) -> None:
    expected, given = [tuple(w.shape) for w in layer.weights], [tuple(np.shape(w)) for w in weights]
    if given != expected:
        found = f"has weights of shapes {expected}" if layer.built else "has no weights until it is built"
        raise ValueError(f"{layer.name!r} {found}. Received shapes {given}. {_KERAS_WEIGHTS}")
