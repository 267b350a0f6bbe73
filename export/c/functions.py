"""The function that is printed for a stage, and the pointers that it is called with."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from kseq.export.c.arithmetic import Arithmetic
from kseq.export.c.graph import CNode, View
from kseq.export.c.text import ConstantPool
from kseq.export.headers import c_type


@dataclasses.dataclass
class CFunction:
    """A buffer is a parameter, so the steps of a window share their code.

    Attributes:
        aliases: The nodes that are stored in a state.
        stack: The bytes of its arrays, in the form for a microcontroller.
    """

    arithmetic: Arithmetic
    constants: ConstantPool
    aliases: Mapping[CNode, View]
    pointers: dict[tuple[CNode, int], bool] = dataclasses.field(default_factory=dict)  # Whether it is written
    extras: list[str] = dataclasses.field(default_factory=list)
    lines: list[str] = dataclasses.field(default_factory=list)
    stack: int = 0

    def buffer(self, node: CNode) -> CNode:
        return self.aliases[node].node if node in self.aliases else node

    def pointer(self, view: View, is_written: bool = False) -> str:
        alias = self.aliases.get(view.node)
        key = (alias.node, alias.offset + view.offset) if alias else (view.node, view.offset)
        self.pointers[key] = self.pointers.get(key, False) or is_written
        return f"p{list(self.pointers).index(key)}"

    @property
    def parameters(self) -> list[str]:
        return [
            f"{'const ' * (not is_written)}{c_type(self.stored_as(node))} *p{index}"
            for index, ((node, _), is_written) in enumerate(self.pointers.items())
        ] + self.extras

    def stored_as(self, node: CNode) -> np.dtype:
        return self.arithmetic.stored_as(node)
