from typing import Any

from kseq.base.arguments import register
from kseq.cells.activated import ActivatedCell
from kseq.cells.cell import State
from kseq.cells.gate import Gate


@register
class GRUCell(ActivatedCell):
    """The gated recurrent unit (Cho et al., 2014).

        Γu = σ(W_u[c, x] + b_u)
        Γr = σ(W_r[c, x] + b_r)
        c̃  = tanh(W_c[Γr * c, x] + b_c)
        c' = Γu * c̃ + (1 − Γu) * c

    The update gate weighs the new candidate; in Keras and PyTorch it weighs the old state. With
    `reset_after=True` the reset follows the product, as in their default form:

        c̃  = tanh(Γr * (W_cc c + b_rec_c) + W_cx x + b_c)

    Each W has shape (units, units + features), and W_c is [W_cc, W_cx].
    """

    gates = ("u", "r", "c")
    retention_gates = {"u": -1}

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        *,
        reset_after: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, recurrent_activation, **kwargs)
        self.reset_after = reset_after

    def step(self, gate: Gate, state: State) -> State:
        (hidden,) = state
        update = gate("u", hidden, self.recurrent_activation)
        reset = gate("r", hidden, self.recurrent_activation)
        if self.reset_after:
            total = reset * gate.recurrent("c", hidden, bias=True) + gate.input("c")
            candidate = gate.record("c", self.activation(total))
        else:
            candidate = gate("c", reset * hidden, self.activation)
        return (update * candidate + (1 - update) * hidden,)
