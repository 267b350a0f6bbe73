"""The C header that goes with a TFLite Micro file."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from kseq.base.ports import Port
from kseq.export.report import Report
from kseq.export.runtime.runners import STATE_IN, STATE_OUT

# MicroMutableOpResolver's methods that are not the operator's name in title case.
_METHODS = {"CUMSUM": "CumSum", "PADV2": "PadV2", "BATCH_MATMUL": "BatchMatMul"}
_C_TYPES = {"float32": "float", "bool": "uint8_t"}

_TEMPLATE = """\
/* A streaming model for TFLite Micro, written by kseq. It is valid as C and as C++. */
#ifndef {NAME}_MODEL_H_
#define {NAME}_MODEL_H_

#include <stdint.h>

#ifndef KSEQ_TYPES_
#define KSEQ_TYPES_
/* A value is scale * (stored - zero_point). A scale of 0 marks values that are stored as they are. */
typedef struct {{
  const char* name;
  int index; /* For interpreter.input(index) or interpreter.output(index). */
  int count; /* Values. */
  int bytes;
  float scale;
  int zero_point;
}} KseqTensor;

/* After each call, save the bytes of output `output`. Before the next, copy them to input `input`. */
typedef struct {{
  const char* name;
  int input;
  int output;
  int offset; /* Into the saved state. */
  int bytes;
  float scale;
  int zero_point;
}} KseqState;

#ifdef __cplusplus
#define KSEQ_ALIGNED alignas(16)
#else
#define KSEQ_ALIGNED _Alignas(16)
#endif
#endif

/* Measured with the reference kernels on a 64-bit machine. Optimized kernels may want more. */
#define {NAME}_ARENA_SIZE {arena}

/* For tflite::MicroMutableOpResolver<{NAME}_OPERATOR_COUNT>. */
#define {NAME}_OPERATOR_COUNT {operator_count}
#define {NAME}_REGISTER_OPERATORS(resolver) \\
  do {{ \\
{operators}
  }} while (0)

{types}

#define {NAME}_INPUT_COUNT {input_count}
static const KseqTensor {name}_inputs[] = {{
{inputs}
}};

#define {NAME}_OUTPUT_COUNT {output_count}
static const KseqTensor {name}_outputs[] = {{
{outputs}
}};

#define {NAME}_STATE_COUNT {state_count}
static const KseqState {name}_states[] = {{
{states}
}};

#define {NAME}_STATE_BYTES {state_bytes}
static const unsigned char {name}_initial_state[{state_room}] = {{0}};

#define {NAME}_MODEL_BYTES {size}
KSEQ_ALIGNED static const unsigned char {name}_model[] = {{
{model}
}};

#endif
"""


def header(content: bytes, report: Report) -> str:
    """Its identifiers start with the file's name. Names from the model appear only inside strings."""
    name = re.sub("[^a-z0-9]+", "_", report.path.stem.lower()).strip("_")
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    inputs, outputs = (list(ports.values()) for ports in report.signature)
    returned = {port.name: index for index, port in enumerate(outputs)}
    states, offset, hidden = [], 0, set()
    for index, port in enumerate(inputs):
        bare = port.name.removeprefix(STATE_IN)
        if STATE_OUT + bare in returned:
            states.append(_entry(bare, index, returned[STATE_OUT + bare], offset, _bytes(port), *_grid(port)))
            offset += _bytes(port)
            hidden |= {port.name, STATE_OUT + bare}
    own = [
        [(i, port) for i, port in enumerate(ports) if port.name not in hidden] for ports in (inputs, outputs)
    ]
    return _TEMPLATE.format(
        name=name,
        NAME=name.upper(),
        arena=report.arena_size,
        operator_count=len(report.operators),
        operators=_lines(f"  (resolver).Add{_method(operator)}(); \\" for operator in report.operators),
        types="\n".join(
            f"typedef {_C_TYPES.get(port.dtype, port.dtype + '_t')} {name}_{side}_{number}_t;"
            for side, ports in zip(("input", "output"), own, strict=True)
            for number, (_, port) in enumerate(ports)
        ),
        input_count=len(own[0]),
        inputs=_tensors(own[0]),
        output_count=len(own[1]),
        outputs=_tensors(own[1]),
        state_count=len(states),
        states=_lines(states or [_entry("", 0, 0, 0, 0, "0.0f", 0)]),  # C has no empty arrays.
        state_bytes=offset,
        state_room=max(offset, 1),
        size=len(content),
        model=_lines(
            "".join(f"0x{byte:02x}," for byte in content[i : i + 20]) for i in range(0, len(content), 20)
        ),
    )


def _tensors(ports: Iterable[tuple[int, Port]]) -> str:
    return _lines(_entry(port.name, index, _count(port), _bytes(port), *_grid(port)) for index, port in ports)


def _method(operator: str) -> str:
    return _METHODS.get(operator, operator.title().replace("_", ""))


def _entry(name: str, *fields: Any) -> str:
    # Octal escapes end after three digits, and leave no quote, trigraph or comment mark.
    text = "".join(chr(b) if re.fullmatch(rb"[\w .-]", bytes([b])) else f"\\{b:03o}" for b in name.encode())
    return f'{{"{text}", {", ".join(map(str, fields))}}},'


def _grid(port: Port) -> tuple[str, int]:
    return f"{port.scale or 0:.9e}f", port.zero_point


def _count(port: Port) -> int:
    return math.prod(size or 1 for size in port.shape)


def _bytes(port: Port) -> int:
    return _count(port) * np.dtype(port.dtype).itemsize


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)
