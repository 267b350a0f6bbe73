"""Spells any text in pieces of words, with SentencePiece's byte-pair encoding."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from kseq.decoding import END, PAD, UNKNOWN

BYTES = 256
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes it for a space, and would read it as one.
_LONGEST = 1000  # Characters. SentencePiece's trainer skips a long line, and aborts on a long word.
_CHUNK = re.compile(rf".{{1,{_LONGEST}}}(?= |$)|.{{1,{_LONGEST}}}", re.DOTALL)


class Speller:
    def __init__(self, model: bytes) -> None:
        self.model, self._processor = model, _library().SentencePieceProcessor(model_proto=model)
        self._literal_space = [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE.encode()]

    @classmethod
    def learned(cls, texts: Iterable[str], size: int) -> "Speller":
        chunks = [chunk for text in texts for chunk in _CHUNK.findall(text) if chunk.strip()]
        if not chunks:
            raise ValueError("`texts` holds no text to learn subwords from.")
        model = io.BytesIO()
        try:
            _library().SentencePieceTrainer.train(
                sentence_iterator=iter([*chunks, " "]),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                # Nothing of the text is lost.
                byte_fallback=True,
                required_chars=_SPACE,  # Spelled in bytes, it would not decode to a space.
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                pad_id=PAD,
                unk_id=UNKNOWN,
                eos_id=END,
                bos_id=-1,
                unk_surface="[UNK]",
                minloglevel=2,
            )
        except RuntimeError as error:
            needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            if not needed:
                raise
            raise ValueError(
                f"`size` must be at least {needed[1]} for these texts, to hold their common characters, "
                f"the {BYTES} bytes and ids 0, 1 and 2. Received: size={size}"
            ) from None
        return cls(model.getvalue())

    @property
    def pieces(self) -> list[str]:
        """Those after the end mark. A byte is written as <0xE2>."""
        ids = range(END + 1, self._processor.get_piece_size())
        return [self._processor.id_to_piece(piece).replace(_SPACE, " ") for piece in ids]

    def encode(self, text: str) -> list[int]:
        first, *others = map(self._processor.encode, text.split(_SPACE))
        return first + [piece for part in others for piece in (*self._literal_space, *part)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(ids)


def _library() -> Any:
    try:
        import sentencepiece
    except ImportError as error:
        raise ImportError('Subwords need SentencePiece: pip install "kseq[subwords]"') from error
    return sentencepiece
