from typing import Any

from keras import ops

from kseq.base.arguments import positive_integer, register
from kseq.base.trees import Shape
from kseq.cells.cell import State
from kseq.cells.gate import Gate
from kseq.cells.lstm import LSTMCell


@register
class ProjectedLSTMCell(LSTMCell):
    """An LSTM whose output is projected to fewer numbers (Sak, Senior and Beaufays, 2014).

        a' = P (Γo * tanh(c'))

    The other equations are the LSTM's. `hidden` is `projection` wide, half of `units` by default, and
    `memory` is `units` wide. `projection_kernel` is Pᵀ, of shape (units, projection).
    """

    def __init__(self, units: int, projection: int | None = None, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.projection = positive_integer("projection", -(-units // 2) if projection is None else projection)
        self.state_sizes = {"hidden": self.projection}

    def build(self, input_shape: Shape) -> None:
        self.projection_kernel = self.add_weight(
            name="projection_kernel",
            shape=(self.units, self.projection),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )

    def step(self, gate: Gate, state: State) -> State:
        hidden, memory = super().step(gate, state)
        return ops.matmul(hidden, self.projection_kernel), memory
