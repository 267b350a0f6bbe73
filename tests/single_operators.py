"""Networks of one operator, in each type, with inputs and the outputs that NumPy gives."""

import functools
import math
from typing import NamedTuple

import numpy as np

from kseq.export.network import ir
from kseq.export.network.ir import Grid, options

TYPES = ("float32", "int8", "int16", "int32", "bool")
FIXED = {
    "LOGISTIC": {"int8": Grid(8, 1 / 256, -128), "int16": Grid(16, 2**-15)},
    "SOFTMAX": {"int8": Grid(8, 1 / 256, -128), "int16": Grid(16, 2**-15)},
    "TANH": {"int8": Grid(8, 1 / 128), "int16": Grid(16, 2**-15)},
    "L2_NORMALIZATION": {"int8": Grid(8, 1 / 128)},
    "LOG_SOFTMAX": {"int8": Grid(8, 1 / 16, 127)},
}


class Case(NamedTuple):
    operator: ir.Operator
    inputs: list[np.ndarray]
    expected: list[np.ndarray]

    @property
    def network(self):
        given = [x for x in self.operator.inputs if x and x.data is None]
        sides = [
            {f"{k}{i}": x for i, x in enumerate(xs)} for k, xs in (("x", given), ("y", self.operator.outputs))
        ]
        return ir.Network([self.operator], *sides)

    def matches(self, outputs):
        """To within a few steps of the coarsest grid, as a share of the largest output."""
        grids = [x.grid for x in (*self.operator.inputs, *self.operator.outputs) if x and x.grid]
        limit = {8: 0.03, 16: 0.003, 32: 0.003}[min(grid.bits for grid in grids)] if grids else 1e-5
        return all(
            np.abs(decoded(y.grid, codes) * 1.0 - wanted).max()
            <= limit * max(np.abs(wanted * 1.0).max(), 1e-9)
            for y, codes, wanted in zip(self.operator.outputs, outputs, self.expected, strict=True)
        )


def decoded(grid, codes):
    return (codes.astype(float) - grid.zero_point) * grid.scale if grid else codes


def grid_of(values, dtype):
    if dtype not in ("int8", "int16"):
        return None
    low, high = min(values.min(), 0) * 1.05, max(values.max(), 0) * 1.05
    if dtype == "int16":
        return Grid(16, float(np.float32(max(-low, high) / 32767)))
    return Grid(8, scale := float(np.float32((high - low) / 255)), round(-128 - low / scale))


def draw(shape, dtype, low=-2.0, seed=0):
    values = np.random.default_rng(seed).uniform(low, 3, shape)
    return values > 0.5 if dtype == "bool" else np.round(values * 3) if dtype == "int32" else values


def ints(*values):
    return ir.constant(values[0] if len(values) == 1 else values, "int32")


def case(name, dtype, function, *operands, table=None, low=-2.0, moves=False, to=None):
    """An operand is a shape to draw an input for, an array to take as an input, or a constant."""
    inputs, fed, values = [], [], []
    shared = grid_of(np.array([low, 3]), dtype)
    for seed, operand in enumerate(operands):
        if isinstance(operand, tuple):
            x = draw(operand, dtype, low, seed)
            grid = shared if moves else grid_of(x, dtype)
            operand = np.asarray(grid.encode(x) if grid else x, dtype)
        else:
            grid = None
        if isinstance(operand, np.ndarray):
            fed.append(operand)
            values.append(decoded(grid, operand))
            operand = ir.Value(operand.shape, operand.dtype, grid=grid)
        inputs.append(operand)
    results = function(*values)
    results = results if isinstance(results, list) else [np.asarray(results)]
    to = to or dtype
    grids = [
        FIXED.get(name, {}).get(to) or (shared if moves and to == dtype else grid_of(y, to)) for y in results
    ]
    outputs = [ir.Value(y.shape, np.dtype(to), grid=grid) for y, grid in zip(results, grids, strict=True)]
    return Case(ir.Operator(name, inputs, outputs, table), fed, results)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def elementwise(t):
    shape = (1, 3, 8)
    functions = {
        "ABS": np.abs,
        "NEG": np.negative,
        "SQUARE": np.square,
        "EXP": np.exp,
        "SIN": np.sin,
        "COS": np.cos,
        "TANH": np.tanh,
        "FLOOR": np.floor,
        "CEIL": np.ceil,
        "ROUND": np.round,
        "ZEROS_LIKE": lambda x: x * 0 + 1e-30,
        "RELU": lambda x: np.maximum(x, 0),
        "RELU6": lambda x: np.clip(x, 0, 6),
        "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
        "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
        "HARD_SWISH": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        "LOG_SOFTMAX": lambda x: np.log(softmax(x)),
    }
    for name, function in functions.items():
        yield "", case(name, t, function, shape)
    for name, function in {"SQRT": np.sqrt, "RSQRT": lambda x: x**-0.5, "LOG": np.log}.items():
        yield "", case(name, t, function, shape, low=0.5)
    gelu = np.vectorize(lambda x: x * (1 + math.erf(x / 2**0.5)) / 2)
    yield "", case("GELU", t, gelu, shape, table=options("Gelu"))
    yield "", case("SOFTMAX", t, softmax, shape, table=options("Softmax", beta=1.0))
    leaky = options("LeakyRelu", alpha=0.2)
    yield "", case("LEAKY_RELU", t, lambda x: np.maximum(x, x / 5), shape, table=leaky)
    unit = options("L2Norm")
    yield (
        "",
        case("L2_NORMALIZATION", t, lambda x: x / np.linalg.norm(x, axis=-1)[..., None], shape, table=unit),
    )
    yield "", case("ADD_N", t, lambda a, b, c: a + b + c, shape, shape, shape)


