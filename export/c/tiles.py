"""Lays out weights in the order in which they are read, and calls the library on a tile of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kseq.export.c.functions import CFunction
from kseq.export.c.graph import CNode
from kseq.export.c.stages import Stage
from kseq.export.c.text import WIDEST_VECTOR, block, loop, offset, times

WIDEST_TILE = 64  # Columns
_PAIRED = [0, 2, 1, 3]  # See library/int8_products.h.


class Tile(NamedTuple):
    """Some columns of each gate."""

    first: str | int
    size: int


class Rows(NamedTuple):
    """How far apart the rows of each array lie."""

    x: int = 0
    start: int = 0
    y: int = 0
    number: str | int = 1


def bundles_of(stage: Stage) -> list[list[CNode]]:
    """Products of the same operands share their tiles."""
    alike, most = defaultdict(list), WIDEST_TILE // WIDEST_VECTOR
    for node in stage.products:
        alike[*node.operands, *(matrix.kind for matrix in node.data.matrices)].append(node)
    return [nodes[start : start + most] for nodes in alike.values() for start in range(0, len(nodes), most)]


def tile_of(stage: Stage) -> int:
    """The values of each product that a stage computes at a time."""
    return WIDEST_TILE // max(map(len, bundles_of(stage))) // WIDEST_VECTOR * WIDEST_VECTOR


class Gates:
    """A bundle of products. A tile holds `tile` columns of the first, then as many of the next."""

    def __init__(self, function: CFunction, nodes: Sequence[CNode], tile: int) -> None:
        self._function, self.nodes, self._tile = function, nodes, tile
        self.size = len(nodes[0].data.bias)
        self.columns = self.size * len(nodes)
        self.terms = nodes[0].terms

    def bias(self) -> str:
        return self._constant("bias", self._function.arithmetic.bias)

    def tiles(self, lines: Callable[[Tile], list[str]], zigzags: bool = False) -> list[str]:
        """If it `zigzags`, the whole tiles go backwards where `is_odd` is set."""
        whole, rest = divmod(self.size, self._tile)
        last = block("", lines(Tile(whole * self._tile, rest))) if rest else []
        if whole < 2:
            return (block("", lines(Tile(0, self._tile))) if whole else []) + last
        number = f"(KSEQ_LANES > 1 && is_odd ? {whole - 1} - tile : tile)" if zigzags else "tile"
        first = f"const int first = {self._tile} * {number};"
        return loop("tile", whole, [first, *lines(Tile("first", self._tile))]) + last

    def at(self, array: str, tile: Tile, factor: int = 1) -> str:
        factor, first = factor * len(self.nodes), tile.first
        return offset(array, times(first, factor) if isinstance(first, str) else first * factor)

    def call(self, term: int, tile: Tile, x: str, start: str, y: str, rows: Rows | None = None) -> str:
        """y = start + x w. For int8 weights, `x` names a rounded operand."""
        matrix, width = self.terms[term][1], tile.size * len(self.nodes)
        depth, steps = matrix.depth, rows or Rows()
        ends = start, steps.start, y, steps.y, steps.number
        arguments: tuple[str | int, ...]
        if matrix.scales is None:
            name, arguments = ("multiply_rows", (x, steps.x, *ends)) if rows else ("multiply", (x, start, y))
            arguments = self.at(self._weights(term), tile, depth), depth, width, *arguments
        else:
            scales = self._constant("scales", lambda node: self._function.arithmetic.scales(node, term))
            weights = self.at(self._weights(term), tile, depth + -depth % 4), self.at(scales, tile)
            name, arguments = "multiply8", (*weights, depth, width, x, f"{x}_unit", +matrix.is_coarse, *ends)
        return f"kseq_{name}({', '.join(map(str, arguments))});"

    def _tiled(self, values: Callable[[CNode], np.ndarray]) -> list[np.ndarray]:
        gates, starts = list(map(values, self.nodes)), range(0, self.size, self._tile)
        return [np.concatenate([x[at : at + self._tile] for x in gates]) for at in starts]

    def _constant(self, kind: str, values: Callable[[CNode], np.ndarray]) -> str:
        return self._function.constants(kind, np.concatenate(self._tiled(values)))

    def _weights(self, term: int) -> str:
        tiles = self._tiled(lambda node: node.data.matrices[term].values)
        overrun = -len(tiles[-1]) % WIDEST_VECTOR * 4  # The bytes that a vector may read past the end
        if self.terms[term][1].scales is not None:
            tiles = [np.pad(x, [(0, -size % 4) for size in x.shape]) for x in tiles]
            tiles = [x.reshape(len(x), -1, 4)[..., _PAIRED] for x in tiles]
        flat = np.concatenate([x.swapaxes(0, 1).ravel() for x in tiles])
        return self._function.constants("weights", np.pad(flat, (0, overrun // flat.itemsize)))
