"""The .c and the .h of a network."""

import re
from collections.abc import Mapping
from string import Template
from typing import Any, NamedTuple

import numpy as np

from kseq.base.ports import Port
from kseq.export.c import gates, reading
from kseq.export.c.arithmetic import Arithmetic, Floating
from kseq.export.c.bounds import Bounds
from kseq.export.c.calls import Printer
from kseq.export.c.fixed import Fixed
from kseq.export.c.graph import CNode, CStep
from kseq.export.c.schedule import Schedule, scheduled
from kseq.export.c.text import ConstantPool, block, helpers, literal
from kseq.export.c.weighing import Precision, Weigher
from kseq.export.headers import c_string, c_type, pacing
from kseq.export.network.ids import id_limits
from kseq.export.network.ir import Network
from kseq.export.quantize.observing import Observations
from kseq.export.quantize.ranges import Ranges
from kseq.export.runtime.compiled import FIRST_LINE, Description, size_of

_HEADER = Template("""\
#ifndef KSEQ_H_INCLUDED
#define KSEQ_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A step takes SIZE values of each input and gives SIZE of each output, in row-major order. A value stands
 * for itself times SCALE. */
#define KSEQ_INPUT_COUNT $input_count
#define KSEQ_OUTPUT_COUNT $output_count
$ports
$pacing
/* One stream, and the memory that its steps work in. */
typedef struct kseq_state {
$members
} kseq_state;

/* Starts a stream. A state that is all zeros, as a static one is, has been reset already. */
void kseq_reset(kseq_state *state);

/* Takes `steps` steps: each array holds `steps` times its SIZE values. An output may be NULL.
 * Returns 0, or 1 if an id lay outside its table. The nearest row was read in its place. */
int kseq_run($parameters);

#ifdef __cplusplus
}
#endif

#endif
""")
_RUN = Template("""\
/* The steps whose large products share one pass over the weights. */
#define KSEQ_SPAN (KSEQ_LANES > 1 ? $span : 1)

$functions

KSEQ_APART void kseq_steps($parameters) {
  $unused;
  for (size_t done = 0; done < steps; done += KSEQ_SPAN) {
    const int count = (int)KSEQ_LEAST(steps - done, (size_t)KSEQ_SPAN);
$body
  }
}

void kseq_reset(kseq_state *state) { KSEQ_LIBC(memset)(state->carried, 0, sizeof state->carried); }

int kseq_run($parameters) {
$run
}
""")
_WITHOUT_DENORMALS = Template("""\
uintptr_t mode;
KSEQ_GET_MODE(mode);
if (~mode & KSEQ_NO_DENORMALS) KSEQ_SET_MODE(mode | KSEQ_NO_DENORMALS);
$call
if (~mode & KSEQ_NO_DENORMALS) KSEQ_SET_MODE(mode);""")
_OWN_NAMES = re.compile(r"\b(?:kseq_|KSEQ_(?!PLAIN\b))")
_FRAMES = 256  # Bytes of stack for registers and return addresses, about


class Printed(NamedTuple):
    source: bytes
    description: Description


def printed(
    network: Network, name: str, precision: Precision, observed: Observations | None = None
) -> Printed:
    """Each identifier starts with `name`. An int8 file needs what was `observed`."""
    ranges = observed and Ranges(network, observed, set(network.operators))
    weigher = Weigher(network, precision, observed.grams if observed else {})
    step = reading.read(network, weigher, ranges.interval if ranges else None)
    gates.separate(step)
    constants = ConstantPool()
    arithmetic: Arithmetic = Fixed(constants, Bounds(step, precision)) if observed else Floating(constants)
    schedule = scheduled(step, "block" in network.metadata, arithmetic.stored_as)
    printer = Printer(step, schedule, arithmetic, constants)
    body = printer.span()

    ports = {f"input_{n}": node for n, node in enumerate(step.inputs.values())}
    ports |= {f"output_{n}": node for n, (node, _) in enumerate(step.outputs.values())}
    typed = (f"{'const ' * key.startswith('input')}kseq_{key}_t *{key}" for key in ports)
    parameters = ", ".join(["kseq_state *state", *typed, "size_t steps"])
    limits = {
        key: rows
        for key, rows in id_limits(network).items()
        if key in step.inputs and not arithmetic.scale(step.inputs[key])
    }
    call = f"kseq_steps({', '.join(['state', *ports, 'steps'])});"
    run = [
        "int is_outside = 0;",
        *(
            line
            for n, key in enumerate(step.inputs)
            if key in limits
            for line in _id_check(n, step.inputs[key], limits[key])
        ),
        *([call] if observed else _WITHOUT_DENORMALS.substitute(call=call).splitlines()),
        "return is_outside;",
    ]
    code = _RUN.substitute(
        span=schedule.span,
        functions="\n\n".join(printer.definitions()),
        parameters=parameters,
        unused=", ".join(f"(void){key}" for key in ["state", *ports]),
        body="\n".join(f"    {line}" for line in body),
        run="\n".join(f"  {line}" for line in run),
    )
    members = _members(step, schedule, arithmetic)
    passed = sum(
        size * dtype.itemsize for (array, dtype), size in schedule.sizes.items() if array == "passed"
    )
    state_size = sum(size * dtype.itemsize for dtype, size in members.values())
    inputs, outputs, states = _ports(network, step, arithmetic)
    description = Description(
        name,
        inputs,
        outputs,
        states,
        metadata=network.metadata,
        id_limits=limits,
        figures={
            "flash_size": constants.size,
            "ram_size": state_size + passed + printer.stack + _FRAMES,
            "multiply_adds": _multiply_adds(step),
        },
        operators=_operators(network),
    )

    def own(text: str) -> str:
        return _OWN_NAMES.sub(lambda found: f"{name if found[0].islower() else name.upper()}_", text)

    header = Template(own(_HEADER.template)).substitute(
        input_count=len(step.inputs),
        output_count=len(step.outputs),
        ports="\n".join(_port_lines(name, description)),
        pacing=pacing(name.upper(), network, list(step.outputs)),
        members="\n".join(
            f"  {c_type(dtype)} {member}[{size}];" for member, (dtype, size) in members.items()
        ),
        parameters=own(parameters),
    )
    arrays = "\n\n".join(constants.definitions())
    odd = "KSEQ_INFINITY" * ("KSEQ_INFINITY" in arrays or "KSEQ_NAN" in arrays)
    quick = [
        f"#define KSEQ_QUICK {int(precision.mode == 'dynamic')} /* Whether 4 digits of a gate will do */"
    ] * (not observed)
    parts = [*quick, helpers(arithmetic.library, f"{code} {odd}"), arrays, code]
    return Printed(description.sealed(FIRST_LINE + header + "\n" + own("\n\n".join(parts))), description)


