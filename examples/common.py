"""What the examples share: the command line, finding and reading data, and writing results."""

import argparse
import csv
import functools
import io
import itertools
import json
import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pooch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLUMN_NAMES = re.compile(
    r"(source|target|src|tgt|input|output|original|translation|text|sentence|review|label|sentiment|class"
    r"|english|french|german|spanish|italian|portuguese|dutch|russian|chinese|japanese|korean|arabic"
    r"|eng?|fra?|deu?|es|spa|ita?|pt|nl|ru|zh|ja|ko|ar)s?([ _](text|sentence))?",
    re.IGNORECASE,
)


class InputError(Exception):
    """A fault in the user's files or options. `run` shows it without a traceback."""


def run(main: Callable[[], object]) -> None:
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def make_parser(description: str | None, data: str | None = None) -> argparse.ArgumentParser:
    """The options of every example. `data` is the help of `--data`, where the example takes it."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    if data:
        parser.add_argument("--data", type=Path, help=data)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a few steps on a small slice, as a check")
    return parser


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    """An option's `type=` for a finite number above zero."""

    def positive_number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return positive_number


def start(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Parses the options, makes the output folder and seeds Python, NumPy and Keras."""
    import keras  # Here, so that the readers below work without TensorFlow.

    options = parser.parse_args(argv)
    if getattr(options, "data", None) and not options.data.exists():
        raise InputError(f"--data {options.data} does not exist.")
    options.out.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(options.seed)
    return options


def fetch(path: str, url: str, sha256: str) -> Path:
    """A public data file: `path` under the folder in KSEQ_DATA, or else a checked download from `url`."""
    folder = os.environ.get("KSEQ_DATA")
    if folder and (Path(folder) / path).is_file():
        return Path(folder) / path
    cached = pooch.os_cache("kseq") / path
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", cached.name, cached.parent, progressbar=True))
    except (OSError, ValueError) as error:  # A wrong hash is a ValueError.
        raise InputError(
            f"Could not download {url} ({error}).\nGet that file (sha256 {sha256}) and save it as "
            f"{Path(folder) / path if folder else cached}."
        ) from error


def read_text(path: Path) -> str:
    """A Unicode text file, without its byte-order mark and with "\\n" for every kind of line end."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not UTF-8. Save it as UTF-8 (in Excel, as 'CSV UTF-8')."
        ) from error
    return unicodedata.normalize("NFC", re.sub("\r+\n|\r", "\n", text))


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """The rows of a two-column text file. See `parse_pairs`."""
    return parse_pairs(read_text(path), str(path))


def parse_pairs(text: str, name: str) -> list[tuple[str, str]]:
    """Two columns, less titles, header and empty rows. A header such as `text,label` picks two of many."""
    rows = split_table(text)
    wide = [line for line, cells in rows.items() if len(cells) > 1]
    if not wide or 2 * len(wide) < len(rows):
        raise InputError(f"{name} does not have two columns. Separate them by a tab or a comma.")
    first, header = wide[0], {}
    for line in wide[:2]:
        named = [column for column, cell in rows[line].items() if COLUMN_NAMES.fullmatch(cell)]
        # `Text<TAB>Text` is a word and its translation, since no header gives two columns one name.
        if len(named) == len({rows[line][column].lower() for column in named}) == 2:
            first, header = line, rows[line]
            print(f"{name}: line {line} is taken for the header, and the rows start after it.")
            break
    pairs = []
    for line, cells in rows.items():
        if line < first or cells == header:
            continue
        # A cell under no heading is most likely the rest of a sentence that was split by mistake.
        picked = [
            cell for column, cell in cells.items() if not header or column in named or column > max(header)
        ]
        if len(picked) != 2:
            raise InputError(
                f"{name}, line {line}: expected 2 columns, found {len(picked)}: {str(picked)[:200]}. Keep "
                "two filled columns, or head the two to use `text` and `label`, or `source` and `target`. "
                "Put quotes around a cell that holds the separator."
            )
        pairs.append((picked[0], picked[1]))
    if not pairs:
        raise InputError(f"{name} has a header and no rows.")
    target_first = header and header[named[0]].lower().startswith(("target", "tgt", "translation", "output"))
    return [(source, target) for target, source in pairs] if target_first else pairs


def split_table(text: str) -> dict[int, dict[int, str]]:
    """The filled cells, by line and column, under the separator and quoting that give the most even rows."""
    best, best_share = {}, 0.0
    csv.field_size_limit(2**31 - 1)  # A stray quote can make the rest of the file one cell.
    # Sentences hold commas and stray quotes, so these lose a tie.
    for separator, quoting in itertools.product("\t;|,", (csv.QUOTE_NONE, csv.QUOTE_MINIMAL)):
        reader = csv.reader(
            io.StringIO(text), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
        )
        rows, widths = {}, Counter()
        try:
            for cells in reader:
                cells = map(unquote, cells) if quoting == csv.QUOTE_NONE else cells
                # Tatoeba's newer files credit each pair in a third column.
                row = {n: c.strip() for n, c in enumerate(cells) if c.strip() and not c.startswith("CC-BY")}
                if row:
                    rows[reader.line_num] = row
                    widths[len(row)] += 1
        except csv.Error:
            continue
        share = max((count / len(rows) for width, count in widths.items() if width > 1), default=0.0)
        if share > best_share:
            best, best_share = rows, share
        if share == 1:
            break
    return best


