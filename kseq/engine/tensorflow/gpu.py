"""TensorFlow's side of the GPU kernel."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from kseq.base.trees import Tensor
from kseq.engine import device
from kseq.engine.device import Gpu
from kseq.engine.gpu.kernel import CALL_TARGET, quoted
from kseq.engine.gpu.passes import add_up
from kseq.engine.kernels import failure_of
from kseq.private.tensorflow import call_module, call_module_disable_check_platform, eager_device_type


def pinned_to_cpu() -> bool:
    """Whether a `tf.device` block names the CPU: one in the graph, or one around the call that traces it."""
    inner = None if tf.executing_eagerly() else tf.DeviceSpec.from_string(tf.identity(0.0).device).device_type
    return (inner or eager_device_type()) == "CPU"


def target() -> Gpu | None:
    """The GPU that operations made here will run on."""
    if assumed := device.assumed.get():
        return assumed
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus or pinned_to_cpu():
        return None
    capabilities = [tf.config.experimental.get_device_details(gpu).get("compute_capability") for gpu in gpus]
    return Gpu.of(capabilities)


@functools.cache
def launch_failure(gpu: Gpu) -> str:
    """Why kernels cannot be launched, if they cannot: the custom call is no public promise of XLA's."""
    return failure_of(tf.function(functools.partial(add_up, gpu), jit_compile=True, autograph=False))


def launch(
    config: str, inputs: Sequence[Tensor], x: Tensor, rows: Sequence[int], sequences: Sequence[int]
) -> list[Tensor]:
    """TensorFlow's own custom call wants sizes when traced. A StableHLO module can wait until compiled."""
    shapes = [(x.shape[0], w) for w in rows] + [(*x.shape[:2], w) for w in sequences]
    types = [_type(tensor.shape, "i32" if tensor.dtype.is_integer else "f32") for tensor in inputs]
    names, ranks = [f"%in{i}" for i in range(len(inputs))], [tensor.shape.rank for tensor in inputs]
    parameters = ", ".join(
        f"{name}: {kind}" for name, kind in zip(["%x", *names], [_type(x.shape), *types], strict=True)
    )
    lines = []
    for axis in range(2):
        lines.append(
            f"%n{axis} = stablehlo.get_dimension_size %x, dim = {axis} : ({_type(x.shape)}) -> tensor<i32>"
        )
        lines.append(f"%size{axis} = stablehlo.reshape %n{axis} : (tensor<i32>) -> tensor<1xi32>")
    for i, shape in enumerate(shapes):
        sizes = [*(f"%size{axis}" for axis in range(len(shape) - 1)), f"%width{i}"]
        kind = _type([len(shape)], "i32")
        lines.append(f"%width{i} = stablehlo.constant dense<{shape[-1]}> : tensor<1xi32>")
        signature = f"({', '.join(['tensor<1xi32>'] * len(shape))}) -> {kind}"
        lines.append(f"%shape{i} = stablehlo.concatenate {', '.join(sizes)}, dim = 0 : {signature}")
        names, types, ranks = [*names, f"%shape{i}"], [*types, kind], [*ranks, 1]
    results, shape_places = ", ".join(map(_type, shapes)), list(range(len(inputs), len(names)))
    module = f"""
        module attributes {{jax.uses_shape_polymorphism = true}} {{
          func.func public @main({parameters}) -> ({results}) {{
            {" ".join(lines)}
            %out:{len(shapes)} = stablehlo.custom_call @"{CALL_TARGET}"({", ".join(names)}) {{
              backend_config = {quoted(config)},
              indices_of_shape_operands = dense<{shape_places}> : tensor<{len(shapes)}xi64>,
              operand_layouts = {_row_major(ranks)},
              result_layouts = {_row_major([len(shape) for shape in shapes])}
            }} : ({", ".join(types)}) -> ({results})
            return {", ".join(f"%out#{i}" for i in range(len(shapes)))} : {results}
          }}
        }}"""
    return call_module(
        [x, *inputs],
        version=9,
        module=module,
        Tout=[tf.float32] * len(shapes),
        Sout=shapes,
        platforms=["CUDA"],
        disabled_checks=[call_module_disable_check_platform()],  # It may be compiled for use elsewhere.
    )


def _type(shape: Sequence[int | None], element: str = "f32") -> str:
    return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in shape)}{element}>"


def _row_major(ranks: Sequence[int]) -> str:
    return f"[{', '.join(f'dense<{list(range(rank))[::-1]}> : tensor<{rank}xindex>' for rank in ranks)}]"
