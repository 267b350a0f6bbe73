"""The emulator, on small C files that have the interface of `export.to_c`."""

import shutil

import numpy as np
import pytest
from emulator import CORES, Chip

NEEDS_GCC = pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs arm-none-eabi-gcc")
BUILDS = [(core, None) for core in CORES] + [
    pytest.param(core, "gcc", marks=NEEDS_GCC) for core in CORES if core != "cortex-a53"
]
HEADER = """#include <stddef.h>
#include <stdint.h>
#define TOY_INPUT_COUNT 1
#define TOY_OUTPUT_COUNT 2
typedef int16_t toy_input_0_t;  /* a comment */
#define TOY_INPUT_0_SIZE 4
#define TOY_INPUT_0_SCALE 2.5e-01f  /* another */
typedef float toy_output_0_t;
#define TOY_OUTPUT_0_SIZE 4
#define TOY_OUTPUT_0_SCALE 1.0f
typedef int64_t toy_output_1_t;
#define TOY_OUTPUT_1_SIZE 1
#define TOY_OUTPUT_1_SCALE 1.0f
typedef struct { int64_t total; } toy_state;
void toy_reset(toy_state *state);
int toy_run(toy_state *state, const int16_t *x, float *y, int64_t *z, size_t steps);
"""
STEP = np.zeros(4, "int16")


@pytest.fixture
def build(tmp_path):
    def make(body, *arguments, before="", **options):
        (tmp_path / "toy.h").write_text(HEADER)
        (tmp_path / "toy.c").write_text(f"""#include "toy.h"
{before}
void toy_reset(toy_state *state) {{ state->total = 0; }}
int toy_run(toy_state *state, const int16_t *x, float *y, int64_t *z, size_t steps) {{ {body} return 0; }}
""")
        return Chip(tmp_path / "toy.c", *arguments, **options)

    return make


@pytest.mark.parametrize(("core", "compiler"), BUILDS)
def test_values_and_state(build, core, compiler):
    before = """float sinf(float);
    #ifdef __ARM_NEON
    #include <arm_neon.h>
    #define SCALE(y, x) vst1q_f32(y, vmulq_n_f32(vcvtq_f32_s32(vmovl_s16(vld1_s16(x))), 0.25f))
    #else
    #define SCALE(y, x) for (int i = 0; i < 4; i++) y[i] = x[i] * 0.25f
    #endif"""
    body = "for (; steps--; x += 4, y += 4) { SCALE(y, x); y[0] = sinf(y[0]); *z++ = state->total += x[1]; }"
    chip = build(body, core, compiler, before=before)
    assert chip.inputs == [(np.int16, 4, 0.25)] and chip.scales == [0.25, 1, 1]
    x = np.random.default_rng(0).integers(-99, 99, (700, 4))
    pieces = chip(x[0]), chip(x[1:].ravel())
    y, z = map(np.concatenate, zip(*pieces, strict=True))
    np.testing.assert_allclose(y, np.c_[np.sin(x[:, 0] / 4), x[:, 1:] / 4], atol=1e-6)
    np.testing.assert_array_equal(z, x[:, 1:2].cumsum(0))
    chip.reset()
    np.testing.assert_array_equal(chip(x[:3])[1], z[:3])
    assert ("__aeabi_fmul" in chip.symbols) == (core == "cortex-m0")


@pytest.mark.parametrize(("core", "compiler"), BUILDS)
def test_instructions_are_exact(build, core, compiler):
    plain = "nop; .rept 600; nop; .endr;"
    # One arm of each IT block is skipped, and some blocks straddle the emulator's pages.
    thumb2 = "nop.w; .rept 150; cmp r0, r0; ite ne; movne r0, r0; moveq.w r0, r0; .endr;"
    code = thumb2 if core in ("cortex-m4", "cortex-a7") else plain
    lines = code.replace(";", "\\n")
    before = f'__attribute__((noinline)) void known(void) {{ __asm__ volatile("{lines}" ::: "cc"); }}'
    chip = build("while (steps--) known();", core, compiler, before=before)
    x = np.zeros((10, 4), "int16")
    chip(x)
    profile = chip.profile(x)
    assert list(profile) == ["known", "toy_run"]
    assert profile["known"] == 601 + 1  # And the return
    assert chip.instructions(x) == pytest.approx(sum(profile.values()))


@pytest.mark.parametrize(("core", "compiler"), BUILDS)
def test_flash_and_ram(build, core, compiler):
    before = "static const uint8_t used[3000] = {1, 2}; const uint8_t unused[9000] = {1};"
    body = "volatile uint8_t deep[400]; for (int i = 0; i < 400; i++) deep[i] = used[x[0] + i]; *z = deep[1];"
    chip = build(body, core, compiler, before=before)
    assert 3000 < chip.flash < 3600 and 8 <= chip.ram <= 24
    assert chip(STEP)[1] == 2
    assert 408 <= chip.ram < 460
    assert not [name for name in chip.symbols if name.startswith("__") or name == "unused"]


@pytest.mark.parametrize("core", CORES)
def test_faults_raise(build, core):
    body = """static const int constant = 1;
    int *volatile pointer = (int *)&constant;
    if (x[0] == 1) *pointer = 2;
    if (x[0] == 2) y[4 * steps] = 0;
    if (x[0] == 3) return x[4 * steps];
    if (x[0] == 4) *(volatile int16_t *)x = 0;
    if (x[0] == 5) __builtin_trap();
    if (x[0] == 6) return -3;
    while (*(const volatile int16_t *)x == 7) {}
    *z = 42;"""
    chip = build(body, core)
    for case, message in enumerate(["fault in toy_run"] * 5 + ["status -3"], 1):
        with pytest.raises(RuntimeError, match=message):
            chip(STEP + case)
    chip.timeout = 0.1
    with pytest.raises(RuntimeError, match="Still in toy_run"):
        chip(STEP + 7)
    del chip.timeout
    assert chip(STEP)[1] == 42


@pytest.mark.parametrize(
    "body", ['__asm__ volatile(".inst.w 0xfb200000");', "*z = *(volatile int32_t *)((uintptr_t)x + 2);"]
)
def test_the_m0_has_no_dsp_instruction_and_no_unaligned_load(build, body):
    build(body, "cortex-m4")(STEP)
    with pytest.raises(RuntimeError, match="fault"):
        build(body, "cortex-m0")(STEP)


def test_a_small_memcpy_is_no_call(build):
    chip = build("memcpy(y, x, 4);", before="void *memcpy(void *, const void *, size_t);")
    assert not [name for name in chip.symbols if "memcpy" in name]


def test_flags_come_last(build):
    before = "#ifndef __OPTIMIZE_SIZE__\n#error too large\n#endif"
    build("", before=before, flags=["-Os"])
    with pytest.raises(RuntimeError, match="too large"):
        build("", before=before)


def test_bad_arguments(build):
    chip = build("")
    for inputs in [], [STEP[:0]], [np.zeros(6, "int16")], [STEP + 0.5], [np.full(4, 40000)]:
        with pytest.raises(ValueError, match=r"[Ii]nput"):
            chip(*inputs)
    for arguments in ["z80"], ["cortex-a53", "gcc"]:
        with pytest.raises(ValueError, match="core"):
            build("", *arguments)
