"""Every cell and layer in float64 PyTorch, written from the papers' equations."""

from typing import NamedTuple

import keras
import numpy as np
import torch

ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "linear": lambda z: z,
    "hard_sigmoid": torch.nn.functional.hardsigmoid,
    "softsign": torch.nn.functional.softsign,
    "softplus": torch.nn.functional.softplus,
    "elu": torch.nn.functional.elu,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
}


def leaf(value):
    return torch.tensor(np.asarray(keras.ops.convert_to_numpy(value), "float64"), requires_grad=True)


class Weights:
    """PyTorch copies of a layer's weights, made when first read."""

    def __init__(self):
        self.by_cell, self.by_variable = {}, {}

    def of(self, variable):
        if id(variable) not in self.by_variable:
            self.by_variable[id(variable)] = leaf(variable)
        return self.by_variable[id(variable)]

    def gates(self, cell):
        if cell not in self.by_cell:
            self.by_cell[cell] = {name: leaf(value) for name, value in cell.get_gate_weights().items()}
        return self.by_cell[cell]

    def affine(self, cell, gate, *operands):
        """W[operands] + b"""
        w = self.gates(cell)
        return torch.cat(operands, 1) @ w[f"W_{gate}"].T + w.get(f"b_{gate}", 0.0)

    def gradients(self, variables):
        """The gradient of each variable, in the shape in which it is stored."""
        # The scope catches the assignments, so the layer keeps its weights.
        with keras.StatelessScope() as scope:
            for cell, gates in self.by_cell.items():
                cell.set_gate_weights({name: gradient(value) for name, value in gates.items()})
        stored = [scope.get_current_value(variable) for variable in variables]
        return [
            gradient(self.of(variable)) if value is None else keras.ops.convert_to_numpy(value)
            for variable, value in zip(variables, stored, strict=True)
        ]


def gradient(tensor):
    return np.zeros(tuple(tensor.shape)) if tensor.grad is None else tensor.grad.numpy()


def activations(cell):
    return ACTIVATIONS[cell.recurrent_activation.__name__], ACTIVATIONS[cell.activation.__name__]


# Each takes the cell, the weights, one frame, the states and the constants, and gives the new states.


def simple_rnn(cell, w, x, state, constants):
    return [ACTIVATIONS[cell.activation.__name__](w.affine(cell, "a", state[0], x))]


def simplified_gru(cell, w, x, state, constants):
    (c,), (sigma, tanh) = state, activations(cell)
    return [torch.lerp(c, tanh(w.affine(cell, "c", c, x)), sigma(w.affine(cell, "u", c, x)))]


def gru(cell, w, x, state, constants):
    (c,), (sigma, tanh) = state, activations(cell)
    u, r = (sigma(w.affine(cell, name, c, x)) for name in "ur")
    if not cell.reset_after:
        return [torch.lerp(c, tanh(w.affine(cell, "c", r * c, x)), u)]
    gates = w.gates(cell)
    from_state = c @ gates["W_c"][:, : cell.units].T + gates.get("b_rec_c", 0.0)
    return [torch.lerp(c, tanh(r * from_state + w.affine(cell, "c", torch.zeros_like(c), x)), u)]


def lstm(cell, w, x, state, constants):
    (a, c), (sigma, tanh) = state, activations(cell)
    u, f, o, candidate = (w.affine(cell, name, a, x) for name in "ufoc")
    c = sigma(f) * c + sigma(u) * tanh(candidate)
    return [sigma(o) * tanh(c), c]


def layer_norm_lstm(cell, w, x, state, constants):
    def norm(z, gain, shift=None):
        return torch.nn.functional.layer_norm(z, z.shape[1:], w.of(gain), shift, cell.epsilon)

    (a, c), (sigma, tanh) = state, activations(cell)
    from_state = torch.cat([a @ w.gates(cell)[f"W_{name}"][:, : cell.units].T for name in "ufoc"], 1)
    from_input = torch.cat([w.affine(cell, name, torch.zeros_like(a), x) for name in "ufoc"], 1)
    total = norm(from_state, cell.recurrent_gain) + norm(from_input, cell.input_gain) + w.of(cell.shift)
    u, f, o, candidate = total.chunk(4, 1)
    c = sigma(f) * c + sigma(u) * tanh(candidate)
    return [sigma(o) * tanh(norm(c, cell.memory_gain, w.of(cell.memory_shift))), c]


