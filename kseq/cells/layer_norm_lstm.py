from typing import Any

from keras import ops

from kseq.arguments import Shape, Tensor, register
from kseq.cells.cell import State
from kseq.cells.gate import Gate
from kseq.cells.lstm import LSTMCell


@register
class LayerNormLSTMCell(LSTMCell):
    """An LSTM with layer normalization (Ba, Kiros and Hinton, 2016), applied gate by gate.

        LN_k(z) = gain_k * (z − mean(z)) / sqrt(var(z) + epsilon) + shift_k
        Γk = σ(LN_k(W_k[a, x] + b_k))    for k in u, f, o
        c̃  = tanh(LN_c(W_c[a, x] + b_c))
        c' = Γu * c̃ + Γf * c
        a' = Γo * tanh(LN_memory(c'))

    `gain` and `shift` have shape (5, units), with rows u, f, o, c and memory. Normalizing removes a
    constant bias, so `unit_forget_bias` and `gate_bias_initializers` set the shifts.
    """

    def __init__(self, units: int, *args: Any, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(units, *args, **kwargs)
        self.epsilon = epsilon
        self.shift_initializers, self.gate_bias_initializers = self.gate_bias_initializers, {}

    def build(self, input_shape: Shape) -> None:
        def shifts(shape: Shape, dtype: str) -> Tensor:
            rows = [self.shift_initializers.get(name, ops.zeros) for name in (*self.gates, "memory")]
            return ops.stack([row((self.units,), dtype=dtype) for row in rows])

        self.gain = self.add_weight(name="gain", shape=(5, self.units), initializer="ones")
        self.shift = self.add_weight(name="shift", shape=(5, self.units), initializer=shifts)

    def normalize(self, row: int, z: Tensor) -> Tensor:
        centred = z - ops.mean(z, axis=-1, keepdims=True)
        variance = ops.mean(centred * centred, axis=-1, keepdims=True)
        return centred * ops.rsqrt(variance + self.epsilon) * self.gain[row] + self.shift[row]

    def step(self, gate: Gate, state: State) -> State:
        hidden, memory = state
        update = gate("u", hidden, lambda z: self.recurrent_activation(self.normalize(0, z)))
        forget = gate("f", hidden, lambda z: self.recurrent_activation(self.normalize(1, z)))
        output = gate("o", hidden, lambda z: self.recurrent_activation(self.normalize(2, z)))
        candidate = gate("c", hidden, lambda z: self.activation(self.normalize(3, z)))
        memory = update * candidate + forget * memory
        return output * self.activation(self.normalize(4, memory)), memory
