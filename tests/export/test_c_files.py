"""Writing, finding a compiler for, loading and inspecting C files, and each refusal on the way."""

import importlib.util
import shutil

import keras
import numpy as np
import pytest
from c_models import sample
from c_programs import ZIG
from export_support import expected, exported, sequential
from keras import layers, ops
from streamed_networks import Op, gru
from support import assert_close, normal

import kseq
from kseq.export import ExportError, load, to_c
from kseq.export.cli import main
from kseq.export.runtime import compiled


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sequential((None, 3), gru(name="gru"))


@pytest.fixture
def source():
    return sample("mixed", None).path.read_bytes()


@pytest.fixture
def no_system_compiler(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)


def test_the_command_exports_and_inspects_and_runs_code_only_on_request(model, monkeypatch, capsys):
    model.save("m.keras")
    np.save("x.npy", normal(8, 30, 3))
    assert main(["export", "m.keras", "m.c", "--quantize", "int8", "--calibration", "x.npy"]) == 0
    assert capsys.readouterr().out.startswith("m.c: C")
    assert_close(load("m.c")(normal(2, 5, 3)), expected(model, normal(2, 5, 3)), 0.02)
    assert main(["inspect", "m.c", "--unsafe"]) == 0
    timed = capsys.readouterr().out
    assert all(text in timed for text in ("x: int16", "gru_hidden", "flash", "RAM", "84 a step", "latency"))
    assert "--unsafe" not in timed


def test_inspect_compiles_nothing(source, tmp_path, capsys):
    """A seal shows that a file is whole, not who wrote it."""
    (tmp_path / "m.c").write_bytes(
        compiled.description_of(source).sealed(f"{compiled.FIRST_LINE}#error built\n")
    )
    assert main(["inspect", str(tmp_path / "m.c")]) == 0
    assert "pass --unsafe" in capsys.readouterr().out
    assert main(["inspect", str(tmp_path / "m.c"), "--unsafe"]) == 1
    assert "#error built" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("m.c", lambda text: text.replace(b"is_outside = 0", b"is_outside = 1"), "changed or cut short"),
        ("m.c", lambda text: text.replace(b'"ids": 11', b'"ids": 12'), "changed or cut short"),
        ("m.c", lambda text: text + b"int more;\n", "changed or cut short"),
        ("m.c", lambda text: text[: len(text) // 2], "changed or cut short"),
        ("m.c", lambda text: b"int main(void) { return 0; }\n", "not a file that `to_c` wrote"),
        ("m.c", lambda text: b"", "not a file that `to_c` wrote"),
        (
            "m.h",
            lambda text: text[: text.index(b"\n#endif\n\n#endif\n")],
            "only the header. The model is in 'm.c'",
        ),
        (
            "m.tflite",
            lambda text: text,
            "holds C, which is compiled and run only from a name that ends in .c",
        ),
    ],
)
def test_a_file_that_is_changed_foreign_or_misnamed_is_not_run(
    source, name, change, message, tmp_path, capsys
):
    (tmp_path / name).write_bytes(change(source))
    with pytest.raises(ExportError, match=message):
        load(tmp_path / name)
    assert main(["inspect", str(tmp_path / name), "--unsafe"]) == 1
    assert message in capsys.readouterr().err


def test_a_file_may_be_renamed_and_get_other_line_ends(source, tmp_path):
    given = sample("mixed", None)
    (tmp_path / "Other.C").write_bytes(b"\xef\xbb\xbf" + source.replace(b"\n", b"\r\n"))
    assert_close([y[0] for y in load(tmp_path / "Other.C")(given.inputs)], given.outputs)


def test_a_file_of_a_later_format_asks_for_an_upgrade(source, tmp_path, monkeypatch):
    (tmp_path / "m.c").write_bytes(source)
    monkeypatch.setattr(compiled, "_FORMAT", 0)
    with pytest.raises(ExportError, match="Upgrade kseq"):
        load(tmp_path / "m.c")


@pytest.mark.parametrize("name", ["m.c", "m.h"])
def test_only_what_kseq_wrote_is_replaced(model, name, tmp_path):
    (tmp_path / name).write_text("/* Mine. */")
    with pytest.raises(ExportError, match=f"would replace '{name}'"):
        to_c(model, "m.c")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "/* Mine. */")]
    (tmp_path / name).write_bytes(sample("mixed", None).report.header.read_bytes())
    to_c(model, "m.c")
    assert (tmp_path / "m.c").read_bytes().startswith((tmp_path / "m.h").read_bytes())


