"""The C header, compiled against a stand-in for Micro's API whose work the real interpreter does."""

import ctypes
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from quantized import assert_near, build
from support import assert_close, normal, randomize

import kseq
from kseq import export
from kseq.export import micro
from kseq.export.headers import identifier
from kseq.export.micro.header import header, header_path
from kseq.export.network import ir

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Needs g++.")

CALIBRATION, X = normal(12, 20, 4), normal(1, 40, 4)
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror", "-pedantic"]

# Micro's declarations as its source has them, with its methods for these tests' operators.
MICRO_API = """
#pragma once
#include <stddef.h>
#include <stdint.h>
typedef enum TfLiteStatus { kTfLiteOk = 0, kTfLiteError = 1 } TfLiteStatus;
struct TfLiteTensor { union { int8_t* int8; char* raw; } data; };
extern "C" {
int (*on_allocate)(const void* model, size_t arena, TfLiteTensor* tensors);
int (*on_invoke)(TfLiteTensor* tensors);
}
namespace tflite {
struct Model;
inline const Model* GetModel(const void* bytes) { return static_cast<const Model*>(bytes); }
struct MicroOpResolver { unsigned missing; };
template <unsigned int tOpCount> struct MicroMutableOpResolver : MicroOpResolver {
  explicit MicroMutableOpResolver() { missing = tOpCount; }
#define HAS(method) TfLiteStatus method() { missing--; return kTfLiteOk; }
  HAS(AddAdd) HAS(AddCast) HAS(AddConcatenation) HAS(AddDequantize) HAS(AddFullyConnected) HAS(AddGather)
  HAS(AddLess) HAS(AddLogicalNot) HAS(AddLogistic) HAS(AddMul) HAS(AddNotEqual) HAS(AddPack) HAS(AddQuantize)
  HAS(AddReshape) HAS(AddSelectV2) HAS(AddSlice) HAS(AddSplit) HAS(AddSplitV) HAS(AddStridedSlice) HAS(AddSub)
  HAS(AddTanh) HAS(AddUnpack)
};
class MicroInterpreter {
 public:
  MicroInterpreter(const Model* model, const MicroOpResolver& resolver, uint8_t* arena, size_t size)
      : model_(model), resolver_(resolver), size_(reinterpret_cast<uintptr_t>(arena) % 16 ? 0 : size) {}
  TfLiteStatus AllocateTensors() {
    return resolver_.missing || on_allocate(model_, size_, tensors_) ? kTfLiteError : kTfLiteOk;
  }
  TfLiteStatus Invoke() { return on_invoke(tensors_) ? kTfLiteError : kTfLiteOk; }
  TfLiteTensor* input(size_t index) { return tensors_ + index; }
  TfLiteTensor* output(size_t index) { return tensors_ + 16 + index; }

 private:
  const Model* model_;
  const MicroOpResolver& resolver_;
  size_t size_;
  TfLiteTensor tensors_[32];
};
}
"""


