"""What quantized export does to trained models' own metrics, and what it takes. Data comes from KSEQ_DATA.

python benchmarks/quantization.py [metrics] [aware] [time]
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tasks
from timing import print_row

import kseq
from kseq import export
from kseq.export import micro

FILES = {
    "dynamic": {"quantize": "dynamic"},
    "int8": {"quantize": "int8"},
    "int16x8": {"quantize": "int16x8"},
    "int8, Micro": {"quantize": "int8", "target": "micro"},
}


def exported(task: tasks.Task, path: Path, **options: Any) -> tuple[export.Report, tasks.Run]:
    """With default tolerances, streaming unless the model takes a fixed window."""
    streaming = task.model.inputs[0].shape[1] is None
    report = export.to_tflite(task.model, path, streaming, calibration=task.calibration, **options)
    runner = micro.open_bytes(path.read_bytes()) if "target" in options else export.load(path)

    def run(x: np.ndarray) -> np.ndarray:
        runner.reset()
        return runner(x)

    return report, run


def metrics(path: Path) -> None:
    print_row(
        ["Model", "Metric", "Keras", *FILES, "Bytes", "Arena", "Repairs of the int8 file"], heading=True
    )
    for make in tasks.TASKS:
        keras.utils.set_random_seed(0)
        task, scores, reports = make(), [], {}
        for name, options in FILES.items():
            try:
                reports[name], run = exported(task, path, **options)
                scores.append(f"{task.score(run):.4g} ({reports[name].max_error:.2f})")
            except export.ExportError:
                scores.append("refused")
        own = task.score(lambda x: np.asarray(task.model(x)))  # noqa: B023
        small, repairs = reports["int8, Micro"], "; ".join(reports["int8"].repairs)
        label = make.__name__.replace("_", " ").capitalize()
        print_row(
            [label, task.metric, f"{own:.4g}", *scores, f"{small.size:,}", f"{small.arena_size:,}", repairs]
        )


def aware(path: Path) -> None:
    print_row(["Model", "File", "Bits of products, gates", "Nats a step", "µs a frame"], heading=True)
    for name, prepare in ("plain", lambda model: model), ("aware", kseq.convert.quantization_aware):
        keras.utils.set_random_seed(0)
        task = tasks.chorales(prepare)
        frames = np.concatenate(task.calibration)[None, :2000]
        for mode in "float16", "int8":
            report, run = exported(task, path, quantize=mode, length=1)
            start = time.perf_counter()
            run(frames)
            micros = round((time.perf_counter() - start) / frames.shape[1] * 1e6)
            bits = "{products}, {gates}".format(**report.bits) if mode == "int8" else "32, 32"
            print_row([name, mode, bits, f"{task.score(run):.3f}", micros])


def export_time(path: Path) -> None:
    layers = [keras.layers.LSTM(128, return_sequences=True), keras.layers.LSTM(128), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((None, 40)), *layers])
    int8 = {"quantize": "int8", "calibration": np.random.default_rng(0).normal(size=(100, 100, 40))}
    print_row(["Export of two 128-unit LSTMs", "Seconds"], heading=True)
    for name, options in {
        "float, the first of the process": {},
        "float": {},
        "dynamic": {"quantize": "dynamic"},
        "int8, streaming": int8 | {"streaming": True},
        "int8, for Micro": int8 | {"target": "micro"},
        "int8, unrolled to 100 steps": int8 | {"length": 100},
    }.items():
        start = time.perf_counter()
        export.to_tflite(model, path, **options)
        print_row([name, time.perf_counter() - start])


if __name__ == "__main__":
    parts = {"time": export_time, "metrics": metrics, "aware": aware}
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or parts:
            parts[part](Path(folder) / "model.tflite")
            print()
