"""A function of two positions, `i` and `j`, that repeats itself along the sequence."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

LONGEST_LAG, LONGEST_PERIOD = 4096, 256
LAGS = np.arange(-LONGEST_LAG, LONGEST_LAG + 1)


class LagTable(NamedTuple):
    """It is `values[i % period, j - i] + step * (i // period)`, with one column or one for each of `LAGS`."""

    values: np.ndarray
    step: float = 0.0

    @classmethod
    def of(cls, number: Any, step: float = 0.0) -> "LagTable":
        return cls(np.full((1, 1), number, float), step)

    @property
    def period(self) -> int:
        return len(self.values)

    @property
    def number(self) -> float | None:
        """Its value, if that is the same everywhere."""
        return float(self.values.item()) if self.values.size == 1 and not self.step else None

    @property
    def full(self) -> np.ndarray:
        return np.broadcast_to(self.values, (self.period, len(LAGS)))

    def repeated(self, times: int) -> "LagTable":
        """The same function, with a period that many times as long."""
        return LagTable(
            np.concatenate([self.values + self.step * n for n in range(times)]), self.step * times
        )

    def turned(self) -> "LagTable":
        """With `i` and `j` swapped."""
        if self.number is not None or (self.period == 1 and not self.step):
            return LagTable(self.values[:, ::-1])
        periods, phases = np.divmod(np.arange(self.period)[:, None] + LAGS, self.period)
        return LagTable(self.full[phases, LONGEST_LAG - LAGS] + self.step * periods, self.step)


UNKNOWN = LagTable.of(np.nan)


def with_one_period(tables: Sequence[LagTable]) -> list[LagTable]:
    period = math.lcm(*(table.period for table in tables))
    return [t if t.number is not None else t.repeated(period // t.period) for t in tables]
