"""A view inside recurrent layers: every gate and state at every step, and how far gradients reach back."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kseq import engine
from kseq.base.trees import Tensor, map_tensors, select, swap_time_and_batch
from kseq.cells import Cell
from kseq.engine import plain
from kseq.engine.backend import backend
from kseq.layers import RNN, Bidirectional, Recurrent
from kseq.layers.folding import leading_sizes
from kseq.private.keras import children


class Trace(dict[str, np.ndarray]):
    """Maps the name of each gate and state to its values, of shape (batch, time, width).

    `gates` and `states` hold the two kinds apart. `masks` has, under the same names, which steps were valid.
    A layer that is given leading axes keeps them: (batch, ..., time, width).
    """

    def __init__(self) -> None:
        self.gates: dict[str, np.ndarray] = {}
        self.states: dict[str, np.ndarray] = {}
        self.masks: dict[str, np.ndarray] = {}


class _Place(NamedTuple):
    """Where a cell runs."""

    layer: RNN
    path: str  # The names of the layers down to it, without the outermost.
    flipped: bool  # Whether the outputs that the user sees run from the last input to the first.


class _Run(NamedTuple):
    place: _Place
    job: engine.Job
    operands: engine.Operands
    leading: tuple[int, ...]  # The axes that the operands' rows are folded from.


def trace(layer: keras.layers.Layer, x: Any, **call_arguments: Any) -> Trace:
    """The value of each gate and state at every step of `layer(x, **call_arguments)`.

    For an `RNN` the names are the cell's, such as "u" and "hidden". For `Bidirectional`, `Stacked` or a whole
    model they start with the layers' names, as in "forward_lstm/u". Steps are in the order of the layer's
    output. At a masked step the gates are zero and the states keep their values. A cell that is not kseq's
    shows its states alone. The layer is left as it was, its carried state included.
    """
    result = Trace()
    for run in _runs(layer, x, call_arguments):
        _, states, gates = _walk(run)
        names = run.place.layer.state_names
        states = {
            name if len(leaves) == 1 else f"{name}/{index}": leaf
            for name, leaves in zip(names, map(keras.tree.flatten, states), strict=True)
            for index, leaf in enumerate(leaves)
        }
        for kind, values in (
            (result.gates, {k: select(run.operands.mask, v) for k, v in gates.items()}),
            (result.states, states),
        ):
            for name, value in values.items():
                key = _joined(run.place.path, name)
                result[key] = kind[key] = _as_shown(run, ops.convert_to_numpy(value))
                result.masks[key] = _as_shown(run, _valid(run))
    return result


def gradient_sizes(layer: keras.layers.Layer, x: Any, **call_arguments: Any) -> dict[str, np.ndarray]:
    """How strongly each recurrent layer's last output depends on its state some steps before.

    Maps each layer's name to an array. Entry d is the length of the gradient, with respect to all the states
    d valid steps before the last, of the last output along a random unit vector, averaged over the rows.
    """
    return {run.place.path or layer.name: _gradient_sizes(run) for run in _runs(layer, x, call_arguments)}


def _gradient_sizes(run: _Run) -> np.ndarray:
    valid, state = _valid(run), keras.tree.flatten(run.operands.state)
    direction = np.random.default_rng(0).normal(size=(len(valid), int(np.prod(state[0].shape[1:]))))
    direction = (direction / np.linalg.norm(direction, axis=1, keepdims=True)).reshape(state[0].shape)

    def last_output(*nudges: Tensor) -> Tensor:
        output = keras.tree.flatten(_walk(run, nudges)[0])[0]
        return ops.sum(output * ops.cast(direction, output.dtype))

    zeros = [ops.zeros((valid.shape[1], *value.shape), value.dtype) for value in state]
    gradients = [ops.convert_to_numpy(g).astype("float64") for g in engine.gradients(last_output, zeros)]
    sizes = np.sqrt(sum(np.square(g).sum(tuple(range(2, g.ndim))) for g in gradients)).T  # [batch, time]
    if not run.job.reverse:
        sizes, valid = sizes[:, ::-1], valid[:, ::-1]
    distances = (valid.cumsum(1) - 1)[valid]
    return np.bincount(distances, sizes[valid]) / np.bincount(distances)


def _runs(layer: keras.layers.Layer, x: Any, call_arguments: dict[str, Any]) -> list[_Run]:
    """Calls the layer, and notes what each recurrent layer in it asks of the engine."""
    if not isinstance(layer, keras.layers.Layer) or not _places(layer):
        raise ValueError(
            f"Expected a kseq recurrent layer, or a model that has one. Received: {layer!r}. Put a cell in "
            "`kseq.RNN`, and convert Keras's layers with `kseq.from_keras`."
        )
    calls = []

    def note(job: engine.Job, operands: engine.Operands) -> engine.Result:
        calls.append((job, operands, leading_sizes(keras.tree.flatten(operands.x)[0])))
        return plain.run(job, operands)

    with keras.StatelessScope(), engine.override(note):  # The scope discards changes to carried states.
        layer(x, **call_arguments)
    places, runs, uses, names = _places(layer), [], Counter[int](), Counter[str]()
    for job, operands, leading in calls:
        # Layers may share a cell, and a layer may be called more than once.
        if candidates := [place for place in places if place.layer.cell is job.cell]:
            place = candidates[uses[id(job.cell)] % len(candidates)]
            path = f"{place.path}#{names[place.path] + 1}" if names[place.path] else place.path
            uses[id(job.cell)] += 1
            names[place.path] += 1
            runs.append(_Run(place._replace(path=path), job, operands, leading))
    return runs


def _places(layer: keras.layers.Layer, path: str = "") -> list[_Place]:
    if isinstance(layer, RNN):
        return [_Place(layer, path, layer.go_backwards)]
    parts = layer.parts if isinstance(layer, Recurrent) else children(layer)
    places = [place for part in parts for place in _places(part, _joined(path, part.name))]
    if isinstance(layer, Bidirectional):
        return [place._replace(flipped=layer.forward_layer.go_backwards) for place in places]
    return places


def _walk(run: _Run, nudges: tuple[Tensor, ...] = ()) -> tuple[Any, Any, dict[str, Tensor]]:
    """The final state, the states after each step, and the gates. `nudges` are added to those states."""
    is_ours = isinstance(run.job.cell, Cell)
    records: dict[str, Tensor] = {}
    history: list[Any] = []

    def scan(step: Callable[..., Any], carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
        def watched(carry: Any, frame: Any) -> tuple[Any, Any]:
            carry, kept = step(carry, frame[0])
            state = carry if is_ours else carry[1]  # A Keras cell carries its last output too.
            if nudges:
                state = map_tensors(ops.add, state, keras.tree.pack_sequence_as(state, frame[1]))
            return state if is_ours else (carry[0], state, *carry[2:]), (kept, state, dict(records))

        carry, (kept, *seen) = backend().scan(watched, carry, (frames, list(nudges)), reverse)
        history.extend(swap_time_and_batch(seen))
        return carry, kept

    final = plain.run(run.job, run.operands, scan, records.update).state
    return final, history[0], {name: history[1][name] for name in records}


def _valid(run: _Run) -> np.ndarray:
    if run.operands.mask is None:
        return np.ones(keras.tree.flatten(run.operands.x)[0].shape[:2], bool)
    return ops.convert_to_numpy(run.operands.mask)


def _as_shown(run: _Run, values: np.ndarray) -> np.ndarray:
    """Values of shape (rows, time, ...), with the leading axes and the order of the layer's output."""
    return values[:, :: -1 if run.place.flipped else 1].reshape(*run.leading, *values.shape[1:])


def _joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
