"""Lets a stream that takes whole blocks, and warms up, be fed any number of frames."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from kseq.base.ports import Arrays, Port

_TAKEN, _PENDING, _LATEST = "frames_taken", "pending_", "latest_"


class Pace(NamedTuple):
    """After `n` input frames, `n * rate - delay` frames of an output are known."""

    rate: Fraction
    delay: int


class Blocks:
    """Holds back the frames that fill no block yet, and drops the output frames from before the start.

    Attributes:
        is_plain: Whether there is never anything to hold back or to drop.
    """

    def __init__(
        self, size: int, timed: Sequence[str], paces: Mapping[str, Pace], outputs: Sequence[Port]
    ) -> None:
        self.size, self.paces, self._timed, self._outputs = size, paces, timed, outputs
        self._warm = max((-(-pace.delay // pace.rate) for pace in paces.values()), default=0)
        self.is_plain = size == 1 and not self._warm
        self.reset()

    def reset(self) -> None:
        self._pending: Arrays = {}
        self._latest: Arrays = {}
        self._taken = 0

    @property
    def rate(self) -> Any:
        return self._shared("rate", Fraction(1, self.size))

    @property
    def delay(self) -> Any:
        return self._shared("delay", 0)

    def _shared(self, field: str, otherwise: Any) -> Any:
        values = {name: getattr(pace, field) for name, pace in self.paces.items()}
        return values if len(set(values.values())) > 1 else next(iter(values.values()), otherwise)

    def feed(self, inputs: Arrays, run: Callable[[Arrays], Arrays]) -> Arrays:
        """`run` takes whole blocks. If it raises, nothing here has changed."""
        if self._pending:
            inputs = inputs | {
                name: np.concatenate([x, inputs[name]], 1) for name, x in self._pending.items()
            }
        rows, frames = inputs[self._timed[0]].shape[:2]
        whole, pending = frames - frames % self.size, {}
        if whole < frames:
            pending = {name: inputs[name][:, whole:].copy() for name in self._timed}
            inputs = inputs | {name: inputs[name][:, :whole] for name in self._timed}
        outputs = run(inputs) if whole else {port.name: self._meanwhile(port, rows) for port in self._outputs}
        if len(self.paces) < len(outputs) and whole:
            self._latest = {name: value.copy() for name, value in outputs.items() if name not in self.paces}
        if self._taken < self._warm:
            for name, (rate, delay) in self.paces.items():
                outputs[name] = outputs[name][:, max(delay - int(self._taken * rate), 0) :]
            self._taken += whole
        self._pending = pending
        return outputs

    def _meanwhile(self, port: Port, rows: int) -> np.ndarray:
        if port.name in self._latest:
            return self._latest[port.name].copy()
        shape = port.sized(rows) if port.shape else ()
        return np.zeros(
            (rows, 0, *shape[2:]) if port.name in self.paces else shape,
            "float32" if port.scale else port.dtype,
        )

    def state(self, rows: int) -> Arrays:
        """What a stream must keep, beside its layers' states, to be resumed."""
        if self.is_plain:
            return {}
        held = {_PENDING + name: value.copy() for name, value in self._pending.items()}
        latest = {_LATEST + name: value.copy() for name, value in self._latest.items()}
        return {_TAKEN: np.full((rows, 1), self._taken), **held, **latest}

    def resumed(self, state: Mapping[str, Any]) -> Arrays:
        """Takes what `state()` put into `state`, and returns the rest."""
        rest = dict(state)
        if not self.is_plain:
            if _TAKEN not in rest:
                raise ValueError(
                    f"The state lacks {_TAKEN!r}. Set all that `state` gave. Received {list(rest)}."
                )
            self._taken = int(np.max(rest.pop(_TAKEN)))
            self._pending, self._latest = (
                {name: np.array(rest.pop(prefix + name)) for name in names if prefix + name in rest}
                for prefix, names in (
                    (_PENDING, self._timed),
                    (_LATEST, [port.name for port in self._outputs]),
                )
            )
        return rest
