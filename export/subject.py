"""The model under export: what it takes and gives, what it computes, and its trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import kseq
from kseq import engine
from kseq.chunking import Chunked, call_for_inference
from kseq.convert import twin_cell
from kseq.engine import plain
from kseq.engine.dispatch import Runner
from kseq.export import lowering
from kseq.export.errors import ExportError, as_export_error
from kseq.export.graph import Graph, freeze
from kseq.export.options import Options
from kseq.export.runners import STATE_IN, STATE_OUT
from kseq.model_inputs import ModelInputs, is_stateful
from kseq.ports import Arrays, Port, by_name, name_outputs
from kseq.redirect import defined, redirect
from kseq.rerouting import Rerouting, any_length, without_cudnn

MAX_BYTES = 2**31 - 2**24  # A flatbuffer or a protobuf holds 2 GB, and the graph needs some of that.


class Subject:
    """Tensors and arrays pass in dicts, under their names in the file.

    Attributes:
        inputs, outputs: The model's own, without the states.
        states: Those of a streaming model, under their bare names.
        timed: The inputs that have a time axis.
    """

    def __init__(self, model: Any, options: Options) -> None:
        self.original, self.streaming = model, options.streaming
        self.model = model.export_model(self.streaming) if hasattr(model, "export_model") else model
        _check_weights(self.model)
        self._random = np.random.default_rng(0)
        with as_export_error(), tf.device("CPU"), redirect(without_cudnn()):
            self._inputs = ModelInputs(self.model, options.example_inputs)
            self._cells = _twins(self.model)
            self._chunked = Chunked(self._inputs, self._cells) if self.streaming else None
        self.timed = self._chunked.timed if self._chunked else self._time_axes(options.length)
        self.inputs = self._inputs.ports
        if self.streaming or options.length:
            self.inputs = self._resized(self.inputs, None, options.length)
        self.batch = self.inputs[0].shape[0] if self.inputs[0].shape else None
        states = self._chunked.states if self._chunked else []
        self.states = [Port(state.name, (self.batch, state.shape[1]), "float32") for state in states]
        self._variables = [
            *self.model.variables,
            *(v for cell in self._cells.values() for v in cell.variables),
        ]
        self._nested_outputs: Any = None
        self._references: dict[Any, Any] = {}

    @property
    def length(self) -> int | None:
        """The number of steps that a call takes, if that is fixed."""
        return next((port.shape[1] for port in self.inputs if port.name in self.timed), None)

    @functools.cached_property
    def outputs(self) -> list[Port]:
        named = self._reference_for(self._reference_ports).structured_outputs
        return [Port(name, tuple(x.shape), _in_file(x).name) for name, x in named.items()]

    @property
    def sequence_outputs(self) -> Sequence[str]:
        """The outputs of a streaming model that have a frame for each frame."""
        return self._chunked.sequence_outputs if self._chunked else ()

    @property
    def metadata(self) -> dict[str, Any]:
        """What `load` needs beyond the signature, and what the model itself wants carried."""
        outputs = [port.name for port in self.outputs]
        return {
            "kseq": kseq.__version__,
            "outputs": outputs,
            "structure": self._nested_outputs,
            "timed": list(self.timed),
            "sequence_outputs": list(self.sequence_outputs),
            "may_be_empty": list(self.hook("export_empty_inputs", lambda: ())()),
            "model": self.hook("export_metadata", dict)(),
        }

    def hook(self, name: str, default: Any = None) -> Any:
        """A method by which a model speaks for itself."""
        return getattr(self.model, name, getattr(self.original, name, default))

    # Values.

    def draw(self, batch: int, length: int) -> Arrays:
        return self._inputs.draw(self._random, batch, length, self.timed)

    def named(self, given: Any) -> Arrays:
        """A batch in the model's own structure, with any number of rows and steps."""
        with as_export_error():
            values = by_name(self._inputs.names, given)
            ports = [port.resized(0, None) for port in self._resized(self.inputs, None, None)]
            return {port.name: port.checked(values[port.name]) for port in ports}

    def reference(self, inputs: Arrays, noise: float = 0.0) -> Arrays:
        """What the model as given computes, from its initial state. `noise` disturbs each weight by that share."""
        rows = len(next(iter(inputs.values()))) if self.batch else None
        if rows != self.batch:  # A stateful model takes its own batch size and no other.
            assert rows and self.batch
            groups = [
                self.reference(
                    {k: v.take(range(i, i + self.batch), 0, mode="wrap") for k, v in inputs.items()}
                )
                for i in range(0, rows, self.batch)
            ]
            return {name: np.concatenate([group[name] for group in groups])[:rows] for name in groups[0]}
        values = list(self._values)
        if noise:
            values = [
                (v * (1 + noise * self._random.standard_normal(v.shape))).astype(v.dtype)
                if v.dtype.kind == "f"
                else v
                for v in values
            ]
        with as_export_error(f"The model {self.model.name!r} failed on the inputs that verify it: "):
            ports = self._reference_ports
            if self._unrolls:
                ports = [port._replace(shape=inputs[port.name].shape) for port in ports]
            with tf.device("CPU"):
                outputs = self._reference_for(ports)([inputs[port.name] for port in ports], values)
        return _arrays(outputs)

    def advance(self, inputs: Arrays, state: Arrays | None = None) -> tuple[Arrays, Arrays]:
        """One chunk of a streaming model, as Keras computes it."""
        if state is None:
            rows = len(next(iter(inputs.values())))
            state = {port.name: np.zeros((rows, port.shape[1] or 0), port.dtype) for port in self.states}
        with tf.device("CPU"):
            outputs, after = self._advance(inputs, state)
        return _arrays(outputs), _arrays(after)

    # Tracing.

    def trace(
        self,
        runner: Runner,
        batch: int | None = None,
        length: int | None = None,
        around: Callable[..., Any] | None = None,
    ) -> Graph:
        """The graph of the file, in which `runner` takes every cell over time.

        `around(call, tensors)`, if given, stands between the file's inputs and `call(runner, tensors)`.
        """
        ports = self._resized(self.inputs, batch, length or self.length, self.streaming or length is not None)
        ports += [
            port._replace(name=STATE_IN + port.name).resized(0, batch or self.batch) for port in self.states
        ]
        if len({port.name for port in ports}) < len(ports):
            raise ExportError(f"Two of the inputs {[port.name for port in ports]} share a name. Rename one.")

        def function(tensors: Mapping[str, Any]) -> dict[str, Any]:
            with redirect(lowering.replacements()):
                return around(self._rerouted, tensors) if around else self._rerouted(runner, tensors)

        with as_export_error(f"The model {self.model.name!r} could not be traced: "):
            self.outputs  # noqa: B018 (What the engine learns of each cell, it learns in the model's own dtype.)
            return freeze(function, ports)

    def _rerouted(self, runner: Runner, tensors: Mapping[str, Any]) -> dict[str, Any]:
        with self._scope(runner, [tf.constant(value) for value in self._values_in_file], in_float32=True):
            if self._chunked:
                outputs, state = self._chunked(
                    tensors, {p.name: tensors[STATE_IN + p.name] for p in self.states}
                )
            else:
                with redirect(Rerouting(self._cells).replacements()):
                    outputs, state = call_for_inference(self.model, self._inputs.packed(tensors)), {}
        named = name_outputs(outputs) | {STATE_OUT + name: value for name, value in state.items()}
        return {name: tf.cast(value, _in_file(value)) for name, value in named.items()}

    @functools.cached_property
    def _advance(self) -> Any:
        def advance(inputs: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Any, Any]:
            named = self._rerouted(plain.run, {**inputs, **{STATE_IN + k: v for k, v in state.items()}})
            after = {port.name: named.pop(STATE_OUT + port.name) for port in self.states}
            return named, after

        specs = [
            {port.name: tf.TensorSpec(port.resized(0, None).shape, port.dtype) for port in ports}
            for ports in (self._resized(self.inputs, None, None), self.states)
        ]
        return tf.function(advance, autograph=False).get_concrete_function(*specs)

    def _reference_for(self, ports: Sequence[Port]) -> Any:
        # Half precision is a way to train. The file computes in float32, and is held to the same model in float32.
        narrow = any(x.compute_dtype in ("float16", "bfloat16") for x in self.model._flatten_layers())

        def reference(inputs: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
            tensors = {port.name: value for port, value in zip(ports, inputs, strict=True)}
            with self._scope(plain.run, values, narrow), redirect(without_cudnn() | any_length()):
                outputs = call_for_inference(self.model, self._inputs.packed(tensors))
            nested = keras.tree.is_nested(outputs)
            self._nested_outputs = "dict" if isinstance(outputs, Mapping) else "list" if nested else "array"
            return name_outputs(outputs)

        if tuple(ports) not in self._references:
            specs = [tf.TensorSpec(port.shape, port.dtype) for port in ports]
            with tf.device("CPU"):
                self._references[tuple(ports)] = tf.function(
                    reference, autograph=False
                ).get_concrete_function(
                    specs, [tf.TensorSpec(value.shape, value.dtype) for value in self._values]
                )
        return self._references[tuple(ports)]

    @property
    def _unrolls(self) -> bool:
        """Whether the model's own call needs to know the length."""
        layers = self.model._flatten_layers()
        return any(getattr(x, "unroll", False) or isinstance(x, keras.layers.TimeDistributed) for x in layers)

    @property
    def _reference_ports(self) -> list[Port]:
        if self._unrolls:
            return self._resized(self.inputs, None, self.length or 7)
        return self._resized(self.inputs, None, None) if self.streaming else self._inputs.ports

    @contextlib.contextmanager
    def _scope(self, runner: Runner, values: Sequence[Any], in_float32: bool) -> Iterator[None]:
        """Variables read as `values`, and what is assigned to them is thrown away."""

        def widened(original: Any, owner: Any) -> Any:
            dtype = original(owner)
            return "float32" if dtype in ("float16", "bfloat16", "float64") else dtype

        properties = [(keras.DTypePolicy, "compute_dtype"), (keras.DTypePolicy, "variable_dtype")]
        properties.append(defined(keras.Variable, "dtype"))
        with redirect(dict.fromkeys(properties if in_float32 else (), widened)), engine.override(runner):
            scope = keras.StatelessScope(
                zip(self._variables, values, strict=True), initialize_variables=False
            )
            with scope:
                yield

    @functools.cached_property
    def _values(self) -> list[np.ndarray]:
        with keras.StatelessScope() as scope:
            if is_stateful(self.model):
                kseq.reset_states(self.model)
        current = [scope.state_mapping.get(id(variable), variable) for variable in self._variables]
        return [np.asarray(keras.ops.convert_to_numpy(value)) for value in current]

    @functools.cached_property
    def _values_in_file(self) -> list[np.ndarray]:
        return [value.astype(_in_file(value).name, copy=False) for value in self._values]

    # Shapes.

    def _time_axes(self, length: int | None) -> Sequence[str]:
        free = [port.name for port in self._inputs.ports if len(port.shape) > 1 and port.shape[1] is None]
        timed = free or next(self._inputs.time_axes(), ())
        fixed = {port.shape[1] for port in self._inputs.ports if port.name in timed}
        if length and not free and fixed != {length}:
            raise ExportError(
                f"`length` is {length}, but the inputs of {self.model.name!r} have fixed shapes: "
                f"{', '.join(map(str, self._inputs.ports))}. Leave `length` out, or give the model `None` for time."
            )
        return timed if free or len(fixed) == 1 else ()

    def _resized(
        self, ports: Sequence[Port], batch: int | None, length: int | None, timed: bool = True
    ) -> list[Port]:
        ports = [port.resized(1, length) if timed and port.name in self.timed else port for port in ports]
        return [port.resized(0, batch) if batch else port for port in ports]


def _in_file(value: Any) -> Any:
    dtype = tf.as_dtype(value.dtype)
    return tf.float32 if dtype.is_floating else dtype


def _arrays(tensors: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(value, _in_file(value).name) for name, value in tensors.items()}


def _twins(model: Any) -> dict[int, kseq.Cell]:
    stock = [
        layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN) and layer.built
    ]
    twins = {
        id(layer): layer.cell if isinstance(layer.cell, kseq.Cell) else twin_cell(layer.cell)
        for layer in stock
    }
    return {key: cell for key, cell in twins.items() if cell is not None}


def _check_weights(model: Any) -> None:
    if not model.built and not model.weights:
        raise ExportError(
            f"The model {model.name!r} is not built, so it has no weights to export. Train it or call it first."
        )
    size = sum(4 * int(np.prod(weight.shape)) for weight in model.weights)
    if size > MAX_BYTES:
        raise ExportError(
            f"The weights of {model.name!r} take {size / 2**30:.2f} GB in float32, and a TFLite or ONNX file holds at "
            "most 2 GB. Export the model in parts, or make it smaller."
        )
    for weight in model.weights:
        if "float" in weight.dtype and not np.isfinite(keras.ops.convert_to_numpy(weight)).all():
            raise ExportError(
                f"The weight {weight.path!r} holds NaN or infinity, as happens when training diverges. Go back to "
                "an earlier checkpoint, or train with a lower learning rate or `clipnorm`."
            )
