"""Times the steps of `model.fit`, and measures their memory."""

import gc
import multiprocessing
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
from timing import seconds_of

import kseq

LIBRARIES = {"kseq": kseq, "keras": keras.layers}


def regressor(x: np.ndarray, layers: Sequence[keras.layers.Layer], **options: Any) -> keras.Model:
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse", **options)
    return model


class EpochClock(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)


class Fitter:
    """Fits a model on NumPy arrays, as a user does, for an epoch of about `SECONDS`."""

    SECONDS = 0.25

    def __init__(self, model: keras.Model, x: np.ndarray, y: np.ndarray) -> None:
        self._model, self._batch = model, (x, y)
        self._repeat(2)
        self.first_seconds = seconds_of(self.step_seconds)
        for _ in range(2):
            self._repeat(max(2, int(self.SECONDS / self.step_seconds())))

    def step_seconds(self) -> float:
        clock = EpochClock()
        self._model.fit(*self._data, batch_size=len(self._batch[0]), verbose=0, callbacks=[clock])
        return clock.seconds[0] / self._steps

    def _repeat(self, steps: int) -> None:
        self._steps, self._data = steps, [np.concatenate([part] * steps) for part in self._batch]


def _megabytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def peak_so_far() -> int:
    """This process's peak memory in MB, on Linux. `getrusage` would count that of its parent too."""
    return _megabytes("VmHWM")


def in_fresh_process(function: Callable[..., Any], *given: Any, **options: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *given, **options).result()


def peak_megabytes(*case: Any, **options: Any) -> float:
    """What a few steps of `_work` add to the peak memory of a fresh process."""
    return in_fresh_process(_work, *case, **options)


def left_by_dropped_models(library: str, counts: Sequence[int]) -> list[int]:
    """The MB that a process has grown by when it has made, trained and dropped so many models."""
    x, y = np.ones((4, 5, 8), "float32"), np.ones((4, 1), "float32")
    before, grown = _megabytes("VmRSS"), []
    for count in range(1, max(counts) + 1):
        regressor(x, [LIBRARIES[library].LSTM(8 + count * 37 % 307)]).fit(x, y, verbose=0)
        keras.backend.clear_session(free_memory=False)
        if count % 10 == 0:
            gc.collect()
        if count in counts:
            grown.append(_megabytes("VmRSS") - before)
    return grown


def _work(
    library: str,
    cell: str,
    batch: int,
    steps: int,
    features: int,
    units: int,
    train: bool = True,
    **options: Any,
) -> float:
    layer = getattr(LIBRARIES[library], cell)(units, **options)
    x, y = np.ones((batch, steps, features), "float32"), np.ones((batch, 1), "float32")
    model = regressor(x, [layer])
    before = peak_so_far()
    for _ in range(3):
        model.train_on_batch(x, y) if train else model.predict_on_batch(x)
    return peak_so_far() - before
