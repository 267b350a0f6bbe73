"""The real TFLite Micro interpreter, on this machine. It aborts on some faults, so call it in the worker."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.errors import ExportError
from kseq.export.network import flatbuffer, ir
from kseq.export.network.ids import check_ids, id_limits
from kseq.export.runtime.runners import Runner
from kseq.export.runtime.sessions import open_session

ALIGNMENT = 16


class MicroSession:
    def __init__(self, content: bytes, arena: int | None = None) -> None:
        from tflite_micro.python.tflite_micro import runtime

        described = open_session(content)  # Micro's tensors have no names.
        self.inputs, self.outputs, self.metadata = described.inputs, described.outputs, described.metadata
        self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena or _ample_arena(content))
        self._id_limits = id_limits(ir.read(content)) if self.metadata else {}

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        check_ids(feed, self._id_limits)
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
