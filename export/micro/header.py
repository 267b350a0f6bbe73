"""The C header that goes with a TFLite Micro file: the file's bytes, its ports, and the device's loop."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kseq.base.ports import STATE_IN
from kseq.export.errors import ExportError
from kseq.export.headers import c_string, c_type, check_own, identifier, pacing
from kseq.export.micro.templates import HEADER
from kseq.export.network import ir
from kseq.export.network.ids import id_limits
from kseq.export.runtime.runners import state_pairs

# MicroMutableOpResolver's methods that are not the operator's name in title case.
_METHODS = {"CUMSUM": "CumSum", "PADV2": "PadV2"}
_OWN_FIRST_LINE = re.compile(rb"/\* A (streaming )?model for TFLite Micro, written by kseq\.")


class _Slot(NamedTuple):
    """An input or output, and its place among the interpreter's."""

    name: str
    place: int
    value: ir.Value

    @property
    def size(self) -> int:
        return math.prod(self.value.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.value.dtype.itemsize

    @property
    def stored_type(self) -> str:
        return c_type(self.value.dtype)

    @property
    def passed_type(self) -> str:
        """In the arguments of `step`."""
        return "float" if self.value.grid else "bool" if self.value.dtype == bool else self.stored_type

    @property
    def coding(self) -> tuple[str, int]:
        grid = self.value.grid
        return f"{grid.scale if grid else 0:.9e}f", grid.zero_point if grid else 0


def header_path(path: Path) -> Path:
    """Where the header of the file at `path` goes. Raises if that would lose a file of the user's."""
    if path.suffix.lower() == ".h":
        raise ExportError(
            f"{path.name!r} is the name that the C header will have. End the model's in .tflite."
        )
    destination = path.with_suffix(".h")
    check_own(destination, _OWN_FIRST_LINE, f"The C header of {path.name!r}")
    return destination


def header(content: bytes, path: Path, arena: int) -> str:
    """For the file `content` at `path`. Names from the model appear only inside strings."""
    name, network = identifier(path), ir.read(content)
    inputs, outputs, states = _slots(network)
    ports = {
        f"{side}_{number}": slot
        for side, slots in (("input", inputs), ("output", outputs))
        for number, slot in enumerate(slots)
    }
    offsets = np.cumsum([0, *(before.nbytes for before, _ in states)]).tolist()
    carried = [(*pair, offset) for pair, offset in zip(states, offsets, strict=False)]
    entries = [
        _entry(a.name.removeprefix(STATE_IN), a.place, b.place, offset, a.nbytes, *a.coding)
        for a, b, offset in carried
    ]
    initial = b"".join(np.full(a.size, a.coding[1], a.value.dtype).tobytes() for a, _ in states)
    operators = sorted({operator.name for operator in network.operators})
    return HEADER.substitute(
        name=name,
        NAME=name.upper(),
        arena=arena,
        operator_count=len(operators),
        operators=_lines((f"(resolver).Add{_method(operator)}(); \\" for operator in operators), 4),
        types="\n".join(f"typedef {slot.stored_type} {name}_{key}_t;" for key, slot in ports.items()),
        sizes="\n".join(f"#define {name.upper()}_{key.upper()}_SIZE {s.size}" for key, s in ports.items()),
        pacing=pacing(name.upper(), network, [slot.name for slot in outputs]),
        input_count=len(inputs),
        inputs=_tensors(inputs),
        output_count=len(outputs),
        outputs=_tensors(outputs),
        state_count=len(states),
        states=_lines(entries or [_entry("", 0, 0, 0, 0, "0.0f", 0)]),  # C has no empty arrays.
        state_bytes=len(initial),
        state_room=max(len(initial), 1),
        initial_state=_bytes(initial.rstrip(b"\0") or b"\0"),
        checksum=f"{zlib.crc32(content):#010x}u",
        size=len(content),
        model=_bytes(content),
        arguments=", ".join(ports),
        parameters=", ".join(
            f"{'const ' * key.startswith('input')}{slot.passed_type}* {key}" for key, slot in ports.items()
        ),
        described=_lines(
            (f"*   {k}: {c_string(s.name)}, {list(s.value.shape)}" for k, s in ports.items()), 3
        ),
        feed=_lines(
            [
                *_feed(name, inputs, id_limits(network)),
                *(f"memcpy(in({a.place}), state_ + {offset}, {a.nbytes});" for a, _, offset in carried),
            ],
            4,
        ),
        collect=_lines(
            [
                *(f"memcpy(state_ + {offset}, out({b.place}), {b.nbytes});" for _, b, offset in carried),
                *_collect(name, outputs),
            ],
            4,
        ),
    )


def _slots(network: ir.Network) -> tuple[list[_Slot], list[_Slot], list[tuple[_Slot, _Slot]]]:
    """The model's own inputs and outputs, and each state's pair."""
    inputs, outputs = (
        {name: _Slot(name, place, value) for place, (name, value) in enumerate(side.items())}
        for side in (network.inputs, network.outputs)
    )
    pairs = state_pairs(inputs, outputs)
    states = [(inputs.pop(before), outputs.pop(after)) for before, after in pairs.items()]
    return list(inputs.values()), list(outputs.values()), states


def _feed(name: str, inputs: Sequence[_Slot], limits: Mapping[str, int]) -> Iterator[str]:
    for number, slot in enumerate(inputs):
        given, tensor = f"input_{number}, {name}_inputs[{number}]", f"in({slot.place})"
        if slot.name in limits:
            yield f"if (!kseq_loop_1::are_rows({given}, {limits[slot.name]})) return false;"
        if slot.value.grid:
            kind = slot.value.dtype.name.upper()
            yield f"kseq_loop_1::encode<{slot.stored_type}>({given}, {kind}_MIN, {kind}_MAX, {tensor});"
        else:
            yield f"memcpy({tensor}, input_{number}, {slot.nbytes});"


def _collect(name: str, outputs: Sequence[_Slot]) -> Iterator[str]:
    for number, slot in enumerate(outputs):
        wanted, tensor = f"output_{number}", f"out({slot.place})"
        if slot.value.grid:
            call = f"kseq_loop_1::decode<{slot.stored_type}>({tensor}, {name}_outputs[{number}], {wanted})"
        else:
            call = f"memcpy({wanted}, {tensor}, {slot.nbytes})"
        yield f"if ({wanted}) {call};"


def _tensors(slots: Iterable[_Slot]) -> str:
    return _lines(_entry(slot.name, slot.place, slot.size, slot.nbytes, *slot.coding) for slot in slots)


def _method(operator: str) -> str:
    return _METHODS.get(operator, operator.title().replace("_", ""))


def _entry(name: str, *fields: Any) -> str:
    return f"{{{c_string(name)}, {', '.join(map(str, fields))}}},"


def _bytes(content: bytes) -> str:
    rows = (content[start : start + 20] for start in range(0, len(content), 20))
    return _lines("".join(f"0x{byte:02x}," for byte in row) for row in rows)


def _lines(lines: Iterable[str], indent: int = 2) -> str:
    return "\n".join(" " * indent + line for line in lines)