PAIRS = {
    "": [(1, 3, 8), (1, 3, 8)],
    "broadcast": [(2, 3, 1, 4), (1, 5, 4)],
    "rank 5": [(2, 2, 3, 1, 4), (1, 5, 4)],
}


def binary(t):
    arithmetic = {
        "ADD": (np.add, options("Add", potScaleInt16=False)),
        "SUB": (np.subtract, options("Sub", potScaleInt16=False)),
        "MUL": (np.multiply, options("Mul")),
        "SQUARED_DIFFERENCE": (lambda a, b: (a - b) ** 2, None),
    }
    quotients = {"DIV": np.floor_divide if t == "int32" else np.divide}
    quotients |= {"FLOOR_DIV": np.floor_divide, "FLOOR_MOD": np.mod} if t in ("float32", "int32") else {}
    for label, shapes in PAIRS.items():
        for name, (function, table) in arithmetic.items():
            yield label, case(name, t, function, *shapes, table=table)
        for name, function in quotients.items():
            yield (
                label,
                case(name, t, function, *shapes, table=options("Div") if name == "DIV" else None, low=1),
            )
        for name in "MAXIMUM", "MINIMUM":
            yield label, case(name, t, getattr(np, name.lower()), *shapes, moves=True)
        for name in "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL":
            yield label, case(name, t, getattr(np, name.lower()), *shapes, moves=True, to="bool")
    yield "", case("PRELU", t, lambda x, a: np.where(x > 0, x, a * x), (1, 3, 8), (8,))
    product = options("BatchMatMul")
    yield "", case("BATCH_MATMUL", t, np.matmul, (2, 3, 4), (2, 4, 5), table=product)


def logic():
    yield "", case("LOGICAL_NOT", "bool", np.logical_not, (3, 4))
    for label, shapes in PAIRS.items():
        for name in "LOGICAL_AND", "LOGICAL_OR":
            yield label, case(name, "bool", getattr(np, name.lower()), *shapes)
        for name in "EQUAL", "NOT_EQUAL":
            yield label, case(name, "bool", getattr(np, name.lower()), *shapes)
    for name, function in ("REDUCE_ALL", np.all), ("REDUCE_ANY", np.any):
        yield (
            "",
            case(name, "bool", lambda x, f=function: f(x, 1), (9, 2), ints([1]), table=options("Reducer")),
        )


