from kseq.base.arguments import register
from kseq.base.trees import Shape
from kseq.cells.cell import State
from kseq.cells.gate import Gate
from kseq.cells.lstm import LSTMCell


@register
class PeepholeLSTMCell(LSTMCell):
    """An LSTM whose gates see the memory (Gers and Schmidhuber, 2000), in the form of Graves (2013).

        Γu = σ(W_u[a, x] + p_u * c + b_u)
        Γf = σ(W_f[a, x] + p_f * c + b_f)
        c̃  = tanh(W_c[a, x] + b_c)
        c' = Γu * c̃ + Γf * c
        Γo = σ(W_o[a, x] + p_o * c' + b_o)
        a' = Γo * tanh(c')

    `peepholes` has shape (3, units), with rows p_u, p_f and p_o, and starts at zero.
    """

    def build(self, input_shape: Shape) -> None:
        self.peepholes = self.add_weight(name="peepholes", shape=(3, self.units), initializer="zeros")

    def step(self, gate: Gate, state: State) -> State:
        hidden, memory = state
        update = gate("u", hidden, lambda z: self.recurrent_activation(z + memory * self.peepholes[0]))
        forget = gate("f", hidden, lambda z: self.recurrent_activation(z + memory * self.peepholes[1]))
        candidate = gate("c", hidden, self.activation)
        new_memory = update * candidate + forget * memory
        output = gate("o", hidden, lambda z: self.recurrent_activation(z + new_memory * self.peepholes[2]))
        return output * self.activation(new_memory), new_memory
