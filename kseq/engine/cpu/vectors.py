"""Vectors of floats: memory access, and each element-wise operation of a program.

LLVM may change no result, and only `multiply_add` fuses. So NaN and infinity behave as usual, and a node has
the same bits in every loop that computes it, as it must to be compared with its own maximum.
"""

import ctypes
import ctypes.util
import functools
import math
from typing import Any

from llvmlite import ir

from kseq.engine.cpu.code import FLOAT, I1, I32, Code, Int, Number, c_function

F32 = ir.FloatType()
type Vector = ir.Value

_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
# Rare in a cell, so the C library computes them, a lane at a time.
_LIBRARY = {"erf": "erff", "sin": "sinf", "cos": "cosf", "power": "powf"}

_LN2_HIGH = 0.693359375  # Few enough bits that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_SHIFT = 1.5 * 2**23 + 127  # Adding this rounds to an integer, and leaves a float's exponent in the low bits.


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m"))


class Vectors:
    def __init__(self, code: Code, lanes: int) -> None:
        self.code, self.builder, self.lanes = code, code.builder, lanes
        self.type, self._integers = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)

    def constant(self, value: float) -> Vector:
        return self.type([ctypes.c_float(value).value] * self.lanes)

    # Memory. `count`, where given, is how many of the first lanes exist.

    def load(self, address: Number, count: Number | None = None) -> Vector:
        pointer = self.code.pointer(address, self.type)
        if count is None:
            return self.builder.load(pointer, align=FLOAT)
        return self._intrinsic(
            "masked.load", self.type, pointer, I32(FLOAT), self.first(count), self.constant(0)
        )

    def store(self, address: Number, value: Vector, count: Number | None = None) -> None:
        pointer = self.code.pointer(address, self.type)
        if count is None:
            self.builder.store(value, pointer, align=FLOAT)
        else:
            self._intrinsic("masked.store", ir.VoidType(), value, pointer, I32(FLOAT), self.first(count))

    def load_one(self, address: Number) -> Vector:
        """One float, in every lane."""
        return self._splat(self.builder.load(self.code.pointer(address, F32)))

    def store_one(self, address: Number, value: Vector) -> None:
        self.builder.store(self.builder.extract_element(value, I32(0)), self.code.pointer(address, F32))

    def prefetch(self, address: Int) -> None:
        kind = ir.FunctionType(ir.VoidType(), [F32.as_pointer(), I32, I32, I32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self.builder.call(function, [self.code.pointer(address, F32), I32(0), I32(2), I32(1)])

    def first(self, count: Number) -> ir.Value:
        """True in the first `count` lanes."""
        if isinstance(count, int):
            return ir.VectorType(I1, self.lanes)([lane < count for lane in range(self.lanes)])
        limit = self._splat(self.builder.trunc(count.value, I32))
        return self.builder.icmp_signed("<", self._integers(list(range(self.lanes))), limit)

    def shuffle(self, a: Vector, b: Vector, order: list[int]) -> Vector:
        return self.builder.shuffle_vector(a, b, self._integers(order))

    # Arithmetic.

    def apply(self, op: str, *args: Any) -> Vector:
        args = tuple(map(self._vector, args))
        if op in _INSTRUCTIONS:
            return getattr(self.builder, _INSTRUCTIONS[op])(*args)
        if op in _COMPARISONS:
            return self._where(_COMPARISONS[op], args[0], args[1], self.constant(1), self.constant(0))
        if op in _LIBRARY:
            return self._by_lane(_LIBRARY[op], args)
        if op in ("sqrt", "floor"):
            return self._intrinsic(op, self.type, *args)
        if op in ("broadcast", "stop_gradient"):
            return args[0]
        return getattr(self, f"_{op}")(*args)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Vector:
        return self._intrinsic("fmuladd", self.type, *map(self._vector, (a, b, c)))

    def across(self, op: str, value: Vector) -> Vector:
        """All lanes combined with `op`, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            value = self.apply(
                op, value, self.shuffle(value, value, [i ^ (1 << bit) for i in range(self.lanes)])
            )
        return value

    def _vector(self, value: Any) -> Vector:
        return self.constant(value) if isinstance(value, int | float) else value

    def _larger(self, a: Vector, b: Vector) -> Vector:
        return self._intrinsic("maximum", self.type, a, b)

    def _negate(self, x: Vector) -> Vector:
        return self.builder.fneg(x)

    def _select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return self._where("==", condition, self.constant(0), b, a)

    def _tanh(self, x: Vector) -> Vector:
        rise = self._expm1_within(self._clamp(self.apply("add", x, x), -20, 20))
        return self.apply("divide", rise, self.apply("add", rise, 2))

    def _sigmoid(self, x: Vector) -> Vector:
        # At the upper clamp the power of two is infinite, and the result exactly zero.
        scale, rest = self._reduced(self._clamp(self._negate(x), -80, 88.8), terms=6)
        return self.apply("divide", 1, self.multiply_add(scale, self.apply("add", rest, 1), 1))

    def _exp(self, x: Vector) -> Vector:
        # Squaring half the power reaches both ends of the range, and overflows and underflows as it should.
        scale, rest = self._reduced(self.apply("multiply", self._clamp(x, -120, 120), 0.5), terms=7)
        root = self.multiply_add(scale, rest, scale)
        return self.apply("multiply", root, root)

    def _expm1(self, x: Vector) -> Vector:
        half = self._expm1_within(self.apply("multiply", self._clamp(x, -120, 120), 0.5))
        return self.apply("multiply", half, self.apply("add", half, 2))

    def _expm1_within(self, x: Vector) -> Vector:
        scale, rest = self._reduced(x, terms=7)
        return self.multiply_add(scale, rest, self.apply("subtract", scale, 1))

    def _reduced(self, x: Vector, terms: int) -> tuple[Vector, Vector]:
        """2^n and expm1(r), where x = n ln 2 + r and |r| is at most ln 2 / 2."""
        shifted = self.multiply_add(x, 1 / math.log(2), _SHIFT)
        n = self.apply("subtract", shifted, _SHIFT)
        r = self.multiply_add(n, -_LN2_LOW, self.multiply_add(n, -_LN2_HIGH, x))
        series = self._polynomial(r, [1 / math.factorial(k) for k in range(2, terms + 1)])
        bits = self.builder.shl(self.builder.bitcast(shifted, self._integers), self._each(23))
        power = self.builder.bitcast(bits, self.type)
        return power, self.multiply_add(series, self.apply("multiply", r, r), r)

    def _log(self, x: Vector) -> Vector:
        """n ln 2 + 2 atanh((m − 1) / (m + 1)), where x = m 2^n and m is within a factor of √2 of 1."""
        builder, root_half = self.builder, self._each(0x3F3504F3)
        bits = builder.bitcast(x, self._integers)
        n = builder.ashr(builder.sub(bits, root_half), self._each(23))
        m = builder.bitcast(builder.sub(bits, builder.shl(n, self._each(23))), self.type)
        s = self.apply("divide", self.apply("subtract", m, 1), self.apply("add", m, 1))
        series = self._polynomial(self.apply("multiply", s, s), [2 / k for k in (1, 3, 5, 7, 9)])
        value = self.multiply_add(
            builder.sitofp(n, self.type), math.log(2), self.apply("multiply", s, series)
        )
        zero, infinity = self.constant(0), self.constant(math.inf)
        otherwise = self._where("==", x, zero, self.constant(-math.inf), self.constant(math.nan))
        return self._where("<", zero, x, self._where("<", x, infinity, value, infinity), otherwise)

    def _log1p(self, x: Vector) -> Vector:
        """log(1 + x), with what rounding lost from the sum put back."""
        total = self.apply("add", x, 1)
        lost = self.apply("divide", self.apply("subtract", x, self.apply("subtract", total, 1)), total)
        return self.apply("add", self._log(total), self._where("==", lost, lost, lost, self.constant(0)))

    def _polynomial(self, x: Vector, coefficients: list[float]) -> Vector:
        """Lowest power first. Even and odd terms are summed side by side, which halves the latency."""
        square = self.apply("multiply", x, x)
        pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
        terms = [self.multiply_add(x, p[1], p[0]) if len(p) == 2 else self.constant(p[0]) for p in pairs]
        return functools.reduce(lambda high, low: self.multiply_add(high, square, low), reversed(terms))

    def _clamp(self, x: Vector, low: float, high: float) -> Vector:
        x = self._where("<", x, self.constant(low), self.constant(low), x)
        return self._where(">", x, self.constant(high), self.constant(high), x)

    def _where(self, symbol: str, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
        return self.builder.select(self.builder.fcmp_ordered(symbol, a, b), then, otherwise)

    def _each(self, value: int) -> ir.Value:
        return self._integers([value] * self.lanes)

    def _splat(self, scalar: ir.Value) -> ir.Value:
        one = self.builder.insert_element(
            ir.VectorType(scalar.type, self.lanes)(ir.Undefined), scalar, I32(0)
        )
        return self.shuffle(one, one, [0] * self.lanes)

    def _by_lane(self, name: str, args: tuple[Vector, ...]) -> Vector:
        callee = self.code.pointer(c_function(name, _libm()), ir.FunctionType(F32, [F32] * len(args)))
        result = self.code.slot(self.constant(0))
        with self.code.loop(0, self.lanes) as lane:
            value = self.builder.call(callee, [self.builder.extract_element(arg, lane.value) for arg in args])
            self.builder.store(
                self.builder.insert_element(self.builder.load(result), value, lane.value), result
            )
        return self.builder.load(result)

    def _intrinsic(self, name: str, result: ir.Type, *args: ir.Value) -> Vector:
        name = f"llvm.{name}.v{self.lanes}f32" + (".p0" if name.startswith("masked") else "")
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(self.builder.module.declare_intrinsic(name, fnty=kind), args)