def test_the_same_model_gives_the_same_file():
    given = sample("mixed", None)
    before = given.path.read_bytes()
    assert to_c(given.model, given.path).path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.h", {}, r"must end in \.c. Received 'm.h'"),
        ("m.c", {"target": "micro"}, "serves every processor"),
        ("m.c", {"quantize": "int16x8"}, 'C takes None, "dynamic" or "int8"'),
        ("m.c", {"quantize": "int8"}, "needs `calibration`"),
        ("m.c", {"streaming": False}, "A C file has no loop"),
        ("m.c", {"streaming": False, "length": 1025}, "A C file unrolls at most 1024 steps"),
    ],
)
def test_options_that_do_not_fit_are_refused(model, name, options, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        to_c(model, name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "mode", "message"),
    [
        (lambda x: ops.top_k(x, 2)[0], None, "A C file cannot hold TOPK_V2.*/odd/.*TFLite or ONNX"),
        (
            lambda x: ops.prod(x, -1),
            "int8",
            'An int8 C file cannot hold REDUCE_PROD .in .*quantize="dynamic"',
        ),
    ],
)
def test_an_operator_without_c_is_named(function, mode, message, tmp_path):
    model, calibration = sequential((4, 3), Op(function, name="odd")), mode and normal(8, 4, 3)
    with pytest.raises(ExportError, match=message):
        to_c(model, tmp_path / "m.c", False, mode, calibration)


def test_int8_refuses_a_sum_that_grows_without_end(tmp_path):
    model = sequential((None, 3), layers.GlobalAveragePooling1D())
    with pytest.raises(ExportError, match=r"grows without end.*export a window"):
        to_c(model, tmp_path / "m.c", quantize="int8", calibration=1 + normal(8, 4, 3))


def test_a_model_with_too_many_weights_is_refused_before_it_is_converted(tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((None,)), layers.Embedding(2**20 + 1, 16, "zeros")])
    monkeypatch.delattr(kseq.export.tflite.converter, "convert")
    with pytest.raises(ExportError, match=r"16,777,232 weights.*at most 16,777,216.*TFLite or ONNX"):
        to_c(model, tmp_path / "m.c")


def test_a_tensor_with_too_many_values_is_refused(tmp_path):
    model = sequential((4200, 1), Op(lambda x: ops.tanh(x * ops.transpose(x, (0, 2, 1)))[:, ::1000, 1]))
    with pytest.raises(ExportError, match=r"over 16,777,216 values.*shorter `length`"):
        to_c(model, tmp_path / "m.c", streaming=False)


def test_zig_serves_where_there_is_no_other_compiler(model, no_system_compiler, tmp_path):
    assert compiled.compiler() == [*ZIG, "cc"]
    assert_close(exported(model, tmp_path / "m.c")[1](normal(2, 5, 3)), expected(model, normal(2, 5, 3)))


def test_with_no_compiler_nothing_is_written(model, source, no_system_compiler, monkeypatch, tmp_path):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "ziglang" and find_spec(name, *rest)
    )
    with pytest.raises(ExportError, match=r'pip install "kseq\[c\]"'):
        to_c(model, "m.c")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ExportError, match=r'pip install "kseq\[c\]"'):
        load(sample("mixed", None).path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-compiler", "'no-such-compiler', which is not there"),
        ("gcc --no-such-flag", "Name another in `CC`. It says.*no-such-flag"),
        ("gcc -E", "does not load on this machine"),
        ("gcc 'unclosed", "`CC` is not a command"),
    ],
)
def test_a_compiler_that_fails_is_named_and_can_be_corrected(model, command, message, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", command)
    with pytest.raises(ExportError, match=message):
        to_c(model, "m.c")
    assert not list(tmp_path.iterdir())
    # A flag's value may be a word of its own.
    monkeypatch.setenv("CC", "gcc -D KSEQ_PLAIN -O0")
    assert to_c(model, "m.c").max_error < 1e-5


def test_a_generator_is_refused_at_once(tmp_path):
    with pytest.raises(ExportError, match="Export a language model itself"):
        to_c(kseq.LanguageModel(5, 3).generator(4), tmp_path / "m.c")


@pytest.mark.parametrize("command", ["g++", "gcc -ffast-math"])
def test_other_compilers_and_flags_load_and_leave_python_s_arithmetic_alone(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", command)
    model, x = sequential((None, 3), gru()), normal(1, 4, 3)
    assert_close(exported(model, tmp_path / "m.c")[1](x), expected(model, x))
    assert np.float32(1e-38) / np.float32(100) > 0


@pytest.mark.parametrize("mode", [None, "dynamic"])
def test_a_product_of_whole_fours_of_rows_gives_no_warning(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc -Wall -Wextra -pedantic -Werror")
    model, x = sequential((16, 8), layers.Dense(16), layers.Flatten(), layers.Dense(2)), normal(1, 16, 8)
    assert_close(exported(model, tmp_path / "m.c", quantize=mode)[1](x), expected(model, x), 0.05)
