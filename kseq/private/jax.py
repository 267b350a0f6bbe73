"""All that kseq uses of JAX's names that are private, or that it does not promise to keep.

tests/test_private.py checks that each name still exists.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Jaxpr, Literal, Primitive, get_opaque_trace_state
from jax.interpreters import mlir

from kseq.private.keras import EXPORTER
from kseq.private.patching import is_called_from

__all__ = ["Jaxpr", "Literal", "Tracer", "eval_jaxpr"]


def own_function_name(call: Any) -> str | None:
    """The name of the function with a derivative rule that an equation calls, if that is one of JAX's."""
    if call.primitive.name != "custom_jvp_call":
        return None
    source = call.params["call_jaxpr"].debug_info
    return source.func_name.lstrip("_") if "_src" in source.func_src_info else None


def plain_jaxpr(function: Callable[..., Any], *shapes: Any) -> Any:
    """The function's jaxpr, with JAX's high-level primitives, such as `searchsorted`, spelled out."""
    return jax.jit(function).trace(*shapes).lojax.jaxpr


def scan_counts(params: Any) -> tuple[int, int]:
    """How many of a scan's inputs are fixed, and how many sequences it takes or gives."""
    fixed, carried, read = map(len, params["ft_in"].unpack())
    return fixed, read + len(params["ft_out"]) - carried


def part_of(jaxpr: Any, **changes: Any) -> Any:
    """A jaxpr with other inputs, outputs and equations."""
    return jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names(), **changes)


def current_trace() -> Any:
    """Something that is equal within one trace, and not within a function that this trace compiles."""
    return get_opaque_trace_state()


def tracing_for_a_file() -> bool:
    return is_called_from(EXPORTER, "jax._src.export.", "jax.experimental.jax2tf.")


def local_or_portable(operation: Any, *inputs: Any) -> list[Any]:
    """`operation.local`, after its `prepare`, on this process's CPU. Anywhere else, `operation.portable`."""
    return jax.custom_batching.sequential_vmap(functools.partial(_either.bind, operation=operation))(*inputs)


def _lower(context: Any, *inputs: Any, operation: Any) -> Any:
    module = context.module_context
    if module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",):
        return mlir.lower_fun(operation.portable)(context, *inputs)
    operation.prepare()
    return mlir.lower_fun(operation.local)(context, *inputs)


_either = Primitive("kseq_local_or_portable")
_either.multiple_results = True
_either.def_impl(lambda *inputs, operation: operation.local(*inputs))
_either.def_abstract_eval(lambda *inputs, operation: jax.make_jaxpr(operation.local)(*inputs).out_avals)
mlir.register_lowering(_either, _lower)

# Stands in a trace, which is only read, for work whose `results` have these types.
opaque = Primitive("kseq_mark")
opaque.multiple_results = True
opaque.def_abstract_eval(lambda *inputs, index, results: results)
