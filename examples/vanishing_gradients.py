"""Why cells have gates: recall the first token of a sequence after a gap of 10 to 200 distracting ones.

Trains the four basic cells at each gap, the gated ones with and without `chrono`, the bias initialization for
long gaps. Draws their accuracy, how far back their gradients reach, and the gates of a GRU at work.
"""

import common
import keras
import numpy as np
from matplotlib import pyplot

import kseq

KEYS, DISTRACTORS, BATCH = 8, 8, 32
QUICK_STEPS = 2
LAYERS = {
    "tanh RNN": kseq.SimpleRNN,
    "simplified GRU": kseq.SimplifiedGRU,
    "GRU": kseq.GRU,
    "LSTM": kseq.LSTM,
}


def make_task(random: np.random.Generator, count: int, gap: int) -> tuple[np.ndarray, np.ndarray]:
    """Token ids, a key and then `gap` distractors, and the key as the answer."""
    keys = random.integers(KEYS, size=count)
    return np.column_stack([keys, KEYS + random.integers(DISTRACTORS, size=(count, gap))]), keys


def make_model(layer: keras.layers.Layer) -> keras.Model:
    tokens = keras.Input((None,), dtype="int32")
    model = keras.Model(
        tokens, keras.layers.Dense(KEYS)(layer(keras.ops.one_hot(tokens, KEYS + DISTRACTORS)))
    )
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=1.0)
    optimizer.build(model.trainable_weights)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--gaps", type=common.positive(int), nargs="+", default=[10, 25, 50, 100, 200])
    parser.add_argument("--steps", type=common.positive(int), default=500, help="training steps at each gap")
    parser.add_argument("--units", type=common.positive(int), default=32)
    options = common.start(parser, argv)
    gaps, steps = ([2, 6], QUICK_STEPS) if options.quick else (sorted(options.gaps), options.steps)
    random = np.random.default_rng(options.seed)
    tests = {gap: make_task(random, 1000, gap) for gap in gaps}
    sample = tests[gaps[-1]][0][:16]

    layers = {name: make(options.units) for name, make in LAYERS.items()}
    for name in list(LAYERS)[1:]:
        layers[f"{name}, chrono"] = LAYERS[name](options.units, chrono=gaps[-1])
    models = {name: make_model(layer) for name, layer in layers.items()}
    accuracy, sizes = {}, {}
    for name, model in models.items():
        (sizes[name],) = kseq.gradient_sizes(model, sample).values()
        variables = model.weights + model.optimizer.variables
        start = [variable.numpy() for variable in variables]
        accuracy[name] = {}
        for gap, (tokens, keys) in tests.items():
            for variable, value in zip(variables, start, strict=True):
                variable.assign(value)
            for _ in range(steps):
                model.train_on_batch(*make_task(random, BATCH, gap))
            accuracy[name][gap] = np.mean(model.predict_on_batch(tokens).argmax(1) == keys)
            print(f"{name:<24} gap {gap:>3}: {accuracy[name][gap]:.0%}", flush=True)

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    kseq.plot.gradients(sizes, right)
    right.set_title("Gradients before training")
    right.get_legend().remove()
    for (name, by_gap), curve in zip(accuracy.items(), right.lines, strict=True):
        index = list(LAYERS).index(name.removesuffix(", chrono"))
        style = {"color": f"C{index}", "linestyle": "-" if "chrono" in name else "--"}
        curve.set(**style)
        left.plot(gaps, list(by_gap.values()), marker="xos^"[index], ms=8, mfc="none", label=name, **style)
    left.axhline(1 / KEYS, color="0.5", linestyle=":", label="chance")
    left.set(
        title=f"Recall after {steps} training steps",
        xlabel="gap",
        ylabel="accuracy",
        xscale="log",
        ylim=(0, 1.05),
    )
    left.set_xticks(gaps, map(str, gaps))
    left.minorticks_off()
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(options.out / "vanishing_gradients.png", dpi=100)

    best = models["GRU, chrono"]
    kseq.plot.gates(kseq.trace(best.layers[1], keras.ops.one_hot(sample, KEYS + DISTRACTORS))).savefig(
        options.out / "gates.png", dpi=100
    )
    pyplot.close("all")
    best.save(options.out / "recall.keras")
    common.save_metrics(
        options.out,
        {"accuracy": accuracy, "gradient_at_longest_gap": {name: curve[-1] for name, curve in sizes.items()}},
    )


if __name__ == "__main__":
    common.run(main)
