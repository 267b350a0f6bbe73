"""What an export produced."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from kseq.base.ports import Port
from kseq.export.network import flatbuffer
from kseq.export.onnx.converter import nodes_of
from kseq.export.options import Options
from kseq.export.runtime.compiled import Described, description_of, is_c
from kseq.export.runtime.runners import Runner
from kseq.export.runtime.sessions import open_session
from kseq.export.runtime.worker import isolated
from kseq.export.verify.verifier import Verdict

_FIGURES = {
    "flash_size": ("flash", "{:,} bytes of constants, and the code"),
    "ram_size": ("RAM", "{:,} bytes of state and stack, on a microcontroller"),
    "multiply_adds": ("multiply-adds", "{:,} a step"),
}


class Signature(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]


@dataclass(frozen=True)
class Contents:
    """What can be read from a file alone. `size` is in bytes; `operators` counts each kind.

    A streaming file has `block`, `rate` and `delay`, as `kseq.Stream` has. For any other they are None.
    """

    path: Path
    format: str
    size: int
    signature: Signature
    operators: dict[str, int]
    block: int | None
    rate: Any
    delay: Any

    def __str__(self) -> str:
        return self.table()

    def table(self, more: Sequence[tuple[str, Any]] = ()) -> str:
        rows = [*self._rows(), *more]
        width = max(len(label) for label, _ in rows)
        lines = [f"  {label:{width}}  {value}" for label, value in rows]
        return "\n".join([f"{self.path}: {self.format}, {self.size:,} bytes", *lines])

    def _rows(self) -> list[tuple[str, Any]]:
        operators = ", ".join(f"{name} x{count}" for name, count in self.operators.items())
        return [
            *(("input", port) for port in self.signature.inputs.values()),
            *(("output", port) for port in self.signature.outputs.values()),
            *self._pacing(),
            ("operators", operators),
        ]

    def _pacing(self) -> list[tuple[str, Any]]:
        def each(value: Any) -> str:
            return (
                ", ".join(f"{x} in {name}" for name, x in value.items())
                if isinstance(value, dict)
                else str(value)
            )

        if (self.block, self.rate, self.delay) in ((None, None, None), (1, 1, 0)):
            return []
        return [
            ("block", f"{self.block} input frames"),
            ("rate", f"output frames for each input frame: {each(self.rate)}"),
            ("delay", f"leading output frames to drop: {each(self.delay)}"),
        ]


@dataclass(frozen=True)
class Report(Contents):
    """A verified file. Errors are relative to the largest output or, if it is quantized, to its variation.

    Attributes:
        max_error: The largest error that was held to `tolerance`.
        drift: The error of the longest run, left to itself. Chaos makes it grow in a right file too.
        runs: The batch size and the length of each run.
        details: What only some exports have, such as the arena's size. Each is an attribute too.
    """

    max_error: float
    drift: float
    tolerance: float
    runs: Sequence[tuple[int, int]]
    streaming: bool
    quantize: str | None
    details: Mapping[str, Any] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["details"][name]
        except KeyError:
            raise AttributeError(f"The report has no {name!r}.") from None

    def _rows(self) -> list[tuple[str, Any]]:
        runs = ", ".join(f"{batch} x {length}" for batch, length in self.runs)
        return [
            *super()._rows(),
            *([("quantized", self.quantize)] if self.quantize else []),
            *labelled({label: value for label, value in self.details.items() if label != "repairs"}),
            *(("repair", repair) for repair in self.details.get("repairs", ())),
            ("verified on", f"{runs} (batch x steps)"),
            ("max error", f"{self.max_error:.2g} (tolerance {self.tolerance:g})"),
            ("drift", f"{self.drift:.2g} over {max(length for _, length in self.runs)} steps"),
        ]


class Artifact(NamedTuple):
    """A verified file that is yet to be written, and the files that go with it."""

    content: bytes
    report: Report
    companions: Mapping[Path, bytes] = {}


def labelled(details: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [
        (_FIGURES[name][0], _FIGURES[name][1].format(value))
        if name in _FIGURES
        else (name.replace("_", " "), value)
        for name, value in details.items()
    ]


def report_of(
    content: bytes, options: Options, verdict: Verdict, tolerance: float, details: Mapping[str, Any]
) -> Report:
    return Report(
        **vars(isolated(contents_of, content, options.path)),
        max_error=verdict.error,
        drift=verdict.drift[max(verdict.drift)],
        tolerance=tolerance,
        runs=verdict.runs,
        streaming=bool(options.streaming),
        quantize=options.quantize,
        details=details,
    )


def contents_of(content: bytes, path: Path) -> Contents:
    """C is not compiled for this."""
    session = Described(description_of(content)) if is_c(content) else open_session(content)
    signature = Signature(
        *({port.name: port for port in ports} for ports in (session.inputs, session.outputs))
    )
    if isinstance(session, Described):
        kind, used = "C", list(Counter(session.description.operators).elements())
    elif flatbuffer.is_tflite(content):
        model = flatbuffer.read(content)
        names = flatbuffer.operator_names(model)
        kind, used = (
            "TFLite",
            [names[op.opcodeIndex] for graph in model.subgraphs for op in graph.operators or ()],
        )
    else:
        kind, used = "ONNX", [node.op_type for node in nodes_of(onnx.load_from_string(content).graph)]
    run = Runner(session)
    pacing = (run.block, run.rate, run.delay) if run.streaming or "block" in session.metadata else (None,) * 3
    return Contents(path, kind, len(content), signature, dict(sorted(Counter(used).items())), *pacing)
