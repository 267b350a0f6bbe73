"""What a model takes: its inputs' names, shapes and dtypes, and valid random values for them."""

import functools
import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kseq import engine
from kseq.base.ports import Arrays, Port, by_name
from kseq.base.walking import any_layer_has
from kseq.engine import plain
from kseq.private.keras import built_shape, calls_after, graph_of, layers_in, saved_name
from kseq.streaming.hooks import DeclaresInputs, DrawsExamples

_LONGEST_CONDITION = 1024


class ModelInputs:
    """The inputs of `model`: those that it declares, or else those of `examples` or of its first call.

    A model declares them by being functional or Sequential, or through its `hooks`. `names` replace the
    inputs' own.
    """

    def __init__(self, model: Any, examples: Any = None, names: Sequence[str] = ()) -> None:
        self.model = model
        self.examples: Arrays | None = None
        declared = _declared(model)
        self.are_declared = declared is not None
        template = declared if declared is not None else _observed(model, examples)
        paths, specs = zip(*keras.tree.flatten_with_path(template), strict=True)
        self._structure = keras.tree.pack_sequence_as(template, list(range(len(specs))))
        self.ports = [
            Port(name, tuple(spec.shape), _carried_dtype(name, spec.dtype))
            for name, spec in zip(names or _names(model, paths, specs, self.are_declared), specs, strict=True)
        ]
        self._limits = [_id_limit(model, spec, self.are_declared) for spec in specs]
        self._usual = [_usual_values(model, spec, self.are_declared) for spec in specs]
        if examples is not None:
            given = by_name(self.names, examples)
            loose = [
                port._replace(shape=(None,) * min(2, len(port.shape)) + port.shape[2:]) for port in self.ports
            ]
            self.examples = {
                port.name: port.checked(ops.convert_to_numpy(given[port.name])) for port in loose
            }
            if not all(value.size for value in self.examples.values()):
                raise ValueError("`example_inputs` is empty. Give at least one row, of at least one step.")
        if declared is None:
            self._free_batch()
            self._free_length()
        elif isinstance(model, keras.Sequential) and self.ports[0].shape[0] != 1:
            self._free_batch()  # Without an `Input`, it declares the batch of whichever call came first.

    @staticmethod
    def are_known(model: Any) -> bool:
        """Whether the model itself says what it takes."""
        return _declared(model) is not None or (model.built and built_shape(model) is not None)

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.ports]

    @functools.cached_property
    def placeholders(self) -> list[str]:
        """The inputs whose examples are one value throughout, as those are that only show a shape."""
        examples = (self.examples or {}).items()
        return [name for name, x in examples if x.size > 1 and x.dtype != bool and (x == x.flat[0]).all()]

    @functools.cached_property
    def signals(self) -> list[str]:
        """The inputs that stay valid when scaled, as ids, flags and counts do not."""
        if self.examples is None and isinstance(self.model, DrawsExamples):
            return []
        return [
            port.name
            for port, limit in zip(self.ports, self._limits, strict=True)
            if port.dtype == "float32"
            and not limit
            and (not self.examples or port.name in self.placeholders or (self.examples[port.name] % 1).any())
        ]

    def packed(self, values: Mapping[str, Any]) -> Any:
        """The argument of the model's call."""
        return keras.tree.map_structure(lambda index: values[self.ports[index].name], self._structure)

    def time_axes(self) -> Iterator[tuple[str, ...]]:
        """The sets of inputs whose second axis could be time, the likeliest first."""
        able = [port for port in self.ports if len(port.shape) > 1]
        certain = tuple(port.name for port in able if port.shape[1] is None)
        others = [port for port in able if port.shape[1] is not None][:6]

        limits = dict(zip(self.names, self._limits, strict=True))
        likely = {p for p in others if len(p.shape) > 2 or limits[p.name] or p.dtype == "bool"}

        def unlikeliness(chosen: Sequence[Port]) -> tuple[int, int]:
            votes = [1 if port in likely else -1 for port in chosen]
            return len({port.shape[1] for port in chosen}) > (not certain), -sum(votes)

        subsets = (s for n in range(not certain, len(others) + 1) for s in itertools.combinations(others, n))
        for chosen in sorted(subsets, key=unlikeliness):
            # Beside a sequence, only a long vector may be one itself, as a waveform is.
            if (
                certain
                or not likely
                or likely.intersection(chosen)
                or (chosen[0].shape[1] or 0) > _LONGEST_CONDITION
            ):
                yield (*certain, *(port.name for port in chosen))

    def likely_timed(self) -> tuple[str, ...]:
        """The inputs of free length, or else the likeliest ones to be sequences."""
        free = tuple(port.name for port in self.ports if port.shape[1:2] == (None,))
        return free or next(self.time_axes(), ())

    def draw(
        self,
        random: np.random.Generator,
        batch: int,
        length: int,
        timed: Collection[str] = (),
        scale: float = 1.0,
    ) -> Arrays:
        """Values of `batch` rows, and of `length` steps in the `timed` inputs and where the size is free.

        The `signals` are `scale` times their usual size.
        """
        if self.examples is None and isinstance(self.model, DrawsExamples):
            drawn = keras.tree.flatten(self.model.export_examples(random, batch, length))
            return {p.name: np.asarray(value, p.dtype) for p, value in zip(self.ports, drawn, strict=True)}
        values, first_row = {}, random.integers(1 << 30)
        for port, limit, (mean, deviation) in zip(self.ports, self._limits, self._usual, strict=True):
            sizes = [
                length if size is None and not axis else size for axis, size in enumerate(port.shape[1:])
            ]
            if port.name in timed:
                sizes[0] = length
            blank = self.blank(port.dtype, limit)
            if self.examples is not None:
                value = _tiled(self.examples[port.name], first_row, batch, sizes)
                if port.name in self.placeholders:
                    value = _varied(random, value, limit)
                if port.name in self.signals:
                    value = np.where(value == blank, value, value * scale)
            else:
                shape = (batch, *(16 if size is None else size for size in sizes))
                if port.name in self.signals:
                    value = mean + deviation * scale * random.standard_normal(shape)
                else:
                    value = (
                        np.ones(shape) if port.dtype == "bool" else random.integers(limit or 2, size=shape)
                    )
                if blank is not None and len(shape) > 1:
                    value[_padding(np.random.default_rng(first_row), *shape[:2])] = blank
            values[port.name] = value.astype(port.dtype)
        return values

    def blank(self, dtype: str, limit: int | None = None) -> float | None:
        """The value that marks padding."""
        if limit or np.dtype(dtype).kind != "f":
            return 0 if dtype == "bool" or any_layer_has(self.model, "mask_zero") else None
        return next((x.mask_value for x in layers_in(self.model, keras.layers.Masking)), None)

    def _free_batch(self) -> None:
        if not any_layer_has(self.model, "stateful"):
            self.ports = [port.resized(0, None) for port in self.ports]

    def _free_length(self) -> None:
        """Finds out by trial which inputs of a subclassed model may have any length."""
        if any_layer_has(self.model, "unroll"):
            return
        for timed in self.time_axes():
            length = next(n for n in itertools.count(11) if all(n not in port.shape for port in self.ports))
            values = self.draw(np.random.default_rng(0), self.ports[0].shape[0] or 2, length, timed)
            try:
                with keras.StatelessScope(), engine.override(stepwise):
                    self.model(self.packed({name: ops.convert_to_tensor(x) for name, x in values.items()}))
            except Exception:  # Whatever the model raises, it does not take this length.
                continue
            self.ports = [port.resized(1, None) if port.name in timed else port for port in self.ports]
            return


