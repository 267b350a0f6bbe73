"""What a TFLite file needs of its runtime: a version of each operator, and so a least release.

A runtime that is too old refuses a file that declares these, where it might otherwise compute it wrongly.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kseq.export.network import flatbuffer, ir
from kseq.export.network.ir import Operator
from kseq.export.network.releases import RELEASES

_LEAST_RUNTIME = b"min_runtime_version"
_FIRST_RELEASE = "1.5.0"
_LITERT_1_4 = "2.20.0"
_AFTER_LITERT_1_4 = "2.22.0"  # The first release that is known to have all that `too_new` finds

# The versions that each type of operand needs, as in TFLite's op_version.cc.
_TYPE_ROWS: list[tuple[str, dict[str, int]]] = [
    ("AVERAGE_POOL_2D BATCH_MATMUL GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN", {"int8": 2, "int16": 3}),
    ("MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU6 RSQRT SOFTMAX TANH TOPK_V2", {"int8": 2, "int16": 3}),
    ("BATCH_TO_SPACE_ND MAXIMUM MINIMUM NOT_EQUAL SPACE_TO_BATCH_ND", {"int8": 2, "int16": 4}),
    ("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", {"int8": 2, "int16": 4}),
    ("DEPTH_TO_SPACE GREATER L2_NORMALIZATION LESS_EQUAL LOG_SOFTMAX SPACE_TO_DEPTH SPLIT_V", {"int8": 2}),
    ("GELU SQUARED_DIFFERENCE SUM TRANSPOSE_CONV", {"int8": 2}),
    ("EXP FLOOR_MOD LOG REDUCE_PROD SQRT", {"int8": 2, "int16": 2}),
    ("ARG_MAX ARG_MIN", {"int8": 2, "bool": 3}),
    ("CONCATENATION PACK", {"int8": 2, "int16": 3, "uint32": 4}),
    ("PAD PADV2", {"int8": 2, "int16": 3, "bool": 5}),
    ("ABS", {"int8": 2, "uint8": 2, "int16": 3, "int32": 5}),
    ("ADD", {"int8": 2, "int16": 3, "int64": 4}),
    ("BROADCAST_TO", {"int8": 3, "int16": 3}),
    ("DEQUANTIZE", {"int8": 2, "int16": 3, "float16": 3}),
    ("DYNAMIC_UPDATE_SLICE", {"int16": 4}),
    ("EQUAL", {"int8": 2, "int16": 5}),
    ("FILL", {"bool": 2, "int8": 3, "int16": 3}),
    ("FLOOR_DIV", {"float32": 2, "int8": 3, "int16": 3}),
    ("GATHER", {"int8": 2, "bool": 3, "int16": 4}),
    ("GATHER_ND", {"int16": 3, "bool": 5}),
    ("LEAKY_RELU", {"int16": 2}),
    ("MUL", {"int8": 2, "int16": 4, "int64": 5, "complex64": 6, "uint32": 7}),
    ("RANGE", {"int64": 2}),
    ("RELU", {"int8": 2, "uint8": 2, "int16": 3}),
    ("REVERSE_V2", {"bool": 2, "int8": 3}),
    ("SIGN", {"int32": 2}),
    ("SLICE", {"int8": 2, "int16": 4, "uint32": 6}),
    ("SPARSE_TO_DENSE", {"int64": 2, "int8": 3, "uint8": 3}),
    ("SPLIT", {"int8": 2, "int32": 3, "int16": 4}),
    ("STRIDED_SLICE", {"int8": 2, "bool": 3, "uint32": 7}),
    ("SUB", {"int8": 2, "int64": 4, "int16": 5}),
    ("TILE", {"int8": 3}),
    ("TRANSPOSE", {"int8": 2, "bool": 3, "int16": 5}),
    ("UNPACK", {"int8": 2, "uint8": 2, "bool": 3, "int16": 4}),
    ("CONV_2D", {"int8": 3, "int16": 8}),
    ("FULLY_CONNECTED", {"int8": 4, "int16": 11}),
    # For these two, op_version.cc tests the wrong tensor, and so gives less than it means to.
    ("DEPTHWISE_CONV_2D", {"int8": 3, "int16": 5}),
    ("SELECT", {"int8": 2}),
]
_BY_TYPE = {name: versions for names, versions in _TYPE_ROWS for name in names.split()}
_CASTS = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5}  # From or to
_OF_RANK_5 = {"PAD": 4, "PADV2": 4, "SELECT": 3, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_BROADCASTING_RANK_5 = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}
_WITHOUT_GRID = {"ABS": 4, "ADD": 5, "MUL": 7}  # Of int16 that stands for itself
# Float operands and int8 weights, with one scale and with one for each row
_HYBRID = {"CONV_2D": (2, 5), "DEPTHWISE_CONV_2D": (4, 6), "FULLY_CONNECTED": (3, 12)}
# The version that an option needs when it is set.
_BY_OPTION = {
    "FAKE_QUANT": {"narrowRange": 2},
    "FULLY_CONNECTED": {"keepNumDims": 5},
    "GATHER": {"batchDims": 5},
    "RESIZE_BILINEAR": {"halfPixelCenters": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"halfPixelCenters": 3, "alignCorners": 3},
    "STRIDED_SLICE": {"ellipsisMask": 6, "newAxisMask": 6, "offset": 8},
    "TRANSPOSE_CONV": {"fusedActivationFunction": 4},
}

# Types that came with no new version, after TFLite 2.14 and by LiteRT 1.4
_UNVERSIONED = {("GELU", "int16"), ("NEG", "int8"), ("NEG", "int16"), ("SUM", "int16")}
# What LiteRT has gained since 1.4, mostly with no new version. Found by running each operator alone on both.
_NEW_TYPES = {
    "int8": {"DIV", "SQRT"},
    "int16": {
        *("DIV", "SQRT", "PRELU", "TILE", "EMBEDDING_LOOKUP"),
        *("EQUAL", "NOT_EQUAL", "GREATER", "LESS_EQUAL"),
    },
    "int32": {"EMBEDDING_LOOKUP"},
    "bool": {"PAD", "PADV2", "MIRROR_PAD", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "EMBEDDING_LOOKUP"},
}
_BROADCAST_UP_TO_RANK_4 = {
    *("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "LOGICAL_AND", "LOGICAL_OR"),
    *("FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"),
}
_UP_TO_RANK_5 = {"SELECT_V2", "SLICE", "STRIDED_SLICE", "PAD", "PADV2"}


def declared(content: bytes) -> bytes:
    """The same file, which declares the versions of its operators and its least runtime. None is lowered."""
    model = flatbuffer.read(content)
    return flatbuffer.write(model) if _declare(model, least_runtime(content)) else content


def written(network: ir.Network) -> bytes:
    """As `declared(ir.write(network))`, in a third of the time."""
    _declare(model := ir.as_model(network), "")
    return flatbuffer.write(model)


def _declare(model: Any, before: str) -> bool:
    """Whether that changed anything."""
    releases, changed = {before or _FIRST_RELEASE}, False
    for code, operator in _operators(model):
        if (needed := version(operator)) > code.version:
            code.version, changed = needed, True
        releases.update(RELEASES.get(operator.name, [])[code.version - 1 : code.version])
        if operator.inputs and (operator.name, operator.operand.dtype.name) in _UNVERSIONED:
            releases.add(_LITERT_1_4)
        if too_new(operator):
            releases.add(_AFTER_LITERT_1_4)
    least = max(releases, key=lambda release: [int(part) for part in release.split(".")])
    if least != before:
        flatbuffer.set_entry(model, _LEAST_RUNTIME, least.encode().ljust(16, b"\0"))
    return changed or least != before


def least_runtime(content: bytes) -> str:
    """The release of TFLite that the file says it needs, such as "2.17.0". Empty if it does not say."""
    return flatbuffer.entry_of(content, _LEAST_RUNTIME).rstrip(b"\0").decode()


def version(operator: Operator) -> int:
    return max(_needs(operator), default=1) if operator.inputs else 1


def too_new(operator: Operator) -> bool:
    """Whether LiteRT 1.4, which phones commonly have, lacks an operator that later releases have."""
    name, dtype = operator.name, operator.operand.dtype.name if operator.inputs else ""
    return (
        name in _NEW_TYPES.get(dtype, ())
        or (name == "QUANTIZE" and dtype == "int8" and operator.outputs[0].dtype == np.int16)
        or (name in _BROADCAST_UP_TO_RANK_4 and operator.broadcasts and operator.rank > 4)
        or (name in _UP_TO_RANK_5 and operator.rank > 5)
    )


def _operators(model: Any) -> Iterator[tuple[Any, Operator]]:
    """Each operator, and its entry among the model's codes."""
    names = flatbuffer.operator_names(model)
    for graph in model.subgraphs:
        tensors = [ir.read_tensor(model, tensor) for tensor in graph.tensors or ()]
        for entry in graph.operators or ():
            yield model.operatorCodes[entry.opcodeIndex], ir.read_operator(entry, names, tensors)


