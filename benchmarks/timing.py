"""Interleaved timing and plain tables, shared by the benchmarks."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np


def interleaved(
    calls: Mapping[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.03
) -> dict[str, float]:
    """The median seconds of each call. The calls take turns, so that a slow spell hits all of them alike."""
    repeats = {}
    for name, call in calls.items():
        call()  # Compiles.
        repeats[name] = max(1, int(seconds / seconds_of(call)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.02)  # Lets the last library's threads stop spinning.
            times[name].append(seconds_of(call, repeats[name]))
    return {name: float(np.median(values)) for name, values in times.items()}


def seconds_of(call: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def geometric_mean(ratios: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(ratios)))))


def print_row(cells: Sequence[object], heading: bool = False) -> None:
    """One row of a Markdown table, printed as soon as it is measured."""
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)
    if heading:
        print("|" + "---|" * len(cells), flush=True)


def print_means(ratios: Mapping[str, Sequence[float]]) -> None:
    print()
    print_row(["Ratios", "Geometric mean", "Range"], True)
    for name, values in ratios.items():
        print_row([name, geometric_mean(values), f"{min(values):.2f} to {max(values):.2f}"])
