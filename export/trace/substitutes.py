"""Common operations that the converters refuse or get wrong, written as others that they take.

`REPLACEMENTS` act while a model is traced. `substitute` acts on the finished graph, where each format has its
own needs, and so reaches an operation whichever function made it.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.export.trace import spectra
from kseq.private.keras import ARGMAX, ARGMIN
from kseq.private.patching import Replacements
from kseq.private.tensorflow import INDEXING

Formulas = Mapping[str, Callable[[Tensor], Tensor]]  # By the name of TensorFlow's operation

_SMALL = 1 / 32  # Below it, 1 + x has lost more of x's digits than a short series does.


def _place_of(
    find: Callable[..., Tensor], original: Any, x: Tensor, axis: int | None = None, keepdims: bool = False
) -> Tensor:
    """Keras reads sign bits to order 0.0 and −0.0, which neither format can."""
    x = tf.convert_to_tensor(x)
    place = find(tf.reshape(x, [-1]) if axis is None else x, axis or 0, output_type=tf.int32)
    if not keepdims:
        return place
    return tf.reshape(place, [1] * len(x.shape)) if axis is None else tf.expand_dims(place, axis)


def _index(original: Callable[..., Tensor], tensor: Tensor, index: Any, *more: Any) -> Tensor:
    """TFLite slices a tensor of unknown size only without `None` and `...`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    simple = all(
        p is None or p is Ellipsis or isinstance(p, slice | int) or getattr(p, "shape", None) == ()
        for p in parts
    )
    if not simple or tensor.shape.rank is None or not any(p is None or p is Ellipsis for p in parts):
        return original(tensor, index, *more)
    rest = [slice(None)] * (tensor.shape.rank - sum(p is not None and p is not Ellipsis for p in parts))
    parts = [piece for part in parts for piece in (rest if part is Ellipsis else [part])]
    taken = [part for part in parts if part is not None]
    if not all(isinstance(part, slice) and part.start is part.stop is part.step is None for part in taken):
        tensor = original(tensor, tuple(taken), *more)
    for axis, part in enumerate(part for part in parts if part is None or isinstance(part, slice)):
        tensor = tf.expand_dims(tensor, axis) if part is None else tensor
    return tensor


def _bias_add(
    original: Callable[..., Tensor], x: Tensor, bias: Tensor, data_format: Any = None, name: Any = None
) -> Tensor:
    """Keras adds one row of one channel as a bias along time, which TFLite's converter cannot."""
    if not (data_format or "").startswith("NC"):
        return original(x, bias, data_format, name)
    return x + tf.reshape(bias, [-1, *[1] * (len(x.shape) - 2)])


REPLACEMENTS: Replacements = {
    **spectra.REPLACEMENTS,
    (tf.nn, "bias_add"): _bias_add,
    INDEXING: _index,
    ARGMAX: functools.partial(_place_of, tf.argmax),
    ARGMIN: functools.partial(_place_of, tf.argmin),
}


def _softplus(x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(−|x|)). The logarithm is in two parts, since XNNPACK cannot select."""
    tail = tf.exp(-tf.abs(x))
    small = tf.minimum(tail, _SMALL)
    return tf.nn.relu(x) + (_log1p_series(small) + tf.math.log((tail - small) * (1 / (1 + _SMALL)) + 1))


def _log1p_series(x: Tensor) -> Tensor:
    return x * (x * (x * (1 / 3) - 0.5) + 1)


def _log1p(x: Tensor) -> Tensor:
    small = tf.maximum(tf.minimum(x, _SMALL), -_SMALL)
    return tf.where(tf.abs(x) < _SMALL, _log1p_series(small), tf.math.log(x + 1))


def _expm1(x: Tensor) -> Tensor:
    return tf.tanh(x * 0.5) * (tf.exp(x) + 1)


def _cosh(x: Tensor) -> Tensor:
    return (tf.exp(x) + tf.exp(-x)) * 0.5


def _asinh(x: Tensor) -> Tensor:
    size = tf.abs(x)
    root = _below_overflow(size)
    near = _log1p(root + root * root / (tf.sqrt(root * root + 1) + 1))
    return tf.sign(x) * tf.where(size > root, tf.math.log(size) + math.log(2), near)


def _acosh(x: Tensor) -> Tensor:
    root = _below_overflow(x)
    near = tf.math.log(root + tf.sqrt((root - 1) * (root + 1)))
    return tf.where(x > root, tf.math.log(x) + math.log(2), near)


def _below_overflow(x: Tensor) -> Tensor:
    return tf.minimum(x, 1e18)


FOR_ONNX: Formulas = {
    "Softplus": _softplus,
    "Log1p": _log1p,
    "Expm1": _expm1,
    "Erfc": lambda x: 1 - tf.math.erf(x),
}
# Erfc stays, because the converter knows GELU by it.
FOR_TFLITE: Formulas = {
    "Softplus": _softplus,
    "Log1p": _log1p,
    "Expm1": _expm1,
    "Cosh": _cosh,
    "Sinh": lambda x: tf.tanh(x) * _cosh(x),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "Atan": lambda x: tf.atan2(x, tf.ones_like(x)),
}


def substitute(definition: Any, formulas: Formulas) -> None:
    """Writes out each of these operations in a GraphDef, inside its loops and branches too."""
    _write_out(definition.node, formulas, in_function=False)
    for function in definition.library.function:
        _rename_outputs(function, _write_out(function.node_def, formulas, in_function=True))


def _rename_outputs(function: Any, moved: Mapping[str, str]) -> None:
    """Within a function, the name of a node's output depends on its operation."""
    for node in function.node_def:
        node.input[:] = [moved.get(name, name) for name in node.input]
    function.ret.update({key: moved.get(name, name) for key, name in function.ret.items()})


def _write_out(nodes: Any, formulas: Formulas, in_function: bool) -> dict[str, str]:
    """Each node becomes an `Identity` of its formula. Returns the new names of outputs within a function."""
    moved: dict[str, str] = {}
    for node in [node for node in nodes if node.op in formulas]:
        dtype = tf.as_dtype(node.attr["T"].type)
        if not dtype.is_floating:
            continue
        body = _traced(formulas[node.op], dtype)
        # A function names a tensor "node:argument:0", and a graph "node".
        names = {body.signature.input_arg[0].name: node.input[0]}
        for name in *(name for part in body.node_def for name in part.input), *body.ret.values():
            names.setdefault(name, f"{node.name}/{name if in_function else name.partition(':')[0]}")
        for part in body.node_def:
            nodes.add(
                name=f"{node.name}/{part.name}", op=part.op, attr=part.attr, input=map(names.get, part.input)
            )
        moved |= {f"{node.name}:{output}:0": f"{node.name}:output:0" for output in ("y", "activations")}
        node.op, node.input[0] = "Identity", names[next(iter(body.ret.values()))]
    return moved


@functools.cache
def _traced(formula: Callable[[Tensor], Tensor], dtype: tf.DType) -> Any:
    return (
        tf.function(formula, autograph=False).get_concrete_function(tf.TensorSpec(None, dtype)).function_def
    )
