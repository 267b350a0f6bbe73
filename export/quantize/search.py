"""The files that are worth trying for a model, from the cheapest to the most exact."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kseq.export.micro import substitutes
from kseq.export.network import versions
from kseq.export.network.ir import Network, Operator
from kseq.export.quantize import plans, products
from kseq.export.quantize.calibration import Calibration
from kseq.export.quantize.integer import Quantizer, without_kernels
from kseq.export.quantize.observing import Runaway, observe
from kseq.export.quantize.plans import UP_TO_WEIGHTS, WITH_WEIGHTS, Plan
from kseq.export.quantize.ranges import PRODUCTS
from kseq.export.quantize.rounding import Sparing
from kseq.export.runtime.worker import isolated

Shrink = Callable[[bytes, Sparing], bytes]

_UNKNOWN_INPUTS = "the weights of the inputs in float, since no `calibration` shows their scales"
_SPARING = "narrow and small weights in float"


class Candidate(NamedTuple):
    content: bytes
    details: Mapping[str, Any] = {}  # For the report
    runaway: Runaway | None = None
    steps: Mapping[str, float] = {}  # The scales of the integer inputs and outputs


class Search(Protocol):
    """`asked` are the recipes for the file that was asked for. `repairs` give up some of its economy."""

    asked: Sequence[Any]
    repairs: Sequence[Any]

    def candidate(self, recipe: Any) -> Candidate | None: ...


class AsItIs:
    asked: Sequence[None] = (None,)
    repairs: Sequence[None] = ()

    def __init__(self, content: bytes) -> None:
        self._content = content

    def candidate(self, recipe: None) -> Candidate:
        return Candidate(self._content)


class SmallWeights:
    """`shrink` stores the weights in fewer bits, but for those that `asked` spares."""

    asked: Sequence[Sparing]
    repairs: Sequence[Sparing]

    def __init__(self, content: bytes, shrink: Shrink, asked: Sparing, may_spare: bool) -> None:
        self._content, self._shrink = content, shrink
        self.asked, self.repairs = [asked], [asked._replace(small=True)] * may_spare

    def candidate(self, recipe: Sparing) -> Candidate:
        repairs = [_UNKNOWN_INPUTS] * bool(recipe.input_widths) + [_SPARING] * recipe.small
        return Candidate(isolated(self._shrink, self._content, recipe), {"repairs": repairs})


class Integers:
    asked: Sequence[Plan]
    repairs: Sequence[Plan]

    def __init__(self, network: Network, data: Calibration, mode: str, micro: bool, may_spare: bool) -> None:
        self._network, self._data, self._micro = network, data, micro
        self.asked, repairs = plans.PLANS[mode]
        self.repairs = [plan for plan in repairs if may_spare or not plan.sparing]
        if micro:  # On a Cortex-M, 8-bit gates cost ten times what 16-bit ones do.
            self.asked = [plan for plan in self.asked if plan.rest > 8]
            if mode == "int8":  # A softmax in 16 bits takes 2 kB of arena for its tables, and none in float.
                self.repairs = [Plan(8, 16, 16, back=UP_TO_WEIGHTS), *self.repairs]
        self._prepared = functools.cache(self._prepare)

    def candidate(self, recipe: Plan) -> Candidate | None:
        network, quantizer = self._prepared(
            self._micro and recipe.front != WITH_WEIGHTS and not recipe.sparing
        )
        spectral = plans.around_transforms(network)
        lacking = without_kernels(network) - spectral
        floats, weighted = plans.in_float(network, recipe), set(filter(plans.has_weights, network.operators))
        is_all_float = bool(weighted) and weighted <= floats
        if is_all_float and not recipe.sparing:
            return None
        floats |= spectral | plans.with_neighbours(network, lacking)
        integer = quantizer(recipe, floats)
        while more := {quantizer.origins[op] for op in self._unsupported(integer)} - floats - lacking:
            lacking |= more
            integer = quantizer(recipe, floats | lacking)
        repairs = self._words(network, recipe) + ["Fourier transforms in float"] * bool(spectral)
        if lacking:
            names = {
                "attention" if op.name in PRODUCTS and not plans.has_weights(op) else op.name
                for op in lacking
            }
            repairs.append(f"{', '.join(sorted(names))} in float, for want of integer kernels")
        bits = {"weights": 8, "products": recipe.products, "gates": recipe.rest}
        bits = dict.fromkeys(bits, 32) if is_all_float else bits
        content = versions.written(substitutes.portable(integer) if self._micro else integer)
        steps = {name: x.grid.scale for name, x in (integer.inputs | integer.outputs).items() if x.grid}
        return Candidate(content, {"bits": bits, "repairs": repairs}, quantizer.runaway(), steps)

    def _unsupported(self, integer: Network) -> list[Operator]:
        if self._micro:
            return substitutes.unsupported(integer)
        return [op for op in integer.operators if versions.too_new(op) and op.operand.grid]

    def _prepare(self, fused: bool) -> tuple[Network, Quantizer]:
        network = products.fused(self._network) if fused else self._network
        network = products.with_even_rows(network) if self._micro else network
        return network, Quantizer(network, observe(network, self._data), self._micro)

    def _words(self, network: Network, plan: Plan) -> list[str]:
        words = []
        if plan.front:
            words.append(
                f"float inputs, {'up to' if plan.front == UP_TO_WEIGHTS else 'through'} the first weights"
            )
        elif plans.tests_padding(network):
            words.append("float inputs, so that quiet frames are not taken for padding")
        if plan.back:
            words.append(
                f"float outputs, {'after' if plan.back == UP_TO_WEIGHTS else 'with'} the last weights"
            )
        elif plan.ports > self.asked[0].ports:
            words.append("16-bit inputs and outputs")
        elif plan.wide_outputs:
            words.append("16-bit outputs")
        return words + ["float gates and states"] * (plan.rest == 32) + [_SPARING] * plan.sparing
