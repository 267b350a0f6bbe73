"""Writes PTX, NVIDIA's virtual assembly language, and gives each element-wise operation its instructions."""

import collections
import contextlib
import math
import struct
from collections.abc import Iterator, Sequence

Register = str | int | float  # Its name, or a literal that stands in its place

_TYPES = {"f": "f32", "r": "b32", "d": "b64", "p": "pred"}
# With a rounding mode, the assembler fuses none of these, so a node has the same bits in both passes.
_INSTRUCTIONS = {
    "add": "add.rn.f32",
    "subtract": "sub.rn.f32",
    "multiply": "mul.rn.f32",
    "divide": "div.full.f32",
    "negate": "neg.f32",
    "sqrt": "sqrt.approx.f32",
    "floor": "cvt.rmi.f32.f32",
    "sum": "add.rn.f32",
    "largest": "max.f32",
}
_COMPARISONS = {"less": "lt", "less_equal": "le", "equal": "eq"}
# Below this size, a series takes the place of a difference that would cancel.
_SMALL = 0.25
# Abramowitz and Stegun, 7.1.26, which is within 1.5e-7.
_ERF_SCALE, _ERF_SERIES = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


class Ptx:
    """Registers are named for their types: %f floats, %r 32 bits, %d 64 bits and %p predicates."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._counts: collections.Counter[str] = collections.Counter()
        self._predicates: dict[Register, str] = {}  # Of the comparisons, which are floats in a program

    def new(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"%{kind}{self._counts[kind] - 1}"

    def emit(self, instruction: str, *operands: Register, when: str | None = None) -> None:
        guard = f"@{when} " if when else ""
        self._lines.append(f"{guard}{instruction} {', '.join(map(_text, operands))};")

    def value(self, kind: str, instruction: str, *operands: Register) -> str:
        result = self.new(kind)
        self.emit(instruction, result, *operands)
        return result

    def load(self, space: str, address: str, offset: int, when: str | None = None) -> str:
        """One float, or zero unless `when`."""
        result = self.value("f", "mov.f32", 0.0) if when else self.new("f")
        self.emit(f"ld.{space}.f32", result, f"[{address}+{offset}]", when=when)
        return result

    def load_four(self, space: str, address: str, offset: int) -> list[str]:
        results = [self.new("f") for _ in range(4)]
        self.emit(f"ld.{space}.v4.f32", _vector(results), f"[{address}+{offset}]")
        return results

    def store(
        self, space: str, address: str, offset: int, values: Sequence[Register], when: str | None = None
    ) -> None:
        size = f".v{len(values)}" if len(values) > 1 else ""
        self.emit(
            f"st.{space}{size}.f32",
            f"[{address}+{offset}]",
            _vector(values) if size else values[0],
            when=when,
        )

    def barrier(self) -> None:
        self.emit("bar.sync", 0)

    @contextlib.contextmanager
    def only(self, condition: str | None) -> Iterator[None]:
        end = self._label()
        if condition:
            self.emit("bra", end, when=f"!{condition}")
        yield
        self._lines.append(f"{end}:")

    @contextlib.contextmanager
    def loop(self, first: Register, limit: Register, stride: Register) -> Iterator[str]:
        counter, top = self.value("r", "mov.u32", first), self._label()
        with self.only(self.value("p", "setp.lt.s32", counter, limit)):
            self._lines += [f"{top}:", '.pragma "nounroll";']
            yield counter
            self.emit("add.s32", counter, counter, stride)
            self.emit("bra", top, when=self.value("p", "setp.lt.s32", counter, limit))

    def module(self, name: str, arguments: int, threads: int) -> str:
        """The whole text. The arguments are addresses, named a0, a1 and so on."""
        return "\n".join(
            [
                ".version 7.0\n.target sm_70\n.address_size 64",
                ".extern .shared .align 16 .b8 room[];",
                f".visible .entry {name}({', '.join(f'.param .u64 a{i}' for i in range(arguments))})",
                f".maxntid {threads}\n.minnctapersm 1\n{{",
                *(f".reg .{kind} %{prefix}<{self._counts[prefix] + 1}>;" for prefix, kind in _TYPES.items()),
                *self._lines,
                "ret;\n}\n",
            ]
        )

    def _label(self) -> str:
        return self.new("L")[1:]

    # Element-wise operations.

    def apply(self, op: str, *args: Register) -> Register:
        if op in _INSTRUCTIONS:
            return self.value("f", _INSTRUCTIONS[op], *args)
        if op in _COMPARISONS:
            predicate = self.value("p", f"setp.{_COMPARISONS[op]}.f32", *args)
            result = self.choose(predicate, 1.0, 0.0)
            self._predicates[result] = predicate
            return result
        if op in ("broadcast", "stop_gradient"):
            return args[0]
        return getattr(self, f"_{op}")(*args)

    def choose(self, predicate: str, then: Register, otherwise: Register) -> str:
        return self.value("f", "selp.f32", then, otherwise, predicate)

    def multiply_add(self, a: Register, b: Register, c: Register) -> str:
        return self.value("f", "fma.rn.f32", a, b, c)

    def _select(self, condition: Register, then: Register, otherwise: Register) -> str:
        predicate = self._predicates.get(condition) or self.value("p", "setp.neu.f32", condition, 0.0)
        return self.choose(predicate, then, otherwise)

    def _exp(self, x: Register, scale: float = 1) -> str:
        return self.value("f", "ex2.approx.ftz.f32", self.apply("multiply", x, scale / math.log(2)))

    def _log(self, x: Register) -> Register:
        return self.apply("multiply", self.value("f", "lg2.approx.f32", x), math.log(2))

    def _sigmoid(self, x: Register, scale: float = 1) -> str:
        return self.value("f", "rcp.approx.ftz.f32", self.apply("add", self._exp(x, -scale), 1.0))

    def _tanh(self, x: Register) -> str:
        series = self._odd_series(x, (1.0, -1 / 3, 2 / 15, -17 / 315))
        return self._when_small(x, series, self.multiply_add(self._sigmoid(x, 2), 2.0, -1.0))

    def _expm1(self, x: Register) -> str:
        series = self._series(x, [1 / math.factorial(k) for k in range(1, 7)])
        return self._when_small(x, self.apply("multiply", x, series), self.apply("add", self._exp(x), -1.0))

    def _log1p(self, x: Register) -> str:
        ratio = self.apply("divide", x, self.apply("add", x, 2.0))
        series = self._odd_series(ratio, (2.0, 2 / 3, 2 / 5, 2 / 7))
        return self._when_small(x, series, self._log(self.apply("add", x, 1.0)))

    def _erf(self, x: Register) -> str:
        t = self.value(
            "f", "rcp.approx.ftz.f32", self.multiply_add(self.value("f", "abs.f32", x), _ERF_SCALE, 1.0)
        )
        tail = self.apply(
            "multiply", self._series(t, _ERF_SERIES), self._exp(self.apply("multiply", x, x), -1)
        )
        size = self.multiply_add(tail, self.apply("negate", t), 1.0)
        series = self._odd_series(x, [2 / math.sqrt(math.pi) / k for k in (1, -3, 10, -42)])
        return self._when_small(x, series, self.value("f", "copysign.f32", x, size))

    def _power(self, base: Register, exponent: Register) -> str:
        size = self._exp(self.apply("multiply", exponent, self._log(self.value("f", "abs.f32", base))))
        half = self.apply("multiply", exponent, 0.5)
        is_whole, is_even = (self.apply("equal", x, self.apply("floor", x)) for x in (exponent, half))
        signed = self._select(is_even, size, self._select(is_whole, self.apply("negate", size), math.nan))
        result = self._select(self.apply("less", base, 0.0), signed, size)
        return self._select(self.apply("equal", exponent, 0.0), 1.0, result)

    def _sin(self, x: Register) -> str:
        return self.value("f", "sin.approx.f32", self._within_a_turn(x))

    def _cos(self, x: Register) -> str:
        return self.value("f", "cos.approx.f32", self._within_a_turn(x))

    def _within_a_turn(self, x: Register) -> str:
        turns = self.value("f", "cvt.rni.f32.f32", self.apply("multiply", x, 1 / math.tau))
        (rounded,) = struct.unpack("f", struct.pack("f", math.tau))
        return self.multiply_add(turns, rounded - math.tau, self.multiply_add(turns, -rounded, x))

    def _when_small(self, x: Register, then: Register, otherwise: Register) -> str:
        return self.choose(
            self.value("p", "setp.lt.f32", self.value("f", "abs.f32", x), _SMALL), then, otherwise
        )

    def _series(self, x: Register, coefficients: Sequence[float]) -> Register:
        """Lowest power first."""
        total: Register = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self.multiply_add(total, x, coefficient)
        return total

    def _odd_series(self, x: Register, coefficients: Sequence[float]) -> Register:
        return self.apply("multiply", x, self._series(self.apply("multiply", x, x), coefficients))


def _text(operand: Register) -> str:
    return f"0f{struct.pack('>f', operand).hex()}" if isinstance(operand, float) else str(operand)


def _vector(values: Sequence[Register]) -> str:
    return "{" + ", ".join(map(_text, values)) + "}"