def header_of(source: bytes) -> bytes:
    """The .c starts with a copy of it, and so includes no file whose name a user chose."""
    end = _HEADER.template[-30:].encode()
    return source[: source.index(end) + len(end)]


def _members(step: CStep, schedule: Schedule, arithmetic: Arithmetic) -> dict[str, tuple[np.dtype, int]]:
    """C has no empty arrays."""
    states = [state for state, _ in step.states.values()]
    carried = (
        (arithmetic.stored_as(states[0]), sum(s.size for s in states)) if states else (np.dtype("int32"), 1)
    )
    work = {f"work_{t.name}": (t, size) for (array, t), size in schedule.sizes.items() if array == "work"}
    return {"carried": carried, **dict(sorted(work.items(), key=lambda member: -member[1][0].itemsize))}


def _ports(network: Network, step: CStep, arithmetic: Arithmetic) -> list[list[Port]]:
    """The inputs, the outputs and the states."""

    def port(name: str, node: CNode, values: Mapping[str, Any]) -> Port:
        given = values.get(name)
        dtype = "bool" if given and given.dtype == bool else arithmetic.stored_as(node).name
        return Port(name, given.shape if given else (1, node.size), dtype, arithmetic.scale(node))

    return [
        [port(name, node, network.inputs) for name, node in step.inputs.items()],
        [port(name, node, network.outputs) for name, (node, _) in step.outputs.items()],
        [port(name, node, {}) for name, (node, _) in step.states.items()],
    ]


def _port_lines(name: str, description: Description) -> list[str]:
    lines = []
    for side, ports in ("input", description.inputs), ("output", description.outputs):
        for number, port in enumerate(ports):
            key, about = f"{name}_{side}_{number}", f"{c_string(port.name)}, {list(port.shape)}"
            lines += [
                "",
                f"typedef {c_type(np.dtype(port.dtype))} {key}_t; /* {about} */",
                f"#define {key.upper()}_SIZE {size_of(port)}",
                f"#define {key.upper()}_SCALE {literal(port.scale or 1)}",
            ]
    return lines


def _id_check(number: int, ids: CNode, rows: int) -> list[str]:
    value = f"input_{number}[i]"
    test = f"!({value} >= 0 && {value} < {rows})" if ids.is_real else f"(uint64_t){value} >= {rows}u"
    is_possible = ids.dtype.kind != "u" or rows <= np.iinfo(ids.dtype).max
    return block(f"for (size_t i = 0; i < steps * {ids.size}; i++)", [f"is_outside |= {test};"]) * is_possible


def _multiply_adds(step: CStep) -> int:
    def count(node: CNode) -> int:
        if node.op == "product":
            return node.size * sum(matrix.depth for matrix in node.data.matrices)
        is_dot = node.op == "reduce" and node.data == "add" and node.operands[0].node.op == "mul"
        return node.operands[0].size * is_dot if is_dot else 0

    return sum(map(count, step.nodes()))


def _operators(network: Network) -> dict[str, int]:
    names = sorted(operator.name for operator in network.operators)
    return {name: names.count(name) for name in dict.fromkeys(names)}
