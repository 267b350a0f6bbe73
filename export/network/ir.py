"""A loop-free TFLite model as a list of operators over tensors, which is simple to rewrite."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kseq.export.network import flatbuffer

_CODES = {name: code for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {
    getattr(schema.TensorType, name.upper()): np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}
_TYPE_CODES = {dtype: code for code, dtype in _TYPES.items()}
_OPERANDS = {"SPLIT": 1, "FILL": 1, "SELECT": 1, "SELECT_V2": 1, "EMBEDDING_LOOKUP": 1}
_OPERANDS |= {"TRANSPOSE_CONV": 2, "SPARSE_TO_DENSE": 2}
EXACT = b"exact"  # The name of a constant that is never rounded, such as a Fourier basis


class Grid(NamedTuple):
    """The values that an integer tensor stands for: scale * (integer − zero_point)."""

    bits: int
    scale: Any  # A float, or for weights an array with one scale for each index of `axis`.
    zero_point: int = 0
    axis: int = 0

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"int{self.bits}")

    def encode(self, values: Any) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        rounded = np.round(np.asarray(values, "float64") / self.scale) + self.zero_point
        return np.clip(rounded, limits.min, limits.max).astype(self.dtype)


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: np.dtype
    data: np.ndarray | None = None
    signature: tuple[int, ...] | None = None  # The shape again, with -1 where a size may change.
    grid: Grid | None = None
    is_exact: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype == np.float32

    @property
    def is_static(self) -> bool:
        return -1 not in (self.signature or ())

    @property
    def has_many_scales(self) -> bool:
        return self.grid is not None and np.size(self.grid.scale) > 1

    def like(self, **changes: Any) -> "Value":
        """A new tensor that an operator computes, shaped as this one."""
        return dataclasses.replace(Value(self.shape, self.dtype, signature=self.signature), **changes)


def constant(value: Any, dtype: Any = "float32", grid: Grid | None = None) -> Value:
    data = np.asarray(value, dtype)
    return Value(data.shape, data.dtype, data, grid=grid)


@dataclasses.dataclass(eq=False)
class Operator:
    name: str
    inputs: list[Any]  # Tensors, and None for an optional input that is left out.
    outputs: list[Value]
    options: Any = None

    @property
    def operand(self) -> Value:
        """The input whose type picks the kernel."""
        return self.inputs[_OPERANDS.get(self.name, 0)]

    @property
    def rank(self) -> int:
        return max(len(x.shape) for x in (*self.inputs, *self.outputs) if x)

    @property
    def broadcasts(self) -> bool:
        """Of an operator that works value by value."""
        return len({x.shape for x in self.inputs if x}) > 1


def reshape(source: Value, target: Value) -> Operator:
    return Operator("RESHAPE", [source, constant(target.signature or target.shape, "int32")], [target])


def options(kind: str, **values: Any) -> Any:
    """The schema's `<kind>Options`, with these fields set."""
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in values.items():
        setattr(table, name, value)
    return table


