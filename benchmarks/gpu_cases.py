"""The layers that gpu.py runs, and the ways to turn one into a compiled forward and backward pass."""

import functools
import io
import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import kseq
from kseq.engine import device


class MinimalGatedUnit(kseq.Cell):
    gates = ("f", "c")

    def step(self, gate, state):
        (hidden,) = state
        forget = gate("f", hidden, ops.sigmoid)
        return (forget * gate("c", forget * hidden, ops.tanh) + (1 - forget) * hidden,)


def of_cell(cell: Callable[[int], kseq.Cell]) -> tuple[Callable, Callable]:
    return tuple(
        lambda units, rnn=rnn, **options: rnn(cell(units), **options) for rnn in (kseq.RNN, keras.layers.RNN)
    )


def named(name: str, **settings: Any) -> tuple[Callable, Callable]:
    stock = functools.partial(getattr(keras.layers, name), use_cudnn=False, **settings)
    return functools.partial(getattr(kseq, name), **settings), stock


# Each is kseq's layer and stock Keras's.
ACCEPTED = {"LSTM": named("LSTM"), "GRU, reset after": named("GRU", reset_after=True)}
REFUSED = {
    "GRU": named("GRU", reset_after=False),
    "simplified GRU": of_cell(kseq.SimplifiedGRUCell),
    "recurrent dropout": named("LSTM", recurrent_dropout=0.1),
    "mask with holes": named("LSTM"),
    "layer norm": of_cell(kseq.LayerNormLSTMCell),
    "user's cell": of_cell(MinimalGatedUnit),
}
WORKS = (
    ACCEPTED | REFUSED | {"bidirectional": (lambda *a, **k: kseq.Bidirectional(kseq.LSTM(*a, **k), "sum"),)}
)


class Case(NamedTuple):
    """The input has as many features as the layer has units."""

    work: str
    batch: int
    steps: int
    units: int
    stock: bool = False
    # A check has a mask, no dropout, and float32 products. A timing has TF32 products, the default.
    check: bool = False
    whole_step: bool = False  # `train_step` of a model with a Dense head, in place of the gradients


class Program(NamedTuple):
    run: Callable[[], Sequence[Any]]  # Starts the work, and gives arrays that will hold its results.
    path: str


def make_layer(case: Case) -> keras.Layer:
    layer = WORKS[case.work][case.stock](case.units, return_sequences=True)
    layer.build((None, None, case.units))
    return layer


def path_of(layer: keras.Layer) -> str:
    return layer.execution.path if hasattr(layer, "execution") else "stock"


