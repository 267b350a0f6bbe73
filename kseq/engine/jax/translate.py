"""Translates the jaxpr of a step into a program."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import numpy as jnp

from kseq.base.trees import Tensor, with_tensors
from kseq.engine.step import StepInputs, Translator
from kseq.private.jax import Jaxpr, Literal, eval_jaxpr, own_function_name, part_of
from kseq.program import Node, Unsupported, nodes
from kseq.program.operations import BY_ELEMENT, BY_ROW, power, softmax, where

ROWS = 65_521  # A batch size that no width will equal, so that it marks the values with a row each.
# JAX's own functions that have a derivative rule. Any other rule must be obeyed, so is not translated.
WITH_A_RULE = "relu", "relu6", "logaddexp", "hypot", "soft_sign_and_scale", "softmax"


class JaxprTranslator(Translator):
    def __init__(self, jaxpr: Any, specs: StepInputs, results: Any, reads_size: bool) -> None:
        self._jaxpr, self._reads_size = jaxpr, reads_size
        super().__init__(with_tensors(specs, jaxpr.invars), with_tensors(results, jaxpr.outvars))
        self._equations = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        self.of_rows = {variable for variable in jaxpr.invars if _has_batch(variable)}
        for variable, equation in self._equations.items():
            if _has_batch(variable) or any(map(self._has_rows, equation.invars)):
                self.of_rows.add(variable)

    def mixes_rows(self) -> bool:
        equations = _all_equations(self._jaxpr)
        return any(any(map(_has_batch, e.invars)) and not any(map(_has_batch, e.outvars)) for e in equations)

    def evaluator(self, keys: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
        equations = [e for e in self._jaxpr.eqns if self.of_rows.isdisjoint(e.outvars)]
        shared = part_of(self._jaxpr, invars=self.weights, outvars=keys, eqns=equations)
        return functools.partial(eval_jaxpr, shared, self._jaxpr.consts)

    def node(self, variable: Any) -> Node:
        if self._reads_size:
            raise Unsupported("`step` computes with the size of the batch")
        if isinstance(variable, Literal):
            if variable.aval.shape:
                raise Unsupported("`step` holds an array as a literal")
            return self.number(float(variable.val))
        if not self._has_rows(variable):
            return self.parameter(variable, variable.aval.shape)
        if variable not in self.known:
            if variable.aval.dtype not in (jnp.float32, jnp.bool):
                raise Unsupported(f"`step` computes in {variable.aval.dtype}")
            self.known[variable] = nodes.widen(self._translate(variable), _row_width(variable))
        return self.known[variable]

    def _has_rows(self, variable: Any) -> bool:
        return not isinstance(variable, Literal) and variable in self.of_rows

    def _translate(self, variable: Any) -> Node:
        equation, width = self._equations[variable], _row_width(variable)
        kind, inputs, options = equation.primitive.name, equation.invars, equation.params
        if kind == "dot_general" and not self._has_rows(inputs[1]) and inputs[1].aval.ndim == 2:
            (left, right), batched = options["dimension_numbers"]
            if tuple(left) == (1,) and not batched[0]:
                return self.product(self.node(inputs[0]), inputs[1], right[0] == 1, width)
        args = [self.node(value) for value in inputs]
        if kind == "round" and options["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            kind = "round_to_even"
        if (name := own_function_name(equation)) in WITH_A_RULE and variable is equation.outvars[0]:
            kind = name
        if kind == "softmax":  # Only its body shows the axis. A second input is a mask.
            axes = {
                tuple(e.params["axes"]) for e in _all_equations(options["call_jaxpr"]) if "axes" in e.params
            }
            if len(args) == 1 and axes == {(1,)}:
                return softmax(args[0])
        if kind in BY_ELEMENT:
            return BY_ELEMENT[kind](*args)
        if kind in BY_ROW and tuple(options["axes"]) == (1,):
            return BY_ROW[kind](args[0])
        if kind == "integer_pow":
            return power(args[0], nodes.number(options["y"]))
        if kind == "convert_element_type":
            return where(args[0], 1, 0) if variable.aval.dtype == jnp.bool else args[0]
        if kind in ("reshape", "squeeze", "broadcast_in_dim") and args[0].width in (1, width):
            return args[0]
        if kind == "concatenate" and options["dimension"] == 1:
            return nodes.concatenate(args)
        if kind == "split" and options["axis"] == 1:
            return nodes.take(args[0], int(sum(options["sizes"][: equation.outvars.index(variable)])), width)
        if kind == "slice" and variable.aval.ndim == 2 and set(options["strides"] or [1]) == {1}:
            return nodes.take(args[0], options["start_indices"][1], width)
        raise Unsupported(f"`step` uses the operation {kind}")


def _all_equations(jaxpr: Any) -> Iterator[Any]:
    """Those within a function that has a derivative rule, too."""
    for equation in jaxpr.eqns:
        yield equation
        if isinstance(inner := equation.params.get("call_jaxpr"), Jaxpr):
            yield from _all_equations(inner)


def _has_batch(variable: Any) -> bool:
    return ROWS in variable.aval.shape


def _row_width(variable: Any) -> int:
    shape = variable.aval.shape
    if len(shape) not in (1, 2) or shape[0] != ROWS or {0, ROWS} & set(shape[1:]):
        raise Unsupported("`step` makes a tensor that is not of shape (batch, width)")
    return math.prod(shape[1:])
