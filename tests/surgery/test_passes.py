import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonshine_export.graph.builder import declare_output, make_value
from moonshine_export.graph.ort_file import load_graph
from moonshine_export.surgery.passes.fuse import FuseMatMuls
from moonshine_export.surgery.passes.inline_branch import InlineBranch
from moonshine_export.surgery.passes.local_scales import CopyScalesIntoBranches
from moonshine_export.surgery.passes.quantize import QuantizeMatMuls, QuantizePerToken
from moonshine_export.surgery.passes.weight_layout import (
    ConvertToUint8,
    PadWeights,
    TileWeights,
    TileWeightsForBlocks,
)
from moonshine_export.surgery.passes.weights_first import PutWeightsFirst
from moonshine_export.surgery.quantization import (
    QuantizationConfig,
    compute_quantization_error,
    quantize_columns,
)
from moonshine_export.surgery.sensitivity import measure_sensitivity
from moonshine_export.validate.graphs.inspection import count_operators
from moonshine_export.validate.graphs.splice_check import build_sample_feed
from moonshine_export.validate.metrics import compute_relative_error
from support.graphs import FLOAT, create_model, run_graph

SEEDS = st.integers(0, 2**32 - 1)


@given(SEEDS, st.integers(1, 40), st.sampled_from([0, 1e-30, 1, 1e20]), st.booleans())
def test_weight_pairs_cannot_saturate_int16(seed, row_count, scale, same_sign):
    weight = np.random.default_rng(seed).standard_t(3, (row_count, 9)).astype("f") * np.float32(
        scale
    )
    weight = np.abs(weight) if same_sign else weight
    quantized, scales = quantize_columns(weight)
    pairs = np.pad(quantized.astype(int), [(0, row_count % 2), (0, 0)]).reshape(-1, 2, 9)
    assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) <= 32767
    assert (np.abs(quantized * scales - weight) <= scales * 0.501).all()


def build_three_matmul_model(rng, row_count, outlier_scale=1.0):
    """Return a model and its feed: a layer norm, two MatMuls on it, and a Gemm on the first."""
    model, op = create_model(x := make_value("x", FLOAT, [row_count, 32]))
    channel_scales = np.where(np.arange(32) == 5, outlier_scale, 1).astype("f")
    normed = op.LayerNormalization(x, channel_scales)
    weights = {n: rng.normal(size=(32, 16)).astype("f") / channel_scales[:, None] for n in "ab"}
    a, b = (op.MatMul(normed, op.add_initializer(name, weight)) for name, weight in weights.items())
    gemm = op.Gemm(
        op.Add(a, rng.normal(size=16)),
        op.add_initializer("c", rng.normal(size=(24, 16)).astype("f")),
        rng.normal(size=24),
        transB=1,
    )
    model.graph.outputs.append(declare_output(b, "b_out", [row_count, 16]))
    model.graph.outputs.append(declare_output(gemm, "c_out", [row_count, 24]))
    return model, {"x": rng.normal(size=(row_count, 32)).astype("f")}


@given(SEEDS, st.integers(2, 30))
def test_float_passes_preserve_output_names_and_values(seed, row_count):
    model, feed = build_three_matmul_model(np.random.default_rng(seed), row_count)
    expected = run_graph(model, feed)
    assert FuseMatMuls()(model).modified
    model.graph[-1].inputs[0].shape = ir.Shape([row_count, 16])
    assert PutWeightsFirst()(model).modified
    actual, counts = run_graph(model, feed), count_operators(model)
    assert (counts["MatMul"], counts["Split"], counts["Gemm"]) == (2, 1, 0)
    assert list(actual) == list(expected)
    assert all(compute_relative_error(actual[name], expected[name]) < 1e-5 for name in expected)


@given(SEEDS, st.sampled_from([1.0, 500.0]), st.booleans())
def test_quantized_matmuls_are_accurate_with_outlier_channels(seed, outlier_scale, fuse):
    model, feed = build_three_matmul_model(np.random.default_rng(seed), 8, outlier_scale)
    expected = run_graph(model, feed)
    QuantizeMatMuls()(FuseMatMuls()(model).model if fuse else model)
    actual = run_graph(model, feed)
    assert count_operators(model)["DynamicQuantizeMatMul"] == 3 - fuse
    assert all(compute_relative_error(actual[name], expected[name]) < 0.03 for name in expected)


@pytest.mark.parametrize(
    ("precision", "min_error", "max_error"),
    [("int8", 0.5, 9), ("int8-rows", 1e-4, 0.02), ("float", 0, 1e-6)],
)
def test_low_magnitude_token_needs_per_token_quantization(precision, min_error, max_error):
    rng = np.random.default_rng(0)
    model, op = create_model(x := make_value("x", FLOAT, [2, 32]))
    weight = rng.normal(size=(32, 16)).astype("f")
    rows = (rng.normal(size=(2, 32)) * [[1], [1e-4]]).astype("f")
    y = op.MatMul(x, op.add_initializer("w", weight))
    model.graph.outputs.append(declare_output(y, "y", [2, 16]))
    QuantizeMatMuls(QuantizationConfig({"w": precision}))(model)
    actual = run_graph(model, {"x": rows})["y"]
    assert min_error <= compute_relative_error(actual[1], rows[1] @ weight) < max_error


