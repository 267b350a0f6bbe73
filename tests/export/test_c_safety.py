"""Whatever it is fed, the C stays within its arrays, its state and a small stack."""

import re

import numpy as np
import pytest
from c_models import MODES, sample
from c_programs import SANITIZED, WIDEST, Program, build, chip, encoded, flags_of, output_of
from elftools.elf.elffile import ELFFile
from export_support import exported, sequential
from keras import layers
from support import normal

import kseq

ODD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-42, 0, 1e19]


def hostile(x, random):
    limits = None if x.dtype.kind == "f" else np.iinfo(x.dtype)
    odd = random.choice([limits.min, limits.max, -1, 11] if limits else ODD, x.shape)
    # Rare at first, so that the state is not all NaN from the first step on.
    is_odd = random.random(x.shape) < np.linspace(0, 1, len(x))[:, None] ** 4
    return np.where(is_odd, odd, x).astype(x.dtype)


@pytest.mark.parametrize(
    ("name", "mode", "form"),
    [
        *((name, mode, "plain") for name in ("words", "mixed") for mode in MODES),
        *(("mixed", mode, WIDEST) for mode in MODES),
        ("words", None, WIDEST),
        ("mixed", "int8", "default"),
        ("wide", "dynamic", WIDEST),
        ("window", "dynamic", "plain"),
    ],
)
def test_the_sanitizers_find_nothing_on_nan_huge_values_and_bad_ids(name, mode, form):
    given, random = sample(name, mode), np.random.default_rng(0)
    program, inputs = Program(given.path, *SANITIZED, *flags_of(form)), encoded(given.path, *given.inputs)
    clean = program(*inputs)
    assert program.status == 0
    for piece in 1, 6, None:
        found = program(*(hostile(x, random) for x in inputs), piece=piece)
        assert program.status == (name == "mixed")
        assert all(np.array_equal(a[0], b[0]) for a, b in zip(found, clean, strict=True))


@pytest.mark.parametrize("mode", [None, "dynamic"])
@pytest.mark.parametrize("form", ["plain", WIDEST])
def test_a_nan_is_not_hidden(mode, form):
    given = sample("wide", mode)
    (x,) = encoded(given.path, given.inputs[0].copy())
    x[5, 1] = np.nan
    (y,) = Program(given.path, *flags_of(form))(x)
    assert np.isfinite(y[:5]).all() and np.isnan(y[5:]).all()


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_an_id_outside_its_table_reads_the_nearest_row_and_is_reported(dtype, tmp_path):
    model = sequential((None,), layers.Embedding(5, 2), dtype=dtype)
    report, run = exported(model, tmp_path / "m.c")
    program, table = Program(report.path, *SANITIZED), model.get_weights()[0]
    huge = {"int32": 2**31 - 1, "int64": 2**32 + 1, "float32": 1e30}[dtype]
    for given, row, status in (4, 4, 0), (0, 0, 0), (5, 4, 1), (-1, 0, 1), (huge, 4, 1), (-huge, 0, 1):
        np.testing.assert_array_equal(program(np.array([[2], [given]], dtype))[0], table[[2, row]])
        assert program.status == status
    with pytest.raises(ValueError, match=r"ids from 0 to 4\. Received 5"):
        run(np.array([[5]]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", ["plain", "default"])
def test_there_is_no_heap_no_mutable_global_and_no_other_public_name(mode, form, tmp_path):
    path = sample("mixed", mode).path
    with build(tmp_path / "m.o", path, "-c", "-O0", "-fno-stack-protector", *flags_of(form)).open(
        "rb"
    ) as file:
        elf = ELFFile(file)
        assert [s.name for s in elf.iter_sections() if s["sh_flags"] & 1 and s["sh_size"]] == []  # SHF_WRITE
        public = [
            s
            for s in elf.get_section_by_name(".symtab").iter_symbols()
            if s["st_info"]["bind"] != "STB_LOCAL"
        ]
    needed = {s.name for s in public if s["st_shndx"] == "SHN_UNDEF"}
    assert {s.name for s in public} - needed == {f"{path.stem}_reset", f"{path.stem}_run"}
    assert needed <= {
        "memset",
        "memcpy",
        *(("sinf", "cosf", "erff", "powf", "sqrtf") if mode != "int8" else ()),
    }


@pytest.mark.parametrize("name", ["words", "mixed", "window"])
def test_int8_links_with_no_floating_point_helper_on_a_cortex_m0(name):
    def helpers(mode):
        pattern = r"__aeabi_(c?[fd]|u?[il]2[fd]).*|__\w+[sd]f\w*|(sqrt|exp|log|tanh|floor)f?"
        return [s for s in chip(sample(name, mode).path, "cortex-m0").symbols if re.fullmatch(pattern, s)]

    assert helpers("int8") == []
    assert name != "words" or helpers("dynamic")


@pytest.mark.parametrize(
    ("features", "units", "mode", "most_kb"), [(2, 3000, None, 68), (512, 1000, "dynamic", 88)]
)
def test_the_stack_is_bounded_whatever_the_width(features, units, mode, most_kb, tmp_path):
    """Sixteen steps of the first model's sums would take 188 kB. The second rounds the deepest operand."""
    model, calibration = sequential((None, features), layers.Dense(units)), mode and normal(2, 5, features)
    path = kseq.export.to_c(model, tmp_path / "m.c", quantize=mode, calibration=calibration).path
    build(tmp_path / "m.o", path, "-c", "-fstack-usage", "-Wvla", "-Walloca", *flags_of(WIDEST))
    frames = [line.split("\t")[1:] for line in (tmp_path / "m.su").read_text().splitlines()]
    assert {kind for _, kind in frames} <= {"static", "dynamic,bounded"}
    assert 16_000 < sum(int(size) for size, _ in frames) < most_kb * 1024


@pytest.mark.parametrize("mode", [None, "dynamic"])
def test_silence_after_a_signal_leaves_no_denormals_in_the_state(mode, tmp_path):
    model = sequential((None, 4), kseq.GRU(8, use_bias=False))
    path = kseq.export.to_c(
        model, tmp_path / "m.c", quantize=mode, calibration=mode and normal(8, 20, 4)
    ).path
    main = """
        static m_state state;
        const float loud[4] = {1, -2, 3, 1}, quiet[4] = {0};
        volatile float tiny = 1e-38f;
        m_run(&state, loud, NULL, 1);
        for (int t = 0; t < 3000; t++) {
          for (int i = 0; i < 8; i++) printf("%g ", state.carried[i]);
          m_run(&state, quiet, NULL, 1);
        }
        printf("%g", tiny / 4);
    """
    for flags in [], ["-DKSEQ_PLAIN"]:
        *values, callers = np.abs(np.array(output_of(tmp_path, main, path, flags=flags).split(), float))
        assert max(values[:8]) > 0.1 and max(values[-8:]) < 1e-30
        assert [x for x in values if 0 < x < 1.1754e-38] == []
        assert callers > 0  # The caller's own arithmetic has its denormals back.
