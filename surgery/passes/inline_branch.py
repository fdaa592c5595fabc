"""Flatten a merged decoder, so that the values inside a branch can be fetched."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...graph.builder import Builder
from ...graph.dataflow import get_input
from ...graph.onnx_file import serialize_model
from ...runtime.onnx_engine import OnnxEngine

_CONDITION_OPS = frozenset({"And", "Not", "Greater", "Size"})


class InlineBranch(ir.passes.InPlacePass):
    """Inline each If that depends only on initializers and the input `condition`, set to `value`.

    Invariant: for that `value`, all outputs and intermediate values keep their names and contents.
    """

    def __init__(self, condition: str, value: bool) -> None:
        super().__init__()
        self.condition = condition
        self.value = value

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        # Inlining a branch moves its nested Ifs to the main graph.
        while if_nodes := self._find_constant_ifs(model.graph):
            for node in if_nodes:
                _inline_if(Builder(model), node, self._evaluate_condition(model, node))
            modified = True
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified)

    def _find_constant_ifs(self, graph: ir.Graph) -> list[ir.Node]:
        return [n for n in graph if n.op_type == "If" and self._is_constant(get_input(n, 0))]

    def _is_constant(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None:
            return value.name == self.condition or value.is_initializer()
        operands = (operand for operand in node.inputs if operand is not None)
        return node.op_type in _CONDITION_OPS and all(map(self._is_constant, operands))

    def _evaluate_condition(self, model: ir.Model, if_node: ir.Node) -> bool:
        condition = get_input(if_node, 0)
        if condition.name == self.condition:
            return self.value
        condition.dtype = ir.DataType.BOOL
        inputs = [value for value in model.graph.inputs if value.name == self.condition]
        subgraph = ir.convenience.extract(model.graph, inputs, [condition])
        subgraph.opset_imports.update(model.opset_imports)
        serialized = serialize_model(ir.Model(subgraph, ir_version=model.ir_version))
        engine = OnnxEngine(serialized, 1, False)
        feed = {self.condition: np.array([self.value])}
        return bool(engine.fetch([f"{condition.name}"], feed)[0])


def _inline_if(op: Builder, node: ir.Node, condition_value: bool) -> None:
    graph = op.model.graph
    taken, skipped = (node.attributes[f"{name}_branch"].as_graph() for name in ("then", "else"))
    taken, skipped = (taken, skipped) if condition_value else (skipped, taken)
    branch_outputs = list(taken.outputs)
    nodes = list(taken)
    initializers = list(taken.initializers.values())
    taken.outputs.clear()
    taken.initializers.clear()
    taken.remove(nodes)
    node.prepend(nodes)
    for value in initializers:
        graph.register_initializer(value)
    op.insert_before(node)
    for inner, outer in zip(branch_outputs, node.outputs, strict=True):
        # A branch output often has the same name as the If's output.
        if inner.name == outer.name:
            inner.name = op.make_unique_name(f"{inner.name}.inner")
        identity = op.Identity(inner)
        identity.name = outer.name
        identity.type = outer.type
        outer.replace_all_uses_with(identity, replace_graph_outputs=True)
    for unused in skipped.all_nodes():
        for index in range(len(unused.inputs)):
            unused.replace_input_with(index, None)
    graph.remove(node, safe=True)
