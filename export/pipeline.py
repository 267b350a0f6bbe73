"""The stages of each kind of export, in order: trace, convert, quantize, verify, report."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from kseq.convert import QuantizationAware
from kseq.engine import Job, Operands, Result
from kseq.export.errors import ExportError
from kseq.export.micro import interpreter
from kseq.export.micro.header import header, header_path
from kseq.export.network import ir
from kseq.export.network.lowering import lower
from kseq.export.onnx import converter as onnx_converter
from kseq.export.options import Options
from kseq.export.quantize import search
from kseq.export.quantize.calibration import Runs, read_runs
from kseq.export.quantize.integer import BitWidths, unsupported
from kseq.export.quantize.onnx import with_int8_weights
from kseq.export.quantize.tflite import with_small_weights
from kseq.export.report import Artifact, report_of
from kseq.export.runtime import runners
from kseq.export.runtime.worker import isolated
from kseq.export.tflite import converter as tflite_converter
from kseq.export.tflite import loop
from kseq.export.trace.graph import Graph
from kseq.export.trace.subject import Subject
from kseq.export.verify import floating, quantized
from kseq.private.keras import layers_in
from kseq.streaming.hooks import MeasuresError

INTEGER_MODES = ("int8", "int16x8")
MOST_UNROLLED_STEPS = 1024  # Over all layers and directions.
# TensorFlow's names for TFLite's operators, where they differ by more than case.
_SOURCES = {"GELU": "erfc?|tanh", "WHILE": "(stateless)?while", "IF": "(stateless)?if", "TOPK_V2": "topkv2"}


def build_tflite(model: Any, options: Options) -> Artifact:
    if options.quantize in INTEGER_MODES or options.target:
        return _without_loops(model, options)
    if not options.quantize:
        return _in_float(model, options, tflite_converter.build)
    return _weights_only(
        model, options, lambda s: isolated(with_small_weights, tflite_converter.build(s), options.quantize)
    )


def build_onnx(model: Any, options: Options) -> Artifact:
    if not options.quantize:
        return _in_float(model, options, onnx_converter.build)
    return _weights_only(model, options, lambda s: isolated(with_int8_weights, onnx_converter.build(s)))


def _in_float(model: Any, options: Options, build: Callable[[Subject], bytes]) -> Artifact:
    subject = Subject(model, options)
    content = build(subject)
    tolerance = _tolerance(options)
    try:
        verdict = floating.verify(subject, content, tolerance)
    except floating.TooChaotic as chaos:
        # All that can be shown of such a file is that it runs, and that a shorter export is right.
        try:
            brief = Subject(model, dataclasses.replace(options, length=floating.WINDOW))
            sibling = build(brief)
        except ExportError:
            raise chaos from None
        verdict = floating.verify(brief, sibling, tolerance)._replace(drift=chaos.drift)
    return Artifact(content, report_of(content, options, verdict))


def _weights_only(model: Any, options: Options, build: Callable[[Subject], bytes]) -> Artifact:
    subject, tolerance = Subject(model, options), _tolerance(options)
    runs = None if options.calibration is None else read_runs(subject, options.calibration, subject.batch)
    content = build(subject)
    if subject.speaker(MeasuresError):  # A generator has its own idea of a match.
        verdict = floating.verify(subject, content, tolerance, runs and runs.sequences[:4])
        return Artifact(content, report_of(content, options, verdict))
    verdict, details = quantized.verify(subject, content, runs or _random_runs(subject), tolerance)
    return Artifact(content, report_of(content, options, verdict, details))


def _without_loops(model: Any, options: Options) -> Artifact:
    on_micro = bool(options.target)
    _check_options(options)
    subject = Subject(model, options)
    rows = 1 if on_micro else subject.batch
    runs = read_runs(subject, options.calibration, rows) if options.quantize else None
    graph = _loop_free_graph(subject, rows)
    candidates = search.CANDIDATES.get(options.quantize or "", ())
    if layers_in(model, QuantizationAware):
        candidates = candidates[:1]  # It was trained for the cheapest.
    content, details, missing = isolated(
        _rewritten, tflite_converter.convert(graph, subject.metadata), runs, candidates, on_micro
    )
    if missing:
        raise _no_kernel(graph, missing, options)
    opener = interpreter.open_bytes if on_micro else runners.open_bytes
    if runs:
        verdict, drift = quantized.verify(subject, content, runs, _tolerance(options), opener)
        details |= drift
    else:
        verdict = floating.verify(subject, content, _tolerance(options), opener=opener)
    if not on_micro:
        return Artifact(content, report_of(content, options, verdict, details))
    path, arena = header_path(options.path), isolated(interpreter.arena_size, content)
    report = report_of(content, options, verdict, details | {"arena_size": arena, "header": path})
    return Artifact(content, report, {path: header(content, options.path, arena).encode()})


def _rewritten(
    content: bytes, runs: Runs | None, candidates: Sequence[BitWidths], on_micro: bool
) -> tuple[bytes, dict[str, Any], set[str]]:
    """The file and its details, or else the operators that stand in its way."""
    lowered = lower(ir.read(content), on_micro, integer=runs is not None)
    missing = unsupported(lowered) if runs else set()
    missing |= {"WHILE", "IF"} & {operator.name for operator in lowered.operators}
    if missing:
        return b"", {}, missing
    details = {}
    if runs:
        content, widths = search.integer_file(lowered, runs, candidates, on_micro)
        details["bits"] = {"weights": 8, "products": widths.products, "gates": widths.rest}
    else:
        content = ir.write(lowered)
    return content, details, interpreter.unsupported(content) if on_micro else set()


def _check_options(options: Options) -> None:
    if options.target and options.quantize not in (None, *INTEGER_MODES):
        raise ExportError(
            f'TFLite Micro has no kernels for `quantize="{options.quantize}"`. Use "int8", "int16x8" or None.'
        )
    if options.target:
        header_path(options.path)
        interpreter.require_interpreter()
    if options.quantize and options.calibration is None:
        raise ExportError(
            f'`quantize="{options.quantize}"` needs `calibration`: some whole input sequences, from '
            'which the ranges of the state are found. With no data, use `quantize="dynamic"`.'
        )


def _loop_free_graph(subject: Subject, rows: int | None) -> Graph:
    if subject.timed and not subject.streaming and not subject.length:
        raise ExportError(
            f"An integer file has no loop, and {subject.model.name!r} takes sequences of any length. Pass "
            "`length=` to unroll that many steps, or `streaming=True` for one frame a call."
        )
    steps = 0

    def unrolled(job: Job, operands: Operands) -> Result:
        nonlocal steps
        length = getattr(operands.x, "shape", (None, 1))[1]
        steps += length or 0
        if length is None or steps > MOST_UNROLLED_STEPS:
            raise ExportError(
                f"An integer file unrolls at most {MOST_UNROLLED_STEPS} steps, over all its layers and "
                f"directions, and {subject.model.name!r} needs more, or a number that varies. Pass "
                '`streaming=True`, a shorter `length`, or `quantize="dynamic"`.'
            )
        return loop.unrolled(job, operands)

    return subject.trace(unrolled, rows, subject.length or (1 if subject.streaming else None))


def _random_runs(subject: Subject) -> Runs:
    cases = [case for case, _ in floating.default_cases(subject)]
    return Runs(cases[:3], cases[3] if len(cases) > 3 else None)


def _tolerance(options: Options) -> float:
    default = quantized.TOLERANCES.get(options.quantize or "", floating.FLOAT_TOLERANCE)
    return default if options.tolerance is None else options.tolerance


def _no_kernel(graph: Graph, missing: set[str], options: Options) -> ExportError:
    def place(name: str) -> str:
        pattern = re.compile(_SOURCES.get(name, name.replace("_", "")), re.IGNORECASE)
        return next(
            (f" (in {node.name})" for node in graph.definition.node if pattern.fullmatch(node.op)), ""
        )

    operators = ", ".join(name + place(name) for name in sorted(missing))
    kind = f"An {options.quantize} file" if options.quantize else "A float file"
    where = " for TFLite Micro" if options.target else ""
    other = "leave `target` out" if options.target else 'use `quantize="dynamic"`'
    return ExportError(
        f"{kind}{where} cannot hold {operators}. Write that layer with other operations, or {other}."
    )