def peephole_lstm(cell, w, x, state, constants):
    (a, c), (sigma, tanh) = state, activations(cell)
    u, f, o, candidate = (w.affine(cell, name, a, x) for name in "ufoc")
    p_u, p_f, p_o = w.of(cell.peepholes)
    c = sigma(f + p_f * c) * c + sigma(u + p_u * c) * tanh(candidate)
    return [sigma(o + p_o * c) * tanh(c), c]


def projected_lstm(cell, w, x, state, constants):
    a, c = lstm(cell, w, x, state, constants)
    return [a @ w.of(cell.projection_kernel), c]


def min_gru(cell, w, x, state, constants):
    return [torch.lerp(state[0], w.affine(cell, "c", x), torch.sigmoid(w.affine(cell, "u", x)))]


def zoneout(cell, w, x, state, constants):
    """Outside training."""
    new = step(cell.cell, w, x, state, constants)
    return [torch.lerp(after, before, cell.rate) for before, after in zip(state, new, strict=True)]


def minimal_gated_unit(cell, w, x, state, constants):
    (h,) = state
    f = torch.sigmoid(w.affine(cell, "f", h, x))
    return [torch.lerp(h, torch.tanh(w.affine(cell, "c", f * h, x)), f)]


def leaky_skip(cell, w, x, state, constants):
    h, summary = state
    skipped = x @ w.of(cell.skip.kernel) + w.of(cell.skip.bias)
    mixed = torch.tanh(w.affine(cell, "a", h, x)) * torch.sigmoid(w.affine(cell, "g", summary, x))
    h = torch.lerp(h, mixed + 0.1 * skipped, torch.sigmoid(w.of(cell.leak)))
    return [h, 0.5 * summary + h[:, :2] * h[:, -2:]]


def conditioned(cell, w, x, state, constants):
    return [torch.tanh(w.affine(cell, "a", state[0], x) + constants[0] @ w.gates(cell)["W_k"].T)]


def attending(cell, w, x, state, constants):
    (h,), (memory,) = state, constants
    attention = torch.softmax(torch.einsum("bpd,bd->bp", memory, h), 1)
    return [torch.tanh(w.affine(cell, "a", h, torch.einsum("bp,bpd->bd", attention, memory), x))]


STEPS = {
    "SimpleRNNCell": simple_rnn,
    "SimplifiedGRUCell": simplified_gru,
    "GRUCell": gru,
    "LSTMCell": lstm,
    "LayerNormLSTMCell": layer_norm_lstm,
    "PeepholeLSTMCell": peephole_lstm,
    "ProjectedLSTMCell": projected_lstm,
    "MinGRUCell": min_gru,
    "Zoneout": zoneout,
    "MinimalGatedUnit": minimal_gated_unit,
    "LeakySkipCell": leaky_skip,
    "ConditionedCell": conditioned,
    "AttendingCell": attending,
}


def step(cell, w, x, state, constants):
    return STEPS[type(cell).__name__](cell, w, x, state, constants)


class Run(NamedTuple):
    sequence: list  # Each [batch, time, width]. Two only with merge_mode=None.
    last: list
    states: list
    mask: torch.Tensor  # That of the sequence.


def scan(advance, state, x, mask, backwards, zero_masked):
    """The masking rules: a masked step keeps the state, and repeats the output, which starts as zeros."""
    if backwards:
        x, mask = x.flip(1), mask.flip(1)
    last = torch.zeros_like(state[0])
    outputs = [last[:, None][:, :0]]
    for frame, valid in zip(x.unbind(1), mask[..., None].unbind(1), strict=True):
        new = advance(torch.where(valid, frame, 0.0), state)
        state = [torch.where(valid, after, before) for before, after in zip(state, new, strict=True)]
        last = torch.where(valid, new[0], last)
        outputs.append((last * valid if zero_masked else last)[:, None])
    return Run([torch.cat(outputs, 1)], [last], state, mask)


