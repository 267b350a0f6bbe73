from kseq.base.arguments import register
from kseq.cells.activated import ActivatedCell
from kseq.cells.cell import State
from kseq.cells.gate import Gate


@register
class SimplifiedGRUCell(ActivatedCell):
    """A GRU with no reset gate.

        Γu = σ(W_u[c, x] + b_u)
        c̃  = tanh(W_c[c, x] + b_c)
        c' = Γu * c̃ + (1 − Γu) * c

    The update gate weighs the new candidate. Each W has shape (units, units + features).
    """

    gates = ("u", "c")
    retention_gates = {"u": -1}

    def step(self, gate: Gate, state: State) -> State:
        (hidden,) = state
        update = gate("u", hidden, self.recurrent_activation)
        candidate = gate("c", hidden, self.activation)
        return (update * candidate + (1 - update) * hidden,)
