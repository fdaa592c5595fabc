"""The fast profile's encoder, in float."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from ...graph.builder import declare_output, make_value
from ...runtime.engine import Precision
from ...surgery.quantization import compute_equalization_scales
from ...upstream.weights import ModelDimensions
from .layers import EPSILON, GraphContext

# conv1 is small and its input has the audio's full dynamic range. The frames that reach conv2 and
# conv3 still differ by tens of decibels, so they use per-token activation quantization.
FRONTEND_PRECISIONS: dict[str, Precision] = {
    "encoder.conv1": "float",
    "encoder.conv2": "int8-rows",
    "encoder.conv3": "int8-rows",
}
_HOP = 64
# The shortest audio gives conv2 three windows, one for each chunk.
_CHUNKS = 3


def build_encoder(dimensions: ModelDimensions, weights: Mapping[str, np.ndarray]) -> ir.Model:
    audio = make_value("input_values", ir.DataType.FLOAT, ["batch_size", "num_samples"])
    ctx = GraphContext("encoder", dimensions, weights, [audio])
    op = ctx.op
    num_heads = dimensions.encoder_heads

    hidden_states = _build_frontend(ctx, audio)
    rope = ctx.add_rope_tables(0, ctx.add_dimension(hidden_states, 1), num_heads)
    for index in range(dimensions.encoder_layers):
        layer = f"layers.{index}"
        x = ctx.add_layer_norm(hidden_states, f"{layer}.input_layernorm")
        qkv = ctx.add_qkv_projection(x, f"{layer}.self_attn", rope, num_heads)
        x = op.MultiHeadAttention(*qkv, num_heads=num_heads)
        hidden_states = build_encoder_layer_tail(ctx, layer, hidden_states, x)
    hidden_states = ctx.add_layer_norm(hidden_states, "layer_norm")

    shape = ["batch_size", "encoder_sequence_length", dimensions.hidden_size]
    ctx.graph.outputs.append(declare_output(hidden_states, "last_hidden_state", shape))
    return ctx.model


def build_encoder_layer_tail(
    ctx: GraphContext, layer: str, hidden_states: ir.Value, attention_output: ir.Value
) -> ir.Value:
    """Apply o_proj to `attention_output`, then the MLP, each with its residual connection."""
    op = ctx.op
    hidden_states = op.Add(
        hidden_states, ctx.add_linear(attention_output, f"{layer}.self_attn.o_proj")
    )
    x = ctx.add_layer_norm(hidden_states, f"{layer}.post_attention_layernorm")
    x = ctx.add_linear(x, f"{layer}.mlp.fc1", bias=False)
    # GELU's tanh approximation has far less error than int8 quantization, and is faster in WASM.
    x = op.FastGelu(x, ctx.get_weight(f"{layer}.mlp.fc1.bias"))
    return op.Add(hidden_states, ctx.add_linear(x, f"{layer}.mlp.fc2"))


def _build_frontend(ctx: GraphContext, audio: ir.Value) -> ir.Value:
    """Build the three convolutions as matmuls, in [batch, time, channels] layout."""
    op = ctx.op
    hidden_size = ctx.dimensions.hidden_size
    # Padding the filters and the audio with one zero makes 127 taps exactly two hops of 64.
    filters = np.pad(ctx.get_weight("conv1.weight")[:, 0].T, [(0, 1), (0, 0)])
    x = op.Pad(audio, [0, 0, 0, 1])
    length = op.Mul(op.Div(op.Shape(x, start=1), _HOP), _HOP)
    x = op.Reshape(op.Slice(x, [0], length, [1]), [0, -1, _HOP])
    x = op.Tanh(build_convolution(ctx, x, "conv1", filters.reshape(2, _HOP, hidden_size), stride=1))
    x = op.InstanceNormalization(op.Reshape(x, [0, 1, -1]), [1.0], [0.0], epsilon=EPSILON)

    # Fold the GroupNorm bias into conv2's bias. In conv2's input it would dominate the int8 range
    # of low-energy frames.
    kernel = ctx.get_weight("conv2.weight").transpose(2, 1, 0)
    norm_bias = ctx.get_weight("groupnorm.bias").astype(np.float64)[:, None]
    bias = ctx.get_weight("conv2.bias") + (kernel * norm_bias).sum(axis=(0, 1))
    kernel = kernel * ctx.get_weight("groupnorm.weight")[:, None]
    scales = compute_equalization_scales(kernel.transpose(1, 0, 2).reshape(hidden_size, -1))
    x = op.Mul(op.Reshape(x, [0, -1, hidden_size]), scales)
    x = op.FastGelu(_convolve_in_chunks(ctx, x, "conv2", kernel / scales[:, None], stride=3), bias)
    kernel = ctx.get_weight("conv3.weight").transpose(2, 1, 0)
    x = build_convolution(ctx, x, "conv3", kernel, stride=2)
    return op.FastGelu(x, ctx.get_weight("conv3.bias"))


def _convolve_in_chunks(
    ctx: GraphContext, x: ir.Value, name: str, kernel: np.ndarray, stride: int
) -> ir.Value:
    """Convolve in chunks along time. Gathering all windows at once would set the peak memory."""
    op = ctx.op
    overlap = len(kernel) - stride
    window_count = op.Div(op.Sub(op.Shape(x, start=1, end=2), overlap), stride)
    starts = [op.Mul(op.Div(op.Mul(window_count, i), _CHUNKS), stride) for i in range(_CHUNKS + 1)]
    chunks = (op.Slice(x, start, op.Add(end, overlap), [1]) for start, end in pairwise(starts))
    outputs = [build_convolution(ctx, chunk, name, kernel, stride) for chunk in chunks]
    return op.Concat(*outputs, axis=1)


def build_convolution(
    ctx: GraphContext, x: ir.Value, name: str, kernel: np.ndarray, stride: int
) -> ir.Value:
    """Convolve `x` with `kernel` [taps, in_channels, out_channels], as a Gather and a MatMul."""
    op = ctx.op
    taps, in_channels, _ = kernel.shape
    starts = op.Range(0, op.Sub(ctx.add_dimension(x, 1), taps - 1), stride)
    windows = op.Gather(x, op.Add(op.Unsqueeze(starts, [1]), np.arange(taps)), axis=1)
    rows = op.Reshape(windows, [0, 0, taps * in_channels])
    return op.MatMul(rows, ctx.add_weight(name, kernel.reshape(taps * in_channels, -1)))
