"""A job's two passes as CPU kernels."""

from typing import Any

from kseq.engine.backend import backend
from kseq.engine.cpu.plan import Recipe
from kseq.engine.job import Operands, Result
from kseq.engine.kernels import OUTPUTS, KernelPasses, Tensors, final, gradient_of


class CpuPasses(KernelPasses):
    def forward(self, operands: Operands, save: bool) -> tuple[Result, Any]:
        found = self._call(
            Recipe(self.program, self.form(operands.mask is not None), save), self.inputs(operands)
        )
        result = Result(
            found.pop(OUTPUTS, None), tuple(found.pop(final(state)) for state in self.program.state)
        )
        return result, list(found.values())

    def backward(self, operands: Operands, saved: Any, d_result: Result, wanted: Operands) -> Operands:
        def kernel(tensors: Tensors, names: frozenset[str]) -> Tensors:
            form = self.form(operands.mask is not None)
            found = self._call(Recipe(self.program, form, True, tuple(sorted(names))), tensors)
            return {name: found[gradient_of(name)] for name in tensors if gradient_of(name) in found}

        return self.gradients(operands, saved, d_result, wanted, kernel)

    def _call(self, recipe: Recipe, tensors: Tensors) -> Tensors:
        calls = self.step.compiled
        call = calls.get(recipe) or calls.setdefault(recipe, backend().cpu_kernel(recipe))
        outputs = call([tensors[argument.name] for argument in call.plan.inputs])
        return {argument.name: output for argument, output in zip(call.plan.outputs, outputs, strict=True)}
