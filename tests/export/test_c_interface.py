"""What the header promises to a caller, and the report of the compiled file."""

import keras
import numpy as np
import pytest
from c_models import MODES, STEPS, sample
from c_programs import Program, build, chip, encoded, output_of
from elftools.elf.elffile import ELFFile
from export_support import expected, exported, sequential
from keras import layers
from streamed_networks import Op, gru
from support import assert_close, normal, randomize

import kseq
from kseq.export.headers import identifier


@pytest.mark.parametrize(("name", "mode"), [*(("words", mode) for mode in MODES), ("wide", None)])
def test_pieces_of_any_length_give_the_bits_of_the_whole(name, mode):
    given = sample(name, mode)
    program, inputs = Program(given.path), encoded(given.path, *given.inputs)
    whole = program(*inputs)
    for piece in range(1, STEPS):
        assert all(map(np.array_equal, program(*inputs, piece=piece), whole)), piece


@pytest.mark.parametrize("flags", [[], ["-DKSEQ_PLAIN"]])
def test_an_output_may_be_null_or_the_input_and_a_zeroed_state_is_reset(flags, tmp_path):
    x = keras.Input((None, 36), name="x")
    y = kseq.RNN(kseq.SimpleRNNCell(36), return_sequences=True)(x)
    model = randomize(keras.Model(x, [x + y, Op(lambda x: x[..., ::-1])(x)]))
    x = normal(1, 40, 36)
    main = f"""
        static const float given[] = {{{", ".join(f"{value}f" for value in x.ravel().astype(str))}}};
        static m_state state;
        static float x[40 * 36], y[40 * 36];
        for (int turn = 0; turn < 2; turn++) {{
          memcpy(x, given, sizeof x);
          m_run(&state, NULL, NULL, NULL, 0);
          m_run(&state, x, NULL, NULL, 3);
          m_run(&state, x + 3 * 36, (turn ? y : x) + 3 * 36, (turn ? x : y) + 3 * 36, 37);
          for (int i = 3 * 36; i < 40 * 36; i++) printf("%.9g %.9g ", (turn ? y : x)[i], (turn ? x : y)[i]);
          m_reset(&state);
        }}
    """
    printed = output_of(tmp_path, main, kseq.export.to_c(model, tmp_path / "m.c").path, flags=flags)
    wanted = np.stack(expected(model, x), -1)[0, 3:]
    assert_close(np.array(printed.split(), float).reshape(2, 37, 36, 2), np.stack([wanted] * 2))


@pytest.mark.parametrize("is_one_unit", [False, True])
def test_two_models_and_two_streams_share_a_program(is_one_unit, tmp_path):
    first, second = sample("wide", None), sample("wide", "int8")
    main = """
        static wide_float_state one, other;
        static wide_int8_state third;
        const float x[3] = {1, 0, 0}, noise[3] = {5, 5, 5};
        const wide_int8_input_0_t q[3] = {(wide_int8_input_0_t)(1 / WIDE_INT8_INPUT_0_SCALE), 0, 0};
        float y[WIDE_FLOAT_OUTPUT_0_SIZE];
        wide_int8_output_0_t z[WIDE_INT8_OUTPUT_0_SIZE];
        for (int t = 0; t < 3; t++) {
          wide_float_run(&other, noise, y, 1), wide_float_run(&one, x, y, 1), wide_int8_run(&third, q, z, 1);
          printf("%g %g ", y[196], z[196] * WIDE_INT8_OUTPUT_0_SCALE);
        }
    """
    paths = first.path, second.path
    if is_one_unit:
        printed = output_of(tmp_path, main, flags=[f"-include{path}" for path in paths], compiler="g++")
    else:
        printed = output_of(tmp_path, main, *paths)
    found, x = np.array(printed.split(), float).reshape(3, 2), np.array([[[1, 0, 0]] * 3], "float32")
    assert_close(found[:, 0], expected(first.model, x)[0, :, 196])
    assert_close(found[:, 1], expected(second.model, x)[0, :, 196], 0.02)


TEXT = "*/\n#error out\n\"'\\ ??) é😀 $ports kseq_run %s \\"


@pytest.mark.parametrize("stem", ["int", "size_of", '9 li\nves*??)é"', "kseq"])
def test_names_from_users_stay_text(stem, tmp_path):
    """Keras takes no slash in the name of a layer, but does in a key and in the metadata."""
    name = TEXT.replace("/", "")
    x = keras.Input((None, 2), name=name)
    y = gru(name=f"{name}!")(x)
    model = randomize(keras.Model(x, {TEXT: y, "??/": 2 * y, "while": 3 * y}, name=f"{name}?"))
    report, run = exported(model, tmp_path / f"{stem}.c")
    assert_close(list(run(normal(1, 4, 2)).values()), list(expected(model, normal(1, 4, 2)).values()))
    source = report.path.read_bytes()
    assert source.isascii() and b"??" not in source and b"\n#error out" not in source
    copy = tmp_path / "copy.h"
    copy.write_bytes(report.header.read_bytes())
    copy.with_suffix(".c").write_bytes(source)
    own = identifier(report.path)
    main = f'static {own}_state s; float x[2] = {{0}}; printf("%d", {own}_run(&s, x, 0, 0, 0, 1));'
    assert output_of(tmp_path, main, copy.with_suffix(".c"), flags=["-O0"]) == "0"


def test_the_header_says_what_to_drop(tmp_path):
    model, x = sequential((None, 3), layers.Conv1D(4, 7, 2), gru()), normal(1, 20, 3)
    report = kseq.export.to_c(model, tmp_path / "m.c")
    assert (
        "#define M_BLOCK 2\n#define M_OUTPUT_0_FRAMES 1\n#define M_OUTPUT_0_DELAY 3\n"
        in report.header.read_text()
    )
    assert_close(Program(report.path)(x.reshape(10, 6))[0][3:], expected(model, x)[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["words", "wide", "window"])
def test_the_report_gives_the_flash_and_the_ram_of_the_compiled_file(name, mode, tmp_path):
    given = sample(name, mode)
    with build(tmp_path / "m.o", given.path, "-c", "-O0", "-DKSEQ_PLAIN").open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        arrays = [s for s in symbols if s["st_info"]["type"] == "STT_OBJECT" and s.name.startswith(name)]
    assert given.report.flash_size == sum(s["st_size"] for s in arrays)
    m4 = chip(given.path, "cortex-m4")
    m4(*encoded(given.path, *given.inputs))
    assert abs(given.report.ram_size - m4.ram) < 256


def test_the_report_counts_multiply_adds():
    words = 2 * 21 * 43 + 3 * 40 * (43 + 40) + 4 * 9 * (40 + 9) + 9 * 6
    assert [sample("words", mode).report.multiply_adds for mode in MODES] == [words] * 3
    # The first step of each direction needs no state and no reset gate. Attention has two products.
    window = 9 * 15 * 18 + 2 * (12 * 18 + 8 * 18 * (18 + 6)) + 2 * 9 * 9 * 12 + 9 * 12 * 4
    assert sample("window", None).report.multiply_adds == window
    assert f"multiply-adds  {words:,} a step" in str(sample("words", None).report)
