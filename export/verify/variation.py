"""The measure of a quantized file: its errors against how much each output varies, whatever its offset."""

from collections.abc import Iterator, Sequence

import numpy as np

from kseq.export.network.lowering import INFINITE

# How many times the tolerance each of these may be, where the average may be once.
WORST_CHANNEL, WORST_SEQUENCE, WORST_VALUE = 3.0, 5.0, 30.0
_SMALLEST_SHARE = 0.25  # Of a typical channel's variation, where channels are of one kind.
_CLEAR_PROBABILITY, _CLEAR_SCORE = 0.2, 0.5  # The margins of a clear decision; the second is in variations.
_MOST_QUANTITIES = 8  # More channels between −1 and 1 are taken for states or gates.
_EXAMPLES_OF_A_CLASS = 16

Pairs = Sequence[tuple[np.ndarray, np.ndarray]]  # The model's values and the file's, for some batches.


class Variation:
    """How one output of the model varies over `samples`, which are batches of its values.

    A channel is a place on the last axis, if that has `channels` places, or else the whole output.
    """

    def __init__(self, samples: Sequence[np.ndarray], channels: int) -> None:
        self._channels, self._is_float = channels, samples[0].dtype.kind == "f"
        values = np.concatenate([self._shaped(x).reshape(-1, channels) for x in samples])
        known = np.isfinite(values)
        counts, values = np.maximum(known.sum(0), 1), np.where(known, values, 0)
        self.count, self._centre = len(values), (values.sum(0, "float64") / counts).astype("float32")
        spread = np.sqrt(np.where(known, (values - self._centre) ** 2, 0).sum(0, "float64") / counts).astype(
            "float32"
        )
        low, high = values.min(initial=0), values.max(initial=0)
        typical, size = np.sqrt(np.mean(spread**2)), max(-low, high)
        # An output that never moves would otherwise be refused for one rounding of a float.
        typical = typical if typical > 1e-6 * size else 1e-4 * size
        self._typical = max(typical, 1e-15) if values.any() else 1.0
        self._is_probability = low >= 0 and high <= 1
        # Probabilities and many states share a unit, and one of them may hardly move. So may a rectifier.
        is_one_kind = self._is_probability or (low >= -1 and high <= 1 and channels > _MOST_QUANTITIES)
        is_noise = spread <= np.maximum(1e-6 * abs(self._centre), 1e-7 * max(-low, high))
        alike = is_one_kind | ((values == 0).mean(0) > 0.5) | is_noise
        self._spread = np.where(alike, np.maximum(spread, _SMALLEST_SHARE * self._typical), spread)

    def errors(self, typical: Pairs, notable: Pairs) -> Iterator[tuple[float, str]]:
        """Each kind of error, in units of the tolerance's, and words for it. Only `typical` is averaged."""
        if any(wanted.shape != got.shape for wanted, got in (*typical, *notable)):
            yield np.inf, "has another shape than the model's"
            return
        squares = np.concatenate([self._squares(*pair).reshape(-1, self._channels) for pair in typical]).mean(
            0
        )
        yield (average := np.sqrt(squares.mean())), f"is off by {average:.2g} of its variation on average"
        worst = np.sqrt(squares.max())
        yield worst / WORST_CHANNEL, f"is off by {worst:.2g} of its variation in channel {squares.argmax()}"
        pairs = [*typical, *notable]
        if self._is_float:
            worst = max(self.by_sequence(*pair).max() for pair in pairs)
            yield worst / WORST_SEQUENCE, f"is off by {worst:.2g} of its variation in one sequence"
        if self._is_float and not self._is_probability:
            worst = max(self._largest(*pair) for pair in pairs)
            yield worst / WORST_VALUE, f"is off by {worst:.2g} times its variation at one step"
        if self._is_float:
            yield from self._lost_decisions(pairs)

    def by_sequence(self, wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
        """Each row's error. A loud row is measured against itself."""
        if wanted.shape != got.shape:
            return np.array([np.inf])
        squares = self._squares(wanted, got).mean((1, 2))
        if not self._is_float:
            return np.sqrt(squares)
        if self._is_probability:  # One near a decision moves a long way in a sound file, so its unit is 1.
            return np.sqrt((self._squares(wanted, got) * self._spread**2).max(2).mean(1))
        return np.sqrt(squares / np.maximum(1, self._deviations(wanted).mean((1, 2))))

    def by_step(self, wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
        """The mean square of the error at each place in time, or at the end if there is no time axis."""
        if wanted.shape != got.shape:
            return np.array([np.inf])
        return self._squares(wanted, got).mean((0, 2)) / max(1, self._deviations(wanted).mean())

    def notable(self, samples: Sequence[np.ndarray]) -> list[int]:
        """Rows, counted through `samples`: those farthest from the usual, then each class's, rarest first."""
        if not self._is_float:
            return []
        distances = np.concatenate([self._deviations(x).max((1, 2)) for x in samples])
        holds = np.concatenate([self._clear(self._shaped(x))[0].any(1) for x in samples])  # [row, class]
        members = [np.flatnonzero(holds[:, c]) for c in np.argsort(holds.sum(0), kind="stable")]
        return [*np.argsort(-distances)[:3], *(i for rows in members for i in rows[:_EXAMPLES_OF_A_CLASS])]

    def _lost_decisions(self, pairs: Pairs) -> Iterator[tuple[float, str]]:
        made = lost = np.zeros(2 * self._channels + 1)
        for wanted, got in pairs:
            clear, kept = self._clear(self._shaped(wanted))[0], self._clear(self._shaped(got))[1]
            made, lost = made + clear.sum((0, 1)), lost + (clear & ~kept).sum((0, 1))
        shares = np.maximum(lost - 1, 0) / np.maximum(made, 1)  # One alone says little.
        worst = int(shares.argmax())
        kind = f"class {worst % self._channels}" if worst < 2 * self._channels else "no class"
        yield shares[worst], f"misses {lost[worst]:.0f} of the {made[worst]:.0f} clear decisions for {kind}"

    def _clear(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The decisions made clearly, and those made at all: a channel wins, it is on, or none is on."""
        values = np.nan_to_num(values, nan=-INFINITE)
        level, margin = (
            (0.5, _CLEAR_PROBABILITY) if self._is_probability else (0, _CLEAR_SCORE * self._typical)
        )
        top = np.partition(values, -min(2, self._channels), -1)[..., -2:]
        lead = np.where(values >= top[..., -1:], values - top[..., :1], -np.inf)
        margins = np.concatenate([lead, values - level, level - top[..., -1:]], -1)
        return (margins > margin) & (top[..., -1:] > -INFINITE), margins >= 0

    def _largest(self, wanted: np.ndarray, got: np.ndarray) -> float:
        return float(np.sqrt((self._squares(wanted, got) / np.maximum(1, self._deviations(wanted))).max()))

    def _deviations(self, values: np.ndarray) -> np.ndarray:
        squares = np.nan_to_num(((self._shaped(values) - self._centre) / self._spread) ** 2)
        return squares if self._is_float else np.zeros_like(squares)

    def _squares(self, wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
        if not self._is_float:  # An id is right or wrong. At the tolerance of 0.1, one in 25 may be wrong.
            return self._shaped(wanted != got) / 4
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(got - wanted, nan=INFINITE).clip(-INFINITE, INFINITE)
            # No integer holds a score of "never". It need only stay negative.
            unknown = np.isnan(self._shaped(wanted)) & self._in_rows(~((wanted < 0) & (got >= 0)))
        return np.where(unknown, 0, np.minimum(np.abs(self._in_rows(errors)) / self._spread, INFINITE) ** 2)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        """As [row, place, channel], with NaN for what is no ordinary number."""
        values = self._in_rows(values).astype("float32", copy=False)
        return np.where(np.abs(values) < INFINITE, values, np.nan) if self._is_float else values

    def _in_rows(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values) if values.ndim else 1, -1, self._channels)
