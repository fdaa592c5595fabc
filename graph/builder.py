"""Build ONNX graphs with one method call per node."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

CONTRIB = "com.microsoft"
# The `ends` value that slices to the end of an axis.
SLICE_END = np.iinfo(np.int64).max
_CONTRIB_OPERATORS = frozenset(
    {
        "DynamicQuantizeMatMul",
        "FastGelu",
        "FusedMatMul",
        "MatMulIntegerToFloat",
        "MultiHeadAttention",
        "QuickGelu",
        "RotaryEmbedding",
    }
)


def make_value(name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
    """Return a named, typed value for use as a graph input."""
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


def declare_output(value: ir.Value, name: str, shape: Sequence[int | str]) -> ir.Value:
    """Set the name, shape and float32 type of `value` for use as a graph output."""
    value.name = name
    value.dtype = ir.DataType.FLOAT
    value.shape = ir.Shape(shape)
    return value


class Builder:
    """`op.Add(x, y)` appends a node and returns its output; `outputs=n` returns a list of n.

    Operands other than `ir.Value` become initializers of the main graph, so both branches of an If
    can share them. Generated names start with `prefix` and get a numeric suffix if needed.
    """

    def __init__(self, model: ir.Model, prefix: str = "") -> None:
        self.model = model
        self._prefix = prefix
        self._append: Callable[[ir.Node], None] = model.graph.append
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        self._names = {
            value.name
            for graph in model.graphs()
            for value in (*graph.inputs, *graph.initializers.values(), *_iter_node_outputs(graph))
        }
        self._names |= {node.name for node in model.graph.all_nodes()}
        self._suffix_counts: dict[str, int] = {}

    def append_to(self, graph: ir.Graph) -> None:
        self._append = graph.append

    def insert_before(self, anchor: ir.Node) -> None:
        self._append = anchor.prepend

    def add_if(
        self, condition: ir.Value, **branches: Callable[[], Sequence[ir.Value]]
    ) -> list[ir.Value]:
        """Append an If with float outputs. The keywords name the then and else subgraphs."""
        outer_append = self._append
        graphs = [ir.Graph([], [], nodes=[], name=name) for name in branches]
        for graph, build_branch in zip(graphs, branches.values(), strict=True):
            self.append_to(graph)
            for value in build_branch():
                value.dtype = ir.DataType.FLOAT
                graph.outputs.append(value)
        self._append = outer_append
        then_graph, else_graph = graphs
        count = len(then_graph.outputs)
        return self.If(condition, then_branch=then_graph, else_branch=else_graph, outputs=count)

    def make_unique_name(self, stem: str) -> str:
        """Reserve and return `stem`, with a numeric suffix if the model already uses it."""
        name = stem
        while name in self._names:
            self._suffix_counts[stem] = self._suffix_counts.get(stem, 0) + 1
            name = f"{stem}_{self._suffix_counts[stem]}"
        self._names.add(name)
        return name

    def add_initializer(
        self, name: str, array: np.ndarray, graph: ir.Graph | None = None
    ) -> ir.Value:
        name = self.make_unique_name(name)
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.Value(
            name=name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(array.shape),
            const_value=tensor,
        )
        (self.model.graph if graph is None else graph).register_initializer(value)
        return value

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        domain = CONTRIB if op_type in _CONTRIB_OPERATORS else ""

        def add_node(*operands: Any, outputs: int | None = None, **attributes: Any) -> Any:
            if domain:
                self.model.opset_imports.setdefault(domain, 1)
            inputs = [self.add_constant(operand) for operand in operands]
            stem = self._prefix + op_type
            results = [ir.Value(name=self.make_unique_name(stem)) for _ in range(outputs or 1)]
            name = results[0].name
            self._append(
                ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=name)
            )
            return results if outputs else results[0]

        return add_node

    def add_constant(self, operand: Any) -> ir.Value | None:
        """Return an initializer for a number, list or array, deduplicated by content."""
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.add_initializer(f"{self._prefix}constant", array)
        return self._constants[key]


def replace_all_uses(old: ir.Value, new: ir.Value) -> None:
    """Replace all uses of `old` with `new`, which inherits its name if it is a graph output."""
    if old.is_graph_output():
        new.name, old.name = old.name, new.name
        new.type = old.type
        new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _iter_node_outputs(graph: ir.Graph) -> Iterable[ir.Value]:
    return (value for node in graph for value in node.outputs)
