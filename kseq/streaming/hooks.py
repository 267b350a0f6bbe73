"""The methods by which a model speaks for itself to `Stream` and the exporters. It may have any of them."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from kseq.base.ports import Arrays


@runtime_checkable
class HasStandIn(Protocol):
    def export_model(self, streaming: bool) -> Any:
        """The Keras model to export or stream in its place."""


@runtime_checkable
class DeclaresInputs(Protocol):
    def export_inputs(self) -> Any:
        """Its inputs, as `keras.Input`s in the structure that `call` takes."""


@runtime_checkable
class DrawsExamples(Protocol):
    def export_examples(self, random: np.random.Generator, batch: int, length: int) -> Any:
        """Valid inputs of that size."""


@runtime_checkable
class MeasuresError(Protocol):
    def export_error(self, inputs: Arrays, expected: Arrays, actual: Arrays) -> float: ...


@runtime_checkable
class TakesEmptyInputs(Protocol):
    def export_empty_inputs(self) -> Sequence[str]:
        """The names of inputs that may have no steps."""


@runtime_checkable
class HasMetadata(Protocol):
    def export_metadata(self) -> dict[str, Any]:
        """What `load(path).metadata` gives. It is stored as JSON."""