def reductions(t):
    functions = {"SUM": np.sum, "MEAN": np.mean, "REDUCE_MAX": np.max, "REDUCE_MIN": np.min}
    for label, shape, axes, keep in [
        ("", (1, 6, 4), (1,), False),
        ("last", (1, 6, 4), (-1,), True),
        ("rank 4", (2, 3, 6, 4), (3,), False),
        ("image", (1, 3, 6, 4), (1, 2), True),
        ("flat image", (1, 3, 6, 4), (1, 2), False),
        ("rank 5", (2, 2, 3, 5, 4), (3,), False),
    ]:
        for name, function in functions.items():
            if (name, t) != ("MEAN", "int32"):

                def reduced(x, f=function, axes=axes, keep=keep):
                    return f(x, axes, keepdims=keep)

                table = options("Reducer", keepDims=keep)
                yield (
                    label,
                    case(name, t, reduced, shape, ints(list(axes)), table=table, moves="REDUCE" in name),
                )
    for name, function in ("ARG_MAX", np.argmax), ("ARG_MIN", np.argmin):
        table = options(name.title().replace("_", ""), outputType=2)
        yield "", case(name, t, lambda x, f=function: f(x, 1), (3, 6), ints(1), table=table, to="int32")
    yield "", case("CUMSUM", t, lambda x: np.cumsum(x, 1), (3, 6), ints(1), table=options("Cumsum"))