def _needs(op: Operator) -> Iterator[int]:
    """A version for each thing that the operator's first version could not do."""
    name, x = op.name, op.operand
    yield _BY_TYPE.get(name, {}).get(x.dtype.name, 1)
    yield from (needed for key, needed in _BY_OPTION.get(name, {}).items() if getattr(op.options, key, 0))
    if op.rank > 4:
        yield _OF_RANK_5.get(name, 1)
        yield _BROADCASTING_RANK_5.get(name, 1) if op.broadcasts else 1
    if x.dtype == np.int16 and not x.grid:
        yield _WITHOUT_GRID.get(name, 1)
    if name in _HYBRID and x.is_float and op.inputs[1].dtype == np.int8:
        yield _HYBRID[name][op.inputs[1].has_many_scales]
        yield 9 if getattr(op.options, "asymmetricQuantizeInputs", False) else 1
    match name:
        case "BROADCAST_TO":
            yield 2
        case "CAST":
            yield from (_CASTS.get(side.dtype.name, 1) for side in (x, *op.outputs))
        case "CONV_2D" if x.shape[-1:] != op.inputs[1].shape[-1:] and x.shape:
            yield 6  # In groups
        case "DEPTHWISE_CONV_2D" if (op.options.dilationWFactor, op.options.dilationHFactor) != (1, 1):
            yield 2
        case "DEQUANTIZE" if x.has_many_scales:
            yield 5
        case "DYNAMIC_UPDATE_SLICE" if op.inputs[2].dtype == np.int64:
            yield 2
        case "FULLY_CONNECTED" if len(op.inputs) == 2:
            yield 6
        case "MUL" if all(side.grid for side in (*op.inputs, *op.outputs)):
            a, b, product = (side.grid.scale for side in (*op.inputs, *op.outputs) if side.grid)
            yield 3 if a * b >= product else 1
        case "QUANTIZE":
            yield 3 if op.outputs[0].has_many_scales else 2 if op.outputs[0].dtype == np.int16 else 1
        case "SPACE_TO_BATCH_ND" | "BATCH_TO_SPACE_ND" if len(x.shape) != 4:
            yield 3
        case "TRANSPOSE" if op.rank > 5:
            yield 6 if op.rank == 6 else 8
        case "TRANSPOSE_CONV" if len(op.inputs) > 3 and op.inputs[3]:
            yield 3
        case "WHERE" if x.dtype != bool:
            yield 2
