"""The base of cells that add to another cell's step."""

from collections.abc import Sequence
from typing import Any

from kseq.base.trees import Shape
from kseq.cells.cell import Cell, option_names
from kseq.cells.gate import Layout
from kseq.cells.store import GateStore


def _of_inner_cell(name: str) -> Any:
    def assign(wrapper: "Wrapper", value: float) -> None:
        if hasattr(wrapper, "cell"):  # Until then, it is only `Cell`'s default.
            setattr(wrapper.cell, name, value)

    return property(lambda wrapper: getattr(wrapper.cell, name), assign)


class Wrapper(Cell):
    """A cell with the gates, states, weights and dropout of `cell`. Its `step` calls `self.cell.step`."""

    dropout, recurrent_dropout = _of_inner_cell("dropout"), _of_inner_cell("recurrent_dropout")
    weight_dropout = _of_inner_cell("weight_dropout")

    def __init__(self, cell: Cell, seed: int | None = None, **kwargs: Any) -> None:
        if not isinstance(cell, Cell):
            raise ValueError(f"`cell` must be a kseq cell, such as kseq.LSTMCell(8). Received: cell={cell!r}")
        if misplaced := sorted(option_names(Cell) & kwargs.keys()):
            raise ValueError(
                f"Pass {misplaced} to the cell inside {type(self).__name__}, which has the gates."
            )
        super().__init__(
            cell.units, seed=cell.seed if seed is None else seed, **{"dtype": cell.dtype_policy, **kwargs}
        )
        self.cell = cell
        self.gates, self.state_names, self.state_sizes = cell.gates, cell.state_names, cell.state_sizes

    def constructor_arguments(self) -> dict[str, Any]:
        arguments = super().constructor_arguments()
        inherited = option_names(Cell) - {"seed"}  # These belong to the cell inside.
        return {name: value for name, value in arguments.items() if name not in inherited}

    def build(self, input_shape: Shape) -> None:
        if not self.cell.built:
            self.cell.constant_shapes = self.constant_shapes
        self.cell.build(input_shape)

    def _make_store(self, layouts: Sequence[Layout]) -> GateStore:
        return self.cell._gate_store()
