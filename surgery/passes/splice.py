"""Add a decoder's cross-attention weights to its outputs, locating them by data flow."""

from collections.abc import Sequence

import onnx_ir as ir

from ...graph.builder import Builder, declare_output
from ...graph.dataflow import find_dependents, get_input, get_subgraphs, iter_ancestors
from ...runtime.attention.layout import ATTENTION_PREFIX
from ...runtime.errors import MoonshineError

_TOKEN_INPUTS = ("input_ids", "decoder_input_ids", "tokens", "token", "inputs_embeds")
_MATMUL_OPS = ("MatMul", "FusedMatMul", "MatMulInteger", "MatMulIntegerToFloat", "Einsum")
_ATTENTION_SHAPE = ("batch_size", "attention_heads", "decoder_sequence_length", "encoder_frames")
_STANDARD_ATTENTION = ("", "Attention")
_CONTRIB_ATTENTION = ("com.microsoft", "MultiHeadAttention")
_SOFTMAX_OUTPUT_MODE = 3


def find_token_input(model: ir.Model) -> ir.Value:
    """Return the graph input that carries the decoder's token ids or embeddings."""
    inputs = {value.name: value for value in model.graph.inputs}
    for name in _TOKEN_INPUTS:
        if name in inputs:
            return inputs[name]
    raise MoonshineError(
        f"This graph has no token input (inputs: {', '.join(map(str, list(inputs)[:4]))}), "
        "so it is probably an encoder. Pass the model's decoder."
    )


def find_cross_attention(model: ir.Model) -> dict[ir.Graph, list[ir.Node]]:
    """Return each graph's cross-attention nodes in layer order.

    A node is cross-attention if its queries depend on the token input and its keys do not: such
    keys can only come from the encoder output or the cross-attention KV cache.
    """
    model.graph.sort()
    token_dependents = find_dependents(model.graph, [find_token_input(model)])
    token_independent = find_dependents(model.graph, model.graph.inputs) - token_dependents
    nodes_by_graph: dict[ir.Graph, list[ir.Node]] = {}
    for graph in model.graphs():
        for node in graph:
            qk_node = node if "Attention" in node.op_type else None
            if node.op_type == "Softmax":
                ancestors = iter_ancestors(get_input(node, 0), token_dependents)
                qk_node = next((n for n in ancestors if n.op_type in _MATMUL_OPS), None)
            if qk_node is not None:
                # Either the keys or the queries may be the first operand.
                keys, queries = sorted(qk_node.inputs[:2], key=lambda v: v in token_dependents)
                if queries in token_dependents and keys in token_independent:
                    nodes_by_graph.setdefault(graph, []).append(node)
    return nodes_by_graph


class ExposeCrossAttention(ir.passes.InPlacePass):
    """Append an output `cross_attentions.{i}` per layer, in every branch of a merged decoder.

    Invariant: existing inputs and outputs keep their names, order and exact values. Layers that
    are already exposed are skipped, so the pass is idempotent.
    """

    def __init__(self, layers: Sequence[int] | None = None) -> None:
        super().__init__()
        self.layers = layers

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes_by_graph = find_cross_attention(model)
        if_node = _find_if_node(model, nodes_by_graph)
        num_layers = len(next(iter(nodes_by_graph.values())))
        layers = range(num_layers) if self.layers is None else sorted(set(self.layers))
        if invalid := [layer for layer in layers if layer not in range(num_layers)]:
            raise MoonshineError(
                f"The decoder has no layer {invalid[0]}. Valid layers are 0 to {num_layers - 1}."
            )
        existing = {value.name for value in model.graph.outputs}
        missing = [layer for layer in layers if f"{ATTENTION_PREFIX}.{layer}" not in existing]

        op = Builder(model)
        for layer in missing:
            exposed = []
            for graph, nodes in nodes_by_graph.items():
                op.append_to(graph)
                weights = op.Identity(_expose_attention_weights(op, nodes[layer]))
                exposed.append(weights)
                if if_node is not None:
                    graph.outputs.append(declare_output(weights, weights.name, _ATTENTION_SHAPE))
            if if_node is not None:
                if_node.resize_outputs(len(if_node.outputs) + 1)
            output = exposed[0] if if_node is None else if_node.outputs[-1]
            declare_output(output, f"{ATTENTION_PREFIX}.{layer}", _ATTENTION_SHAPE)
            model.graph.outputs.append(output)
        return ir.passes.PassResult(model, bool(missing))


def _find_if_node(model: ir.Model, graph_nodes: dict[ir.Graph, list[ir.Node]]) -> ir.Node | None:
    """Return the If whose branches contain the layers, or None for a flat decoder."""
    if not graph_nodes:
        raise MoonshineError(
            "No attention in this graph reads an encoder, so it is probably a decoder-only model. "
            "Pass the decoder of an encoder-decoder model."
        )
    if list(graph_nodes) == [model.graph]:
        return None
    is_same_depth = len({len(nodes) for nodes in graph_nodes.values()}) == 1
    for node in model.graph:
        if node.op_type == "If" and set(get_subgraphs(node)) == set(graph_nodes) and is_same_depth:
            return node
    raise MoonshineError(
        "The cross-attention layers are neither in the main graph nor equally in both branches of "
        "one If. Export the decoder as a single step, without a generation loop."
    )


def _expose_attention_weights(op: Builder, node: ir.Node) -> ir.Value:
    if node.op_type == "Softmax":
        return node.outputs[0]
    operator = (node.domain, node.op_type)
    is_output_used = len(node.outputs) > 3 and node.outputs[3].name
    if operator not in (_STANDARD_ATTENTION, _CONTRIB_ATTENTION) or is_output_used:
        raise MoonshineError(
            f"Cross-attention is fused into {node.op_type}, which cannot return its probabilities "
            "here. Export the model again without attention fusion."
        )
    output_count = len(node.outputs)
    node.resize_outputs(4)
    for skipped in node.outputs[output_count:3]:
        skipped.name = ""
    scores = node.outputs[3]
    scores.name = op.make_unique_name("attention_scores")
    if operator == _CONTRIB_ATTENTION:
        # ONNX Runtime cannot infer this output's type.
        scores.dtype = node.outputs[0].dtype or ir.DataType.FLOAT
        return op.Softmax(scores, axis=-1)
    mode = ir.AttrInt64("qk_matmul_output_mode", _SOFTMAX_OUTPUT_MODE)
    node.attributes[mode.name] = mode
    return scores
