"""The model under export: what it takes and gives, and its trace."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import kseq
from kseq.base.ports import Arrays, Port, by_name, name_outputs
from kseq.base.walking import any_layer_has, call_for_inference
from kseq.convert import twin_cell
from kseq.engine.dispatch import JobRunner
from kseq.export.errors import ExportError, as_export_error
from kseq.export.options import Options
from kseq.export.runtime.runners import STATE_IN, STATE_OUT
from kseq.export.trace import substitutes
from kseq.export.trace.graph import Graph, dtype_in_file, freeze
from kseq.export.trace.reference import Reference, layer_outputs
from kseq.export.trace.weights import check_weights, initial_values, running_on, variables_of
from kseq.private.keras import layers_in, without_cudnn
from kseq.private.patching import redirect
from kseq.streaming.chunking import Chunked
from kseq.streaming.hooks import HasMetadata, HasStandIn, TakesEmptyInputs
from kseq.streaming.inputs import ModelInputs
from kseq.streaming.rerouting import Rerouting
from kseq.streaming.watching import watching


class Probe(NamedTuple):
    """Asks for a file whose outputs are these of `Reference.by_layer`."""

    outputs: Sequence[str]
    carries_state: bool  # If not, the state passes through, and the file holds no later layer.


class Subject:
    """Tensors and arrays pass in dicts, under their names in the file. Only `trace` needs TensorFlow.

    Attributes:
        given, model: What the user passed, and what is exported for it.
        inputs: The file's, without the states.
        states: Those of a streaming model, under their bare names.
        timed: The inputs that have a time axis.
        batch, length: The rows and the steps that a call takes, where that is fixed.
        window: The length that the model itself declares, if it does.
        sequence_outputs: The outputs of a streaming model that have a frame for each frame.
        reference: Gives what the model itself computes for whole sequences.
    """

    def __init__(self, model: Any, options: Options, names: Sequence[str] = ()) -> None:
        self.given, self.options, self.streaming = model, options, bool(options.streaming)
        self.probe: Probe | None = None
        with as_export_error(), tf.device("CPU"), redirect(without_cudnn()):
            self.model = model.export_model(self.streaming) if isinstance(model, HasStandIn) else model
            check_weights(self.model)
            self._inputs = ModelInputs(self.model, options.example_inputs, names)
            self._cells = _twins(self.model)
            self._chunked = Chunked(self._inputs, self._cells) if self.streaming else None
        self.timed = self._chunked.timed if self._chunked else self._inputs.likely_timed()
        self.sequence_outputs = self._chunked.sequence_outputs if self._chunked else []
        self._ports = self._inputs.ports
        if any_layer_has(self.model, "stateful") and self._ports[0].shape[0] != 1:
            self._ports = [port.resized(0, None) for port in self._ports]  # That was the batch of training.
        has_length = self.streaming or options.length
        self.inputs = self._with_length(options.length) if has_length else self._ports
        self.window = next((port.shape[1] for port in self._ports if port.name in self.timed), None)
        self.batch = self.inputs[0].shape[0]
        self.length = next((port.shape[1] for port in self.inputs if port.name in self.timed), None)
        states = self._chunked.states if self._chunked else []
        self.states = [Port(state.name, (self.batch, state.shape[1]), "float32") for state in states]
        self.examples, self.signals, self.packed = (
            self._inputs.examples,
            self._inputs.signals,
            self._inputs.packed,
        )
        self.placeholders = self._inputs.placeholders
        self.padding = self._inputs.blank("float32")
        self.reference = Reference(self._inputs)
        self._variables = [
            *variables_of(self.model),
            *(v for cell in self._cells.values() for v in cell.variables),
        ]
        self._values = initial_values(self.model, self._variables)
        self._random = np.random.default_rng(0)
        self._structure = "array"

    def probed(self, probe: Probe | None) -> "Subject":
        other = copy.copy(self)
        other.probe, other.sequence_outputs = probe, [] if probe else self.sequence_outputs
        return other

    @property
    def metadata(self) -> dict[str, Any]:
        """What `load` needs beyond the signature, and what the model wants carried. Known once traced."""
        empty, stored = self.speaker(TakesEmptyInputs), self.speaker(HasMetadata)
        return {
            "kseq": kseq.__version__,
            "structure": self._structure,
            "timed": list(self.timed),
            "sequence_outputs": list(self.sequence_outputs),
            "may_be_empty": list(empty.export_empty_inputs()) if empty else [],
            "model": stored.export_metadata() if stored else {},
        }

    def speaker(self, hook: type) -> Any:
        """The model that is exported, or else the one that it stands in for, if either has this hook."""
        return next((model for model in (self.model, self.given) if isinstance(model, hook)), None)

    def draw(self, batch: int, length: int, scale: float = 1.0) -> Arrays:
        return self._inputs.draw(self._random, batch, length, self.timed, scale)

    def named(self, given: Any) -> Arrays:
        """A batch in the model's own structure, with any number of rows and steps."""
        with as_export_error():
            values = by_name(self._inputs.names, given)
            return {p.name: p.resized(0, None).checked(values[p.name]) for p in self._with_length(None)}

    def trace(
        self,
        runner: JobRunner,
        batch: int | None = None,
        length: int | None = None,
        around: Callable[..., Any] | None = None,
    ) -> Graph:
        """The graph of the file, in which `runner` takes every cell over time.

        `around(call, tensors)`, if given, stands between the file's inputs and `call(tensors)`.
        """
        ports = [*(self._with_length(length) if length else self.inputs), *self._state_inputs]
        ports = [port.resized(0, batch) if batch else port for port in ports]
        if len({port.name for port in ports}) < len(ports):
            raise ExportError(f"Two of the inputs {[port.name for port in ports]} share a name. Rename one.")
        call = functools.partial(self._call, runner)
        with (
            as_export_error(f"The model {self.model.name!r} could not be traced: "),
            redirect(substitutes.REPLACEMENTS),
        ):
            return freeze(functools.partial(around, call) if around else call, ports)

    def _call(self, runner: JobRunner, tensors: Mapping[str, Any]) -> dict[str, Any]:
        values = [tf.constant(value.astype(dtype_in_file(value), copy=False)) for value in self._values]
        with running_on(self._variables, values, runner), watching(self.model) as calls:
            if self._chunked:
                outputs, state = self._chunked(
                    tensors, {p.name: tensors[STATE_IN + p.name] for p in self.states}
                )
            else:
                with redirect(Rerouting(self._cells).replacements()):
                    outputs, state = call_for_inference(self.model, self._inputs.packed(tensors)), {}
        if self.probe:
            seen = layer_outputs(calls)
            outputs = {name: seen[name] for name in self.probe.outputs if name in seen}
            state = state if self.probe.carries_state else {name: tensors[STATE_IN + name] for name in state}
        if keras.tree.is_nested(outputs):
            self._structure = "dict" if isinstance(outputs, Mapping) else "list"
        named = name_outputs(outputs) | {STATE_OUT + name: value for name, value in state.items()}
        return {name: tf.cast(value, dtype_in_file(value)) for name, value in named.items()}

    @property
    def _state_inputs(self) -> list[Port]:
        return [port._replace(name=STATE_IN + port.name) for port in self.states]

    def _with_length(self, length: int | None) -> list[Port]:
        return [port.resized(1, length) if port.name in self.timed else port for port in self._ports]


Build = Callable[[Subject], bytes]  # Makes a file


def _twins(model: Any) -> dict[int, kseq.Cell]:
    """For each Keras layer's id, the kseq cell that computes what its own does, if there is one."""
    stock = [layer for layer in layers_in(model, keras.layers.RNN) if layer.built]
    twins = {id(layer): twin_cell(layer.cell) for layer in stock if not isinstance(layer.cell, kseq.Cell)}
    return {key: cell for key, cell in twins.items() if cell is not None}