def unquote(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def make_vocabulary(tokens: Counter[str], min_count: int = 1, reserved: int = 2) -> dict[str, int]:
    """Ids by falling frequency, after the `reserved` ones: 0 pads, 1 is unknown."""
    kept = [token for token, count in tokens.most_common() if count >= min_count]
    return {token: index for index, token in enumerate(kept, reserved)}


@functools.cache
def word_features(word: str) -> list[str]:
    """A word, its shape, and how it begins and ends: what carries over to words never seen in training."""
    lower = re.sub(r"\d", "0", word.lower())
    shape = "".join("X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word)
    return [
        f"word:{lower}",
        f"cased:{word}",
        "shape:" + re.sub(r"(.)\1{2,}", r"\1\1", shape),
        *(f"first{n}:{lower[:n]}" for n in range(1, 6)),
        *(f"last{n}:{lower[-n:]}" for n in range(1, 5)),
    ]


WORD_FEATURES = len(word_features("word"))


def make_feature_vocabulary(sentences: Sequence[Sequence[str]], min_count: int = 1) -> dict[str, int]:
    """Ids for `word_features`. 0 pads, and each kind of feature has an id of its own for the unknown."""
    counts: Counter[str] = Counter()
    for word, count in Counter(word for words in sentences for word in words).items():
        counts.update(dict.fromkeys(word_features(word), count))
    return make_vocabulary(counts, min_count, reserved=1 + WORD_FEATURES)


def encode_words(words: Sequence[str], vocabulary: Mapping[str, int]) -> np.ndarray:
    """The ids of each word's features, shaped (words, WORD_FEATURES)."""
    ids = [[vocabulary.get(f, unknown) for unknown, f in enumerate(word_features(w), 1)] for w in words]
    return np.array(ids, np.int32)


def pad(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks arrays of different lengths, with zeros after the shorter ones."""
    batch = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for padded, row in zip(batch, rows, strict=True):
        padded[: len(row)] = row
    return batch


def batches_by_length(lengths: Sequence[int], size: int) -> list[np.ndarray]:
    """Row numbers in batches of about `size` steps. Rows of like length go together, to save padding."""
    lengths = np.asarray(lengths)
    order = np.argsort(lengths * np.random.uniform(0.8, 1.2, len(lengths)))
    batches = np.split(order, np.flatnonzero(np.diff(np.cumsum(lengths[order]) // size)) + 1)
    return [batches[index] for index in np.random.permutation(len(batches))]


def cosine_rate(peak: float, updates: int) -> Any:
    """A learning rate that rises to `peak` in the first thirtieth of `updates`, then falls to zero."""
    from keras.optimizers.schedules import CosineDecay

    warmup = updates // 30
    return CosineDecay(0.0, updates - warmup, warmup_target=peak, warmup_steps=warmup)


def save_json(path: Path, content: object) -> None:
    """Writes NumPy's numbers and arrays too."""
    text = json.dumps(content, indent=1, ensure_ascii=False, default=lambda value: value.tolist())
    path.write_text(text + "\n", encoding="utf-8")


def save_and_export(model: Any, out: Path, **export_options: Any) -> dict[str, float]:
    """Writes NAME.keras, NAME.tflite and NAME.onnx, and returns each export's verified error."""
    from kseq import export

    model.save(out / f"{model.name}.keras")
    errors = {}
    for suffix, write in ("tflite", export.to_tflite), ("onnx", export.to_onnx):
        path = out / f"{model.name}.{suffix}"
        errors[f"{model.name}_{suffix}_error"] = error = write(model, path, **export_options).max_error
        print(f"Exported {path} ({path.stat().st_size / 1000:,.0f} kB), verified to an error of {error:.1e}")
    return errors


def save_metrics(out: Path, metrics: Mapping[str, object]) -> None:
    """Writes metrics.json and prints it."""
    save_json(out / "metrics.json", metrics)
    for name, value in json.loads((out / "metrics.json").read_text(encoding="utf-8")).items():
        print(f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}")
    print(f"The results are in {out}")


def plot_learning_curve(
    path: Path, curves: Mapping[str, Sequence[float]], ylabel: str, xlabel: str = "epoch"
) -> None:
    """One line for each of `curves`, such as {"training": history["loss"], "validation": ...}."""
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, values in curves.items():
        axes.plot(range(1, len(values) + 1), values, ".-", label=label)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)
