"""The model under export: what it takes and gives, and its trace."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import kseq
from kseq.base.ports import STATE_IN, STATE_OUT, Arrays, Port, by_name, name_outputs
from kseq.base.walking import any_layer_has, call_for_inference
from kseq.convert import twin_cell
from kseq.engine.dispatch import JobRunner
from kseq.export.errors import ExportError, as_export_error
from kseq.export.options import Options
from kseq.export.trace import substitutes
from kseq.export.trace.graph import Graph, dtype_in_file, freeze
from kseq.export.trace.reference import Reference
from kseq.export.trace.weights import check_weights, initial_values, running_on, variables_of
from kseq.private.keras import all_in_float32, layers_in, without_cudnn
from kseq.private.patching import redirect
from kseq.streaming.errors import CannotStream
from kseq.streaming.hooks import HasMetadata, HasStandIn, TakesEmptyInputs
from kseq.streaming.inputs import ModelInputs
from kseq.streaming.rerouting import Rerouting
from kseq.streaming.timing.analysis import analyse
from kseq.streaming.timing.plan import Chunked
from kseq.streaming.watching import layer_outputs, watching


class Subject:
    """Tensors and arrays pass in dicts, under their names in the file. Only `trace` needs TensorFlow.

    Attributes:
        given, model: What the user passed, and what is exported for it.
        inputs: The file's, without the states.
        timed: The inputs that have a time axis.
        batch, length: The rows and the steps that a call takes, where that is fixed.
        window: The length that the model itself declares, if it does.
        chunked: The streaming form of the model, if it is to stream.
        block: The input frames to one step of a streaming model. It is 1 for any other.
        probe: If there are any, the file's outputs are these of `Reference.by_layer`.
        reference: Gives what the model itself computes for whole sequences.
    """

    def __init__(self, model: Any, options: Options, names: Sequence[str] = ()) -> None:
        self.given, self.options, self.streaming = model, options, bool(options.streaming)
        self.probe: Sequence[str] = ()
        with as_export_error(), tf.device("CPU"), redirect(without_cudnn()):
            self.model = model.export_model(self.streaming) if isinstance(model, HasStandIn) else model
            check_weights(self.model)
            self._inputs = ModelInputs(self.model, options.example_inputs, names)
            self._cells = _twins(self.model)
            self.chunked = self._analysed()
            self.block = self.chunked.block if self.chunked else 1
            if (options.length or 0) % self.block:
                raise CannotStream(
                    f"The model {self.model.name!r} streams in blocks of {self.block} frames, so `length` "
                    f"must be a multiple of that. Received: length={options.length}."
                )
        self.timed = self.chunked.timed if self.chunked else self._inputs.likely_timed()
        self._ports = self._inputs.ports
        is_tied = self.chunked and self.chunked.only_batch
        if any_layer_has(self.model, "stateful") and self._ports[0].shape[0] != 1 and not is_tied:
            self._ports = [port.resized(0, None) for port in self._ports]  # That was the batch of training.
        has_length = self.streaming or options.length
        self.inputs = self._with_length(options.length) if has_length else self._ports
        self.window = next((port.shape[1] for port in self._ports if port.name in self.timed), None)
        self.batch = self.inputs[0].shape[0]
        self.length = next((port.shape[1] for port in self.inputs if port.name in self.timed), None)
        self.examples, self.signals, self.packed = (
            self._inputs.examples,
            self._inputs.signals,
            self._inputs.packed,
        )
        self.placeholders = self._inputs.placeholders
        self.padding = self._inputs.blank("float32")
        self.reference = Reference(self._inputs, self.chunked, self.call_frames)
        self._variables = [
            *variables_of(self.model),
            *(v for cell in self._cells.values() for v in cell.variables),
        ]
        self._values = initial_values(self.model, self._variables)
        self._random = np.random.default_rng(0)
        self._structure = "array"

    def probed(self, probe: Sequence[str]) -> "Subject":
        other = copy.copy(self)
        if probe:
            other.probe = probe
            with as_export_error():
                other.chunked = other._analysed()
        return other

    def _analysed(self) -> Chunked | None:
        if not self.streaming:
            return None
        is_traced_here = keras.backend.backend() == "tensorflow"
        with redirect({**all_in_float32(), **(substitutes.REPLACEMENTS if is_traced_here else {})}):
            return analyse(self._inputs, self._cells, self.probe)

    @property
    def sequence_outputs(self) -> list[str]:
        """The outputs of a streaming model that have a time axis."""
        return list(self.chunked.paces) if self.chunked else []

    @property
    def call_frames(self) -> int:
        """The fewest frames that the file takes."""
        return self.length or self.block

    def fitting(self, length: int) -> int:
        """A length of about so many frames on which a streaming file and the model can be compared."""
        assert self.chunked
        if only := self.chunked.only_length:
            return max(only - only % self.call_frames, self.call_frames)
        length = max(length, self.chunked.lead + self.block)
        return length + -length % self.call_frames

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
            **(_pacing(self.chunked) if self.chunked else {}),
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
        has_shortcut: bool = False,
    ) -> Graph:
        """The graph of the file, in which `runner` takes every cell over time.

        A streaming file of free length that `has_shortcut` takes its usual call with no bookkeeping.
        """
        ports = [*(self._with_length(length) if length else self.inputs), *self._state_inputs]
        ports = [port.resized(0, batch) if batch else port for port in ports]
        if len({port.name for port in ports}) < len(ports):
            raise ExportError(f"Two of the inputs {[port.name for port in ports]} share a name. Rename one.")
        call = functools.partial(self._with_shortcut if has_shortcut else self._call, runner)
        with (
            as_export_error(f"The model {self.model.name!r} could not be traced: "),
            redirect(substitutes.REPLACEMENTS),
        ):
            return freeze(call, ports)

    def _with_shortcut(self, runner: JobRunner, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """It always computes one block of a warm stream, and starts over if the call was another.

        TFLite plans the memory of an `IF`'s branch at every call, which would cost more than a small block.
        """
        assert self.chunked
        block = {name: tf.gather(tensors[name], list(range(self.block)), axis=1) for name in self.timed}
        usual = self._call(runner, {**tensors, **block}, is_warm=True)
        is_other = tf.shape(tensors[self.timed[0]])[1] > self.block
        if self.chunked.warms_up:
            is_other |= ~self.chunked.is_warm(self._state_in(tensors))
        outputs = tf.cond(is_other, lambda: self._call(runner, tensors), lambda: usual)
        return {name: outputs[name] for name in usual}

    def _state_in(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {port.name.removeprefix(STATE_IN): tensors[port.name] for port in self._state_inputs}

    def _call(self, runner: JobRunner, tensors: Mapping[str, Any], is_warm: bool = False) -> dict[str, Any]:
        values = [tf.constant(value.astype(dtype_in_file(value), copy=False)) for value in self._values]
        with running_on(self._variables, values, runner):
            if self.chunked:
                outputs, state = self.chunked(tensors, self._state_in(tensors), is_warm)
            else:
                with redirect(Rerouting(self._cells).replacements()), watching(self.model) as calls:
                    outputs, state = call_for_inference(self.model, self._inputs.packed(tensors)), {}
                if self.probe:
                    outputs = {name: x for name, x in layer_outputs(calls).items() if name in self.probe}
        if keras.tree.is_nested(outputs):
            self._structure = "dict" if isinstance(outputs, Mapping) else "list"
        named = name_outputs(outputs) | {STATE_OUT + name: value for name, value in state.items()}
        return {name: tf.cast(value, dtype_in_file(value)) for name, value in named.items()}

    @property
    def _state_inputs(self) -> list[Port]:
        states = self.chunked.states if self.chunked else []
        return [Port(STATE_IN + state.name, (self.batch, state.shape[1]), "float32") for state in states]

    def _with_length(self, length: int | None) -> list[Port]:
        return [port.resized(1, length) if port.name in self.timed else port for port in self._ports]


Build = Callable[[Subject], bytes]  # Makes a file


def _pacing(chunked: Chunked) -> dict[str, Any]:
    return {
        "block": chunked.block,
        "lead": chunked.lead,
        "rates": {name: pace.rate.as_integer_ratio() for name, pace in chunked.paces.items()},
        "delays": {name: pace.delay for name, pace in chunked.paces.items()},
    }


def _twins(model: Any) -> dict[int, kseq.Cell]:
    """For each Keras layer's id, the kseq cell that computes what its own does, if there is one."""
    stock = [layer for layer in layers_in(model, keras.layers.RNN) if layer.built]
    twins = {id(layer): twin_cell(layer.cell) for layer in stock if not isinstance(layer.cell, kseq.Cell)}
    return {key: cell for key, cell in twins.items() if cell is not None}
