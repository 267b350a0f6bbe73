"""The verifier itself: in every mode it passes a right file, and fails a file with any one fault.

Each fault is tried in two of the modes. KSEQ_EVERY_MODE=1 tries it in all.
"""

import functools
import os
from pathlib import Path

import keras
import planted
import pytest

from kseq.export import routes
from kseq.export.options import Options
from kseq.export.quantize.calibration import Calibration
from kseq.export.trace.subject import Subject
from kseq.export.verify.choosing import choose
from kseq.export.verify.verifier import Verifier

pytestmark = [
    pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="traces on TensorFlow"),
    pytest.mark.filterwarnings("ignore:.*mask"),
]

MODES = {
    "tflite": (routes.to_tflite, {}),
    "tflite stream": (routes.to_tflite, {"streaming": True}),
    "onnx": (routes.to_onnx, {}),
    "onnx dynamic": (routes.to_onnx, {"streaming": True, "quantize": "dynamic"}),
    "float16": (routes.to_tflite, {"quantize": "float16"}),
    "dynamic": (routes.to_tflite, {"quantize": "dynamic"}),
    "int8": (routes.to_tflite, {"streaming": True, "quantize": "int8"}),
    "int16x8": (routes.to_tflite, {"streaming": True, "quantize": "int16x8"}),
    "micro": (routes.to_tflite, {"streaming": True, "target": "micro"}),
    "micro int8": (routes.to_tflite, {"streaming": True, "target": "micro", "quantize": "int8"}),
}
PAIRS = [
    (mode, fault)
    for place, mode in enumerate(MODES)
    for index, fault in enumerate(planted.NAMES)
    if os.environ.get("KSEQ_EVERY_MODE") or (index + 3 * place) % len(MODES) < 2
]


@functools.cache
def prepared(mode):
    route_for, given = MODES[mode]
    if "target" in given:
        pytest.importorskip("tflite_micro")
    options = Options(Path("unused"), **given)
    subject = Subject(planted.model(), options)
    route = route_for(subject)
    data = Calibration(subject, planted.recordings()) if options.quantize else None
    return options, route, data, Verifier(subject, route.opener, data)


def share_of_the_tolerance(mode, fault):
    options, route, data, verifier = prepared(mode)
    search = route.search(route.build(Subject(planted.model(fault), options)), data)
    return choose(search, verifier, thrifty=False).verdict.error / verifier.tolerance


@pytest.mark.parametrize("mode", MODES)
def test_the_right_file_passes(mode):
    assert share_of_the_tolerance(mode, None) < 0.7


@pytest.mark.parametrize(("mode", "fault"), PAIRS)
def test_a_planted_fault_is_caught(mode, fault):
    assert share_of_the_tolerance(mode, fault) > 1
