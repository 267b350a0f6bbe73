"""All that kseq uses of JAX's names that are private, or that it does not promise to keep.

tests/test_private.py checks that each name still exists.
"""

from typing import Any

from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Literal

__all__ = ["Literal", "Tracer", "eval_jaxpr"]


def own_function_name(custom_jvp_call: Any) -> str | None:
    """The name of the function with a derivative rule that an equation calls, if that is one of JAX's."""
    source = custom_jvp_call.params["call_jaxpr"].jaxpr.debug_info
    return source.func_name if "_src" in source.func_src_info else None


def part_of(jaxpr: Any, **changes: Any) -> Any:
    """A jaxpr with other inputs, outputs and equations."""
    return jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names(), **changes)
