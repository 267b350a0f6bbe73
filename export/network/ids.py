"""Keeps ids within their tables. Micro checks none, and would read whatever lies beside the table."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from kseq.export.network.building import Builder
from kseq.export.network.ir import Network, Operator, Value, constant

# Operators whose output holds each value of the first input, and no other.
_KEEPERS = {"RESHAPE", "EXPAND_DIMS", "SQUEEZE", "TRANSPOSE", "CAST"}


def id_limits(network: Network) -> dict[str, int]:
    """For each input that picks rows, the rows of its smallest table. The caller must check it."""
    given = _sources(network)
    limits: dict[str, int] = {}
    for operator in network.operators:
        if operator.name == "GATHER" and (name := given.get(operator.inputs[1])):
            limits[name] = min(_rows(operator), limits.get(name, _rows(operator)))
    return limits


def check_ids(feed: Mapping[str, np.ndarray], limits: Mapping[str, int]) -> None:
    for name, rows in limits.items():
        if (outside := ~((feed[name] >= 0) & (feed[name] < rows))).any():
            raise ValueError(
                f"The input {name!r} takes ids from 0 to {rows - 1}. Received {feed[name][outside][0]}."
            )


def without_wrapping(network: Network) -> Network:
    """A negative id in an input no longer counts from the end of its table."""
    given, operators = _sources(network), []
    makers = {tensor: operator for operator in network.operators for tensor in operator.outputs}
    for operator in network.operators:
        if operator.name == "GATHER" and (plain := _before_wrapping(operator.inputs[1], makers)) in given:
            operator = dataclasses.replace(operator, inputs=[operator.inputs[0], plain])
        operators.append(operator)
    return dataclasses.replace(network, operators=operators).pruned()


def within_tables(network: Network, integer: bool) -> Network:
    """Each GATHER reads either an input, for which see `id_limits`, or ids that are clipped to its table."""
    given, add = _sources(network), Builder()
    makers = {tensor: operator for operator in network.operators for tensor in operator.outputs}
    for operator in network.operators:
        if operator.name == "GATHER" and operator.inputs[1].data is None:
            table, rows = operator.inputs
            plain = _before_wrapping(rows, makers)
            # A float input of an integer file gets a grid, and is then no longer known to hold ids.
            if plain not in given or (integer and network.inputs[given[plain]].is_float):
                plain = add("MAXIMUM", rows, constant(0, "int32"))
                plain = add("MINIMUM", plain, constant(_rows(operator) - 1, "int32"))
            operator = dataclasses.replace(operator, inputs=[table, plain])
        add.operators.append(operator)
    return dataclasses.replace(network, operators=add.operators)


def _before_wrapping(rows: Value, makers: dict[Value, Operator]) -> Value:
    """Keras counts negative ids from the end, by where(ids < 0, ids + n, ids). Not all boards add int32."""
    choice = makers.get(rows)
    if choice and choice.name in ("SELECT", "SELECT_V2"):
        test, plain = makers.get(choice.inputs[0]), choice.inputs[2]
        if test and test.name == "LESS" and test.inputs[0] is plain and test.inputs[1].data is not None:
            wrap = makers.get(choice.inputs[1])
            if not test.inputs[1].data.any() and wrap and wrap.name == "ADD" and wrap.inputs[0] is plain:
                return plain
    return rows


def _sources(network: Network) -> dict[Value, str]:
    """For each tensor that is an input, in some shape and type of number, the input's name."""
    found = {tensor: name for name, tensor in network.inputs.items() if not tensor.grid}
    for operator in network.operators:
        if operator.name in _KEEPERS and operator.inputs[0] in found and operator.outputs[0].dtype != bool:
            found[operator.outputs[0]] = found[operator.inputs[0]]
    return found


def _rows(gather: Operator) -> int:
    return gather.inputs[0].shape[gather.options.axis if gather.options else 0]
