"""Reading the errors that come out of Keras."""


def plain_message(error: Exception) -> str:
    """The message without the frame of bold type and arguments that Keras puts around it."""
    return str(error).rpartition("\x1b[1m")[2].partition("\x1b[0m")[0].strip()
