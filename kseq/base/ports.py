"""Named inputs and outputs, and the checks on the arrays that users feed them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

Arrays = dict[str, np.ndarray]
STATE_IN, STATE_OUT = "state_in_", "state_out_"  # What the names of a file's states start with


class Port(NamedTuple):
    """An input or output. An integer that stands for a float has a `scale`: (q − zero_point) * scale."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    scale: float = 0.0
    zero_point: int = 0

    def __str__(self) -> str:
        coding = f", scale {self.scale:.6g}, zero point {self.zero_point}" if self.scale else ""
        return f"{self.name}: {self.dtype} {self.shape}{coding}"

    def resized(self, axis: int, size: int | None) -> "Port":
        return self._replace(shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def sized(self, rows: int) -> tuple[int, ...]:
        """The shape for a batch of `rows`, with 1 for any other free size."""
        return rows, *(size or 1 for size in self.shape[1:])

    def checked(self, value: Any) -> np.ndarray:
        """`value` as an array of this port's dtype, if that loses nothing and the shape fits."""
        array = np.asarray(value)
        dtype = "float32" if self.scale else self.dtype
        if array.dtype != dtype:
            if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
                raise ValueError(
                    f"The input {self.name!r} takes {dtype} numbers. Received dtype {array.dtype}."
                )
            with np.errstate(invalid="ignore", over="ignore"):
                cast = array.astype(dtype)
            if cast.dtype.kind in "biu" and not np.array_equal(cast, array):
                raise ValueError(
                    f"The input {self.name!r} has dtype {dtype}, which cannot hold the {array.dtype} values "
                    "given."
                )
            array = cast
        if array.ndim != len(self.shape) or any(
            size is not None and size != given for size, given in zip(self.shape, array.shape, strict=True)
        ):
            raise ValueError(
                f"The input {self.name!r} must have rank {len(self.shape)} and shape {self.shape}, where "
                f"None is any size and the batch comes first. Received rank {array.ndim}, shape "
                f"{array.shape}."
            )
        return array


class Checker:
    """Checks the inputs of a call, and does no more work for a call of the same kind as the one before.

    It refuses what a runtime would abort on, or silently broadcast. The `timed` inputs must have one length.
    """

    def __init__(
        self,
        ports: Sequence[Port],
        timed: Sequence[str] = (),
        may_be_empty: Sequence[str] = (),
        batch_first: bool = True,
    ) -> None:
        self.ports, self.names = ports, [port.name for port in ports]
        self._timed, self._may_be_empty, self._batch_first = timed, may_be_empty, batch_first
        self._passed: list[Any] = []

    def __call__(self, values: Mapping[str, Any], rows: int | None = None) -> Arrays:
        """`rows` is the batch size of the state that a stream carries."""
        if _kind(values, rows) == self._passed:
            return values  # type: ignore[return-value]
        given = by_name(self.names, values)
        arrays = {port.name: port.checked(given[port.name]) for port in self.ports}
        shapes = {name: array.shape for name, array in arrays.items()}
        for name, shape in shapes.items():
            if 0 in (shape[:1] if name in self._may_be_empty else shape):
                raise ValueError(
                    f"The input {name!r} is empty, with shape {shape}. The batch and the length must be at "
                    "least 1."
                )
        batches = {shape[0] for shape in shapes.values() if shape and self._batch_first}
        if len(batches) > 1:
            raise ValueError(f"The inputs must have one batch size. Received shapes {shapes}.")
        if rows and batches - {rows}:
            raise ValueError(
                f"The stream carries the state of a batch of {rows}. Received a batch of {min(batches)}. "
                "Call `reset()` to start another stream."
            )
        if len({shapes[name][1] for name in self._timed}) > 1:
            raise ValueError(
                f"The inputs {list(self._timed)} must have one length. Received shapes {shapes}."
            )
        self._passed = _kind(arrays, rows)
        return arrays


def _kind(values: Mapping[str, Any], rows: int | None) -> list[Any]:
    return [(name, x.shape, x.dtype, rows) if type(x) is np.ndarray else None for name, x in values.items()]


def arguments_by_name(
    names: Sequence[str], inputs: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """Matches the arguments of a call, by position or by keyword, to the inputs `names`."""
    if len(inputs) == len(names) == 1 and type(inputs[0]) is np.ndarray and not named:
        return {names[0]: inputs[0]}
    if named:
        return by_name(names, dict(zip(names, inputs, strict=False)) | dict(named))
    if len(inputs) > len(names):
        raise ValueError(f"The inputs are {list(names)}. Received {len(inputs)}.")
    return by_name(names, inputs[0] if len(inputs) == 1 else inputs)


def by_name(names: Sequence[str], given: Any) -> dict[str, Any]:
    """Matches what a user passes (an array, a list of them or a dict) to the inputs `names`."""
    if isinstance(given, Mapping) and set(given) == set(names):
        return {name: given[name] for name in names}
    if isinstance(given, Mapping) and not any(map(keras.tree.is_nested, given.values())):
        raise ValueError(f"The inputs are {list(names)}. Received {list(given)}.")
    if len(names) == 1 and not (isinstance(given, list | tuple) and given and hasattr(given[0], "shape")):
        return {names[0]: given}
    one_each = isinstance(given, list | tuple) and len(given) == len(names)
    values = given if one_each else keras.tree.flatten(given)
    if len(values) != len(names):
        raise ValueError(f"There are {len(names)} inputs, {list(names)}. Received {len(values)}.")
    return dict(zip(names, values, strict=True))


def in_groups(call: Callable[[Arrays], Arrays], inputs: Arrays, size: int | None) -> Arrays:
    """`call` on any number of rows, though it takes `size` at a time. The last group wraps around."""
    rows = len(next(iter(inputs.values())))
    if size is None or size == rows:
        return call(inputs)
    parts = [call(wrapped_rows(inputs, start, size)) for start in range(0, rows, size)]
    return {name: np.concatenate([part[name] for part in parts])[:rows] for name in parts[0]}


def wrapped_rows(inputs: Arrays, start: int, count: int) -> Arrays:
    return {name: value.take(range(start, start + count), 0, mode="wrap") for name, value in inputs.items()}


def name_outputs(outputs: Any) -> dict[str, Any]:
    """A model's outputs under their names in a file: the keys of its dict, or output_0, output_1, ..."""
    leaves = [(path, leaf) for path, leaf in keras.tree.flatten_with_path(outputs) if leaf is not None]
    if isinstance(outputs, Mapping):
        return {"_".join(map(str, path)): leaf for path, leaf in leaves}
    return {f"output_{index}": leaf for index, (_, leaf) in enumerate(leaves)}


def relative_errors(expected: np.ndarray, actual: np.ndarray, scale: Any = None) -> np.ndarray:
    """Each element's error, as a share of `scale`: by default, the size of the largest expected value."""
    if expected.shape != actual.shape:
        return np.full(expected.shape or (1,), np.inf)
    if expected.dtype.kind in "biu":
        return (expected != actual).astype(float)
    expected, actual = expected.astype(float), actual.astype(float)
    with np.errstate(invalid="ignore"):
        sizes = magnitude(expected) if scale is None else scale
        errors = np.abs(actual - expected) / np.where(np.abs(expected) < 1e8, sizes, np.abs(expected))
    # Where the model itself gives NaN there is nothing to agree with.
    return np.where((actual == expected) | np.isnan(expected), 0.0, np.nan_to_num(errors, nan=np.inf))


def magnitude(values: np.ndarray) -> float:
    """The largest size among `values`, but for the huge ones that stand for "impossible" in scores."""
    sizes = np.abs(values.astype(float))
    return float(sizes.max(where=sizes < 1e8, initial=1e-12))
