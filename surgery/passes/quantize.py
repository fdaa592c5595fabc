"""Quantize matmuls, using only operators that ONNX Runtime's reduced builds include."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...graph.builder import Builder, replace_all_uses
from ...graph.dataflow import get_constant, get_input
from ..matmuls import MatMul, find_matmuls, replace_matmul
from ..quantization import (
    INT8_MAX,
    QuantizationConfig,
    compute_equalization_scales,
    quantize_columns,
)

_ZERO_POINT = 128
_EPSILON = 1e-12


class QuantizeMatMuls(ir.passes.InPlacePass):
    """Replace x @ W + b by DynamicQuantizeMatMul, with one weight scale per output channel.

    A Gather of rows from a quantized weight (a tied embedding) reads the same int8 values.
    MatMulNBits is not used: it is far slower in WASM, and wherever prepacking is disabled.
    Invariant: inputs and outputs keep their names, and each weight is stored once.
    """

    def __init__(self, config: QuantizationConfig | None = None) -> None:
        super().__init__()
        self.config = config or QuantizationConfig()

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op, config = Builder(model), self.config
        matmuls = find_matmuls(model)
        for name, uses in matmuls.items():
            if config.get_precision(name) != "float":
                _quantize_uses(op, name, uses, config)
        is_untied = config.embedding in model.graph.initializers.keys() - matmuls.keys()
        if is_untied and config.get_precision(config.embedding) != "float":
            _quantize_embedding(op, model.graph.initializers[config.embedding])
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(matmuls))


def select_matmul_equalization(uses: list[MatMul], config: QuantizationConfig) -> np.ndarray | None:
    producer = get_input(uses[0].node, 0).producer()
    follows_gelu = producer is not None and producer.op_type in ("FastGelu", "Gelu")
    can_fold = all(map(_find_foldable_norm, uses))
    return config.select_equalization(uses[0].name, uses[0].weight, can_fold, follows_gelu)


def _quantize_uses(op: Builder, name: str, uses: list[MatMul], config: QuantizationConfig) -> None:
    equalization = select_matmul_equalization(uses, config)
    values, scales = config.quantize_weight(uses[0].weight, equalization)
    per_token = config.is_per_token(name)
    can_fold = all(map(_find_foldable_norm, uses))
    weight = op.add_initializer(f"{name}.int8", values)
    scale = op.add_initializer(f"{name}.scale", scales)

    for matmul in uses:
        op.insert_before(matmul.node)
        # An earlier rewrite may have replaced `matmul.input`.
        source = get_input(matmul.node, 0)
        if equalization is not None and can_fold:
            _fold_scales_into_layer_norm(op, matmul, equalization)
        elif equalization is not None:
            source = op.Mul(source, equalization)
        if per_token:
            result = _add_per_token_matmul(op, source, weight, scale, matmul.bias)
        else:
            bias = [] if matmul.bias is None else [None, matmul.bias]
            result = op.DynamicQuantizeMatMul(source, weight, scale, *bias)
        replace_all_uses(matmul.output, result)

    if uses[0].transposed:
        _rewrite_lookups(op, uses[0].initializer, weight, scale, equalization)


def _quantize_embedding(op: Builder, initializer: ir.Value) -> None:
    embedding = get_constant(initializer)
    assert embedding is not None
    equalization = compute_equalization_scales(embedding.T)
    values, scales = quantize_columns(embedding.T / equalization[:, None])
    weight = op.add_initializer(f"{initializer.name}.int8", values)
    scale = op.add_initializer(f"{initializer.name}.scale", scales)
    _rewrite_lookups(op, initializer, weight, scale, equalization)


def _find_foldable_norm(matmul: MatMul) -> ir.Node | None:
    """Return the layer norm with a constant scale and no bias whose only consumer is `matmul`."""
    source = get_input(matmul.node, 0)
    norm = source.producer()
    if norm is None or norm.op_type != "LayerNormalization" or any(norm.inputs[2:]):
        return None
    is_shared = source.is_graph_output() or len(source.uses()) > 1
    return None if is_shared or get_constant(norm.inputs[1]) is None else norm


def _fold_scales_into_layer_norm(op: Builder, matmul: MatMul, equalization: np.ndarray) -> None:
    norm = _find_foldable_norm(matmul)
    assert norm is not None
    norm.replace_input_with(1, op.add_constant(equalization * get_constant(norm.inputs[1])))


def _add_per_token_matmul(
    op: Builder, source: ir.Value, weight: ir.Value, scale: ir.Value, bias: np.ndarray | None
) -> ir.Value:
    absmax = op.Add(_add_token_absmax(op, source), _EPSILON)
    result = op.Mul(op.DynamicQuantizeMatMul(op.Div(source, absmax), weight, scale), absmax)
    return result if bias is None else op.Add(result, bias)


def _add_token_absmax(op: Builder, source: ir.Value) -> ir.Value:
    def add_reduce_max(x: ir.Value, keepdims: int) -> ir.Value:
        if op.model.opset_imports[""] < 18:
            return op.ReduceMax(x, axes=[-1], keepdims=keepdims)
        return op.ReduceMax(x, [-1], keepdims=keepdims)

    if gather := _match_window_gather(source):
        frame_absmax = add_reduce_max(op.Abs(get_input(gather, 0)), 0)
        return add_reduce_max(op.Gather(frame_absmax, get_input(gather, 1), axis=1), 1)
    return add_reduce_max(op.Abs(source), 1)


def _match_window_gather(windows: ir.Value) -> ir.Node | None:
    """Match a Gather of overlapping `windows`, so each frame's absmax is computed only once."""
    reshape = windows.producer()
    if reshape is None or reshape.op_type != "Reshape":
        return None
    gather = get_input(reshape, 0).producer()
    shape = get_constant(reshape.inputs[1])
    if gather is None or gather.op_type != "Gather" or gather.attributes.get_int("axis") != 1:
        return None
    return gather if shape is not None and shape[:-1].tolist() == [0, 0] else None


