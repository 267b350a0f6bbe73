"""Runs the PTX that kseq generates on the CPU, so that the GPU kernel is tested where there is no GPU.

It follows NVIDIA's PTX manual, one block at a time. It also fails on what a GPU would let pass in silence: an
access outside a tensor, shared memory that was never written, and a read and a write of one word with
no barrier between them.
"""

import re
import struct

import numpy as np

TYPES = {"f": np.float32, "r": np.int64, "d": np.int64, "p": bool}
TENSOR_SPACING = 1 << 40

OPERATIONS = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: np.float64(a) * b + c,
    "div.u32": np.floor_divide,
    "div.full": np.divide,
    "rem": np.remainder,
    "min": np.fmin,
    "max": np.fmax,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "sqrt": np.sqrt,
    "rcp": lambda a: 1 / a,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "cvt.rmi": np.floor,
    "cvt.rni": np.rint,
    "selp": lambda a, b, condition: np.where(condition, a, b),
    "setp.lt": np.less,
    "setp.le": np.less_equal,
    "setp.gt": np.greater,
    "setp.eq": np.equal,
    "setp.neu": np.not_equal,
    "shfl": lambda a, distance, *_: a[np.arange(len(a)) ^ distance],
}


def launch(config, inputs, shapes):
    """The outputs of XLA's custom call with this configuration."""
    sizes = {key: int(value) for key, value in re.findall(r"(\w+) = (\d+)", config)}
    ptx = re.search(r'kernel_data = "(.*)"', config)[1].encode().decode("unicode_escape")
    outputs = [np.full(shape, np.nan, "float32") for shape in shapes]
    tensors = [np.asarray(tensor).reshape(-1) for tensor in (*inputs, *outputs)]
    assert ptx.count(".param .u64") == len(tensors)
    program = _parse(ptx)
    for y, x in np.ndindex(sizes["grid_y"], sizes["grid_x"]):
        special = {"%ctaid.x": x, "%ctaid.y": y, "%nctaid.x": sizes["grid_x"], "room": 0}
        with np.errstate(all="ignore"):
            Block(tensors, sizes["block_x"], sizes["shared_mem_bytes"], special).run(program)
    return outputs


def _parse(ptx):
    program = []
    for line in ptx[ptx.index("{") + 2 : ptx.index("ret;")].splitlines():
        if not line.startswith("."):
            guard, name, operands = re.fullmatch(r"(?:@(\S+) )?([\w.]+):?(?: (.*);)?", line).groups()
            program.append((guard, name, re.findall(r"\{.*?\}|[^, ]+", operands or "")))
    return program


class Block:
    def __init__(self, tensors, threads, shared_bytes, special):
        self.tensors, self.threads = tensors, np.arange(threads)
        self.registers = special | {"%tid.x": self.threads}
        self.shared = np.zeros(shared_bytes // 4, "float32")
        self.written, self.fresh_writes, self.fresh_reads = np.zeros((3, len(self.shared)), bool)

    def run(self, program):
        labels = {name: index for index, (_, name, operands) in enumerate(program) if not operands}
        active, waiting, index = np.ones(len(self.threads), bool), {}, 0
        while index < len(program):
            guard, name, operands = program[index]
            on = active & (self.read(guard.lstrip("!")) ^ (guard[0] == "!")) if guard else active
            if not operands:
                active = active | waiting.pop(name, False)
            elif name == "bra" and labels[operands[0]] < index:
                assert not on.any() or on.all(), "The threads of a block disagree about a loop."
                index = labels[operands[0]] if on.any() else index
            elif name == "bra":
                waiting[operands[0]], active = on, active & ~on
                index = index if active.any() else labels[operands[0]] - 1
            elif name == "bar.sync":
                assert active.all(), "Only some threads reach a barrier."
                self.fresh_writes[:] = self.fresh_reads[:] = False
            elif on.any():
                self.execute(name, operands, on)
            index += 1

    def execute(self, name, operands, on):
        parts = name.split(".")
        if name == "ld.param.u64":
            self.assign(operands[0], (int(operands[1][2:-1]) + 1) * TENSOR_SPACING, on)
        elif parts[0] == "prefetch":
            self.locate("global", operands[0], 1, on)
        elif parts[0] in ("ld", "st"):
            values, address = operands if parts[0] == "ld" else operands[::-1]
            values = values.strip("{}").split(", ")
            memory, words = self.locate(parts[1], address, len(values), on)
            for offset, value in enumerate(values):
                if parts[1] == "shared":
                    self.note(words + offset, parts[0] == "st")
                if parts[0] == "st":
                    memory[words + offset] = np.broadcast_to(self.read(value), on.shape)[on]
                else:
                    self.registers[value] = np.array(self.current(value))
                    self.registers[value][on] = memory[words + offset]
        else:
            function = OPERATIONS.get(".".join(parts[:2])) or OPERATIONS[parts[0]]
            self.assign(operands[0], function(*map(self.read, operands[1:])), on)

    def locate(self, space, address, count, on):
        register, offset = address[1:-1].split("+")
        places, memory = self.registers[register][on] + int(offset), self.shared
        if space == "global":
            number = places[0] // TENSOR_SPACING
            places, memory = places - number * TENSOR_SPACING, self.tensors[number - 1]
        assert not (places % (4 * count)).any(), "Misaligned access."
        assert places.min() >= 0 and places.max() // 4 + count <= len(memory), f"Outside {space} memory."
        return memory, places // 4

    def note(self, words, is_store):
        if is_store:
            assert not self.fresh_reads[words].any(), "Writes a word that was read since the last barrier."
            self.fresh_writes[words] = self.written[words] = True
        else:
            assert self.written[words].all(), "Reads shared memory that was never written."
            assert not self.fresh_writes[words].any(), "Reads a word that was written since the last barrier."
            self.fresh_reads[words] = True

    def read(self, operand):
        if operand.startswith("0f"):
            return np.float32(struct.unpack(">f", bytes.fromhex(operand[2:]))[0])
        return int(operand) if operand.lstrip("-").isdigit() else self.registers[operand]

    def current(self, register):
        unset = np.full(len(self.threads), np.nan if register[1] == "f" else 0, TYPES[register[1]])
        return self.registers.get(register, unset)

    def assign(self, register, value, on):
        self.registers[register] = np.where(on, value, self.current(register)).astype(TYPES[register[1]])
