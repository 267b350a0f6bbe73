"""Files for TFLite Micro, run on its real interpreter as the header says to, and the header itself."""

import json
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops
from quantized import assert_near, build, tensor_types
from support import CELLS, assert_close, mixed_mask, normal, randomize

import kseq
from kseq import export
from kseq.export import micro

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Needs g++.")

CALIBRATION, X = normal(12, 20, 4), normal(1, 100, 4)


@pytest.fixture
def path(tmp_path):
    with kseq.use_path("plain"):
        yield tmp_path / "model.tflite"


def on_micro(path, x):
    return micro.open_bytes(path.read_bytes())(x)


def compile_and_run(folder, source, compiler="g++", *flags):
    (folder / "main.c").write_text(source)
    strict = ["-Wall", "-Werror", "-pedantic", "-Wno-unused"]
    subprocess.run([compiler, *strict, *flags, "main.c", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], capture_output=True, check=True, cwd=folder).stdout


@pytest.mark.parametrize("depth", [1, 4])
def test_keras_lstms_in_float_match_litert_and_the_model(depth, path):
    model = build(*(layers.LSTM(16 if depth > 1 else 4, return_sequences=True) for _ in range(depth)))
    report = export.to_tflite(model, path, target="micro")
    assert report.signature.inputs["frames"].shape == (1, 1, 4) and "WHILE" not in report.operators
    assert_close(on_micro(path, X), export.load(path)(X))
    assert_close(on_micro(path, X), model(X))


@pytest.mark.parametrize("name", ["layer_norm", "projected", "zoneout"])
def test_further_cells_in_int16x8(name, path):
    model = build(kseq.RNN(CELLS[name](8), return_sequences=True))
    export.to_tflite(model, path, target="micro", quantize="int16x8", calibration=CALIBRATION)
    assert "float32" not in tensor_types(path)
    assert_near(on_micro(path, X), model(X), 0.03)
    assert_near(export.load(path)(X), model(X), 0.03)


@pytest.mark.parametrize("mode", [None, "int8", "int16x8"])
def test_operators_that_micro_lacks_are_rewritten(mode, path):
    frames = keras.Input((None, 4))
    x = kseq.GRU(6, recurrent_activation="hard_sigmoid", return_sequences=True)(layers.Masking()(frames))
    x = layers.Conv1D(6, 3, padding="causal", dilation_rate=2)(ops.multiply(x, 4))
    functions = [
        ops.relu6,
        ops.hard_swish,
        ops.softsign,
        ops.elu,
        ops.negative,
        ops.square,
        ops.sin,
        ops.softmax,
    ]
    functions += [
        layers.PReLU(shared_axes=[1]),
        layers.LayerNormalization(),
        lambda x: ops.sqrt(ops.abs(x) + 1),
    ]
    functions += [ops.gelu] if mode else []
    model = randomize(keras.Model(frames, ops.concatenate([function(x) for function in functions], -1)))
    export.to_tflite(model, path, target="micro", quantize=mode, calibration=CALIBRATION if mode else None)
    x = X * mixed_mask(1, 100)[..., None]
    assert_near(on_micro(path, x), model(x), {None: 1e-5, "int8": 0.06, "int16x8": 0.03}[mode])


def test_embedding_in_int16x8(path):
    stack = [layers.Embedding(300, 4, mask_zero=True), kseq.GRU(8), layers.Dense(3, activation="softmax")]
    model = randomize(keras.Sequential([keras.Input((None,), dtype="int32"), *stack]))
    tokens = np.random.default_rng(0).integers(1, 300, (30, 8)) * mixed_mask(30, 8)
    export.to_tflite(model, path, target="micro", quantize="int16x8", calibration=tokens[:20])
    assert_near(on_micro(path, tokens[20:]), model(tokens[20:]), 0.02)


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize("kind", [layers.GRU, kseq.LSTM])
def test_64_units_fit_30_kb_and_an_arena_of_6(kind, mode, path):
    head = layers.Dense(10, activation="softmax" if mode == "int8" else None)
    model = keras.Sequential([keras.Input((None, 20)), kind(64), head])
    report = export.to_tflite(model, path, target="micro", quantize=mode, calibration=normal(5, 20, 20))
    assert path.stat().st_size <= 30_000 and report.arena_size <= 6000
    runtime.Interpreter.from_file(str(path), arena_size=report.arena_size).invoke()
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_file(str(path), arena_size=report.arena_size - 64)


