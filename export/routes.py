"""For each kind of export: how its float file is made, what is tried from that, and what runs it."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kseq.engine import Job, Operands, Result
from kseq.export.c.reading import NO_INTEGER_FORM, unsupported
from kseq.export.c.search import Printing
from kseq.export.c.source import header_of
from kseq.export.copies import on_tensorflow
from kseq.export.errors import ExportError
from kseq.export.headers import identifier
from kseq.export.micro import interpreter, substitutes
from kseq.export.micro.header import header, header_path
from kseq.export.network import ir, versions
from kseq.export.network.ids import without_wrapping
from kseq.export.network.lowering import lower
from kseq.export.onnx import converter as onnx_converter
from kseq.export.options import INTEGER_MODES, Options
from kseq.export.quantize import products
from kseq.export.quantize.calibration import Calibration
from kseq.export.quantize.onnx import with_int8_weights
from kseq.export.quantize.rounding import Sparing
from kseq.export.quantize.search import AsItIs, Integers, Search, Shrink, SmallWeights
from kseq.export.quantize.tflite import with_small_weights
from kseq.export.runtime import runners
from kseq.export.runtime.compiled import compiler, description_of
from kseq.export.runtime.worker import isolated
from kseq.export.tflite import converter as tflite_converter
from kseq.export.tflite import loop
from kseq.export.trace.graph import Graph
from kseq.export.trace.subject import Build, Subject
from kseq.export.verify.feeding import Opener
from kseq.export.verify.verifier import TOLERANCES

MOST_UNROLLED_STEPS = 1024  # Over all layers and directions.
MOST_C_WEIGHTS = 2**24
# TensorFlow's names for TFLite's operators, where they differ by more than case.
_SOURCES = {"GELU": "erfc?|tanh", "WHILE": "(stateless)?while", "IF": "(stateless)?if", "TOPK_V2": "topkv2"}
_SOURCES |= {"REDUCE_PROD": "prod"}


class ExportRoute(NamedTuple):
    build: Build
    search: Callable[[bytes, Calibration | None], Search] = lambda content, _: AsItIs(content)
    opener: Opener = runners.open_bytes
    # For a verified file: what the report says of it besides, and the files that go with it.
    extras: Callable[[bytes, Path], tuple[dict[str, Any], dict[Path, bytes]]] = lambda content, path: ({}, {})


def to_onnx(subject: Subject) -> ExportRoute:
    route = ExportRoute(on_tensorflow(onnx_converter.build))
    if not subject.options.quantize:
        return route
    return route._replace(search=functools.partial(_small_weights, subject, with_int8_weights))


def to_tflite(subject: Subject) -> ExportRoute:
    options = subject.options
    mode, micro = options.quantize, bool(options.target)
    route = ExportRoute(
        on_tensorflow(_without_loops if micro or mode in INTEGER_MODES else tflite_converter.build)
    )
    route = route._replace(extras=functools.partial(_for_tflite, micro))
    route = route._replace(opener=interpreter.open_bytes) if micro else route
    if not mode:
        return route._replace(search=lambda content, _: AsItIs(versions.declared(content)))
    if mode not in INTEGER_MODES:
        shrink = functools.partial(with_small_weights, mode)
        return route._replace(search=functools.partial(_small_weights, subject, shrink))

    def integers(content: bytes, data: Calibration | None) -> Search:
        assert data and mode
        return Integers(ir.read(content), data, mode, micro, _may_spare(options))

    return route._replace(search=integers)


def to_c(subject: Subject) -> ExportRoute:
    options, opener = subject.options, functools.partial(runners.open_c, compiler())
    if (count := sum(math.prod(weight.shape) for weight in subject.model.weights)) > MOST_C_WEIGHTS:
        raise ExportError(
            f"The model {subject.model.name!r} has {count:,} weights, and a C file holds at most "
            f"{MOST_C_WEIGHTS:,}: for more, compilers take gigabytes. Export it to TFLite or ONNX."
        )

    def printing(content: bytes, data: Calibration | None) -> Search:
        return Printing(
            ir.read(content), identifier(options.path), options.quantize, data, _may_spare(options)
        )

    return ExportRoute(on_tensorflow(_for_printing), printing, opener, _for_c)


def _for_tflite(micro: bool, content: bytes, path: Path) -> tuple[dict[str, Any], dict[Path, bytes]]:
    details = {"least_runtime": versions.least_runtime(content)}
    if not micro:
        return details, {}
    place, arena = header_path(path), isolated(interpreter.arena_size, content)
    return details | {"arena_size": arena, "header": place}, {place: header(content, path, arena).encode()}


def _for_c(content: bytes, path: Path) -> tuple[dict[str, Any], dict[Path, bytes]]:
    place = path.with_suffix(".h")
    return {**description_of(content).figures, "header": place}, {place: header_of(content)}


def _for_printing(subject: Subject) -> bytes:
    """In float, and in operators that C is printed for."""
    integer, graph = subject.options.quantize == "int8", _unrolled(subject)
    network = lower(ir.read(tflite_converter.convert(graph, subject.metadata)), False, integer)
    if missing := unsupported(network, integer):
        raise _no_kernel(graph, missing, subject.options)
    return ir.write(without_wrapping(network))


def _small_weights(subject: Subject, shrink: Shrink, content: bytes, data: Calibration | None) -> Search:
    """In 8 bits, one feature of a large scale drowns the others, and only real inputs would show one."""
    is_blind = (
        subject.options.quantize == "dynamic" and not data and (subject.placeholders or not subject.examples)
    )
    widths = {port.shape[-1] or 0 for port in subject.inputs if is_blind and port.name in subject.signals}
    return SmallWeights(content, shrink, Sparing(input_widths=widths), _may_spare(subject.options))


def _may_spare(options: Options) -> bool:
    """A small model would meet any tolerance with all its weights in float, which is not what was asked."""
    return options.tolerance is None or options.tolerance >= TOLERANCES[options.quantize]


def _without_loops(subject: Subject) -> bytes:
    """In float, and in the operators that the target has."""
    micro, integer = bool(subject.options.target), bool(subject.options.quantize)
    graph = _unrolled(subject)
    network = lower(ir.read(tflite_converter.convert(graph, subject.metadata)), micro, integer)
    missing = {"WHILE", "IF"} & {operator.name for operator in network.operators}
    if micro:
        missing |= {op.name for op in substitutes.unsupported(network)}
    if missing:
        raise _no_kernel(graph, missing, subject.options)
    return ir.write(substitutes.portable(products.fused(network)) if micro and not integer else network)


def _unrolled(subject: Subject) -> Graph:
    options, steps = subject.options, 0
    alone = options.is_for_device
    kind = "A C file" if options.is_c else "A file for TFLite Micro" if alone else "An integer file"
    if subject.timed and not subject.streaming and not subject.length:
        raise ExportError(
            f"{kind} has no loop, and {subject.model.name!r} takes sequences of any length. Pass "
            "`length=` to unroll that many steps, or `streaming=True` for one block a call."
        )

    def unrolled(job: Job, operands: Operands) -> Result:
        nonlocal steps
        length = getattr(operands.x, "shape", (None, 1))[1]
        steps += length or 0
        if length is None or steps > MOST_UNROLLED_STEPS:
            other = "" if alone else ', or use `quantize="dynamic"`'
            raise ExportError(
                f"{kind} unrolls at most {MOST_UNROLLED_STEPS} steps, over all its layers and directions, "
                f"and {subject.model.name!r} needs more, or a number that varies. Pass a shorter `length` "
                f"or, if the model can stream, `streaming=True`{other}."
            )
        return loop.unrolled(job, operands, projects_by_step=alone)

    return subject.trace(
        unrolled, 1 if alone else subject.batch, subject.call_frames if subject.streaming else subject.length
    )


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
    if options.is_c:
        is_for_integers = options.quantize == "int8" and missing <= NO_INTEGER_FORM
        kind, other = (
            ("An int8 C file", other) if is_for_integers else ("A C file", "export to TFLite or ONNX")
        )
    return ExportError(
        f"{kind}{where} cannot hold {operators}. Write that layer with other operations, or {other}."
    )
