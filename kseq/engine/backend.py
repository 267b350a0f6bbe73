"""What the engine needs of Keras's backend, and the module that supplies it, imported when first needed."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import keras

from kseq.base.trees import Tensor
from kseq.engine.device import Gpu
from kseq.engine.job import Job, Operands, Result
from kseq.engine.passes import Passes
from kseq.engine.step import TracedStep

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


class Backend(Protocol):
    """`engine/tensorflow` and `engine/jax` each have a module `backend` with these functions."""

    # Running a job.

    def site(self, x: Tensor) -> Site: ...

    def trace_step(self, job: Job, operands: Operands) -> TracedStep: ...

    def xla_refusal(self, step: TracedStep, operands: Operands) -> str:
        """Why XLA would have to compile for this job again and again, if it would."""

    def run(
        self, step: TracedStep, passes: Passes, operands: Operands, ordinary: Callable[[Operands], Result]
    ) -> Result:
        """Compiles `passes` and ties them into differentiation. `ordinary` gives their own derivatives."""

    def call_cpu_kernel(self, plan: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Tensors come and go in the order of the plan's arguments."""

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
        self, function: Callable[[Sequence[Tensor]], list[Tensor]], specs: Sequence[Any], variables: Any
    ) -> Callable[[Sequence[Any]], list[Tensor]]:
        """`function`, for many small calls on arrays that fit `specs`. Each reads the `variables` anew."""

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
