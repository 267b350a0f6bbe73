"""Runs the C that `export.to_c` writes on an emulated ARM core, and measures it.

    chip = Chip("words.c", "cortex-m4")
    (scores,) = chip(frames)
    print(chip.instructions(frames), chip.flash, chip.ram)

The compiler (ziglang) and the emulator (unicorn) come from PyPI. Counts are instructions, not cycles.
"""

import bisect
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import unicorn as uc
from elftools.elf.elffile import ELFFile
from numpy.typing import ArrayLike
from unicorn import arm64_const as a64
from unicorn import arm_const as arm

# Unicorn's model, then Zig's target and CPU, then GCC's floating-point flags.
CORES = {
    "cortex-m0": (arm.UC_CPU_ARM_CORTEX_M0, "thumb-freestanding-eabi", "cortex_m0", "-mfloat-abi=soft"),
    "cortex-m4": (
        arm.UC_CPU_ARM_CORTEX_M4,
        "thumb-freestanding-eabihf",
        "cortex_m4+vfp4d16sp",
        "-mfloat-abi=hard -mfpu=fpv4-sp-d16",
    ),
    "cortex-a7": (
        arm.UC_CPU_ARM_CORTEX_A7,
        "thumb-freestanding-eabihf",
        "cortex_a7+neon+vfp4",
        "-mfloat-abi=hard -mfpu=neon-vfpv4",
    ),
    "cortex-a53": (a64.UC_CPU_ARM64_A53, "aarch64-freestanding-none", "cortex_a53", None),
}
FLASH, RAM, STACK_TOP, BUFFERS = 0x0800_0000, 0x2000_0000, 0x3000_0000, 0x6000_0000
PAGE, STACK_SIZE, BUFFER_SIZE, PAINT = 4096, 1 << 20, 1 << 26, b"\xa5"
# The table stands in for a board's vectors: the linker keeps what it points to, and nothing else.
PROGRAM = """#include "{0}.h"
static {0}_state state;
const struct {{ void (*reset)({0}_state *); __typeof__({0}_run) *run; {0}_state *state; }}
    chip_vectors __attribute__((used, section(".vectors"))) = {{{0}_reset, {0}_run, &state}};
"""
LAYOUT = f"""SECTIONS {{
  . = {FLASH};
  .text : {{ KEEP(*(.vectors)) *(.text*) }}
  .rodata : {{ *(.rodata*) }}
  . = {RAM};
  .data : {{ *(.data*) }}
  .bss : {{ *(.bss*) *(COMMON) }}
  /DISCARD/ : {{ *(.ARM.exidx*) *(.ARM.extab*) *(.eh_frame*) }}
}}"""


class Port(NamedTuple):
    """An input or an output: `size` values a step, each standing for itself times `scale`."""

    dtype: np.dtype
    size: int
    scale: float


