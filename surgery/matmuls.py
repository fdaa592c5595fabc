"""Find the matmuls and quantized weights that the passes rewrite."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder, replace_all_uses
from ..graph.dataflow import get_constant, get_input

_BIAS_INPUT = 4


@dataclass(frozen=True, eq=False)
class MatMul:
    """output = input @ weight + bias, from a MatMul (with its Add) or a Gemm."""

    node: ir.Node
    input: ir.Value
    initializer: ir.Value
    transposed: bool
    bias: np.ndarray | None
    output: ir.Value

    @property
    def name(self) -> str:
        """The initializer's name, which is the same in both branches of an If."""
        return self.initializer.name or ""

    @property
    def weight(self) -> np.ndarray:
        """The weight as [in_features, out_features]."""
        array = get_constant(self.initializer)
        assert array is not None
        return array.T if self.transposed else array


def find_matmuls(model: ir.Model) -> dict[str, list[MatMul]]:
    """Return the float matmuls by weight name. A shared weight has one list item per use."""
    matmuls: dict[str, list[MatMul]] = {}
    for node in model.graph.all_nodes():
        if matmul := _match_matmul(node):
            matmuls.setdefault(matmul.name, []).append(matmul)
    return matmuls


def _match_matmul(node: ir.Node) -> MatMul | None:
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    attributes = node.attributes
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    initializer = get_input(node, 1)
    transposed = bool(attributes.get_int("transB", 0))
    if (producer := initializer.producer()) and producer.op_type == "Transpose":
        initializer, transposed = get_input(producer, 0), not transposed
    weight = get_constant(initializer)
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    if is_scaled or attributes.get_int("transA", 0):
        return None

    output = node.outputs[0]
    bias = None
    out_features = weight.shape[0 if transposed else 1]
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        bias = get_constant(node.inputs[2])
        if bias is None or bias.shape != (out_features,):
            return None
    elif len(consumers := output.consumers()) == 1 and not output.is_graph_output():
        (consumer,) = consumers
        addends = [get_constant(value) for value in consumer.inputs if value is not output]
        addend = addends[0] if addends else None
        if consumer.op_type == "Add" and addend is not None and addend.shape == (out_features,):
            output, bias = consumer.outputs[0], addend
    return MatMul(node, get_input(node, 0), initializer, transposed, bias, output)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An int8 weight [in_features, out_features], with its matmul and embedding lookup nodes."""

    name: str
    values: np.ndarray
    scales: np.ndarray
    matmuls: list[ir.Node]
    lookups: list[ir.Node]


def find_quantized_weights(model: ir.Model) -> list[QuantizedWeight]:
    """Return the weights that `QuantizeMatMuls` created."""
    weights = []
    for name, value in model.graph.initializers.items():
        consumers = value.consumers()
        matmuls = [node for node in consumers if node.op_type == "DynamicQuantizeMatMul"]
        if matmuls and get_input(matmuls[0], 1) is value:
            values = get_constant(value)
            scales = get_constant(matmuls[0].inputs[2])
            assert values is not None and scales is not None
            lookups = [node for node in consumers if node.op_type == "Gather"]
            weights.append(QuantizedWeight(name, values, scales, matmuls, lookups))
    return weights


def replace_matmul(op: Builder, node: ir.Node, unbiased: ir.Value) -> None:
    """Replace `node` with `unbiased` + bias. A fused bias would not match a new weight layout."""
    bias = node.inputs[_BIAS_INPUT:]
    replace_all_uses(node.outputs[0], op.Add(unbiased, *bias) if bias else unbiased)
