"""Makes a generated CPU kernel a JAX operation, through XLA's foreign function interface."""

import ctypes
import functools
import hashlib
import os
from collections.abc import Sequence

import jax
from llvmlite import ir

from kseq.base.trees import Tensor
from kseq.engine.cpu import processor
from kseq.engine.cpu.code import FLOAT, I32, LINE, WORD, Code, Int, Words
from kseq.engine.cpu.kernel import CpuKernel
from kseq.engine.cpu.plan import CpuPlan
from kseq.engine.cpu.processor import usable_cores

# Places in the structures of xla/ffi/api/c_api.h, counted in 64-bit words.
_EXTENSION, _ARGUMENTS, _RESULTS = 1, 9, 14  # XLA_FFI_CallFrame
_DATA, _DIMENSIONS = 3, 5  # XLA_FFI_Buffer
_EXTENSION_TYPE, _METADATA = 1, 3  # XLA_FFI_Metadata_Extension
_VERSION, _TRAITS = 3, 4  # XLA_FFI_Metadata
_IS_METADATA, _MINOR_VERSION = 1, 3

_libraries: list[processor.Library] = []  # XLA may call them for as long as the process lives.


def available() -> bool:
    return os.name == "posix"


def call(plan: CpuPlan, inputs: Sequence[Tensor]) -> list[Tensor]:
    threads, (batch, steps, _) = usable_cores(), inputs[0].shape
    name, kernel = _registered(plan, processor.current(), threads)
    shapes = [argument.full_shape(batch, steps) for argument in plan.outputs]
    shapes.append(((kernel.workspace_bytes(threads) + LINE) // FLOAT,))  # type: ignore[arg-type]
    # The kernel trusts its sizes, so any that disagree must fail here.
    inputs = [
        t.reshape(argument.full_shape(batch, steps)) for t, argument in zip(inputs, plan.inputs, strict=True)
    ]
    results = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return list(jax.ffi.ffi_call(name, results, vmap_method="sequential")(*inputs)[:-1])


@functools.cache
def _registered(plan: CpuPlan, cpu: processor.Cpu, threads: int) -> tuple[str, CpuKernel]:
    module = ir.Module()
    kernel = CpuKernel(module, plan, cpu, threads)
    _write_handler(Code(module, "handler", 1), kernel)
    library = processor.Library(module, cpu)
    _libraries.append(library)
    # JAX may cache a compiled program on disk, where a name must never come to mean another kernel.
    name = f"kseq_{len(_libraries)}_{hashlib.sha256(str(module).encode()).hexdigest()[:16]}"
    jax.ffi.register_ffi_target(
        name, jax.ffi.pycapsule(ctypes.c_void_p(library.address("handler"))), platform="cpu"
    )
    return name, kernel


def _write_handler(code: Code, kernel: CpuKernel) -> None:
    call_frame, plan = Words(code.args[0]), kernel.plan
    extension = call_frame[_EXTENSION]
    with code.when(extension.differs(0)):
        kind = code.load(extension + _EXTENSION_TYPE * WORD, I32)
        with code.when(kind.equals(_IS_METADATA)):  # XLA only asks which version the handler speaks.
            metadata = Words(Words(extension)[_METADATA])
            metadata[_VERSION], metadata[_TRAITS] = _MINOR_VERSION << 32, 0
            code.finish()

    def field(buffers: int, index: int, place: int) -> Int:
        return Words(Words(call_frame[buffers])[index])[place]

    batch, steps = (Words(field(_ARGUMENTS, 0, _DIMENSIONS))[axis] for axis in range(2))
    addresses = [field(_ARGUMENTS, index, _DATA) for index in range(len(plan.inputs))]
    addresses += [field(_RESULTS, index, _DATA) for index in range(len(plan.outputs))]
    workspace = (field(_RESULTS, len(plan.outputs), _DATA) + (LINE - 1)) & -LINE
    kernel.run(code, batch, steps, workspace, addresses)
    code.finish()
