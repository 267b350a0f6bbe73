"""What the engine needs of Keras's backend, and the module that supplies it, imported when first needed."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import keras

from kseq.base.trees import Tensor
from kseq.engine.device import Gpu
from kseq.engine.job import Job, Operands, Result
from kseq.engine.passes import Ordinary, Passes
from kseq.engine.step import Findings, StepInputs, TracedStep

# step(carry, frame) -> (carry, kept). Frames and what is kept are trees of tensors or None.
ScanStep = Callable[[Any, Any], tuple[Any, Any]]
# pull(cotangents, asked) -> the gradients of the primals at those indices
Pull = Callable[[Any, Sequence[int]], list[Any]]


class Site(NamedTuple):
    """Where a call runs or is traced. Each text says why a path cannot be taken there, or is empty."""

    gpu: Gpu | None = None
    only_plain: str = ""
    no_cpu_kernel: str = ""
    no_gpu_kernel: str = ""
    joins_directions: bool = False
    on_replica_thread: bool = False  # One that the backend started, to do the caller's work


class Backend(Protocol):
    """`engine/tensorflow` and `engine/jax` each have a module `backend` with these functions."""

    # Running a job.

    def site(self, tensors: Sequence[Tensor]) -> Site:
        """`tensors` are all the operands of a call, with its input first."""

    def trace(self, function: Callable[[StepInputs], Any], specs: StepInputs) -> Findings: ...

    def logger(self, specs: StepInputs) -> Callable[[Callable[..., Any]], bytes | None]:
        """What fingerprints a function sooner than `trace` does, or gives None if it cannot."""

    def xla_refusal(self, job: Job, operands: Operands) -> str:
        """Why XLA cannot run this job, or would have to compile for it again and again, if so."""

    def run(self, step: TracedStep, passes: Passes, operands: Operands, ordinary: Ordinary) -> Result:
        """Compiles `passes` and ties them into differentiation. `ordinary` gives their own derivatives."""

    def cpu_kernel(self, recipe: Any) -> Any:
        """The `CpuCall` of a `Recipe`."""

    def launch(
        self, config: str, inputs: Sequence[Tensor], x: Tensor, rows: Sequence[int], sequences: Sequence[int]
    ) -> list[Tensor]:
        """Runs a GPU kernel. Its outputs are rows and then sequences of these widths, sized like `x`."""

    # Control flow and differentiation that Keras's operations do not offer.

    def scan(self, step: ScanStep, carry: Any, frames: Any, reverse: bool) -> tuple[Any, Any]:
        """The last carry and all that was kept. Time is the first axis."""

    def vjp(self, function: Callable[..., Any], *primals: Any) -> tuple[Any, Pull]: ...

    def eagerly(self) -> AbstractContextManager[Any]:
        """Operations within this block run at once, even while a graph is traced."""

    def without_tf32(self) -> AbstractContextManager[Any]:
        """Products keep all of float32's digits within this block. A GPU's keep three by default."""

    def require_batch(self, x: Tensor, size: int, message: str) -> Tensor:
        """`x`, whose batch size is not known yet, checked when it is."""

    def compile_call(
        self,
        function: Callable[[Sequence[Tensor]], list[Tensor]],
        specs: Sequence[Any],
        variables: Any,
        fuse: bool = False,
    ) -> Callable[[Sequence[Any]], list[Tensor]]:
        """`function`, for many small calls on arrays that fit `specs`. Each reads the `variables` anew.

        With `fuse`, XLA compiles it for each shape, which saves a few microseconds for each operation.
        """

    # For code that XLA compiles.

    def repeat(self, body: Callable[[Tensor, Any], Any], carry: Any, count: Tensor) -> Any:
        """Applies `carry = body(index, carry)` for each index below `count`."""

    def barrier(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same values, which the compiler must store: it fuses nothing across a barrier."""

    def frame(self, sequence: Tensor, index: Tensor, axis: int) -> Tensor: ...

    def overwrite(self, sequence: Tensor, part: Tensor, start: Tensor, axis: int) -> Tensor: ...


def backend() -> Backend:
    name = keras.backend.backend()
    if name not in ("tensorflow", "jax"):
        raise RuntimeError(
            f'kseq runs on TensorFlow or JAX, not {name}. Set KERAS_BACKEND to "tensorflow" or "jax".'
        )
    return importlib.import_module(f"kseq.engine.{name}.backend")


def gradients(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of the scalar `function(*tensors)` for each tensor, or zeros where it has none."""
    total, pull = backend().vjp(function, *tensors)
    return pull(keras.ops.ones_like(total), range(len(tensors)))