@given(SEEDS, st.integers(1, 9))
def test_per_token_quantization_is_batch_invariant(seed, row_count):
    rng = np.random.default_rng(seed)
    model, op = create_model(x := make_value("x", FLOAT, ["rows", 32]))
    weight, bias = rng.normal(size=(32, 16)).astype("f"), rng.normal(size=16).astype("f") / 1e6
    result = op.Add(op.MatMul(x, op.add_initializer("w", weight)), bias)
    model.graph.outputs.append(declare_output(result, "y", ["rows", 16]))
    assert QuantizePerToken()(QuantizeMatMuls()(model).model).modified
    rows = (
        rng.normal(size=(row_count, 32)) * rng.choice([0, 1e-4, 1, 1e4], (row_count, 1))
    ).astype("f")
    for row, actual in zip(rows, run_graph(model, {"x": rows})["y"], strict=True):
        assert np.array_equal(actual, run_graph(model, {"x": row[None]})["y"][0])
        assert compute_relative_error(actual, row @ weight + bias) < 0.04


def test_tied_embedding_has_one_initializer():
    model, op = create_model(ids := make_value("ids", ir.DataType.INT64, [1, 3]))
    weight = np.random.default_rng(0).normal(size=(99, 32)).astype("f")
    embedding = op.add_initializer("embedding", weight)
    normed = op.LayerNormalization(op.Gather(embedding, ids), np.ones(32))
    logits = op.MatMul(normed, op.Transpose(embedding, perm=[1, 0]))
    model.graph.outputs.append(declare_output(logits, "y", [1, 3, 99]))
    feed = {"ids": np.array([[0, 98, 7]])}
    expected = run_graph(model, feed)["y"]
    actual = run_graph(QuantizeMatMuls()(model).model, feed)["y"]
    assert compute_relative_error(actual, expected) < 0.03
    names = [name for name, v in model.graph.initializers.items() if v.const_value.size > 99]
    assert names == ["embedding.int8"]


@pytest.mark.parametrize(("precision", "dtype_name"), [("int8", "INT8"), ("float", "FLOAT")])
def test_untied_embedding_is_quantized(precision, dtype_name):
    model, op = create_model(ids := make_value("ids", ir.DataType.INT64, [1, 3]))
    rows = np.random.default_rng(0).normal(size=(99, 32)).astype("f")
    rows[:, 5] *= 500
    y = op.Gather(op.add_initializer("embedding", rows), ids)
    model.graph.outputs.append(declare_output(y, "y", [1, 3, 32]))
    QuantizeMatMuls(QuantizationConfig({"embedding": precision}, embedding="embedding"))(model)
    actual = run_graph(model, {"ids": np.array([[0, 98, 7]])})["y"][0]
    assert compute_relative_error(actual[:, 6:], rows[[0, 98, 7], 6:]) < 0.02
    tensors = (value.const_value for value in model.graph.initializers.values())
    assert [tensor.dtype.name for tensor in tensors if tensor.size > 99] == [dtype_name]


@given(
    SEEDS,
    st.sampled_from([PadWeights, TileWeights, TileWeightsForBlocks]),
    st.integers(1, 3),
    st.integers(1, 4),
)
def test_layout_passes_preserve_outputs(seed, layout, batch_size, token_count):
    rng = np.random.default_rng(seed)
    ids = make_value("input_ids", ir.DataType.INT64, ["batch", "tokens"])
    model, op = create_model(ids, frames := make_value("frames", FLOAT, [1, 5, 24]))

    def add_weight(name, *shape):
        return op.add_initializer(name, rng.normal(size=shape).astype("f"))

    embedding = add_weight("embedding", 4096, 32)
    x = op.MatMul(op.Gather(embedding, ids), add_weight("odd", 32, 24))
    x = op.Add(op.MatMul(x, add_weight("biased", 24, 32)), rng.normal(size=32))
    logits = op.Add(op.MatMul(x, op.Transpose(embedding, perm=[1, 0])), rng.normal(size=4096))
    model.graph.outputs.append(declare_output(logits, "logits", ["batch", "tokens", 4096]))
    keys = op.MatMul(frames, add_weight("k", 24, 16))
    model.graph.outputs.append(declare_output(keys, "keys", [1, 5, 16]))
    token_ids = [0, 15, 16, 4095, *rng.integers(4096, size=4)]
    feed = {
        "input_ids": rng.choice(token_ids, (batch_size, token_count)),
        "frames": rng.normal(size=(1, 5, 24)).astype("f"),
    }
    expected = run_graph(QuantizeMatMuls()(model).model, feed)
    actual = run_graph(layout()(model).model, feed)
    assert all(compute_relative_error(actual[name], expected[name]) < 1e-3 for name in expected)
    assert [a.shape for a in actual.values()] == [a.shape for a in expected.values()]
    tensors = [v.const_value for v in model.graph.initializers.values()]
    shapes = {
        PadWeights: [(24, 16), (24, 32), (32, 24), (32, 4160)],
        TileWeights: [(2, 24, 16), (24, 16), (32, 24), (256, 32, 16)],
        TileWeightsForBlocks: [(1, 24, 16), (2, 24, 16), (2, 32, 16), (256, 32, 16)],
    }
    assert sorted(tuple(t.shape) for t in tensors if t.dtype == ir.DataType.INT8) == shapes[layout]


