"""Passes that store quantized weights in the layout that each runtime reads fastest."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...graph.builder import Builder, replace_all_uses
from ...graph.dataflow import find_dependents, get_constant, get_input
from ..matmuls import QuantizedWeight, find_quantized_weights, replace_matmul
from .splice import find_token_input

_PAGE_BYTES = 4096
_CACHE_LINE_BYTES = 64
# The number of columns that ONNX Runtime's x86 kernels pack at once. Narrower tiles are far slower.
_TILE_WIDTH = 16
_ZERO_POINT = 128
_ZERO_POINT_INPUT = 3


class PadWeights(ir.passes.InPlacePass):
    """Pad weight rows whose size is a multiple of 4096 bytes, as in lm_head, by one cache line.

    Without prepacking, kernels read a weight column-wise, and such rows all map to one cache set.
    Invariant: outputs keep their names, shapes and values.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op = Builder(model, "padded.")
        weights = [w for w in find_quantized_weights(model) if len(w.scales) % _PAGE_BYTES == 0]
        for weight in weights:
            padding = (0, _CACHE_LINE_BYTES)
            values = np.pad(weight.values, [(0, 0), padding])
            padded = op.add_initializer(f"{weight.name}.padded", values)
            scales = np.pad(weight.scales, padding, constant_values=1)
            for node in weight.matmuls:
                op.insert_before(node)
                result = op.DynamicQuantizeMatMul(get_input(node, 0), padded, scales)
                replace_matmul(op, node, op.Slice(result, [0], [len(weight.scales)], [-1]))
            for node in weight.lookups:
                node.replace_input_with(0, padded)
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(weights))


class TileWeights(ir.passes.InPlacePass):
    """Split into [in_features, 16] tiles each weight whose input depends on the tokens.

    Without prepacking, every call packs the weight in column panels, with a cache miss on each row.
    A tile is one such panel, stored contiguously. ONNX Runtime cannot prepack a 3-D weight, so this
    pass slows down sessions that use the default options.
    Invariant: the same int8 values, scales and results, for inputs of [batch, tokens, channels].
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op = Builder(model, "tiled.")
        token_dependents = find_dependents(model.graph, [find_token_input(model)])
        weights = [
            weight
            for weight in find_quantized_weights(model)
            if len(weight.scales) % _TILE_WIDTH == 0
            and all(get_input(node, 0) in token_dependents for node in weight.matmuls)
        ]
        for weight in weights:
            _tile_weight(op, weight)
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(weights))


def _tile_weight(op: Builder, weight: QuantizedWeight, in_blocks: bool = False) -> None:
    in_features, out_features = weight.values.shape
    padding = (0, -out_features % _TILE_WIDTH)
    padded = np.pad(weight.values, [(0, 0), padding])
    stack = padded.reshape(in_features, -1, _TILE_WIDTH).transpose(1, 0, 2)
    tiles = op.add_initializer(f"{weight.name}.tiles", stack)
    padded_scales = np.pad(weight.scales, padding, constant_values=1).reshape(-1, 1, _TILE_WIDTH)
    scales = op.add_initializer(f"{weight.name}.tile_scales", padded_scales)
    for node in weight.matmuls:
        op.insert_before(node)
        rows = op.Unsqueeze(get_input(node, 0), [1] if in_blocks else [2, 3])
        result = op.DynamicQuantizeMatMul(rows, tiles, scales)
        if in_blocks:
            result = op.Transpose(result, perm=[0, 2, 1, 3])
        result = op.Reshape(result, [0, 0, stack.shape[0] * _TILE_WIDTH])
        result = op.Slice(result, [0], [out_features], [-1]) if padding[1] else result
        replace_matmul(op, node, result)
    for node in weight.lookups:
        op.insert_before(node)
        ids = get_input(node, 1)
        offsets = op.Add(ids, op.Mul(op.Div(ids, _TILE_WIDTH), (in_features - 1) * _TILE_WIDTH))
        indices = op.Add(_TILE_WIDTH * np.arange(in_features)[:, None, None], offsets)
        replace_all_uses(node.outputs[0], op.Gather(op.Reshape(tiles, [-1]), indices))


class TileWeightsForBlocks(ir.passes.InPlacePass):
    """Tile every weight as TileWeights does, but multiply all input rows by each tile at once.

    This costs a Transpose of the result, and is faster if calls often have several rows.
    Invariant: the same int8 values, scales and results, for inputs of [batch, rows, channels].
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op = Builder(model, "tiled.")
        weights = find_quantized_weights(model)
        for weight in weights:
            _tile_weight(op, weight, in_blocks=True)
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(weights))


class ConvertToUint8(ir.passes.InPlacePass):
    """Convert every int8 weight to uint8 with zero point 128, and update its matmuls and lookups.

    Without VNNI, x86 widens uint8 weights to 16 bits, which is somewhat slower than its int8 kernel
    but never saturates. Invariant: outputs equal those of exact integer accumulation.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op = Builder(model, "unsigned.")
        initializers = model.graph.initializers.values()
        weights = {value for value in initializers if value.dtype == ir.DataType.INT8}
        for node in list(model.graph):
            if node.op_type == "DynamicQuantizeMatMul" and node.inputs[1] in weights:
                node.resize_inputs(max(len(node.inputs), _ZERO_POINT_INPUT + 1))
                node.replace_input_with(_ZERO_POINT_INPUT, op.add_constant(np.uint8(_ZERO_POINT)))
            elif node.op_type == "Cast" and _find_lookup_source(get_input(node, 0)) in weights:
                op.insert_before(node)
                unsigned = op.Cast(get_input(node, 0), to=int(ir.DataType.FLOAT))
                replace_all_uses(node.outputs[0], op.Sub(unsigned, float(_ZERO_POINT)))
                model.graph.remove(node, safe=True)
        for value in weights:
            values = get_constant(value)
            assert values is not None
            value.const_value = ir.tensor(values.view(np.uint8) ^ _ZERO_POINT, name=value.name)
            value.dtype = ir.DataType.UINT8
        return ir.passes.PassResult(model, bool(weights))


def _find_lookup_source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in ("Gather", "Reshape"):
        value = get_input(node, 0)
    return value
