"""Work around the "Missing required scale" load error of some ONNX Runtime versions."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...graph.builder import Builder


class CopyScalesIntoBranches(ir.passes.InPlacePass):
    """Copy the scale and zero point of each DequantizeLinear into the subgraph that contains it.

    ONNX Runtime's optimizer looks for them only in that subgraph.
    Invariant: every output keeps its exact value.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op = Builder(model)
        copies: dict[tuple[ir.Graph, ir.Value], ir.Value] = {}
        for graph in model.graph.subgraphs():
            for node in (node for node in graph if node.op_type == "DequantizeLinear"):
                for index, value in list(enumerate(node.inputs))[1:]:
                    if value is None or value.const_value is None or value.graph is graph:
                        continue
                    if (graph, value) not in copies:
                        array = value.const_value.numpy()
                        copies[graph, value] = op.add_initializer(f"{value.name}", array, graph)
                    node.replace_input_with(index, copies[graph, value])
        if copies:
            RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(copies))
