"""JAX's side of the GPU kernel."""

import functools
from collections.abc import Sequence

import jax

from kseq.base.trees import Tensor
from kseq.engine import device
from kseq.engine.device import Gpu
from kseq.engine.gpu.kernel import CALL_TARGET
from kseq.engine.gpu.passes import add_up
from kseq.engine.kernels import failure_of
from kseq.private.jax import Tracer


def target(x: Tensor) -> Gpu | None:
    """The GPU that work on `x` will run on."""
    if assumed := device.assumed.get():
        return assumed
    chosen = jax.config.jax_default_device if isinstance(x, Tracer) else next(iter(x.devices()))
    chosen = jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
    if chosen.platform != "gpu":
        return None
    if "cuda" not in chosen.client.platform_version.lower():
        return Gpu(None)
    return Gpu.of(
        [tuple(map(int, each.compute_capability.split("."))) for each in chosen.client.local_devices()]
    )


@functools.cache
def launch_failure(gpu: Gpu) -> str:
    """Why kernels cannot be launched, if they cannot: the custom call is no public promise of XLA's."""
    return failure_of(jax.jit(functools.partial(add_up, gpu)))


def launch(
    config: str, inputs: Sequence[Tensor], x: Tensor, rows: Sequence[int], sequences: Sequence[int]
) -> list[Tensor]:
    shapes = [(x.shape[0], w) for w in rows] + [(*x.shape[:2], w) for w in sequences]
    results = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    call = jax.ffi.ffi_call(
        CALL_TARGET,
        results,
        vmap_method="sequential",
        custom_call_api_version=1,
        legacy_backend_config=config,
    )
    return call(*inputs)
