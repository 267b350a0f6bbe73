"""Translates with the file that translation.py exports. It needs LiteRT, and not TensorFlow or kseq.

python examples/translate.py out/translator.tflite "Where is the station?"
python examples/translate.py out/translator.tflite "I like your hat." --attention attention.png
python examples/translate.py out/translator.tflite < english.txt > french.txt
"""

import argparse
import functools
import json
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

UNKNOWN, END = 1, 2
SPACE = "▁"  # Marks a piece that follows a space.
BATCH = 32


def tidy(text: str) -> str:
    """One kind of space and one kind of apostrophe."""
    return " ".join(unicodedata.normalize("NFC", text).replace("’", "'").replace("\u200b", "").split())


def split_words(text: str) -> list[str]:
    """Words and punctuation marks. The word after "l'" or "qu'" is spelled as it is after a space."""
    text = re.sub(r"\b(\w\w?')(?=\w)", r"\1 ", tidy(text))
    return [word.replace(" ", SPACE) for word in re.findall(r" ?(?:[\w'-]{1,40}|\S)", " " + text)]


class Pieces:
    """Spells text with a vocabulary of word pieces, longest piece first."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self.ids = {token: index for index, token in enumerate(tokens) if index > END}
        self.spell = functools.cache(self._spell)

    def encode(self, text: str) -> np.ndarray:
        return np.array([*(piece for word in split_words(text) for piece in self.spell(word)), END], np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        text = "".join(self.tokens[index] for index in ids if index > END).replace(SPACE, " ").strip()
        return re.sub(r"\b(\w\w?') (?=\w)", r"\1", text)

    def _spell(self, word: str) -> list[int]:
        length = next((n for n in range(len(word), 0, -1) if word[:n] in self.ids), 1)
        return [self.ids.get(word[:length], UNKNOWN), *self.spell(word[length:])] if word else []


class Translator:
    """The exported file, which holds the beam search and both vocabularies."""

    def __init__(self, path: Path) -> None:
        content = path.read_bytes()
        self.run = Interpreter(model_content=content).get_signature_runner()
        model = schema.Model.GetRootAs(content)
        entries = map(model.Metadata, range(model.MetadataLength()))
        notes = {entry.Name(): model.Buffers(entry.Buffer()) for entry in entries}
        found = json.loads(notes[b"kseq"].DataAsNumpy().tobytes())["model"]
        self.source = Pieces(found["source_vocabulary"]["tokens"])
        self.target = Pieces(found["target_vocabulary"]["tokens"])

    def translate(self, sentences: Sequence[str]) -> list[str]:
        rows = [self.source.encode(sentence.lower()) for sentence in sentences]
        order = sorted((n for n, row in enumerate(rows) if len(row) > 1), key=lambda n: len(rows[n]))
        translations = [""] * len(rows)
        for start in range(0, len(order), BATCH):
            chosen = order[start : start + BATCH]
            source = np.array([np.pad(rows[n], (0, len(rows[chosen[-1]]) - len(rows[n]))) for n in chosen])
            for n, ids in zip(chosen, self.run(source=source)["output_0"], strict=True):
                translations[n] = self.target.decode(ids)
                if END not in ids:
                    translations[n] += " […]"  # It reached the file's longest output.
        return translations

    def draw_attention(self, sentence: str, path: Path) -> None:
        from matplotlib.figure import Figure

        source = self.source.encode(sentence.lower())
        outputs = self.run(source=source[None])
        target = np.trim_zeros(outputs["output_0"][0])
        figure = Figure(figsize=(2 + 0.35 * len(source), 1.5 + 0.3 * len(target)), layout="constrained")
        axes = figure.subplots()
        axes.imshow(outputs["output_1"][0, : len(target)], cmap="Blues", vmin=0, vmax=1)
        for axis, ids, pieces in (axes.xaxis, source, self.source), (axes.yaxis, target, self.target):
            labels = [pieces.tokens[index].removeprefix(SPACE) for index in ids]
            axis.set_ticks(range(len(ids)), labels, parse_math=False)
        axes.xaxis.tick_top()
        axes.tick_params("x", labelrotation=90)
        figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="translator.tflite")
    parser.add_argument("sentences", nargs="*", help="by default, the lines of standard input")
    parser.add_argument(
        "--attention", type=Path, help="a picture of the first sentence's attention (matplotlib)"
    )
    options = parser.parse_intermixed_args(argv)
    try:
        translator = Translator(options.file)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"error: {options.file} is not a file that translation.py exported ({error}).")
    sentences = options.sentences or [line.lstrip("\ufeff") for line in sys.stdin]
    for translation in translator.translate(sentences):
        print(translation)
    if options.attention and sentences:
        translator.draw_attention(sentences[0], options.attention)


if __name__ == "__main__":
    main()
