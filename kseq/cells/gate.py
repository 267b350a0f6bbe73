"""The `gate` that a cell's `step` is given, and the layout learned from one run of `step`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras import ops

from kseq.base.trees import Tensor


class Group(NamedTuple):
    """Gates that multiply the same operand, and so share one matrix product."""

    gates: tuple[str, ...]
    width: int


class Bundle(NamedTuple):
    """Gates that share an array, which holds their input halves, their products, or the sums of both."""

    gates: tuple[str, ...]
    has_input: bool
    group: int | None  # Of the products


@dataclass(frozen=True)
class Layout:
    """What one run of `step` asks of its gates."""

    inputs: tuple[str, ...]  # Gates with an input half, in the order of `Cell.gates`.
    groups: tuple[Group, ...]
    calls: tuple[int, ...]  # The group of each use of a recurrent half, in the order of use.
    recurrent_biases: tuple[str, ...]
    noise: tuple[tuple[str, int], ...]  # Names and widths.
    reads_x: bool
    summed: tuple[str, ...]  # Gates used once, through `gate(...)`: only the sum of their halves matters.

    def bundles(self, fused: bool) -> list[Bundle]:
        """Gates that `step` uses alike: side by side if `fused`, and else each by itself."""
        bundles = [Bundle(tuple(gate for gate in self.inputs if gate not in self.summed), True, None)]
        for index, group in enumerate(self.groups):
            for summed in True, False:
                gates = tuple(gate for gate in group.gates if (gate in self.summed) == summed)
                bundles.append(Bundle(gates, summed, index))
        if fused:
            return [bundle for bundle in bundles if bundle.gates]
        return [bundle._replace(gates=(gate,)) for bundle in bundles for gate in bundle.gates]


class Gate:
    """One step's gates. `x`, `constants` and `training` are the raw input, the constants and the mode."""

    x: Tensor
    constants: tuple[Tensor, ...]
    training: bool

    def __call__(self, name: str, a: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """activation(W[a, x] + b), with the weights of the gate `name`."""
        total = self.total(name, a)
        return self.record(name, total if activation is None else activation(total))

    def total(self, name: str, a: Tensor) -> Tensor:
        return self.recurrent(name, a) + self.input(name)

    def input(self, name: str) -> Tensor:
        """The input's half of a gate, with the bias."""
        raise NotImplementedError

    def recurrent(self, name: str, a: Tensor, bias: bool = False) -> Tensor:
        """The state's half of a gate, with a second bias if asked."""
        raise NotImplementedError

    def noise(self, name: str, width: int) -> Tensor:
        """Uniform noise in [0, 1), new at each step and the same again in the backward pass."""
        raise NotImplementedError

    def record(self, name: str, value: Tensor) -> Tensor:
        """`value`, noted under `name` for `kseq.trace`."""
        return value


class RunningGate(Gate):
    """The gate of a real step. Whoever runs the step supplies the matrix products.

    `multiply(index, operand)` gives the recurrent halves of `layout.groups[index]`, one tensor a gate. For a
    summed gate that `inputs` leaves out, it gives the sum of both halves.
    """

    def __init__(
        self,
        layout: Layout,
        inputs: Mapping[str, Tensor],
        multiply: Callable[[int, Tensor], Sequence[Tensor]],
        recurrent_biases: Mapping[str, Tensor],
        noise: Mapping[str, Tensor],
        x: Tensor,
        constants: Sequence[Tensor],
        training: bool,
    ) -> None:
        self.x, self.constants, self.training = x, tuple(constants), training
        self.records: dict[str, Tensor] = {}
        self._layout, self._calls = layout, iter(layout.calls)
        self._inputs, self._multiply, self._biases, self._noise = inputs, multiply, recurrent_biases, noise
        self._products: dict[tuple[int, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def total(self, name: str, a: Tensor) -> Tensor:
        return self._product(name, a) if self._has_sum(name) else super().total(name, a)

    def input(self, name: str) -> Tensor:
        _require_as_built(name in self._inputs, f"the gate {name!r}")
        return self._inputs[name]

    def recurrent(self, name: str, a: Tensor, bias: bool = False) -> Tensor:
        _require_as_built(not self._has_sum(name), f"the gate {name!r}")
        product = self._product(name, a)
        return product + self._biases[name] if bias and name in self._biases else product

    def noise(self, name: str, width: int) -> Tensor:
        _require_as_built(name in self._noise, f"the noise {name!r}")
        return self._noise[name]

    def _has_sum(self, name: str) -> bool:
        return name in self._layout.summed and name not in self._inputs

    def _product(self, name: str, a: Tensor) -> Tensor:
        groups, index = self._layout.groups, next(self._calls, -1)
        _require_as_built(index >= 0 and name in groups[index].gates, f"the gate {name!r}")
        if (index, id(a)) not in self._products:  # The operand is kept, so that its id stays its own.
            self._products[index, id(a)] = a, self._multiply(index, a)
        return self._products[index, id(a)][1][groups[index].gates.index(name)]

    def record(self, name: str, value: Tensor) -> Tensor:
        self.records[name] = value
        return value


def _require_as_built(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(
            f"`step` used {what} differently from when the cell was built. It must use the same gates and "
            "noise in the same order each time: choose between values with `ops.where`, not `if`."
        )


class _Constants(tuple):
    """Says what is wrong when `step` reads constants that the layer was not given."""

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise ValueError(
                f"`step` reads `gate.constants[{index}]`, but the layer was given {len(self)} constant(s). "
                "Call it as `layer(x, constants=[...])`."
            )
        return super().__getitem__(index)


class SurveyingGate(Gate):
    """Stands in for the gates before they have weights, and notes how `step` uses them."""

    def __init__(
        self, gates: Sequence[str], units: int, x: Tensor, constants: Sequence[Tensor], training: bool
    ) -> None:
        self.constants, self.training = _Constants(constants), training
        self._gates, self._units, self._x = tuple(gates), units, x
        self._reads_x = False
        self._inputs: set[str] = set()
        self._sums: set[str] = set()
        self._halves: Counter[str] = Counter()
        self._biases: set[str] = set()
        self._operands: list[tuple[Tensor, set[str]]] = []
        self._calls: list[int] = []
        self._noise: dict[str, int] = {}

    @property
    def x(self) -> Tensor:
        self._reads_x = True
        return self._x

    def __call__(self, name: str, a: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        if not (activation is None or callable(activation)):
            raise ValueError(
                f"The activation of the gate {name!r} must be a function, such as `keras.ops.tanh`. "
                f"Received: {activation!r}"
            )
        self._sums.add(name)
        return super().__call__(name, a, activation)

    def input(self, name: str) -> Tensor:
        self._inputs.add(self._known(name))
        self._halves[name] += 1
        return self._placeholder(self._units)

    def recurrent(self, name: str, a: Tensor, bias: bool = False) -> Tensor:
        self._halves[self._known(name)] += 1
        if len(getattr(a, "shape", ())) != 2:
            received = f"shape {tuple(a.shape)}" if hasattr(a, "shape") else f"a {type(a).__name__}"
            raise ValueError(
                f"The operand of the gate {name!r} must be one tensor of shape (batch, width). Received "
                f"{received}. Unpack the state first, as in `(hidden,) = state`."
            )
        index = next((i for i, (operand, _) in enumerate(self._operands) if operand is a), None)
        if index is None:
            index = len(self._operands)
            self._operands.append((a, set()))
        self._operands[index][1].add(name)
        self._calls.append(index)
        if bias:
            self._biases.add(name)
        return self._placeholder(self._units)

    def noise(self, name: str, width: int) -> Tensor:
        if self._noise.setdefault(name, width) != width:
            raise ValueError(
                f"The noise {name!r} was asked for with widths {self._noise[name]} and {width}. "
                "Give each its own name."
            )
        return self._placeholder(width)

    def layout(self) -> Layout:
        return Layout(
            inputs=self._ordered(self._inputs),
            groups=tuple(Group(self._ordered(names), int(a.shape[1])) for a, names in self._operands),
            calls=tuple(self._calls),
            recurrent_biases=self._ordered(self._biases),
            noise=tuple(self._noise.items()),
            reads_x=self._reads_x,
            summed=self._ordered({name for name in self._sums if self._halves[name] == 2}),
        )

    def _ordered(self, names: set[str]) -> tuple[str, ...]:
        return tuple(name for name in self._gates if name in names)

    def _known(self, name: str) -> str:
        if name not in self._gates:
            raise ValueError(
                f"`step` uses the gate {name!r}, but the cell's `gates` are {self._gates}. Add it."
            )
        return name

    def _placeholder(self, width: int) -> Tensor:
        return ops.full((self._x.shape[0], width), 0.5, dtype=self._x.dtype)
