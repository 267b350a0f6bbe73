"""From a loop-free `Network` to a `CStep`."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kseq.base.ports import STATE_IN
from kseq.export.c import formulas, moving
from kseq.export.c.graph import CNode, CStep, Interval, View, Weights, copied, each, known, reduced, shaped
from kseq.export.c.weighing import DEEPEST, Weigher
from kseq.export.network import ir
from kseq.export.network.ir import Network, Operator, Value
from kseq.export.network.lowering import RESHAPES
from kseq.export.quantize.observing import states_of

_SAME_PADDING = 0
_SHORTEST_RUN = 16  # Of a window. Shorter runs are first copied side by side.
_FLAG = np.dtype("uint8")
NO_INTEGER_FORM = {"ATAN2", "REDUCE_PROD"}


def unsupported(network: Network, integer: bool) -> set[str]:
    """The names of the operators that no C is printed for."""
    fixed, missing = set(), set()

    def is_fixed(x: Value | None) -> bool:
        return x is None or x.data is not None or x in fixed

    def has_rule(op: Operator) -> bool:
        if op.name in RESHAPES or (op.name in moving.MOVED and all(map(is_fixed, _settings(op)))):
            return True
        if op.name not in {*formulas.FORMULAS, *_RULES}:
            return False
        lacks_type = (
            integer and op.name in NO_INTEGER_FORM if op.operand.is_float else formulas.needs_reals(op)
        )
        return not lacks_type and (op.name not in formulas.WITH_AXES or is_fixed(op.inputs[1]))

    for op in network.operators:
        kinds = {x.dtype for x in (*op.inputs, *op.outputs) if x}
        if op.name in ("WHILE", "IF") or any(k.kind not in "biu" and k != np.float32 for k in kinds):
            missing.add(op.name)
        elif op.name in ("SHAPE", "ZEROS_LIKE") or (all(map(is_fixed, op.inputs)) and _is_pure(op)):
            fixed.update(op.outputs)
        elif not has_rule(op):
            missing.add(op.name)
    return missing


def read(network: Network, weigher: Weigher, interval: Callable[[Value], Interval] | None) -> CStep:
    """`interval` gives the values that calibration met."""
    return _StepReader(weigher, interval).step(network)


def _note_before_bias(node: CNode) -> None:
    """Calibration saw a product only with its bias. The bound that its terms prove would waste many bits."""
    if node.op == "add" and node.seen:
        total, bias = (view.node for view in node.operands)
        if bias.op == "constant" and total.seen is None and node.operands[0].is_whole:
            total.seen = node.seen[0] - float(bias.data.max()), node.seen[1] - float(bias.data.min())


def _is_pure(op: Operator) -> bool:
    return not op.name.startswith(("RANDOM", "MULTINOMIAL"))


def _settings(op: Operator) -> list[Any]:
    moved = range(len(op.inputs))[moving.MOVED[op.name]]
    return [x for place, x in enumerate(op.inputs) if place not in moved]


class _StepReader:
    def __init__(self, weigher: Weigher, interval: Callable[[Value], Interval] | None) -> None:
        self._weigher, self._interval, self._space = weigher, interval, moving.Addresses()
        self._tensors: dict[Value, View | np.ndarray] = {}  # An array holds addresses.
        self._folded: dict[Value, Value] = {}
        self._unweighted: set[Value] = set()  # What comes of an input with no weights between

    def step(self, network: Network) -> CStep:
        pairs, step = states_of(network), CStep({}, {}, {})
        given = {}
        for name, x in network.inputs.items():
            given[name] = CNode("state" if name in pairs else "input", math.prod(x.shape), _stored(x))
            view = given[name].view(x.shape)
            self._note(x, formulas.cast(view, x.dtype))
            self._unweighted |= set() if name in pairs else {x}
        for operator in network.operators:
            self._read(
                dataclasses.replace(operator, inputs=[self._folded.get(x, x) for x in operator.inputs])
            )
        step.inputs = {name: node for name, node in given.items() if name not in pairs}
        for before, after in pairs.items():
            step.states[before.removeprefix(STATE_IN)] = given[before], self._whole(network.outputs[after])
        for name, y in network.outputs.items():
            if name not in pairs.values():
                seen = self._interval(y) if self._interval and y.is_float and y.data is None else None
                port = CNode("output", math.prod(y.shape), _stored(y), seen=seen)
                is_flag = y.dtype == bool
                new = moving.joined([formulas.cast(self.view(y), _FLAG)]) if is_flag else self._whole(y)
                step.outputs[name] = port, new
        return step

    def view(self, x: Value) -> View:
        x = self._folded.get(x, x)
        if x not in self._tensors:
            self._tensors[x] = known(x.data, formulas.kind_of(x.dtype))
        tensor = self._tensors[x]
        if not isinstance(tensor, View):
            tensor = self._tensors[x] = self._space.view(tensor)
        return tensor

    def addresses(self, x: Value) -> np.ndarray:
        if 0 in x.shape:
            return np.zeros(x.shape, int)
        tensor = self._tensors[x] if x in self._tensors else self.view(x)
        return self._space.of(tensor) if isinstance(tensor, View) else tensor

    def _whole(self, x: Value) -> CNode:
        return self._space.join(self.addresses(x))

    def _note(self, x: Value, view: View) -> None:
        self._tensors[x] = shaped(view, x.shape)
        if self._interval and x.is_float and view.node.seen is None and view.is_whole:
            view.node.seen = self._interval(x)
            _note_before_bias(view.node)

    def _read(self, op: Operator) -> None:
        y = op.outputs[0]
        if op.name not in _WEIGHTED and not self._unweighted.isdisjoint(op.inputs):
            self._unweighted.update(op.outputs)
        if all(0 in y.shape for y in op.outputs):
            return
        if op.name in ("SHAPE", "ZEROS_LIKE"):
            shape = op.inputs[0].shape
            self._folded[y] = ir.constant(shape if op.name == "SHAPE" else np.zeros(shape), y.dtype)
        elif all(x is None or x.data is not None for x in op.inputs):
            self._folded |= {
                y: ir.constant(v, y.dtype) for y, v in zip(op.outputs, moving.evaluated(op), strict=True)
            }
        elif op.name in RESHAPES:
            tensor = self._tensors[op.inputs[0]] if op.inputs[0].data is None else self.view(op.inputs[0])
            view = tensor.reshaped(y.shape) if isinstance(tensor, View) else None
            self._tensors[y] = view or self.addresses(op.inputs[0]).reshape(y.shape)
        elif op.name in moving.MOVED and all(x.data is not None for x in _settings(op)):
            self._move(op)
        elif op.name in _RULES:
            self._note(y, formulas.activated(op.options, _RULES[op.name](self, op, *op.inputs)))
        else:
            result = formulas.FORMULAS[op.name](op, *map(self.view, op.inputs))
            self._note(y, formulas.activated(op.options, result))

    def _move(self, op: Operator) -> None:
        table = copy.copy(op.options)
        if is_fused := getattr(table, "fusedActivationFunction", 0):
            table.fusedActivationFunction = 0
        given = list(map(self.addresses, op.inputs[moving.MOVED[op.name]]))
        dtype = formulas.kind_of(op.outputs[0].dtype)
        results = self._space.moved(dataclasses.replace(op, options=table), given, dtype)
        self._tensors |= dict(zip(op.outputs, results, strict=True))
        if is_fused:
            self._note(op.outputs[0], formulas.activated(op.options, self.view(op.outputs[0])))

    def _product(self, x: Value, runs: Sequence[View], weights: Value, bias: Value | None) -> View:
        """Each of `runs` is [..., depth], and they meet the weights side by side."""
        rows, columns = runs[0].shape[:-1], weights.shape[0]
        has_bias = bias is not None and bias.data is not None
        if weights.data is None or not self._weigher.has_kernel(weights):
            matrix, total, start = (
                shaped(self.view(weights), (columns, math.prod(weights.shape[1:]))),
                None,
                0,
            )
            for run in runs:
                part = formulas.matrix_product(run, matrix.sliced(1, start, run.shape[-1]))
                total, start = each("add", total, part) if total else part, start + run.shape[-1]
            assert total
            return each("add", total, self.view(bias)) if bias else total
        offsets = np.broadcast_to(bias.data, columns) if bias and has_bias else np.zeros(columns, "float32")  # type: ignore[arg-type]
        node, start = CNode("product", math.prod(rows) * columns, data=Weights([], offsets)), 0
        for run in runs:
            is_readable = run.node.op != "constant" and (run.strides[-1] == 1 or run.shape[-1] == 1)
            run, depth = run if is_readable else copied(run), run.shape[-1]
            count = -(-depth // DEEPEST) if self._weigher.rounds(weights) else 1
            size = depth if count == 1 else -(-depth // count // 16) * 16
            for at in range(0, depth, size):
                node.operands.append(part := run.sliced(-1, at, min(size, depth - at)))
                node.data.matrices.append(
                    self._weigher.matrix(
                        weights, start, start := start + part.shape[-1], x in self._unweighted
                    )
                )
        result = node.view((*rows, columns))
        return each("add", result, self.view(bias)) if bias and not has_bias else result

    def dense(self, op: Operator, x: Value, weights: Value, bias: Value | None = None) -> View:
        depth = weights.shape[1]
        return self._product(x, [shaped(self.view(x), (math.prod(x.shape) // depth, depth))], weights, bias)

    def batch_product(self, op: Operator, a: Value, b: Value) -> View:
        def turned(x: Value, flip: bool) -> View:
            return self.view(x).transposed([*range(len(x.shape) - 2), *((-1, -2) if flip else (-2, -1))])

        return formulas.matrix_product(turned(a, op.options.adjX), turned(b, not op.options.adjY))

    def _windows(self, op: Operator, x: np.ndarray, kernel: Sequence[int], edges: bool = False) -> View:
        """[batch, height, width, the kernel's height, its width, channels], padded with zeros or `edges`."""
        table, counts = op.options, op.outputs[0].shape[1:3]
        strides = table.strideH, table.strideW
        gaps = getattr(table, "dilationHFactor", 1), getattr(table, "dilationWFactor", 1)
        sides = [(0, 0), *_padding(x.shape[1:3], counts, kernel, strides, gaps, table.padding), (0, 0)]
        zero = self._space.zero(formulas.REAL)
        return self._slid(
            np.pad(x, sides, "edge") if edges else np.pad(x, sides, constant_values=zero),
            counts,
            kernel,
            strides,
            gaps,
        )

    def _slid(
        self, x: np.ndarray, counts: Sequence[int], kernel: Sequence[int], strides: Any, gaps: Any
    ) -> View:
        def windows(whole: View) -> View:
            batch, down, across, channel = whole.strides
            steps = batch, down * strides[0], across * strides[1], down * gaps[0], across * gaps[1], channel
            return View(whole.node, whole.offset, (len(x), *counts, *kernel, x.shape[3]), steps)

        places = windows(CNode("input", x.size).view(x.shape))
        if places.size < x.size:  # As where a dilated kernel meets its history
            return self._space.view(x.ravel()[places.places()])
        return windows(self._space.view(x))

    def _convolved(self, x: Value, windows: View, weights: Value, bias: Value | None) -> View:
        rows, (height, width, channels) = windows.shape[:3], windows.shape[3:]
        for count in 1, height, height * width:
            depth = height * width * channels // count
            runs = windows.reshaped((*rows, count, depth) if count <= height else windows.shape)
            if runs and (count == 1 or (depth >= _SHORTEST_RUN and math.prod(rows) > 1)):
                corners = View(runs.node, runs.offset, runs.shape[3:-1], runs.strides[3:-1]).places().ravel()
                first = runs.transposed([0, 1, 2, -1])
                return self._product(x, [first._replace(offset=int(at)) for at in corners], weights, bias)
        return self._product(
            x, [copied(windows).node.view((*rows, height * width * channels))], weights, bias
        )

    def convolution(self, op: Operator, x: Value, weights: Value, bias: Value | None = None) -> View:
        groups = x.shape[3] // weights.shape[3]
        windows = self._windows(op, self.addresses(x), weights.shape[1:3])
        if groups == 1:
            return self._convolved(x, windows, weights, bias)
        kernels = shaped(self.view(weights), (groups, weights.shape[0] // groups, *weights.shape[1:]))
        windows = shaped(windows, (*windows.shape[:5], groups, weights.shape[3]))
        total = reduced(
            "add", each("mul", windows.transposed([0, 1, 2, 5, None, 3, 4, 6]), kernels), [5, 6, 7]
        )
        return self._biased(op, total, bias)

    def transposed_convolution(
        self, op: Operator, _: Value, weights: Value, x: Value, bias: Value | None = None
    ) -> View:
        """A convolution, back to front, of the input with zeros between its values."""
        table, counts, kernel = op.options, op.outputs[0].shape[1:3], weights.shape[1:3]
        strides = table.strideH, table.strideW
        sides = _padding(counts, x.shape[1:3], kernel, strides, (1, 1), table.padding)
        sizes = (
            count + size - 1 + max(size, stride)
            for count, size, stride in zip(counts, kernel, strides, strict=True)
        )
        spread = np.full((x.shape[0], *sizes, x.shape[3]), self._space.zero(formulas.REAL))
        down, across = (
            size - 1 - before + stride * np.arange(count)
            for size, (before, _), stride, count in zip(kernel, sides, strides, x.shape[1:3], strict=True)
        )
        spread[:, down[:, None], across] = self.addresses(x)
        windows = self._slid(spread, counts, kernel, (1, 1), (1, 1))
        if weights.data is None:
            back = windows.sliced(3, kernel[0] - 1, kernel[0]).sliced(4, kernel[1] - 1, kernel[1])
            strides_back = (*back.strides[:3], -back.strides[3], -back.strides[4], back.strides[5])
            return self._convolved(x, back._replace(strides=strides_back), weights, bias)
        return self._convolved(x, windows, ir.constant(weights.data[:, ::-1, ::-1]), bias)

    def depthwise(self, op: Operator, x: Value, weights: Value, bias: Value | None = None) -> View:
        kernel = weights.shape[1:3]
        windows = self._windows(op, self.addresses(x), kernel).transposed([0, 1, 2, 5, None, 3, 4])
        kernels = shaped(self.view(weights), (*kernel, x.shape[3], weights.shape[3] // x.shape[3]))
        return self._biased(
            op, reduced("add", each("mul", windows, kernels.transposed([2, 3, 0, 1])), [5, 6]), bias
        )

    def _biased(self, op: Operator, total: View, bias: Value | None) -> View:
        total = shaped(total, op.outputs[0].shape)
        return each("add", total, self.view(bias)) if bias else total

    def pooling(self, op: Operator, x: Value) -> View:
        table, is_max = op.options, op.name == "MAX_POOL_2D"
        kernel, strides, shape = (
            (table.filterHeight, table.filterWidth),
            (table.strideH, table.strideW),
            op.outputs[0].shape,
        )
        windows = self._windows(op, self.addresses(x), kernel, edges=is_max)
        total = shaped(reduced("maximum" if is_max else "add", windows, [3, 4]), shape)
        if is_max:
            return total
        sides = _padding(x.shape[1:3], shape[1:3], kernel, strides, (1, 1), table.padding)
        down, across = (
            np.convolve(np.pad(np.ones(x.shape[axis]), sides[axis - 1]), np.ones(size), "valid")[::stride][
                : shape[axis]
            ]
            for axis, size, stride in zip((1, 2), kernel, strides, strict=True)
        )
        return each("mul", total, known(1 / np.outer(down, across)[..., None]))

    def bilinear(self, op: Operator, x: Value, size: Value) -> View:
        """A ramp, resized, says where each value lies between its neighbours."""
        result = self.view(x)
        for axis in 1, 2:
            shape, count = [1, 1, 1, 1], op.outputs[0].shape[axis]
            shape[axis] = -1
            ramp = ir.constant(np.arange(x.shape[axis]).reshape(shape))
            wanted = ir.constant(np.zeros(count).reshape(shape)).like()
            operands = [ramp, ir.constant(wanted.shape[1:3], "int32")]
            (places,) = moving.evaluated(Operator(op.name, operands, [wanted], op.options))
            low, high = (
                self._space.view(
                    self._space.of(result).take(side(places.ravel()).astype(int), axis, mode="clip")
                )
                for side in (np.floor, np.ceil)
            )
            result = each("add", low, each("mul", each("sub", high, low), known(places % 1)))
        return result

    def running_sum(self, op: Operator, x: Value, axis: Value) -> View:
        """Each round adds the sums that lie twice as far back."""
        assert axis.data is not None
        along, way = axis.data.item(), -1 if op.options.reverse else 1
        count, total = x.shape[along], self.view(x)

        def earlier(lag: int) -> View:
            moved = np.moveaxis(np.roll(self._space.of(total), way * lag, along), along, 0)
            moved[::way][:lag] = self._space.zero(x.dtype)
            return self._space.view(np.moveaxis(moved, 0, along))

        total = earlier(1) if op.options.exclusive else total
        for power in range((count - 1).bit_length()):
            total = each("add", total, earlier(2**power))
        return total

    def gather(self, op: Operator, table: Value, ids: Value) -> View:
        """Only the rows of an embedding that are looked up are widened."""
        axis = op.options.axis % len(table.shape)
        if (
            table.data is None
            or not table.is_float
            or op.options.batchDims
            or axis
            or not self._weigher.rounds(table)
        ):
            return formulas.FORMULAS[op.name](op, self.view(table), self.view(ids))
        rounded = self._weigher.table(table, axis)
        assert rounded.grid
        scales = known(rounded.grid.scale.reshape(-1, *[1] * (len(table.shape) - 1)))
        steps, scales = (formulas.gathered(x, self.view(ids), 0) for x in (self.view(rounded), scales))
        return each("mul", formulas.cast(steps, table.dtype), scales)


def _stored(port: Value) -> np.dtype:
    return _FLAG if port.dtype == bool else port.dtype


def _padding(
    sizes: Any, counts: Any, kernel: Any, strides: Any, gaps: Any, kind: int
) -> list[tuple[int, int]]:
    reaches = [
        (n - 1) * s + (k - 1) * g + 1 for n, k, s, g in zip(counts, kernel, strides, gaps, strict=True)
    ]
    totals = [
        max(reach - size, 0) * (kind == _SAME_PADDING) for reach, size in zip(reaches, sizes, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


_WEIGHTED = {"FULLY_CONNECTED", "CONV_2D", "TRANSPOSE_CONV", "GATHER"}
_RULES: dict[str, Callable[..., View]] = {
    "FULLY_CONNECTED": _StepReader.dense,
    "BATCH_MATMUL": _StepReader.batch_product,
    "CONV_2D": _StepReader.convolution,
    "TRANSPOSE_CONV": _StepReader.transposed_convolution,
    "DEPTHWISE_CONV_2D": _StepReader.depthwise,
    "MAX_POOL_2D": _StepReader.pooling,
    "AVERAGE_POOL_2D": _StepReader.pooling,
    "RESIZE_BILINEAR": _StepReader.bilinear,
    "CUMSUM": _StepReader.running_sum,
    "GATHER": _StepReader.gather,
}