def movers(t):
    def moved(name, function, *operands, table=None):
        return case(name, t, function, *operands, table=table, moves=True)

    for label, lead in ("", ()), ("rank 5", (2, 2)), ("rank 6", (2, 1, 2)):
        s, n = (*lead, 2, 4, 3), len(lead)
        order, sides = [*range(n), n + 2, n, n + 1], [[0, 0]] * (n + 1) + [[2, 1], [0, 0]]
        start, end = [0] * n + [0, 1, 0], [*lead, 2, 3, 3]
        for each in [
            moved("RESHAPE", lambda x: x.reshape(-1), s, ints([math.prod(s)])),
            moved("TRANSPOSE", lambda x, o=order: x.transpose(o), s, ints(order)),
            moved("SLICE", lambda x: x[..., 1:3, :], s, ints(start), ints(np.subtract(end, start))),
            moved(
                "STRIDED_SLICE",
                lambda x: x[..., 1:3, :],
                s,
                ints(start),
                ints(end),
                ints([1] * len(s)),
                table=options("StridedSlice"),
            ),
            moved("SPLIT", lambda x: np.split(x, 2, -2), ints(n + 1), s, table=options("Split", numSplits=2)),
            moved(
                "SPLIT_V",
                lambda x: np.split(x, [1], -2),
                s,
                ints(1, 3),
                ints(n + 1),
                table=options("SplitV", numSplits=2),
            ),
            moved(
                "UNPACK", lambda x: list(np.moveaxis(x, -2, 0)), s, table=options("Unpack", num=4, axis=n + 1)
            ),
            moved(
                "PACK",
                lambda *xs: np.stack(xs, 1),
                s[1:],
                s[1:],
                table=options("Pack", valuesCount=2, axis=1),
            ),
            moved(
                "CONCATENATION",
                lambda *xs: np.concatenate(xs, 1),
                s,
                s,
                table=options("Concatenation", axis=1),
            ),
            moved("PAD", lambda x, p=sides: np.pad(x, p), s, ints(sides)),
            moved("BROADCAST_TO", lambda x, s=s: np.broadcast_to(x, s), (*s[:-2], 1, 3), ints(s)),
            moved("SELECT_V2", np.where, draw((*s[:-1], 1), "bool"), s, (3,)),
        ]:
            yield label, each
    s, sides, rows = (2, 4, 3), [[0, 0], [2, 1], [0, 0]], np.array([[1, 0, 1]], "int32")
    yield (
        "eleven",
        moved("CONCATENATION", lambda *xs: np.concatenate(xs), *[s] * 11, table=options("Concatenation")),
    )
    yield (
        "backwards",
        moved(
            "STRIDED_SLICE",
            lambda x: x[:, ::-1],
            s,
            ints(0, 0, 0),
            ints(0, 0, 0),
            ints(1, -1, 1),
            table=options("StridedSlice", beginMask=7, endMask=7),
        ),
    )
    yield (
        "shrunk",
        moved(
            "STRIDED_SLICE",
            lambda x: x[:, -1],
            s,
            ints(0, -1, 0),
            ints(0, 0, 0),
            ints(1, 1, 1),
            table=options("StridedSlice", beginMask=5, endMask=5, shrinkAxisMask=2),
        ),
    )
    yield (
        "ellipsis",
        moved(
            "STRIDED_SLICE",
            lambda x: x[..., 1:2],
            s,
            ints(0, 1),
            ints(0, 2),
            ints(1, 1),
            table=options("StridedSlice", ellipsisMask=1),
        ),
    )
    yield (
        "new axis",
        moved(
            "STRIDED_SLICE",
            lambda x: x[:, None, 1:3],
            s,
            ints(0, 0, 1),
            ints(2, 0, 3),
            ints(1, 1, 1),
            table=options("StridedSlice", newAxisMask=2),
        ),
    )
    yield (
        "last",
        moved(
            "PACK",
            lambda *xs: np.stack(xs, -1),
            *[(2, 3)] * 12,
            table=options("Pack", valuesCount=12, axis=-1),
        ),
    )
    yield (
        "last",
        moved("UNPACK", lambda x: list(np.moveaxis(x, -1, 0)), s, table=options("Unpack", num=3, axis=-1)),
    )
    yield "one", moved("UNPACK", list, (1, 1, 3), table=options("Unpack", num=1))
    yield "repeat", moved("TILE", lambda x: np.tile(x, (1, 5, 2)), (2, 1, 3), ints(1, 5, 2))
    yield (
        "padded",
        moved(
            "SPACE_TO_BATCH_ND",
            lambda x: np.pad(x[0], [(1, 1), (0, 0)]).reshape(3, 2, 3).swapaxes(0, 1),
            (1, 4, 3),
            ints([2]),
            ints([[1, 1]]),
        ),
    )
    yield "same", moved("SELECT_V2", np.where, draw(s, "bool"), s, s)
    yield "one flag", moved("SELECT_V2", np.where, np.array([[True]]), (1, 4), (1, 4))
    yield "one value", moved("SELECT_V2", np.where, np.array([[True]]), (1, 1), ())
    yield "int64", moved("GATHER", lambda x, i: x[i], s, rows.astype("int64"), table=options("Gather"))
    yield "axis 1", moved("GATHER", lambda x, i: x[:, i], s, rows, table=options("Gather", axis=1))
    for each in [
        moved("SELECT", np.where, draw(s, "bool"), s, s),
        moved("EXPAND_DIMS", lambda x: x[None], s, ints(0)),
        moved("SQUEEZE", lambda x: x[0], (1, 4), table=options("Squeeze", squeezeDims=[0])),
        moved("PADV2", lambda x, v: np.pad(x, sides, constant_values=v), s, ints(sides), ()),
        moved(
            "MIRROR_PAD", lambda x: np.pad(x, sides, "reflect"), s, ints(sides), table=options("MirrorPad")
        ),
        moved("TILE", lambda x: np.tile(x, (1, 2, 1)), s, ints(1, 2, 1)),
        moved("FILL", lambda x: np.full(s, x), ints(s), ()),
        moved("REVERSE_V2", lambda x: x[:, ::-1], s, ints([1])),
        moved("GATHER", lambda x, i: x[i], s, rows, table=options("Gather")),
        moved("GATHER_ND", lambda x, i: x[i[:, 0]], s, rows.T.copy()),
        moved("EMBEDDING_LOOKUP", lambda i, x: x[i], rows[0], (2, 4)),
        moved("DYNAMIC_UPDATE_SLICE", lambda x, y: np.concatenate([x[:1], y]), s, (1, 4, 3), ints(1, 0, 0)),
        moved(
            "SPACE_TO_BATCH_ND",
            lambda x: np.concatenate([x[:, ::2], x[:, 1::2]]),
            (1, 4, 3),
            ints([2]),
            ints([[0, 0]]),
        ),
        moved("BATCH_TO_SPACE_ND", lambda x: np.stack(x, 1).reshape(1, 8, 3), s, ints([2]), ints([[0, 0]])),
    ]:
        yield "", each
    window = options("Pool2D", padding=1, strideW=2, strideH=1, filterWidth=2, filterHeight=1)
    for name, function in ("MAX_POOL_2D", np.max), ("AVERAGE_POOL_2D", np.mean):
        if t not in ("int32", "bool"):
            yield (
                "",
                moved(name, lambda x, f=function: f(x.reshape(1, 1, 3, 2, 4), 3), (1, 1, 6, 4), table=window),
            )


