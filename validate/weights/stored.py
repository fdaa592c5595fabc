"""Extraction of a graph's effective weights, identified by the operators that use them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph.dataflow import (
    find_dependents,
    get_constant,
    get_input,
    iter_ancestors,
    list_constants,
)
from ...graph.onnx_file import serialize_model
from ...runtime.onnx_engine import OnnxEngine
from ...surgery.passes.splice import find_token_input

# The input indices of the weight's scale and zero point in each quantized matmul.
_QUANTIZATION_INPUTS = {"DynamicQuantizeMatMul": (2, 3), "MatMulIntegerToFloat": (3, 5)}
_MATMUL_OPS = ("MatMul", "Gemm", *_QUANTIZATION_INPUTS)
_POST_LOOKUP_OPS = (*_MATMUL_OPS, "LayerNormalization", "If", "Shape")
# These only move data, or apply a per-token scale that is undone later.
_LAYOUT_OPS = ("Reshape", "Unsqueeze", "Squeeze", "Transpose", "Identity", "Gather", "Slice", "Div")
# After int8 quantization, every column's absmax is at least this many times its scale.
_MIN_LEVELS = 60


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """Dequantized `values` [in_features, out_features], with each column's scale in `scales`.

    Any other tensor is one row. `input_scales` multiply the input channels before the matmul, and
    include a LayerNorm's weight if `includes_norm`.
    """

    name: str
    values: np.ndarray
    scales: np.ndarray
    input_scales: np.ndarray
    includes_norm: bool = False


@dataclass(frozen=True, eq=False)
class Embedding:
    rows: np.ndarray
    is_quantized: bool
    sources: set[ir.Value]


def is_structural(array: np.ndarray) -> bool:
    """Whether a tensor is a shape, a mask or a count, which only running the graph can validate."""
    return array.dtype.kind != "f" or bool((array == np.rint(array)).all())


def read_stored_weights(model: ir.Model, embedding: Embedding | None) -> list[StoredWeight]:
    """Return each matmul's weight, and then every other constant except the embedding's."""
    weights: dict[tuple[object, ...], StoredWeight] = {}
    visited = set(embedding.sources) if embedding else set()
    for node in model.graph.all_nodes():
        if node.op_type not in _MATMUL_OPS:
            continue
        is_lhs = get_constant(node.inputs[0]) is not None
        matrix = get_constant(node.inputs[0 if is_lhs else 1])
        if matrix is None or (matrix.dtype.kind == "f" and is_structural(matrix)):
            continue
        factors, includes_norm = _find_input_factors(_find_float_input(node, is_lhs))
        operands = [get_input(node, 0 if is_lhs else 1)]
        operands += [value for value in _get_quantization_inputs(node) if value is not None]
        visited |= {_find_constant(value) for value in operands + factors}
        # The branches of an If share their weights, so each is read only once.
        key = tuple(map(_find_constant, operands + factors))
        if key not in weights:
            values, scales = _read_weight(node, matrix, is_lhs)
            input_scales = np.ones(len(values), np.float32)
            for factor in factors:
                # A convolution's input is several concatenated frames.
                input_scales *= np.resize(_get_array(factor), len(values))
            name = f"{_find_constant(operands[0]).name}"
            weights[key] = StoredWeight(name, values, scales, input_scales, includes_norm)
    return [*weights.values(), *_read_other_constants(model, visited)]


def read_embedding(model: ir.Model) -> Embedding:
    """Extract the decoder's embedding lookup as a subgraph, and run it on every token id."""
    graph = model.graph
    tokens = find_token_input(model)
    dependents = find_dependents(graph, graph.inputs)
    lookup_values = [tokens]
    for node in graph:
        inputs = dependents.intersection(node.inputs)
        if inputs and inputs <= set(lookup_values) and node.op_type not in _POST_LOOKUP_OPS:
            lookup_values += node.outputs
    result = lookup_values[-1]
    result.dtype = ir.DataType.FLOAT
    lookup = ir.convenience.extract(graph, [tokens], [result])
    lookup.opset_imports.update(model.opset_imports)
    engine = OnnxEngine(serialize_model(ir.Model(lookup, ir_version=model.ir_version)), 1, False)

    spec = engine.inputs[0]
    vocab_size = model.graph.outputs[0].shape[-1]  # type: ignore[index]
    assert isinstance(vocab_size, int)
    block_size = spec.shape[1] if isinstance(spec.shape[1], int) else vocab_size
    block_count = -(-vocab_size // block_size)
    ids = np.resize(np.arange(vocab_size, dtype=spec.dtype), (block_count, 1, block_size))
    rows = [engine.fetch([f"{result.name}"], {spec.name: block_ids})[0] for block_ids in ids]
    sources = {
        value for node in iter_ancestors(result) for value in node.inputs if value is not None
    }
    is_quantized = any(value.dtype in (ir.DataType.INT8, ir.DataType.UINT8) for value in sources)
    return Embedding(np.reshape(rows, (ids.size, -1))[:vocab_size], is_quantized, sources)


def _read_weight(node: ir.Node, matrix: np.ndarray, is_lhs: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a matmul's dequantized weight [in_features, out_features] and column scales."""
    if is_lhs != bool(node.attributes.get_int("transA" if is_lhs else "transB", 0)):
        matrix = matrix.swapaxes(-1, -2)
    scales = np.zeros(1, np.float32)
    stored_scales, zero_point = _get_quantization_inputs(node)
    if stored_scales is not None:
        scales = _get_array(stored_scales)
        offset = 0 if zero_point is None else _get_array(zero_point)
        matrix = (matrix.astype(np.float32) - offset) * scales

    def concat_tiles(tiles: np.ndarray) -> np.ndarray:
        return np.moveaxis(tiles, -2, 0).reshape(tiles.shape[-2], -1)

    values = concat_tiles(matrix)
    column_scales = concat_tiles(np.broadcast_to(scales, matrix[..., :1, :].shape))[0]
    return values, np.minimum(np.abs(column_scales), np.abs(values).max(axis=0) / _MIN_LEVELS)


def _get_quantization_inputs(node: ir.Node) -> list[ir.Value | None]:
    """Return the scale and the zero point of a matmul's weight, each None if absent."""
    inputs = dict(enumerate(node.inputs))
    return [inputs.get(index) for index in _QUANTIZATION_INPUTS.get(node.op_type, (-1, -1))]


def _find_float_input(node: ir.Node, is_lhs: bool) -> ir.Value:
    source = get_input(node, 1 if is_lhs else 0)
    if node.op_type == "MatMulIntegerToFloat":
        for op_type in ("Cast", "Add", "Mul"):
            if (producer := source.producer()) and producer.op_type == op_type:
                source = get_input(producer, 0)
    return source


def _find_input_factors(source: ir.Value) -> tuple[list[ir.Value], bool]:
    """Return the constants that multiply a matmul's input, and whether one is a norm's weight."""
    factors = []
    while node := source.producer():
        if node.op_type == "LayerNormalization":
            return [*factors, get_input(node, 1)], True
        if node.op_type == "Mul" and (factor := get_constant(node.inputs[1])) is not None:
            # A 0/1 matrix is a mask that gives each head a row, not a scale.
            if factor.ndim != 2 or not is_structural(factor):
                factors.append(get_input(node, 1))
        elif node.op_type not in _LAYOUT_OPS:
            break
        source = get_input(node, 0)
    return factors, False


def _read_other_constants(model: ir.Model, visited: set[ir.Value]) -> list[StoredWeight]:
    tensors = []
    for value in list_constants(model):
        array = _get_array(value)
        is_weight = array.dtype in (np.int8, np.uint8) or not is_structural(array)
        if is_weight and value not in visited:
            row = array.reshape(1, -1).astype(np.float32)
            tensors.append(StoredWeight(f"{value.name}", row, np.zeros(array.size), np.ones(1)))
    return tensors


def _find_constant(value: ir.Value) -> ir.Value:
    """Return the initializer or Constant that `value` is, or is transposed from."""
    while (node := value.producer()) and node.inputs:
        value = get_input(node, 0)
    return value


def _get_array(value: ir.Value) -> np.ndarray:
    array = get_constant(value)
    assert array is not None
    return array