def stepwise(job: engine.Job, operands: engine.Operands) -> engine.Result:
    """Compiles nothing, so it suits a few steps. A sequence within a frame may have a free length."""
    steps = keras.tree.flatten(operands.x)[0].shape[1]
    return plain.run(job, operands, plain.unrolled if isinstance(steps, int) and steps else None)


def _declared(model: Any) -> Any:
    if isinstance(model, DeclaresInputs):
        return model.export_inputs()
    structure = getattr(graph_of(model), "input", None)
    return structure[0] if isinstance(structure, list | tuple) and len(structure) == 1 else structure


def _observed(model: Any, examples: Any) -> Any:
    if examples is not None:
        if isinstance(examples, list) and not any(hasattr(x, "shape") for x in keras.tree.flatten(examples)):
            examples = np.asarray(examples)
        arrays = keras.tree.map_structure(lambda x: np.asarray(ops.convert_to_numpy(x)), examples)
        narrow = {"float64": "float32", "int64": "int32"}  # NumPy's defaults are no choice of the user's.
        return keras.tree.map_structure(
            lambda x: keras.KerasTensor(
                x.shape, narrow.get(x.dtype.name, _carried_dtype("example", x.dtype.name))
            ),
            arrays,
        )
    if (shapes := built_shape(model)) is None:
        raise ValueError(
            f"The shapes of the inputs of {model.name!r} are not known. Give the model a `keras.Input`, or "
            "pass `example_inputs=`, a batch of what it takes."
        )
    embeds = layers_in(model, keras.layers.Embedding)
    return keras.tree.map_shape_structure(
        lambda shape: keras.KerasTensor(shape, "int32" if embeds and len(shape) == 2 else "float32"), shapes
    )


