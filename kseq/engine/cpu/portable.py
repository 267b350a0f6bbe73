"""What a kernel computes, in ordinary operations, for a graph that leaves the process after it was traced."""

from collections.abc import Callable, Sequence

from keras import ops

from kseq.base.trees import Tensor, select, swap_time_and_batch
from kseq.engine.backend import backend
from kseq.engine.cpu.plan import Recipe
from kseq.engine.kernels import OUTPUTS, Tensors, final, gradient_of
from kseq.program import Node, nodes

# Any other operation has the name of Keras's.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "negate": ops.negative,
    "broadcast": lambda a: a,
    "select": lambda condition, a, b: ops.where(ops.not_equal(condition, 0), a, b),
    "sum": lambda a: ops.sum(a, 1, keepdims=True),
    "largest": lambda a: ops.max(a, 1, keepdims=True),
    "concatenate": lambda *parts: ops.concatenate(parts, 1),
}


def run(recipe: Recipe, *inputs: Tensor) -> list[Tensor]:
    """A backward pass runs the forward pass again, so what that would save is only zeros."""
    plan = recipe.plan()
    tensors = {argument.name: tensor for argument, tensor in zip(plan.inputs, inputs, strict=True)}
    if not plan.backward:
        found, sizes = _forward(recipe, tensors), ops.shape(tensors["x"])[:2]
        return [found[a.name] if a.name in found else ops.zeros(a.full_shape(*sizes)) for a in plan.outputs]
    outputs = {argument.name for argument in plan.outputs}
    varied = {name: tensor for name, tensor in tensors.items() if gradient_of(name) in outputs}
    results, pull = backend().vjp(lambda given: _forward(recipe, tensors | given), varied)
    (gradients,) = pull({name: tensors[gradient_of(name)] for name in results}, [0])
    return [gradients[name] for name in varied]


def _forward(recipe: Recipe, tensors: Tensors) -> Tensors:
    program, form, mask = recipe.program, recipe.form, tensors.get("mask")
    order = nodes.ancestors(program.new_state)
    names = {"x", *(node.detail for node in order if node.op == "sequence")}
    frames = swap_time_and_batch(({name: select(mask, tensors[name]) for name in names}, mask))

    def step(state: Sequence[Tensor], frame: tuple[Tensors, Tensor]) -> tuple[Sequence[Tensor], Tensor]:
        given = tensors | frame[0] | dict(zip([old.detail for old in program.state], state, strict=True))
        values: dict[Node, Tensor] = {}
        for node in order:
            value = _value(node, [values[arg] for arg in node.args], given)
            values[node] = ops.broadcast_to(ops.cast(value, "float32"), (ops.shape(state[0])[0], node.width))
        new = select(frame[1], [values[node] for node in program.new_state], state)
        return new, new[0] if form.sequences else None

    state, outputs = backend().scan(
        step, [tensors[old.detail] for old in program.state], frames, form.reverse
    )
    found = dict(zip(map(final, program.state), state, strict=True))
    if form.sequences:
        found[OUTPUTS] = select(mask if form.zero_masked else None, swap_time_and_batch(outputs))
    return found


def _value(node: Node, args: Sequence[Tensor], given: Tensors) -> Tensor:
    if not args:
        return node.detail if node.op == "number" else given[node.detail]
    if node.op == "slice":
        return args[0][:, node.detail : node.detail + node.width]
    if node.op == "matmul":
        return ops.matmul(args[0], given[node.detail.name])
    return (_OPERATIONS.get(node.op) or getattr(ops, node.op))(*args)
