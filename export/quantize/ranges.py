"""Runs a float network on carried state, to learn which values each of its tensors must hold."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.network import ir as networks
from kseq.export.network.ir import Grid, Network, Value
from kseq.export.network.lowering import COMPARISONS, MOVERS
from kseq.export.quantize.calibration import Runs
from kseq.export.runtime.runners import STATE_IN, STATE_OUT
from kseq.export.runtime.sessions import open_session

PRODUCTS = {"FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"}
BOUNDED = {"LOGISTIC": (0.0, 1.0), "SOFTMAX": (0.0, 1.0), "TANH": (-1.0, 1.0)}

# Beyond these inputs, by bits, the function's output moves by less than half a step.
_SATURATES = {"LOGISTIC": {8: 6.3, 16: 11.1}, "TANH": {8: 3.2, 16: 5.9}}
# Room for values that calibration did not meet. Sixteen bits can spare much more.
_HEADROOM = {8: 1.1, 16: 2.0}
# A state that only ever grows would take all of a tensor's precision. It saturates at so many times the
# range that it has within one sequence.
_STRETCH = 4.0
_LARGEST_GRAM = 2048
_STEP_DEPTH = 6  # How far back two tensors' histories must agree to be one tensor at two steps.


class Ranges:
    """The interval of each float tensor. Tensors that must share a scale, or a role in time, share one.

    Attributes:
        states: For the name of each state's input, that of its output.
        grams: For the weights of each FULLY_CONNECTED, the sum of xxᵀ over its inputs x, and their count.
    """

    def __init__(self, network: Network, runs: Runs) -> None:
        self._network = network
        self.states = _states(network)
        self.grams: dict[Value, tuple[np.ndarray, int]] = {}
        clips = _clips(network)
        self._groups = _group(network, clips)
        self._stateful = {self._groups[network.inputs[name]] for name in self.states}
        self._readers: dict[Value, set[str]] = defaultdict(set)
        self._bounds = {self._groups[tensor]: bounds for tensor, bounds in clips.items()}
        for operator in network.operators:
            for tensor in filter(self._groups.get, operator.inputs) if operator.name not in MOVERS else ():
                self._readers[self._groups[tensor]].add(operator.name)
            if operator.name in BOUNDED:
                self._bounds[self._groups[operator.outputs[0]]] = BOUNDED[operator.name]
        for tensor in filter(self._groups.get, network.outputs.values()):
            self._readers[self._groups[tensor]].add("output")
        self._own: dict[Value, tuple[float, float]] = {}
        self._intervals = self._measure(runs.sequences)
        for group, (low, high) in self._measure([runs.stream] if runs.stream else []).items():
            within = self._intervals[group]
            limit = _STRETCH * max(-within[0], within[1])
            self._intervals[group] = min(within[0], max(low, -limit)), max(within[1], min(high, limit))

    def readers(self, tensor: Value) -> set[str]:
        """The operators that compute with the tensor's values."""
        return self._readers[self._groups[tensor]] - {"output"}

    def interval(self, tensor: Value) -> tuple[float, float]:
        return self._intervals[self._groups[tensor]]

    def own_grid(self, tensor: Value) -> Grid:
        """For a result that can only have 8 bits, and would lose most of them to a wider group."""
        low, high = self._own[tensor]
        return grid_for(low * _HEADROOM[8], high * _HEADROOM[8], 8)

    def grid(self, tensor: Value, bits: int) -> Grid:
        if tensor.data is not None:
            return grid_for(tensor.data.min(initial=0), tensor.data.max(initial=0), bits)
        group = self._groups[tensor]
        (low, high), readers = self._intervals[group], self._readers[group]
        floor, ceiling = self._bounds.get(group, (np.inf, -np.inf))
        room = _HEADROOM[bits]
        # Where the model itself bounds a tensor, and calibration comes near the bounds, they are the range.
        bounded = floor <= low and high <= ceiling and ceiling - floor <= 8 * (high - low)
        low, high = (floor, ceiling) if bounded else (low * room, high * room)
        if readers and readers <= _SATURATES.keys() and group not in self._stateful:
            limit = max(_SATURATES[name][bits] for name in readers)
            low, high = max(low, -limit), min(high, limit)
        # A state's zero point is 0, so that cleared bytes are the initial state.
        return grid_for(low, high, bits, symmetric=group in self._stateful)

    def _measure(self, runs: Sequence[Arrays]) -> dict[Value, tuple[float, float]]:
        network = self._network
        watched = [tensor for tensor in self._groups if tensor.data is None]
        products: dict[Value, set[Value]] = defaultdict(set)
        for op in network.operators:
            if op.name == "FULLY_CONNECTED" and op.inputs[1].shape[1] <= _LARGEST_GRAM:
                products[op.inputs[0]].add(op.inputs[1])
        paddings = {
            self._groups.get(op.inputs[0]): op.inputs[1].data for op in network.operators if _tests_value(op)
        }
        intervals: dict[Value, tuple[float, float]] = {}
        for block in _watch(network, watched, runs):
            for tensor, values in zip(watched, block, strict=True):
                group = self._groups[tensor]
                if not np.isfinite(values).all():
                    raise ExportError(
                        "The model computes NaN or infinity on `calibration`, which no integer can hold."
                    )
                if group in paddings:  # A mask value such as -999 takes an end code, and none of the range.
                    values = values[values != paddings[group]]
                least, most = float(values.min(initial=0)), float(values.max(initial=0))
                for found, key in (intervals, group), (self._own, tensor):
                    low, high = found.get(key, (0.0, 0.0))
                    found[key] = min(low, least), max(high, most)
                for weights in products.get(tensor, ()) if group not in paddings else ():
                    rows = values.reshape(-1, weights.shape[1]).astype("float64")
                    gram, count = self.grams.get(weights, (0.0, 0))
                    self.grams[weights] = gram + rows.T @ rows, count + len(rows)
        return intervals