@functools.lru_cache(16)
def drawn(shape: tuple[int, ...], dtype: str, seed: int, is_weight: bool) -> np.ndarray:
    random = np.random.default_rng((seed, *shape))
    if dtype == "bool":  # Holes everywhere, a row of padding only, and a row padded on the left.
        mask = random.random(shape) < 0.8
        mask[0], mask[1, : shape[1] // 2] = False, False
        return mask
    if dtype != "float32":
        return np.zeros(shape, dtype)
    scale = 0.7 / np.sqrt(max(shape[0], 8)) if is_weight and shape else 1
    return np.asarray(random.standard_normal(shape, "float32") * scale, "float32")


def arguments(case: Case, weights: Sequence[tuple[Sequence[int], str]]) -> list[np.ndarray]:
    """The input, the mask, the output's gradient, and then weights of these shapes and dtypes."""
    shape = case.batch, case.steps, case.units
    data = [
        drawn(shape, "float32", 0, False),
        drawn(shape[:2], "bool", 0, False),
        drawn(shape, "float32", 1, False),
    ]
    return data + [drawn(tuple(s), dtype, i, True) for i, (s, dtype) in enumerate(weights)]


def weight_specs(variables: Sequence[Any]) -> list[tuple[tuple[int, ...], str]]:
    return [(tuple(v.shape), keras.backend.standardize_dtype(v.dtype)) for v in variables]


def apply(
    case: Case, layer: keras.Layer, x: Any, mask: Any, trained: Sequence[Any], others: Sequence[Any]
) -> Any:
    mask = mask if case.check or case.work == "mask with holes" else None
    return layer.stateless_call(trained, others, x, mask=mask, training=not case.check)[0]


class OnJax:
    name = "JAX"

    def prepare(self, case: Case, platform: str = "gpu") -> Callable[[], Program]:
        """Traces the case, and gives the function that compiles it, which any thread may call."""
        import jax

        place = jax.devices(platform)[0]
        with jax.default_device(jax.devices("cpu")[0]):
            layer = make_layer(case)
        count = len(layer.trainable_variables)

        def both_passes(x, mask, d_outputs, *weights):
            outputs, pull = jax.vjp(
                lambda x, w: apply(case, layer, x, mask, w, weights[count:]), x, weights[:count]
            )
            return jax.tree.leaves([outputs, pull(d_outputs)])

        specs = weight_specs([*layer.trainable_variables, *layer.non_trainable_variables])
        given = jax.device_put(arguments(case, specs), place)
        with jax.default_device(place), jax.default_matmul_precision("highest" if case.check else None):
            lowered = jax.jit(both_passes).lower(*given)
        return lambda: Program(functools.partial(lowered.compile(), *given), path_of(layer))

    def on_cpu(self, case: Case) -> Sequence[Any]:
        return self.prepare(case, "cpu")().run()

    def wait(self, results: Sequence[Any]) -> None:
        results[-1].block_until_ready()


class OnTensorFlow:
    name = "TensorFlow"

    def prepare(self, case: Case) -> Callable[[], Program]:
        function, given, _, path = self.trace(case)
        return lambda: Program(functools.partial(function, *given), path)

    def on_cpu(self, case: Case) -> Sequence[Any]:
        import tensorflow as tf

        with tf.device("CPU"):
            function, given, *_ = self.trace(case, jit_compile=False)
            return function(*given)

    def wait(self, results: Sequence[Any]) -> None:
        results[-1].numpy()

    def trace(self, case: Case, jit_compile: bool = True) -> tuple[Any, list[Any], list[Any], str]:
        """The function, its arguments, the variables that it reads besides, and the path taken."""
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(not case.check)
        layer = make_layer(case)
        count = len(layer.trainable_variables)
        specs = weight_specs([*layer.trainable_variables, *layer.non_trainable_variables])

        def both_passes(x, mask, d_outputs, *weights):
            with tf.GradientTape() as tape:
                tape.watch([x, *weights[:count]])
                outputs = apply(case, layer, x, mask, weights[:count], weights[count:])
            return [outputs, *tape.gradient(outputs, [x, *weights[:count]], d_outputs)]

        def whole_step(x, mask, y):
            before = [tf.identity(variable) for variable in model.trainable_variables]
            loss = model.train_step(((x, mask), y[..., :1]))["loss"]
            return [
                loss,
                *(variable - old for variable, old in zip(model.trainable_variables, before, strict=True)),
            ]

        if case.whole_step:
            x, mask = keras.Input((None, case.units)), keras.Input((None,), dtype="bool")
            model = keras.Model((x, mask), keras.layers.Dense(1)(layer(x, mask=mask)))
            model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
            model.optimizer.build(model.trainable_variables)
            model.set_weights(arguments(case, weight_specs(model.weights))[3:])
        given = [tf.constant(value) for value in arguments(case, [] if case.whole_step else specs)]
        function = tf.function(whole_step if case.whole_step else both_passes, jit_compile=jit_compile)
        graph = function.get_concrete_function(*given).graph
        variables = {id(variable.handle): variable for variable in graph.variables}
        return function, given, [variables.get(id(t), t) for t in graph.external_captures], path_of(layer)


def write_archive(file: Path, cases: Sequence[Case], gpu: device.Gpu) -> None:
    """Saves TensorFlow's own programs for `gpu` as StableHLO, and the results of the checks on this CPU."""
    source = OnTensorFlow()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for case in cases:
            with device.assume(gpu):
                function, given, captured, path = source.trace(case)
                text = function.experimental_get_compiler_ir(*given)(stage="stablehlo")
            expected = source.on_cpu(case) if case.check else ()
            arrays = {f"captured{i}": value.numpy() for i, value in enumerate(captured)}
            arrays |= {f"expected{i}": value.numpy() for i, value in enumerate(expected)}
            with archive.open(f"{case}.npz", "w") as entry:
                np.savez(entry, weights=json.dumps(weight_specs(given[3:])), path=path, **arrays)
            archive.writestr(f"{case}.mlir", text)


class FromArchive(OnJax):
    """Runs TensorFlow's programs with the XLA of jaxlib, where TensorFlow is not installed."""

    name = "TensorFlow's StableHLO"

    def __init__(self, file: Path) -> None:
        self._archive = zipfile.ZipFile(file)

    def prepare(self, case: Case, platform: str = "gpu") -> Callable[[], Program]:
        import jax
        from jax.extend.backend import get_compile_options

        place, stored = jax.devices(platform)[0], self._stored(case)
        text = self._archive.read(f"{case}.mlir").decode()
        text = text.replace("mhlo.copy", "stablehlo.convert")  # The same, in a form that a GPU plug-in takes
        text = text.replace("mhlo.input_output_alias", "unused.alias")  # The arguments must outlive a run.
        values = arguments(case, json.loads(str(stored["weights"]))) + self._arrays(case, "captured")
        with jax.enable_x64():  # TensorFlow's counters have 64 bits.
            given = jax.device_put(values, place)

        def compile_it() -> Program:
            executable = place.client.compile_and_load(text, [place], get_compile_options(1, 1))
            return Program(functools.partial(executable.execute, given), str(stored["path"]))

        return compile_it

    def on_cpu(self, case: Case) -> Sequence[Any]:
        return self._arrays(case, "expected")

    def _stored(self, case: Case) -> Any:
        return np.load(io.BytesIO(self._archive.read(f"{case}.npz")))

    def _arrays(self, case: Case, prefix: str) -> list[np.ndarray]:
        return [value for name, value in self._stored(case).items() if name.startswith(prefix)]


def cudnn_runs(case: Case) -> dict[str, Callable[[], object]]:
    """The same two passes in PyTorch, on its best layout: as written, and replayed from a CUDA graph."""
    import torch

    layer = (torch.nn.LSTM if case.work == "LSTM" else torch.nn.GRU)(case.units, case.units).cuda()
    x, d_outputs = torch.randn(2, case.steps, case.batch, case.units, device="cuda")
    x = x.clone().requires_grad_()

    def both_passes() -> object:
        return torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], d_outputs)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        both_passes()
    with torch.cuda.graph(graph, stream=stream):
        both_passes()
    return {"eager": both_passes, "graph": graph.replay}
