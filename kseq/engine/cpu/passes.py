"""A job's two passes as CPU kernels."""

from typing import Any

from kseq.engine.backend import backend
from kseq.engine.cpu import plan as plans
from kseq.engine.job import Operands, Result
from kseq.engine.kernels import OUTPUTS, KernelPasses, Tensors, final, gradient_of, saved_name


class CpuPasses(KernelPasses):
    def forward(self, operands: Operands, save: bool) -> tuple[Result, Any]:
        plan = plans.forward(self.program, self.form(operands.mask is not None), save)
        found = _call(plan, self.inputs(operands))
        result = Result(found.get(OUTPUTS), tuple(found[final(state)] for state in self.program.state))
        return result, [found[saved_name(index)] for index in range(len(plan.history))]

    def backward(self, operands: Operands, saved: Any, d_result: Result, wanted: Operands) -> Operands:
        def kernel(tensors: Tensors, names: frozenset[str]) -> Tensors:
            found = _call(plans.backward(self.program, self.form(operands.mask is not None), names), tensors)
            return {name: found[gradient_of(name)] for name in tensors if gradient_of(name) in found}

        return self.gradients(operands, saved, d_result, wanted, kernel)


def _call(plan: plans.CpuPlan, tensors: Tensors) -> Tensors:
    outputs = backend().call_cpu_kernel(plan, [tensors[argument.name] for argument in plan.inputs])
    return {argument.name: output for argument, output in zip(plan.outputs, outputs, strict=True)}
