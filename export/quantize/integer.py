"""Rewrites a lowered float network so that it holds no float tensor."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np

from kseq.export.network.ir import Grid, Network, Operator, Value, constant, options
from kseq.export.network.lowering import COMPARISONS, MOVERS
from kseq.export.quantize import rounding
from kseq.export.quantize.ranges import PRODUCTS, Ranges, grid_for


class BitWidths(NamedTuple):
    """The bits of the inputs and outputs, of what meets the weights, and of everything else."""

    ports: int
    products: int
    rest: int


# Outputs whose grid the kernel dictates.
_FIXED = {
    "LOGISTIC": {8: Grid(8, 1 / 256, -128), 16: Grid(16, 1 / 32768)},
    "SOFTMAX": {8: Grid(8, 1 / 256, -128), 16: Grid(16, 1 / 32768)},
    "TANH": {8: Grid(8, 1 / 128), 16: Grid(16, 1 / 32768)},
    "LOG_SOFTMAX": {8: Grid(8, 1 / 16, 127)},
}
_ARITHMETIC = _FIXED.keys() | {
    *("ADD", "SUB", "MUL", "DIV", "ABS", "RELU", "LEAKY_RELU", "ELU", "SQRT", "RSQRT", "MEAN", "SUM"),
    *("BATCH_MATMUL", "EXP", "LOG", "GELU"),
}
_ONLY_8_BITS = {"ELU", "LOG_SOFTMAX", "ARG_MAX", "ARG_MIN", "EMBEDDING_LOOKUP"}
_ONLY_8_BITS_ON_MICRO = {
    "REDUCE_MAX",
    "REDUCE_MIN",
    "GATHER",
    "GATHER_ND",
    "SPACE_TO_BATCH_ND",
    "BATCH_TO_SPACE_ND",
}
# Functions with no integer kernel become a table of 256 values.
_TABLES = {"SIN": math.sin, "COS": math.cos}
_TABLES_ON_MICRO = {
    "EXP": lambda x: math.exp(min(x, 700)),
    "LOG": lambda x: math.log(max(x, 1e-30)),
    "GELU": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
}
# A scale for each row costs Micro 12 bytes of flash and 8 of arena, so it is kept for rows this much in need.
_STARVED = 0.05


def unsupported(network: Network) -> set[str]:
    known = _ARITHMETIC | _TABLES.keys() | MOVERS | COMPARISONS | PRODUCTS | _ONLY_8_BITS | {"CAST", "SHAPE"}
    return {
        op.name
        for op in network.operators
        if _touches_float(op)
        and (
            op.name not in known or (op.name in PRODUCTS and any(x and x.data is None for x in op.inputs[1:]))
        )
    }


class Quantizer:
    """Makes the integer network for some bit widths. Weights are rounded once, for all of them."""

    def __init__(self, network: Network, ranges: Ranges, micro: bool) -> None:
        self._network, self._ranges, self._micro = network, ranges, micro
        self._only_8_bits = _ONLY_8_BITS | (_ONLY_8_BITS_ON_MICRO if micro else set())
        self._tables = _TABLES | (_TABLES_ON_MICRO if micro else {})
        self._roots = {op.outputs[0] for op in network.operators if op.name == "SQRT"}
        self._weights: dict[Value, Any] = {}
        self._operators: list[Operator] = []
        self._versions: dict[Value, list[Value]] = {}  # Of each float tensor, the one that is computed first.
        self._biases: dict[tuple[Any, ...], Value] = {}

    def __call__(self, widths: BitWidths) -> Network:
        network, ranges = self._network, self._ranges
        self._operators, self._versions = [], {}
        for name, tensor in network.inputs.items():
            if name in ranges.states:
                bits = widths.products if ranges.readers(tensor) <= PRODUCTS else widths.rest
                self._new(tensor, ranges.grid(tensor, bits))
            elif tensor.is_float:
                self._new(tensor, ranges.grid(tensor, widths.ports))
        for operator in network.operators:
            self._rewrite(operator, widths)
        inputs = {name: self._first(tensor) for name, tensor in network.inputs.items()}
        outputs = {name: self._in_bits(tensor, widths.ports) for name, tensor in network.outputs.items()}
        for before, after in ranges.states.items():
            outputs[after] = self._on(network.outputs[after], inputs[before].grid)
        return Network(self._operators, inputs, outputs, network.metadata).pruned()

    def _rewrite(self, op: Operator, widths: BitWidths) -> None:
        name, output = op.name, op.outputs[0]
        bits = 8 if name in self._only_8_bits else widths.rest
        if name == "SOFTMAX" and self._micro and not self._ranges.readers(output):
            bits = widths.ports  # In 16 bits, its tables take 2 kB of arena.
        if not _touches_float(op) or name == "SHAPE":
            self._add(name, list(map(self._first, op.inputs)), op.outputs, op.options)
        elif name in PRODUCTS:
            self._product(op, widths.products)
        elif name in MOVERS:
            self._move(op, widths)
        elif name in COMPARISONS:
            self._compare(op)
        elif name == "CAST":
            self._cast(op, widths.rest)
        elif name in self._tables:
            self._look_up(op)
        else:
            inputs, table = [self._in_bits(x, bits) for x in op.inputs], copy.copy(op.options)
            fixed = _FIXED.get(name)
            grid = fixed[bits] if fixed else output.is_float and self._ranges.grid(output, bits)
            if name == "ELU":
                grid = self._ranges.own_grid(output)
            if name in ("ADD", "SUB"):
                table = options(name.title(), **vars(table) | {"potScaleInt16": False})
            if name == "DIV" and self._ranges.interval(op.inputs[1])[0] >= 0:
                inputs[1] = self._at_least_a_step(inputs[1])
            if name == "RSQRT" or (name == "DIV" and op.inputs[1] in self._roots):
                grid = self._reachable(op, inputs[-1].grid, grid)
            self._add(name, inputs, [self._new(output, grid) if grid else output], table)

    def _product(self, op: Operator, bits: int) -> None:
        x, weights = op.inputs[:2]
        bias = op.inputs[2] if len(op.inputs) > 2 else None
        if weights not in self._weights:
            axis: int | None = 3 if op.name == "DEPTHWISE_CONV_2D" else 0
            if (
                self._micro
                and op.name == "FULLY_CONNECTED"
                and rounding.one_scale_error(weights.data) < _STARVED
            ):
                axis = None
            self._weights[weights] = rounding.quantized(weights.data, axis, self._ranges.grams.get(weights))
        x, weights = self._in_bits(x, bits), self._weights[weights]
        if bias and (key := (bias, weights, x.grid)) not in self._biases:
            grid = Grid(4 * bits, weights.grid.scale * np.float32(x.grid.scale))
            self._biases[key] = constant(grid.encode(bias.data), grid.dtype, grid)
        output = self._new(op.outputs[0], self._ranges.grid(op.outputs[0], bits))
        self._add(op.name, [x, weights, bias and self._biases[key]], [output], op.options)

    def _move(self, op: Operator, widths: BitWidths) -> None:
        floats = [x for x in op.inputs if x.is_float]
        grids = {self._first(x).grid for x in floats if x.data is None}
        if op.name in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP") and not grids:
            grid = self._ranges.grid(floats[0], 8)  # An embedding is weights, whichever rows calibration met.
        elif len(floats) == 1 and grids and op.name not in self._only_8_bits:
            (grid,) = grids
        else:
            widest = max((grid.bits for grid in grids), default=widths.rest)
            bits = 8 if op.name in self._only_8_bits else widest
            grid = self._ranges.grid(op.outputs[0], bits)
        inputs = [self._on(x, grid) if x.is_float else x for x in op.inputs]
        self._add(op.name, inputs, [self._new(output, grid) for output in op.outputs], op.options)

    def _compare(self, op: Operator) -> None:
        """Compares the integers themselves. Micro's own 16-bit comparisons are missing or wrong."""
        varying = [self._first(x).grid for x in op.inputs if x.data is None]
        grid = (
            varying[0] if len(varying) == 1 else self._ranges.grid(op.inputs[0], max(g.bits for g in varying))
        )
        self._add(op.name, [self._as_int32(self._on(x, grid)) for x in op.inputs], op.outputs, op.options)

    def _cast(self, op: Operator, bits: int) -> None:
        (x,), (output,) = op.inputs, op.outputs
        if output.is_float:
            self._add("CAST", [x], [self._new(output, Grid(bits if x.dtype == bool else 16, 1.0))])
        elif output.dtype == bool:
            self._compare(Operator("NOT_EQUAL", [x, constant(0)], [output]))
        else:
            self._add("CAST", [self._on(x, Grid(16, 1.0))], [output])

    def _look_up(self, op: Operator) -> None:
        x, grid = self._in_bits(op.inputs[0], 8), self._ranges.own_grid(op.outputs[0])
        values = [
            self._tables[op.name]((code - x.grid.zero_point) * x.grid.scale) for code in range(-128, 128)
        ]
        index = x.like(dtype=np.dtype("int32"))
        self._add("ADD", [self._as_int32(x), constant(128, "int32")], [index], options("Add"))
        table = constant(grid.encode(values), "int8", grid)
        self._add("GATHER", [table, index], [self._new(op.outputs[0], grid)], options("Gather"))

    def _at_least_a_step(self, x: Any) -> Value:
        """A small divisor may round to zero, which the runtimes treat as an error."""
        floor, result = constant(x.grid.zero_point + 1, x.dtype, x.grid), x.like(grid=x.grid)
        self._add("MAXIMUM", [x, floor], [result])
        return result

    def _reachable(self, op: Operator, divisor: Any, grid: Any) -> Grid:
        """A layer norm's 1 / sqrt(epsilon), which only ever scales zeros, must not set the range."""
        if op.name == "RSQRT":
            limit = divisor.scale**-0.5
        else:
            limit = np.abs(op.inputs[0].data).max() / (divisor.scale * 2 ** (divisor.bits / 2))
        low, high = self._ranges.interval(op.outputs[0])
        return grid_for(0, limit, grid.bits) if low >= 0 and high > limit else grid

    def _as_int32(self, x: Value) -> Value:
        if x.data is not None:
            return constant(x.data, "int32")
        self._add("CAST", [x], [wide := x.like(dtype=np.dtype("int32"))])
        return wide

    def _first(self, tensor: Any) -> Any:
        return self._versions[tensor][0] if tensor in self._versions else tensor

    def _in_bits(self, tensor: Value, bits: int) -> Any:
        if not tensor.is_float:
            return tensor
        ready = (each for each in self._versions.get(tensor, ())[:1] if each.dtype.itemsize * 8 == bits)
        return next(ready, None) or self._on(tensor, self._ranges.grid(tensor, bits))

    def _on(self, tensor: Value, grid: Any) -> Value:
        versions = self._versions.setdefault(tensor, [])
        if found := next((version for version in versions if version.grid == grid), None):
            return found
        if tensor.data is not None:
            versions.append(constant(grid.encode(tensor.data), grid.dtype, grid))
        else:
            self._add("QUANTIZE", [versions[0]], [self._new(tensor, grid)])
        return versions[-1]

    def _new(self, tensor: Value, grid: Grid) -> Value:
        self._versions.setdefault(tensor, []).append(tensor.like(dtype=grid.dtype, grid=grid))
        return self._versions[tensor][-1]

    def _add(self, name: str, inputs: list[Any], outputs: list[Value], table: Any = None) -> None:
        self._operators.append(Operator(name, inputs, outputs, table))


def _touches_float(operator: Operator) -> bool:
    return any(tensor is not None and tensor.is_float for tensor in (*operator.inputs, *operator.outputs))
