"""The cells that are ONNX's RNN, GRU and LSTM operators, given their weights in the right order."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kseq.cells import GRUCell, LSTMCell, PeepholeLSTMCell, SimpleRNNCell, SimplifiedGRUCell
from kseq.convert.cells import SYMMETRIC, open_reset_gate

# OpenVINO ignores peepholes with no error. This makes it refuse them, at far less cost than a `Loop` has.
_TANH_THAT_OPENVINO_LACKS = object()
# Each with its alpha and beta, if it has them. ONNX Runtime's recurrent Softplus overflows.
_ACTIVATIONS: dict[Any, tuple[Any, ...]] = {
    keras.activations.tanh: ("Tanh",),
    keras.activations.sigmoid: ("Sigmoid",),
    keras.activations.relu: ("Relu",),
    keras.activations.softsign: ("Softsign",),
    keras.activations.linear: ("Affine", 1.0, 0.0),
    keras.activations.hard_sigmoid: ("HardSigmoid", 1 / 6, 0.5),
    _TANH_THAT_OPENVINO_LACKS: ("ScaledTanh", 1.0, 1.0),
}


class Native(NamedTuple):
    operator: str
    attributes: dict[str, Any]
    kernel: np.ndarray  # [gates * units, features]
    recurrent_kernel: np.ndarray  # [gates * units, units]
    bias: np.ndarray  # [2 * gates * units]: the input halves', then the recurrent halves'
    peepholes: np.ndarray | None = None


def native_form(cell: Any) -> Native | None:
    """A cell is known by its `step`, so a subclass with other equations is not taken for its base."""
    step = getattr(getattr(cell, "step", None), "__func__", None)
    with tf.init_scope(), keras.StatelessScope(initialize_variables=False):
        if step is SimpleRNNCell.step:
            return _native("RNN", cell, cell.get_gate_weights(), "a", [cell.activation])
        if step is LSTMCell.step:
            activations = [cell.recurrent_activation, cell.activation, cell.activation]
            return _native("LSTM", cell, cell.get_gate_weights(), "uofc", activations)
        if step is PeepholeLSTMCell.step and cell.activation is keras.activations.tanh:
            activations = [cell.recurrent_activation, cell.activation, _TANH_THAT_OPENVINO_LACKS]
            native = _native("LSTM", cell, cell.get_gate_weights(), "uofc", activations)
            peepholes = cell.peepholes.numpy()[[0, 2, 1]].astype("float32").ravel()
            return native._replace(peepholes=peepholes) if native else None
        if step in (GRUCell.step, SimplifiedGRUCell.step) and cell.recurrent_activation in SYMMETRIC:
            # ONNX's update gate weighs the old state, as Keras's does.
            weights = {key: -w if key.endswith("_u") else w for key, w in cell.get_gate_weights().items()}
            if step is SimplifiedGRUCell.step:
                weights |= open_reset_gate(weights)
            after = step is GRUCell.step and cell.reset_after
            activations = [cell.recurrent_activation, cell.activation]
            return _native("GRU", cell, weights, "urc", activations, linear_before_reset=int(after))
    return None


def _native(
    operator: str,
    cell: Any,
    weights: dict[str, np.ndarray],
    order: str,
    functions: list[Any],
    **attributes: Any,
) -> Native | None:
    if not all(function in _ACTIVATIONS for function in functions) or set(cell.state_size) != {cell.units}:
        return None
    activations = [_ACTIVATIONS[function] for function in functions]
    attributes |= {"hidden_size": cell.units, "activations": [activation[0] for activation in activations]}
    if tuned := [activation for activation in activations if len(activation) > 1]:
        attributes |= {"activation_alpha": [a[1] for a in tuned], "activation_beta": [a[2] for a in tuned]}
    matrix = np.concatenate([weights[f"W_{gate}"] for gate in order]).astype("float32")
    biases = [
        weights.get(f"{half}_{gate}", np.zeros(cell.units)) for half in ("b", "b_rec") for gate in order
    ]
    bias = np.concatenate(biases).astype("float32")
    return Native(operator, attributes, matrix[:, cell.units :], matrix[:, : cell.units], bias)