def run_rnn(layer, w, x, mask, state, constants, zero_masked=False):
    if state is None:
        state = [torch.zeros(len(x), width, dtype=torch.float64) for width in layer.cell.state_size]
        if layer.start.learned:
            state = [zero + w.of(start) for zero, start in zip(state, layer.start.learned, strict=True)]

    def advance(frame, state):
        return step(layer.cell, w, frame, state, constants)

    return scan(advance, state, x, mask, layer.go_backwards, zero_masked or layer.zero_output_for_mask)


def share_out(state, parts):
    rest = iter(state or ())
    return [None if state is None else [next(rest) for _ in part.state_names] for part in parts]


def run_bidirectional(layer, w, x, mask, state, constants):
    parts = layer.forward_layer, layer.backward_layer
    forward, backward = (
        run_rnn(part, w, x, mask, own, constants, zero_masked=True)
        for part, own in zip(parts, share_out(state, parts), strict=True)
    )
    merge = {
        "concat": lambda a, b: [torch.cat([a, b], -1)],
        "sum": lambda a, b: [a + b],
        "mul": lambda a, b: [a * b],
        "ave": lambda a, b: [(a + b) / 2],
        None: lambda a, b: [a, b],
    }[layer.merge_mode]
    sequence = merge(forward.sequence[0], backward.sequence[0].flip(1))
    return Run(sequence, merge(*forward.last, *backward.last), forward.states + backward.states, forward.mask)


def run_stacked(layer, w, x, mask, state, constants):
    states = []
    for part, own in zip(layer.layers, share_out(state, layer.layers), strict=True):
        result = run(part, w, x, mask, own, constants)
        (sequence,), (last,) = result.sequence, result.last
        if layer.residual and sequence.shape == x.shape:
            like = getattr(part, "forward_layer", part)
            start = [torch.zeros(len(x), x.shape[2], dtype=torch.float64)]
            skip = scan(
                lambda frame, _: [frame], start, x, mask, like.go_backwards, like.zero_output_for_mask
            )
            sequence, last = sequence + skip.sequence[0], last + skip.last[0]
        x, mask, states = sequence, result.mask, states + result.states
    return Run([x], [last], states, mask)


def run(layer, *arguments):
    runners = {"Bidirectional": run_bidirectional, "Stacked": run_stacked}
    return runners.get(type(layer).__name__, run_rnn)(layer, *arguments)


class Expected(NamedTuple):
    outputs: list  # What the layer returns, as a flat list.
    cotangents: list  # The loss is the sum of each output times its cotangent.
    gradients: list  # For x, each initial state, each constant, then each of `layer.trainable_weights`.


def expected(layer, x, mask=None, initial_state=None, constants=None):
    """What a built `RNN`, `Bidirectional` or `Stacked` must give outside training, and all its gradients."""
    w, x = Weights(), leaf(x)
    state, constants = [leaf(s) for s in initial_state or ()], [leaf(c) for c in constants or ()]
    mask = torch.ones(x.shape[:2], dtype=torch.bool) if mask is None else torch.tensor(np.asarray(mask, bool))
    result = run(layer, w, x, mask, state or None, constants)
    outputs = result.sequence if layer.return_sequences else result.last
    outputs = outputs + result.states if layer.return_state else outputs
    random = np.random.default_rng(1)
    cotangents = [random.normal(size=tuple(output.shape)).astype("float32") for output in outputs]
    loss = sum((output * torch.tensor(c)).sum() for output, c in zip(outputs, cotangents, strict=True))
    if loss.requires_grad:
        loss.backward()
    gradients = [gradient(given) for given in (x, *state, *constants)] + w.gradients(layer.trainable_weights)
    return Expected([output.detach().numpy() for output in outputs], cotangents, gradients)