class Device:
    """A program that includes the headers in `folder`. Call its `extern "C"` functions with arrays."""

    def __init__(self, folder, source, *flags):
        (include := folder / "tensorflow/lite/micro").mkdir(parents=True)
        (include / "micro_interpreter.h").write_text(MICRO_API)
        (include / "micro_mutable_op_resolver.h").write_text("")
        (folder / "main.cc").write_text(source)
        command = ["g++", *STRICT, "-std=c++11", "-shared", "-fPIC", *flags, "main.cc", "-o", "main.so"]
        subprocess.run(command, cwd=folder, check=True)
        self._library, self._running, self.broken = ctypes.CDLL(str(folder / "main.so")), {}, False
        self._files = [path.read_bytes() for path in folder.glob("*.tflite")]
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self._callbacks = {
            "on_allocate": ctypes.CFUNCTYPE(number, pointer, ctypes.c_size_t, pointer)(self._allocate),
            "on_invoke": ctypes.CFUNCTYPE(number, pointer)(self._invoke),
        }
        for name, callback in self._callbacks.items():
            pointer.in_dll(self._library, name).value = ctypes.cast(callback, pointer).value

    def __call__(self, name, *arrays):
        function = getattr(self._library, name)
        function.restype = ctypes.c_bool
        return function(*(None if x is None else ctypes.c_void_p(x.ctypes.data) for x in arrays))

    def _allocate(self, model, arena, tensors):
        start = ctypes.string_at(model, min(map(len, self._files)))
        (content,) = {content for content in self._files if content.startswith(start)}
        assert ctypes.string_at(model, len(content)) == content and model % 16 == 0
        if arena < 1000:
            return 1
        interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena)
        network, table = ir.read(content), (ctypes.c_void_p * 32).from_address(tensors)
        sides = [
            [np.ones(x.shape, x.dtype) for x in side.values()] for side in (network.inputs, network.outputs)
        ]
        for first, arrays in zip((0, 16), sides, strict=True):
            table[first : first + len(arrays)] = [array.ctypes.data for array in arrays]
        self._running[tensors] = interpreter, *sides
        return 0

    def _invoke(self, tensors):
        interpreter, inputs, outputs = self._running[tensors]
        for index, array in enumerate(inputs):
            interpreter.set_input(array, index)
            array.fill(1)  # Micro reuses this memory.
        interpreter.invoke()
        for index, array in enumerate(outputs):
            array[...] = 1 if self.broken else interpreter.get_output(index)
        return int(self.broken)

    def stream(self, name, x, width, block=1):
        """The outputs of a model of one input and one output, fed `block` frames a call."""
        y = np.zeros((*x.shape[:2], width), "float32")
        assert all(self(name, x[0, t : t + block], y[0, t : t + block]) for t in range(0, x.shape[1], block))
        return y


def runners(**parameters):
    """A program with `<name>_reset` and `<name>_step` for each header, whose `step` takes those types."""
    text = ""
    for name, types in parameters.items():
        declared = ", ".join(f"{kind}* a{i}" for i, kind in enumerate(types.split(",")))
        passed = ", ".join(re.findall(r"a\d+", declared))
        text += f"""
            #include "{name}.h"
            static {name}_runner {name};
            extern "C" bool {name}_reset() {{ return {name}.reset(); }}
            extern "C" bool {name}_step({declared}) {{ return {name}.step({passed}); }}"""
    return text


def write(path, network):
    path.write_bytes(content := ir.write(network))
    path.with_suffix(".h").write_text(header(content, path, 20_000))


def value(dtype, size, *coding):
    grid = ir.Grid(8 * np.dtype(dtype).itemsize, *coding) if coding else None
    return ir.Value((1, size), np.dtype(dtype), grid=grid)


def copying(**ports):
    """A network that returns its inputs."""
    return ir.Network([], ports, {f"same_{name}": port for name, port in ports.items()})


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """One model in each mode, and the folder of their files."""
    folder, model = tmp_path_factory.mktemp("exports"), build(kseq.LSTM(8, return_sequences=True))
    cases = {"floats": (None, None), "words": ("int8", None), "blocks": ("int16x8", 4)}
    for name, (mode, length) in cases.items():
        options = {"quantize": mode, "calibration": CALIBRATION if mode else None, "length": length}
        export.to_tflite(model, folder / f"{name}.tflite", target="micro", **options)
    return model, folder


@pytest.fixture
def exported(exports, tmp_path):
    shutil.copytree(exports[1], tmp_path, dirs_exist_ok=True)
    return exports[0]


