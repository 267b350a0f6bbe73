"""The stages of every export, in order: trace, convert, quantize, verify, and report or refuse."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from kseq.base.walking import any_layer_has
from kseq.convert import QuantizationAware
from kseq.export.errors import ExportError, ToolFailure
from kseq.export.options import Options
from kseq.export.quantize.calibration import Calibration
from kseq.export.report import Artifact, report_of
from kseq.export.routes import ExportRoute
from kseq.export.trace.subject import Subject
from kseq.export.verify import blame
from kseq.export.verify.choosing import TriedFile, choose
from kseq.export.verify.verifier import Verifier
from kseq.models import Generator
from kseq.private.keras import layers_in
from kseq.streaming.errors import CannotStream

RouteFor = Callable[[Subject], ExportRoute]


def export(model: Any, options: Options, route_for: RouteFor) -> Artifact:
    """For a microcontroller and in C, what can stream does so, unless it is told not to."""
    if options.is_for_device and isinstance(model, Generator):
        raise ExportError(
            "A generator is a loop, which neither C nor TFLite Micro can hold. Export a language model "
            "itself, which streams, and pick each token on the device; or export this to TFLite or ONNX."
        )
    streaming, whole = (dataclasses.replace(options, streaming=choice) for choice in (True, False))
    if options.streaming or any_layer_has(model, "stateful"):
        return _export(Subject(model, streaming), route_for)
    if options.streaming is False or not options.is_for_device:
        return _export(Subject(model, whole), route_for)
    try:
        subject = Subject(model, streaming)
    except ExportError as refusal:
        if not isinstance(refusal.__cause__, CannotStream):
            raise
        subject = Subject(model, whole)
        if subject.timed and not subject.length:
            raise ExportError(
                f"{refusal} For a file that takes a window of fixed size, pass `length=`."
            ) from None
        return _export(subject, route_for)
    # A mean or an autoencoder over a window of fixed size is seldom meant to run on for ever.
    is_for_windows = subject.chunked and subject.chunked.suits_windows and (subject.window or subject.length)
    return _export(Subject(model, whole) if is_for_windows else subject, route_for)


def _export(subject: Subject, route_for: RouteFor) -> Artifact:
    options = subject.options
    data = None if options.calibration is None else Calibration(subject, options.calibration)
    route = route_for(subject)
    verifier, trial = _tried(subject, route, data)
    if not trial.verdict.error <= verifier.tolerance:
        raise _refusal(subject, route_for, data, verifier, trial)
    content, details = trial.candidate.content, dict(trial.candidate.details)
    if options.quantize:
        details |= {"drift_by_step": trial.verdict.drift} | ({"calibrated_on": str(data)} if data else {})
    more, companions = route.extras(content, options.path)
    report = report_of(content, subject.options, trial.verdict, verifier.tolerance, details | more)
    return Artifact(content, report, companions)


def _tried(subject: Subject, route: ExportRoute, data: Calibration | None) -> tuple[Verifier, TriedFile]:
    try:
        verifier = Verifier(subject, route.opener, data)
        search = route.search(route.build(subject), data)
        # Such a model was trained for the cheapest file.
        return verifier, choose(search, verifier, thrifty=bool(layers_in(subject.model, QuantizationAware)))
    except ToolFailure as failure:
        layer = blame.failing_layer(subject, route.build, route.opener)
        quantize = subject.options.quantize
        if layer:
            remedy = f"The first layer with which that happens is {layer!r}: write it with other operations."
        else:
            remedy = (
                "Try another `quantize`, or none." if quantize else "Try another format, or a fixed `length`."
            )
        raise ExportError(f"{failure} on the model {subject.model.name!r}. {remedy}") from failure.__cause__


def _refusal(
    subject: Subject, route_for: RouteFor, data: Calibration | None, verifier: Verifier, trial: TriedFile
) -> ExportError:
    options, verdict = subject.options, trial.verdict
    if options.quantize:  # If the float file is wrong too, the bits are not to blame.
        examples = (
            options.example_inputs if subject.examples or not data else subject.packed(verdict.case.inputs)
        )
        plain = dataclasses.replace(
            options, quantize=None, calibration=None, tolerance=None, example_inputs=examples
        )
        export(subject.given, plain, route_for)
    route = route_for(subject)

    def build(probed: Subject) -> bytes:
        candidate = route.search(route.build(probed), data).candidate(trial.recipe)
        return candidate.content if candidate else route.build(probed)

    layer = (
        None
        if verdict.remedy
        else blame.parting_layer(subject, build, route.opener, verdict.case, verifier.tolerance)
    )
    if options.quantize:
        remedy = "Leave `quantize` out: the float file was tried, and matches."
        remedy += "" if data else " If random values are not like real inputs, pass `calibration`."
    else:
        remedy = "A layer that acts otherwise when it is traced, or on a part of the sequence, does this."
        if keras.backend.backend() != "tensorflow":
            remedy += " So does a setting that `get_config` lacks, since the file is made from a saved copy."
        remedy += "" if subject.examples else " If such inputs never occur, pass `example_inputs`."
    batch, steps = verifier.size_of(verdict.case)
    accept = (
        f" To accept the error, pass `tolerance={verdict.error * 1.1:.2g}`." if verdict.error < 1e3 else ""
    )
    return ExportError(
        f"The {options.quantize or 'exported'} file does not match the model {subject.model.name!r}"
        f"{f', from the layer {layer!r} on' if layer else ''}. On {verdict.case.label} (a batch of {batch}, "
        f"{steps} steps), {verdict.fault}, and the tolerance is {verifier.tolerance:g}. Nothing was written. "
        f"{verdict.remedy}{remedy}{accept}"
    )
