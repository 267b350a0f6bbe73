"""The array of integers through which a kernel's functions get their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from kseq.engine.cpu.code import Code, Int, Words


class Invocation(NamedTuple):
    batch: Int
    steps: Int
    threads: Int
    workspace: Int
    addresses: dict[str, Int]  # Of each argument's data

    def to_memory(self, code: Code) -> Int:
        values = [*self[:-1], *self.addresses.values()]
        words = code.array(len(values))
        for index, value in enumerate(values):
            words[index] = value
        return words.address

    @classmethod
    def from_memory(cls, address: Int, names: Sequence[str]) -> "Invocation":
        words, scalars = Words(address), len(cls._fields) - 1
        addresses = {name: words[index] for index, name in enumerate(names, scalars)}
        return cls._make([*(words[index] for index in range(scalars)), addresses])
