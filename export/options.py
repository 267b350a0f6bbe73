"""The options of an export, checked before any work is done."""

import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kseq.export.errors import ExportError

INTEGER_MODES = ("int8", "int16x8")
QUANTIZATIONS = ("dynamic", "float16", *INTEGER_MODES)


@dataclass(frozen=True)
class Options:
    path: Path
    streaming: bool | None = None
    quantize: str | None = None
    calibration: Any = None
    target: str | None = None
    length: int | None = None
    example_inputs: Any = None
    tolerance: float | None = None
    is_c: bool = False

    @property
    def is_for_device(self) -> bool:
        """Such a file has one row, and no loop but its caller's."""
        return self.is_c or bool(self.target)

    def __post_init__(self) -> None:
        def refuse(name: str, accepted: str) -> ExportError:
            return ExportError(f"`{name}` must be {accepted}. Received: {name}={getattr(self, name)!r}")

        if self.streaming not in (True, False, None):
            raise refuse("streaming", "True, False or None")
        if self.quantize not in (None, *QUANTIZATIONS):
            raise refuse("quantize", f"None or one of {QUANTIZATIONS}")
        if self.target not in (None, "micro"):
            raise refuse("target", 'None or "micro"')
        if self.length is not None and not (_is(self.length, numbers.Integral) and self.length > 0):
            raise refuse("length", "None or a positive integer")
        if self.tolerance is not None and not (_is(self.tolerance, numbers.Real) and self.tolerance >= 0):
            raise refuse("tolerance", "None or a number that is not negative")
        if self.calibration is not None and self.quantize is None:
            raise ExportError(
                '`calibration` serves quantization. Pass a mode too, such as `quantize="int8"`.'
            )


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
