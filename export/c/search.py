"""The C files that are worth trying for a model, from the cheapest to the most exact."""

import functools
from collections.abc import Sequence

from kseq.export.c.source import printed
from kseq.export.c.weighing import Precision, with_even_operands
from kseq.export.network.ir import Network
from kseq.export.quantize import plans
from kseq.export.quantize.calibration import Calibration
from kseq.export.quantize.observing import Observations, observe
from kseq.export.quantize.search import Candidate
from kseq.export.runtime.worker import isolated


class Printing:
    asked: Sequence[Precision]
    repairs: Sequence[Precision] = ()

    def __init__(
        self, network: Network, name: str, mode: str | None, data: Calibration | None, may_spare: bool
    ) -> None:
        self._network, self._name, self._data = with_even_operands(network) if mode else network, name, data
        self.asked = [Precision(mode, coarse=True)] * (mode == "dynamic") + [Precision(mode)]
        if mode == "int8":
            # With 16 bits, a quiet frame would be taken for padding.
            self.asked = [Precision(mode, ports=32 if plans.tests_padding(network) else 16)]
            self.repairs = [Precision(mode, ports=32), Precision(mode, ports=32, state=32)]
        if mode and may_spare:
            self.repairs = [*self.repairs, [*self.asked, *self.repairs][-1]._replace(sparing=True)]

    def candidate(self, recipe: Precision) -> Candidate:
        observed = self._observed if recipe.mode == "int8" else None
        source, description = isolated(printed, self._network, self._name, recipe, observed)
        words = {
            "32-bit inputs and outputs": recipe.ports > 16,
            "32-bit state": recipe.state > 16 and bool(description.states),
            "narrow and small weights in 32 bits": recipe.sparing,
        }
        details = {"repairs": [text for text, holds in words.items() if holds]} if recipe.mode else {}
        steps = {port.name: port.scale for port in (*description.inputs, *description.outputs) if port.scale}
        return Candidate(source, details, observed and observed.runaway, steps)

    @functools.cached_property
    def _observed(self) -> Observations:
        assert self._data
        return observe(self._network, self._data)
