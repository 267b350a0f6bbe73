"""Makes a generated CPU kernel a JAX operation, through XLA's foreign function interface."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from llvmlite import ir

from kseq.base.interrupts import uninterrupted
from kseq.base.trees import Tensor
from kseq.engine.cpu import portable, processor
from kseq.engine.cpu.code import FLOAT, I32, LINE, WORD, Code, Int, Number, Words
from kseq.engine.cpu.kernel import CpuKernel
from kseq.engine.cpu.plan import Argument, Recipe
from kseq.engine.cpu.schedule import schedule
from kseq.engine.cpu.table import FAILURE, CpuCall, KernelTable
from kseq.engine.cpu.workspace import Workspace
from kseq.engine.kernels import ADDING, failure_of
from kseq.private.jax import local_or_portable

_NAME = "kseq_kernel"
# Places in the structures of xla/ffi/api/c_api.h, counted in 64-bit words. Each starts with its size.
_EXTENSION, _API, _ARGUMENTS, _RESULTS = 1, 2, 5, 10  # XLA_FFI_CallFrame
_BUFFERS, _LIST_WORDS = 4, 5  # XLA_FFI_Args and XLA_FFI_Rets, within it
_DATA, _DIMENSIONS, _BUFFER_WORDS = 3, 5, 6  # XLA_FFI_Buffer
_EXTENSION_TYPE, _METADATA = 1, 3  # XLA_FFI_Metadata_Extension
_VERSION, _TRAITS = 3, 4  # XLA_FFI_Metadata
_CREATE_ERROR = 6  # XLA_FFI_Api
_IS_METADATA, _MINOR_VERSION, _INTERNAL = 1, 3, 13

# The handler sets this, and does nothing else, if a structure is not as above.
_other_sizes = ctypes.c_int64(0)


@functools.cache
def obstacle() -> str:
    """Registers the handler, and says why it cannot run, if it cannot."""
    if os.name != "posix":
        return "the native kernel needs POSIX threads"
    handler = jax.ffi.pycapsule(ctypes.c_void_p(_handler().address("handler")))

    def add_up(*given: Tensor) -> list[Tensor]:
        jax.ffi.register_ffi_target(_NAME, handler, platform="cpu")
        return FfiCall(Recipe(*ADDING, False)).operation.local(*given)

    failure = failure_of(add_up)
    return "XLA's foreign function interface has changed" if _other_sizes.value else failure


class FfiCall(CpuCall):
    table = KernelTable(lambda code, kernel: _write_entry(code, kernel))

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe, processor.usable_cores())
        floats = (Workspace(self.plan, schedule(self.plan), self.cpu).size(self.threads) + LINE) // FLOAT
        self.operation = _Operation(self.key, self.plan.outputs, floats)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # The kernel trusts its sizes, so any that disagree must fail here.
        sizes = inputs[0].shape[:2]
        inputs = [t.reshape(a.full_shape(*sizes)) for t, a in zip(inputs, self.plan.inputs, strict=True)]
        return local_or_portable(self.operation, *inputs)


class _Operation(NamedTuple):
    """A kernel as a jaxpr holds it. JAX's caches keep this, so it refers to nothing large."""

    key: int
    outputs: tuple[Argument, ...]
    floats: int  # Of the workspace

    def prepare(self) -> None:
        """Once a step runs, the weights have been donated to it, and a Ctrl-C would lose them."""
        with uninterrupted():
            FfiCall.table.load(self.key)

    def local(self, *inputs: Tensor) -> list[Tensor]:
        shapes = [*(output.full_shape(*inputs[0].shape[:2]) for output in self.outputs), (self.floats,)]
        call = jax.ffi.ffi_call(_NAME, [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes])
        return list(call(np.array([self.key], "int64").view("uint32"), *inputs)[:-1])

    def portable(self, *inputs: Tensor) -> list[Tensor]:
        return portable.run(FfiCall.table.recipe(self.key)[0], *inputs)


def _buffer(call_frame: Words, among: int, index: int) -> Words:
    return Words(Words(call_frame[among + _BUFFERS])[index])


@functools.cache
def _handler() -> processor.Library:
    code = Code(module := ir.Module(), "handler", 1)
    call_frame = Words(code.args[0])

    def require_size(size: Int, words: int) -> None:
        with code.when(size.differs(words * WORD)):
            Words(Int(code, code.raw(ctypes.addressof(_other_sizes))))[0] = 1
            code.finish()

    def fail() -> Number:
        arguments = code.array(4)
        arguments[0], arguments[1], arguments[2], arguments[3] = (
            3 * WORD + 4,
            0,
            code.text(FAILURE),
            _INTERNAL,
        )
        return code.call(Words(call_frame[_API])[_CREATE_ERROR], arguments.address)

    extension = call_frame[_EXTENSION]
    with code.when(extension.differs(0)):
        kind = code.load(extension + _EXTENSION_TYPE * WORD, I32)
        with code.when(kind.equals(_IS_METADATA)):  # XLA only asks which version the handler speaks.
            metadata = Words(Words(extension)[_METADATA])
            require_size(metadata[1], _VERSION)  # Of the version, within it
            metadata[_VERSION], metadata[_TRAITS] = _MINOR_VERSION << 32, 0
            code.finish()
    for among in _ARGUMENTS, _RESULTS:
        require_size(call_frame[among], _LIST_WORDS)
        require_size(_buffer(call_frame, among, 0)[0], _BUFFER_WORDS)
    FfiCall.table.write_call(code, code.load(_buffer(call_frame, _ARGUMENTS, 0)[_DATA]), code.args[0], fail)
    return processor.Library(module, processor.current())


def _write_entry(code: Code, kernel: CpuKernel) -> None:
    call_frame, plan = Words(code.args[0]), kernel.plan
    inputs = [_buffer(call_frame, _ARGUMENTS, 1 + index) for index in range(len(plan.inputs))]
    *outputs, workspace = (_buffer(call_frame, _RESULTS, index) for index in range(len(plan.outputs) + 1))
    sizes, addresses = Words(inputs[0][_DIMENSIONS]), [buffer[_DATA] for buffer in (*inputs, *outputs)]
    kernel.run(code, sizes[0], sizes[1], (workspace[_DATA] + (LINE - 1)) & -LINE, addresses)
    code.finish()
