from keras import ops

from kseq.base.arguments import register
from kseq.cells.cell import Cell, State
from kseq.cells.gate import Gate


@register
class MinGRUCell(Cell):
    """The minimal GRU (Feng et al., 2024), whose gates see the input alone.

        Γu = σ(W_u x + b_u)
        c̃  = W_c x + b_c
        c' = Γu * c̃ + (1 − Γu) * c

    Each W has shape (units, features).
    """

    gates = ("u", "c")
    retention_gates = {"u": -1}

    def step(self, gate: Gate, state: State) -> State:
        (hidden,) = state
        update = gate.record("u", ops.sigmoid(gate.input("u")))
        candidate = gate.record("c", gate.input("c"))
        return (update * candidate + (1 - update) * hidden,)
