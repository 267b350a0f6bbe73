"""Checks training on a GPU against the CPU, and times it beside cuDNN and stock Keras.

    python benchmarks/gpu.py                        on TensorFlow
    KERAS_BACKEND=jax python benchmarks/gpu.py      on JAX

To time TensorFlow's own programs on a machine without TensorFlow, write them anywhere and run them there:

    python benchmarks/gpu.py --write programs.zip --capability 9.0
    KERAS_BACKEND=jax python benchmarks/gpu.py --programs programs.zip

Times are milliseconds for one layer's forward and backward pass, with the gradients of its input and weights.
The comparison with cuDNN needs a CUDA build of PyTorch.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import gpu_cases as cases
import keras
import numpy as np
from gpu_cases import Case, Program
from timing import interleaved, print_row

from kseq.engine.device import Gpu

# Batch, steps and units.
CUDNN_SIZES = [
    (16, 1000, 32), (256, 100, 32), (64, 300, 64), (16, 1000, 128), (64, 100, 128), (256, 300, 128),
    (64, 300, 256), (16, 1000, 512), (64, 100, 512), (256, 100, 1024),
]  # fmt: skip
STOCK_SIZES = [(16, 1000, 32), (64, 300, 128), (64, 100, 512), (256, 100, 1024)]
CHECK_SIZES = [(5, 23, 48), (5, 23, 320)]  # For the kernel, and for the loop
TOLERANCE = 1e-4
IN_A_ROW = 4  # Runs that are queued before waiting for the GPU


def planned(parts: Sequence[str], works: Sequence[str], tensorflow: bool) -> dict[str, list[Case]]:
    checks = [Case(work, *size, check=True) for work in cases.WORKS for size in CHECK_SIZES]
    steps = [Case("LSTM", 64, 100, units, whole_step=True) for units in (128, 512)] * tensorflow
    refused = steps + [Case(work, *size) for work in cases.REFUSED for size in STOCK_SIZES]
    every = {
        "check": [case._replace(batch=5, steps=23, check=True) for case in steps]
        + [case for case in checks if case.work not in ("recurrent dropout", "mask with holes")],
        "cudnn": [Case(work, *size) for work in cases.ACCEPTED for size in CUDNN_SIZES],
        "stock": [case._replace(stock=stock) for case in refused for stock in (False, True)],
    }
    return {part: [case for case in every[part] if case.work in works] for part in parts}


def compiled(source: Any, wanted: Sequence[Case]) -> Iterator[tuple[Case, Program]]:
    """Compiles many programs at once, and none while one is being timed."""
    count = 2 * (os.cpu_count() or 1)
    for start in range(0, len(wanted), count):
        with ThreadPoolExecutor(count // 2) as pool:
            pending = [(case, pool.submit(source.prepare(case))) for case in wanted[start : start + count]]
        yield from ((case, future.result()) for case, future in pending)


def label(case: Case) -> list[str]:
    return [case.work + ", whole `train_step`" * case.whole_step, f"{case.batch}, {case.steps}, {case.units}"]


def queued(run: Callable[[], Any], wait: Callable[[Any], None]) -> Callable[[], None]:
    def call() -> None:
        for _ in range(IN_A_ROW):
            results = run()
        wait(results)

    return call


def milliseconds(calls: dict[str, Callable[[], None]]) -> dict[str, float]:
    return {
        name: 1e3 * seconds / IN_A_ROW for name, seconds in interleaved(calls, rounds=5, seconds=0.02).items()
    }


def check(source: Any, wanted: Sequence[Case]) -> bool:
    print_row(["Work", "Batch, steps, units", "Path", "Largest error against the CPU"], heading=True)
    errors = []
    for case, program in compiled(source, wanted):
        pairs = zip(map(np.asarray, source.on_cpu(case)), program.run(), strict=False)  # Updates may follow.
        errors.append(
            np.max([np.abs(np.asarray(got) - want).max() / np.abs(want).max() for want, got in pairs])
        )
        print_row([*label(case), program.path, f"{errors[-1]:.1e}"])
    return all(error < TOLERANCE for error in errors)


def beside_cudnn(source: Any, wanted: Sequence[Case]) -> None:
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if not (torch and torch.cuda.is_available()):
        print("No CUDA build of PyTorch is installed, so cuDNN is not timed.")
        return
    print(
        f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, {torch.cuda.get_device_name()}"
    )
    print_row(
        ["Work", "Batch, steps, units", "Path", "kseq", "cuDNN", "cuDNN, graph", "Speed-up"], heading=True
    )
    for case, program in compiled(source, wanted):
        peers = {
            name: queued(run, lambda _: torch.cuda.synchronize())
            for name, run in cases.cudnn_runs(case).items()
        }
        ours, *theirs = milliseconds({"kseq": queued(program.run, source.wait), **peers}).values()
        print_row([*label(case), program.path, ours, *theirs, min(theirs) / ours])


def beside_stock(source: Any, wanted: Sequence[Case]) -> None:
    print_row(["Work", "Batch, steps, units", "Path", "kseq", "Keras", "Speed-up"], heading=True)
    programs = compiled(source, wanted)
    for (case, program), (_, stock) in zip(programs, programs, strict=True):
        calls = {"kseq": queued(program.run, source.wait), "Keras": queued(stock.run, source.wait)}
        ours, theirs = milliseconds(calls).values()
        print_row([*label(case), program.path, ours, theirs, theirs / ours])


def gpu_name() -> str | None:
    if keras.backend.backend() == "jax":
        import jax

        return next((device.device_kind for device in jax.devices() if device.platform == "gpu"), None)
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    return tf.config.experimental.get_device_details(gpus[0]).get("device_name", "a GPU") if gpus else None


def main() -> None:
    parts = {"check": check, "cudnn": beside_cudnn, "stock": beside_stock}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--works", nargs="+", choices=cases.WORKS, default=list(cases.WORKS))
    parser.add_argument(
        "--write", type=Path, help="write TensorFlow's programs to this file, and run nothing"
    )
    parser.add_argument("--capability", default="9.0", help="the compute capability to write them for")
    parser.add_argument("--programs", type=Path, help="run the programs in this file")
    options = parser.parse_args()
    on_jax = keras.backend.backend() == "jax"
    if (options.write and on_jax) or (options.programs and not on_jax):
        parser.error("--write needs KERAS_BACKEND=tensorflow, and --programs needs KERAS_BACKEND=jax.")
    plan = planned(options.parts, options.works, tensorflow=bool(options.programs) or not on_jax)
    if options.write:
        major, minor = map(int, options.capability.split("."))
        cases.write_archive(
            options.write, [case for part in plan.values() for case in part], Gpu((major, minor))
        )
        return
    if not (name := gpu_name()):
        sys.exit(f"{keras.backend.backend()} sees no GPU. Install its CUDA build.")
    source = (
        cases.FromArchive(options.programs)
        if options.programs
        else cases.OnJax()
        if on_jax
        else cases.OnTensorFlow()
    )
    print(f"{source.name} on {name}")
    for part, wanted in plan.items():
        print()
        if parts[part](source, wanted) is False:
            sys.exit(f"The GPU's results differ from the CPU's by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
