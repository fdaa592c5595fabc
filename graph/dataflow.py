"""Data-flow analysis of ONNX graphs, independent of node and value names."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

# The outputs of these operators depend only on their input's shape, not on its elements.
SHAPE_OPS = frozenset({"Shape", "Size"})


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the subgraphs of a control-flow node, in the order of their attribute names."""
    return [
        attribute.as_graph()
        for _, attribute in sorted(node.attributes.items())
        if attribute.type == ir.AttributeType.GRAPH
    ]


def get_input(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the operator's schema requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def get_constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the array of a constant `value`, evaluating Identity, Transpose and Unsqueeze."""
    if value is None:
        return None
    node = value.producer()
    if node is None or node.op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()
    if node.op_type not in ("Identity", "Transpose", "Unsqueeze"):
        return None
    source = get_constant(node.inputs[0])
    if source is None or node.op_type == "Identity":
        return source
    if node.op_type == "Transpose":
        return source.transpose(node.attributes.get_ints("perm"))
    axes = node.attributes.get_ints("axes") or get_constant(node.inputs[1])
    return None if axes is None else np.expand_dims(source, tuple(np.ravel(axes)))


def list_constants(model: ir.Model) -> list[ir.Value]:
    """Return all initializers and Constant outputs of `model`, including those of subgraphs."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    return values + [n.outputs[0] for n in model.graph.all_nodes() if n.op_type == "Constant"]


def find_dependents(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Return `sources` and all values that depend on their elements, across subgraphs."""
    parent_outputs: dict[ir.Value, list[ir.Value]] = {}
    for node in graph.all_nodes():
        for branch in get_subgraphs(node):
            for inner, outer in zip(branch.outputs, node.outputs, strict=False):
                parent_outputs.setdefault(inner, []).append(outer)
    dependents: set[ir.Value] = set()
    pending = list(sources)
    while pending:
        value = pending.pop()
        if value not in dependents:
            dependents.add(value)
            pending += parent_outputs.get(value, [])
            for node in value.consumers():
                if node.op_type not in SHAPE_OPS:
                    pending += node.outputs
    return dependents


def iter_ancestors(value: ir.Value, within: set[ir.Value] | None = None) -> Iterator[ir.Node]:
    """Yield the ancestor nodes of `value` breadth-first, following only values in `within`."""

    def get_producers(values: Iterable[ir.Value | None]) -> list[ir.Node | None]:
        return [v.producer() for v in values if v is not None and (within is None or v in within)]

    return _iter_breadth_first(get_producers([value]), lambda node: get_producers(node.inputs))


def iter_descendants(value: ir.Value) -> Iterator[ir.Node]:
    """Yield the descendant nodes of `value` breadth-first."""
    return _iter_breadth_first(
        value.consumers(), lambda node: [c for output in node.outputs for c in output.consumers()]
    )


def _iter_breadth_first(
    start: Iterable[ir.Node | None], get_neighbors: Callable[[ir.Node], Iterable[ir.Node | None]]
) -> Iterator[ir.Node]:
    queue = deque(start)
    visited = set()
    while queue:
        node = queue.popleft()
        if node is not None and node not in visited and node.op_type not in SHAPE_OPS:
            visited.add(node)
            yield node
            queue.extend(get_neighbors(node))
