"""Rewrites a lowered float network in integers, but for the operators that a plan leaves in float."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np

from kseq.export.network.ir import Grid, Network, Operator, Value, constant, options
from kseq.export.network.lowering import COMPARISONS, MOVERS
from kseq.export.quantize import rounding
from kseq.export.quantize.observing import Observations, Runaway, states_of
from kseq.export.quantize.plans import Plan, has_weights
from kseq.export.quantize.ranges import PRODUCTS, Ranges

# Outputs whose grid the kernel dictates.
_FIXED = {
    "LOGISTIC": {8: Grid(8, 1 / 256, -128), 16: Grid(16, 1 / 32768)},
    "SOFTMAX": {8: Grid(8, 1 / 256, -128), 16: Grid(16, 1 / 32768)},
    "TANH": {8: Grid(8, 1 / 128), 16: Grid(16, 1 / 32768)},
    "LOG_SOFTMAX": {8: Grid(8, 1 / 16, 127)},
}
_TAKE_ANY_SCALE = {"LOGISTIC", "TANH", "ADD", "SUB", "MUL"}  # Some others make a table over the whole grid.
_ARITHMETIC = {*_FIXED, *_TAKE_ANY_SCALE, "ABS", "RELU", "LEAKY_RELU", "MEAN", "SUM", "BATCH_MATMUL", "GELU"}
_ONLY_8_BITS = {"ELU", "LOG_SOFTMAX", "ARG_MAX", "ARG_MIN", "EMBEDDING_LOOKUP"}
_ONLY_8_BITS_ON_MICRO = {
    "REDUCE_MAX",
    "REDUCE_MIN",
    "GATHER",
    "GATHER_ND",
    "SPACE_TO_BATCH_ND",
    "BATCH_TO_SPACE_ND",
}
_WITH_KERNELS = _ARITHMETIC | MOVERS | COMPARISONS | _ONLY_8_BITS | {"CAST", "SHAPE"}


def without_kernels(network: Network) -> set[Operator]:
    return {
        op
        for op in network.operators
        if _touches_float(op) and not (op.name in _WITH_KERNELS or has_weights(op))
    }


class Quantizer:
    """Makes the integer network for a plan. Weights are rounded once, for all plans."""

    _ranges: Ranges
    origins: dict[Operator, Operator]  # Of the operators of the network that was made last

    def __init__(self, network: Network, observed: Observations, micro: bool) -> None:
        self._network, self._observed, self._micro = network, observed, micro
        self._only_8_bits = _ONLY_8_BITS | (_ONLY_8_BITS_ON_MICRO if micro else set())
        self._readers: dict[Value, list[Operator]] = defaultdict(list)
        for op in network.operators:
            for tensor in op.inputs:
                self._readers[tensor].append(op)
        self._weights: dict[Value, Any] = {}
        self._operators: list[Operator] = []
        self._versions: dict[Value, list[Value]] = {}  # Of each float tensor, the one that is computed first.
        self._biases: dict[tuple[Any, ...], Value] = {}

    def __call__(self, plan: Plan, floats: set[Operator]) -> Network:
        network, states = self._network, states_of(self._network)
        self._ranges = ranges = Ranges(network, self._observed, floats)
        self._operators, self._versions, self.origins = [], {}, {}
        in_float = {tensor for op in floats for tensor in op.outputs}
        for name, tensor in network.inputs.items():
            if not tensor.is_float:
                continue
            if name in states:
                bits = plan.products if ranges.readers(tensor) <= PRODUCTS else min(plan.rest, 16)
                self._new(
                    tensor, None if network.outputs[states[name]] in in_float else ranges.grid(tensor, bits)
                )
            elif plan.front or any(op in floats and op.name != "SHAPE" for op in self._readers[tensor]):
                self._new(tensor, None)
            else:
                self._new(tensor, ranges.port_grid(tensor, plan.ports))
        for operator in network.operators:
            start = len(self._operators)
            if operator in floats and operator.name != "SHAPE":
                self._keep(operator)
            else:
                self._rewrite(operator, plan)
            self.origins |= dict.fromkeys(self._operators[start:], operator)
        inputs = {name: self._first(tensor) for name, tensor in network.inputs.items()}
        outputs = {name: self._as_output(tensor, plan) for name, tensor in network.outputs.items()}
        for before, after in states.items():
            outputs[after] = self._on(network.outputs[after], inputs[before].grid)
        return Network(self._operators, inputs, outputs, network.metadata).pruned()

    def runaway(self) -> Runaway | None:
        """A state that would saturate in the network that was made last."""
        runaway, tensors = self._observed.runaway, list(self._observed.intervals)
        versions = (self._versions.get(tensors[place], ()) for place in (runaway.tensors if runaway else ()))
        return runaway if any(version.grid for each in versions for version in each) else None

    def _as_output(self, tensor: Value, plan: Plan) -> Value:
        bits = 16 if plan.wide_outputs else plan.ports
        if not tensor.is_float or tensor.data is not None:
            return self._in_bits(tensor, bits)
        grid = self._first(tensor).grid
        if plan.back or (grid is None and plan.ports == 16):
            return self._on(tensor, None)
        return self._on(tensor, grid if grid and grid.bits == bits else self._ranges.port_grid(tensor, bits))

    def _keep(self, op: Operator) -> None:
        inputs = [self._on(x, None) if x and x.is_float and x.data is None else x for x in op.inputs]
        self._add(op.name, inputs, [self._new(x, None) if x.is_float else x for x in op.outputs], op.options)

    def _meets_weights_only(self, tensor: Value) -> bool:
        readers = self._readers[tensor]
        joined = (op.name == "CONCATENATION" and self._meets_weights_only(op.outputs[0]) for op in readers)
        return bool(readers) and (all(op.name in PRODUCTS for op in readers) or all(joined))

    def _rewrite(self, op: Operator, plan: Plan) -> None:
        name, output = op.name, op.outputs[0]
        bits = 8 if name in self._only_8_bits else min(plan.rest, 16)
        if name == "MUL" and op.inputs[1].data is not None and self._meets_weights_only(output):
            bits = plan.products
        if name == "SOFTMAX" and self._micro and not self._ranges.readers(output):
            bits = 16 if plan.wide_outputs else plan.ports  # In 16 bits, its tables take 2 kB of arena.
        if not _touches_float(op) or name == "SHAPE":
            self._add(name, list(map(self._first, op.inputs)), op.outputs, op.options)
        elif name in PRODUCTS:
            self._product(op, plan)
        elif name in MOVERS:
            self._move(op, plan)
        elif name in COMPARISONS:
            self._compare(op)
        elif name == "CAST":
            self._cast(op, bits)
        else:
            inputs, table = [self._in_bits(x, bits) for x in op.inputs], copy.copy(op.options)
            fixed = _FIXED.get(name)
            grid = fixed[bits] if fixed else output.is_float and self._ranges.grid(output, bits)
            if name == "ELU":
                grid = self._ranges.own_grid(output)
            if name in ("ADD", "SUB"):
                table = options(name.title(), **vars(table) | {"potScaleInt16": False})
            self._add(name, inputs, [self._new(output, grid) if grid else output], table)

    def _product(self, op: Operator, plan: Plan) -> None:
        (x, weights), (result,), bits = op.inputs[:2], op.outputs, plan.products
        bias = op.inputs[2] if len(op.inputs) > 2 else None
        if weights not in self._weights:
            # Of the libraries for boards, one refuses a dense product with a scale for each row, and two err.
            axis = {"DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": None if self._micro else 0}.get(op.name, 0)
            self._weights[weights] = rounding.quantized(weights.data, axis, self._observed.grams.get(weights))
        x, weights = self._in_bits(x, bits), self._weights[weights]
        if bias and (key := (bias, weights, x.grid)) not in self._biases:
            grid = Grid(4 * bits, weights.grid.scale * np.float32(x.grid.scale))
            self._biases[key] = constant(grid.encode(bias.data), grid.dtype, grid)
        inputs, grid = [x, weights, bias and self._biases[key]], self._ranges.grid(result, bits)
        if bits < plan.rest and set() < self._ranges.readers(result) <= _TAKE_ANY_SCALE:
            # On a grid around zero, widening is a mere cast, with no wider tensor between.
            grid = self._ranges.grid(result, bits, symmetric=True)
            self._add(op.name, inputs, [narrow := result.like(dtype=grid.dtype, grid=grid)], op.options)
            self._add("CAST", [narrow], [self._new(result, grid._replace(bits=16))])
        else:
            self._add(op.name, inputs, [self._new(result, grid)], op.options)

    def _move(self, op: Operator, plan: Plan) -> None:
        floats = [x for x in op.inputs if x.is_float]
        grids = {self._first(x).grid for x in floats if x.data is None} - {None}
        if has_weights(op):
            grid = self._ranges.grid(floats[0], 8)  # An embedding is weights, whichever rows calibration met.
        elif len(floats) == 1 and grids and op.name not in self._only_8_bits:
            (grid,) = grids
        else:
            bits = max((grid.bits for grid in grids), default=min(plan.rest, 16))
            bits = (
                plan.products
                if op.name == "CONCATENATION" and self._meets_weights_only(op.outputs[0])
                else bits
            )
            grid = self._ranges.grid(op.outputs[0], 8 if op.name in self._only_8_bits else bits)
        inputs = [self._on(x, grid) if x.is_float else x for x in op.inputs]
        self._add(op.name, inputs, [self._new(output, grid) for output in op.outputs], op.options)

    def _compare(self, op: Operator) -> None:
        """Compares the integers themselves. Micro's own 16-bit comparisons are missing or wrong."""
        varying = [self._first(x).grid or self._ranges.grid(x, 16) for x in op.inputs if x.data is None]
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
            return versions[-1]
        source = versions[0]
        if (
            grid and source.dtype == np.int8 and grid.bits == 16
        ):  # LiteRT up to 2.1 cannot do this in one step.
            self._add("CAST", [source], [source := source.like(dtype=np.dtype("int32"), grid=source.grid)])
        self._add("QUANTIZE" if grid else "DEQUANTIZE", [source], [self._new(tensor, grid)])
        return versions[-1]

    def _new(self, tensor: Value, grid: Grid | None) -> Value:
        """With no grid, it is in float."""
        self._versions.setdefault(tensor, []).append(
            tensor.like(dtype=grid.dtype, grid=grid) if grid else tensor.like()
        )
        return self._versions[tensor][-1]

    def _add(self, name: str, inputs: list[Any], outputs: list[Value], table: Any = None) -> None:
        self._operators.append(Operator(name, inputs, outputs, table))


def _touches_float(operator: Operator) -> bool:
    return any(tensor is not None and tensor.is_float for tensor in (*operator.inputs, *operator.outputs))