@needs_compiler
def test_three_headers_in_one_program_each_match_the_model(exported, tmp_path):
    device = Device(tmp_path, runners(**dict.fromkeys(["floats", "words", "blocks"], "const float,float")))
    for name, block, limit in ("floats", 1, 1e-5), ("words", 1, 0.06), ("blocks", 4, 0.02):
        first = device.stream(f"{name}_step", X, 8, block)  # A new runner needs no reset.
        assert_near(first, exported(X), limit)
        np.testing.assert_array_equal(first, micro.open_bytes((tmp_path / f"{name}.tflite").read_bytes())(X))
        assert not np.array_equal(device.stream(f"{name}_step", X, 8, block), first)
        assert device(f"{name}_reset")
        np.testing.assert_array_equal(device.stream(f"{name}_step", X, 8, block), first)


@needs_compiler
def test_failures_are_reported_and_change_nothing(exported, tmp_path):
    program = runners(floats="const float,float", words="const float,float")
    device, scores = Device(tmp_path, program, "-DWORDS_ARENA_SIZE=64"), np.zeros(8, "float32")
    assert not device("words_reset") and not device("words_reset") and not device("words_step", X, scores)

    assert device("floats_step", X[0, 0], None)
    device.broken = True
    assert not device("floats_step", X[0, 5], scores) and not scores.any()
    device.broken = False
    assert_close(device.stream("floats_step", X[:, 1:], 8), exported(X)[:, 1:])


# What the manual's sketch uses of Arduino's core, with standard input and output as the serial port.
ARDUINO_API = r"""
#pragma once
#include <math.h>
#include <stdio.h>
#define constrain(amt, low, high) ((amt) < (low) ? (low) : ((amt) > (high) ? (high) : (amt)))
static struct {
  void begin(unsigned long) {}
  int available() { return ungetc(getchar(), stdin) != EOF; }
  float parseFloat() { float value; return scanf("%f", &value) == 1 ? value : 0; }
  void readStringUntil(char end) { while (available() && getchar() != end) {} }
  void println(int value) { printf("%d\n", value); }
} Serial;
void setup();
void loop();
int main() {
  setup();
  do loop(); while (Serial.available());
}
"""


