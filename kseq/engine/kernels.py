"""What the passes of the CPU's and the GPU's kernels share: their tensors go in and out by name.

A program's leaves have the names of the operands (`trees.names_of`) and of the derived tensors.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from kseq.base.errors import plain_message
from kseq.base.trees import Tensor, map_tensors, named_tensors, names_of, tensors_of, with_tensors
from kseq.engine.backend import backend
from kseq.engine.job import Operands, Result
from kseq.engine.step import TracedStep
from kseq.program import Node, Program, nodes

Tensors = dict[str, Tensor]

OUTPUTS = "result/outputs"


def final(state: Node) -> str:
    return f"result/{state.detail}"


def gradient_of(name: str) -> str:
    return f"d/{name}"


def saved_name(index: int) -> str:
    return f"saved/{index}"


class Form(NamedTuple):
    """What, besides the program, fixes a job's kernels."""

    features: int
    masked: bool
    reverse: bool
    sequences: bool
    zero_masked: bool


@dataclasses.dataclass(frozen=True)
class KernelPasses:
    step: TracedStep
    paired: bool

    @property
    def program(self) -> Program:
        assert self.step.program is not None
        return self.step.program

    def form(self, masked: bool) -> Form:
        job = self.step.job
        return Form(job.cell.input_dim, masked, job.reverse, job.sequences, job.zero_masked and masked)

    def inputs(self, operands: Operands) -> Tensors:
        return named_tensors(operands) | self._derive(tensors_of(_sources(operands)))

    def gradients(
        self,
        operands: Operands,
        saved: Any,
        d_result: Result,
        wanted: Operands,
        kernel: Callable[[Tensors, frozenset[str]], Tensors],
    ) -> Operands:
        """`kernel(tensors, wanted)` gives the gradients of the states and of the wanted tensors, by name."""
        derived, pull = backend().vjp(self._derive, tensors_of(_sources(operands)))
        sought = derived if any(tensors_of(_sources(wanted))) else {}
        names = frozenset([*(name for name, want in named_tensors(wanted).items() if want), *sought])
        given = named_tensors(d_result, gradient_of("result")) | named_tensors(saved, "saved")
        found = kernel(named_tensors(operands) | derived | given, names)
        gradients = map_tensors(found.get, names_of(operands))
        if not sought:
            return gradients
        d_derived = {name: found[name] if name in found else ops.zeros_like(v) for name, v in derived.items()}
        bias, own = with_tensors(_sources(operands), pull(d_derived, [0])[0])
        return gradients._replace(weights=gradients.weights._replace(recurrent_bias=bias), own_weights=own)

    def _derive(self, sources: Sequence[Tensor]) -> Tensors:
        if not self.paired:
            return self.step.derive(sources)
        first, second = (self.step.derive([both[direction] for both in sources]) for direction in range(2))
        return {name: ops.stack([first[name], second[name]]) for name in first}


def _sources(operands: Operands) -> Any:
    """What the derived tensors are computed from."""
    return operands.weights.recurrent_bias, operands.own_weights


# The test kernel of a backend adds up one row's frames.
_TOTAL = nodes.leaf("state", "state/0", 1)
ADDING = Program((_TOTAL,), (_TOTAL + nodes.leaf("sequence", "x", 1),)), Form(1, False, False, False, False)


def failure_of(add_up: Callable[[Tensor, Tensor], Sequence[Tensor]]) -> str:
    """Why kernels cannot run, if they cannot: they rest on interfaces that a release may change."""
    try:
        with backend().eagerly():
            (total,) = add_up(ops.convert_to_tensor([[[3.0], [4.0]]], "float32"), ops.ones((1, 1), "float32"))
            return "" if ops.convert_to_numpy(total).item() == 8 else "a test kernel gave a wrong sum"
    except Exception as error:  # Each backend has errors of its own.
        return f"a test kernel failed ({plain_message(error)[:200]})"
