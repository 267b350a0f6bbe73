"""A traced model as a list of operations, each with what it does to the axes of its operands.

Every size in a trace is a number. A model is traced twice, at other sizes, and each value and node knows its
`twin` in the second trace: that shows what depends on the batch and on the length.
"""

import contextlib
import dataclasses
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kseq.base.trees import Tensor
from kseq.streaming.errors import CannotStream

# For each axis of an operand, the axis of the results that it becomes, with each entry left to itself. A
# negative number marks an axis that the operation works along. Axes that it joins share their number.
Axes = tuple[int, ...]

MOST_UNROLLED = 64  # Turns of a loop that are read one by one


class LayerName(NamedTuple):
    """The layer in which an operation stands."""

    path: str
    kind: str

    def __str__(self) -> str:
        return f"{self.path!r} ({self.kind})"


@dataclasses.dataclass(eq=False)
class TracedValue:
    shape: tuple[int, ...]
    dtype: str
    constant: Any = None
    twin: "TracedValue" = dataclasses.field(init=False, repr=False)

    @property
    def sizes(self) -> np.ndarray:
        """For each axis, its size in the two traces."""
        return np.array([self.shape, self.twin.shape], "int64").T


@dataclasses.dataclass(eq=False)
class TracedOp:
    """One operation.

    Attributes:
        name: What its backend calls it.
        role: What it does, where a rule needs to know: NumPy's name for it, if NumPy has it.
        axes: Those of each input. None if the operation is not known.
        apply: Does it again, on tensors of any batch and length.
        settings: All else that it depends on, which must be the same in both traces.
    """

    name: str
    role: str
    inputs: Sequence[TracedValue]
    outputs: Sequence[TracedValue]
    axes: Sequence[Axes] | None = None
    apply: Callable[..., Sequence[Tensor]] | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: Any = None
    place: LayerName = dataclasses.field(init=False)
    index: int = 0
    scope: Callable[[], Any] = contextlib.nullcontext
    twin: "TracedOp" = dataclasses.field(init=False, repr=False)

    def refusal(self, reason: str, remedy: str = "") -> CannotStream:
        remedy = remedy or "Give the model whole sequences instead, or leave that work to the caller."
        return CannotStream(f"The layer {self.place} cannot stream: its `{self.name}` {reason}. {remedy}")


class Recording:
    """What a backend's reader fills, in the order of the program.

    A trace holds a `mark` wherever the model did something that the backend would spell out in many
    operations, such as a convolution, and wherever it passed from one layer to another.
    """

    def __init__(self) -> None:
        self.marks: list[TracedOp | LayerName] = []
        self.nodes: list[TracedOp] = []
        self.inputs: list[TracedValue] = []
        self.outputs: list[TracedValue] = []
        self.place = LayerName("", "")
        self.scope: Callable[[], Any] = contextlib.nullcontext
        self._fills: dict[TracedValue, TracedValue] = {}

    def add(self, node: TracedOp) -> Sequence[TracedValue]:
        node.place, node.scope = self.place, self.scope
        self.nodes.append(node)
        return node.outputs

    def add_mark(self, index: int, inputs: Sequence[TracedValue], outputs: Sequence[TracedValue]) -> None:
        if isinstance(mark := self.marks[index], LayerName):
            self.place = mark
        else:
            self.add(dataclasses.replace(mark, inputs=inputs, outputs=outputs))

    def operand(self, value: TracedValue) -> TracedValue:
        """An array of one number is read as a broadcast, whichever way its backend chose to store it."""
        if value in self._fills:
            return self.broadcast("constant", self._fills[value], value.shape)
        array = value.constant
        if not isinstance(array, np.ndarray) or array.size < 2 or not (array == array.flat[0]).all():
            return value
        return self.broadcast("constant", constant(array.flat[0], value.dtype), value.shape)

    def filled(self, number: TracedValue, shape: Sequence[int]) -> TracedValue:
        """Read as a constant of one number is. Which of the two `tf.zeros` makes depends on its size."""
        self._fills[value := TracedValue(tuple(shape), number.dtype)] = number
        return value

    def reshape(self, name: str, x: TracedValue, shape: Sequence[int]) -> TracedValue:
        return self.add(TracedOp(name, "reshape", [x], [TracedValue(tuple(shape), x.dtype)]))[0]

    def broadcast(self, name: str, x: TracedValue, shape: Sequence[int]) -> TracedValue:
        return self.add(
            TracedOp(name, "broadcast", [x], [TracedValue(tuple(shape), x.dtype)], alike([x], len(shape)))
        )[0]

    def slice(self, name: str, x: TracedValue, ranges: Sequence[range]) -> TracedValue:
        result = TracedValue(tuple(map(len, ranges)), x.dtype)
        return self.add(TracedOp(name, "slice", [x], [result], options={"ranges": ranges}))[0]

    def positions(
        self, name: str, like: TracedValue, axis: int, start: float = 0, step: float = 1
    ) -> TracedValue:
        options = {"axis": axis, "start": start, "step": step}
        return self.add(TracedOp(name, "positions", [], [like], [], options=options, settings=options))[0]


def constant(value: Any, dtype: Any = None) -> TracedValue:
    array = np.asarray(value, dtype)
    return TracedValue(array.shape, array.dtype.name, array)


def alike(inputs: Iterable[Any], rank: int) -> list[Axes]:
    """For an operation on each entry, whose inputs are broadcast."""
    return [tuple(range(rank - len(x.shape), rank)) for x in inputs]


def along(rank: int, worked: Iterable[int], stays: bool = True) -> Axes:
    """For an operation that works along some axes. Unless each `stays`, the results lack it."""
    worked = sorted(axis % rank for axis in worked)
    return tuple(
        -1 - worked.index(axis) if axis in worked else axis - (0 if stays else sum(w < axis for w in worked))
        for axis in range(rank)
    )


def last_axes(inputs: Sequence[TracedValue], counts: Sequence[int]) -> list[Axes]:
    """For an operation on the last so many axes of each of its first inputs."""
    return [along(len(x.shape), range(-count, 0)) for x, count in zip(inputs, counts, strict=False)]


def overwritten(x: TracedValue, update: TracedValue, starts: Iterable[TracedValue]) -> list[Axes]:
    """For an operation that writes a block into `x`."""
    axes = along(len(x.shape), np.flatnonzero(np.not_equal(x.shape, update.shape)).tolist())
    return [axes, axes, *map(unrelated, starts)]


def unrelated(x: Any) -> Axes:
    """For an operand, such as a kernel, of which each result reads all."""
    return tuple(range(-100, -100 + len(x.shape)))


def by_letters(operands: Sequence[Sequence[Any]], result: Sequence[Any]) -> list[Axes]:
    """For a product whose axes are named as in `einsum`."""
    summed = list(dict.fromkeys(letter for term in operands for letter in term if letter not in result))
    return [
        tuple(result.index(letter) if letter in result else -1 - summed.index(letter) for letter in term)
        for term in operands
    ]


def by_equation(equation: str, inputs: Sequence[TracedValue], result: TracedValue) -> list[Axes]:
    def spelled(term: str, x: TracedValue) -> str:
        return term.replace("...", string.digits[10 - (len(x.shape) - len(term) + 3) :])

    terms, _, outcome = equation.partition("->")
    return by_letters(list(map(spelled, terms.split(","), inputs)), spelled(outcome, result))
