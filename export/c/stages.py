"""Fuses a step's nodes into stages, each of which is one nest of loops."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from kseq.export.c.gates import is_row_product
from kseq.export.c.graph import GIVEN, CNode, CStep, View, copied, is_nest

_HEAVIEST = 120  # Operations in a stage, about. Past it, a long window's steps would fuse without end.
_PRODUCT_WEIGHT = 12
_DEEPEST_FUSED = 2048  # The operands of a stage's products are rounded onto the stack.


@dataclasses.dataclass(eq=False)
class Stage:
    """`nodes` live in registers, each after its operands. The last may be a reduction.

    A product that is not fused, such as one of several rows, is alone in its stage.
    """

    size: int
    nodes: list[CNode]
    stores: list[tuple[CNode, View]] = dataclasses.field(default_factory=list)
    phase: int = 0

    @property
    def reads(self) -> list[View]:
        return [view for node in self.nodes for view in node.operands if view.node not in self.nodes]

    @property
    def products(self) -> list[CNode]:
        return [node for node in self.nodes if node.op == "product"]

    @property
    def is_loop(self) -> bool:
        return all(map(_fuses, self.products))

    @property
    def cuts(self) -> set[int]:
        views = [view for node in self.nodes if node.op != "product" for view in node.operands]
        cuts = {cut for view in (*views, *(view for _, view in self.stores)) for cut in view.cuts}
        last = self.nodes[-1]
        return cuts | ({self.size // last.size} - {self.size} if last.op == "reduce" else set())

    def can_store(self, node: CNode, target: View) -> bool:
        if not target.cuts and target.is_run:
            return True
        return not self.products and node.op != "reduce" and is_nest(self.cuts | target.cuts)


class Fuser:
    """A node is computed by the first stage that needs it, and stored only if another stage does too.

    Attributes:
        updates: The stages that write the states, which come after all that read them.
        results: Those that write the outputs. They come last, so an output may be an input's array.
    """

    def __init__(self, step: CStep) -> None:
        self.stages: list[Stage] = []
        self.makers: dict[CNode, Stage] = {}
        nodes = step.nodes()
        ends = {new for _, new in (*step.states.values(), *step.outputs.values())}
        roots = _roots(nodes)
        self._alike = defaultdict(list)
        for node in filter(_fuses, nodes):
            self._alike[node.size, *node.operands].append(node)
        for node in nodes:
            if node in roots and node not in ends:
                self._compute(node)
        wanted = {view.node for new in ends for view in new.operands}
        for node in reversed(nodes):
            if node in wanted:
                self._compute(node)
        sources = {
            port: self._safe(port, new) for port, new in (*step.states.values(), *step.outputs.values())
        }
        self.updates = [stage for port, _ in step.states.values() for stage in _copies(port, sources[port])]
        self.results = [stage for port, _ in step.outputs.values() for stage in _copies(port, sources[port])]
        for stage in (*self.stages, *self.updates, *self.results):
            for view in stage.reads:
                maker = self.makers.get(view.node)
                if maker and (store := (view.node, view.node.view())) not in maker.stores:
                    maker.stores.append(store)

    def _safe(self, port: CNode, new: CNode) -> list[tuple[View, View]]:
        """The pieces of a state or an output, set aside first if what they read may be overwritten."""
        pieces = sorted(zip(new.operands, new.data, strict=True), key=lambda piece: piece[1].offset)
        is_shift = all(
            a.is_run and b.is_run and (a.node is not port or a.offset >= b.offset) for a, b in pieces
        )
        lost = {"state"} if port.op == "state" else {"state", "input"}
        if any(a.node.op in lost and not (a.node is port and is_shift) for a, _ in pieces):
            self._compute(new)
            return [(new.view(), new.view())]
        return pieces

    def _compute(self, root: CNode) -> None:
        if root.op in GIVEN or root in self.makers:
            return
        if root.op == "join":
            return self._join(root)
        while True:
            stage = self._fused(root)
            waiting = [v.node for v in stage.reads if v.node.op not in GIVEN and v.node not in self.makers]
            if not waiting:
                break
            self._compute(waiting[0])
        if stage.products and stage.is_loop:  # Gates that are needed later ride along on the same operands.
            alike = (other for node in stage.products for other in self._alike[node.size, *node.operands])
            stage.nodes[:0] = [
                n for n in dict.fromkeys(alike) if n not in self.makers and n not in stage.nodes
            ]
        self.stages.append(stage)
        self.makers |= dict.fromkeys(stage.nodes, stage)

    def _join(self, join: CNode) -> None:
        for source, target in zip(join.operands, join.data, strict=True):
            self._compute(source.node)
            maker = self.makers.get(source.node)
            if maker and source.is_whole and maker.is_loop and maker.can_store(source.node, target):
                maker.stores.append((source.node, target))
            else:
                self.stages.append(_copy(source, target))
        self.makers[join] = None  # type: ignore[assignment]

    def _fused(self, root: CNode) -> Stage:
        size = root.operands[0].size if root.op == "reduce" else root.size
        if root.op == "product":
            return Stage(size, [root])
        if root.op == "reduce" and not is_nest(Stage(size, [root]).cuts):
            root.operands[0] = copied(root.operands[0])
        apart: set[CNode] = set()
        while True:
            stage = Stage(size, list(self._reached(root, size, apart, set())))
            # What one operand needs whole and another through strides must be in memory.
            strided = {
                view.node for node in stage.nodes for view in node.operands if not _is_fusable(node, view)
            }
            unfit = strided & set(stage.nodes)
            if not is_nest(stage.cuts) and stage.nodes[1:]:
                unfit |= {view.node for view in root.operands} & set(stage.nodes)
            elif not is_nest(stage.cuts):
                root.operands = [copied(view) if view.cuts else view for view in root.operands]
                continue
            if stage.cuts or root.op == "reduce":
                unfit |= set(stage.products)
            if not unfit:
                return stage
            apart |= unfit

    def _reached(self, node: CNode, size: int, apart: set[CNode], met: set[CNode]) -> Iterator[CNode]:
        met.add(node)
        for view in node.operands:
            other = view.node
            if _is_fusable(node, view) and not (other in self.makers or other in apart or other in met):
                yield from self._reached(other, size, apart, met)
        yield node


def _roots(nodes: list[CNode]) -> set[CNode]:
    """Those that must be in memory."""
    roots = {node for node in nodes if not (node.is_elementwise or _fuses(node))}
    roots |= {
        v.node for node in nodes for v in node.operands if not _is_fusable(node, v) and node.op != "join"
    }
    weights: dict[CNode, int] = {}
    for node in nodes:
        own = _PRODUCT_WEIGHT if node.op == "product" else 1
        weights[node] = own + sum(weights[view.node] for view in node.operands if view.node not in roots)
        if weights[node] > _HEAVIEST:
            roots.add(node)
    return roots


def _fuses(product: CNode) -> bool:
    if not is_row_product(product):
        return False
    return sum(m.depth for m in product.data.matrices if m.scales is not None) <= _DEEPEST_FUSED


def _is_fusable(reader: CNode, view: View) -> bool:
    """Integers are computed one by one, and would hold up a stage of vectors."""
    node = view.node
    if reader.op in ("product", "join") or not view.is_whole or not (node.is_elementwise or _fuses(node)):
        return False
    return reader.op != "lookup" and (has_integers(reader) or not has_integers(node))


def has_integers(node: CNode) -> bool:
    return not node.is_real or (node.op != "lookup" and not all(view.node.is_real for view in node.operands))


def _copy(source: View, target: View) -> Stage:
    node = copied(source).node
    return Stage(node.size, [node], [(node, target)])


def _copies(port: CNode, pieces: list[tuple[View, View]]) -> list[Stage]:
    moves = [(source, target._replace(node=port)) for source, target in pieces]
    return [_copy(source, target) for source, target in moves if source.merged() != target.merged()]