def products(t):
    def product(name, shape, kernel, function, table, axis=None, bias=True):
        w = draw(kernel, "float32", seed=5) * np.linspace(0.2, 1, kernel[0]).reshape(
            -1, *[1] * (len(kernel) - 1)
        )
        b = draw(kernel[axis or 0], "float32", seed=6) * bias
        made = case(name, t, lambda x: function(x, w) + b, shape, table=table)
        weights, offsets = ir.constant(w), ir.constant(b)
        if grid := made.operator.inputs[0].grid:
            others = tuple(i for i in range(w.ndim) if i != axis)
            scale = np.abs(w).max(others, keepdims=True) / 127
            flat = scale.item() if axis is None else scale.ravel()
            weights = ir.constant(np.round(w / scale), "int8", Grid(8, flat, 0, axis or 0))
            wide = Grid(4 * grid.bits, flat * grid.scale)
            offsets = ir.constant(wide.encode(b), wide.dtype, wide)
        made.operator.inputs += [weights, offsets if bias else None]
        return made

    def dense(x, w):
        return x @ w.T

    flat, kept = options("FullyConnected"), options("FullyConnected", keepNumDims=True)
    yield "", product("FULLY_CONNECTED", (2, 8), (5, 8), dense, flat)
    yield "no bias", product("FULLY_CONNECTED", (2, 8), (5, 8), dense, flat, bias=False)
    yield "rank 3", product("FULLY_CONNECTED", (3, 2, 8), (5, 8), dense, kept)
    yield "rows", product("FULLY_CONNECTED", (2, 8), (5, 8), dense, flat, 0)
    for label, gap in ("", 1), ("dilated", 2):
        settings = {"padding": 1, "strideW": 1, "strideH": 1, "dilationWFactor": gap}

        def full(x, w, gap=gap):
            return x[:, :, :-gap] @ w[:, 0, 0].T + x[:, :, gap:] @ w[:, 0, 1].T

        def depthwise(x, w, gap=gap):
            return x[:, :, :-gap] * w[0, 0, 0] + x[:, :, gap:] * w[0, 0, 1]

        yield label, product("CONV_2D", (1, 1, 6, 4), (5, 1, 2, 4), full, options("Conv2D", **settings), 0)
        table = options("DepthwiseConv2D", depthMultiplier=1, **settings)
        yield label, product("DEPTHWISE_CONV_2D", (1, 1, 6, 4), (1, 1, 2, 4), depthwise, table, 3)

    def uneven(x, w):
        x = np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 0)])
        return sum(x[:, :, i : i + 6] @ w[:, 0, i].T for i in range(4))

    yield (
        "uneven",
        product("CONV_2D", (1, 1, 6, 4), (5, 1, 4, 4), uneven, options("Conv2D", strideW=1, strideH=1), 0),
    )

    def grouped(x, w):
        return np.concatenate([x[..., :2] @ w[:2, 0, 0].T, x[..., 2:] @ w[2:, 0, 0].T], -1)

    yield "groups", product("CONV_2D", (1, 1, 6, 4), (4, 1, 1, 2), grouped, options("Conv2D", **settings), 0)


def conversions():
    for source in (*TYPES, "int64"):
        for target in (*TYPES, "int64"):
            codes = np.array([[0, 1, 5, -7]]).astype(source)
            sides = [[ir.Value(codes.shape, np.dtype(t))] for t in (source, target)]
            yield f"to {target}", source, Case(ir.Operator("CAST", *sides), [codes], [codes.astype(target)])
    grids = {"float32": None, "int8": Grid(8, 0.03, 9), "int16": Grid(16, 0.0002), "int32": Grid(32, 0.03, 9)}
    for source, before in grids.items():
        for target, after in grids.items():
            if before or after:
                x = draw((2, 9), "float32")
                codes = before.encode(x) if before else x.astype(source)
                after = after and after._replace(scale=after.scale * 0.9)
                sides = [
                    [ir.Value(x.shape, np.dtype(t), grid=g)] for t, g in ((source, before), (target, after))
                ]
                operator = ir.Operator("QUANTIZE" if after else "DEQUANTIZE", *sides)
                yield f"to {target}", source, Case(operator, [codes], [decoded(before, codes)])


@functools.cache
def all_cases():
    """Under names such as "ADD int8 broadcast"."""
    found = [*conversions(), *((label, "bool", each) for label, each in logic())]
    for t in TYPES:
        families = (
            [movers] + [binary, reductions, elementwise] * (t != "bool") + [products] * (t in TYPES[:3])
        )
        found += [(label, t, each) for family in families for label, each in family(t)]
    return {f"{each.operator.name} {t} {label}".strip(): each for label, t, each in found}