def manuals_blocks(language):
    page = (Path(__file__).parents[2] / "docs/microcontrollers.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@needs_compiler
def test_the_manuals_sketch_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(manuals_blocks("python")[0], names := {})
    sketch, _ = manuals_blocks("cpp")
    Path("Arduino.h").write_text(ARDUINO_API)
    Path("sketch.cc").write_text(sketch)
    subprocess.run(["gcc", *STRICT, "-std=c99", "-c", "keywords.c"], check=True)
    subprocess.run(
        ["g++", *STRICT, "-std=c++11", "-I.", "sketch.cc", "keywords.o", "-o", "sketch"], check=True
    )
    x = normal(1, 40, 20)
    lines = "".join(" ".join(map(str, frame)) + "\n" for frame in x[0])
    printed = subprocess.check_output(["./sketch"], input=lines, text=True, timeout=60)
    words = np.array(printed.split(), int)
    assert len(words) == 40 and len(set(words)) > 3
    # The model gives its last step only. In int8, a near tie may go either way.
    scores = np.concatenate([names["model"](x[:, :end]) for end in range(1, 41)])
    assert (scores.max(1) - scores[np.arange(40), words]).max() < 0.1 * scores.std()


@needs_compiler
def test_the_manuals_program_runs(exported, tmp_path):
    _, program = manuals_blocks("cpp")
    device = Device(tmp_path, 'extern "C" {\n' + program + "}")
    assert device("begin_utterance")
    assert_near(device.stream("hear", X, 8), exported(X), 0.06)


OWN_LOOP = """
#include <math.h>
#include <string.h>

#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "words.h"

alignas(16) static uint8_t arena[WORDS_ARENA_SIZE];
static uint8_t state[WORDS_STATE_BYTES];
static tflite::MicroInterpreter* interpreter;

void reset() { memcpy(state, words_initial_state, sizeof state); }

extern "C" bool start() {
  static tflite::MicroMutableOpResolver<WORDS_OPERATOR_COUNT> resolver;
  WORDS_REGISTER_OPERATORS(resolver);
  static tflite::MicroInterpreter instance(tflite::GetModel(words_model), resolver, arena, sizeof arena);
  interpreter = &instance;
  reset();
  return interpreter->AllocateTensors() == kTfLiteOk;
}

extern "C" bool one_frame(const float* frame, float* scores) {
  const KseqTensor &in = words_inputs[0], &out = words_outputs[0];
  words_input_0_t* codes = interpreter->input(in.index)->data.int8;
  for (int i = 0; i < in.count; i++)
    codes[i] = fmaxf(-128, fminf(127, roundf(frame[i] / in.scale) + in.zero_point));
  for (const KseqState& s : words_states)
    memcpy(interpreter->input(s.input)->data.raw, state + s.offset, s.bytes);
  if (interpreter->Invoke() != kTfLiteOk) return false;
  for (const KseqState& s : words_states)
    memcpy(state + s.offset, interpreter->output(s.output)->data.raw, s.bytes);
  for (int i = 0; i < out.count; i++)
    scores[i] = out.scale * (interpreter->output(out.index)->data.int8[i] - out.zero_point);
  return true;
}
"""


@needs_compiler
def test_a_loop_written_for_version_0_1_works(exported, tmp_path):
    device = Device(tmp_path, OWN_LOOP)
    assert device("start")
    assert_near(device.stream("one_frame", X, 8), exported(X), 0.06)


@needs_compiler
def test_ports_of_every_type_and_values_of_every_kind(tmp_path):
    x = np.array([0.25, 0.75, -0.25, -0.75, 1.3, np.nan, np.inf, -np.inf, 3e38, -1e9], "float32")
    ids, flags = np.array([7, -(2**31), 2**31 - 1], "int32"), np.array([True, False])
    ports = {"small": value("int8", 10, 0.5, -3), "ids": value("int32", 3), "plain": value("float32", 10)}
    ports |= {"flags": value("bool", 2), "wide": value("int16", 10, 0.5), "huge": value("int32", 10, 0.5)}
    write(tmp_path / "mixed.tflite", copying(**ports))
    program = runners(mixed=",".join(["float,int32_t,float,bool,float,float"] * 2))
    device = Device(tmp_path, program, "-O2", "-ffinite-math-only", "-Wconversion", "-Wdouble-promotion")

    given = [x, ids, x, flags, x, x]
    small, same_ids, plain, same_flags, wide, huge = found = list(map(np.zeros_like, given))
    assert device("mixed_step", *given, *found)
    for result, high, low in (small, 65, -62.5), (wide, 16383.5, -16384), (huge, 2**30, -(2**30)):
        assert result.tolist() == [0, 1, 0, -1, 1.5, 0, high, low, high, max(low, -1e9)]
    for result, expected in (same_ids, ids), (plain, x), (same_flags, flags):
        np.testing.assert_array_equal(result, expected)


@needs_compiler
def test_states_of_several_types_start_at_zero(tmp_path):
    a, b, old_a, old_b = (value(*kind) for kind in [("int8", 3, 0.5, 9), ("float32", 3)] * 2)
    inputs = {"state_in_a": old_a, "a": a, "state_in_b": old_b, "b": b}
    outputs = {"state_out_b": b, "last_a": old_a, "last_b": old_b, "state_out_a": a}
    write(tmp_path / "delay.tflite", ir.Network([], inputs, outputs))
    device = Device(tmp_path, runners(delay="float,float,float,float"))
    x, y = np.arange(1, 19, dtype="float32").reshape(3, 2, 3), np.ones((3, 2, 3), "float32")
    assert all(device("delay_step", *x[t], *y[t]) for t in range(3))
    assert not y[0].any() and (y[1:] == x[:-1]).all()


@needs_compiler
@pytest.mark.parametrize(("dtype", "kind"), [("int32", "int32_t"), ("float32", "float")])
def test_an_id_outside_the_embedding_is_refused(dtype, kind, tmp_path):
    stack = [layers.Embedding(9, 4, mask_zero=True), kseq.GRU(3, return_sequences=True)]
    model = randomize(keras.Sequential([keras.Input((None,), dtype=dtype), *stack]))
    export.to_tflite(model, tmp_path / "text.tflite", target="micro")
    device, tokens = Device(tmp_path, runners(text=f"{kind},float")), np.array([[3, 8, 0, 1]], dtype)
    runner = micro.open_bytes((tmp_path / "text.tflite").read_bytes())
    for bad in [9, -1, 2**30] + [np.nan] * (kind == "float"):
        assert not device("text_step", np.array([bad], dtype), None)
        with pytest.raises(ValueError, match="ids from 0 to 8"):
            runner(np.array([[bad]], dtype))
    assert_close(device.stream("text_step", tokens, 3), model(tokens))


NAMES = ["a_b", "a-b", "A_b", "a b", "a__b", "_a_b", "a_b_", "语音", "唤醒", "9", "model_9", "model", "-"]
PORT = '帧 "* ??) */ \\n #error'


@needs_compiler
@pytest.mark.parametrize("language", [("gcc", "-std=c11"), ("g++", "-std=c++11")], ids=["C", "C++"])
def test_headers_of_like_names_compile_together_without_micro(language, tmp_path):
    source = "#include <stdio.h>\n" + "".join(f'#include "{name}.h"\n' * 2 for name in NAMES)
    source += "int main(void) {\n"
    for size, name in enumerate(NAMES, 1):
        write(path := tmp_path / f"{name}.tflite", copying(**{PORT: value("float32", size)}))
        source += (
            f'printf("%d %s\\n", {identifier(path)}_inputs[0].count, {identifier(path)}_inputs[0].name);'
        )
    (tmp_path / "main.c").write_text(source + "}\n")
    subprocess.run([*language, *STRICT, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout.decode()
    assert printed.splitlines() == [f"{size} {PORT}" for size in range(1, len(NAMES) + 1)]


def test_plain_names_stay_and_others_differ():
    assert [identifier(Path(f"{n}.tflite")) for n in ("words", "speech_int8")] == ["words", "speech_int8"]
    names = ["".join(letters) for n in (1, 2, 3, 4) for letters in itertools.product("aA1_-é", repeat=n)]
    found = {identifier(Path(f"{name}.tflite")).upper() for name in names}
    assert len(found) == len(names) and all(re.fullmatch("[A-Z](_?[A-Z0-9])*", name) for name in found)


@needs_compiler
def test_two_models_of_one_file_name_do_not_compile_together(tmp_path):
    for size, folder in enumerate("ab", 1):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "model.tflite", copying(x=value("float32", size)))
    (tmp_path / "main.c").write_text('#include "a/model.h"\n#include "b/model.h"\n')
    result = subprocess.run(["gcc", "-c", "main.c"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "under a new name" in result.stderr


@pytest.mark.parametrize("text", [b"void run(void);\n", b"\xff\xfe", b"// Calls a model written by kseq.\n"])
def test_a_header_of_the_users_is_never_replaced(text, tmp_path):
    (tmp_path / "model.h").write_bytes(text)
    with pytest.raises(export.ExportError, match=r"model\.h.*did not write.*another name"):
        export.to_tflite(build(kseq.GRU(2)), tmp_path / "model.tflite", target="micro")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [text]


def test_a_header_of_any_release_may_be_replaced(tmp_path):
    write(path := tmp_path / "model.tflite", copying(x=value("float32", 1)))
    assert header_path(path) == tmp_path / "model.h"
    released = b"/* A streaming model for TFLite Micro, written by kseq. It is valid as C and as C++. */\r\n"
    (tmp_path / "model.h").write_bytes(released)
    assert header_path(path) == tmp_path / "model.h"
    with pytest.raises(export.ExportError, match="name that the C header will have"):
        header_path(tmp_path / "model.H")
