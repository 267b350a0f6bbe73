from typing import Any

from keras import ops

from kseq.base import arguments
from kseq.cells.cell import Cell, State
from kseq.cells.gate import Gate
from kseq.cells.wrapper import Wrapper


@arguments.register
class Zoneout(Wrapper):
    """Zoneout (Krueger et al., 2017): each unit of each state keeps its old value with probability `rate`.

        s' = d * s + (1 − d) * step(s),    d ~ Bernoulli(rate)

    Outside training, d is its mean, `rate`.
    """

    def __init__(self, cell: Cell, rate: float = 0.1, **kwargs: Any) -> None:
        super().__init__(cell, **kwargs)
        self.rate = arguments.rate("rate", rate, allow_one=True)

    def step(self, gate: Gate, state: State) -> State:
        new_state = self.cell.step(gate, state)
        if not gate.training:
            return tuple(
                self.rate * old + (1 - self.rate) * new for old, new in zip(state, new_state, strict=True)
            )
        return tuple(
            ops.where(gate.noise(f"{self.name}/{name}", old.shape[-1]) < self.rate, old, new)
            for name, old, new in zip(self.state_names, state, new_state, strict=True)
        )
