"""The runtimes behind one small interface: named arrays in, named arrays out, in the file's own types."""

import json
import threading
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kseq.base.ports import Arrays, Port
from kseq.export.network import flatbuffer
from kseq.export.runtime.compiled import CSession, is_c


class Session(Protocol):
    inputs: list[Port]
    outputs: list[Port]
    metadata: dict[str, Any]

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays: ...


class LiteSession:
    _shapes: list[tuple[int, ...]] | None  # Those that the interpreter has planned its memory for.

    def __init__(self, content: bytes, threads: int) -> None:
        self._content, self._threads, self._lock = content, threads, threading.Lock()
        self._open()
        self.metadata = flatbuffer.metadata_of(content)
        details = self._interpreter.get_input_details(), self._interpreter.get_output_details()
        names = {entry["index"]: entry["name"] for entries in details for entry in entries}
        for key in list(self._interpreter.get_signature_list())[:1]:  # Other tools' files name them there.
            signature = self._interpreter.get_signature_runner(key)
            named = signature.get_input_details() | signature.get_output_details()
            names |= {} if self.metadata else {entry["index"]: name for name, entry in named.items()}
            del signature  # The interpreter refuses to run while one of these is alive.
        self.inputs, self.outputs = ([_lite_port(names[e["index"]], e) for e in side] for side in details)
        self._input_indices, self._output_indices = (
            [(names[entry["index"]], entry["index"]) for entry in entries] for entries in details
        )

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        with self._lock:
            interpreter, shapes = self._interpreter, [value.shape for value in feed.values()]
            try:
                if shapes != self._shapes:
                    for name, index in self._input_indices:
                        interpreter.resize_tensor_input(index, feed[name].shape)
                    interpreter.allocate_tensors()
                    self._shapes = shapes
                for name, index in self._input_indices:
                    interpreter.set_tensor(index, feed[name])
                interpreter.invoke()
            except RuntimeError as error:
                self._open()  # It may have stopped halfway through planning its memory.
                raise ValueError(f"LiteRT could not run the file on these inputs: {error}") from None
            return {name: interpreter.get_tensor(index) for name, index in self._output_indices}

    def _open(self) -> None:
        self._interpreter = Interpreter(model_content=self._content, num_threads=self._threads)
        self._shapes = None


class OnnxSession:
    def __init__(self, content: bytes, threads: int) -> None:
        import onnxruntime  # Slow to import, and of no use for TFLite files.

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self.metadata = json.loads(self._session.get_modelmeta().custom_metadata_map.get("kseq", "{}"))
        self.inputs = [_onnx_port(value) for value in self._session.get_inputs()]
        self.outputs = [_onnx_port(value) for value in self._session.get_outputs()]
        self._names = [port.name for port in self.outputs]

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        try:
            return dict(zip(self._names, self._session.run(self._names, feed), strict=True))
        except Exception as error:  # Its errors have no common base.
            raise ValueError(f"ONNX Runtime could not run the file on these inputs: {error}") from None


def open_session(content: bytes, threads: int = 1) -> Session:
    if is_c(content):
        return CSession(content)
    return (LiteSession if flatbuffer.is_tflite(content) else OnnxSession)(content, threads)


def _lite_port(name: str, details: Mapping[str, Any]) -> Port:
    shape = tuple(None if size < 0 else int(size) for size in details["shape_signature"])
    return Port(name, shape, np.dtype(details["dtype"]).name, *details["quantization"])


def _onnx_port(value: Any) -> Port:
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    return Port(value.name, shape, {"float": "float32", "double": "float64"}.get(dtype, dtype))
