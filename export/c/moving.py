"""Operators that only move values cost nothing: they move addresses, while the C is printed.

A tensor is copied only when something computes with it and no strides describe it.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kseq.export.c.graph import CNode, View, each, known
from kseq.export.errors import ExportError
from kseq.export.network import ir
from kseq.export.runtime.sessions import open_session

# The inputs whose values an operator moves. Its other inputs must be constants.
MOVED = {
    **dict.fromkeys(
        """TRANSPOSE SLICE STRIDED_SLICE SPLIT_V UNPACK PAD MIRROR_PAD TILE BROADCAST_TO GATHER GATHER_ND
        REVERSE_V2 REVERSE_SEQUENCE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND SPACE_TO_DEPTH DEPTH_TO_SPACE
        RESIZE_NEAREST_NEIGHBOR MATRIX_DIAG""".split(),  # noqa: SIM905
        slice(1),
    ),
    **dict.fromkeys(["SPLIT", "FILL"], slice(1, 2)),
    **dict.fromkeys(["DYNAMIC_UPDATE_SLICE", "MATRIX_SET_DIAG"], slice(2)),
    **dict.fromkeys(["PACK", "CONCATENATION"], slice(None)),
    "PADV2": slice(0, 3, 2),
}
MOST_VALUES = 2**24  # In one tensor. Floats number them.
_MOST_PIECES = 6  # From one source. Past that, a table of places is the smaller.


class Addresses:
    """Numbers the values of all nodes."""

    def __init__(self) -> None:
        self._starts: dict[CNode, int] = {}
        self._nodes: list[CNode] = []
        self._ends = [0]
        self._zeros: dict[np.dtype, View] = {}

    def of(self, x: View) -> np.ndarray:
        if x.node not in self._starts:
            self._starts[x.node] = self._ends[-1]
            self._nodes.append(x.node)
            self._ends.append(self._ends[-1] + x.node.size)
        return self._starts[x.node] + x.places()

    def zero(self, dtype: np.dtype) -> int:
        return int(self.of(self._zeros.setdefault(dtype, known(0, dtype))))

    def view(self, addresses: np.ndarray) -> View:
        join = self.join(addresses)
        if all(x.node.op == "constant" for x in join.operands):
            values = np.empty(join.size, join.dtype)
            for source, target in zip(join.operands, join.data, strict=True):
                values[target.places().ravel()] = source.node.data[source.places().ravel()]
            return known(values.reshape(addresses.shape), join.dtype)
        alone = join.operands[0].reshaped(addresses.shape) if len(join.operands) == 1 else None
        return alone or join.view(addresses.shape)

    def join(self, addresses: np.ndarray) -> CNode:
        flat = addresses.ravel()
        first, last = (bisect.bisect(self._ends, end) - 1 for end in (flat.min(), flat.max()))
        owners = first + np.searchsorted(self._ends[first : last + 1], flat, "right") - 1
        order = np.argsort(owners, kind="stable")
        groups = sorted(np.split(order, np.flatnonzero(np.diff(owners[order])) + 1), key=lambda g: g[0])
        sources = {
            self._nodes[owners[g[0]]]: np.stack([flat[g] - self._ends[owners[g[0]]], g]) for g in groups
        }
        join = CNode("join", flat.size, next(iter(sources)).dtype, data=[])
        for source, places in sources.items():
            pieces = list(itertools.islice(_pieces(source, join, places), _MOST_PIECES + 1))
            if len(pieces) > _MOST_PIECES:
                return joined([_by_table(sources, flat.size)])
            join.operands += [piece[0] for piece in pieces]
            join.data += [piece[1] for piece in pieces]
        return join

    def moved(self, operator: ir.Operator, given: Sequence[np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
        """LiteRT moves a number for each value, so its own reading of the operator is the one that holds."""
        table = np.concatenate([[self.zero(dtype)], *(x.ravel() for x in given)])
        if len(table) > MOST_VALUES:
            raise ExportError(
                f"A tensor of this model has over {MOST_VALUES:,} values, the most in C. Pass a shorter "
                "`length`."
            )
        starts = itertools.accumulate((x.size for x in given), initial=1)
        inputs = list(operator.inputs)
        inputs[MOVED[operator.name]] = [
            ir.constant(np.arange(start, start + x.size).reshape(x.shape))
            for start, x in zip(starts, given, strict=False)
        ]
        outputs = [ir.Value(y.shape, np.dtype("float32")) for y in operator.outputs]
        numbers = evaluated(ir.Operator(operator.name, inputs, outputs, operator.options))
        return [table[y.astype(int)] for y in numbers]


def evaluated(operator: ir.Operator) -> list[np.ndarray]:
    """The outputs of an operator whose inputs are constants."""
    outputs = {str(index): y for index, y in enumerate(operator.outputs)}
    results = open_session(ir.write(ir.Network([operator], {}, outputs))).run({})
    return [results[name] for name in outputs]


def joined(parts: Sequence[View]) -> CNode:
    """End to end."""
    join = CNode("join", sum(x.size for x in parts), parts[0].node.dtype, [x.merged() for x in parts])
    starts = itertools.accumulate((x.size for x in parts), initial=0)
    join.data = [join.view([x.size], start) for x, start in zip(parts, starts, strict=False)]
    return join


def looked_up(table: View, ids: View, stride: int, rows: int) -> View:
    return each("lookup", table, ids, dtype=table.node.dtype, data=(stride, rows))


def _by_table(sources: dict[CNode, np.ndarray], size: int) -> View:
    ids, parts = np.empty(size, "int32"), list[View]()
    for source, (places, targets) in sources.items():
        ids[targets] = places - places.min() + sum(part.size for part in parts)
        parts.append(source.view([int(np.ptp(places)) + 1], int(places.min())))
    table = parts[0] if len(parts) == 1 else joined(parts).view()
    return looked_up(
        table.sliced(0, 0, 1), known(ids, "int16" if table.size < 2**15 else "int32"), 1, table.size
    )


def _pieces(source: CNode, target: CNode, places: np.ndarray) -> Iterator[tuple[View, View]]:
    """Cuts [the places in `source`, those in `target`] into the longest stretches that strides describe."""
    while places.size:
        corners, shape, strides = places, list[int](), list[list[int]]()
        while (count := corners.shape[1]) > 1:
            step = corners[:, 1:2] - corners[:, :1]
            size = 1 + _leading((np.diff(corners) == step).all(0))
            rows = corners[:, : count - count % size].reshape(2, -1, size)
            corners = rows[:, : _leading((np.diff(rows) == step[..., None]).all((0, 2))), 0]
            shape.insert(0, size)
            strides.insert(0, step[:, 0].tolist())
        read, written = (
            View(node, int(places[side, 0]), tuple(shape), tuple(s[side] for s in strides)).merged()
            for side, node in enumerate((source, target))
        )
        yield read, written
        places = places[:, read.size :]


def _leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