def grid_for(low: float, high: float, bits: int, symmetric: bool = False) -> Grid:
    """The finest grid that holds an interval around zero. TFLite's 16-bit grids are all symmetric."""
    low, high = (float(low), float(high)) if high - low > 1e-12 else (-1.0, 1.0)
    if symmetric or bits == 16:
        return Grid(bits, float(np.float32(max(-low, high) / (2 ** (bits - 1) - 1))))
    scale = float(np.float32((high - low) / 255))
    return Grid(8, scale, round(-128 - low / scale))


def _clips(network: Network) -> dict[Value, tuple[float, float]]:
    """The bounds of each MAXIMUM(MINIMUM(x, high), low)."""
    ceilings, found = {}, {}
    for op in network.operators:
        if op.name in ("MINIMUM", "MAXIMUM") and op.outputs[0].is_float and op.inputs[1].data is not None:
            if op.name == "MINIMUM":
                ceilings[op.outputs[0]] = float(op.inputs[1].data.max())
            elif op.inputs[0] in ceilings:
                found[op.outputs[0]] = min(float(op.inputs[1].data.min()), 0), max(ceilings[op.inputs[0]], 0)
    return found


def _states(network: Network) -> dict[str, str]:
    pairs = {name: STATE_OUT + name.removeprefix(STATE_IN) for name in network.inputs}
    return {before: after for before, after in pairs.items() if after in network.outputs}


def _tests_value(operator: Any) -> bool:
    return operator.name in ("EQUAL", "NOT_EQUAL") and np.size(operator.inputs[1].data) == 1


def _group(network: Network, clips: Container[Value]) -> dict[Value, Value]:
    """Maps each float tensor that is computed or given to one that stands for its group."""
    produced = (tensor for operator in network.operators for tensor in operator.outputs)
    parents = {tensor: tensor for tensor in (*network.inputs.values(), *produced) if tensor.is_float}

    def root(tensor: Value) -> Value:
        while parents[tensor] is not tensor:
            parents[tensor] = tensor = parents[parents[tensor]]
        return tensor

    # What is clipped on both sides starts afresh: its input may have any range.
    tied = [(*op.inputs, *op.outputs) for op in network.operators if op.name in MOVERS | COMPARISONS]
    tied = [tensors for tensors in tied if tensors[-1] not in clips]
    states = [(network.inputs[before], network.outputs[after]) for before, after in _states(network).items()]
    for tensors in (*states, *tied, *_same_at_each_step(network)):
        for a, b in itertools.pairwise(tensor for tensor in tensors if tensor in parents):
            parents[root(a)] = root(b)
    return {tensor: root(tensor) for tensor in parents}


def _same_at_each_step(network: Network) -> list[list[Value]]:
    """An unrolled step sees too few values to go by, so it pools them with the steps computed alike."""
    marks: dict[Value, int] = {}

    def mark(tensor: Any) -> int:
        return marks.get(tensor, id(tensor) if tensor is not None and tensor.is_float else 0)

    for depth in range(_STEP_DEPTH):
        earlier = {}
        for op in network.operators:
            history = [] if not depth else [mark(x) for x in op.inputs[op.name in PRODUCTS :]]
            for index, output in enumerate(op.outputs):
                earlier[output] = hash((op.name, index if op.name != "UNPACK" else 0, output.shape, *history))
        marks = earlier
    alike = defaultdict(list)
    for tensor, value in marks.items():
        alike[value].append(tensor)
    return list(alike.values())


def _watch(network: Network, tensors: Sequence[Value], runs: Sequence[Arrays]) -> Iterator[list[np.ndarray]]:
    """The values that `tensors` take, for many calls at a time."""
    outputs = network.outputs | {f"watched {index}": tensor for index, tensor in enumerate(tensors)}
    fed = {tensor: name for name, tensor in (*network.outputs.items(), *network.inputs.items())}
    outputs = {name: t for name, t in outputs.items() if name in network.outputs or t not in fed}
    names = [fed.get(tensor, f"watched {index}") for index, tensor in enumerate(tensors)]
    session = open_session(networks.write(dataclasses.replace(network, outputs=outputs)))
    states, timed = _states(network), network.metadata["timed"]

    def calls() -> Iterator[Arrays]:
        for run in runs:
            feed = {name: value.astype(network.inputs[name].dtype) for name, value in run.items()}
            rows = len(next(iter(feed.values())))
            state = {name: np.zeros((rows, *network.inputs[name].shape[1:]), "float32") for name in states}
            size = network.inputs[timed[0]].shape[1] if states else 0
            for t in range(0, feed[timed[0]].shape[1], size) if states else [0]:
                given = feed | state | {name: feed[name][:, t : t + size] for name in timed if states}
                results = session.run(given)
                state = {name: results[after] for name, after in states.items()}
                yield results | given

    remaining = calls()
    while block := list(itertools.islice(remaining, 256 if states else 1)):
        yield [np.concatenate([values[name] for values in block], axis=None) for name in names]
