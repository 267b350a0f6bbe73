"""The error of a model that does not stream."""


class CannotStream(ValueError):
    """A layer's output for one chunk depends on something that cannot be carried from the chunks before."""


class Failed(CannotStream):
    """The model does not take a size at which it was traced.

    Attributes:
        progress: The operations that it came through.
        unit: What the traced lengths were multiples of.
    """

    progress = unit = 0
