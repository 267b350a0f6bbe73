"""Makes a generated kernel a TensorFlow operation, through the C API for plug-ins.

TensorFlow then calls machine code with its own tensors: nothing is copied, and Python only compiles.
"""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from llvmlite import ir

from kseq.base.trees import Tensor
from kseq.engine.cpu import portable, processor
from kseq.engine.cpu.code import FLOAT, I32, Code, Int, Number, c_function
from kseq.engine.cpu.kernel import CpuKernel
from kseq.engine.cpu.plan import Recipe
from kseq.engine.cpu.table import FAILURE, CpuCall, KernelTable
from kseq.engine.kernels import ADDING, failure_of
from kseq.private.tensorflow import graph_nodes, rewrite_serialized_graphs, run_eagerly

_NAME = "KseqKernel"
_INVALID_ARGUMENT = 3
_FRAMEWORK = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*"))

_registering = threading.Lock()


@functools.cache
def obstacle() -> str:
    """Registers the operation, and says why it cannot run, if it cannot."""
    if not _FRAMEWORK:
        return "this build of TensorFlow takes no plug-ins"
    with _registering:
        return _register() or failure_of(lambda *given: OpCall(Recipe(*ADDING, False))(given))


class OpCall(CpuCall):
    table = KernelTable(lambda code, kernel: _write_entry(code, kernel))

    def __init__(self, recipe: Recipe) -> None:
        allowed = tf.config.threading.get_intra_op_parallelism_threads()
        super().__init__(
            recipe, allowed or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or processor.usable_cores()
        )

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        types = [tensor.dtype.as_datatype_enum for tensor in inputs]
        count = len(self.plan.outputs) + 1  # The last output is the workspace.
        if tf.executing_eagerly():
            return run_eagerly(_NAME, inputs, count, ("Tin", types, "N", count, "kernel", self.key))[:-1]
        values: Any = {"Tin": {"list": {"type": types}}, "N": {"i": count}, "kernel": {"i": self.key}}
        attributes = {name: tf.compat.v1.AttrValue(**value) for name, value in values.items()}
        graph = tf.compat.v1.get_default_graph()
        outputs = graph.create_op(_NAME, list(inputs), attrs=attributes).outputs[:-1]
        for output, argument in zip(outputs, self.plan.outputs, strict=True):
            output.set_shape(argument.full_shape(*inputs[0].shape[:2]))
        return outputs


def _make_portable(definition: Any) -> None:
    """In a graph that is being frozen or saved, turns each kernel into a call of ordinary operations."""
    for node in [node for node in graph_nodes(definition) if node.op == _NAME]:
        recipe = OpCall.table.recipe(node.attr.pop("kernel").i)[0]
        specs = [
            tf.TensorSpec(a.full_shape(None, None), "bool" if a.kind == "mask" else "float32")
            for a in recipe.plan().inputs
        ]
        twin = tf.function(lambda *given, r=recipe: [*portable.run(r, *given), tf.zeros(0)], autograph=False)
        with tf.init_scope():
            twin = twin.get_concrete_function(*specs)
        definition.library.function.extend([twin.function_def, *twin.graph.as_graph_def().library.function])
        node.op, node.attr["f"].func.name = "PartitionedCall", twin.name
        node.attr["Tout"].list.type.extend([tf.float32.as_datatype_enum] * node.attr.pop("N").i)


def _api(name: str) -> int:
    return c_function(f"TF_{name}", _framework())


@functools.cache
def _framework() -> ctypes.CDLL:
    return ctypes.CDLL(str(_FRAMEWORK[0]))


def _invoke(name: str, *args: Any, result: Any = ctypes.c_void_p) -> Any:
    """Calls a function of the C API whose arguments are all pointers."""
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * len(args))(_api(name))(*args)


@functools.cache
def _hooks() -> processor.Library:
    module = ir.Module()
    create, compute = Code(module, "create", 1), Code(module, "compute", 2)
    status, key = create.call(_api("NewStatus")), create.array(1)
    key[0] = 0
    create.call(
        _api("OpKernelConstruction_GetAttrInt64"), *create.args, create.text("kernel"), key.address, status
    )
    create.call(_api("DeleteStatus"), status)
    create.finish(key[0])  # TensorFlow passes it back to `compute`.

    def fail() -> Number:
        status = compute.call(_api("NewStatus"))
        compute.call(_api("SetStatus"), status, _INVALID_ARGUMENT, compute.text(FAILURE))
        compute.call(_api("OpKernelContext_Failure"), compute.args[1], status)
        return compute.call(_api("DeleteStatus"), status)

    OpCall.table.write_call(compute, compute.args[0], compute.args[1], fail)
    return processor.Library(module, processor.current())


@functools.cache
def _register() -> str:
    """Its arguments have the names of a `PartitionedCall`'s, so that one can take its place."""
    create, compute = map(_hooks().address, ("create", "compute"))
    status, definition = _invoke("NewStatus"), _invoke("NewOpDefinitionBuilder", _NAME.encode())
    for attribute in b"Tin: list(type)", b"N: int", b"kernel: int":
        _invoke("OpDefinitionBuilderAddAttr", definition, attribute)
    _invoke("OpDefinitionBuilderAddInput", definition, b"args: Tin")
    _invoke("OpDefinitionBuilderAddOutput", definition, b"output: N * float")
    _invoke(
        "OpDefinitionBuilderSetShapeInferenceFunction",
        definition,
        _api("ShapeInferenceContextSetUnknownShape"),
    )
    _invoke("RegisterOpDefinition", definition, status)
    if not _invoke("GetCode", status, result=ctypes.c_int):
        builder = _invoke("NewKernelBuilder", _NAME.encode(), b"CPU", create, compute, None)
        _invoke("RegisterKernelBuilder", _NAME.encode(), builder, status)
    failed = _invoke("GetCode", status, result=ctypes.c_int)
    message = _invoke("Message", status, result=ctypes.c_char_p).decode()
    _invoke("DeleteStatus", status)
    if failed:
        return f"TensorFlow did not register the kernel ({message})"
    rewrite_serialized_graphs(_make_portable)
    return ""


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
    size = kernel.space.size(kernel.threads(code, batch, steps))
    kernel.run(code, batch, steps, allocate(len(plan.outputs), [size // FLOAT]), addresses)
    code.finish(code.call(_api("DeleteStatus"), status))
    code.builder.position_at_end(failed)
    code.call(_api("OpKernelContext_Failure"), op, status)
    code.finish(code.call(_api("DeleteStatus"), status))
