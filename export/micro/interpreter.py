"""The real TFLite Micro interpreter, on this machine. It aborts on some faults, so call it in the worker."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.network import flatbuffer
from kseq.export.runtime.runners import Runner
from kseq.export.runtime.sessions import open_session

# The built-in operators that Micro has, less those for loops, which give wrong results there.
OPERATORS = frozenset(
    """
    ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO
    CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV
    DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD
    FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION L2_POOL_2D LEAKY_RELU
    LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN
    MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU
    RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE
    SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE
    STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK ZEROS_LIKE
    """.split()  # noqa: SIM905
)
ALIGNMENT = 16


class MicroSession:
    def __init__(self, content: bytes, arena: int | None = None) -> None:
        from tflite_micro.python.tflite_micro import runtime

        described = open_session(content)  # Micro's tensors have no names.
        self.inputs, self.outputs, self.metadata = described.inputs, described.outputs, described.metadata
        self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena or _ample_arena(content))

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        for index, port in enumerate(self.inputs):
            self._interpreter.set_input(np.ascontiguousarray(feed[port.name]), index)
        self._interpreter.invoke()
        return {
            port.name: self._interpreter.get_output(index).copy() for index, port in enumerate(self.outputs)
        }


def open_bytes(content: bytes) -> Runner:
    return Runner(MicroSession(content))


def require_interpreter() -> None:
    if importlib.util.find_spec("tflite_micro") is None:
        raise ExportError(
            '`target="micro"` is verified on TFLite Micro. Install it with `pip install "kseq[micro]"`.'
        )


def unsupported(content: bytes) -> set[str]:
    return set(flatbuffer.operator_names(flatbuffer.read(content))) - OPERATORS


def arena_size(content: bytes) -> int:
    """The smallest arena in which the interpreter starts, with room to align it."""
    from tflite_micro.python.tflite_micro import runtime

    def fits(size: int) -> bool:
        # Some kernels crash when the arena runs out, so each try gets a process of its own.
        if not (child := os.fork()):
            try:
                runtime.Interpreter.from_bytes(content, arena_size=size)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    low, high = 1024 // ALIGNMENT, _ample_arena(content) // ALIGNMENT
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle * ALIGNMENT) else (middle, high)
    return (high + 1) * ALIGNMENT


def _ample_arena(content: bytes) -> int:
    tensors: Any = flatbuffer.read(content).subgraphs[0].tensors
    return 2**16 + sum(512 + 16 * int(np.prod(tensor.shape)) for tensor in tensors)
