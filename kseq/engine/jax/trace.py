"""Reads a step on JAX, from its jaxpr."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from kseq.base.trees import tensors_of, with_tensors
from kseq.engine.jax.translate import ROWS, WITH_A_RULE, JaxprTranslator
from kseq.engine.step import Findings, StepInputs
from kseq.private.jax import Jaxpr, Literal, Tracer, own_function_name

_RULED = "custom_jvp", "custom_vjp", "call_hi_primitive"  # Each brings a derivative rule.


def trace(function: Callable[[StepInputs], Any], specs: StepInputs) -> Findings:
    jaxpr, results = _jaxpr(function, specs, ROWS)
    if any(isinstance(value, Tracer) for value in jaxpr.consts):
        return Findings(only_plain="`step` reads a traced value that is not the cell's own")
    digest = hashlib.sha256()
    ruled = [e for e in _walk(jaxpr, digest) if e.primitive.name.startswith(_RULED)]
    return Findings(
        digest.digest(),
        lambda: JaxprTranslator(jaxpr, specs, results, _reads_batch_size(function, specs)),
        only_plain="`step` acts outside the step" if jaxpr.effects else "",
        has_own_gradient=any(own_function_name(equation) not in WITH_A_RULE for equation in ruled),
    )


def logger(specs: StepInputs) -> Callable[[Callable[..., Any]], bytes | None]:
    return lambda function: None  # Tracing is as quick.


def _jaxpr(function: Callable[[StepInputs], Any], specs: StepInputs, rows: Any) -> Any:
    shapes = [
        jax.ShapeDtypeStruct([rows if n is None else n for n in s.shape], s.dtype) for s in tensors_of(specs)
    ]
    with jax.disable_jit():  # JAX's compound functions are then spelled out.
        return jax.make_jaxpr(lambda flat: function(with_tensors(specs, flat)), return_shape=True)(shapes)


def _reads_batch_size(function: Callable[[StepInputs], Any], specs: StepInputs) -> bool:
    """A fixed size would be one more literal. A symbolic one shows, or cannot be traced."""
    try:
        jaxpr, _ = _jaxpr(function, specs, *jax.export.symbolic_shape("rows"))
    except Exception:
        return True
    return any(equation.primitive.name == "dim_as_value" for equation in jaxpr.eqns)


def _walk(jaxpr: Any, digest: Any) -> Iterator[Any]:
    """Every equation, inner ones too. `digest` is given all about them but the functions that they hold."""
    places = {variable: place for place, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def note_array(value: Any) -> None:
        is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())

    def note(variables: Any) -> None:
        for variable in variables:
            if isinstance(variable, Literal):
                note_array(variable.val)
            place = None if isinstance(variable, Literal) else places.setdefault(variable, len(places))
            digest.update(f"{place}{variable.aval.dtype}{variable.aval.shape}".encode())

    note(list(places))
    for value in jaxpr.consts:
        note_array(value)
    for equation in jaxpr.eqns:
        yield equation
        digest.update(equation.primitive.name.encode())
        note((*equation.invars, *equation.outvars))
        for value in jax.tree.leaves(equation.params):
            if isinstance(value, Jaxpr):
                yield from _walk(value, digest)
            elif isinstance(value, np.ndarray):
                note_array(value)
            elif " at 0x" not in (text := repr(value)):
                digest.update(f"{text},".encode())
    note(jaxpr.outvars)
