"""What the headers for TFLite Micro and for plain C share: their place, their names and users' text."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kseq.export import files
from kseq.export.errors import ExportError
from kseq.export.network.ir import Network
from kseq.export.runtime.runners import paces_of

_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
_PLAIN_NAME = re.compile("[a-z][a-z0-9]*(_[a-z0-9]+)*")


def check_own(path: Path, first_line: re.Pattern[bytes], what: str) -> None:
    """Raises if writing `what` there would lose a file that does not start as such a one does."""
    files.check_writable(path)
    try:
        with path.open("rb") as file:
            is_foreign = not first_line.match(file.read(100).removeprefix(b"\xef\xbb\xbf"))
    except FileNotFoundError:
        is_foreign = False
    except OSError:
        is_foreign = True
    if is_foreign:
        raise ExportError(
            f"{what} would replace {str(path)!r}, which kseq did not write for this kind of export. "
            "Export under another name, or move that file."
        )


def identifier(path: Path) -> str:
    """What starts each name in the header. A file name that C cannot spell as it is gets a hash as well."""
    if _PLAIN_NAME.fullmatch(path.stem):
        return path.stem
    words = re.findall("[a-z0-9]+", path.stem.lower())
    words = words if words and words[0][0].isalpha() else ["model", *words]
    return "_".join([*words, hashlib.sha256(os.fsencode(path.stem)).hexdigest()[:8]])


def c_type(dtype: np.dtype) -> str:
    return _TYPES.get(dtype.name, f"{dtype.name}_t")


def c_string(name: str) -> str:
    # Octal escapes end after three digits, and leave no quote, trigraph or comment mark.
    text = "".join(chr(b) if re.fullmatch(rb"[\w .-]", bytes([b])) else f"\\{b:03o}" for b in name.encode())
    return f'"{text}"'


def pacing(prefix: str, network: Network, outputs: Sequence[str]) -> str:
    if "block" not in network.metadata:
        return ""
    paces, block = paces_of(network.metadata), network.inputs[network.metadata["timed"][0]].shape[1]
    lines = [
        "",
        "/* A step takes BLOCK frames, and an output that is a sequence gives FRAMES. Its first DELAY",
        " * frames after a reset are from before the start of the stream: drop them. */",
        f"#define {prefix}_BLOCK {block}",
    ]
    for number, name in enumerate(outputs):
        if pace := paces.get(name):
            lines.append(f"#define {prefix}_OUTPUT_{number}_FRAMES {block * pace.rate}")
            lines.append(f"#define {prefix}_OUTPUT_{number}_DELAY {pace.delay}")
    return "\n".join([*lines, ""])
