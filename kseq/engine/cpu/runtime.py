"""What every kernel calls, compiled once: matrix products, the packing of their weights, and threads."""

import functools
from typing import NamedTuple

from llvmlite import ir

from kseq.engine.cpu.code import FLOAT, I64, Code, Int, ceil_divide
from kseq.engine.cpu.processor import Cpu, Library
from kseq.engine.cpu.threads import write_parallel
from kseq.engine.cpu.vectors import Vectors

# A product is summed this many terms at a time, so that its block of the right-hand side stays in L1.
DEPTH = 128


class Runtime(NamedTuple):
    """Addresses of functions. Each is described where it is written."""

    multiply: int
    pack: int
    pack_transposed: int
    parallel: int
    library: Library


@functools.cache
def runtime(cpu: Cpu) -> Runtime:
    module = ir.Module()
    _write_multiply(module, cpu)
    _write_pack(module, cpu)
    _write_pack_transposed(module, cpu)
    write_parallel(module)
    library = Library(module, cpu)
    return Runtime._make([*(library.address(name) for name in Runtime._fields[:-1]), library])


def panel_bytes(cpu: Cpu) -> int:
    """The width of a panel. A packed matrix is its panels one after another, each one row by row."""
    return cpu.tile_vectors * cpu.lanes * FLOAT


def packed_bytes(cpu: Cpu, rows: int, columns: int) -> int:
    return rows * ceil_divide(columns * FLOAT, panel_bytes(cpu)) * panel_bytes(cpu)


def _write_multiply(module: ir.Module, cpu: Cpu) -> None:
    """c = a @ b, or c += a @ b if `adds`. Rows of b and c are whole vectors. Strides are in bytes.

    On an odd `turn` the panels are taken last to first. A matrix somewhat larger than the cache, used at
    every step, then starts each time with the part that is still there. The sums do not change.
    """
    code = Code(module, "multiply", 13)
    c, c_row, a, a_row, a_column, b, b_panel, b_row, rows, columns, depth, adds, turn = code.args
    vectors, size, builder = Vectors(code, cpu.lanes), cpu.lanes * FLOAT, code.builder

    def tile(height: int, width: int, c: Int, a: Int, b: Int, terms: Int, adds: Int, ahead: Int) -> None:
        places = [(i, j) for i in range(height) for j in range(width)]
        sums = {place: code.slot(vectors.constant(0)) for place in places}
        with code.when(adds.differs(0)):
            for i, j in places:
                builder.store(vectors.load(c + i * c_row + j * size), sums[i, j])
        starts, along_a, along_b = [a + i * a_row for i in range(height)], code.variable(0), code.variable(b)
        with code.loop(0, terms):
            right = [vectors.load(along_b.get() + j * size) for j in range(width)]
            vectors.prefetch(along_b.get() + ahead)
            for i in range(height):
                left = vectors.load_one(starts[i] + along_a.get())
                for j in range(width):
                    builder.store(vectors.multiply_add(left, right[j], builder.load(sums[i, j])), sums[i, j])
            along_a.add(a_column)
            along_b.add(b_row)
        for i, j in places:
            vectors.store(c + i * c_row + j * size, builder.load(sums[i, j]))

    with code.when((rows * depth).equals(0)):
        code.finish()
    # Rows are spread evenly over the tiles, and terms over the blocks: a thin last one would run slowly.
    tiles, count = ceil_divide(rows, cpu.tile_rows), ceil_divide(columns, cpu.lanes)
    short, taller, block = rows // tiles, rows % tiles, ceil_divide(depth, ceil_divide(depth, DEPTH))
    panels, backwards = ceil_divide(count, cpu.tile_vectors), (turn % 2).equals(1)
    next_panel = code.choose(backwards, 0 - b_panel, b_panel)
    with code.loop(0, panels) as taken, code.loop(0, depth, block) as k:
        panel = code.choose(backwards, panels - 1 - taken, taken)
        width = code.minimum(count - panel * cpu.tile_vectors, cpu.tile_vectors)
        next_block = code.choose(k + block < depth, block * b_row, next_panel - k * b_row)
        with code.loop(0, tiles) as index:
            row, height = (
                index * short + code.minimum(index, taller),
                short + code.choose(index < taller, 1, 0),
            )
            arguments = (
                c + row * c_row + panel * panel_bytes(cpu),
                a + row * a_row + k * a_column,
                b + panel * b_panel + k * b_row,
                code.minimum(depth - k, block),
                adds + k,
                next_block + index % cpu.tile_vectors * size,  # Each tile fetches a share of the next block.
            )
            done = code.function.append_basic_block()
            switch = builder.switch((height * cpu.tile_vectors + width).value, done)
            for h in range(1, cpu.tile_rows + 1):
                for w in range(1, cpu.tile_vectors + 1):
                    builder.position_at_end(code.function.append_basic_block())
                    switch.add_case(I64(h * cpu.tile_vectors + w), builder.block)
                    tile(h, w, *arguments)
                    builder.branch(done)
            builder.position_at_end(done)
    code.finish()


def _write_pack(module: ir.Module, cpu: Cpu) -> None:
    """Packs one of `shares` shares of a (rows, columns) matrix."""
    code = Code(module, "pack", 6)
    packed, matrix, rows, columns, share, shares = code.args
    vectors, panel = Vectors(code, cpu.lanes), panel_bytes(cpu)
    first, last = rows * share // shares, rows * (share + 1) // shares
    with code.loop(first, last) as k, code.loop(0, columns, cpu.lanes) as j:
        value = vectors.load(matrix + (k * columns + j) * FLOAT, columns - j)
        vectors.store(packed + (j * FLOAT // panel * rows + k) * panel + j * FLOAT % panel, value)
    code.finish()


def _write_pack_transposed(module: ir.Module, cpu: Cpu) -> None:
    """Packs one of `shares` shares of the transpose of a (rows, columns) matrix."""
    code = Code(module, "pack_transposed", 6)
    packed, matrix, rows, columns, share, shares = code.args
    vectors, panel, lanes = Vectors(code, cpu.lanes), panel_bytes(cpu), cpu.lanes
    half = lanes // 2
    orders = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    with code.loop(share * lanes, rows, shares * lanes) as i, code.loop(0, columns, lanes) as k:
        sources = [matrix + (code.minimum(i + r, rows - 1) * columns + k) * FLOAT for r in range(lanes)]
        square = [vectors.load(source, columns - k) for source in sources]
        for _ in range(lanes.bit_length() - 1):  # That many perfect shuffles transpose a square.
            square = [
                vectors.shuffle(square[r], square[r + half], order) for r in range(half) for order in orders
            ]
        for r, value in enumerate(square):
            with code.when(k + r < columns):
                vectors.store(
                    packed + (i * FLOAT // panel * columns + k + r) * panel + i * FLOAT % panel, value
                )
    code.finish()
