"""Makes a generated kernel a TensorFlow operation, through the C API for plug-ins.

TensorFlow then calls machine code with its own tensors: nothing is copied, and Python is not involved.
"""

import ctypes
import functools
import math
import os
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from llvmlite import ir

from kseq.base.trees import Tensor
from kseq.engine.cpu import processor
from kseq.engine.cpu.code import FLOAT, I32, Code, Int, Number, c_function
from kseq.engine.cpu.kernel import CpuKernel
from kseq.engine.cpu.plan import CpuPlan
from kseq.private.tensorflow import run_eagerly

_NAME = "KseqKernel"
_INVALID_ARGUMENT = 3
_FRAMEWORK = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*"))

# An operation names its kernel by a random key, so a graph from another process finds none, not a wrong one.
_kernels: dict[int, "_Entry"] = {}
_numbers: dict[tuple[CpuPlan, processor.Cpu, int], int] = {}
_lock = threading.Lock()


def available() -> bool:
    return bool(_FRAMEWORK)


def call(plan: CpuPlan, inputs: Sequence[Tensor]) -> list[Tensor]:
    key = plan, processor.current(), _threads()
    with _lock:
        _register()
        if key not in _numbers:
            _numbers[key] = secrets.randbits(62)
            _kernels[_numbers[key]] = _Entry(*key)
    number, count = _numbers[key], len(plan.outputs) + 1  # The last output is the workspace.
    types = [tensor.dtype.as_datatype_enum for tensor in inputs]
    if tf.executing_eagerly():
        return run_eagerly(_NAME, inputs, count, ("T", types, "N", count, "kernel", number))[:-1]
    if hasattr(graph := tf.compat.v1.get_default_graph(), "mark_as_unsaveable"):
        graph.mark_as_unsaveable(
            "This function was traced with kseq's native kernel, which exists only in this process. "
            'Use `model.export(path)`, or trace it within `with kseq.use_path("plain"):`.'
        )
    values = {"T": {"list": {"type": types}}, "N": {"i": count}, "kernel": {"i": number}}
    attributes = {name: tf.compat.v1.AttrValue(**value) for name, value in values.items()}
    outputs = graph.create_op(_NAME, list(inputs), attrs=attributes).outputs[:-1]
    batch, steps = inputs[0].shape[:2]
    for output, argument in zip(outputs, plan.outputs, strict=True):
        output.set_shape(argument.full_shape(batch, steps))
    return outputs


def _threads() -> int:
    allowed = tf.config.threading.get_intra_op_parallelism_threads()
    return allowed or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or processor.usable_cores()


def _api(name: str) -> int:
    return c_function(f"TF_{name}", _framework())


@functools.cache
def _framework() -> ctypes.CDLL:
    return ctypes.CDLL(str(_FRAMEWORK[0]))


def _invoke(name: str, *args: Any) -> int:
    """Calls a function of the C API whose arguments are all pointers."""
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(args))(_api(name))(*args)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def _create(construction: int) -> int | None:
    """Compiles a kernel when TensorFlow first needs it, so that one which a graph prunes costs nothing."""
    status, number = _invoke("NewStatus"), ctypes.c_int64(-1)
    try:
        _invoke("OpKernelConstruction_GetAttrInt64", construction, b"kernel", ctypes.byref(number), status)
        return _kernels[number.value].address
    except BaseException as error:  # Nothing may unwind into TensorFlow.
        _invoke(
            "SetStatus", status, _INVALID_ARGUMENT, f"kseq could not compile its kernel: {error!r}".encode()
        )
        _invoke("OpKernelConstruction_Failure", construction, status)
        return None
    finally:
        _invoke("DeleteStatus", status)


