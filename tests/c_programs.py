"""Builds an exported C file into a program, as a user would, with nothing of kseq's loader in between."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from emulator import Chip

STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"
SANITIZED = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-O1", "-g"
ZIG = sys.executable, "-m", "ziglang"
_TYPES = {"float": "float32"}
_CPU = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
# The flags that choose each form, and what the processor must have for it.
FORMS = {
    "plain": (["-DKSEQ_PLAIN"], ""),
    "default": ([], ""),
    "avx2": (["-mavx2", "-mfma"], "avx2"),
    "avx2 without fma": (["-mavx2"], "avx2"),
    "avx-vnni": (["-mavx2", "-mfma", "-mavxvnni"], "avx_vnni"),
    "avx-512": (["-march=skylake-avx512"], "avx512vl"),
    "avx-512 vnni": (["-march=cascadelake"], "avx512_vnni"),
}
_EMULATED = {"avx-vnni": (8, 1), "avx-512": (16, 0), "avx-512 vnni": (16, 1)}


def can_run(form):
    return not FORMS[form][1] or FORMS[form][1] in _CPU


def flags_of(form):
    if FORMS[form][1] and platform.machine() != "x86_64":
        pytest.skip("This form is for x86.")
    return FORMS[form][0]


def emulating(form):
    """The flags with which GCC builds a form that this processor lacks."""
    if form not in _EMULATED or not can_run("avx2"):
        pytest.skip(f"This processor cannot run the form {form!r}.")
    lanes, has_vnni = _EMULATED[form]
    header = Path(__file__).with_name("wide_vectors.h")
    return [
        *flags_of("avx2"),
        "-O0",
        "-Wno-psabi",
        f"-DLANES={lanes}",
        f"-DVNNI={has_vnni}",
        f"-include{header}",
    ]


WIDEST = "avx2" if can_run("avx2") else "default"  # That most processors have


def chip(path, core, compiler=None, *flags):
    """The file on an emulated core, just reset. Any warning fails."""
    (loaded := _chip(path, core, compiler, *flags)).reset()
    return loaded


@functools.cache
def _chip(path, core, compiler, *flags):
    if compiler:
        command_of("arm-none-eabi-gcc")
    return Chip(path, core, compiler, ["-std=c99", *STRICT, *flags])


def command_of(compiler):
    """Clang is the system's, or else the one inside zig."""
    if shutil.which(compiler):
        return [compiler]
    if compiler.startswith("clang"):
        return [*ZIG, "cc", "-fno-sanitize=all"]  # `-x c++` chooses the language.
    pytest.skip(f"There is no {compiler}.")


def build(target, *arguments, compiler="gcc"):
    """Any warning fails."""
    language = ("-x", "c++", "-std=c++11") if compiler.endswith("++") else ("-std=c99",)
    command = [*command_of(compiler), *language, "-O2", *STRICT, *arguments, "-o", target]
    built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert not built.returncode and not built.stderr, built.stderr[:3000]
    return target


def output_of(folder, main, *paths, flags=(), compiler="gcc"):
    """What a program prints whose `main` has this body."""
    includes = "".join(f'#include "{path.with_suffix(".h")}"\n' for path in paths)
    source = folder / "main.c"
    source.write_text(f"#include <stdio.h>\n#include <string.h>\n{includes}int main(void) {{{main}}}\n")
    program = build(folder / "main", source, *paths, "-lm", *flags, compiler=compiler)
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout


def ports(path):
    """For the inputs and for the outputs: the name, type, size and scale of each, read from the header."""
    text = path.with_suffix(".h").read_text()
    found = re.findall(r"typedef (\w+) (\w+_(in|out)put_\d+)_t;.*\n.*_SIZE (\d+)\n.*_SCALE (\S+)f", text)
    return [
        [
            (name, np.dtype(_TYPES.get(kind, kind.removesuffix("_t"))), int(size), float(scale))
            for kind, name, side, size, scale in found
            if side == wanted
        ]
        for wanted in ("in", "out")
    ]


def encoded(path, *inputs):
    """Each as [steps, size], in the file's type."""
    arrays = []
    for x, (_, dtype, size, scale) in zip(inputs, ports(path)[0], strict=True):
        if dtype.kind == "i":
            x = np.rint(np.nan_to_num(np.asarray(x, float)).clip(-1e30, 1e30) / scale)
            x = x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        arrays.append(np.asarray(x, dtype).reshape(-1, size))
    return arrays


def decoded(path, outputs):
    return [y * scale for y, (*_, scale) in zip(outputs, ports(path)[1], strict=True)]


class Program:
    """Every array, and the state, has a block of the heap to itself, which is just large enough."""

    def __init__(self, path, *flags, compiler="gcc"):
        self._inputs, self._outputs = ports(path)
        every, name = [*self._inputs, *self._outputs], self._inputs[0][0].removesuffix("_input_0")
        sizes = {key: f"steps * {key.upper()}_SIZE * sizeof *{key}" for key, *_ in every}
        main, self._path = (
            path.with_name("main.c"),
            path.with_name(f"program{hash((path.read_bytes(), flags, compiler))}"),
        )
        main.write_text(f"""
            #include <stdio.h>
            #include <stdlib.h>
            #include <string.h>
            #include "{path.with_suffix(".h").name}"
            int main(int count, char **words) {{
              const size_t steps = (size_t)atoi(words[1]), piece = (size_t)atoi(words[count - 1]);
              {name}_state *state = ({name}_state *)malloc(sizeof *state);
              int status = 0;
              {" ".join(f"{key}_t *{key} = ({key}_t *)malloc({size});" for key, size in sizes.items())}
              {" ".join(f"status |= !fread({key}, {sizes[key]}, 1, stdin);" for key, *_ in self._inputs)}
              memset(state, 0xa5, sizeof *state);
              {name}_reset(state);
              for (size_t t = 0; t < steps; t += piece)
                status |= {name}_run(state, {", ".join(f"{key} + t * {key.upper()}_SIZE" for key in sizes)},
                                     steps - t < piece ? steps - t : piece);
              {" ".join(f"fwrite({key}, {sizes[key]}, 1, stdout);" for key, *_ in self._outputs)}
              {" ".join(f"free({key});" for key in (*sizes, "state"))}
              return 10 * status;
            }}\n""")
        if not self._path.exists():
            build(self._path, path, main, "-lm", *flags, compiler=compiler)

    def __call__(self, *inputs, piece=None):
        """Raw arrays in and out, `piece` steps to a call. `status` is whether any call returned nonzero."""
        steps = len(inputs[0])
        done = subprocess.run(
            [self._path, str(steps), str(piece or steps)],
            input=b"".join(x.tobytes() for x in inputs),
            capture_output=True,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
        )
        assert done.returncode in (0, 10) and not done.stderr, done.stderr.decode()[:3000]
        self.status, outputs, at = done.returncode // 10, [], 0
        for _, dtype, size, _ in self._outputs:
            outputs.append(np.frombuffer(done.stdout, dtype, steps * size, at).reshape(steps, size))
            at += outputs[-1].nbytes
        return outputs
