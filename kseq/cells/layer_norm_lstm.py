from collections.abc import Callable
from typing import Any

from keras import ops

from kseq.base.arguments import register
from kseq.base.trees import Shape, Tensor
from kseq.cells.cell import State
from kseq.cells.gate import Gate
from kseq.cells.lstm import LSTMCell


@register
class LayerNormLSTMCell(LSTMCell):
    """An LSTM with layer normalization (Ba, Kiros and Hinton, 2016).

        LN(z) = (z − mean(z)) / sqrt(var(z) + epsilon)
        [zu, zf, zo, zc] = recurrent_gain * LN(W_a a) + input_gain * LN(W_x x + b) + shift
        c' = σ(zu) * tanh(zc) + σ(zf) * c
        a' = σ(zo) * tanh(memory_gain * LN(c') + memory_shift)

    W_a and W_x are the state's and the input's columns of all four gates, which are normalized together.
    `shift` is the sum of the paper's three biases, and is what `unit_forget_bias`, `chrono` and
    `gate_bias_initializers` set. b lets the cell see the size of its input; the paper has b = 0, as
    `use_bias=False` does.
    """

    def __init__(self, units: int, *args: Any, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(units, *args, **kwargs)
        self.epsilon = epsilon

    def bias_starts(self) -> dict[str, Callable[..., Tensor]]:
        return {}

    def build(self, input_shape: Shape) -> None:
        starts, wide = super().bias_starts(), (4 * self.units,)

        def shifts(shape: Shape, dtype: str) -> Tensor:
            return ops.concatenate([starts.get(g, ops.zeros)((self.units,), dtype=dtype) for g in self.gates])

        self.recurrent_gain = self.add_weight(wide, "ones", name="recurrent_gain")
        self.input_gain = self.add_weight(wide, "ones", name="input_gain")
        self.shift = self.add_weight(wide, shifts, name="shift")
        self.memory_gain = self.add_weight((self.units,), "ones", name="memory_gain")
        self.memory_shift = self.add_weight((self.units,), "zeros", name="memory_shift")

    def normalize(self, z: Tensor) -> Tensor:
        centred = z - ops.mean(z, axis=-1, keepdims=True)
        return centred * ops.rsqrt(ops.mean(centred * centred, axis=-1, keepdims=True) + self.epsilon)

    def step(self, gate: Gate, state: State) -> State:
        hidden, memory = state
        from_state = self.normalize(ops.concatenate([gate.recurrent(g, hidden) for g in self.gates], axis=-1))
        from_input = self.normalize(ops.concatenate([gate.input(g) for g in self.gates], axis=-1))
        total = from_state * self.recurrent_gain + from_input * self.input_gain + self.shift
        zu, zf, zo, zc = ops.split(total, 4, axis=-1)
        update = gate.record("u", self.recurrent_activation(zu))
        forget = gate.record("f", self.recurrent_activation(zf))
        output = gate.record("o", self.recurrent_activation(zo))
        candidate = gate.record("c", self.activation(zc))
        memory = update * candidate + forget * memory
        return output * self.activation(self.normalize(memory) * self.memory_gain + self.memory_shift), memory
