"""The contract that every cell keeps, as a check for users' own test suites."""

import contextlib
import inspect
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq import engine
from kseq.base.arguments import SavesArguments
from kseq.base.copying import fresh_copy
from kseq.base.trees import Shape, Tensor
from kseq.cells import Cell
from kseq.engine.backend import backend
from kseq.layers import RNN
from kseq.private.keras import layers_in

_TOLERANCE = 1e-4
# Rows with holes, with padding on the right, with padding on the left, and with padding alone.
_MASK = np.array([[1, 0, 0, 1, 1, 0, 1], [1, 1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1, 1], [0] * 7], bool)
_ROWS, _STEPS = _MASK.shape


def check_cell(
    cell: Cell,
    *,
    features: int | None = None,
    constant_shapes: Sequence[Shape] | None = None,
    exports: bool = True,
    seed: int = 0,
) -> None:
    """Raises an `AssertionError` that names the promise, if `cell` breaks one of these:

    - step is pure
    - rows are independent
    - sequence equals steps
    - sequence equals chunks
    - padding does not leak
    - gradients match finite differences
    - saving changes nothing
    - exports agree (TFLite and ONNX, on the TensorFlow backend)

    The checks run in float32, without TF32, on a copy with perturbed weights, so `cell` is left as it was.

    Args:
        cell: A kseq cell, built or not.
        features: The width of the input. By default, what the cell was built for, or else its `units`.
        constant_shapes: The shapes of the constants that the cell reads, such as `[(None, 4)]`.
        exports: False leaves out the exports, which take most of the time.
        seed: Picks the random weights and inputs.
    """
    if not isinstance(cell, Cell):
        raise ValueError(f"`cell` must be a kseq cell, such as kseq.LSTMCell(8). Received: cell={cell!r}")
    with _promise(cell, "it builds"):
        trial = _Trial(
            cell, features or cell.input_dim or cell.units, constant_shapes or cell.constant_shapes, seed
        )
    checks = {
        "step is pure": trial.purity,
        "rows are independent": trial.rows,
        "sequence equals steps": trial.steps,
        "sequence equals chunks": trial.chunks,
        "padding does not leak": trial.padding,
        "gradients match finite differences": trial.finite_differences,
        "saving changes nothing": trial.saving,
    }
    if exports and keras.backend.backend() == "tensorflow":
        checks["exports agree"] = trial.exports
    for promise, check in checks.items():
        with _promise(cell, promise):
            check()


@contextlib.contextmanager
def _promise(cell: Cell, promise: str) -> Iterator[None]:
    try:
        with backend().without_tf32():
            yield
    except Exception as error:
        raise AssertionError(f'{type(cell).__name__} breaks the promise "{promise}": {error}') from error


