"""A thin layer over llvmlite for writing functions of integers. Addresses are integers too."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
WORD = 8  # Bytes in an integer
FLOAT = 4  # Bytes in a float
LINE = 64  # Bytes in a cache line


def _arithmetic(name: str, swapped: bool = False) -> Callable[["Int", "Int | int"], "Int"]:
    def method(self: "Int", other: "Int | int") -> "Int":
        pair = self.value, self.code.raw(other)
        return Int(self.code, getattr(self.code.builder, name)(*(pair[::-1] if swapped else pair)))

    return method


def _comparison(symbol: str) -> Callable[["Int", "Int | int"], ir.Value]:
    return lambda self, other: self.code.builder.icmp_signed(symbol, self.value, self.code.raw(other))


class Int:
    """A 64-bit integer of the function being written."""

    def __init__(self, code: "Code", value: ir.Value) -> None:
        self.code, self.value = code, value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", swapped=True)
    __and__, __rlshift__ = _arithmetic("and_"), _arithmetic("shl", swapped=True)
    __mod__ = _arithmetic("urem")
    __lt__, __gt__ = _comparison("<"), _comparison(">")
    equals, differs = _comparison("=="), _comparison("!=")


Number = Int | int


def ceil_divide(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def c_function(name: str, library: ctypes.CDLL | None = None) -> int:
    """The address of a function of `library`, or of the process."""
    address = ctypes.cast(getattr(library or ctypes.CDLL(None), name), ctypes.c_void_p).value
    assert address is not None
    return address


class Code:
    """The body of a function that takes `arity` integers."""

    def __init__(self, module: ir.Module, name: str, arity: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.args = [Int(self, arg) for arg in self.function.args]

    def raw(self, number: Number) -> ir.Value:
        return number.value if isinstance(number, Int) else I64(number)

    def finish(self, result: Number = 0) -> None:
        self.builder.ret(self.raw(result))

    # Memory.

    def slot(self, initial: ir.Value) -> ir.Value:
        """A local variable, which becomes a register."""
        slot = self._entry.alloca(initial.type)
        self.builder.store(initial, slot)
        return slot

    def variable(self, initial: Number) -> "Variable":
        return Variable(self, self.slot(self.raw(initial)))

    def array(self, words: Number) -> "Words":
        """Integers on the stack, until the function returns."""
        builder = self.builder if isinstance(words, Int) else self._entry
        return Words(Int(self, self.builder.ptrtoint(builder.alloca(I64, self.raw(words)), I64)))

    def pointer(self, address: Number, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.raw(address), kind.as_pointer())

    def load(self, address: Number, kind: ir.IntType = I64) -> Int:
        return Int(self, self.builder.zext(self.builder.load(self.pointer(address, kind)), I64))

    def text(self, message: str) -> Int:
        """The address of a C string."""
        data = bytearray(message.encode() + b"\0")
        module, kind = self.function.module, ir.ArrayType(I8, len(data))
        constant = ir.GlobalVariable(module, kind, module.get_unique_name("text"))
        constant.initializer, constant.global_constant, constant.linkage = kind(data), True, "private"
        return Int(self, self.builder.ptrtoint(constant, I64))

    # Arithmetic and control.

    def choose(self, condition: ir.Value, a: Number, b: Number) -> Int:
        return Int(self, self.builder.select(condition, self.raw(a), self.raw(b)))

    def minimum(self, a: Int, b: Number) -> Int:
        return self.choose(a < b, a, b)

    def maximum(self, a: Int, b: Number) -> Int:
        return self.choose(a > b, a, b)

    def address_of(self, other: "Code") -> Int:
        return Int(self, self.builder.ptrtoint(other.function, I64))

    def call(self, address: Number, *args: Number, result: ir.IntType = I64) -> Int:
        callee = self.pointer(address, ir.FunctionType(result, [I64] * len(args)))
        return Int(self, self.builder.zext(self.builder.call(callee, [self.raw(arg) for arg in args]), I64))

    def when(self, condition: ir.Value) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition)

    def either(self, condition: ir.Value) -> contextlib.AbstractContextManager[Any]:
        """Gives two blocks: for when `condition` holds, and for when it does not."""
        return self.builder.if_else(condition)

    @contextlib.contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Int]:
        builder, index = self.builder, self.variable(start)
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        builder.cbranch(index.get() < stop, body, after)
        builder.position_at_end(body)
        yield index.get()
        index.add(step)
        builder.cbranch(index.get() < stop, body, after)
        builder.position_at_end(after)


class Variable:
    def __init__(self, code: Code, slot: ir.Value) -> None:
        self._code, self._slot = code, slot

    def get(self) -> Int:
        return Int(self._code, self._code.builder.load(self._slot))

    def add(self, amount: Number) -> None:
        self._code.builder.store((self.get() + amount).value, self._slot)


class Words:
    """An array of integers at `address`."""

    def __init__(self, address: Int) -> None:
        self.address = address

    def __getitem__(self, index: Number) -> Int:
        return self.address.code.load(self.address + index * WORD)

    def atomic(self, operation: str, index: int, value: int) -> Int:
        """Applies "add" or "xchg" to one integer, atomically, and gives its old value."""
        code = self.address.code
        pointer = code.pointer(self.address + index * WORD, I64)
        return Int(code, code.builder.atomic_rmw(operation, pointer, I64(value), "acq_rel"))

    def __setitem__(self, index: Number, value: Number) -> None:
        code = self.address.code
        code.builder.store(code.raw(value), code.pointer(self.address + index * WORD, I64))
