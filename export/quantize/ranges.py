"""The grid of each tensor of a network, from the values that it was seen to take."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Container
from typing import Any

import numpy as np

from kseq.export.network.ir import Grid, Network, Operator, Value
from kseq.export.network.lowering import COMPARISONS, MOVERS
from kseq.export.quantize.observing import Observations, states_of

PRODUCTS = {"FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"}
BOUNDED = {"LOGISTIC": (0.0, 1.0), "SOFTMAX": (0.0, 1.0), "TANH": (-1.0, 1.0)}

# Beyond these inputs, by bits, the function's output moves by less than half a step.
_SATURATES = {"LOGISTIC": {8: 6.3, 16: 11.1}, "TANH": {8: 3.2, 16: 5.9}}
# Room for values that calibration did not meet. Sixteen bits can spare much more.
_HEADROOM = {8: 1.1, 16: 2.0}
_FEW_VALUES, _ENOUGH_VALUES = 100, 30_000
_STEP_DEPTH = 6  # How far back two tensors' histories must agree to be one tensor at two steps.


class Ranges:
    """The interval of each float tensor. Tensors that must share a scale, or a role in time, share one.

    The `floats` are operators that stay in float, and so tie nothing.
    """

    def __init__(self, network: Network, observed: Observations, floats: Container[Operator]) -> None:
        seen = observed.intervals
        clips = _clips(network)
        self._own, self._groups = seen, _group(network, clips, floats)
        self._stateful = {self._groups[network.inputs[name]] for name in states_of(network)}
        self._readers: dict[Value, set[str]] = defaultdict(set)
        self._bounds = {self._groups[tensor]: bounds for tensor, bounds in clips.items()}
        for operator in network.operators:
            computes = operator.name not in MOVERS or operator in floats
            for tensor in filter(self._groups.get, operator.inputs) if computes else ():
                self._readers[self._groups[tensor]].add(operator.name)
            if operator.name in BOUNDED:
                self._bounds[self._groups[operator.outputs[0]]] = BOUNDED[operator.name]
        for tensor in filter(self._groups.get, network.outputs.values()):
            self._readers[self._groups[tensor]].add("output")
        sigmoids = [op for op in network.operators if op.name == "LOGISTIC"]
        last = {
            self._groups.get(op.inputs[0])
            for op in sigmoids
            if self._readers[self._groups[op.outputs[0]]] == {"output"}
        }
        self._scores = {
            group for group in last - self._stateful if group and self._readers[group] == {"LOGISTIC"}
        }
        self._probabilities = {
            self._groups[op.outputs[0]] for op in sigmoids if self._groups.get(op.inputs[0]) in self._scores
        }
        self._intervals: dict[Value, tuple[float, float]] = {}
        self._counts: Counter[Value] = Counter()
        for tensor, (least, most) in seen.items():
            self._counts[self._groups[tensor]] += observed.counts[tensor]
            low, high = self._intervals.get(self._groups[tensor], (0.0, 0.0))
            self._intervals[self._groups[tensor]] = min(low, least), max(high, most)

    def readers(self, tensor: Value) -> set[str]:
        """The operators that compute with the tensor's values."""
        return self._readers[self._groups[tensor]] - {"output"}

    def interval(self, tensor: Value) -> tuple[float, float]:
        return self._intervals[self._groups[tensor]]

    def own_grid(self, tensor: Value, bits: int = 8) -> Grid:
        """For a result with few bits, which would lose most of them to a wider group."""
        low, high = self._own[tensor]
        return grid_for(low * self._room(tensor, bits), high * self._room(tensor, bits), bits)

    def _room(self, tensor: Value, bits: int) -> float:
        """The largest of n normal values grows as sqrt(log n), so a few values understate the range."""
        count = max(self._counts[self._groups[tensor]], 4)
        return max(_HEADROOM[bits], math.sqrt(math.log(_ENOUGH_VALUES) / math.log(count)))

    def port_grid(self, tensor: Value, bits: int) -> Grid:
        own, shared = self.own_grid(tensor, bits), self.grid(tensor, bits)
        may_narrow = bits == 8 and self._groups[tensor] not in self._probabilities
        return own if may_narrow and own.scale < shared.scale / 2 else shared

    def grid(self, tensor: Value, bits: int, symmetric: bool = False) -> Grid:
        if tensor.data is not None:
            return grid_for(tensor.data.min(initial=0), tensor.data.max(initial=0), bits)
        group = self._groups[tensor]
        (low, high), readers = self._intervals[group], self._readers[group]
        floor, ceiling = self._bounds.get(group, (np.inf, -np.inf))
        room = self._room(tensor, bits)
        # Where the model itself bounds a tensor, and calibration comes near the bounds, they are the range.
        bounded = floor <= low and high <= ceiling and ceiling - floor <= 8 * (high - low)
        low, high = (floor, ceiling) if bounded else (low * room, high * room)
        if not bounded and self._counts[group] < _FEW_VALUES:  # They may have fallen on one side by chance.
            low, high = min(low, -high), max(high, -low)
        if group in self._scores:  # Calibration may lack the rare event for which this must pass 0.
            low, high = -np.inf, np.inf
        if group in self._probabilities:  # And for which this must pass a half.
            high = max(high, 1.0)
        if readers and readers <= _SATURATES.keys() and group not in self._stateful:
            limit = max(_SATURATES[name][bits] for name in readers)
            low, high = max(low, -limit), min(high, limit)
        # A state's zero point is 0, so that cleared bytes are the initial state.
        return grid_for(low, high, bits, symmetric or group in self._stateful)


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


def _group(network: Network, clips: Container[Value], floats: Container[Operator]) -> dict[Value, Value]:
    """Maps each float tensor that is computed or given to one that stands for its group."""
    produced = (tensor for operator in network.operators for tensor in operator.outputs)
    parents = {tensor: tensor for tensor in (*network.inputs.values(), *produced) if tensor.is_float}

    def root(tensor: Value) -> Value:
        while parents[tensor] is not tensor:
            parents[tensor] = tensor = parents[parents[tensor]]
        return tensor

    # What is clipped on both sides starts afresh: its input may have any range.
    tying = MOVERS | COMPARISONS
    tied = [(*op.inputs, *op.outputs) for op in network.operators if op.name in tying and op not in floats]
    tied = [tensors for tensors in tied if tensors[-1] not in clips]
    states = [
        (network.inputs[before], network.outputs[after]) for before, after in states_of(network).items()
    ]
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
