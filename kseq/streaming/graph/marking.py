"""Keeps whole, in a trace, the functions of Keras and the layers that have a rule of their own."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
from keras import ops

from kseq.base.trees import Tensor, tensors_of, with_tensors
from kseq.base.walking import arguments_of
from kseq.cells import Cell
from kseq.layers import RNN, Bidirectional
from kseq.private import keras as patched
from kseq.private.patching import Replacements
from kseq.streaming import framing
from kseq.streaming.graph.nodes import Axes, LayerName, Recording, TracedOp, TracedValue, along, unrelated
from kseq.streaming.recurrence import Recurrence
from kseq.streaming.rerouting import Rerouting, require_no_dropout


class BackendTracer(Protocol):
    """`graph/tensorflow.py` and `graph/jax.py` each have one."""

    @property
    def is_innermost(self) -> bool:
        """False within a function that the model compiles: its trace is kept, and must hold no mark."""

    def mark(self, index: int, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        """Leaves `Recording.marks[index]` in the trace, with these inputs and with outputs `like` these."""

    def trace(self, function: Callable[..., Sequence[Tensor]], specs: Sequence[TracedValue]) -> Any: ...

    def read(self, traced: Any, recording: Recording) -> None: ...


class Span(NamedTuple):
    """A window along one axis."""

    size: int  # From its first entry to its last
    stride: int


class Marking:
    def __init__(
        self, tracer: BackendTracer, recording: Recording, cells: Mapping[int, Cell], paths: Mapping[int, str]
    ) -> None:
        self._tracer, self._marks, self._is_inside = tracer, recording.marks, False
        self.outputs: list[Tensor] = []  # Of all marks so far
        self._rerouting, self._paths = Rerouting(cells, self._sweep), paths

    def replacements(self) -> Replacements:
        own: Replacements = {
            **dict.fromkeys(patched.CONVOLUTIONS, self._convolution),
            patched.CONV_TRANSPOSE: functools.partial(self._convolution, role="spread"),
            patched.MAX_POOL: functools.partial(self._pooling, role="max_pool"),
            patched.AVERAGE_POOL: functools.partial(self._pooling, role="average_pool"),
            patched.PAD: self._pad,
            patched.RESIZE: self._resize,
            patched.FRAMING: self._framing,
            patched.STFT: self._stft,
            patched.ISTFT: lambda _, *args, **kwargs: framing.istft(*args, **kwargs),
            (framing, "overlap_add"): self._overlap_add,
            **dict.fromkeys(
                [patched.FFT, patched.RFFT, patched.IRFFT], functools.partial(self._transform, 1)
            ),
            patched.FFT2: functools.partial(self._transform, 2),
            (RNN, "sweep"): self._rerouting.kseq_rnn,
            (Bidirectional, "sweep"): self._both_ways,
        }
        guarded = {key: functools.partial(self._if_seen, replacement) for key, replacement in own.items()}
        return {**self._rerouting.replacements(), **guarded}

    def enter(self, place: LayerName) -> None:
        if self._is_seen:
            self._marks.append(place)
            self._tracer.mark(len(self._marks) - 1, [], [])

    @property
    def _is_seen(self) -> bool:
        return not self._is_inside and self._tracer.is_innermost

    def _if_seen(self, replacement: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if self._is_seen else original(*args, **kwargs)

    def _marked(
        self, name: str, role: str, call: Callable[..., Any], given: Any, axes: Sequence[Axes], **options: Any
    ) -> Any:
        """`call(*given)` as one node. `given` holds trees of tensors, and `axes` has those of each tensor."""
        if not self._is_seen:
            return call(*given)
        tensors = list(map(ops.convert_to_tensor, tensors_of(given)))
        blank = with_tensors(given, [0] * len(tensors))
        self._is_inside = True
        try:
            results = call(*with_tensors(blank, tensors))
        finally:
            self._is_inside = False

        def apply(*others: Tensor) -> list[Tensor]:
            return tensors_of(call(*with_tensors(blank, others)))

        settings = {key: value for key, value in options.items() if key in ("spans", "padding", "widths")}
        self._marks.append(TracedOp(name, role, (), (), axes, apply, options | {"given": blank}, settings))
        outputs = self._tracer.mark(len(self._marks) - 1, tensors, tensors_of(results))
        self.outputs += outputs
        return with_tensors(results, outputs)

    def _convolution(self, original: Any, *args: Any, role: str = "window", **kwargs: Any) -> Tensor:
        settings = arguments_of(original, args, kwargs)
        x, *kernels = [settings.pop(name) for name in list(settings) if name == "inputs" or "kernel" in name]
        axes, rank = _spatial_axes(x, settings), len(x.shape)
        strides, dilations = (_for_each(axes, settings[name]) for name in ("strides", "dilation_rate"))
        sizes = [
            (size - 1) * dilation + 1 for size, dilation in zip(kernels[0].shape, dilations, strict=False)
        ]
        spans = dict(zip(axes, map(Span, sizes, strides), strict=True))
        call = functools.partial(_channels_last, _public(original), **settings)

        def unpadded(*tensors: Tensor) -> Tensor:
            if role == "window":
                return call(*tensors, padding="valid")
            if rank == 3 and settings["data_format"] == "channels_last" and tuple(dilations) == (1,):
                return framing.spread_frames(tensors[0], tensors[1], strides[0])
            # tf2onnx misplaces the zeros that end a stride wider than the kernel.
            gaps = [(0, max(spans[a].stride - spans[a].size, 0) if a in spans else 0) for a in range(rank)]
            result = call(*tensors, padding="valid", output_padding=(0,) * len(spans))
            return ops.pad(result, gaps) if any(map(any, gaps)) else result

        worked = [axis for axis in range(1, len(x.shape)) if role == "spread" or spans.get(axis) != (1, 1)]
        return self._marked(
            original.__name__,
            role,
            call,
            [x, *kernels],
            [along(len(x.shape), worked), *map(unrelated, kernels)],
            spans=spans,
            padding=settings["padding"].lower(),
            unpadded=unpadded,
        )

    def _pooling(self, original: Any, *args: Any, role: str, **kwargs: Any) -> Tensor:
        settings = arguments_of(original, args, kwargs)
        x, size, padding = settings["inputs"], settings["pool_size"], settings["padding"].lower()
        axes, data_format = _spatial_axes(x, settings), settings["data_format"]
        strides = _for_each(axes, settings["strides"] or size)
        spans = dict(zip(axes, map(Span, _for_each(axes, size), strides), strict=True))

        def pool(tensor: Tensor, some: Mapping[int, Span], how: str) -> Tensor:
            sizes, steps = zip(*(some.get(axis, (1, 1)) for axis in axes), strict=True)
            how = how if max(sizes) > 1 else "valid"  # The same, and ONNX Runtime fails on the other.
            return _channels_last(_public(original), tensor, sizes, steps, how, data_format=data_format)

        worked = [axis for axis, span in spans.items() if span != (1, 1)]
        call, all_axes = functools.partial(pool, some=spans, how=padding), [along(len(x.shape), worked)]
        return self._marked(role, role, call, [x], all_axes, spans=spans, padding=padding, pool=pool)

    def _pad(
        self, original: Any, x: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = None
    ) -> Tensor:
        if any(map(ops.is_tensor, keras.tree.flatten([pad_width, constant_values]))):
            return original(x, pad_width, mode, constant_values)
        widths = framing.widths_for(len(x.shape), pad_width)
        call = functools.partial(ops.pad, pad_width=widths, mode=mode, constant_values=constant_values)
        axes = along(len(widths), [axis for axis, width in enumerate(widths) if any(width)])
        return self._marked(
            "pad", "pad", call, [x], [axes], widths=widths, mode=mode, value=constant_values or 0
        )

    def _resize(self, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        settings = arguments_of(original, args, kwargs)
        x, size = settings.pop("images"), settings.pop("size")
        if len(x.shape) != 4 or not all(isinstance(count, int) for count in size):
            return original(*args, **kwargs)
        axes = _spatial_axes(x, settings)
        factors = {a: new // x.shape[a] for a, new in zip(axes, size, strict=True) if new % x.shape[a] == 0}
        fixed = {axis: new for axis, new in zip(axes, size, strict=True) if axis not in factors}

        def call(images: Tensor) -> Tensor:
            sizes = [fixed.get(axis) or ops.shape(images)[axis] * factors[axis] for axis in axes]
            return ops.image.resize(images, sizes, **settings)

        is_plain = not (settings["crop_to_aspect_ratio"] or settings["pad_to_aspect_ratio"])
        worked = [axis for axis in axes if not (is_plain and factors.get(axis) == 1)]
        role = "resize" if is_plain and settings["interpolation"] in ("nearest", "bilinear") else ""
        return self._marked(
            "resize",
            role,
            call,
            [x],
            [along(4, worked)],
            spans=(factors, fixed),
            interpolates=settings["interpolation"] == "bilinear",
        )

    def _framing(self, original: Any, x: Tensor, sequence_length: int, sequence_stride: int) -> Tensor:
        call = functools.partial(
            ops.extract_sequences, sequence_length=sequence_length, sequence_stride=sequence_stride
        )
        return self._framed("extract_sequences", call, x, Span(sequence_length, sequence_stride))

    def _stft(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        settings = arguments_of(original, args, kwargs)
        x, size, window = settings.pop("x"), settings["fft_length"], settings.pop("window")
        if settings.pop("center"):
            x = ops.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(size // 2, size // 2)], "reflect")

        named = window if isinstance(window, str) else None

        def call(samples: Tensor, taper: Any = named) -> Any:
            return ops.stft(samples, **settings, window=taper, center=False)

        tapers = [] if window is named else [ops.convert_to_tensor(window)]
        return self._framed("stft", call, x, Span(size, settings["sequence_stride"]), *tapers)

    def _framed(self, name: str, call: Callable[..., Any], x: Tensor, span: Span, *weights: Tensor) -> Any:
        last, axes = len(x.shape) - 1, [along(len(x.shape), [-1]), *map(unrelated, weights)]
        return self._marked(
            name, "window", call, [x, *weights], axes, spans={last: span}, padding="valid", unpadded=call
        )

    def _overlap_add(self, original: Any, frames: Tensor, stride: int) -> Tensor:
        call, spans = functools.partial(original, stride=stride), {1: Span(frames.shape[2], stride)}
        return self._marked(
            "istft", "spread", call, [frames], [(0, -1, -2)], spans=spans, padding="valid", unpadded=call
        )

    def _transform(self, count: int, original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        def call(signal: Any) -> Any:
            return _public(original)(signal, *args, **kwargs)

        axes = [along(len(part.shape), range(-count, 0)) for part in tensors_of(x)]
        return self._marked(original.__name__, "transform", call, [x], axes)

    def _sweep(self, sweep: Recurrence, *given: Any) -> Any:
        path = self._paths.get(id(sweep.layer), sweep.layer.name)
        return self._marked(
            "recurrence", "sweep", sweep.run, list(given), _by_row(given), sweep=sweep, path=path
        )

    def _both_ways(self, original: Any, layer: Any, *arguments: Any) -> Any:
        x, state, mask, constants, training, return_sequences = arguments
        require_no_dropout(layer, training)

        def call(*given: Any) -> Any:
            return original(layer, *given, training, return_sequences)

        given = [x, state, mask, list(constants)]
        return self._marked("recurrence", "sweep", call, given, _by_row(given), sweep=None)


def _by_row(given: Any) -> list[Axes]:
    return [along(len(x.shape), range(1, len(x.shape))) for x in tensors_of(given)]


def _public(original: Any) -> Callable[..., Any]:
    """Keras's own name for a backend's function, through which an exporter's substitute is reached."""
    return getattr(ops, original.__name__)


def _channels_last(
    function: Callable[..., Tensor], x: Tensor, *args: Any, data_format: str, **kwargs: Any
) -> Tensor:
    """TFLite's converter gets the transpositions wrong that TensorFlow makes for the other order."""
    if data_format == "channels_last":
        return function(x, *args, data_format=data_format, **kwargs)
    return ops.moveaxis(function(ops.moveaxis(x, 1, -1), *args, data_format="channels_last", **kwargs), -1, 1)


def _spatial_axes(x: Tensor, settings: dict[str, Any]) -> range:
    settings["data_format"] = settings["data_format"] or keras.config.image_data_format()
    first = 1 if settings["data_format"] == "channels_last" else 2
    return range(first, first + len(x.shape) - 2)


def _for_each(axes: range, setting: int | Sequence[int]) -> Sequence[int]:
    sizes = [setting] if isinstance(setting, int) else list(setting)
    return sizes * len(axes) if len(sizes) == 1 else sizes