class Chip:
    """A C file and its header, linked into a bare-metal program and loaded into an emulated core.

    `compiler` is None for Zig's Clang, or "gcc" for arm-none-eabi-gcc with newlib. `flags` come last.
    A compiler's error, a fault, a nonzero status and a call of over `timeout` seconds raise RuntimeError.
    """

    timeout = 120.0

    def __init__(
        self,
        path: str | Path,
        core: str = "cortex-m4",
        compiler: str | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        path = Path(path).resolve()
        command = _command(core, compiler)
        header = path.with_suffix(".h").read_text("utf-8")
        self.inputs, self.outputs = (_ports(header, path.stem, kind) for kind in ("input", "output"))
        self.scales = [port.scale for port in self.inputs + self.outputs]
        self._narrow = core != "cortex-a53"
        self._word = np.dtype("<u4" if self._narrow else "<u8")
        self._cpu = _start(core)
        self._mapped: dict[int, int] = {}
        with tempfile.TemporaryDirectory() as name:
            main, layout, program = (Path(name, file) for file in ("main.c", "chip.ld", "chip.elf"))
            main.write_text(PROGRAM.format(path.stem), "utf-8")
            layout.write_text(LAYOUT, "utf-8")
            command += [
                "-O2",
                "-ffunction-sections",
                "-fdata-sections",
                "-Wl,--gc-sections",
                "-T",
                str(layout),
            ]
            command += [f"-Wl,-e,{path.stem}_run", "-I", str(path.parent), str(main), str(path)]
            command += ["-o", str(program), *(["-lm"] if compiler else []), *flags]
            environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": name}
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
            if done.returncode:
                raise RuntimeError(f"{path.name} does not compile for the {core}:\n{done.stderr}")
            with program.open("rb") as file:
                self._load(ELFFile(file))
        self.reset()

    def _load(self, elf: ELFFile) -> None:
        sections = [s for s in elf.iter_sections() if s["sh_flags"] & 2 and s["sh_size"]]  # SHF_ALLOC
        stored = [s for s in sections if s["sh_type"] != "SHT_NOBITS"]
        ends = [s["sh_addr"] + s["sh_size"] for s in sections]
        self._code = max(end for end in ends if end < RAM) - FLASH
        self._static = max([RAM, *ends]) - RAM
        self.flash: int = self._code + sum(s["sh_size"] for s in stored if s["sh_addr"] >= RAM)
        self._cpu.mem_map(FLASH, _pages(self._code), uc.UC_PROT_READ | uc.UC_PROT_EXEC)
        for start, size in (RAM, _pages(self._static)), (STACK_TOP - STACK_SIZE, STACK_SIZE):
            self._cpu.mem_map(start, size, uc.UC_PROT_READ | uc.UC_PROT_WRITE)
        self._cpu.mem_write(STACK_TOP - STACK_SIZE, PAINT * STACK_SIZE)
        for section in stored:
            self._cpu.mem_write(section["sh_addr"], section.data())
        vectors = np.frombuffer(self._cpu.mem_read(FLASH, 3 * self._word.itemsize), self._word)
        self._reset, self._run, self._state = vectors.tolist()

        table = next(elf.iter_sections("SHT_SYMTAB")).iter_symbols()  # type: ignore[attr-defined]
        symbols = [s for s in table if s["st_info"]["type"] in ("STT_FUNC", "STT_OBJECT")]
        symbols = [s for s in symbols if s["st_shndx"] != "SHN_UNDEF"]
        self.symbols = {s.name for s in symbols}
        # Of a function's aliases, the shortest is the one that people know.
        symbols.sort(key=lambda s: -len(s.name))
        self._names = {s["st_value"]: s.name for s in symbols if s["st_info"]["type"] == "STT_FUNC"}
        self._starts = sorted(self._names)
        # A caller's state may start as anything, so a reset that misses a part of it should show.
        size = max(s["st_size"] for s in symbols if s["st_value"] == self._state)
        self._cpu.mem_write(self._state, PAINT * size)

    @property
    def ram(self) -> int:
        """Bytes of static data and of the deepest stack written so far, without inputs and outputs."""
        return self._static + len(self._cpu.mem_read(STACK_TOP - STACK_SIZE, STACK_SIZE).lstrip(PAINT))

    def reset(self) -> None:
        self._call(self._reset, [self._state])

    def __call__(self, *inputs: ArrayLike) -> list[np.ndarray]:
        """Carries the state over whole steps of raw values, and gives each output as [steps, size]."""
        arrays, steps = self._checked(inputs)
        sizes = [steps * port.size * port.dtype.itemsize for port in self.outputs]
        given = [self._place(i, array.tobytes(), uc.UC_PROT_READ) for i, array in enumerate(arrays)]
        writable = uc.UC_PROT_READ | uc.UC_PROT_WRITE
        taken = [self._place(i, PAINT * size, writable) for i, size in enumerate(sizes, len(given))]
        if status := self._call(self._run, [self._state, *given, *taken, steps]):
            raise RuntimeError(f"The model returned the status {status}.")
        return [
            np.frombuffer(self._cpu.mem_read(address, size), port.dtype).reshape(steps, port.size)
            for address, size, port in zip(taken, sizes, self.outputs, strict=True)
        ]

    def instructions(self, *inputs: ArrayLike) -> float:
        """Instructions a step. Like a call, this advances the state."""
        return self._count(inputs).total() / self._checked(inputs)[1]

    def profile(self, *inputs: ArrayLike) -> dict[str, float]:
        """Instructions a step by function, without its callees, the largest first."""
        steps = self._checked(inputs)[1]
        return {name: count / steps for name, count in self._count(inputs).most_common()}

    def _count(self, inputs: Sequence[ArrayLike]) -> Counter[str]:
        # Unicorn's hook on instructions misses those that an IT block skips, which a core still issues.
        blocks: Counter[tuple[int, int]] = Counter()

        def enter(cpu: uc.Uc, address: int, size: int, _: None) -> None:
            blocks[address, size] += 1

        hook = self._cpu.hook_add(uc.UC_HOOK_BLOCK, enter)
        self._cpu.ctl_remove_cache(FLASH, FLASH + self._code)  # Code translated earlier has no hook.
        try:
            self(*inputs)
        finally:
            self._cpu.hook_del(hook)
            self._cpu.ctl_remove_cache(FLASH, FLASH + self._code)
        counts: Counter[str] = Counter()
        for (address, size), times in blocks.items():
            code, at = self._cpu.mem_read(address, size), 0
            while at < size:
                name, thumb = self._function(address + at)
                counts[name] += times
                at += 2 if thumb and code[at + 1] < 0xE8 else 4
        return counts

    def _function(self, address: int) -> tuple[str, bool]:
        """The name of the function at an address, and whether it is Thumb code."""
        if not self._starts[0] & ~1 <= address < FLASH + self._code:
            return hex(address), False
        start = self._starts[bisect.bisect(self._starts, address | 1) - 1]
        return self._names[start], bool(start & 1)

    def _checked(self, inputs: Sequence[ArrayLike]) -> tuple[list[np.ndarray], int]:
        if len(inputs) != len(self.inputs):
            raise ValueError(f"The model takes {len(self.inputs)} inputs, not {len(inputs)}.")
        arrays = [np.asarray(values) for values in inputs]
        steps = arrays[0].size // self.inputs[0].size
        for i, (array, port) in enumerate(zip(arrays, self.inputs, strict=True)):
            if not steps or array.size != steps * port.size:
                raise ValueError(f"Input {i} has {array.size} values, not {steps or 1} steps of {port.size}.")
            if port.dtype.kind != "f" and (
                array.dtype.kind == "f" or (array.astype(port.dtype) != array).any()
            ):
                raise ValueError(f"Input {i} takes integers that fit {port.dtype}, in units of {port.scale}.")
            arrays[i] = array.astype(port.dtype)
        return arrays, steps

    def _place(self, index: int, data: bytes, rights: int) -> int:
        """Ends each buffer where mapped memory ends, so that an overrun faults."""
        end, size = BUFFERS + (index + 1) * BUFFER_SIZE, _pages(len(data))
        if size >= BUFFER_SIZE:
            raise ValueError(f"{len(data)} bytes are too many for one buffer. Pass fewer steps a call.")
        if size > (old := self._mapped.get(index, 0)):
            if old:
                self._cpu.mem_unmap(end - old, old)
            self._cpu.mem_map(end - size, size, rights)
            self._mapped[index] = size
        self._cpu.mem_write(end - len(data), data)
        return end - len(data)

    def _call(self, function: int, arguments: list[int]) -> int:
        cpu = self._cpu
        if self._narrow:
            first, count, sp, lr, pc = (
                arm.UC_ARM_REG_R0,
                4,
                arm.UC_ARM_REG_SP,
                arm.UC_ARM_REG_LR,
                arm.UC_ARM_REG_PC,
            )
        else:
            first, count = a64.UC_ARM64_REG_X0, 8
            sp, lr, pc = a64.UC_ARM64_REG_SP, a64.UC_ARM64_REG_LR, a64.UC_ARM64_REG_PC
        for i, value in enumerate(arguments[:count]):
            cpu.reg_write(first + i, value)
        stacked = np.array(arguments[count:], self._word).tobytes()
        top = (STACK_TOP - len(stacked)) & -2 * self._word.itemsize
        cpu.mem_write(top, stacked)
        cpu.reg_write(sp, top)
        cpu.reg_write(lr, FLASH | self._narrow)  # No code lies there, only the vectors.
        # Unicorn's own timeout polls, which takes much of a second core.
        watchdog = threading.Timer(self.timeout, cpu.emu_stop)
        watchdog.start()
        try:
            cpu.emu_start(function, FLASH)
        except uc.UcError as error:
            raise RuntimeError(f"A fault in {self._function(cpu.reg_read(pc))[0]}: {error}") from None
        finally:
            watchdog.cancel()
            watchdog.join()
        if cpu.reg_read(pc) != FLASH:
            raise RuntimeError(f"Still in {self._function(cpu.reg_read(pc))[0]} after {self.timeout} s.")
        return (cpu.reg_read(first) + 2**31) % 2**32 - 2**31


def _pages(size: int) -> int:
    return max(1, -(-size // PAGE)) * PAGE


def _ports(header: str, prefix: str, kind: str) -> list[Port]:
    macros = dict(re.findall(rf"^#define {prefix.upper()}_{kind.upper()}_(\w+) +(\S+)", header, re.M))
    types = {i: name for name, i in re.findall(rf"^typedef (\w+) {prefix}_{kind}_(\d+)_t;", header, re.M)}
    return [
        Port(
            np.dtype("float32" if types[i] == "float" else types[i].removesuffix("_t")),
            int(macros[f"{i}_SIZE"]),
            float(macros[f"{i}_SCALE"].removesuffix("f")),
        )
        for i in map(str, range(int(macros["COUNT"])))
    ]


def _command(core: str, compiler: str | None) -> list[str]:
    if core not in CORES:
        raise ValueError(f"`core` is one of {', '.join(CORES)}, not {core!r}.")
    _, target, cpu, floats = CORES[core]
    if compiler == "gcc" and floats:
        return ["arm-none-eabi-gcc", f"-mcpu={core}", "-mthumb", *floats.split(), "-nostartfiles"]
    if compiler is not None:
        raise ValueError(f'`compiler` is None, or "gcc" for a 32-bit core, not {compiler!r} for the {core}.')
    # Left alone, Zig keeps a frame pointer, calls memcpy even for four bytes, and strips symbols at -Os.
    plain = "-fomit-frame-pointer -fhosted -g -fno-sanitize=all -fno-unwind-tables -fno-stack-protector"
    return [sys.executable, "-m", "ziglang", "cc", "-target", target, f"-mcpu={cpu}", *plain.split()]


def _start(core: str) -> uc.Uc:
    # UC_MODE_MCLASS would put a Cortex-M33 in the place of the model asked for.
    wide = core == "cortex-a53"
    cpu = uc.Uc(uc.UC_ARCH_ARM64, uc.UC_MODE_ARM) if wide else uc.Uc(uc.UC_ARCH_ARM, uc.UC_MODE_THUMB)
    cpu.ctl_set_cpu_model(CORES[core][0])
    if core == "cortex-a7":
        cpu.reg_write(arm.UC_ARM_REG_FPEXC, 1 << 30)  # The FPU starts switched off.
    return cpu