class _Trial:
    """A copy of a cell in a layer, random inputs for it, and a method for each promise."""

    def __init__(self, cell: Cell, features: int, constant_shapes: Sequence[Shape], seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.x = self.normal(_ROWS, _STEPS, features)
        self.constants = [self.normal(_ROWS, *(size or 3 for size in shape[1:])) for shape in constant_shapes]
        self.cell = fresh_copy(cell, dtype="float32", trainable=True)
        for name, value in vars(cell).items():  # Settings that were changed after the cell was made.
            if isinstance(value, int | float | str) and name[0] != "_" and name != "built":
                setattr(self.cell, name, value)
        self.layer = RNN(self.cell, return_sequences=True, return_state=True)
        self.layer.build(self.x.shape, constants_shape=[constant.shape for constant in self.constants])
        self.state = [0.5 * self.normal(_ROWS, width) for width in self.cell.state_size]
        trained = cell.built and features == cell.input_dim
        for weight, value in zip(
            self.cell.weights, (cell if trained else self.cell).get_weights(), strict=True
        ):
            if weight.trainable:  # Zero biases and unit gains hide most faults.
                value = value + 0.1 * self.normal(*weight.shape)
            weight.assign(value)

    def normal(self, *shape: int) -> np.ndarray:
        return np.asarray(self.random.normal(size=shape), "float32")

    def run(
        self, x: Tensor, state: Sequence[Tensor], rows: Any = slice(None), **options: Any
    ) -> list[np.ndarray]:
        """The output sequence and the final states."""
        constants = [constant[rows] for constant in self.constants]
        with keras.StatelessScope():  # Each call then draws the same noise.
            results = self.layer(x[rows], [s[rows] for s in state], constants=constants or None, **options)
        return [ops.convert_to_numpy(result) for result in results]

    def purity(self) -> None:
        for training in False, True:
            first, second = (self.run(self.x, self.state, training=training) for _ in range(2))
            _require_close(second, first, "a second call differs from the first")

    def rows(self) -> None:
        together = self.run(self.x, self.state)
        for rows in slice(0, 1), slice(_ROWS - 1, _ROWS):
            alone = self.run(self.x, self.state, rows)
            _require_close(alone, [r[rows] for r in together], "a row alone differs from that row in a batch")

    def stepped(self, mask: np.ndarray) -> list[np.ndarray]:
        """What the cell gives when it is called one step at a time, with zeros for masked outputs."""
        state, outputs = self.state, []
        for frame, valid in zip(self.x.swapaxes(0, 1), mask.T[..., None], strict=True):
            output, new = self.cell(frame, state, constants=self.constants or None)
            state = [np.where(valid, ops.convert_to_numpy(n), old) for n, old in zip(new, state, strict=True)]
            outputs.append(ops.convert_to_numpy(output) * valid)
        return [np.stack(outputs, axis=1), *state]

    def steps(self) -> None:
        stepped = self.stepped(np.ones_like(_MASK))
        _require_close(
            self.run(self.x, self.state), stepped, "the layer differs from the cell called in a loop"
        )

    def chunks(self) -> None:
        state, outputs = self.state, []
        for chunk in np.split(self.x, [1, 5], axis=1):
            output, *state = self.run(chunk, state)
            outputs.append(output)
        whole = self.run(self.x, self.state)
        _require_close([np.concatenate(outputs, axis=1), *state], whole, "chunks differ from the whole")

    def padding(self) -> None:
        spoiled = np.where(_MASK[..., None], self.x, np.float32("nan"))
        output, *state = self.run(spoiled, self.state, mask=_MASK)
        _require_close(
            [output * _MASK[..., None], *state], self.stepped(_MASK), "masked steps change the result"
        )
        clean, dirty = (self.gradients(x, _MASK) for x in (self.x, spoiled))
        _require_close(dirty, clean, "masked steps change the gradients")

    def sources(self, x: np.ndarray) -> list[np.ndarray]:
        return [x, *self.state, *self.constants, *(w.numpy() for w in self.cell.trainable_weights)]

    def loss(self, sources: Sequence[Tensor], mask: np.ndarray | None) -> Tensor:
        """A fixed mixture of all that the layer returns in training."""
        x, *rest = map(ops.convert_to_tensor, sources)
        states, inputs = len(self.state), len(self.state) + len(self.constants)
        with keras.StatelessScope(list(zip(self.cell.trainable_weights, rest[inputs:], strict=True))):
            results = self.layer(x, rest[:states], mask, training=True, constants=rest[states:inputs] or None)
        random = np.random.default_rng(0)
        return sum(ops.sum(result * random.normal(size=result.shape).astype("float32")) for result in results)

    def gradients(self, x: np.ndarray, mask: np.ndarray | None) -> list[np.ndarray]:
        sources = [ops.convert_to_tensor(source) for source in self.sources(x)]
        return list(
            map(ops.convert_to_numpy, engine.gradients(lambda *given: self.loss(given, mask), sources))
        )

    def finite_differences(self) -> None:
        sources = self.sources(self.x)
        names = ["the input", *(f"the initial state {name!r}" for name in self.cell.state_names)]
        names += [f"constant {index}" for index in range(len(self.constants))]
        names += [f"the weight {weight.path!r}" for weight in self.cell.trainable_weights]
        rounding = 1e-7 * np.sqrt(sum(np.square(result).sum() for result in self.run(self.x, self.state)))

        def moved(index: int, change: np.ndarray) -> float:
            return float(self.loss([*sources[:index], sources[index] + change, *sources[index + 1 :]], _MASK))

        for index, gradient in enumerate(self.gradients(self.x, _MASK)):
            for _ in range(2):
                direction = self.normal(*gradient.shape)
                derived = float(np.sum(gradient * direction))
                # Long steps suffer from curvature and kinks, short ones from rounding: one must agree.
                for step in 3e-3, 1e-3, 1e-2, 3e-4, 1e-4:
                    measured = (moved(index, step * direction) - moved(index, -step * direction)) / (2 * step)
                    if abs(measured - derived) <= 5e-3 * np.linalg.norm(gradient) + 3 * rounding / 1e-3:
                        break
                else:
                    raise AssertionError(
                        f"along a random direction, the gradient for {names[index]} is {derived:.4g}, but "
                        f"the outputs change at a rate of {measured:.4g}. Is there a `stop_gradient`, a "
                        "wrong `custom_gradient` or a rounding operation in `step`?"
                    )

    def model(self) -> keras.Model:
        x = keras.Input((None, self.x.shape[2]), name="x")
        constants = [keras.Input(c.shape[1:], name=f"constant_{i}") for i, c in enumerate(self.constants)]
        return keras.Model(
            [x, *constants] if constants else x, list(self.layer(x, constants=constants or None))
        )

    @property
    def inputs(self) -> Any:
        return [self.x, *self.constants] if self.constants else self.x

    def saving(self) -> None:
        parts = layers_in(self.cell)
        given = [part.constructor_arguments() for part in parts if isinstance(part, SavesArguments)]
        functions = [
            value for arguments in given for value in arguments.values() if inspect.isfunction(value)
        ]
        known = {keras.saving.get_registered_name(item): item for item in (*map(type, parts), *functions)}
        model = self.model()
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder) / "model.keras")
            loaded = keras.models.load_model(Path(folder) / "model.keras", custom_objects=known)
        _require_close(loaded(self.inputs), model(self.inputs), "the loaded cell differs from the saved one")

    def exports(self) -> None:
        from kseq import export

        model = self.model()
        with tempfile.TemporaryDirectory() as folder:
            for write, name in (export.to_tflite, "cell.tflite"), (export.to_onnx, "cell.onnx"):
                write(model, Path(folder) / name)
                outputs = export.load(Path(folder) / name)(self.inputs)
                _require_close(outputs, model(self.inputs), f"{name} differs from the layer")


def _require_close(actual: Any, expected: Any, fault: str) -> None:
    for got, want in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        got, want = ops.convert_to_numpy(got), ops.convert_to_numpy(want)
        if not (np.isfinite(got).all() and np.isfinite(want).all()):
            raise AssertionError("there is NaN or infinity in the results or gradients.")
        if (error := np.abs(got - want).max()) > _TOLERANCE * np.abs(want).max(initial=1):
            raise AssertionError(f"{fault} by {error:.3g}.")