@functools.cache
def _register() -> processor.Library:
    module = ir.Module()
    compute = Code(module, "compute", 2)  # TensorFlow passes back what `_create` returned: the entry point.
    compute.finish(compute.call(*compute.args))
    library = processor.Library(module, processor.current())

    status, definition = _invoke("NewStatus"), _invoke("NewOpDefinitionBuilder", _NAME.encode())
    for attribute in b"T: list(type)", b"N: int", b"kernel: int":
        _invoke("OpDefinitionBuilderAddAttr", definition, attribute)
    _invoke("OpDefinitionBuilderAddInput", definition, b"inputs: T")
    _invoke("OpDefinitionBuilderAddOutput", definition, b"outputs: N * float")
    _invoke(
        "OpDefinitionBuilderSetShapeInferenceFunction",
        definition,
        _api("ShapeInferenceContextSetUnknownShape"),
    )
    _invoke("RegisterOpDefinition", definition, status)
    builder = _invoke("NewKernelBuilder", _NAME.encode(), b"CPU", _create, library.address("compute"), None)
    _invoke("RegisterKernelBuilder", _NAME.encode(), builder, status)
    _invoke("DeleteStatus", status)
    return library


class _Entry:
    def __init__(self, plan: CpuPlan, cpu: processor.Cpu, threads: int) -> None:
        self._plan, self._cpu, self._threads = plan, cpu, threads
        self._library: processor.Library | None = None
        self._compiling = threading.Lock()

    @property
    def address(self) -> int:
        with self._compiling:
            if self._library is None:
                module = ir.Module()
                _write_entry(
                    Code(module, "entry", 1), CpuKernel(module, self._plan, self._cpu, self._threads)
                )
                self._library = processor.Library(module, self._cpu)
        return self._library.address("entry")


def _write_entry(code: Code, kernel: CpuKernel) -> None:
    """Checks the size of each input, allocates the outputs, and runs the kernel."""
    plan, (op,) = kernel.plan, code.args
    status, handle, dimensions = code.call(_api("NewStatus")), code.array(1), code.array(3)
    failed = code.function.append_basic_block()

    def require(condition: ir.Value, message: str | None = None) -> None:
        with code.when(code.builder.not_(condition)):
            if message:
                code.call(_api("SetStatus"), status, _INVALID_ARGUMENT, code.text(message))
            code.builder.branch(failed)

    def data_of(tensor: Int) -> Int:
        """The context keeps the data alive after its handle is gone."""
        data = code.call(_api("TensorData"), tensor)
        code.call(_api("DeleteTensor"), tensor)
        return data

    def allocate(index: int, shape: Sequence[Number]) -> Int:
        for axis, size in enumerate(shape):
            dimensions[axis] = size
        layout = tf.float32.as_datatype_enum, dimensions.address, len(shape), math.prod(shape) * FLOAT
        tensor = code.call(_api("AllocateOutput"), op, index, *layout, status)
        require(tensor.differs(0))
        return data_of(tensor)

    addresses = []
    for index, argument in enumerate(plan.inputs):
        handle[0] = 0
        code.call(_api("GetInput"), op, index, handle.address, status)
        require(handle[0].differs(0))
        if index == 0:
            require(
                code.call(_api("NumDims"), handle[0], result=I32).equals(3),
                "kseq: sequences must have rank 3.",
            )
            batch, steps = (code.call(_api("Dim"), handle[0], axis) for axis in (0, 1))
        size = code.call(_api("TensorByteSize"), handle[0])
        addresses.append(data_of(handle[0]))
        require(
            size.equals(
                math.prod(argument.full_shape(batch, steps)) * (1 if argument.kind == "mask" else FLOAT)
            ),
            "kseq: the sequences, `mask`, `initial_state` and `constants` of a recurrent layer must have "
            "one batch size, the mask the sequences' length, and each the width it was built for.",
        )
    addresses += [
        allocate(index, argument.full_shape(batch, steps)) for index, argument in enumerate(plan.outputs)
    ]
    size = kernel.workspace_bytes(kernel.threads(code, batch, steps))
    kernel.run(code, batch, steps, allocate(len(plan.outputs), [size // FLOAT]), addresses)
    code.finish(code.call(_api("DeleteStatus"), status))
    code.builder.position_at_end(failed)
    code.call(_api("OpKernelContext_Failure"), op, status)
    code.finish(code.call(_api("DeleteStatus"), status))
