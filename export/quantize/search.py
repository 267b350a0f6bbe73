"""Chooses how many bits an integer file keeps, by running the candidates."""

from collections.abc import Sequence

import numpy as np

from kseq.base.ports import Arrays
from kseq.export.network import ir as networks
from kseq.export.network.ir import Network
from kseq.export.quantize.calibration import Runs
from kseq.export.quantize.integer import BitWidths, Quantizer
from kseq.export.quantize.ranges import Ranges
from kseq.export.runtime import runners

# From the cheapest to the most exact.
CANDIDATES = {
    "int8": (BitWidths(8, 8, 8), BitWidths(8, 8, 16), BitWidths(8, 16, 16)),
    "int16x8": (BitWidths(16, 16, 16),),
}
# The error that a cheaper candidate may add to any output or state, relative to how much that varies.
_AFFORDABLE = 0.03
_SENSITIVE = 0.1  # A model that even the best candidate disturbs this much gets that one.
_MOST_TRIED = 16
_CHUNK = 8


def integer_file(
    network: Network, runs: Runs, candidates: Sequence[BitWidths], micro: bool
) -> tuple[bytes, BitWidths]:
    quantizer = Quantizer(network, Ranges(network, runs), micro)
    *cheaper, best = candidates
    if micro:  # The conversions between two widths would take more arena than 8-bit products save.
        cheaper = [widths for widths in cheaper if widths.products == widths.rest]
    fallback = networks.write(quantizer(best))
    if cheaper:
        trials = [runs.sequences[:_MOST_TRIED], *([[runs.stream]] if runs.stream else [])]
        exact = _results(networks.write(network), trials)
        unavoidable = np.minimum(_errors(exact, _results(fallback, trials)), _SENSITIVE)
        for widths in cheaper:
            content = networks.write(quantizer(widths))
            if (_errors(exact, _results(content, trials)) ** 2 - unavoidable**2).max() <= _AFFORDABLE**2:
                return content, widths
    return fallback, best


def _results(content: bytes, trials: Sequence[Sequence[Arrays]]) -> list[np.ndarray]:
    """For each trial and each output and state, all its values, with channels in columns."""
    runner, results = runners.open_bytes(content), []
    timed = runner.session.metadata["timed"] if runner.streaming else ()
    for runs in trials:
        seen = []
        for run in runs:
            runner.reset()
            size = _CHUNK * next((port.shape[1] or 1 for port in runner.inputs if port.name in timed), 1)
            for t in range(0, run[timed[0]].shape[1] if timed else 1, size):
                outputs = runner.feed(run | {name: run[name][:, t : t + size] for name in timed})
                seen.append([*outputs.values(), *runner.state.values()])
        results += [
            np.concatenate([x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1) for x in values], dtype=float)
            for values in zip(*seen, strict=True)
        ]
    return results


def _errors(exact: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> np.ndarray:
    spreads = [max(a.var(axis=0).mean(), 0.01 * np.mean(a**2), 1e-20) for a in exact]
    return np.sqrt(
        [np.mean((a - b) ** 2) / spread for a, b, spread in zip(exact, found, spreads, strict=True)]
    )
