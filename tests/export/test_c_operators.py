"""Each operator, printed as C, gives what NumPy gives. Many share a file, since compiling takes the time."""

import numpy as np
import pytest
from c_programs import FORMS, SANITIZED, WIDEST, Program, decoded, encoded
from single_operators import all_cases, case, draw, ints

from kseq.export.c import formulas, moving, reading
from kseq.export.c.source import header_of, printed
from kseq.export.c.weighing import Precision
from kseq.export.network import ir
from kseq.export.network.ir import options
from kseq.export.quantize.observing import Observations


def further_cases():
    """Of operators that only C has rules of its own for."""
    t, s, image = "float32", (2, 3, 7), (1, 2, 3, 4)
    yield case("SIGN", t, np.sign, s)
    yield case("POW", t, np.power, s, s, low=0.5)
    yield case("POW", "int32", lambda x: x**3, s, ints(3))
    yield case("ATAN2", t, np.arctan2, s, s)
    yield case("RELU_0_TO_1", t, lambda x: x.clip(0, 1), s)
    yield case("RELU_N1_TO_1", t, lambda x: x.clip(-1, 1), s)
    yield case("REDUCE_PROD", t, lambda x: x.prod(1), s, ints([1]), table=options("Reducer"))
    yield case("SHAPE", t, lambda x: np.array(s), s, to="int32")
    hot = ints(4), ir.constant(2), ir.constant(-1)
    ids, table = np.array([[3, 0, 9, -1]], "int32"), options("OneHot", axis=-1)
    yield case(
        "ONE_HOT", t, lambda i: np.where(i[..., None] == np.arange(4), 2.0, -1.0), ids, *hot, table=table
    )
    table = options("Cumsum", exclusive=True, reverse=True)
    yield case("CUMSUM", t, lambda x: x[..., ::-1].cumsum(2)[..., ::-1] - x, s, ints(2), table=table)
    yield case("MATRIX_DIAG", t, lambda x: x[..., None] * np.eye(7), s)
    yield case("MATRIX_SET_DIAG", t, lambda x, d: np.where(np.eye(3), d, x), (3, 3), (3,))
    table, size = options("ResizeNearestNeighbor"), ints(4, 6)
    yield case("RESIZE_NEAREST_NEIGHBOR", t, lambda x: x.repeat(2, 1).repeat(2, 2), image, size, table=table)
    table, between = options("ResizeBilinear", alignCorners=True), np.array([[1, 0], [0.5, 0.5], [0, 1]])
    yield case(
        "RESIZE_BILINEAR", t, lambda x: np.einsum("ij,bjwc->biwc", between, x), image, ints(3, 3), table=table
    )
    table = options("SpaceToDepth", blockSize=2)
    yield case("SPACE_TO_DEPTH", t, lambda x: x.reshape(1, 1, 1, 12), (1, 2, 2, 3), table=table)
    table = options("DepthToSpace", blockSize=2)
    yield case("DEPTH_TO_SPACE", t, lambda x: x.reshape(1, 2, 2, 3), (1, 1, 1, 12), table=table)
    table = options("ReverseSequence", seqDim=1)
    yield case("REVERSE_SEQUENCE", t, lambda x: x[:, [1, 0, 2]], s, ints(2, 2), table=table)

    w, table = draw((5, 1, 2, 4), t), options("TransposeConv", padding=1, strideW=2, strideH=1)
    spread = ints(1, 2, 6, 5), ir.constant(w), image
    yield case(
        "TRANSPOSE_CONV",
        t,
        lambda x: np.einsum("bhwc,okc->bhwko", x, w[:, 0]).reshape(1, 2, 6, 5),
        *spread,
        table=table,
    )


def tensors_of(each):
    return [x for x in (*each.operator.inputs, *each.operator.outputs) if x]


@pytest.fixture(scope="module")
def cases():
    """C is printed from a float network, in which no integer stands for a float."""
    plain = {name: each for name, each in all_cases().items() if not any(x.grid for x in tensors_of(each))}
    # No runtime has such kernels as a tanh of int32.
    plain = {
        n: each for n, each in plain.items() if not ("int32" in n and formulas.needs_reals(each.operator))
    }
    return plain | {f"{each.operator.name} {each.inputs[0].dtype} further": each for each in further_cases()}


def written(cases, mode, path):
    """One file of all `cases`. An int8 one is calibrated on their own values."""
    networks = [each.network for each in cases]
    inputs, outputs = (
        {f"{n}{name}": x for n, network in enumerate(networks) for name, x in getattr(network, side).items()}
        for side in ("inputs", "outputs")
    )
    values = [*(x for each in cases for x in each.inputs), *(y for each in cases for y in each.expected)]
    pairs = zip([*inputs.values(), *outputs.values()], values, strict=True)
    intervals = {x: (min(float(v.min()), 0), max(float(v.max()), 0)) for x, v in pairs if x.is_float}
    observed = Observations(intervals, dict.fromkeys(intervals, 10**6), {}, None) if mode == "int8" else None
    network = ir.Network([each.operator for each in cases], inputs, outputs)
    path.write_bytes(source := printed(network, path.stem, Precision(mode), observed).source)
    path.with_suffix(".h").write_bytes(header_of(source))
    return path


