"""Data as users hold it, in lists, arrays, pandas columns or tensors, as rows of text or of numbers."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np


def known(value: Any) -> np.ndarray | None:
    """`value` as an array, or None for a tensor that is being traced."""
    try:
        return None if isinstance(value, keras.KerasTensor) else np.asarray(value)
    except (NotImplementedError, TypeError):  # TensorFlow's and JAX's
        return None


def unboxed(value: Any) -> Any:
    """A list for an array, a column or a tensor of texts or of rows. Anything else stays as it is."""
    array = known(value) if hasattr(value, "__array__") else None
    if array is None or array.dtype.kind not in "OUST":
        return value
    return (array[:, 0] if array.shape[1:] == (1,) else array).tolist()


def is_text(value: Any) -> bool:
    value = unboxed(value)
    return any(
        isinstance(row, str | bytes) for row in (value if isinstance(value, list | tuple) else [value])
    )


def texts_of(value: Any, name: str) -> list[str]:
    value = unboxed(value)
    if hasattr(value, "as_numpy_iterator"):  # A `tf.data` pipeline, batched or not
        value = [text for batch in value.as_numpy_iterator() for text in np.array(batch, object, ndmin=1)]
    rows = [value] if isinstance(value, str | bytes) else list(value)
    for index, row in enumerate(rows):
        if not isinstance(row, str | bytes):
            raise ValueError(
                f"Row {index} of `{name}` is {row!r:.60}, where a text should be. Leave out the rows that "
                "have none, as with pandas's `dropna`."
            )
    return [row.decode() if isinstance(row, bytes) else row for row in rows]


def padded(rows: Sequence[Any], dtype: Any = None) -> np.ndarray:
    """The rows in one array, with zeros after the shorter ones."""
    arrays = [np.asarray(row, dtype) for row in rows]
    shape = len(arrays), max(map(len, arrays), default=0), *(arrays[0].shape[1:] if arrays else ())
    whole = np.zeros(shape, dtype or np.result_type(*{array.dtype for array in arrays}))
    for place, array in zip(whole, arrays, strict=True):
        place[: len(array)] = array
    return whole