def test_scales_are_copied_into_branches(tiny_source):
    model = load_graph(tiny_source.source_graphs[1])
    feed = build_sample_feed(model, cached=True)
    expected = run_graph(model, feed)["logits"]
    assert CopyScalesIntoBranches()(model).modified
    nodes = [node for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"]
    assert nodes and all(value.graph is node.graph for node in nodes for value in node.inputs[1:])
    assert np.array_equal(run_graph(model, feed)["logits"], expected)


@given(SEEDS, st.booleans())
def test_uint8_weights_use_the_full_range_without_saturation(seed, is_tiled):
    rng = np.random.default_rng(seed)
    ids = make_value("input_ids", ir.DataType.INT64, [1, 3])
    model, op = create_model(ids)
    # Adjacent weights of equal sign and magnitude saturate the int8 kernel.
    rows = (rng.uniform(0.9, 1, (40, 32)) * rng.choice([-1, 1], (40, 1))).astype("f")
    embedding = op.add_initializer("embedding", rows)
    logits = op.MatMul(op.Gather(embedding, ids), op.Transpose(embedding, perm=[1, 0]))
    model.graph.outputs.append(declare_output(logits, "logits", [1, 3, 40]))
    QuantizeMatMuls(QuantizationConfig(avoid_saturation=False))(model)
    if is_tiled:
        TileWeightsForBlocks()(model)
    feed = {"input_ids": rng.integers(40, size=(1, 3))}
    actual = run_graph(ConvertToUint8()(model).model, feed)["logits"]
    assert compute_relative_error(actual, rows[feed["input_ids"]] @ rows.T) < 0.01
    tensors = (value.const_value for value in model.graph.initializers.values())
    (values,) = (tensor.numpy() for tensor in tensors if tensor.size > 999)
    assert (values.dtype, values.min(), values.max()) == (np.uint8, 1, 255)


@pytest.mark.parametrize(("condition_value", "expected"), [(True, 7), (False, -3)])
def test_inlining_follows_the_condition_through_nested_branches(condition_value, expected):
    x = make_value("x", ir.DataType.FLOAT, [1])
    condition = make_value("condition", ir.DataType.BOOL, [1])
    model, op = create_model(x, condition)

    def build_inner():
        return op.add_if(
            op.Not(condition), zero=lambda: [op.Sub(x, x)], add=lambda: [op.Add(x, 4.0)]
        )

    (result,) = op.add_if(condition, inner=build_inner, negate=lambda: [op.Neg(x)])
    model.graph.outputs.append(declare_output(result, "y", [1]))
    feed = {"x": np.array([3], np.float32), "condition": np.array([condition_value])}
    assert run_graph(model, feed)["y"] == expected
    InlineBranch("condition", condition_value)(model)
    assert "If" not in {node.op_type for node in model.graph.all_nodes()}
    assert run_graph(model, feed | {"condition": np.array([not condition_value])})["y"] == expected


@pytest.mark.parametrize("equalized", [(), ("w",)])
@pytest.mark.parametrize("avoid_saturation", [True, False])
def test_sensitivity_equals_the_error_of_the_quantized_matmul(equalized, avoid_saturation):
    rng = np.random.default_rng(0)
    channel_scales = np.geomspace(1, 6, 64, dtype=np.float32)
    weight = rng.normal(size=(64, 64)).astype(np.float32) / channel_scales[:, None]
    feed = {"x": rng.normal(size=(1, 50, 64)).astype(np.float32) * channel_scales}
    x = make_value("x", ir.DataType.FLOAT, [1, 50, 64])
    model, op = create_model(x)
    y = op.MatMul(x, op.add_initializer("w", weight))
    model.graph.outputs.append(declare_output(y, "y", [1, 50, 64]))
    config = QuantizationConfig({}, "", equalized, avoid_saturation)
    predicted = measure_sensitivity(model, config, feed)["w"]
    ConvertToUint8()(QuantizeMatMuls(config)(model).model)
    actual = compute_quantization_error(run_graph(model, feed)["y"], feed["x"] @ weight)
    assert predicted == pytest.approx(actual, rel=0.01)