def errors_of(cases, path, *flags):
    """By name, as a share of each case's largest output."""
    given = encoded(path, *(x for each in cases.values() for x in each.inputs))
    found = iter(decoded(path, Program(path, *flags)(*given)))
    return {
        name: max(
            np.abs(next(found).ravel() - y.ravel()).max() / max(np.abs(y * 1.0).max(), 1e-9)
            for y in each.expected
        )
        for name, each in cases.items()
    }


def over(errors, limit):
    return {name: error for name, error in errors.items() if not error <= limit}


def test_every_operator_that_has_a_rule_has_a_case(cases):
    assert {each.operator.name for each in cases.values()} >= {
        *formulas.FORMULAS,
        *moving.MOVED,
        *reading._RULES,
    }


def test_a_power_of_integers_that_is_no_short_product_is_refused():
    assert reading.unsupported(case("POW", "int32", np.power, (3,), (3,), low=0).network, False) == {"POW"}


@pytest.mark.parametrize("form", ["plain", WIDEST])
def test_in_float(cases, form, tmp_path):
    path = written(cases.values(), None, tmp_path / "all.c")
    assert over(errors_of(cases, path, "-O0", *FORMS[form][0]), 1e-5) == {}


def test_in_integers(cases, tmp_path):
    lacking = {name for name, each in cases.items() if reading.unsupported(each.network, True)}
    assert lacking == {"ATAN2 float32 further", "REDUCE_PROD float32 further"}
    chosen = {
        n: each for n, each in cases.items() if n not in lacking and any(x.is_float for x in tensors_of(each))
    }
    errors = errors_of(chosen, written(chosen.values(), "int8", tmp_path / "all.c"), "-O0")
    has_weights = {
        name: errors.pop(name) for name in chosen if name.split()[0] in reading._WEIGHTED - {"GATHER"}
    }
    assert over(errors, 2e-3) == {} and over(has_weights, 0.01) == {}


def product(depth, columns, rows=1, is_extreme=False):
    """An extreme one has the largest sums that rounding can give."""
    w, x = (draw(shape, "float32", low=-3, seed=depth) for shape in ((columns, depth), (rows, depth)))
    w, x = (np.sign(w[:, :1]) * np.ones_like(w), np.full_like(x, -2)) if is_extreme else (w, x)
    b = draw(columns, "float32")
    operands = x.astype("float32"), ir.constant(w), ir.constant(b)
    return case(
        "FULLY_CONNECTED", "float32", lambda x: x @ w.T + b, *operands, table=options("FullyConnected")
    )


@pytest.mark.parametrize(("mode", "limit"), [(None, 1e-5), ("dynamic", 0.015), ("int8", 0.015)])
def test_products_that_are_shallow_ragged_or_too_deep_for_one_sum(mode, limit, tmp_path):
    shapes = [(1, 7), (5, 33), (31, 65, 6), (513, 3), (2100, 5), (512, 4, 1, True), (1500, 4, 1, True)]
    cases = {shape: product(*shape) for shape in shapes}
    assert over(errors_of(cases, written(cases.values(), mode, tmp_path / "all.c"), "-O0"), limit) == {}


def test_gates_keep_their_digits_from_tiny_values_to_huge(tmp_path):
    sizes = np.geomspace(1e-30, 1e30, 4001, dtype="float32")
    x = np.concatenate([sizes, -sizes, np.linspace(-20, 20, 8001, dtype="float32")])
    functions = {
        "TANH": (x, np.tanh),
        "LOGISTIC": (x[x > -60], lambda x: np.exp(-np.logaddexp(0, -x))),
        "EXP": (x[abs(x) < 60], np.exp),
        "LOG": (sizes, np.log),
    }
    cases = [
        case(name, "float32", lambda x, f=f: f(x.astype(float)), x) for name, (x, f) in functions.items()
    ]
    path = written(cases, None, tmp_path / "all.c")
    for flags in [], ["-DKSEQ_PLAIN"], ["-ffast-math"]:
        found = Program(path, *flags)(*encoded(path, *(each.inputs[0] for each in cases)))
        for y, each in zip(found, cases, strict=True):
            np.testing.assert_allclose(y[0], each.expected[0], rtol=1e-5, err_msg=each.operator.name)


def test_integers_wrap_and_divide_by_zero_without_undefined_behaviour(tmp_path):
    least, most = -(2**31), 2**31 - 1
    a, b = np.array([[least, least, most, 7, -7]], "int32"), np.array([[-1, 0, most, -2, 2]], "int32")
    reals = np.array([[np.nan, np.inf, -np.inf, 3e38, -2.7]], "float32")
    wanted = {
        "ADD": ([a, b], a + b),
        "MUL": ([a, b], a * b),
        "ABS": ([a], np.abs(a)),
        "DIV": ([a, b], [[least, 0, 1, -3, -3]]),
        "FLOOR_DIV": ([a, b], [[least, 0, 1, -4, -4]]),
        "CAST": ([reals], [[0, most - 127, 127 - most, most - 127, -2]]),
    }
    cases = [case(name, "int32", lambda *_, y=y: np.array(y), *xs) for name, (xs, y) in wanted.items()]
    program = Program(written(cases, None, tmp_path / "all.c"), *SANITIZED)
    found = program(*(x for each in cases for x in each.inputs))
    assert [y.tolist() for y in found] == [each.expected[0].tolist() for each in cases]
