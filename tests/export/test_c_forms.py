"""Every form that the preprocessor can choose gives Keras's outputs, and compiles with no warning."""

import functools

import numpy as np
import pytest
from c_models import MODES, sample
from c_programs import FORMS, WIDEST, Program, build, can_run, chip, decoded, emulating, encoded, flags_of
from support import assert_close


@functools.cache
def by_plain_form(name, mode):
    path, inputs = sample(name, mode).path, sample(name, mode).inputs
    return Program(path, "-DKSEQ_PLAIN")(*encoded(path, *inputs))


def assert_agrees(make, name, mode):
    """With Keras as far as the mode allows, and with the plain form far more closely."""
    given = sample(name, mode)
    found, plain = make(given.path)(*encoded(given.path, *given.inputs)), by_plain_form(name, mode)
    assert_close(decoded(given.path, found), given.outputs, 0.02 if mode else 1e-5)
    if mode == "int8":
        assert all(map(np.array_equal, found, plain))
    else:
        # Where an operand has 8 bits, a last digit may move it to the next level.
        assert_close(found, plain, 2e-3 if (name, mode) == ("wide", "dynamic") else 2e-5)


# Of the wide model, only the products of 8-bit operands are new.
SAMPLES = [*(("words", mode) for mode in MODES), ("wide", "dynamic")]


# VNNI changes nothing in float, nor FMA in integer products.
@pytest.mark.parametrize(
    ("form", "name", "mode"),
    [(f, n, m) for f in FORMS for n, m in SAMPLES if not ("vnni" in f and not m) and not ("fma" in f and m)],
)
def test_a_form_for_a_pc(form, name, mode, tmp_path):
    flags = flags_of(form)
    if not can_run(form):
        build(tmp_path / "m.o", sample(name, mode).path, "-c", "-O0", *flags)
        flags = emulating(form)
    assert_agrees(lambda path: Program(path, *flags), name, mode)


@pytest.mark.parametrize(
    ("compiler", "flag", "form", "name", "mode"),
    [
        ("g++", "-O0", "plain", "window", "int8"),
        ("gcc", "-O1", "plain", "window", "dynamic"),
        ("g++", "-Os", "avx2", "mixed", "dynamic"),
        ("g++", "-O3", "default", "words", None),
        ("gcc", "-ffast-math", "avx2", "words", "dynamic"),
        ("gcc", "-ffast-math", "plain", "mixed", None),
        ("clang", "-O2", "avx2", "words", "int8"),
        ("clang", "-O0", "avx2", "window", "dynamic"),
        ("clang", "-ffast-math", "default", "mixed", "dynamic"),
        ("clang++", "-O3", "avx2", "wide", "dynamic"),
        ("clang++", "-Os", "plain", "mixed", "int8"),
    ],
)
def test_another_compiler_language_or_flag(compiler, flag, form, name, mode):
    flags = flags_of(form if can_run(form) else "default")
    assert_agrees(lambda path: Program(path, flag, *flags, compiler=compiler), name, mode)


@pytest.mark.parametrize(("name", "mode"), [*SAMPLES, ("mixed", "int8")])
@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4", "cortex-a7", "cortex-a53"])
def test_an_arm_core(core, name, mode):
    assert_agrees(lambda path: chip(path, core), name, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        (None, "-fno-omit-frame-pointer"),
        ("gcc", "-Os -ffast-math"),
        ("gcc", "-O1 -fno-omit-frame-pointer"),
        ("gcc", "-O0"),
    ],
)
def test_the_assembly_for_a_cortex_m4_finds_its_registers(compiler, flags, mode):
    assert_agrees(lambda path: chip(path, "cortex-m4", compiler, *flags.split()), "words", mode)


@pytest.mark.parametrize("name", ["words", "mixed"])
def test_int8_gives_the_same_bits_on_every_core_for_any_input(name):
    path, random = sample(name, "int8").path, np.random.default_rng(0)
    inputs = [
        x if x.dtype != "int16" else random.choice([-32768, 32767, 0, 1, -9000], x.shape).astype("int16")
        for x in encoded(path, *sample(name, "int8").inputs)
    ]
    wanted = Program(path, "-DKSEQ_PLAIN")(*inputs)
    host = Program(path, *flags_of(WIDEST))
    for run in host, *(chip(path, core) for core in ("cortex-m0", "cortex-m4", "cortex-a53")):
        assert all(map(np.array_equal, run(*inputs), wanted))
