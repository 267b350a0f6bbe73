"""The array of integers through which a kernel's functions get their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from kseq.engine.cpu.code import Code, Int, Words


class Invocation(NamedTuple):
    batch: Int
    steps: Int
    threads: Int
    workspace: Int
    arguments: Sequence[Int]  # The address of each tensor's data

    def to_memory(self, code: Code) -> Int:
        values = [*self[:-1], *self.arguments]
        words = code.array(len(values))
        for index, value in enumerate(values):
            words[index] = value
        return words.address

    @classmethod
    def from_memory(cls, address: Int, arguments: int) -> "Invocation":
        words, scalars = Words(address), len(cls._fields) - 1
        return cls._make(
            [*(words[i] for i in range(scalars)), [words[scalars + i] for i in range(arguments)]]
        )