def _rewrite_lookups(
    op: Builder, original: ir.Value, weight: ir.Value, scale: ir.Value, eq_scales: np.ndarray | None
) -> None:
    """Replace each Gather of `original` with columns of `weight`, times `scale` and `eq_scales`."""
    for gather in original.consumers():
        if gather.op_type != "Gather" or gather.attributes.get_int("axis", 0):
            continue
        op.insert_before(gather)
        ids = get_input(gather, 1)
        assert ids.shape is not None, "the rank of an embedding's ids must be known"
        columns = op.Cast(op.Gather(weight, ids, axis=1), to=int(ir.DataType.FLOAT))
        columns = op.Mul(columns, op.Gather(scale, ids))
        rows = op.Transpose(columns, perm=[*range(1, ids.shape.rank() + 1), 0])
        replace_all_uses(gather.outputs[0], rows if eq_scales is None else op.Mul(rows, eq_scales))


class QuantizePerToken(ir.passes.InPlacePass):
    """Quantize the input of each matmul per token, except in the graphs in `skipped_graphs`.

    DynamicQuantizeMatMul uses one scale for all tokens. With per-token scales the result is bitwise
    batch-invariant, so unrelated inputs can be batched and share one read of the weights.
    Invariant: outputs keep their names and shapes, and the weight initializers are unchanged.
    """

    def __init__(self, skipped_graphs: Collection[str] = ()) -> None:
        super().__init__()
        self.skipped_graphs = skipped_graphs

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op = Builder(model, "rows.")
        matmuls = [
            node
            for graph in model.graphs()
            if graph.name not in self.skipped_graphs
            for node in graph
            if node.op_type == "DynamicQuantizeMatMul"
        ]
        for node in matmuls:
            op.insert_before(node)
            source, weight, scales = (get_input(node, index) for index in range(3))
            absmax = op.Add(op.ReduceMax(op.Abs(source), axes=[-1]), _EPSILON)
            inverse_scale = op.Div(float(INT8_MAX), absmax)
            # Cast truncates, so add 0.5 to round to nearest.
            shifted = op.Add(op.Mul(source, inverse_scale), _ZERO_POINT + 0.5)
            quantized = op.Cast(shifted, to=int(ir.DataType.UINT8))
            result = op.MatMulIntegerToFloat(quantized, weight, 1.0, scales, np.uint8(_ZERO_POINT))
            replace_matmul(op, node, op.Div(result, inverse_scale))
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(matmuls))
