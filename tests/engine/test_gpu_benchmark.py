"""benchmarks/gpu.py with the CPU for a GPU: jaxlib runs the program that TensorFlow makes for a GPU."""

import functools
import importlib
from pathlib import Path

import tensorflow as tf

from kseq.engine.xla import loop


def test_tensorflow_s_training_step_for_a_gpu_gives_the_cpu_s_results(tmp_path, monkeypatch, request, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(loop, "FOR_GPU", loop.FOR_GPU._replace(unroll=2))  # It compiles sooner.
    request.addfinalizer(lambda: tf.config.experimental.enable_tensor_float_32_execution(True))
    benchmark = importlib.import_module("gpu")
    case = benchmark.Case("bidirectional", 3, 5, 4, check=True, whole_step=True)
    benchmark.cases.write_archive(tmp_path / "programs.zip", [case], benchmark.Gpu(None))  # No kernel
    source = benchmark.cases.FromArchive(tmp_path / "programs.zip")
    source.prepare = functools.partial(source.prepare, platform="cpu")
    assert benchmark.check(source, [case])
    assert "| xla |" in capsys.readouterr().out

    program = source.prepare(case)()
    assert program.run()[0] == program.run()[0]  # A timing runs it again and again on the same arguments.

    expected = source.on_cpu(case)
    source.on_cpu = lambda _: [*expected[:-1], 1.001 * expected[-1]]
    assert not benchmark.check(source, [case])
