"""TFLite Micro: its interpreter, and the C header that goes with a file."""

from kseq.export.micro.interpreter import open_bytes

__all__ = ["open_bytes"]
