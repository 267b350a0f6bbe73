"""Pictures of gates, attention and gradients. Each function returns its matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from kseq.tracing import Trace

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("kseq.plot needs matplotlib. Install the extra: pip install 'kseq[plot]'") from error


def gates(
    trace: Trace,
    row: int | tuple[int, ...] = 0,
    names: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
) -> Any:
    """A heat map of units against time for each gate and state in a `kseq.trace`, or for those in `names`.

    `row` picks the sequence of the batch, and `labels` name its steps. Masked steps are grey. For a layer
    with leading axes, `row` has an index for each, as in `(sentence, word)`.
    """
    if not isinstance(trace, Trace):
        raise ValueError(
            f"`trace` must be what `kseq.trace(layer, x)` returns. Received a {type(trace).__name__}."
        )
    names = list(trace if names is None else names)
    if not names or set(names) - trace.keys():
        raise ValueError(f"`names` must be among {list(trace)}. Received: names={names}")
    index = row if isinstance(row, tuple) else (row,)
    for name in names:
        leading = trace.masks[name].shape[:-1]
        if len(index) != len(leading):
            raise ValueError(
                f"`row` must have an index for each axis that {name!r} has before time, {leading}. Received: "
                f"row={row}. Use `names` to plot layers with other axes apart."
            )
        if not all(-size <= at < size for at, size in zip(index, leading, strict=True)):
            batch = " by ".join(map(str, leading))
            raise ValueError(f"`row` must be an index into a batch of {batch}. Received: row={row}")
    steps = trace.masks[names[0]].shape[-1]
    _check_labels("labels", labels, steps)
    figure, panels = pyplot.subplots(
        len(names), figsize=(8, 0.6 + 1.25 * len(names)), sharex=True, squeeze=False, layout="constrained"
    )
    for name, axes in zip(names, panels[:, 0], strict=True):
        values = trace[name][row].reshape(len(trace[name][row]), -1).astype(float)
        values[~trace.masks[name][row]] = np.nan
        known = values[np.isfinite(values)]
        low, high = known.min(initial=0), np.abs(known).max(initial=1)
        colours = pyplot.get_cmap("RdBu_r" if low < 0 else "viridis").with_extremes(bad="0.6")
        image = axes.imshow(
            values.T, colours, aspect="auto", interpolation="nearest", vmin=-high if low < 0 else 0, vmax=high
        )
        axes.set_title(
            f"{'state' if name in trace.states else 'gate'} {name}", loc="left", size=10, parse_math=False
        )
        axes.set_ylabel("unit")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator("auto", integer=True))
        figure.colorbar(image, pad=0.01, aspect=8)
    axes.set_xlabel("step")
    if labels is not None:
        axes.set_xticks(range(steps), map(str, labels), parse_math=False)
    return figure


def attention(
    weights: Any,
    source: Sequence[str] | None = None,
    target: Sequence[str] | None = None,
    axes: Axes | None = None,
) -> Any:
    """The attention of one sentence, of shape (target positions, source positions).

    `source` and `target` are its tokens as text. Positions past them are taken for padding, and left out.
    """
    weights = np.asarray(ops.convert_to_numpy(weights), float)
    if weights.ndim == 3 and len(weights) == 1:
        weights = weights[0]
    if weights.ndim != 2:
        raise ValueError(
            "`weights` must be one sentence's, of shape (target positions, source positions). "
            f"Received shape {weights.shape}. Pick a row, as in `weights[0]`."
        )
    weights = weights[: None if target is None else len(target), : None if source is None else len(source)]
    rows, columns = weights.shape
    _check_labels("target", target, rows)
    _check_labels("source", source, columns)
    size = min(2.5 + 0.35 * columns, 12), min(1.5 + 0.35 * rows, 12)
    axes = axes or pyplot.subplots(figsize=size, layout="constrained")[1]
    axes.figure.colorbar(axes.imshow(weights, "Blues", vmin=0, vmax=1, aspect="auto"), label="attention")
    axes.set(xlabel="source", ylabel="target")
    if source is not None:
        axes.set_xticks(
            range(columns),
            map(str, source),
            rotation=60,
            ha="right",
            rotation_mode="anchor",
            parse_math=False,
        )
    if target is not None:
        axes.set_yticks(range(rows), map(str, target), parse_math=False)
    return axes.figure


def gradients(sizes: Mapping[str, Any], axes: Axes | None = None) -> Any:
    """The size of the gradient against distance in time: a line for each entry of `kseq.gradient_sizes`."""
    if not isinstance(sizes, Mapping) or not sizes or any(np.ndim(curve) != 1 for curve in sizes.values()):
        raise ValueError("`sizes` must map names to curves, as `kseq.gradient_sizes(layer, x)` does.")
    axes = axes or pyplot.subplots(figsize=(6, 3.5), layout="constrained")[1]
    lines = [axes.plot(curve)[0] for curve in sizes.values()]
    axes.set_yscale("log", nonpositive="mask")
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, high * 1e-14), high)  # One gradient that has vanished would flatten the others.
    axes.set(xlabel="steps before the last output", ylabel="size of the gradient")
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, list(sizes)).get_texts():
        text.set_parse_math(False)
    return axes.figure


def _check_labels(name: str, labels: Sequence[str] | None, count: int) -> None:
    if labels is not None and len(labels) != count:
        raise ValueError(
            f"`{name}` must have one label for each of the {count} positions. It has {len(labels)}."
        )
