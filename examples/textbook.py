"""For learners: a character-level tanh RNN in the textbook's notation, in NumPy and in kseq.

    a<t> = tanh(W_aa a<t-1> + W_ax x<t> + b_a)
    ŷ<t> = softmax(W_ya a<t> + b_y)
    L    = Σ_t −log ŷ<t>[y<t>]

x<t> is a character as a one-hot vector, and y<t> is the character after it. kseq trains the network; a few
lines of NumPy then give the same outputs, loss and gradients, and write new text.
"""

import common
import keras
import numpy as np
import tensorflow as tf

import kseq

URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
    "/data/tinyshakespeare/input.txt"
)
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
UNITS, STEPS = 128, 50
QUICK_EPOCHS = 1

Weights = dict[str, np.ndarray]


def step(w: Weights, a: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The next state, and the probability of each next character."""
    a = np.tanh(w["W_aa"] @ a + w["W_ax"] @ x + w["b_a"])
    scores = np.exp(w["W_ya"] @ a + w["b_y"])
    return a, scores / scores.sum()


def in_numpy(w: Weights, x: np.ndarray, y: np.ndarray) -> Weights:
    """The outputs, the loss and its gradients, for one sequence."""
    a, y_hat = [np.zeros(UNITS)], np.zeros(y.shape)  # a[t + 1] is the state after x[t].
    for t in range(len(x)):
        state, y_hat[t] = step(w, a[t], x[t])
        a.append(state)
    loss = -np.sum(y * np.log(y_hat))

    # Backpropagation through time: the chain rule, from the last step to the first.
    d, from_later = {name: np.zeros(value.shape) for name, value in w.items()}, np.zeros(UNITS)
    for t in reversed(range(len(x))):
        d_scores = y_hat[t] - y[t]
        d_sum = (w["W_ya"].T @ d_scores + from_later) * (1 - a[t + 1] ** 2)
        d["W_ya"] += np.outer(d_scores, a[t + 1])
        d["b_y"] += d_scores
        d["W_aa"] += np.outer(d_sum, a[t])
        d["W_ax"] += np.outer(d_sum, x[t])
        d["b_a"] += d_sum
        from_later = w["W_aa"].T @ d_sum
    return {"outputs": y_hat, "loss": loss, **d}


def in_kseq(model: keras.Model, x: np.ndarray, y: np.ndarray) -> Weights:
    """The same, with nothing written by hand."""
    with tf.GradientTape() as tape:
        y_hat = model(x[None])[0]
        loss = -tf.reduce_sum(y * tf.math.log(y_hat))
    gradients = tape.gradient(loss, model.weights)
    # Within this scope the layers hold the gradients, which can then be read in the weights' notation.
    with keras.StatelessScope(list(zip(model.weights, gradients, strict=True))):
        return {"outputs": y_hat.numpy(), "loss": loss.numpy(), **textbook_weights(model)}


def textbook_weights(model: keras.Model) -> Weights:
    rnn, head = model.layers
    gate, (kernel, bias) = rnn.cell.get_gate_weights(), head.get_weights()
    w_aa, w_ax = np.hsplit(gate["W_a"], [UNITS])  # W_a is [W_aa, W_ax], side by side.
    return {"W_aa": w_aa, "W_ax": w_ax, "b_a": gate["b_a"], "W_ya": kernel.T, "b_y": bias}


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__, data="a text file to learn from, in place of Shakespeare")
    parser.add_argument("--epochs", type=common.positive(int), default=8)
    options = common.start(parser, argv)
    path = options.data or common.fetch("tinyshakespeare/input.txt", URL, SHA256)
    text = common.read_text(path)[: 3000 if options.quick else None]
    if len(text) < 10 * (STEPS + 1):
        raise common.InputError(f"{path} has {len(text)} characters; at least {10 * (STEPS + 1)} are needed.")
    alphabet, ids = np.unique(list(text), return_inverse=True)
    rows = ids[: len(ids) // (STEPS + 1) * (STEPS + 1)].reshape(-1, STEPS + 1)
    training, validation = np.split(rows, [len(rows) * 9 // 10])

    def one_hot(rows: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
        vectors = tf.one_hot(rows, len(alphabet))
        return vectors[..., :-1, :], vectors[..., 1:, :]

    def batches(rows: np.ndarray) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(rows).shuffle(len(rows)).batch(32).map(one_hot)

    model = keras.Sequential(
        [
            keras.Input((None, len(alphabet)), name="characters"),
            kseq.SimpleRNN(UNITS, return_sequences=True),
            keras.layers.Dense(len(alphabet), "softmax"),
        ],
        name="textbook",
    )
    model.compile(keras.optimizers.Adam(3e-3), "categorical_crossentropy")  # L, averaged over steps and rows.
    epochs = QUICK_EPOCHS if options.quick else options.epochs
    history = model.fit(
        batches(training), validation_data=batches(validation), epochs=epochs, shuffle=False, verbose=2
    ).history

    w = {name: value.astype("float64") for name, value in textbook_weights(model).items()}
    x, y = map(np.array, one_hot(validation[0]))
    by_hand, by_kseq = in_numpy(w, x, y), in_kseq(model, x, y)
    errors = {
        name: np.abs(by_kseq[name] - value).max() / np.abs(value).max() for name, value in by_hand.items()
    }
    for name, error in errors.items():
        print(f"{name:<8} NumPy and kseq differ by {error:.1e}, relative")
    np.testing.assert_array_less(list(errors.values()), 1e-4)

    random, a, written = np.random.default_rng(options.seed), np.zeros(UNITS), [ids[0]]
    for _ in range(500):  # Sampling: each character drawn is the next input.
        a, y_hat = step(w, a, np.arange(len(alphabet)) == written[-1])
        written.append(random.choice(len(alphabet), p=y_hat))
    (options.out / "sample.txt").write_text("".join(alphabet[written]), encoding="utf-8")

    curves = {"training": history["loss"], "validation": history["val_loss"]}
    common.plot_learning_curve(options.out / "learning_curve.png", curves, "nats a character")
    common.save_json(options.out / "alphabet.json", alphabet)
    exported = common.save_and_export(model, options.out, streaming=True)
    metrics = {"validation_loss": history["val_loss"][-1], "max_difference": max(errors.values())}
    common.save_metrics(options.out, metrics | exported)


if __name__ == "__main__":
    common.run(main)
