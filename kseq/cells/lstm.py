from collections.abc import Callable
from typing import Any

from keras import ops

from kseq.base.arguments import register
from kseq.base.trees import Tensor
from kseq.cells.activated import ActivatedCell
from kseq.cells.cell import State
from kseq.cells.gate import Gate


@register
class LSTMCell(ActivatedCell):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997; Gers et al., 2000).

        Γu = σ(W_u[a, x] + b_u)
        Γf = σ(W_f[a, x] + b_f)
        Γo = σ(W_o[a, x] + b_o)
        c̃  = tanh(W_c[a, x] + b_c)
        c' = Γu * c̃ + Γf * c
        a' = Γo * tanh(c')

    The states are `hidden` (a) and `memory` (c). Each W has shape (units, units + features).
    `unit_forget_bias` starts b_f at 1.
    """

    gates = ("u", "f", "o", "c")
    state_names = ("hidden", "memory")
    retention_gates = {"f": 1, "u": -1}

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        *,
        unit_forget_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, recurrent_activation, **kwargs)
        self.unit_forget_bias = unit_forget_bias

    def bias_starts(self) -> dict[str, Callable[..., Tensor]]:
        return ({"f": ops.ones} if self.unit_forget_bias else {}) | super().bias_starts()

    def step(self, gate: Gate, state: State) -> State:
        hidden, memory = state
        update = gate("u", hidden, self.recurrent_activation)
        forget = gate("f", hidden, self.recurrent_activation)
        output = gate("o", hidden, self.recurrent_activation)
        candidate = gate("c", hidden, self.activation)
        memory = update * candidate + forget * memory
        return output * self.activation(memory), memory
