"""The kernels of a process, which native code finds by a key, and compiles when it first needs one.

A graph holds only the key: a hash of the recipe, the same in every process. So a kernel that a graph prunes
costs nothing, and the machine code of one whose cell is gone can be freed, since it would be compiled again.
"""

import ctypes
import hashlib
import json
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from kseq.base.trees import Tensor
from kseq.engine.cpu import processor
from kseq.engine.cpu.code import I32, WORD, Code, Int, Number, Words, c_function
from kseq.engine.cpu.kernel import CpuKernel
from kseq.engine.cpu.plan import Recipe
from kseq.engine.kernels import Form
from kseq.program import nodes

SPARE = 32  # How many kernels are kept that no live cell uses
FAILURE = "kseq could not compile its kernel, or the graph that calls it was traced in another process."

_BUCKETS = 256
_KEY, _NEXT, _USERS, _ADDRESS = range(4)  # The words of a slot


class CpuCall:
    """One kernel, whose machine code stays while this does. A backend's subclass runs it."""

    table: "KernelTable"

    def __init__(self, recipe: Recipe, threads: int) -> None:
        self.plan, self.cpu, self.threads = recipe.plan(), processor.current(), threads
        self.key = self.table.add(self, [nodes.listing(recipe.program), *recipe[1:], self.cpu, threads])

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Tensors come and go in the order of the plan's arguments."""
        raise NotImplementedError


class KernelTable:
    """`write_entry(code, kernel)` writes the function by which a backend runs a kernel, of one argument."""

    def __init__(self, write_entry: Callable[[Code, CpuKernel], None]) -> None:
        self._write_entry, self._lock = write_entry, threading.Lock()
        self._buckets = (ctypes.c_int64 * _BUCKETS)()
        self._slots: dict[int, tuple[Any, bytes]] = {}  # With the recipe, in about a kilobyte
        self._calls: weakref.WeakKeyDictionary[CpuCall, int] = weakref.WeakKeyDictionary()
        self.libraries: dict[int, processor.Library] = {}  # The oldest first
        self._loader = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self._load_into_slot)

    def add(self, call: CpuCall, description: Any) -> int:
        text = json.dumps(description).encode()
        key = int.from_bytes(hashlib.sha256(text).digest()[:8]) >> 1
        with self._lock:
            self._calls[call] = key
            if key not in self._slots:
                slot = (ctypes.c_int64 * 4)(key, self._buckets[key % _BUCKETS])
                self._slots[key] = slot, zlib.compress(text)
                self._buckets[key % _BUCKETS] = ctypes.addressof(slot)
        return key

    def recipe(self, key: int) -> tuple[Recipe, processor.Cpu, int]:
        listing, form, save, wanted, cpu, threads = json.loads(zlib.decompress(self._slots[key][1]))
        return Recipe(nodes.from_listing(*listing), Form(*form), save, wanted), processor.Cpu(*cpu), threads

    def write_call(self, code: Code, key: Int, argument: Int, fail: Callable[[], Number]) -> None:
        """Ends a function with the result of a kernel's entry, or with that of `fail`."""
        place = code.variable(code.load(ctypes.addressof(self._buckets) + key % _BUCKETS * WORD))
        with code.loop(0, 1 << 62):
            with code.when(place.get().equals(0)):
                code.finish(fail())
            slot = Words(place.get())
            with code.when(slot[_KEY].equals(key)):
                slot.atomic("add", _USERS, 1)
                address = code.variable(slot.atomic("add", _ADDRESS, 0))
                with code.when(address.get().equals(0)):
                    address.add(self._write_load(code, slot))
                with code.when(address.get().differs(0)):
                    result = code.call(address.get(), argument)
                    slot.atomic("add", _USERS, -1)
                    code.finish(result)
                slot.atomic("add", _USERS, -1)
            place.add(slot[_NEXT] - slot.address)
        code.finish()

    def _write_load(self, code: Code, slot: Words) -> Int:
        """Compiles on a new thread: on the main one, Ctrl-C would be raised into native code."""
        thread, address, state = code.array(1), code.array(1), code.variable(0)
        loader, address[0] = ctypes.cast(self._loader, ctypes.c_void_p).value or 0, 0
        with code.when(code.call(c_function("PyGILState_Check"), result=I32).differs(0)):
            state.add(code.call(c_function("PyEval_SaveThread")))
        error = code.call(c_function("pthread_create"), thread.address, 0, loader, slot.address, result=I32)
        with code.when(error.equals(0)):
            code.call(c_function("pthread_join"), thread[0], address.address)
        with code.when(state.get().differs(0)):
            code.call(c_function("PyEval_RestoreThread"), state.get())
        return address[0]

    def _load_into_slot(self, slot: int) -> int:
        try:
            return self.load(ctypes.c_int64.from_address(slot).value)
        except Exception:  # Nothing may unwind into native code.
            traceback.print_exc()
            return 0

    def load(self, key: int) -> int:
        with self._lock:
            if key not in self.libraries:
                self._free_spare()
                (recipe, cpu, threads), module = self.recipe(key), ir.Module()
                self._write_entry(Code(module, "entry", 1), CpuKernel(module, recipe.plan(), cpu, threads))
                self.libraries[key] = processor.Library(module, cpu)
            self._slots[key][0][_ADDRESS] = address = self.libraries[key].address("entry")
            return address

    def _free_spare(self) -> None:
        used = set(self._calls.values())
        for key in [key for key in self.libraries if key not in used][:-SPARE]:
            slot = self._slots[key][0]
            slot[_ADDRESS] = 0
            with threading.Lock():  # A fence: whoever comes after this finds no address.
                if not slot[_USERS]:
                    self.libraries.pop(key).close()