def _names(model: Any, paths: Sequence[Any], specs: Sequence[Any], declared: bool) -> list[str]:
    argument = next(iter(inspect.signature(model.call).parameters), "inputs")
    names = []
    for path, spec in zip(paths, specs, strict=True):
        if path and isinstance(path[0], str):
            names.append("_".join(map(str, path)))
        else:
            names.append(_name_of(spec) if declared else "_".join(map(str, (argument, *path))))
    return names


def _name_of(symbolic: Any) -> str:
    """On other backends than TensorFlow, files are made from a saved copy."""
    return symbolic.name if keras.backend.backend() == "tensorflow" else saved_name(symbolic)


def _carried_dtype(name: str, dtype: str) -> str:
    if "float" in dtype:
        return "float32"
    if "int" not in dtype and dtype != "bool":
        raise ValueError(
            f"The input {name!r} has dtype {dtype}, but only numbers can be streamed or exported. Turn text "
            "into token ids outside the model."
        )
    return dtype


def _id_limit(model: Any, spec: Any, declared: bool) -> int | None:
    """How many ids there are, if this input holds ids. They are often declared as floats."""
    if declared and graph_of(model) is not None:
        layers = list(_first_readers(spec))
    else:
        layers = layers_in(model) if "int" in spec.dtype else []
    names = {keras.layers.Embedding: "input_dim", keras.layers.CategoryEncoding: "num_tokens"}
    sizes = [getattr(x, name) for x in layers for kind, name in names.items() if isinstance(x, kind)]
    return min(sizes, default=None)


def _usual_values(model: Any, spec: Any, declared: bool) -> tuple[Any, Any]:
    """The mean and the deviation that an input has, if a layer that standardizes it says so."""
    for reader, _, _ in calls_after(spec) if declared and graph_of(model) is not None else ():
        if isinstance(reader, keras.layers.Normalization) and not reader.invert:
            return ops.convert_to_numpy(reader.mean), np.sqrt(ops.convert_to_numpy(reader.variance))
        if isinstance(reader, keras.layers.Rescaling) and np.all(reader.scale):
            return -np.divide(reader.offset, reader.scale), 1 / np.abs(reader.scale)
    return 0.0, 1.0


def _first_readers(tensor: Any) -> Iterator[Any]:
    """The first layers with weights, or that encode ids, that `tensor` reaches in a functional graph."""
    for operation, inputs, outputs in calls_after(tensor):
        inner = getattr(graph_of(operation), "inputs", None)
        for index in (i for i, given in enumerate(inputs) if given is tensor):
            if inner is not None and len(inner) == len(inputs):
                # A model that was called on its own input has its readers in this very loop.
                yield from () if inner[index] is tensor else _first_readers(inner[index])
            elif isinstance(operation, keras.layers.CategoryEncoding) or getattr(operation, "weights", None):
                if len(tensor.shape) < 3 or "int" in tensor.dtype or len(layers_in(operation)) < 3:
                    yield from layers_in(operation)
            elif len(inputs) == 1:
                for output in outputs:
                    yield from _first_readers(output)


def _varied(random: np.random.Generator, value: np.ndarray, limit: int | None) -> np.ndarray:
    """Values near a placeholder's, and of its sign, which are as likely to be valid."""
    if limit or value.dtype.kind != "f":
        return random.integers(limit, size=value.shape) if limit else value
    return (
        value * random.uniform(0.5, 1.5, value.shape) if value.any() else random.standard_normal(value.shape)
    )


def _tiled(example: np.ndarray, first_row: Any, batch: int, sizes: Sequence[int | None]) -> np.ndarray:
    rows = example.take(first_row % len(example) + np.arange(batch), axis=0, mode="wrap")
    return rows.take(np.arange(sizes[0] or 0), axis=1, mode="wrap") if sizes else rows


def _padding(random: np.random.Generator, batch: int, length: int) -> np.ndarray:
    """Which steps to mask. Rows take turns: holes, left padding, right padding, none, and all."""
    steps = np.arange(length)
    holes = (random.random((batch, length)) < 0.4) & (steps != length // 4)
    kinds = [steps < length // 2, steps > length // 2, steps < 0, steps >= 0]
    return np.array([kinds[row % 5 - 1] if row % 5 else holes[row] for row in range(batch)])
