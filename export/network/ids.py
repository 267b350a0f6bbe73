"""Finds the inputs that are rows of a table, so that they can be checked before a runtime reads it."""

from kseq.export.network.ir import Network, Operator, Value

# Operators whose output holds each value of the first input, and no other.
_KEEPERS = {"RESHAPE", "EXPAND_DIMS", "SQUEEZE", "TRANSPOSE", "CAST"}


def sources(network: Network) -> dict[Value, str]:
    """For each tensor that is an input, in some shape and type of number, the input's name."""
    found = {tensor: name for name, tensor in network.inputs.items() if not tensor.grid}
    for operator in network.operators:
        if operator.name in _KEEPERS and operator.inputs[0] in found and operator.outputs[0].dtype != bool:
            found[operator.outputs[0]] = found[operator.inputs[0]]
    return found


def table_rows(gather: Operator) -> int:
    return gather.inputs[0].shape[gather.options.axis if gather.options else 0]


def id_limits(network: Network) -> dict[str, int]:
    """For each input that picks rows, the rows of its smallest table."""
    given, limits = sources(network), {}
    for operator in network.operators:
        if operator.name == "GATHER" and (name := given.get(operator.inputs[1])):
            limits[name] = min(table_rows(operator), limits.get(name, table_rows(operator)))
    return limits
