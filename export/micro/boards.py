"""What TFLite Micro computes rightly on all of three libraries for boards.

They are upstream Micro with CMSIS-NN, esp-tflite-micro with ESP-NN, and tflite-micro-arduino-examples. The
last stands at Micro of February 2023, and so sets most limits. The types and ranks come from running each
operator alone on builds of Micro from then, from October 2023 and from today. The faults of the optimized
kernels come from their source and their trackers. None of this was run on a board.
"""

import numpy as np

from kseq.export.network import versions
from kseq.export.network.ir import Operator

MOST_JOINED = 10  # The inputs of a CONCATENATION
_SAME_PADDING = 0

# Types of operand, and the operators that have them. Loops are left out: they give wrong results.
_TABLE = {
    "float32": """CEIL COS CUMSUM DIV EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG NEG RELU6 ROUND SIN SQRT
        SQUARE ADD_N""",
    "float32 int8": """ARG_MAX ARG_MIN BATCH_TO_SPACE_ND DEPTHWISE_CONV_2D DEPTH_TO_SPACE ELU EXPAND_DIMS
        GATHER GATHER_ND HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD PRELU REDUCE_MAX RELU
        RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SPACE_TO_BATCH_ND SPACE_TO_DEPTH TRANSPOSE
        TRANSPOSE_CONV""",
    "float32 int8 int16": """ABS ADD AVERAGE_POOL_2D CONV_2D FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D
        MEAN SELECT_V2 SOFTMAX SUB SUM TANH""",
    # Arduino's MUL has no int16: it stops with an error, and the reference kernel of its day gives zeros.
    "float32 int8 int32": """FILL GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM MUL PACK
        SQUARED_DIFFERENCE UNPACK""",
    # A CAST from or to bool reports no error, and writes nothing.
    "float32 int8 int16 int32": "CAST CONCATENATION PAD PADV2 QUANTIZE SLICE SPLIT SPLIT_V",
    "float32 int8 int16 int32 bool": "BROADCAST_TO RESHAPE SQUEEZE STRIDED_SLICE",
    "float32 int8 int32 bool": "EQUAL NOT_EQUAL",
    "float32 int32": "ZEROS_LIKE",
    "int8 int16": "DEQUANTIZE",
    "bool": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR",
}
_TYPES = {name: types.split() for types, names in _TABLE.items() for name in names.split()}
# Beyond rank 4, these give wrong values with no error.
_BROADCASTING = {
    *("ADD", "MUL", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE", "PRELU", "LOGICAL_AND", "LOGICAL_OR"),
    *("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
}
_HIGHEST_RANKS = {"CONCATENATION": 4, "STRIDED_SLICE": 4, "RESHAPE": 6}  # That of the others is 5.


def lacks(operator: Operator) -> bool:
    """Whether one of the libraries would refuse the operator or compute it wrongly. Or LiteRT 1.4 would."""
    tensors = [x for x in (*operator.inputs, *operator.outputs) if x]
    return (
        operator.name not in _TYPES
        or operator.operand.dtype.name not in _TYPES[operator.name]
        or not all(x.is_static for x in tensors)
        or operator.rank > _HIGHEST_RANKS.get(operator.name, 5)
        or (operator.name in _BROADCASTING and operator.broadcasts and operator.rank > 4)
        or _is_faulty(operator)
        or versions.too_new(operator)
    )


def same_padding(operator: Operator) -> list[tuple[int, int]]:
    """What a convolution adds before and after its input's height and width."""
    (x, kernel), table = operator.inputs[:2], operator.options
    steps = (table.strideH, table.dilationHFactor), (table.strideW, table.dilationWFactor)
    totals = [
        (operator.outputs[0].shape[axis] - 1) * stride + (kernel.shape[axis] - 1) * gap + 1 - x.shape[axis]
        for axis, (stride, gap) in enumerate(steps, 1)
    ]
    totals = [max(total, 0) if table.padding == _SAME_PADDING else 0 for total in totals]
    return [(total // 2, total - total // 2) for total in totals]


def _is_faulty(op: Operator) -> bool:
    x, output = op.operand, op.outputs[0]
    match op.name:
        case "CAST":
            return output.dtype.name not in _TYPES["CAST"]
        case "QUANTIZE" | "DEQUANTIZE":
            return output.dtype == np.int32 or x.has_many_scales or output.has_many_scales
        case "CONCATENATION":
            return len(op.inputs) > MOST_JOINED
        case "FULLY_CONNECTED":
            # With a scale for each row, CMSIS-NN refuses 16 bits, and the others use one scale for all rows.
            narrow_rank = x.dtype == np.int8 and not 2 <= len(output.shape) <= 4
            return _has_odd_weights(op) or op.inputs[1].has_many_scales or narrow_rank
        case "CONV_2D":
            # ESP-NN knows no groups, and on the ESP32-S3 it drops the extra line of an uneven padding.
            grouped = not x.is_float and x.shape[-1] != op.inputs[1].shape[-1]
            sides = same_padding(op)
            uneven = any(before for before, _ in sides) and any(a != b for a, b in sides)
            return _has_odd_weights(op) or grouped or (x.dtype == np.int8 and uneven)
        case "DEPTHWISE_CONV_2D":
            return _has_odd_weights(op)
        case "SOFTMAX":  # ESP-NN has sized its scratch memory by the second axis.
            return x.dtype == np.int8 and len(x.shape) != 2
        case "SPACE_TO_BATCH_ND":  # It pads with whatever the arena held.
            return op.inputs[2].data is None or bool(op.inputs[2].data.any())
        case "STRIDED_SLICE":
            return bool(op.options.ellipsisMask or op.options.newAxisMask or op.options.offset)
        case "GATHER" | "GATHER_ND":
            return op.inputs[1].dtype != np.int32
        case "MEAN" | "SUM" | "REDUCE_MAX":  # They have room for two axes.
            return op.inputs[1].data is None or op.inputs[1].data.size > 2
        case "FILL" | "BROADCAST_TO" | "TRANSPOSE" | "PAD" | "PADV2" | "SPLIT":
            return op.inputs[op.name not in ("FILL", "SPLIT")].data is None
    return False


def _has_odd_weights(op: Operator) -> bool:
    """The optimized kernels take all integer weights to be fixed, symmetric int8, with a bias to match."""
    x, weights, *biases = op.inputs
    if x.is_float:
        return not weights.is_float
    return (
        weights.dtype != np.int8
        or weights.data is None
        or weights.grid.zero_point != 0
        or any(bias and bias.dtype.itemsize != 4 * x.dtype.itemsize for bias in biases)
    )
