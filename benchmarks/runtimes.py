"""Calls of TFLite and ONNX files in their bare runtimes, on one thread, shared by the benchmarks."""

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter


def frames(steps, features):
    return np.random.default_rng(0).normal(size=(1, steps, features)).astype("float32")


def lite_call(path, x):
    """What a user of LiteRT does for each call: set every input, invoke, and get every output."""
    interpreter = Interpreter(str(path), num_threads=1)
    inputs = {
        d["index"]: x if len(d["shape"]) == 3 else np.zeros(d["shape"], "float32")
        for d in interpreter.get_input_details()
    }
    outputs = [d["index"] for d in interpreter.get_output_details()]
    for index, value in inputs.items():
        interpreter.resize_tensor_input(index, value.shape)
    interpreter.allocate_tensors()

    def call():
        for index, value in inputs.items():
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def onnx_call(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feed = {
        value.name: x if len(value.shape) == 3 else np.zeros((1, value.shape[1]), "float32")
        for value in session.get_inputs()
    }
    return lambda: session.run(None, feed)