DUMP = r"""
#include <stdio.h>
#include "9 lives.h"
#define M(x) model_9_lives_##x
static void text(const char* name) { printf("[\""); for (; *name; name++) printf("%02x", *name & 255); }
static void tensor(KseqTensor t) {
  text(t.name);
  printf("\", %d, %d, %.9g, %d]\n", t.index, t.bytes, t.scale, t.zero_point);
}
int main(void) {
  FILE* file = fopen("copy.tflite", "wb");
  fwrite(M(model), 1, MODEL_9_LIVES_MODEL_BYTES, file);
  fclose(file);
  printf("[%d, %d, %d]\n", MODEL_9_LIVES_ARENA_SIZE, (int)sizeof M(initial_state),
         (int)((uintptr_t)M(model) % 16));
  tensor(M(inputs)[0]);
  tensor(M(outputs)[0]);
  for (int i = 0; i < MODEL_9_LIVES_STATE_COUNT; i++)
    printf("[%d, %d, %d, %d]\n", M(states)[i].input, M(states)[i].output,
           M(states)[i].offset, M(states)[i].bytes);
  return 0;
}
"""


@needs_compiler
def test_header_alone_is_enough_to_run_the_model(path):
    name, folder = '帧 "* ??) \\n #error', path.parent
    model = build(kseq.LSTM(8, return_sequences=True), layers.Dense(2), name=name)
    export.to_tflite(
        model, folder / "9 lives.tflite", target="micro", quantize="int8", calibration=CALIBRATION
    )
    printed = compile_and_run(folder, DUMP)
    assert compile_and_run(folder, DUMP, "gcc", "-std=c11") == printed
    (arena, state_bytes, misalignment), given, returned, *states = map(json.loads, printed.splitlines())
    assert bytes.fromhex(given[0]).decode() == name and misalignment == 0 and len(states) == 2

    interpreter = runtime.Interpreter.from_file(str(folder / "copy.tflite"), arena_size=arena)
    saved, outputs = bytearray(state_bytes), []
    for frame in X[0]:
        codes = np.clip(np.round(frame / given[3]) + given[4], -128, 127).astype("int8")
        interpreter.set_input(codes.reshape(1, 1, -1), given[1])
        for index, _, offset, size in states:
            dtype = interpreter.get_input_details(index)["dtype"]
            interpreter.set_input(np.frombuffer(bytes(saved[offset : offset + size]), dtype)[None], index)
        interpreter.invoke()
        outputs.append((interpreter.get_output(returned[1]).astype(float) - returned[4]) * returned[3])
        for _, index, offset, size in states:
            saved[offset : offset + size] = interpreter.get_output(index).tobytes()
    assert_near(np.concatenate(outputs, 1), model(X), 0.06)


# The few declarations of Micro's that the manual's loop uses.
MICRO_API = """
#pragma once
#include <stddef.h>
#include <stdint.h>
enum TfLiteStatus { kTfLiteOk };
struct TfLiteTensor { union { int8_t* int8; char* raw; } data; };
namespace tflite {
const void* GetModel(const void*);
template <unsigned N> struct MicroMutableOpResolver {
  void AddAdd(), AddConcatenation(), AddFullyConnected(), AddLogistic(), AddMul(), AddQuantize();
  void AddReshape(), AddSplit(), AddSub(), AddTanh();
};
struct MicroInterpreter {
  template <class Resolver> MicroInterpreter(const void*, const Resolver&, uint8_t*, size_t) {}
  TfLiteStatus AllocateTensors(), Invoke();
  TfLiteTensor *input(size_t), *output(size_t);
};
}
"""


@needs_compiler
def test_the_manuals_loop_compiles_with_the_header(path):
    folder, page = path.parent, Path(__file__).parents[2] / "docs/microcontrollers.md"
    options = {"target": "micro", "quantize": "int8", "calibration": CALIBRATION}
    export.to_tflite(build(kseq.GRU(4)), folder / "words.tflite", **options)
    (include := folder / "tensorflow/lite/micro").mkdir(parents=True)
    (include / "micro_interpreter.h").write_text(MICRO_API)
    (include / "micro_mutable_op_resolver.h").write_text("")
    (folder / "loop.cc").write_text(page.read_text("utf-8").split("```cpp")[1].split("```")[0])
    subprocess.run(["g++", "-Wall", "-Werror", "-c", "loop.cc"], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: kseq.GRU(2), {"quantize": "dynamic"}, "no kernels for .*dynamic"),
        (lambda: kseq.Bidirectional(kseq.GRU(2), name="both"), {}, "both"),
        (lambda: layers.Dense(2, activation="gelu", name="smooth"), {}, "GELU .in .*smooth"),
    ],
)
def test_refusals_write_nothing(make, options, message, path):
    with pytest.raises(export.ExportError, match=message):
        export.to_tflite(build(make()), path, target="micro", **options)
    assert not list(path.parent.iterdir())