@dataclasses.dataclass
class Network:
    operators: list[Operator]
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    def pruned(self) -> "Network":
        """Without the operators that no output depends on."""
        needed, kept = set(self.outputs.values()), []
        for operator in reversed(self.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        return dataclasses.replace(self, operators=kept[::-1])


def read(content: bytes) -> Network:
    model = flatbuffer.read(content)
    graph, names = model.subgraphs[0], flatbuffer.operator_names(model)
    constants: dict[Any, Value] = {}  # Each step of an unrolled loop must meet the very same weights.
    tensors = [
        t if t.data is None or t.grid else constants.setdefault((t.dtype, t.shape, t.data.tobytes()), t)
        for t in (read_tensor(model, tensor) for tensor in graph.tensors)
    ]
    operators = [read_operator(entry, names, tensors) for entry in graph.operators or ()]
    signature = model.signatureDefs[0]
    inputs, outputs = (
        {entry.name.decode(): tensors[entry.tensorIndex] for entry in entries}
        for entries in (signature.inputs, signature.outputs)
    )
    return Network(operators, inputs, outputs, flatbuffer.metadata_of(content))


def read_operator(entry: Any, names: Sequence[str], tensors: Sequence[Value]) -> Operator:
    inputs, outputs = ([] if side is None else list(map(int, side)) for side in (entry.inputs, entry.outputs))
    return Operator(
        names[entry.opcodeIndex],
        [tensors[index] if index >= 0 else None for index in inputs],
        [tensors[index] for index in outputs],
        entry.builtinOptions,
    )


def tensor_data(model: Any, tensor: Any) -> np.ndarray | None:
    data = model.buffers[tensor.buffer].data
    if data is None or not len(data):
        return None
    return np.frombuffer(bytes(data), _TYPES[tensor.type]).reshape(
        () if tensor.shape is None else tensor.shape
    )


def write(network: Network) -> bytes:
    return flatbuffer.write(as_model(network))


def as_model(network: Network) -> Any:
    """The smallest file for `network`: equal constants share a buffer, and few tensors have names."""
    network = _with_distinct_ports(network)
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs = 3, [graph]
    buffers, indices, codes = {b"": 0}, {None: -1}, dict.fromkeys(op.name for op in network.operators)
    graph.tensors, graph.operators = [], []

    def index(tensor: Any) -> int:
        if tensor not in indices:
            content = b"" if tensor.data is None else tensor.data.tobytes()
            indices[tensor] = len(graph.tensors)
            graph.tensors.append(write_tensor(tensor, buffers.setdefault(content, len(buffers))))
        return indices[tensor]

    graph.inputs = [index(tensor) for tensor in network.inputs.values()]
    graph.outputs = [index(tensor) for tensor in network.outputs.values()]
    for operator in network.operators:
        entry = schema.OperatorT()
        entry.opcodeIndex = list(codes).index(operator.name)
        entry.inputs, entry.outputs = list(map(index, operator.inputs)), list(map(index, operator.outputs))
        if operator.options is not None:
            entry.builtinOptionsType = getattr(schema.BuiltinOptions, type(operator.options).__name__[:-1])
            entry.builtinOptions = operator.options
        graph.operators.append(entry)
    model.operatorCodes = [operator_code(name) for name in codes]
    model.buffers = [schema.BufferT(np.frombuffer(data, "uint8") if data else None) for data in buffers]
    flatbuffer.set_metadata(model, network.metadata)
    flatbuffer.sign(model, list(network.inputs), list(network.outputs))
    return model


def operator_code(name: str) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode, code.deprecatedBuiltinCode = _CODES[name], min(_CODES[name], 127)
    code.version = 2 if name == "BROADCAST_TO" else 1  # Enough to load it. See `versions.declared`.
    return code


def write_tensor(tensor: Value, buffer: int) -> Any:
    entry = schema.TensorT()
    entry.shape, entry.type, entry.buffer = list(tensor.shape), _TYPE_CODES[tensor.dtype], buffer
    entry.shapeSignature = tensor.signature and list(tensor.signature)
    entry.name = EXACT if tensor.is_exact else None
    if grid := tensor.grid:
        entry.quantization = schema.QuantizationParametersT()
        entry.quantization.scale = np.atleast_1d(grid.scale).astype("float32")
        entry.quantization.zeroPoint = np.full(np.size(grid.scale), grid.zero_point, "int64")
        entry.quantization.quantizedDimension = grid.axis
    return entry


def read_tensor(model: Any, tensor: Any) -> Value:
    shape = () if tensor.shape is None else tuple(map(int, tensor.shape))
    signature = None if tensor.shapeSignature is None else tuple(map(int, tensor.shapeSignature))
    if tensor.type not in _TYPES:  # Strings and handles
        return Value(shape, np.dtype(object), None, signature)
    data = np.zeros(shape, _TYPES[tensor.type]) if 0 in shape else tensor_data(model, tensor)
    return Value(shape, _TYPES[tensor.type], data, signature, _read_grid(tensor), tensor.name == EXACT)


def _read_grid(tensor: Any) -> Grid | None:
    stored = tensor.quantization
    if stored is None or stored.scale is None or not len(stored.scale):
        return None
    scale = np.array(stored.scale) if len(stored.scale) > 1 else float(stored.scale[0])
    return Grid(8 * _TYPES[tensor.type].itemsize, scale, int(stored.zeroPoint[0]), stored.quantizedDimension)


def _with_distinct_ports(network: Network) -> Network:
    """A tensor has one name, so an output that is also another port gets a copy."""
    operators, outputs, taken = list(network.operators), {}, set(network.inputs.values())
    for name, tensor in network.outputs.items():
        needs_copy = tensor in taken or tensor.data is not None
        outputs[name] = tensor.like(grid=tensor.grid) if needs_copy else tensor
        if outputs[name] is not tensor:
            operators.append(reshape(tensor, outputs[name]))
        taken.add(tensor)
    return dataclasses.replace(network, operators=operators, outputs=outputs)
