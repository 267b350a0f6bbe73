"""Whole sequence models over any cell: they train with `fit`, score sentences and generate."""

from kseq.models.corpus import Corpus
from kseq.models.encoder_decoder import EncoderDecoder
from kseq.models.generator import Generator
from kseq.models.language_model import LanguageModel
from kseq.models.vocabulary import Vocabulary

__all__ = ["Corpus", "EncoderDecoder", "Generator", "LanguageModel", "Vocabulary"]
