"""Runs a float network on all the calibration data, on carried state, to see what its tensors hold."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kseq.base.ports import STATE_IN, Arrays, wrapped_rows
from kseq.export.errors import ExportError
from kseq.export.network import ir
from kseq.export.network.ir import Network, Operator, Value, constant, options
from kseq.export.quantize.calibration import Calibration, rows
from kseq.export.runtime.runners import state_pairs
from kseq.export.runtime.sessions import open_session
from kseq.export.runtime.worker import isolated

# A state that only ever grows would take all of a tensor's precision. It saturates at so many times the
# range that it has within one sequence, unless that would change the outputs.
_STRETCH, _HARMLESS = 4.0, 0.1
_NEVER_LEVEL, _DOUBLED = {"DIV", "FLOOR_DIV", "FLOOR_MOD", "FLOOR", "SIN", "COS"}, 1.8
_LARGEST_GRAM, _GRAM_ROWS = 2048, 12_000
_BLOCK = 4_000_000  # The values that are held at once
_MOST_ROWS = 256

Gram = tuple[np.ndarray, int]


class Runaway(NamedTuple):
    """A state that grows without end on a long input."""

    state: str
    error: float  # That of the outputs once it saturates, relative to their range
    tensors: frozenset[int]  # All that grow with it, by their places in `Observations.intervals`


class Observations(NamedTuple):
    """What calibration showed of a network.

    Attributes:
        intervals: The least and the greatest value of each float tensor that is computed or given.
        counts: How many values of each were seen.
        grams: For the weights of each FULLY_CONNECTED, the sum of xxᵀ over some inputs x, and their count.
    """

    intervals: dict[Value, tuple[float, float]]
    counts: dict[Value, int]
    grams: dict[Value, Gram]
    runaway: Runaway | None


def observe(network: Network, data: Calibration) -> Observations:
    tensors = _varying(network)
    grams: dict[int, Gram] = {}
    peaks = np.zeros((2, len(tensors)))  # How far each goes below zero, and above
    for piece in itertools.chain(data.pieces(), [[*filter(None, [data.quiet()]), *data.overlapping()]]):
        found, some = isolated(_observe, network, piece, not grams)
        peaks, grams = np.maximum(peaks, found), grams or some
    runaway = None
    if states_of(network) and (stream := data.stream()):
        peaks, runaway = isolated(_on_long_runs, network, stream, data.steady(stream), peaks)
        runaway = runaway or isolated(_counting, network, stream)
    if not np.isfinite(peaks).all():
        raise ExportError(
            "The model computes NaN or infinity on `calibration`, which no integer can hold. Add a small "
            'number before a `log` or a division, or use `quantize="dynamic"`.'
        )
    return Observations(
        {tensor: (-float(low), float(high)) for tensor, (low, high) in zip(tensors, peaks.T, strict=True)},
        {tensor: data.calls * math.prod(tensor.shape) for tensor in tensors},
        {network.operators[index].inputs[1]: gram for index, gram in grams.items()},
        runaway,
    )


def states_of(network: Network) -> dict[str, str]:
    return state_pairs(network.inputs, network.outputs)


def _varying(network: Network) -> list[Value]:
    produced = (tensor for operator in network.operators for tensor in operator.outputs)
    return [tensor for tensor in (*network.inputs.values(), *produced) if tensor.is_float]


def _observe(
    network: Network, batches: Sequence[Arrays], with_grams: bool
) -> tuple[np.ndarray, dict[int, Gram]]:
    tensors = _varying(network)
    peaks, places = np.zeros((2, len(tensors))), {tensor: index for index, tensor in enumerate(tensors)}
    products = [
        (index, op)
        for index, op in enumerate(network.operators if with_grams else ())
        if op.name == "FULLY_CONNECTED" and op.inputs[0] in places and op.inputs[1].data is not None
    ]
    firsts = {op.inputs[1]: index for index, op in reversed(products)}
    grams: dict[int, Gram] = {}
    for block in _Watcher(network, tensors).blocks(batches):
        peaks = np.maximum(peaks, [[-x.min(initial=0) for x in block], [x.max(initial=0) for x in block]])
        counts = {index: count for index, (_, count) in grams.items()}
        for _, op in products:
            index, width = firsts[op.inputs[1]], op.inputs[1].shape[1]
            if width <= _LARGEST_GRAM and counts.get(index, 0) < _GRAM_ROWS:
                x = block[places[op.inputs[0]]].reshape(-1, width).astype("float64")
                gram, count = grams.get(index, (0.0, 0))
                grams[index] = gram + x.T @ x, count + len(x)
    return peaks, grams


def _on_long_runs(
    network: Network, stream: Arrays, steady: Arrays, usual: np.ndarray
) -> tuple[np.ndarray, Runaway | None]:
    """The peaks that cover long runs too, as far as they need to, and a state that no range covers."""
    tensors, states = _varying(network), states_of(network)
    both = {name: np.concatenate([stream[name], steady[name]]) for name in stream}
    found, limits = _observe(network, [both], False)[0], _STRETCH * usual.max(0)
    stretched, outgrown = np.maximum(usual, np.fmin(found, limits)), ~(found.max(0) <= limits)
    places = {name: tensors.index(network.outputs[after]) for name, after in states.items()}
    clips = {name: limits[place] for name, place in places.items() if outgrown[place]}
    results = [t for name, t in network.outputs.items() if name not in states.values() and t in tensors]
    if not clips and not any(outgrown[tensors.index(tensor)] for tensor in results):
        return stretched, None
    watcher = _Watcher(network, [*results, *(network.outputs[states[name]] for name in clips)])
    error, growing = 0.0, []
    for run in stream, *({name: x[i : i + 1] for name, x in steady.items()} for i in range(rows(steady))):
        free, held = watcher.whole(run, {}), watcher.whole(run, clips)
        for tensor, wanted, got in zip(results, free, held, strict=False):
            peaks, sizes = usual[:, tensors.index(tensor)], np.abs(wanted)
            got = got.clip(-_STRETCH * peaks.max(), _STRETCH * peaks.max())
            errors = np.nan_to_num(np.abs(wanted - got) / np.maximum(sizes, peaks.sum() or 1), nan=1.0)
            # A model never met so steady an input, so only outputs that plainly follow the state count.
            errors *= (run is stream) | ~(sizes <= 2 * peaks.max())
            error = max(error, float(np.median(errors[len(errors) * 3 // 4 :], axis=0).max()))
        for name, values in zip(clips, free[len(results) :], strict=True):
            half, end = np.abs(values[: len(values) // 2]).max(), np.abs(values).max()
            growing += [] if end <= max(1.5 * half, clips[name]) else [name.removeprefix(STATE_IN)]
    if error <= _HARMLESS:
        return stretched, None
    if growing:
        return stretched, Runaway(growing[0], error, frozenset(np.flatnonzero(outgrown).tolist()))
    return np.maximum(usual, found), None


def _counting(network: Network, stream: Arrays) -> Runaway | None:
    """A state that grows evenly into a quotient or a periodic function, as a count of frames does.

    Whenever it saturates, sooner or later than in any trial, what is computed from it is wrong.
    """
    tensors, timed = _varying(network), network.metadata["timed"]
    operands = {x for op in network.operators if op.name in _NEVER_LEVEL for x in op.inputs}
    if operands.isdisjoint(tensors):
        return None
    size = network.inputs[timed[0]].shape[1]
    calls = stream[timed[0]].shape[1] // size
    starts = (
        stream | {name: stream[name][:, : -(-calls // share) * size] for name in timed} for share in (4, 2, 1)
    )
    quarter, half, whole = (_observe(network, [start], False)[0].max(0) for start in starts)
    grows = (half > _DOUBLED * quarter) & (whole > _DOUBLED * half)
    growing = {tensor for tensor, flag in zip(tensors, grows, strict=True) if flag}
    states = [name for name, after in states_of(network).items() if network.outputs[after] in growing]
    if not states or operands.isdisjoint(growing):
        return None
    return Runaway(states[0].removeprefix(STATE_IN), 1.0, frozenset(np.flatnonzero(grows).tolist()))


class _Watcher:
    """Gives the values that `tensors` take, each as [call, value]."""

    def __init__(self, network: Network, tensors: Sequence[Value]) -> None:
        self._network, self._states, self._timed = network, states_of(network), network.metadata["timed"]
        self._rows = (
            next(iter(network.inputs.values())).is_static and next(iter(network.inputs.values())).shape[0]
        )
        self._step_values = sum(math.prod(tensor.shape) for tensor in tensors)
        # One long output costs the interpreter's caller far less than hundreds.
        flat = [Value((math.prod(t.shape),), t.dtype, signature=(-1,)) for t in tensors]
        whole = Value((self._step_values,), np.dtype("float32"), signature=(-1,))
        added = [
            Operator("RESHAPE", [t, constant([-1], "int32")], [f]) for t, f in zip(tensors, flat, strict=True)
        ]
        added.append(Operator("CONCATENATION", list(flat), [whole], options("Concatenation")))
        sizes = [Value((1,), np.dtype("int32")) for _ in flat]
        shape = options("Shape", outType=2)  # int32
        added += [Operator("SHAPE", [f], [size], shape) for f, size in zip(flat, sizes, strict=True)]
        counts = Value((len(sizes),), np.dtype("int32"))
        added.append(Operator("CONCATENATION", list(sizes), [counts], options("Concatenation")))
        carried = {name: network.outputs[name] for name in self._states.values()}
        watching = dataclasses.replace(
            network,
            operators=[*network.operators, *added],
            outputs=carried | {"#all": whole, "#sizes": counts},
        )
        self._session = open_session(ir.write(watching))

    def blocks(self, batches: Sequence[Arrays]) -> Iterator[list[np.ndarray]]:
        size = self._rows or int(np.clip(_BLOCK // self._step_values, 1, _MOST_ROWS))
        groups = [
            wrapped_rows(batch, start, self._rows or min(size, rows(batch) - start))
            for batch in batches
            for start in range(0, rows(batch), size)
        ]
        calls = (call for group in groups for call in self._calls(group, {}))
        for _, alike in itertools.groupby(calls, key=lambda call: call["#sizes"].tobytes()):
            for first in alike:
                more = itertools.islice(alike, _BLOCK // max(first["#all"].size, 1))  # noqa: B031
                yield _split([first, *more])

    def whole(self, run: Arrays, clips: dict[str, float]) -> list[np.ndarray]:
        """`clips` holds some states within limits."""
        return _split(list(self._calls({k: v.repeat(self._rows or 1, 0) for k, v in run.items()}, clips)))

    def _calls(self, batch: Arrays, clips: dict[str, float]) -> Iterator[Arrays]:
        inputs, timed = self._network.inputs, self._timed if "block" in self._network.metadata else ()
        feed = {name: value.astype(inputs[name].dtype, copy=False) for name, value in batch.items()}
        state = {name: np.zeros((rows(batch), *inputs[name].shape[1:]), "float32") for name in self._states}
        size = inputs[timed[0]].shape[1] if timed else 1
        for t in range(0, feed[timed[0]].shape[1] if timed else 1, size):
            results = self._session.run(feed | state | {name: feed[name][:, t : t + size] for name in timed})
            state = {name: results[after] for name, after in self._states.items()}
            state |= {
                name: np.clip(state[name], -limit, limit, dtype="float32") for name, limit in clips.items()
            }
            if t < self._network.metadata.get("lead", 0):  # Frames from before the start hold anything.
                results["#all"] = np.nan_to_num(results["#all"], posinf=0, neginf=0)
            yield results


def _split(calls: Sequence[Arrays]) -> list[np.ndarray]:
    return np.split(np.stack([call["#all"] for call in calls]), np.cumsum(calls[0]["#sizes"])[:-1], axis=1)
