"""Times a whole training step through `model.fit`, beside stock Keras and PyTorch.

    python benchmarks/training.py                 the usual sizes
    python benchmarks/training.py --seed 7        sizes drawn from that range
    python benchmarks/training.py --range wide    batch 1 to 256, 10 to 2,000 steps, 16 to 512 units

Every model is one recurrent layer that returns sequences, Dense(1), mean squared error and Adam.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import torch
from fitting import Fitter, peak_megabytes, regressor
from timing import geometric_mean, interleaved, print_row, seconds_of

import kseq

GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
PEERS = ("Keras", "Keras XLA", "PyTorch")


class Size(NamedTuple):
    batch: int
    steps: int
    features: int
    units: int


LISTED = {
    "usual": [(8, 200, 16, 32), (32, 100, 32, 64), (32, 100, 128, 128), (64, 50, 256, 256)],
    "wide": [(1, 100, 16, 16), (1, 200, 64, 256), (256, 10, 32, 64), (4, 2000, 16, 48), (32, 40, 512, 512)],
}
LIMITS = {"usual": ((8, 40, 16, 32), (64, 200, 300, 300)), "wide": ((1, 10, 8, 16), (256, 2000, 512, 512))}
MOST_OPERATIONS = 2e11  # A drawn case that needs more than this a step is drawn again.


def operations(size: Size, gates: int) -> int:
    """Of the matrix products: forward, to the state, and to the weights. The input needs no gradient."""
    return 2 * size.batch * size.steps * gates * size.units * (2 * size.features + 3 * size.units)


def drawn_sizes(name: str, seed: int, count: int) -> list[Size]:
    random, sizes = np.random.default_rng(seed), []
    while len(sizes) < count:
        size = Size(*np.exp(random.uniform(*np.log(LIMITS[name]))).round().astype(int).tolist())
        if operations(size, 4) <= MOST_OPERATIONS:
            sizes.append(size)
    return sizes


def torch_step(cell: str, x: np.ndarray, y: np.ndarray, units: int) -> Callable[[], None]:
    layer = getattr(torch.nn, cell.removeprefix("Simple"))(x.shape[2], units, batch_first=True)
    head, inputs, targets = torch.nn.Linear(units, 1), torch.from_numpy(x), torch.from_numpy(y)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(head(layer(inputs)[0]), targets).backward()
        optimizer.step()

    return step


def peak_rate() -> float:
    """Operations a second in a large matrix product, by the faster of TensorFlow's and PyTorch's."""
    a = np.random.default_rng(0).normal(size=(2048, 2048)).astype("float32")
    ours, theirs = keras.ops.convert_to_tensor(a), torch.from_numpy(a)
    times = interleaved({"tensorflow": lambda: ours @ ours, "torch": lambda: theirs @ theirs})
    return 2 * len(a) ** 3 / min(times.values())


def measure(cell: str, size: Size, rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    """The seconds of a step, and of the first `fit`, which traces and compiles."""
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(*size[:2], width)).astype("float32") for width in (size.features, 1))

    def fitter(library: object, **options: bool) -> Fitter:
        layer = getattr(library, cell)(size.units, return_sequences=True)
        return Fitter(regressor(x, [layer], **options), x, y)

    fitters = {
        "kseq": fitter(kseq),
        "Keras": fitter(keras.layers),
        "Keras XLA": fitter(keras.layers, jit_compile=True),
    }
    step = torch_step(cell, x, y, size.units)
    step()
    repeats = max(2, int(Fitter.SECONDS / seconds_of(step)))
    timers = {name: each.step_seconds for name, each in fitters.items()} | {
        "PyTorch": lambda: seconds_of(step, repeats)
    }
    times = []
    for _ in range(rounds):
        times.append([(time.sleep(0.02), timer())[1] for timer in timers.values()])
    return dict(zip(timers, np.median(times, 0), strict=True)), {
        n: f.first_seconds for n, f in fitters.items()
    }


def plot(results: dict[tuple[str, Size], dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(GATES), figsize=(11, 3.4), sharey=True, layout="constrained")
    for axis, cell in zip(axes, GATES, strict=True):
        cases = {size: times for (name, size), times in results.items() if name == cell}
        for index, peer in enumerate(PEERS):
            ratios = [times[peer] / times["kseq"] for times in cases.values()]
            axis.barh(np.arange(len(cases)) + (index - 1) * 0.27, ratios, 0.27, label=peer)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(title=cell, xlabel="peer's time ÷ kseq's", yticks=range(len(cases)))
        axis.set_yticklabels([", ".join(map(str, size)) for size in cases])
    axes[0].set_ylabel("batch, steps, features, units")
    axes[0].invert_yaxis()
    axes[-1].legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--range", choices=LISTED, default="usual")
    parser.add_argument("--seed", type=int, help="draw the sizes from this seed")
    parser.add_argument("--count", type=int, default=4, help="how many sizes to draw")
    parser.add_argument("--cells", nargs="+", choices=GATES, default=list(GATES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="also measure peak memory, in fresh processes")
    parser.add_argument("--plot", metavar="FILE.png")
    arguments = parser.parse_args()
    sizes = list(map(Size._make, LISTED[arguments.range]))
    if arguments.seed is not None:
        sizes = drawn_sizes(arguments.range, arguments.seed, arguments.count)

    rate, results = peak_rate(), {}
    print(f"The floor is the matrix products alone, at {rate / 1e9:.0f} GFLOP/s.\n")
    heading = ["cell", "batch, steps, features, units", "kseq, ms", *(f"{peer} ÷ kseq" for peer in PEERS)]
    heading += ["kseq ÷ floor", "first fit, s: kseq / Keras / XLA"]
    print_row(heading + ["peak MB: kseq / Keras"] * arguments.memory, heading=True)
    for cell in arguments.cells:
        for size in sizes:
            times, first = measure(cell, size, arguments.rounds)
            results[cell, size], ours = times, times["kseq"]
            row = [cell, ", ".join(map(str, size)), 1e3 * ours, *(times[peer] / ours for peer in PEERS)]
            row += [
                ours * rate / operations(size, GATES[cell]),
                " / ".join(f"{s:.1f}" for s in first.values()),
            ]
            if arguments.memory:
                row.append(
                    " / ".join(f"{peak_megabytes(name, cell, *size):.0f}" for name in ("kseq", "keras"))
                )
            print_row(row)

    def ratios(peers: tuple[str, ...], cells: tuple[str, ...] = tuple(GATES)) -> list[float]:
        return [min(t[p] for p in peers) / t["kseq"] for (cell, _), t in results.items() if cell in cells]

    print("\nGeometric means:")
    for label, values in {
        "the fastest peer of each case": ratios(PEERS),
        "the faster Keras mode": ratios(PEERS[:2]),
        "Keras's default": ratios(PEERS[:1]),
        "PyTorch, the LSTM alone": ratios(PEERS[2:], ("LSTM",)),
    }.items():
        if values:
            print(f"- {geometric_mean(values):.2f} times {label} (least {min(values):.2f})")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
