"""One step of a model as flat arrays of values, which are read through strides and never moved."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Interval = tuple[float, float]

REAL = np.dtype("float32")  # Whatever the arithmetic makes of a float. A flag is a real 0 or 1.
GIVEN = {"input", "state", "constant", "output"}
TESTS = {"equal", "not_equal", "less", "less_equal"}


@dataclasses.dataclass(eq=False)
class CNode:
    """`size` values. Unless `op` is one of these, value i comes from value i of each operand:

    - one of `GIVEN`. A constant's values are its `data`.
    - "reduce": the operation `data` folds each run of the operand into one value.
    - "join": each operand is written to its view in `data`.
    - "product": each operand is rows that meet a matrix. `data` is the `Weights`.
    - "lookup": the first operand, moved on by the second. `data` has the stride and the number of rows.
    """

    op: str
    size: int
    dtype: np.dtype = REAL
    operands: list["View"] = dataclasses.field(default_factory=list)
    data: Any = None
    seen: Interval | None = None  # In calibration

    @property
    def is_real(self) -> bool:
        return self.dtype == REAL

    @property
    def is_elementwise(self) -> bool:
        return self.op not in {*GIVEN, "reduce", "join", "product"}

    @property
    def terms(self) -> list[tuple["View", "CMatrix"]]:
        """Of a product."""
        return list(zip(self.operands, self.data.matrices, strict=True))

    def view(self, shape: Sequence[int] | None = None, offset: int = 0) -> "View":
        shape = (self.size,) if shape is None else tuple(shape)
        return View(self, offset, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))


class View(NamedTuple):
    node: CNode
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_run(self) -> bool:
        return self.merged().strides in ((), (1,))

    @property
    def is_whole(self) -> bool:
        return self.size == self.node.size and self.is_run

    @property
    def cuts(self) -> set[int]:
        """The counts of values after which a loop over the view must start a new row."""
        return set(itertools.accumulate(self.merged().shape[:0:-1], lambda a, b: a * b))

    def merged(self) -> "View":
        """The same values in the same order, on the fewest axes."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if axes and axes[-1][1] == size * stride and size > 1:
                axes[-1] = axes[-1][0] * size, stride
            elif size > 1:
                axes.append((size, stride))
        return View(self.node, self.offset, tuple(a[0] for a in axes), tuple(a[1] for a in axes))

    def stride_at(self, count: int) -> int:
        """How far on it is after `count` values."""
        places = np.unravel_index(count, self.shape) if count < self.size else ()
        return sum(int(place) * stride for place, stride in zip(places, self.strides, strict=False))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        inner = self.node.view(shape).strides
        if not self.cuts <= set(inner):
            return None
        return View(self.node, self.offset, tuple(shape), tuple(map(self.stride_at, inner)))

    def broadcast(self, shape: Sequence[int]) -> "View":
        strides = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.node, self.offset, tuple(shape), (0,) * (len(shape) - len(strides)) + tuple(strides))

    def transposed(self, order: Iterable[int | None]) -> "View":
        """None is a new axis."""
        axes = [(1, 0) if axis is None else (self.shape[axis], self.strides[axis]) for axis in order]
        return View(self.node, self.offset, tuple(a[0] for a in axes), tuple(a[1] for a in axes))

    def sliced(self, axis: int, start: int, size: int) -> "View":
        shape = list(self.shape)
        shape[axis] = size
        return View(self.node, self.offset + start * self.strides[axis], tuple(shape), self.strides)

    def places(self) -> np.ndarray:
        steps = (np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return np.asarray(sum(np.ix_(*steps), self.offset))


class CMatrix(NamedTuple):
    """[columns, depth] weights: floats, or int8 with a scale for each column."""

    values: np.ndarray
    scales: np.ndarray | None = None
    is_coarse: bool = False  # Whether its operand is rounded to 8 bits, and not to 16

    @property
    def depth(self) -> int:
        return self.values.shape[1]

    @property
    def kind(self) -> bool | None:
        """The same for matrices that take an operand in the same form."""
        return None if self.scales is None else self.is_coarse

    @property
    def largest_scale(self) -> float:
        assert self.scales is not None
        return float(self.scales.max())

    def part(self, columns: slice) -> "CMatrix":
        return CMatrix(self.values[columns], None if self.scales is None else self.scales[columns], self[2])


class Weights(NamedTuple):
    matrices: list[CMatrix]
    bias: np.ndarray


@dataclasses.dataclass
class CStep:
    """Each state and each output is given with what it becomes: a "join" that is never computed itself."""

    inputs: dict[str, CNode]
    states: dict[str, tuple[CNode, CNode]]
    outputs: dict[str, tuple[CNode, CNode]]

    def nodes(self) -> list[CNode]:
        """Each after its operands, and as late as can be. A long window is too deep for recursion."""
        order, visited = [], set()
        stack = [(new, False) for _, new in (*self.outputs.values(), *self.states.values())][::-1]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                order.append(node)
            elif node not in visited:
                visited.add(node)
                stack += [(node, True), *((view.node, False) for view in reversed(node.operands))]
        return order


def known(values: Any, dtype: Any = REAL) -> View:
    values = np.asarray(values, dtype)
    is_uniform = values.size and values.tobytes() == values.flat[0].tobytes() * values.size
    data = values.ravel()[: 1 if is_uniform else None]
    node = CNode("constant", data.size, data.dtype, data=data)
    return node.view(()).broadcast(values.shape) if is_uniform else node.view(values.shape)


def each(op: str, *operands: View | float, dtype: Any = None, data: Any = None) -> View:
    """`op` on each value. A number takes the type of the last view."""
    kind = [x for x in operands if isinstance(x, View)][-1].node.dtype
    views = [x if isinstance(x, View) else known(x, kind) for x in operands]
    shape = np.broadcast_shapes(*(view.shape for view in views))
    dtype = np.dtype(dtype or (REAL if op in TESTS else kind))
    return CNode(op, math.prod(shape), dtype, [v.broadcast(shape).merged() for v in views], data).view(shape)


def reduced(op: str, x: View, axes: Iterable[int]) -> View:
    """The axes stay, with a size of 1."""
    axes = sorted({int(axis) % len(x.shape) for axis in axes})
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if math.prod(shape) == x.size:
        return x
    x = x.transposed([axis for axis in range(len(shape)) if axis not in axes] + axes)
    return CNode("reduce", math.prod(shape), x.node.dtype, [x.merged()], op).view(shape)


def copied(x: View) -> View:
    return each("copy", x)


def shaped(x: View, shape: Sequence[int]) -> View:
    return x.reshaped(shape) or copied(x).node.view(shape)


def is_nest(cuts: Iterable[int]) -> bool:
    """Whether one nest of loops has all these cuts."""
    return all(b % a == 0 for a, b in itertools.pairwise(sorted(cuts)))
