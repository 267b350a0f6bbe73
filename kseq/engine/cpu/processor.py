"""The processor that code is generated for, and the step from LLVM IR to machine code."""

import functools
import os
import threading
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

# The x86-64 levels that KSEQ_CPU may name, with the features of each that matter here.
_LEVELS = {"x86-64": (), "x86-64-v3": ("avx", "avx2", "fma"), "x86-64-v4": ("avx", "avx2", "fma", "avx512f")}

_lock = threading.Lock()


class Cpu(NamedTuple):
    name: str
    features: str
    lanes: int  # Floats in a vector register
    tile_rows: int  # A tile of a product is held in registers: this many rows,
    tile_vectors: int  # of this many vectors each.


def current() -> Cpu:
    """The host, or the older x86-64 level that the environment variable KSEQ_CPU names."""
    return _cpu(os.environ.get("KSEQ_CPU", ""))


@functools.cache
def _cpu(level: str) -> Cpu:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = llvm.get_host_cpu_features()
    name, features, has = llvm.get_host_cpu_name(), host.flatten(), {f for f in host if host[f]}
    if level:
        usable = [name for name, needs in _LEVELS.items() if has.issuperset(("sse2", *needs))]
        if level not in usable:
            raise ValueError(
                f"KSEQ_CPU must be unset or, on this processor, one of {usable}. It is {level!r}."
            )
        name, features, has = level, "", {"sse2", *_LEVELS[level]}
    lanes = 16 if "avx512f" in has else 8 if "avx" in has else 4
    if "avx512f" in has or "sse2" not in has:  # 32 vector registers
        return Cpu(name, features, lanes, 6, 4)
    return Cpu(name, features, lanes, 6 if "fma" in has else 4, 2)


class Library:
    """A compiled module. Its machine code lives until it is closed."""

    def __init__(self, module: ir.Module, cpu: Cpu) -> None:
        with _lock:
            triple = llvm.get_process_triple()
            target = llvm.Target.from_triple(triple)
            machine = target.create_target_machine(cpu.name, cpu.features, 2, jit=True)
            self._context = llvm.create_context()  # The global one would keep every constant for ever.
            parsed = llvm.parse_assembly(str(module), self._context)
            parsed.triple, parsed.data_layout = triple, str(machine.target_data)
            parsed.verify()
            # The code is vectorised and tiled as written, so it needs only a few passes.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
            self._engine: Any = llvm.create_mcjit_compiler(parsed, machine)
            self._engine.finalize_object()

    def close(self) -> None:
        with _lock:
            self._engine.close()
            self._context.close()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
