"""Traces a cell's step with JAX, and translates the jaxpr into a program."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from kseq.base.trees import Tensor, tensors_of, with_tensors
from kseq.engine.job import Job, Operands
from kseq.engine.step import assemble, isolated_step, step_shapes
from kseq.private.jax import Literal, Tracer, eval_jaxpr, own_function_name, part_of
from kseq.program import Node, Program, Unsupported, composites, nodes
from kseq.program.composites import less, select
from kseq.program.nodes import Matrix, apply

_ROWS = 65_521  # A batch size that no width will equal, so that it marks the values with a row each.

_SAME = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "and": "multiply",
    "div": "divide",
    "neg": "negate",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "logistic": "sigmoid",
    "stop_gradient": "stop_gradient",
} | {name: name for name in nodes.FUNCTIONS}

_COMPOSED: dict[str, Callable[..., Node]] = {
    "copy": lambda a: a,
    "square": lambda a: a * a,
    "rsqrt": lambda a: 1 / apply("sqrt", a),
    "pow": composites.power,
    "abs": composites.absolute,
    "sign": composites.sign,
    "ceil": lambda a: -apply("floor", -a),
    "max": composites.maximum,
    "min": composites.minimum,
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: apply("less_equal", b, a),
    "ne": lambda a, b: 1 - apply("equal", a, b),
    "not": lambda a: 1 - a,
    "or": lambda a, b: select(a, 1, b),
    "select_n": lambda which, a, b: select(which, b, a),
    "erfc": lambda a: 1 - apply("erf", a),
}
# JAX's own functions that have a derivative rule. Any other rule must be obeyed, so is not translated.
_WITH_A_RULE: dict[str, Callable[..., Node]] = {
    "relu": composites.relu,
    "relu6": lambda a: select(apply("less_equal", 6, a), 6, composites.relu(a)),
    "logaddexp": lambda a, b: b + composites.softplus(a - b),
}
_ACROSS_A_ROW: dict[str, Callable[[Node], Node]] = {
    "reduce_sum": lambda a: nodes.reduce("sum", a),
    "reduce_max": lambda a: nodes.reduce("largest", a),
    "reduce_min": lambda a: -nodes.reduce("largest", -a),
}


class TracedStep:
    def __init__(self, job: Job, operands: Operands) -> None:
        def spec(shape: Sequence[int | None], dtype: Any) -> Any:
            return jax.ShapeDtypeStruct([_ROWS if size is None else size for size in shape], dtype)

        self._job, self._specs = job, step_shapes(job, operands, spec)
        with jax.disable_jit():  # JAX's compound functions are then spelled out.
            self._closed, self._results = jax.make_jaxpr(
                lambda tensors: isolated_step(job, with_tensors(self._specs, tensors)), return_shape=True
            )(tensors_of(self._specs))

    @functools.cached_property
    def fingerprint(self) -> int | None:
        """Changes with anything that the step reads from outside. None if some of that is being traced."""
        if any(isinstance(value, Tracer) for value in self._closed.consts):
            return None
        return hash(
            (str(self._closed.jaxpr), *(np.asarray(value).tobytes() for value in self._closed.consts))
        )

    def translate(self, operands: Operands) -> tuple[Program, Callable[[Sequence[Tensor]], list[Tensor]]]:
        """The program, and the function from the recurrent bias and own weights to its derived operands."""
        jaxpr, constants = self._closed.jaxpr, self._closed.consts
        given, results = with_tensors(self._specs, jaxpr.invars), with_tensors(self._results, jaxpr.outvars)
        translator = _Translator(jaxpr, len(tensors_of(operands)))
        program = assemble(self._job, operands, given, results, translator.bind, translator.node)
        shared = part_of(
            jaxpr,
            invars=tensors_of((given.recurrent_bias, given.own_weights)),
            outvars=[variable for variable, _ in translator.derived],
            eqns=[e for e in jaxpr.eqns if translator.of_rows.isdisjoint(e.outvars)],
        )

        def derive(weights: Sequence[Tensor]) -> list[Tensor]:
            """Matrices come out as (rows, columns), and all else flat."""
            found = zip(eval_jaxpr(shared, constants, *weights), translator.derived, strict=True)
            return [
                v.astype("float32").ravel() if flip is None else v.T if flip else v for v, (_, flip) in found
            ]

        return program, derive


class _Translator:
    def __init__(self, jaxpr: Any, first_derived: int) -> None:
        self._first_derived, self._nodes = first_derived, dict[Any, Node]()
        self._equations = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        self.derived: list[tuple[Any, bool | None]] = []  # With whether a matrix is to be transposed
        self.of_rows = {variable for variable in jaxpr.invars if _ROWS in variable.aval.shape}
        for variable, equation in self._equations.items():
            if _ROWS in variable.aval.shape or any(map(self._has_rows, equation.invars)):
                self.of_rows.add(variable)

    def bind(self, variable: Any, node: Node) -> None:
        self._nodes[variable] = node

    def node(self, variable: Any) -> Node:
        if isinstance(variable, Literal) and not variable.aval.shape:
            return nodes.number(float(variable.val))
        if not self._has_rows(variable):
            return self._shared(variable)
        if variable not in self._nodes:
            if variable.aval.dtype not in (jnp.float32, jnp.bool):
                raise Unsupported(f"`step` computes in {variable.aval.dtype}")
            self._nodes[variable] = nodes.widen(self._translate(variable), _row_width(variable))
        return self._nodes[variable]

    def _has_rows(self, variable: Any) -> bool:
        return not isinstance(variable, Literal) and variable in self.of_rows

    def _shared(self, variable: Any) -> Node:
        shape = variable.aval.shape
        if math.prod(shape[:-1]) != 1:
            raise Unsupported(f"`step` combines rows with a tensor of shape {shape}")
        return nodes.leaf("parameter", self._derive(variable, None), math.prod(shape))

    def _derive(self, variable: Any, transposed: bool | None) -> int:
        if (variable, transposed) not in self.derived:
            self.derived.append((variable, transposed))
        return self._first_derived + self.derived.index((variable, transposed))

    def _translate(self, variable: Any) -> Node:
        equation, width = self._equations[variable], _row_width(variable)
        kind, inputs, options = equation.primitive.name, equation.invars, equation.params
        if kind == "dot_general" and not self._has_rows(inputs[1]) and inputs[1].aval.ndim == 2:
            (left, right), batched = options["dimension_numbers"]
            if tuple(left) == (1,) and not batched[0]:
                operand = self.node(inputs[0])
                return nodes.matmul(
                    operand, Matrix(self._derive(inputs[1], right[0] == 1), operand.width, width)
                )
        args = [self.node(value) for value in inputs]
        if kind in _SAME:
            return apply(_SAME[kind], *args)
        if kind in _COMPOSED:
            return _COMPOSED[kind](*args)
        if kind == "custom_jvp_call" and (name := own_function_name(equation)) in _WITH_A_RULE:
            return _WITH_A_RULE[name](*args)
        if kind in _ACROSS_A_ROW and tuple(options["axes"]) == (1,):
            return _ACROSS_A_ROW[kind](args[0])
        if kind == "round" and options["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return composites.round_to_even(args[0])
        if kind == "integer_pow":
            return composites.power(args[0], nodes.number(options["y"]))
        if kind == "convert_element_type":
            return select(args[0], 1, 0) if variable.aval.dtype == jnp.bool else args[0]
        if kind in ("reshape", "squeeze", "broadcast_in_dim") and args[0].width in (1, width):
            return args[0]
        if kind == "concatenate" and options["dimension"] == 1:
            return nodes.concatenate(args)
        if kind == "split" and options["axis"] == 1:
            return nodes.take(args[0], int(sum(options["sizes"][: equation.outvars.index(variable)])), width)
        if kind == "slice" and variable.aval.ndim == 2 and set(options["strides"] or [1]) == {1}:
            return nodes.take(args[0], options["start_indices"][1], width)
        raise Unsupported(f"`step` uses the operation {kind}")


def _row_width(variable: Any) -> int:
    shape = variable.aval.shape
    if len(shape) not in (1, 2) or shape[0] != _ROWS or {0, _ROWS} & set(shape[1:]):
        raise Unsupported("`step` makes a tensor that is not of shape (batch, width)")
    return math.prod(shape[1:])
